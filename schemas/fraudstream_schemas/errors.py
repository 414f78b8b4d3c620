"""The errors that a user can fix, which the command line prints as one message without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class FraudstreamError(Exception):
    """The base of these errors. Its message says what is wrong and what to do."""


class BadFile(FraudstreamError):
    """An input or a stored file cannot be used as it is."""


class BadSetting(FraudstreamError):
    """A setting or an option is invalid, or does not suit the installation."""


class BadBundle(FraudstreamError):
    """A model bundle is damaged, or does not fit the declared features."""


class Unreachable(FraudstreamError):
    """A server, such as Kafka, Redis or the Schema Registry, cannot be used now. Trying again may help."""


class NewerFormat(FraudstreamError):
    """The data was written by a later release."""


def require_format(what: str, found: int, supported: int) -> None:
    if found > supported:
        raise NewerFormat(
            f"{what} has format version {found}, and this release reads up to version {supported}. Upgrade fraudstream."
        )


@contextmanager
def importing_extra(extra: str) -> Iterator[None]:
    """Turns a failed import of an optional dependency into an error that names the extra to install."""
    try:
        yield
    except ImportError as error:
        raise BadSetting(
            f"This needs {error.name or 'a library'}, which is not installed. "
            f"In a checkout of fraudstream, run `pip install '.[{extra}]'`."
        ) from error
