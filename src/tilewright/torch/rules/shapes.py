"""Views, copies, joins and new tensors. The IR has values and no strides, so a copy is nothing."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from tilewright import sym
from tilewright.ir import DType, TensorType, Value
from tilewright.ops import bits, derived, generate, join, slicing, views
from tilewright.ops import elementwise as ew
from tilewright.ops.specs import is_index
from tilewright.ops.unfold import UNFOLD, Walk
from tilewright.sym import Int
from tilewright.torch.addresses import locate
from tilewright.torch.reinplace import put_back
from tilewright.torch.rules.table import OpCall, axes, axis, rule
from tilewright.torch.strides import dense_order, is_view
from tilewright.torch.types import Declined

CONSTANTS = (
    "full full_like scalar_tensor zeros zeros_like ones ones_like empty.memory_format empty_like "
    "arange arange.start arange.start_step prims.iota"
)
"""Ops that read no elements."""


@rule("clone alias detach lift_fresh_copy _to_copy prims.convert_element_type")
def _convert(cx: OpCall, x: Value, *_: Any) -> Value:
    if x.type.dtype.is_float and cx.out.dtype.is_integer and cx.out.dtype.bits < 32:
        return cx.cast(x, DType.i32)  # PyTorch wraps where a cast would saturate
    return x


@rule("copy")
def _copy(cx: OpCall, target: Value, source: Value, *_: Any) -> Value:
    return cx.expand(_convert(cx, source), cx.out.shape)


@rule("view _unsafe_view unsqueeze squeeze squeeze.dim squeeze.dims")
def _view(cx: OpCall, x: Value, *_: Any) -> Value:
    return cx.reshape(x, cx.out.shape)


@rule("view.dtype")
def _view_as(cx: OpCall, x: Value, _: Any) -> Value:
    return bits.retyped(cx.b, x, cx.out.dtype)


@rule("expand")
def _expand(cx: OpCall, x: Value, *_: Any, implicit: bool) -> Value:
    return cx.expand(x, cx.out.shape)


@rule("permute")
def _permute(cx: OpCall, x: Value, dims: Sequence[int]) -> Value:
    return views.permute(cx.b, x, [axis(x, dim) for dim in dims])


@rule("t transpose.int")
def _transpose(cx: OpCall, x: Value, first: int = 0, second: int = -1) -> Value:
    swapped = {axis(x, first): axis(x, second), axis(x, second): axis(x, first)}
    return views.permute(cx.b, x, [swapped.get(dim, dim) for dim in range(x.type.rank)])


@rule("flip")
def _flip(cx: OpCall, x: Value, dims: Sequence[int]) -> Value:
    for dim in axes(x, dims) if dims else ():
        x = cx.part(x, dim, x.type.shape[dim] - 1, x.type.shape[dim], -1)
    return x


def _start(start: Int | None, extent: Int) -> Int:
    return sym.minimum(
        sym.maximum(derived.from_either_end(0 if start is None else start, extent), 0), extent
    )


def _constant_step(step: Int) -> int:
    if not isinstance(step, int):
        raise Declined("its step changes from call to call")
    return step


@rule("slice.Tensor")
def _slice(cx: OpCall, x: Value, dim: int, start: Int | None, end: Any, step: Int) -> Value:
    dim = axis(x, dim)
    first = _start(start, x.type.shape[dim])
    return cx.part(x, dim, first, cx.out.shape[dim], _constant_step(step))


@rule("select.int")
def _select(cx: OpCall, x: Value, dim: int, index: Int) -> Value:
    dim = axis(x, dim)
    row = cx.part(x, dim, derived.from_either_end(index, x.type.shape[dim]), 1)
    return views.permute(cx.b, row, [at for at in range(x.type.rank) if at != dim])


@rule("split.Tensor split_with_sizes")
def _split(cx: OpCall, x: Value, _: Any, dim: int) -> list[Value]:
    dim = axis(x, dim)
    sizes = [type.shape[dim] for type in cx.types]
    starts = itertools.accumulate([0, *sizes])
    return [cx.part(x, dim, start, size) for start, size in zip(starts, sizes, strict=False)]


@rule("unfold")
def _unfold(cx: OpCall, x: Value, dim: int, size: Int, step: Int) -> Value:
    if not x.type.rank:
        return cx.expand(x, cx.out.shape)
    dim = axis(x, dim)
    walks = [Walk(at, step if at == dim else 1) for at in range(x.type.rank)]
    return UNFOLD(cx.b, x, cx.out, [*walks, Walk(dim)])


@rule("as_strided")
def _as_strided(
    cx: OpCall, x: Value, sizes: Sequence[Int], strides: Sequence[Int], offset: Int | None
) -> Value:
    source = cx.node.args[0]
    order = dense_order(source.meta["val"])
    start = 0 if offset is None else offset
    last = start + sum(stride * (size - 1) for size, stride in zip(sizes, strides, strict=True))
    owns_memory = source.op == "call_function" and not is_view(source)
    is_inside = order is not None and sym.proves_le(last + 1, x.type.elements)
    if not is_inside or not (offset is None or owns_memory):
        raise Declined("it may read memory outside its operand")
    flat = cx.reshape(views.permute(cx.b, x, order or ()), [x.type.elements])
    distinct = [1 if stride == 0 else size for size, stride in zip(sizes, strides, strict=True)]
    walks = [Walk(0, sym.maximum(1, stride)) for stride in strides]
    like = TensorType.whole(x.type.dtype, distinct)
    return cx.expand(UNFOLD(cx.b, flat, like, walks, [start]), sizes)


@rule("slice_scatter")
def _slice_scatter(
    cx: OpCall, x: Value, source: Value, dim: int, start: Int | None, end: Any, step: Int
) -> Value:
    dim = axis(x, dim)
    return _insert(cx, x, source, dim, _start(start, x.type.shape[dim]), _constant_step(step))


def _insert(cx: OpCall, x: Value, source: Value, dim: int, first: Int, step: int = 1) -> Value:
    source, count = cx.cast(source, x.type.dtype), source.type.shape[dim]
    if count == 0:
        return x
    if (part := cx.part(x, dim, first, count, step)) is x:
        return source
    is_outermost = locate(x)[0].type.elements == x.type.elements
    if is_outermost and (whole := put_back(cx.b, part, source)):
        return whole
    if step != 1 and count != 1:
        source = _spread(cx, x, source, dim, first, step)
    offsets = tuple(first * (at == dim) for at in range(x.type.rank))
    return cx.b.emit(slicing.INSERT, x, source, offsets=offsets)


def _spread(cx: OpCall, x: Value, source: Value, dim: int, first: Int, step: int) -> Value:
    """The run of `x` from `first` on, with `source` at each `step`."""
    length = sym.maximum(0, (source.type.shape[dim] - 1) * step + 1)
    repeated = cx.part(join.repeat_interleave(cx.b, source, step, dim), dim, 0, length)
    places = generate.positions(cx.b, repeated.type, dim, DType.i64)
    is_hit = ew.CMP_EQ(cx.b, ew.MOD(cx.b, places, step), 0)
    return ew.where(cx.b, is_hit, repeated, cx.part(x, dim, first, length))


@rule("select_scatter")
def _select_scatter(cx: OpCall, x: Value, source: Value, dim: int, index: Int) -> Value:
    dim = axis(x, dim)
    source = cx.reshape(source, x.type.resized(dim, 1, 1).shape)
    return _insert(cx, x, source, dim, derived.from_either_end(index, x.type.shape[dim]))


@rule("cat")
def _cat(cx: OpCall, tensors: Sequence[Value], dim: int) -> Value:
    parts = [cx.cast(x, cx.out.dtype) for x in tensors if x.type.elements != 0]
    if len(parts) > 1:
        return join.concat(cx.b, parts, dim)
    return parts[0] if parts else _zeros(cx)


@rule("repeat")
def _repeat(cx: OpCall, x: Value, repeats: Sequence[Int]) -> Value:
    return derived.tiled(cx.b, x, repeats)


@rule("constant_pad_nd")
def _pad(cx: OpCall, x: Value, widths: Sequence[Int], value: float) -> Value:
    """A width below 0 crops."""
    starts = [0] * (x.type.rank - len(widths) // 2) + [-width for width in widths[-2::-2]]
    dtype = x.type.dtype
    fill = float(value) if dtype.is_float else int(bool(value) if dtype is DType.bool else value)
    return UNFOLD(cx.b, x, cx.out, [*map(Walk, range(x.type.rank))], starts, fill)


def _filled(cx: OpCall, value: Any) -> Value:
    scalar = cx.cast(value, cx.out.dtype)
    if scalar.node and scalar.node.op is generate.FILL:
        return generate.fill(cx.b, cx.out, scalar.node.attrs["value"])
    return cx.expand(scalar, cx.out.shape)


rule("full")(lambda cx, _, value: _filled(cx, value))
rule("full_like fill.Scalar fill.Tensor", takes_scalars=True)(lambda cx, _, x: _filled(cx, x))
rule("scalar_tensor", takes_scalars=True)(_filled)
rule("ones ones_like")(lambda cx, _: _filled(cx, 1))


@rule("zeros zeros_like empty.memory_format empty_like")
def _zeros(cx: OpCall, *_: Any) -> Value:
    return _filled(cx, 0)


@rule("prims.iota")
def _ramp(cx: OpCall, _: Any, start: Any, step: Any, requires_grad: bool = False) -> Value:
    if is_index(start) and is_index(step):
        return cx.b.emit(generate.IOTA, type=cx.out, start=start, step=step)
    if not cx.out.dtype.is_float:
        raise Declined("it counts integers in steps that are floats")
    counts = cx.wide(generate.arange(cx.b, cx.out.shape))
    return ew.ADD(cx.b, ew.MUL(cx.b, counts, cx.wide(step)), cx.wide(start))


rule("arange")(lambda cx, end: _ramp(cx, end, 0, 1))
rule("arange.start arange.start_step")(lambda cx, start, end, step=1: _ramp(cx, end, start, step))
