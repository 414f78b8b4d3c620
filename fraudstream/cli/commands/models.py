"""The models command."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fraudstream.cli.audit import audit_trail
from fraudstream.cli.context import connect, data_dir, load_settings
from fraudstream.cli.terminal import AsJson, show
from fraudstream_schemas.errors import Unreachable
from fraudstream_schemas.time import to_datetime, wall_clock_ms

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
def list_models(context: typer.Context, as_json: AsJson = False) -> None:
    """List the models, with why each was or was not promoted; or promote, pin or roll back by hand."""
    if context.invoked_subcommand is None:
        from fraudstream_core.kafka.transport import KafkaFailure
        from fraudstream_retrainer.deployment.manual import release_history

        registry = _registry()
        try:
            history = release_history(connect(), registry)
        except KafkaFailure:
            raise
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

    _change(
        "promoted a model",
        lambda kafka, registry: manual.promote(kafka, registry, version, f"promoted {_by_hand()}"),
        as_json,
    )


@models.command()
def rollback(as_json: AsJson = False) -> None:
    """Bring back the model that the live one replaced."""
    from fraudstream_retrainer.deployment import manual

    _change("rolled back the model", lambda kafka, registry: manual.roll_back(kafka, registry, _by_hand()), as_json)


@models.command()
def pin(version: Annotated[str | None, typer.Argument(help=_VERSION_HELP)] = None, as_json: AsJson = False) -> None:
    """Keep the retrainer from replacing the live model, or from replacing VERSION, which is made live."""
    from fraudstream_retrainer.deployment import manual

    _change(
        "pinned a model", lambda kafka, registry: manual.pin(kafka, registry, version, f"pinned {_by_hand()}"), as_json
    )


@models.command()
def unpin(as_json: AsJson = False) -> None:
    """Let the retrainer replace the live model again."""
    from fraudstream_retrainer.deployment import manual

    _change("unpinned a model", manual.unpin, as_json)


def _change(action: str, change: "Callable[[Kafka[Settings], ModelRegistry], ReleaseHistory]", as_json: bool) -> None:
    """Makes the change, and audits it with the model that is live afterwards."""
    kafka = connect()
    with audit_trail(kafka.settings) as record:
        history = change(kafka, _registry())
        record(action, history.live.model if history.live else "")
    show(_state(history), as_json)


def _registry() -> "ModelRegistry":
    return data_dir(load_settings()).registry


def _by_hand() -> str:
    return f"by hand at {to_datetime(wall_clock_ms())}"


def _state(history: "ReleaseHistory") -> dict[str, Any]:
    return {"live": history.live and history.live.model, "pinned": history.pinned}
