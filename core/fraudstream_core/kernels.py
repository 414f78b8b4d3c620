"""The decorators with which all Numba code is compiled."""

from collections.abc import Callable
from typing import Any, TypeVar

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compiles a function that Python calls. It is cached on disk, and releases the GIL."""
    return njit(cache=True, nogil=True, error_model="numpy")(function)


def inlined(function: Function) -> Function:
    """Compiles a kernel's helper into its caller. The helper must allocate no array."""
    # No public option turns off reference counting, which makes the search for card numbers three times as slow.
    return njit(cache=True, error_model="numpy", forceinline=True, _nrt=False)(function)


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(_: Any, matrix: Any, row: Any) -> Any:
    """Asks the processor to load a matrix's row into its cache, without waiting. The row need not exist."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array, zero = context.make_array(matrix)(context, builder, arguments[0]), context.get_constant(types.intp, 0)
        address = cgutils.get_item_pointer(context, builder, matrix, array, [arguments[1], zero])
        hint = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], hint)
        # For reading, into every level of the cache, as data.
        builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), *map(cgutils.int32_t, (0, 3, 1))])

    return types.void(matrix, types.intp), generate
