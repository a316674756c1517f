"""Reading and writing windows. Both clip to the valid elements, and never shift a window."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.ir import Attrs, Builder, Evaluate, Node, Op, Storage, TensorType, Value, Work
from tilewright.ir.indexing import IndexingMaps, keeping
from tilewright.ir.types import show_shape
from tilewright.layout import MeshAxis, varying_axes
from tilewright.lazy import Array
from tilewright.ops import blocks, shapes, specs, views
from tilewright.ops.elementwise import unify
from tilewright.ops.gather import gather_axis
from tilewright.ops.offsets import Side, require_inside
from tilewright.ops.reshape import stretch
from tilewright.ops.subscripts import AxisSlice, TileWindow, as_index, cut, unclipped
from tilewright.sym import Int


class Insert(Op):
    """The first operand with the second written at `offsets`, where it fits whole. The units along
    `shared` all write into one tensor. With `masks`, it is no op of the user's: it only keeps the
    rest of a carried value."""

    linear = ((0, 1),)

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        shapes.same_dtype("insert_slice", [operand.dtype for operand in operands])
        return (operands[0],)

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        target, update = operands
        result = target if target.flags.writeable else target.copy()
        offsets = node.attrs["offsets"]
        result[views.window_index(target, offsets, update.shape, [1] * update.ndim, number)] = (
            update
        )
        return result

    def indexing(self, node: Node) -> IndexingMaps:
        target, update = (operand.type for operand in node.operands)
        spans = enumerate(zip(node.attrs["offsets"], update.shape, strict=True))
        kept = {dim: dim for dim, span in spans if span == (0, target.shape[dim])}
        return IndexingMaps([keeping(target, kept)] * 2)

    def work(self, node: Node) -> Work:
        if node.attrs.get("masks"):
            return Work()
        target, update = (operand.type for operand in node.operands)
        return Work(reads=(update,), writes=(replace(update, storage=target.storage),))

    def merges(self, attrs: Attrs) -> frozenset[MeshAxis]:
        return frozenset(attrs.get("shared", ()))


INSERT = Insert("insert")


def _is_gather(item: object) -> bool:
    return isinstance(item, Value) and item.type.rank > 0


def _is_whole(item: object) -> bool:
    return isinstance(item, builtins.slice) and item.start is item.stop is item.step is None


def _spell_out(index: Any, rank: int) -> list[Any]:
    """One item per axis, and None for each new axis."""
    items = list(index) if isinstance(index, tuple) else [index]
    given = sum(item is not None and item is not ... for item in items)
    dots = [at for at, item in enumerate(items) if item is ...]
    if given > rank or len(dots) > 1:
        problem = "`...` appears twice" if given <= rank else f"{given} indices for rank {rank}"
        raise ProgramError(f"too many indices: {problem}", help="give at most one index per axis")
    at = dots[0] if dots else len(items)
    return [*items[:at], *[builtins.slice(None)] * (rank - given), *items[at + 1 :]]


def _select(b: Builder, x: Value, index: Any) -> tuple[Value, list[AxisSlice], list[int | None]]:
    """The tensor, its cut along each axis, and the axes of the result."""
    items = _spell_out(index, x.type.rank)
    per_axis = [item for item in items if item is not None]
    x = blocks.settle(b, x, [dim for dim, item in enumerate(per_axis) if not _is_whole(item)])
    cuts: list[AxisSlice] = []
    dims: list[int | None] = []
    for item in items:
        dim = len(cuts)
        if item is None or isinstance(item, builtins.slice | TileWindow) or _is_gather(item):
            dims.append(None if item is None else dim)
        if _is_whole(item) or _is_gather(item):
            cuts.append(AxisSlice(0, *shapes.axis_of(x.type, dim)))
        elif item is not None:
            cuts.append(cut(b, item, *shapes.axis_of(x.type, dim)))
    return x, cuts, dims


def _cut_type(type: TensorType, cuts: Sequence[AxisSlice]) -> TensorType:
    return replace(
        type, shape=tuple(c.capacity for c in cuts), extents=tuple(c.extent for c in cuts)
    )


def _skipped(cuts: Sequence[AxisSlice]) -> dict[str, Any]:
    """The attribute of a window that may start outside its tensor, for `frontend.alignment`."""
    skipped = tuple(c.skipped for c in cuts)
    return {"skipped": skipped} if any(count != 0 for count in skipped) else {}


def subscript(b: Builder, x: Value, index: Any) -> Value:
    """`x[index]`."""
    x, cuts, dims = _select(b, x, index)
    starts, steps = [c.start for c in cuts], [c.step for c in cuts]
    part = views.window(b, x, _cut_type(x.type, cuts), starts, steps, **_skipped(cuts))
    result = views.permute(b, part, dims)
    per_axis = [item for item in _spell_out(index, x.type.rank) if item is not None]
    gathers = [(dims.index(dim), item) for dim, item in enumerate(per_axis) if _is_gather(item)]
    if len(gathers) > 1:
        raise ProgramError("only one index may be a tensor", help="gather along one axis at a time")
    return gather_axis(b, result, gathers[0][1], gathers[0][0]) if gathers else result


def assign(b: Builder, x: Value, index: Any, value: Any) -> Value:
    """`x` after `x[index] = value`. The value broadcasts to the window."""
    x, cuts, dims = _select(b, blocks.settle(b, x), index)
    if any(map(_is_gather, _spell_out(index, x.type.rank))) or any(c.step != 1 for c in cuts):
        raise ProgramError(
            "only a contiguous window can be assigned",
            help="loop over the positions, or select with `tf.where`",
        )
    update = blocks.settle(b, unify(b, [x, value])[1])
    shapes.same_dtype("slice assignment", [x.type.dtype, update.type.dtype])
    target = _cut_type(x.type, cuts).taking(dims)
    while update.type.rank > target.rank and update.type.is_unit(0):
        update = views.permute(b, update, range(1, update.type.rank))
    written = shapes.broadcast("slice assignment", [target, update.type])
    if written.rank > target.rank or any(
        old == 1 and new != 1 and (valid, new) != (0, 0)
        for old, valid, new in zip(target.shape, target.extents, written.shape, strict=True)
    ):
        raise ProgramError(
            f"cannot assign shape {show_shape(update.type.shape)} to a window of shape "
            f"{show_shape(target.shape)}",
            help="make the window and the value equally large",
        )
    back = [dims.index(dim) if dim in dims else None for dim in range(x.type.rank)]
    given = update.type.padded(target.rank).taking(back)
    items = [item for item in _spell_out(index, x.type.rank) if item is not None]
    require_inside(
        b,
        [
            _side(b, item, own, shapes.axis_of(given, dim), x.type.extents[dim])
            for dim, (item, own) in enumerate(zip(items, cuts, strict=True))
        ],
    )
    update = views.permute(b, stretch(b, update, written), back)
    return _insert(b, x, update, [c.start for c in cuts], **_skipped(cuts))


def _side(b: Builder, item: Any, window: AxisSlice, value: shapes.Axis, whole: Int) -> Side:
    """What an item assignment is to write along one axis, before the tensor clips it."""
    if not isinstance(item, builtins.slice | TileWindow):
        return Side(0, 1, 1, whole)  # an index has its own check
    start, stop = unclipped(b, item, whole)
    length, repeats = (whole if stop is None else stop) - start, value[0] == 1
    if repeats:
        given = length * value[1]
    else:
        given = value[1] if stop is None else sym.minimum(length, value[1])
    limit = item.limit if isinstance(item, TileWindow) else 0
    return Side(start, given, sym.minimum(given, window.extent), whole, limit)


def slice(
    b: Builder,
    x: Value,
    starts: Sequence[Any],
    sizes: Sequence[Int],
    strides: Sequence[int] | None = None,
) -> Value:
    rank = specs.tensor(x, "slice").type.rank
    steps = (1,) * rank if strides is None else strides
    items = []
    for start, size, step in zip(
        *(_per_axis(v, rank) for v in (starts, sizes, steps)), strict=True
    ):
        first = as_index(b, start)
        ends = (first, first + specs.size(size) * specs.integer(step, "a stride"))
        low, high = (specs.Computed(end) if isinstance(end, int) else end for end in ends)
        items.append(builtins.slice(low, high, step))
    return subscript(b, x, tuple(items))


def _per_axis(values: Any, rank: int) -> Sequence[Any]:
    listed = specs.listed(values)
    if len(listed) != rank:
        raise ProgramError(
            f"{len(listed)} entries were given for a tensor of rank {rank}",
            help="give one entry per axis",
        )
    return listed


def insert_slice(b: Builder, dst: Value, update: Value, offsets: Sequence[Any]) -> Value:
    """`dst` with `update` written at `offsets`. What falls outside `dst` is dropped, unless the
    offset comes from data."""
    return insert_clipped(b, dst, update, offsets, is_checked=False)


def insert_clipped(
    b: Builder, dst: Value, update: Value, offsets: Sequence[Any], *, is_checked: bool
) -> Value:
    """If it `is_checked`, the caller has required that the window fits."""
    dst = blocks.settle(b, specs.tensor(dst, "insert_slice"))
    update = blocks.settle(b, unify(b, [dst, update])[1])
    if update.type.rank > dst.type.rank:
        raise ProgramError(
            f"cannot insert {show_shape(update.type.shape)} into {show_shape(dst.type.shape)}",
            help="the update cannot have more axes than the destination",
        )
    update = views.pad_rank(b, update, dst.type.rank)
    skips, starts, extents, sides = [], [], [], []
    for dim, offset in enumerate(_per_axis(offsets, dst.type.rank)):
        at = as_index(b, offset, "an offset")
        skip = sym.maximum(0, -at)
        stops = [at + update.type.extents[dim], dst.type.extents[dim]]
        given, limit = update.type.extents[dim], None
        if isinstance(offset, TileWindow) and update.type.shape[dim] == offset.size:
            stops.append(limit := offset.limit)
            given = sym.minimum(given, limit - at)
        skips.append(skip)
        starts.append(at + skip)
        extents.append(sym.maximum(0, sym.minimum(*(stop - at - skip for stop in stops))))
        sides.append(Side(at, given, extents[-1], stops[1], 0 if limit is None else limit))
    require_inside(b, () if is_checked else sides)
    update = views.window(b, update, replace(update.type, extents=tuple(extents)), skips)
    return _insert(b, dst, update, starts)


def _insert(b: Builder, dst: Value, update: Value, offsets: Sequence[Int], **attrs: Any) -> Value:
    shared: frozenset[MeshAxis] = frozenset()
    if dst.type.storage is Storage.gmem:
        shared = (varying_axes(offsets) | b.scope.control) - dst.type.varies
    result = b.emit(INSERT, dst, update, offsets=tuple(offsets), shared=shared, **attrs)
    if any(split.axis in result.type.varies for split in result.type.layout.splits):
        (result,) = blocks.meet(b, [result])
    return result


def flip(b: Builder, x: Value, axes: object = None) -> Value:
    """Reverses `axes`, or all of them."""
    rank = specs.tensor(x, "flip").type.rank
    dims = range(rank) if axes is None else specs.dimensions(axes, rank)
    steps = (-1 if dim in dims else None for dim in range(rank))
    return subscript(b, x, tuple(builtins.slice(None, None, step) for step in steps))


def split(b: Builder, x: Value, axis: int, num_splits: int) -> tuple[Value, ...]:
    """Equal parts along an axis."""
    dim = specs.dimension(axis, specs.tensor(x, "split").type.rank)
    parts = specs.integer(num_splits, "`num_splits`")
    whole = blocks.global_type(x.type).shape[dim]
    b.require(
        sym.equal(sym.mod(whole, parts), 0) if parts > 0 else 0,
        "cannot split {} elements into {} equal parts",
        whole,
        parts,
        help="choose a number of parts that divides the axis, or slice it",
    )
    length = sym.floordiv(whole, parts)
    before = (builtins.slice(None),) * dim
    return tuple(
        subscript(b, x, (*before, builtins.slice(part * length, (part + 1) * length)))
        for part in range(parts)
    )
