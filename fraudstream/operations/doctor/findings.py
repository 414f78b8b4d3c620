"""The result of a check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """A fault stops the detector or makes its decisions wrong. A warning may do so one day."""

    check: str
    level: Literal["ok", "warning", "fault"]
    detail: str
    mend: str | None = None


def ok(check: str, detail: str) -> Finding:
    return Finding(check, "ok", detail)


def warning(check: str, detail: str, mend: str) -> Finding:
    return Finding(check, "warning", detail, mend)


def fault(check: str, detail: str, mend: str) -> Finding:
    return Finding(check, "fault", detail, mend)
