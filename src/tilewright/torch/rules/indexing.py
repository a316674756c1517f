"""Gathers and scatters. Several indices become one: into the axes that they index, merged, or
where that would copy the tensor, into its memory."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright import sym
from tilewright.ir import DType, Value
from tilewright.lower.buffers import View
from tilewright.ops import elementwise as ew
from tilewright.ops import gather, generate, scatter, shapes, views
from tilewright.sym import Int
from tilewright.torch.addresses import Addresses, locate, own_view, read, write
from tilewright.torch.rules.table import OpCall, axis, rule
from tilewright.torch.types import Declined


def _flat(cx: OpCall, x: Value) -> Value:
    return cx.reshape(x, [x.type.elements])


@rule("embedding")
def _embedding(cx: OpCall, table: Value, index: Value, *_: Any) -> Value:
    return _index_select(cx, table, 0, index)


@rule("index_select")
def _index_select(cx: OpCall, x: Value, dim: int, index: Value) -> Value:
    return cx.reshape(gather.index_select(cx.b, cx.lifted(x), _flat(cx, index), dim), cx.out.shape)


class _Places(NamedTuple):
    """What `x[indices]` reads."""

    x: Value
    indices: dict[int, Value]
    """By axis, each in range."""
    spread: tuple[Int, ...]
    """The shape that they broadcast to."""

    @property
    def around(self) -> tuple[list[int], list[int]]:
        """The axes of `x` that the result has before those of the indices, and after."""
        rest = [dim for dim in range(self.x.type.rank) if dim not in self.indices]
        at = min(self.indices) if self.are_adjacent else 0
        return rest[:at], rest[at:]

    @property
    def are_adjacent(self) -> bool:
        return max(self.indices) - min(self.indices) < len(self.indices)

    @property
    def shape(self) -> tuple[Int, ...]:
        before, after = ([self.x.type.shape[dim] for dim in dims] for dims in self.around)
        return (*before, *self.spread, *after)

    def merged(self, cx: OpCall) -> tuple[Value, Value, int] | None:
        """A table, a vector of indices and their axis. None if the table would be a copy."""
        sizes, strides, dims = self.x.type.shape, locate(self.x)[1].strides, [*self.indices]
        pairs = itertools.pairwise(dim for dim in dims if sizes[dim] != 1)
        if not self.are_adjacent or any(strides[i] != strides[j] * sizes[j] for i, j in pairs):
            return None
        flat = self.indices[dims[0]]
        for dim in dims[1:]:
            flat = ew.ADD(cx.b, ew.MUL(cx.b, flat, sizes[dim]), self.indices[dim])
        count = sym.product(sizes[dim] for dim in dims)
        table = cx.reshape(self.x, [*sizes[: dims[0]], count, *sizes[dims[-1] + 1 :]])
        return table, _flat(cx, flat), dims[0]

    def addresses(self, cx: OpCall, view: View) -> Addresses:
        before, after = ([view.strides[dim] for dim in dims] for dims in self.around)
        indices = [
            (cx.reshape(index, (*index.type.shape, *[1] * len(after))), view.strides[dim])
            for dim, index in self.indices.items()
        ]
        strides = [*before, *[0] * len(self.spread), *after]
        return Addresses(self.shape, view.offset, strides, indices)


def _places(cx: OpCall, x: Value, indices: Sequence[Value | None]) -> _Places:
    b = cx.b
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.type.dtype in (DType.bool, DType.u8) for index in given.values()):
        raise Declined("it selects by a mask, so its sizes depend on the data")
    spread = shapes.broadcast("index", [index.type for index in given.values()]).shape
    for dim in given:
        extent, index = x.type.shape[dim], cx.cast(given[dim], DType.i64)
        is_from_end = ew.AND(b, ew.CMP_LT(b, index, 0), ew.CMP_GE(b, index, -extent))
        given[dim] = ew.where(b, is_from_end, ew.ADD(b, index, extent), index)
        if sym.product(spread) != 0:
            gather.require_in_range(b, given[dim], extent)
    return _Places(x, given, spread)


@rule("index.Tensor _unsafe_index.Tensor")
def _index(cx: OpCall, x: Value, indices: Sequence[Value | None]) -> Value:
    places = _places(cx, x, indices)
    if merged := places.merged(cx):
        return cx.reshape(gather.lookup(cx.b, *merged), cx.out.shape)
    base, view = locate(x)
    return read(cx.b, base, places.addresses(cx, view))


@rule("index_put _unsafe_index_put")
def _index_put(
    cx: OpCall, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool
) -> Value:
    mask = indices[0]
    if len(indices) == 1 and mask and mask.type.dtype is DType.bool and values.type.elements == 1:
        mask = cx.reshape(mask, (*mask.type.shape, *[1] * (x.type.rank - mask.type.rank)))
        value = cx.cast(cx.reshape(values, ()), x.type.dtype)
        return ew.where(cx.b, mask, ew.ADD(cx.b, x, value) if accumulate else value, x)
    places = _places(cx, x, indices)
    values = cx.reshape(values, values.type.shape[max(0, values.type.rank - len(places.shape)) :])
    values = cx.expand(cx.cast(values, x.type.dtype), places.shape)
    if not (merged := places.merged(cx)):
        return write(cx.b, x, places.addresses(cx, own_view(x)), values, adds=accumulate)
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
def _scatter(cx: OpCall, x: Value, dim: int, index: Value, src: Any, adds: bool = False) -> Value:
    if index.type.elements == 0:
        return x
    x, source, like = cx.lifted(x), cx.cast(src, x.type.dtype), cx.lifted(index).type
    source = views.window(cx.b, source, like) if source.type.rank else cx.expand(source, like.shape)
    addresses = _elements(cx, x, own_view(x), dim, index)
    return cx.reshape(write(cx.b, x, addresses, source, adds=adds), cx.out.shape)


rule("scatter_add")(lambda cx, x, dim, index, src: _scatter(cx, x, dim, index, src, adds=True))
