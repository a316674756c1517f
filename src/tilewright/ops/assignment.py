"""`x[index] = value` and `x[index] += value`, for any subscript."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.ir import Builder, TensorType, Value
from tilewright.ir.types import show_shape
from tilewright.layout import MeshAxis, varying_axes
from tilewright.ops import blocks, shapes, slicing, specs, views
from tilewright.ops.advanced_indexing import spread_of
from tilewright.ops.elementwise import ADD, unify
from tilewright.ops.offsets import Side, require_inside
from tilewright.ops.reshape import stretch
from tilewright.ops.scatter import SCATTER, Scatter, check_summable
from tilewright.ops.subscripts import AxisSlice, TileWindow, cut_type, unclipped
from tilewright.sym import Int


def set_at(b: Builder, x: Value, index: Any, value: Any, unique: bool = False) -> Value:
    """`x` after `x[index] = value`. `unique` promises that the index repeats no position."""
    x = specs.tensor(x, "set_at")
    return write(b, x, index, value, unique=specs.flag(unique, "`unique`"))


def add_at(
    b: Builder, x: Value, index: Any, value: Any, atomic: bool = False, unique: bool = False
) -> Value:
    """`x` with `value` added to `x[index]`, once for each time that a position is named, by any
    unit. With `atomic`, the terms may be added in any order."""
    flags = {"atomic": specs.flag(atomic, "`atomic`"), "unique": specs.flag(unique, "`unique`")}
    return write(
        b, specs.tensor(x, "add_at"), index, value, b.scope.mesh.axes, combine=ADD, **flags
    )


def write(
    b: Builder, x: Value, index: Any, value: Any, adders: Collection[MeshAxis] = (), **attrs: Any
) -> Value:
    """`attrs` are those of a `Scatter`. Along `adders`, units whose values differ write one tensor
    even if their positions do not."""
    x, items, cuts, _, indices, _ = selection = slicing.select(b, blocks.settle(b, x), index)
    update = blocks.settle(b, unify(b, [x, value])[1])
    shapes.same_dtype("slice assignment", [x.type.dtype, update.type.dtype])
    if attrs.get("combine"):
        check_summable("add_at", x.type.dtype)
    indices = {dim: blocks.settle(b, index) for dim, index in indices.items()}
    rest = [dim for dim in range(x.type.rank) if dim not in indices]
    window, lead = cut_type(x.type, cuts).taking(rest), 0
    if indices:
        spread = spread_of(indices)
        sizes = {"shape": spread.shape + window.shape, "extents": spread.extents + window.extents}
        window, lead = TensorType(window.dtype, **sizes), spread.rank  # type: ignore[arg-type]
    order = selection.order(lead)
    update, written = _fitted(b, update, window.taking(order))
    back = [order.index(at) if at in order else None for at in range(window.rank)]
    given = update.type.padded(len(order)).taking(back)
    sides = [Side(0, 1, 1, extent) for extent in x.type.extents]  # an index has its own check
    for at, dim in enumerate(rest, lead):
        if isinstance(items[dim], slice | TileWindow):
            sides[dim] = _side(
                b, items[dim], cuts[dim], shapes.axis_of(given, at), sides[dim].whole
            )
    require_inside(b, sides)
    update = views.permute(b, stretch(b, update, written), back)
    starts, steps = tuple(c.start for c in cuts), tuple(c.step for c in cuts)
    if not indices and not attrs.get("combine") and set(steps) <= {1}:
        return slicing.insert(b, x, update, starts, **selection.skipped)
    varying = varying_axes(starts).union(*(index.type.varies for index in indices.values()))
    shared = slicing.shared_axes(b, x, varying | update.type.varies.intersection(adders))
    scatter = Scatter(x, update, (), (), starts, steps, shared=shared, **attrs)
    scatter = scatter.by(b, indices) if indices else scatter
    return b.emit(
        SCATTER, x, scatter.update, *scatter.indices, **scatter.attrs, **selection.skipped
    )


def _fitted(b: Builder, update: Value, target: TensorType) -> tuple[Value, TensorType]:
    """The update without surplus leading axes, and the part of the target that it reaches."""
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
    return update, written


def _side(
    b: Builder, item: slice | TileWindow, window: AxisSlice, value: shapes.Axis, whole: Int
) -> Side:
    """What an item assignment is to write along one axis, before the tensor clips it."""
    start, stop = unclipped(b, item, whole)
    if window.step > 0:
        length = sym.ceildiv((whole if stop is None else stop) - start, window.step)
    else:
        start = whole - 1 if item.start is None else start
        length = sym.ceildiv(start - (-1 if stop is None else stop), -window.step)
    if value[0] == 1:
        given = length * value[1]
    else:
        given = value[1] if stop is None else sym.minimum(length, value[1])
    limit = item.limit if isinstance(item, TileWindow) else 0
    return Side(start, given, sym.minimum(given, window.extent), whole, limit)
