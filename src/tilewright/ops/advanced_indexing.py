"""Subscripts with several index tensors, which broadcast against each other as in NumPy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.ir import Builder, DType, TensorType, Value
from tilewright.ops import elementwise as ew
from tilewright.ops import gather, shapes, views
from tilewright.ops.generate import positions
from tilewright.ops.reshape import stretch
from tilewright.ops.subscripts import AxisSlice, cut_type


def spread_of(indices: Mapping[int, Value]) -> TensorType:
    """The type that the indices broadcast to."""
    for index in indices.values():
        remedy = "to select by a mask, use `tf.where`" * (index.type.dtype is DType.bool)
        shapes.check_kind("an index", index.type.dtype, shapes.INTEGERS, remedy)
    return shapes.broadcast("indexing", [index.type for index in indices.values()])


def take(b: Builder, x: Value, cuts: Sequence[AxisSlice], indices: Mapping[int, Value]) -> Value:
    """The axes of the indices, which are in range, and then the other axes of the window `cuts`.

    The axes from the first index to the last merge into one, to gather along. That would copy a
    view, so the tensor behind it is indexed instead.
    """
    node, lead = x.node, spread_of(indices).rank
    rest = [dim for dim in range(x.type.rank) if dim not in indices]
    if node and node.op is views.WINDOW and node.attrs.keys().isdisjoint(("block", "local")):
        outer = zip(node.attrs["starts"], node.attrs["steps"], cuts, strict=True)
        moved = [c._replace(start=at + step * c.start, step=step * c.step) for at, step, c in outer]
        return take(b, node.operands[0], moved, indices)
    if node and node.op is views.PERMUTE and {*node.attrs["dims"]} == {*range(x.type.rank)}:
        (source,), dims = node.operands, node.attrs["dims"]
        if source.type.rank == x.type.rank:
            own = [cuts[dims.index(dim)] for dim in range(len(dims))]
            found = take(b, source, own, {dims[dim]: index for dim, index in indices.items()})
            order = sorted(rest, key=dims.__getitem__)
            return views.permute(b, found, [*range(lead), *(lead + order.index(d) for d in rest)])
    return _merged(b, x, cuts, indices)


def _merged(b: Builder, x: Value, cuts: Sequence[AxisSlice], indices: Mapping[int, Value]) -> Value:
    first, end, spread = min(indices), max(indices) + 1, spread_of(indices)
    between = [dim for dim in range(first, end) if dim not in indices]
    part = cut_type(x.type, cuts).taking(between)
    like = replace(spread, shape=spread.shape + part.shape, extents=spread.extents + part.extents)
    count = x.type.taking(range(first, end)).elements
    dtype, rows = gather.index_dtype(count), None
    for dim in range(first, end):
        if dim in indices:
            index = views.pad_rank(b, ew.as_dtype(b, indices[dim], dtype), spread.rank)
            index = views.permute(b, index, [*range(spread.rank), *[None] * len(between)])
        else:
            index = positions(b, like, spread.rank + between.index(dim), dtype)
        index = index if cuts[dim].step == 1 else ew.MUL(b, index, cuts[dim].step)
        index = index if cuts[dim].start == 0 else ew.ADD(b, index, cuts[dim].start)
        rows = index if rows is None else ew.ADD(b, ew.MUL(b, rows, x.type.extents[dim]), index)
    assert rows is not None
    whole = [AxisSlice(0, *shapes.axis_of(x.type, dim)) for dim in range(first, end)]
    own = [*cuts[:first], *whole, *cuts[end:]]
    table = views.window(b, x, cut_type(x.type, own), [c.start for c in own], [c.step for c in own])
    table = views.regroup(b, table, first, end - first, [count])
    rows = views.regroup(b, stretch(b, rows, like), 0, like.rank, [like.elements])
    found = views.regroup(b, gather.lookup(b, table, rows, first), first, 1, like.extents)
    shape = (*found.type.shape[:first], *like.shape, *found.type.shape[first + like.rank :])
    found = views.window(b, found, replace(found.type, shape=shape))
    middle = first + spread.rank
    order = [*range(first, middle), *range(first), *range(middle, found.type.rank)]
    return views.permute(b, found, order)
