"""How Numba compiles every kernel: cached on disk, and running beside other threads."""

from collections.abc import Callable
from typing import Any, TypeVar

from numba import njit

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    return njit(cache=True, nogil=True, error_model="numpy")(function)


def inlined(function: Function) -> Function:
    """A part of a kernel that allocates nothing, so its arrays need no reference counts, which are slow."""
    return njit(cache=True, error_model="numpy", forceinline=True, _nrt=False)(function)
