"""Quantization with a scale for each block, and its inverse."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.ir import Attrs, Builder, Count, DType, Evaluate, Node, TensorType, Value
from tilewright.ir.numerics import LARGEST, convert, widen
from tilewright.ir.types import show_shape
from tilewright.lazy import Array, np
from tilewright.ops import bits, blocks, shapes, specs, views
from tilewright.ops import elementwise as ew
from tilewright.ops.composite import Composite
from tilewright.ops.reduce import reduce
from tilewright.sym.bounds import exact_quotient

_SCHEME = "per_token_group"
_LARGEST = LARGEST | {x: x.highest for x in (DType.i4, DType.u4, DType.i8, DType.u8)}
_EXPONENT = 0x7F800000


def _binade(dtype: DType) -> float:
    return 2.0 ** math.floor(math.log2(_LARGEST[dtype]))


class _Quant(Composite):
    """A group's scale takes its largest magnitude to that of `dtype`; for an unsigned, its range,
    which a third result shifts. A scale of 0 becomes 1. A power of two matches only the exponents,
    as the MX formats prescribe."""

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        (type,), dtype = operands, attrs["dtype"]
        groups = (sym.floordiv(size, attrs["group"]) for size in shapes.axis_of(type, -1))
        scales = replace(type.resized(type.rank - 1, *groups), dtype=attrs["scale"] or DType.f32)
        zeros = [replace(scales, dtype=dtype)] * (dtype.lowest == 0)
        return replace(type, dtype=dtype), scales, *zeros

    def evaluate(
        self, node: Node, operands: Sequence[Array], number: Evaluate
    ) -> tuple[Array, ...]:
        (x,), group, dtype = operands, node.attrs["group"], node.attrs["dtype"]
        groups = x.astype(np.float32).reshape(*x.shape[:-1], x.shape[-1] // group, group)
        low, high = groups.min(-1, initial=0), groups.max(-1, initial=0)
        reach = high - low if dtype.lowest == 0 else np.abs(groups).max(-1)
        if (kept := node.results[1].type.dtype) is DType.f8e8m0:
            scale = convert(
                (reach.view(np.int32) & _EXPONENT).view(np.float32) / _binade(dtype), kept
            )
        else:
            scale = convert(reach / _LARGEST[dtype], kept)
            scale[scale == 0] = 1
        divisor = scale.astype(np.float32)
        scaled, zeros = groups / divisor[..., None], []
        scaled = scaled if dtype.is_float else np.rint(scaled)
        if dtype.lowest == 0:
            zeros = [convert(np.rint(-low / divisor), dtype)]
            scaled += zeros[0][..., None]
        return convert(scaled, dtype).reshape(x.shape), scale, *zeros

    def counts(self, node: Node) -> tuple[Count, ...]:
        return (Count("flop", replace(node.operands[0].type, dtype=DType.f32), 4),)

    def expand(self, b: Builder, operands: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        (x,), dtype = operands, attrs["dtype"]
        types, last = self.infer([x.type], attrs), x.type.rank - 1
        groups = views.regroup(b, x, last, 1, [types[1].extents[last], attrs["group"]])

        def extreme(kind: str) -> Value:
            return ew.widened(b, reduce(b, groups, -1, keepdim=False, kind=kind))

        def per_element(value: Value) -> Value:
            return views.permute(b, ew.as_dtype(b, value, DType.f32), [*range(last + 1), None])

        low = ew.MINIMUM(b, extreme("min"), 0) if dtype.lowest == 0 else None
        reach = ew.SUB(b, ew.RELU(b, extreme("max")), low) if low else extreme("abs_max")
        if (kept := types[1].dtype) is DType.f8e8m0:
            exponent = ew.BIT_AND(b, bits.retyped(b, reach, DType.i32), _EXPONENT)
            scale = ew.cast(
                b, ew.DIV(b, bits.retyped(b, exponent, DType.f32), _binade(dtype)), kept
            )
        else:
            scale = ew.as_dtype(b, ew.DIV(b, reach, _LARGEST[dtype]), kept)
            scale = ew.where(b, ew.CMP_EQ(b, scale, 0), 1, scale)
        divisor, zeros = per_element(scale), []
        scaled = ew.DIV(b, ew.widened(b, groups), divisor)
        scaled = scaled if dtype.is_float else ew.ROUND(b, scaled)
        if low:
            zero = ew.ROUND(b, ew.DIV(b, ew.NEG(b, low), ew.widened(b, scale)))
            zeros = [ew.cast(b, zero, dtype)]
            scaled = ew.ADD(b, scaled, per_element(zeros[0]))
        values = views.regroup(b, ew.cast(b, scaled, dtype), last, 2, [types[0].extents[last]])
        return [views.window(b, *pair) for pair in zip((values, scale, *zeros), types, strict=True)]


class _Dequant(Composite):
    """`(x - zero) * scale`, computed in `wide`. One scale and zero serve `block` elements along
    each axis."""

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        x, *others = operands
        for dim, count in enumerate(attrs["block"]):
            others = [
                other.resized(dim, x.shape[dim], other.extents[dim] * count) if count > 1 else other
                for other in others
            ]
        return (replace(shapes.broadcast("dequant", [x, *others]), dtype=attrs["dtype"]),)

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        shape, wide = [*map(number, node.result.type.extents)], node.attrs["wide"]
        x, *others = (widen(convert(operand, wide)) for operand in operands)
        for dim, count in enumerate(node.attrs["block"]):
            others = [np.repeat(other, count, dim) for other in others]
        x, scale, *zeros = (ew.clip_to(array, shape) for array in (x, *others))
        return convert(widen(convert(x - sum(zeros), wide)) * scale, wide)

    def counts(self, node: Node) -> tuple[Count, ...]:
        space = replace(node.result.type, dtype=node.attrs["wide"])
        return (Count("flop", space, len(node.operands) - 1),)

    def expand(self, b: Builder, operands: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        (x, *others), (type,) = operands, self.infer([x.type for x in operands], attrs)
        for dim, count in enumerate(attrs["block"]):
            others = [bits.spread(b, y, dim, count, type) for y in others]
        x, scale, *zeros = (ew.as_dtype(b, value, attrs["wide"]) for value in (x, *others))
        centred = ew.SUB(b, x, *zeros) if zeros else x
        return [views.window(b, ew.as_dtype(b, ew.MUL(b, centred, scale), type.dtype), type)]


QUANT = _Quant("quant")
DEQUANT = _Dequant("dequant")


def quant(
    b: Builder,
    x: Value,
    scheme: str = _SCHEME,
    group: int = 128,
    target_dtype: object = "fp8e4m3",
    scale_dtype: object = "f32",
) -> tuple[Value, ...]:
    """`x / scale` in `target_dtype`, the scales, and for an unsigned dtype the zero points."""
    last = specs.dimension(-1, specs.tensor(x, "quant").type.rank)
    dtype, scale = DType.from_name(target_dtype), DType.from_name(scale_dtype)
    shapes.check_kind("quant", x.type.dtype, shapes.FLOATS)
    length = specs.integer(group, "`group`")
    if scheme != _SCHEME or dtype not in _LARGEST:
        raise ProgramError(
            f"`quant` has no scheme {specs.describe(scheme)} for {dtype}",
            help=f'use "{_SCHEME}", with {" or ".join(map(str, _LARGEST))}',
        )
    if not scale.is_float or (dtype.lowest == 0 and scale is DType.f8e8m0):
        raise ProgramError(
            f"`quant` cannot scale {dtype} by {scale}", help='use `scale_dtype="f16"` or "f32"'
        )
    x = blocks.settle(b, x, [last])
    b.require(
        sym.equal(sym.mod(x.type.extents[last], length), 0) if length > 0 else 0,
        "`quant` cannot cut {} elements into groups of {}",
        x.type.extents[last],
        length,
        help="choose a group that divides the last axis, or pad the axis with `tf.pad`",
    )
    return b.emit_all(
        QUANT, x, group=length, dtype=dtype, scale=None if scale is DType.f32 else scale
    )


def dequant(
    b: Builder,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    group: object = None,
    dtype: object = "f32",
) -> Value:
    """`(x - zero) * scale`. `group` is the size of a block along the last axes."""
    given = [specs.tensor(y, "dequant") for y in (x, scale, *[zero] * (zero is not None))]
    x, *others = (views.pad_rank(b, blocks.settle(b, y), x.type.rank) for y in given)
    result = DType.from_name(dtype)
    for own in (given[1].type.dtype, result):
        shapes.check_kind("dequant", own, shapes.FLOATS, "give a float `scale` and `dtype`")
    block = _block(b, x.type, [y.type for y in given[1:]], group)
    is_exact = all(y.type.dtype.bits <= 8 or y.type.dtype is result for y in given)
    wide = result if result.bits == 16 and is_exact else DType.f32
    return b.emit(DEQUANT, x, *others, block=block, wide=wide, dtype=result)


def _block(b: Builder, x: TensorType, others: Sequence[TensorType], group: Any) -> tuple[int, ...]:
    """Along an axis that `group` leaves out, the ratio of the sizes; 1 where a scale broadcasts."""
    stated = [] if group is None else [specs.integer(n, "`group`") for n in specs.listed(group)]
    scale = others[0].padded(max(x.rank, others[0].rank)).shape
    ratios = [
        1 if n in (1, m) else exact_quotient(m, n) for m, n in zip(x.shape, scale, strict=False)
    ]
    block = [*ratios[: x.rank - len(stated)], *stated]
    problem = f"`dequant` cannot give {show_shape(x.shape)} a scale of {show_shape(scale)}"
    help = "give a scale, and a zero point, for each block; state the size of a block as `group`"
    is_alike = all(other.shape == others[0].shape for other in others) and len(scale) == x.rank
    if not is_alike or len(block) != x.rank or not all(type(n) is int and n > 0 for n in block):
        raise ProgramError(problem, help=help)
    counts = tuple(map(sym.upper_bound, filter(None, block)))
    for size, held, count in zip(x.shape, scale, counts, strict=True):
        if (held, count) != (1, 1):
            needed = sym.ceildiv(size, count)
            message = f"{problem}: an axis has {{}} blocks, and {{}} scales"
            b.require(sym.equal(needed, held), message, needed, held, help=help)
    return counts
