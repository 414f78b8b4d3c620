"""What pytest-xdist's workers make once between them."""

import atexit
import os
import pickle
from contextlib import ExitStack

from filelock import FileLock


def shared(tmp_path_factory, name, make):
    """Returns `make(folder, stack)`, which only the first worker to ask calls.

    The stack is closed when that worker's process exits, and xdist keeps every worker until the whole run has ended.
    """
    root = tmp_path_factory.getbasetemp()
    folder = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / name
    result = folder.with_suffix(".pickle")
    with FileLock(folder.with_suffix(".lock")):
        if not result.exists():
            folder.mkdir(exist_ok=True)
            with ExitStack() as stack:
                result.write_bytes(pickle.dumps(make(folder, stack)))
                atexit.register(stack.pop_all().close)
    return pickle.loads(result.read_bytes())
