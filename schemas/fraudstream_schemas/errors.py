"""Faults that a user can mend. The command line prints them as one message."""

from collections.abc import Iterator
from contextlib import contextmanager


class FraudstreamError(Exception):
    pass


class BadFile(FraudstreamError):
    pass


class BadSetting(FraudstreamError):
    pass


class BadBundle(FraudstreamError):
    pass


class Unreachable(FraudstreamError):
    pass


class NewerFormat(FraudstreamError):
    pass


def require_format(what: str, found: int, supported: int) -> None:
    if found > supported:
        raise NewerFormat(
            f"{what} has format version {found}, and this release reads up to version {supported}. Upgrade fraudstream."
        )


@contextmanager
def importing_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise BadSetting(
            f"This needs {error.name or 'a library'}, which is not installed. "
            f"In a checkout of fraudstream, run `pip install '.[{extra}]'`."
        ) from error
