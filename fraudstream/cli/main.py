"""The `fraudstream` command."""

import logging
import signal
import sys

import typer

from fraudstream.cli.commands import cards, console, demo, doctor, evaluation, files, models, operations, servers
from fraudstream.cli.logs import log_as_text
from fraudstream_schemas.errors import FraudstreamError

app = typer.Typer(
    help="A streaming card-fraud detector on Kafka, Redis and XGBoost.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (demo, servers, files, evaluation, models, operations, doctor, cards, console):
    app.add_typer(commands.app)


def main() -> None:
    log_as_text()
    # Exiting by an exception stops child servers and removes temporary files.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        app(prog_name="fraudstream")
    except Exception as error:
        if (message := _message(error)) is None:
            raise
        logging.getLogger("fraudstream").critical("Error: %s", message)
        sys.exit(1)


def _message(error: Exception) -> str | None:
    """Returns the message for an error that the user can mend, or None for a bug, which keeps its traceback."""
    from fraudstream_core.redis_client import REDIS_ERRORS

    if isinstance(error, REDIS_ERRORS):
        return f"Redis failed: {error}"
    return str(error) if isinstance(error, FraudstreamError | OSError) else None
