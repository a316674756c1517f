"""Turns a write through a view back into a write of the tensor itself.

AOTAutograd writes `x[0][:, at] = row` as three steps: take `x[0]`, update that, and put all of it
back. The first and the last would each copy `x[0]`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright import sym
from tilewright.ir import Builder, DType, Node, Value
from tilewright.lower.buffers import View, apply_view
from tilewright.lower.index import scattering
from tilewright.ops import elementwise as ew
from tilewright.ops import gather, scatter, views
from tilewright.ops.slicing import INSERT
from tilewright.sym import Int
from tilewright.torch.addresses import UPDATES, Addresses, own_view, write

_SCATTER_COST = 16
"""A scatter may take this many times as long for each element as a copy."""


class _Place(NamedTuple):
    """Where a part lies in the whole. If its axes are the whole's, it has `starts` along them."""

    view: View
    starts: tuple[Int, ...] | None


def put_back(b: Builder, part: Value, new: Value) -> Value | None:
    """`part` is a window or a strided view of a tensor. This is that tensor with `new` in its
    place, by the updates that made `new` of `part`. None if it was made otherwise."""
    node = part.node
    if node is None or node.op not in (views.WINDOW, views.STRIDED):
        return None
    if new.type.extents != part.type.extents:
        return None
    (whole,) = node.operands
    view = apply_view(node, own_view(whole))
    starts = node.attrs["starts"] if set(node.attrs.get("steps", ())) == {1} else None
    return view and _replay(b, whole, part, _Place(view, starts), new)


def _replay(b: Builder, whole: Value, part: Value, place: _Place, new: Value) -> Value | None:
    steps: list[Node] = []
    while not _is_same(new, part):
        if new.node is None or not (new.node.op in UPDATES or _keeps_all(new.node)):
            return None
        steps.append(new.node)
        new = new.node.operands[0]
    view: View | None = place.view
    result: Value | None = whole
    while steps:
        node = steps.pop()
        if view is None or result is None:
            return None
        if node.op is INSERT:
            has_axes = _long_axes(node.result, view).keys() == _long_axes(part, place.view).keys()
            result = _insert(b, result, node, _Place(view, place.starts if has_axes else None))
        elif node.op is scatter.SCATTER:
            result = _scatter_by_several(b, result, scatter.Scatter.of(node), view)
        elif node.op in UPDATES:
            result = _scatter(b, result, node, node.operands[0].type.extents, view)
        elif _merges_for_scatter(node, steps):
            result = _scatter(b, result, steps.pop(), node.operands[0].type.extents, view)
            steps.pop()
        else:
            view = apply_view(node, view)
    return result if view and view.coincides(place.view, part.type) else None


def _is_same(first: Value, second: Value) -> bool:
    """AOTAutograd repeats a chain of views for each use."""
    one, other = first.node, second.node
    if one and other and one.op.is_view and (one.op, one.attrs) == (other.op, other.attrs):
        return _is_same(one.operands[0], other.operands[0])
    return first is second


def _keeps_all(node: Node) -> bool:
    is_rearranged = node.op in (views.PERMUTE, views.RESHAPE)
    return is_rearranged and node.result.type.elements == node.operands[0].type.elements


def _merges_for_scatter(node: Node, later: list[Node]) -> bool:
    """Whether it merges axes for a scatter, and the step after that splits them again. Strides
    may not express the merged axes."""
    if len(later) < 2 or node.op is not views.RESHAPE or later[-2].op is not views.RESHAPE:
        return False
    is_undone = later[-2].result.type.extents == node.operands[0].type.extents
    return is_undone and later[-1].op in (scatter.INDEX_ADD, scatter.INDEX_COPY)


def _insert(b: Builder, whole: Value, insert: Node, place: _Place) -> Value | None:
    """`place` is that of the target of `insert`."""
    (target, update), offsets = insert.operands, insert.attrs["offsets"]
    by_stride = {stride: dim for (_, stride), dim in _long_axes(target, place.view).items()}
    axes = zip(whole.type.extents, own_view(whole).strides, strict=True)
    dims = [None if size == 1 else by_stride.get(stride) for size, stride in axes]
    starts = place.starts and tuple(
        start + (0 if dim is None else offsets[dim])
        for start, dim in zip(place.starts, dims, strict=True)
    )
    inner = _Place(place.view.shifted(offsets), starts)
    if result := _replay(b, whole, views.window(b, target, update.type, offsets), inner, update):
        return result
    if starts:
        return b.emit(INSERT, whole, views.permute(b, update, dims), offsets=starts)
    if sym.proves_le(target.type.elements, _SCATTER_COST * update.type.elements):
        return None
    addresses = Addresses(update.type.extents, inner.view.offset, inner.view.strides)
    return write(b, whole, addresses, update)


def _long_axes(x: Value, view: View) -> dict[tuple[Int, Int], int]:
    """By size and stride."""
    pairs = zip(x.type.extents, view.strides, strict=True)
    return {pair: dim for dim, pair in enumerate(pairs) if pair[0] != 1}


def _scatter_by_several(b: Builder, whole: Value, own: scatter.Scatter, view: View) -> Value:
    """The target of `own` lies at `view`."""
    (start, how), rank = scattering(own, view.shifted(own.offsets)), own.update.type.rank
    along = [0 if dim == own.dims[0] else None for dim in range(rank)]
    indices = [*zip((views.permute(b, x, along) for x in own.indices), how.strides, strict=True)]
    addresses = Addresses(own.update.type.extents, start.offset, start.strides, indices)
    return write(b, whole, addresses, own.update, own.combine)


def _scatter(
    b: Builder, whole: Value, node: Node, sizes: Sequence[Int], view: View
) -> Value | None:
    """The target of `node` is a reshape of the tensor with these `sizes` that lies at `view`."""
    (target, index, values), dim = node.operands, node.attrs["dim"]
    before, after = (
        sym.product(n) for n in (target.type.extents[:dim], target.type.extents[dim + 1 :])
    )
    cuts = range(len(sizes) + 1)
    first = next((at for at in cuts if sym.product(sizes[:at]) == before), None)
    end = next((at for at in reversed(cuts) if sym.product(sizes[at:]) == after), None)
    if first is None or end is None:
        return None
    gather.require_in_range(b, index, target.type.extents[dim])
    index = views.permute(b, ew.as_dtype(b, index, DType.i64), [0, *[None] * len(sizes[end:])])
    indices = []
    for at in reversed(range(first + 1, end)):
        indices.append((ew.MOD(b, index, sizes[at]), view.strides[at]))
        index = ew.FLOOR_DIV(b, index, sizes[at])
    indices.append((index, view.strides[first] if first < end else 0))
    shape = (*sizes[:first], index.type.extents[0], *sizes[end:])
    strides = (*view.strides[:first], 0, *view.strides[end:])
    addresses = Addresses(shape, view.offset, strides, indices)
    return write(b, whole, addresses, values, ew.ADD if node.op is scatter.INDEX_ADD else None)
