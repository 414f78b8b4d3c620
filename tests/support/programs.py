import os
from contextlib import contextmanager

import pytest

from fraudstream.sandbox.servers import NoServers


@contextmanager
def installed():
    """Skips a test whose servers cannot be started here, except in CI."""
    try:
        yield
    except NoServers as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
