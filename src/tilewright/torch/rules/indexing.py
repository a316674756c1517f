"""Gathers and scatters."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from tilewright import sym
from tilewright.ir import DType, Value
from tilewright.lower.buffers import View
from tilewright.ops import assignment, gather, generate, scatter, views
from tilewright.ops import elementwise as ew
from tilewright.ops.advanced_indexing import spread_of
from tilewright.ops.bits import retyped
from tilewright.ops.slicing import Selection, select
from tilewright.torch.addresses import Addresses, locate, own_view, read, write
from tilewright.torch.rules.table import OpCall, axis, rule
from tilewright.torch.types import Declined

_TOP = 2**31 - 1


def _flat(cx: OpCall, x: Value) -> Value:
    return cx.reshape(x, [x.type.elements])


@rule("embedding")
def _embedding(cx: OpCall, table: Value, index: Value, *_: Any) -> Value:
    return _index_select(cx, table, 0, index)


@rule("index_select")
def _index_select(cx: OpCall, x: Value, dim: int, index: Value) -> Value:
    return cx.reshape(gather.index_select(cx.b, cx.lifted(x), _flat(cx, index), dim), cx.out.shape)


def _subscript(cx: OpCall, x: Value, indices: Sequence[Value | None]) -> Selection:
    """With indices that count from the start, and are checked."""
    b, given = cx.b, {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.type.dtype in (DType.bool, DType.u8) for index in given.values()):
        raise Declined("it selects by a mask, so its sizes depend on the data")
    is_empty = sym.product(spread_of(given).shape) == 0
    for dim in given:
        extent, index = x.type.shape[dim], cx.cast(given[dim], DType.i64)
        is_from_end = ew.AND(b, ew.CMP_LT(b, index, 0), ew.CMP_GE(b, index, -extent))
        given[dim] = ew.where(b, is_from_end, ew.ADD(b, index, extent), index)
        if not is_empty:
            gather.require_in_range(b, given[dim], extent)
    return select(b, x, tuple(given.get(dim, slice(None)) for dim in range(x.type.rank)))


def _one_axis(cx: OpCall, x: Value, indices: dict[int, Value]) -> tuple[Value, Value, int] | None:
    """A table, a vector of indices and their axis, if the indexed axes lie in memory as one."""
    sizes, strides, dims = x.type.shape, locate(x)[1].strides, [*indices]
    pairs = itertools.pairwise(dim for dim in dims if sizes[dim] != 1)
    if dims[-1] - dims[0] >= len(dims) or any(
        strides[i] != strides[j] * sizes[j] for i, j in pairs
    ):
        return None
    flat = indices[dims[0]]
    for dim in dims[1:]:
        flat = ew.ADD(cx.b, ew.MUL(cx.b, flat, sizes[dim]), indices[dim])
    count = sym.product(sizes[dim] for dim in dims)
    return (
        cx.reshape(x, [*sizes[: dims[0]], count, *sizes[dims[-1] + 1 :]]),
        _flat(cx, flat),
        dims[0],
    )


def _axis_by_axis(cx: OpCall, x: Value, indices: dict[int, Value]) -> Value | None:
    """If neighbouring axes each grow by an index of their own, as in upsampling: only the first
    gather then moves single elements, and the others move rows."""
    dims, rank = [*indices], spread_of(indices).rank
    spans = [at + rank - i.type.rank for i in indices.values() for at in i.type.long_dims()]
    grows = all(sym.proves_le(x.type.shape[dim], indices[dim].type.elements) for dim in dims)
    if not (1 < len(dims) == dims[-1] - dims[0] + 1 and grows and spans == sorted({*spans})):
        return None
    for dim in reversed(dims):
        x = gather.lookup(cx.b, x, _flat(cx, indices[dim]), dim)
    return cx.reshape(x, cx.out.shape)


@rule("index.Tensor _unsafe_index.Tensor")
def _index(cx: OpCall, x: Value, indices: Sequence[Value | None]) -> Value:
    at = _subscript(cx, x, indices)
    if found := _axis_by_axis(cx, x, at.indices):
        return found
    if merged := _one_axis(cx, x, at.indices):
        return cx.reshape(gather.lookup(cx.b, *merged), cx.out.shape)
    base, view = locate(x)  # an input with gaps has no axes to merge, only its memory
    rest = [stride for dim, stride in enumerate(view.strides) if dim not in at.indices]
    spread, after = [0] * spread_of(at.indices).rank, [1] * len(rest[at.place :])
    moves = [
        (cx.reshape(index, (*index.type.shape, *after)), view.strides[dim])
        for dim, index in at.indices.items()
    ]
    strides = [*rest[: at.place], *spread, *rest[at.place :]]
    return read(cx.b, base, Addresses(cx.out.shape, view.offset, strides, moves))


@rule("index_put _unsafe_index_put")
def _index_put(
    cx: OpCall, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool
) -> Value:
    mask = indices[0]
    if len(indices) == 1 and mask and mask.type.dtype is DType.bool and values.type.elements == 1:
        mask = cx.reshape(mask, (*mask.type.shape, *[1] * (x.type.rank - mask.type.rank)))
        value = cx.cast(cx.reshape(values, ()), x.type.dtype)
        return ew.where(cx.b, mask, ew.ADD(cx.b, x, value) if accumulate else value, x)
    at = _subscript(cx, x, indices)
    rest = [size for dim, size in enumerate(x.type.shape) if dim not in at.indices]
    shape = (*rest[: at.place], *spread_of(at.indices).shape, *rest[at.place :])
    values = cx.reshape(values, values.type.shape[max(0, values.type.rank - len(shape)) :])
    values = cx.expand(cx.cast(values, x.type.dtype), shape)
    if not (merged := _one_axis(cx, x, at.indices)):
        combine = ew.ADD if accumulate else None
        return assignment.write(cx.b, x, tuple(at.items), values, combine=combine, checked=False)
    table, flat, dim = merged
    values = cx.reshape(values, table.type.resized(dim, *flat.type.shape * 2).shape)
    update = scatter.index_add if accumulate else scatter.index_copy
    return cx.reshape(update(cx.b, table, flat, values, dim), x.type.shape)


def _elements(cx: OpCall, x: Value, view: View, dim: int, index: Value) -> Addresses:
    """What `gather` reads of `x`, which lies at `view`. An index that was expanded along the last
    axes names whole rows."""
    dim, shape = axis(x, dim), cx.lifted(index).type.shape
    if index.node and index.node.op is views.EXPAND:
        index = index.node.operands[0]
    index = cx.cast(index, DType.i64)
    gather.require_in_range(cx.b, index, x.type.shape[dim])
    strides = [0 if at == dim else stride for at, stride in enumerate(view.strides)]
    return Addresses(shape, view.offset, strides, [(index, view.strides[dim])])


@rule("gather")
def _gather(cx: OpCall, x: Value, dim: int, index: Value, sparse_grad: bool) -> Value:
    if index.type.elements == 0:
        return generate.fill(cx.b, cx.out, 0)
    base, view = locate(x := cx.lifted(x))
    return cx.reshape(read(cx.b, base, _elements(cx, x, view, dim, index)), cx.out.shape)


@rule("scatter.src scatter.value", takes_scalars=True)
def _scatter(cx: OpCall, x: Value, dim: int, index: Value, src: Any, combine: Any = None) -> Value:
    if index.type.elements == 0:
        return x
    x, source, like = cx.lifted(x), cx.cast(src, x.type.dtype), cx.lifted(index).type
    source = views.window(cx.b, source, like) if source.type.rank else cx.expand(source, like.shape)
    if x.type.rank == 1:  # the scatter's own check is enough
        addresses = Addresses(like.shape, 0, [0], [(cx.cast(index, DType.i64), 1)])
    else:
        addresses = _elements(cx, x, own_view(x), dim, index)
    return cx.reshape(write(cx.b, x, addresses, source, combine), cx.out.shape)


rule("scatter_add")(lambda cx, x, dim, index, src: _scatter(cx, x, dim, index, src, ew.ADD))


@rule("scatter_reduce.two")
def _scatter_reduce(
    cx: OpCall, x: Value, dim: int, index: Value, src: Value, kind: str, include_self: bool
) -> Value:
    """An extreme is the maximum of keys of 32 bits, which a GPU has as an atomic op."""
    b, dtype = cx.b, x.type.dtype
    if kind == "sum":
        x = x if include_self else _scatter(cx, x, dim, index, 0)
        return _scatter(cx, x, dim, index, src, ew.ADD)
    if kind not in ("amax", "amin") or dtype.bits > 32:
        raise Declined("only sums, and extremes of up to 32 bits, are implemented")

    def ordered(word: Value) -> Value:
        """From the bits of a float to an integer with its order, and back."""
        return ew.BIT_XOR(b, word, ew.BIT_AND(b, ew.SHIFT_RIGHT(b, word, 31), _TOP))

    def turned(word: Value) -> Value:
        return ew.BIT_NOT(b, word) if kind == "amin" else word

    def key(x: Value) -> Value:
        if not dtype.is_float:
            return turned(cx.cast(x, DType.i32))
        word = turned(ordered(retyped(b, cx.wide(x), DType.i32)))
        return ew.where(b, ew.isnan(b, x), _TOP, word)

    keys = key(x) if include_self else _scatter(cx, key(x), dim, index, ~_TOP)
    found = turned(_scatter(cx, keys, dim, index, key(src), ew.MAXIMUM))
    return retyped(b, ordered(found), DType.f32) if dtype.is_float else found
