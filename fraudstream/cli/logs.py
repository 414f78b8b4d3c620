"""Logs on standard error, for people or for machines."""

import json
import logging
from datetime import UTC, datetime

from fraudstream.cli.terminal import stderr


class _MaskingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        from fraudstream_core.pan.masking import masked

        return masked(super().format(record))


class _ConsoleHandler(logging.Handler):
    """Logs through the console, which keeps a progress bar or the live view whole."""

    def emit(self, record: logging.LogRecord) -> None:
        style = "red" if record.levelno >= logging.ERROR else "yellow" if record.levelno > logging.INFO else None
        stderr.print(self.format(record), soft_wrap=True, style=style)


class _JsonFormatter(_MaskingFormatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, message = record.levelname.lower(), super().format(record)
        return json.dumps({"time": time, "level": level, "logger": record.name, "message": message})


def log_as_text() -> None:
    handler = _ConsoleHandler()
    handler.setFormatter(_MaskingFormatter())
    logging.basicConfig(level=logging.INFO, handlers=[handler])


def log_as_json() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    logging.captureWarnings(True)
