"""Reading and writing windows. Both clip to the valid elements, and never shift a window."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.ir import Attrs, Builder, Evaluate, Node, Op, Storage, TensorType, Value, Work
from tilewright.ir.indexing import IndexingMaps, keeping
from tilewright.ir.types import show_shape
from tilewright.layout import MeshAxis, varying_axes
from tilewright.lazy import Array
from tilewright.ops import blocks, shapes, specs, views
from tilewright.ops.advanced_indexing import spread_of, take
from tilewright.ops.elementwise import unify
from tilewright.ops.gather import checked, gather_axis
from tilewright.ops.offsets import Side, require_inside
from tilewright.ops.subscripts import AxisSlice, TileWindow, as_index, cut, cut_type
from tilewright.sym import Int


class Insert(Op):
    """The first operand with the second written at `offsets`, where it fits whole. The units along
    `shared` all write into one tensor. With `masks`, it is no op of the user's: it only keeps the
    rest of a carried value."""

    is_update = True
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


class Selection(NamedTuple):
    """What a subscript names."""

    x: Value
    items: list[Any]
    """One for each axis, as are the `cuts`. That of an index tensor is the whole axis."""
    cuts: list[AxisSlice]
    dims: list[int | None]
    """The axes that are kept or indexed by a tensor, with None for each new one."""
    indices: dict[int, Value]
    place: int
    """How many of the result's other axes come before those of the indices."""

    @property
    def skipped(self) -> dict[str, Any]:
        """The attribute of a window that may start outside its tensor, for `frontend.alignment`."""
        skipped = tuple(c.skipped for c in self.cuts)
        return {"skipped": skipped} if any(count != 0 for count in skipped) else {}

    def order(self, lead: int) -> list[int | None]:
        """The result's axes, among `lead` of the indices and then the axes without an index."""
        rest = [dim for dim in range(len(self.cuts)) if dim not in self.indices]
        kept = [dim for dim in self.dims if dim not in self.indices]
        others = [None if dim is None else lead + rest.index(dim) for dim in kept]
        return [*others[: self.place], *range(lead), *others[self.place :]]


def has_tensors(index: Any) -> bool:
    return any(map(_is_gather, index if isinstance(index, tuple) else [index]))


def select(b: Builder, x: Value, index: Any) -> Selection:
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
    indices = {dim: item for dim, item in enumerate(per_axis) if _is_gather(item)}
    is_in_place = len(indices) == 1 or (indices and _are_adjacent(index))
    return Selection(
        x, per_axis, cuts, dims, indices, dims.index(min(indices)) if is_in_place else 0
    )


def _are_adjacent(items: Sequence[Any]) -> bool:
    """Whether nothing stands between the tensors and the integers of a subscript."""
    basic = builtins.slice | TileWindow | type(...) | None
    found = [at for at, item in enumerate(items) if not isinstance(item, basic)]
    return found[-1] - found[0] < len(found)


def subscript(b: Builder, x: Value, index: Any) -> Value:
    """`x[index]`."""
    x, _, cuts, dims, indices, place = selection = select(b, x, index)
    if len(indices) > 1:
        indices = {dim: blocks.settle(b, index) for dim, index in indices.items()}
        spread = spread_of(indices)
        indices = {dim: checked(b, index, x.type.extents[dim]) for dim, index in indices.items()}
        found = take(b, blocks.settle(b, x), cuts, indices)
        if skipped := selection.skipped.get("skipped"):
            own = (count for dim, count in enumerate(skipped) if dim not in indices)
            found = views.window(b, found, found.type, skipped=(*[0] * spread.rank, *own))
        return views.permute(b, found, selection.order(spread.rank))
    starts, steps = [c.start for c in cuts], [c.step for c in cuts]
    part = views.window(b, x, cut_type(x.type, cuts), starts, steps, **selection.skipped)
    result = views.permute(b, part, dims)
    return gather_axis(b, result, indices[min(indices)], place) if indices else result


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
    return insert(b, dst, update, starts)


def shared_axes(b: Builder, target: Value, varying: frozenset[MeshAxis]) -> frozenset[MeshAxis]:
    """Those whose units write one tensor together, if their writes differ along `varying`."""
    is_global = target.type.storage is Storage.gmem
    return (varying | b.scope.control) - target.type.varies if is_global else frozenset()


def insert(b: Builder, dst: Value, update: Value, offsets: Sequence[Int], **attrs: Any) -> Value:
    shared = shared_axes(b, dst, varying_axes(offsets))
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
