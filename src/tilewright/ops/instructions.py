"""The ops that speak of one GPU's instructions and bytes, by what they compute."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright import sym
from tilewright.errors import ProgramError, one_of
from tilewright.ir import Builder, DType, Value
from tilewright.ir.types import show_shape
from tilewright.ops import blocks, specs, views
from tilewright.ops.bits import retyped
from tilewright.ops.matmul import matmul
from tilewright.ops.reshape import reshape

_ORDERS = ("N", "T")


def matrix_instruction(name: str, m: int, n: int, k: int) -> Callable[..., Value]:
    """A matmul of one fixed shape."""

    def call(
        builder: Builder,
        a: Value,
        b: Value,
        dtype_a: object = None,
        dtype_b: object = None,
        dtype_acc: object = "f32",
        a_layout: object = "T",
        b_layout: object = "N",
    ) -> Value:
        for order in (a_layout, b_layout):  # the instruction's encoding; it transposes nothing
            one_of(_ORDERS, order, f"layout of `{name}`:")
        for x, dtype, shape in ((a, dtype_a, (m, k)), (b, dtype_b, (k, n))):
            type = blocks.global_type(specs.tensor(x, name).type)
            wanted = DType.from_name(dtype or type.dtype)
            if (type.dtype, type.shape) != (wanted, shape):
                raise ProgramError(
                    f"`{name}` needs {wanted}{show_shape(shape)}, not {specs.describe(x)}",
                    help="`tf.matmul` takes any shape",
                )
        return matmul(builder, a, b, out_dtype=dtype_acc)

    call.__name__ = name
    return call


def bitcast(b: Builder, x: Value, layout: Any) -> Value:
    """The bytes of a row-major `x` as another dtype, or as a `Layout(shape, strides)` that reaches
    each element once."""
    x = specs.tensor(x, "bitcast")
    if isinstance(layout, str | DType):
        return retyped(b, x, DType.from_name(layout))
    shape, strides = (specs.listed(getattr(layout, key, None)) for key in ("shape", "strides"))
    if len(shape) == len(strides) and all(type(n) is int for n in (*shape, *strides)):
        order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
        stored = [shape[dim] for dim in order]
        dense = zip(order, sym.row_major(stored), strict=True)
        if all(shape[dim] == 1 or strides[dim] == stride for dim, stride in dense):
            return views.permute(b, reshape(b, x, stored), [*map(order.index, range(len(order)))])
    raise ProgramError(
        f"`bitcast` cannot view a tensor as {specs.describe(layout)}",
        help="give a dtype, or a flat `Layout(shape, strides)` that reaches each element once",
    )
