"""Quantization to fp8, with one f32 scale for each group of the last axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.ir import Attrs, Builder, Count, DType, Evaluate, Node, TensorType, Value
from tilewright.ir.numerics import LARGEST, convert
from tilewright.lazy import Array, np
from tilewright.ops import blocks, shapes, specs, views
from tilewright.ops import elementwise as ew
from tilewright.ops.composite import Composite
from tilewright.ops.reduce import reduce

_SCHEME = "per_token_group"


class _Quant(Composite):
    """A group's scale takes its largest magnitude to that of `dtype`. A scale of 0 becomes 1."""

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        (type,) = operands
        groups = (sym.floordiv(size, attrs["group"]) for size in shapes.axis_of(type, -1))
        scales = replace(type.resized(type.rank - 1, *groups), dtype=DType.f32)
        return replace(type, dtype=attrs["dtype"]), scales

    def evaluate(
        self, node: Node, operands: Sequence[Array], number: Evaluate
    ) -> tuple[Array, ...]:
        (x,), group, dtype = operands, node.attrs["group"], node.attrs["dtype"]
        groups = x.astype(np.float32).reshape(*x.shape[:-1], x.shape[-1] // group, group)
        scale = np.abs(groups).max(axis=-1) / LARGEST[dtype]
        scale[scale == 0] = 1
        return convert(groups / scale[..., None], dtype).reshape(x.shape), scale

    def counts(self, node: Node) -> tuple[Count, ...]:
        return (Count("flop", replace(node.operands[0].type, dtype=DType.f32), 4),)

    def expand(self, b: Builder, operands: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        (x,), dtype = operands, attrs["dtype"]
        values, scales = self.infer([x.type], attrs)
        last = x.type.rank - 1
        groups = views.regroup(b, x, last, 1, [scales.extents[last], attrs["group"]])
        peak = ew.as_dtype(b, reduce(b, groups, -1, keepdim=False, kind="abs_max"), DType.f32)
        scale = ew.DIV(b, peak, LARGEST[dtype])
        scale = ew.where(b, ew.CMP_EQ(b, scale, 0), 1, scale)
        divisor = views.permute(b, scale, [*range(last + 1), None])
        scaled = ew.cast(b, ew.DIV(b, ew.as_dtype(b, groups, DType.f32), divisor), dtype)
        scaled = views.regroup(b, scaled, last, 2, [values.extents[last]])
        return [views.window(b, scaled, values), views.window(b, scale, scales)]


QUANT = _Quant("quant")


def quant(
    b: Builder, x: Value, scheme: str = _SCHEME, group: int = 128, target_dtype: object = "fp8e4m3"
) -> tuple[Value, ...]:
    """`x / scale` in `target_dtype`, and the scales."""
    last = specs.dimension(-1, specs.tensor(x, "quant").type.rank)
    shapes.check_kind("quant", x.type.dtype, shapes.FLOATS)
    dtype, length = DType.from_name(target_dtype), specs.integer(group, "`group`")
    if scheme != _SCHEME or dtype not in LARGEST:
        raise ProgramError(
            f"`quant` has no scheme {specs.describe(scheme)} for {dtype}",
            help=f'use "{_SCHEME}", with {" or ".join(map(str, LARGEST))}',
        )
    x = blocks.settle(b, x, [last])
    b.require(
        sym.equal(sym.mod(x.type.extents[last], length), 0) if length > 0 else 0,
        "`quant` cannot cut {} elements into groups of {}",
        x.type.extents[last],
        length,
        help="choose a group that divides the last axis, or pad the axis with `tf.pad`",
    )
    return b.emit_all(QUANT, x, group=length, dtype=dtype)
