"""The decorators with which all Numba code is compiled."""

from collections.abc import Callable
from typing import Any, TypeVar

from numba import njit

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compiles a function that Python calls. It is cached on disk, and releases the GIL."""
    return njit(cache=True, nogil=True, error_model="numpy")(function)


def inlined(function: Function) -> Function:
    """Compiles a kernel's helper into its caller. The helper must allocate no array."""
    # No public option turns off reference counting, which makes the search for card numbers three times as slow.
    return njit(cache=True, error_model="numpy", forceinline=True, _nrt=False)(function)
