"""Heavy libraries are extras, which a worker's installation need not have."""

from collections.abc import Iterator
from contextlib import contextmanager

from fraudstream_schemas.errors import BadSetting


@contextmanager
def importing_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise BadSetting(
            f"This needs {error.name or 'a library'}, which is not installed. "
            f"In a checkout of fraudstream, run `pip install '.[{extra}]'`."
        ) from error
