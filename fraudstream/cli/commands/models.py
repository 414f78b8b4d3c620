"""The models command."""

import logging
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fraudstream.cli.terminal import AsJson, now_ms, show

if TYPE_CHECKING:
    from fraudstream.settings import Settings
    from fraudstream_core.control.release_history import ReleaseHistory
    from fraudstream_core.kafka.cluster import Kafka
    from fraudstream_retrainer.deployment.registry import ModelRegistry

log = logging.getLogger(__name__)

app, models = typer.Typer(), typer.Typer()
app.add_typer(models, name="models")

_VERSION_HELP = "A version, as `fraudstream models` lists it."
_RELEASES_SHOWN = 10


@models.callback(invoke_without_command=True)
def listing(context: typer.Context, as_json: AsJson = False) -> None:
    """List the models, with why each was or was not promoted; or promote, pin or roll back by hand."""
    if context.invoked_subcommand is None:
        from fraudstream_retrainer.deployment.manual import release_history
        from fraudstream_schemas.errors import Unreachable

        registry = _registry()
        try:
            history = release_history(_kafka(), registry)
        except Unreachable as error:
            log.warning("The releases are shown as the home folder last saw them. %s", error)
            history = registry.cached_history()
        releases = [
            {"released": each.model, "from": each.effective_from, "threshold": each.thresholds.review, "why": each.why}
            for each in history.releases[-_RELEASES_SHOWN:]
        ]
        show(_state(history) | {"models": registry.list_models(), "releases": releases}, as_json)


@models.command()
def promote(version: Annotated[str, typer.Argument(help=_VERSION_HELP)], as_json: AsJson = False) -> None:
    """Make a model live."""
    from fraudstream_retrainer.deployment import manual

    show(_state(manual.promote(_kafka(), _registry(), version, f"promoted {_by_hand()}")), as_json)


@models.command()
def rollback(as_json: AsJson = False) -> None:
    """Bring back the model that the live one replaced."""
    from fraudstream_retrainer.deployment import manual

    show(_state(manual.roll_back(_kafka(), _registry(), _by_hand())), as_json)


@models.command()
def pin(version: Annotated[str | None, typer.Argument(help=_VERSION_HELP)] = None, as_json: AsJson = False) -> None:
    """Keep the retrainer from replacing the live model, or from replacing VERSION, which is made live."""
    from fraudstream_retrainer.deployment import manual

    show(_state(manual.pin(_kafka(), _registry(), version, f"pinned {_by_hand()}")), as_json)


@models.command()
def unpin(as_json: AsJson = False) -> None:
    """Let the retrainer replace the live model again."""
    from fraudstream_retrainer.deployment import manual

    show(_state(manual.unpin(_kafka(), _registry())), as_json)


def _registry() -> "ModelRegistry":
    from fraudstream.settings import load_settings
    from fraudstream_retrainer.store.data_dir import DataDir

    return DataDir(load_settings().home).registry


def _kafka() -> "Kafka[Settings]":
    from fraudstream.settings import load_settings
    from fraudstream_core.kafka.cluster import Kafka

    return Kafka(load_settings())


def _by_hand() -> str:
    from fraudstream_schemas.time import to_datetime

    return f"by hand at {to_datetime(now_ms())}"


def _state(history: "ReleaseHistory") -> dict[str, Any]:
    return {"live": history.live and history.live.model, "pinned": history.pinned}
