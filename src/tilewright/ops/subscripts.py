"""What one item of a subscript selects along its axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.ir import Builder, TensorType, Value
from tilewright.ops import blocks, specs
from tilewright.ops.indices import index_of
from tilewright.sym import Int


@dataclass(frozen=True)
class TileWindow:
    """The variable of a `tile` loop: `size` elements from `start`, none at or past `limit`."""

    start: Int
    size: Int
    limit: Int

    def __repr__(self) -> str:
        return str(self.start)


@dataclass(frozen=True)
class Bound:
    """A computed index, and how it was computed, which decides whether it counts from the end."""

    value: Int
    form: Int
    """The value, with the loop variables and coordinates that this trace has folded away."""
    minuend: Int | None = None
    """The size `n`, if it was written `n - k`."""


class AxisSlice(NamedTuple):
    start: Int
    capacity: Int
    extent: Int
    step: int = 1
    skipped: Int = 0
    """The leading elements of the window that lie outside the axis, and so are left out."""


def cut_type(type: TensorType, cuts: Sequence[AxisSlice]) -> TensorType:
    return replace(
        type, shape=tuple(c.capacity for c in cuts), extents=tuple(c.extent for c in cuts)
    )


def as_index(b: Builder, value: Any, what: str = "an index") -> Int:
    if isinstance(value, TileWindow):
        return value.start
    if isinstance(value, Bound):
        return value.value
    if isinstance(value, Value) and value.type.dtype.is_integer:
        value = blocks.settle(b, value)
        if all(map(value.type.is_unit, range(value.type.rank))):
            return index_of(b, value)
    if not specs.is_index(value):
        raise ProgramError(
            f"{what} must be an integer, not {specs.describe(value)}",
            help="to take several positions, index by a tensor, as in `x[tf.stack([0, 2])]`"
            if isinstance(value, list)
            else "use an integer, a loop variable or an integer scalar; divide with `//`",
        )
    return value if isinstance(value, sym.Sym) else int(value)


class _End(NamedTuple):
    """An index, or one end of a slice."""

    at: Int
    form: Int
    from_end: Int
    """1 where it counts from the end of the axis, and else 0."""

    def along(self, extent: Int) -> Int:
        return self.at + self.from_end * extent


def _end(b: Builder, item: Any, extent: Int) -> _End:
    """A negative size counts from the end, and so does a negated position, such as `-i`. Any
    other position is a place before the axis, and so is the axis's own size less too much."""
    index = as_index(b, item)
    form = item.form if isinstance(item, Bound) else index
    is_size = type(item) is int or (isinstance(item, Bound) and sym.is_static(form))
    is_negated = isinstance(item, Bound | Value) and max(sym.terms_of(form).values(), default=0) < 0
    from_end = sym.less(index, 0) if is_size or is_negated else 0
    if isinstance(item, Bound) and item.minuend is not None and from_end != 0:
        from_end = sym.minimum(from_end, 1 - sym.equal(item.minuend, extent))
    return _End(index, form, from_end)


def cut(b: Builder, item: Any, capacity: Int, extent: Int) -> AxisSlice:
    if isinstance(item, TileWindow):
        stops = (item.start + item.size, item.limit, extent)
        return _clipped(b, item.start, stops, item.size, 1, capacity)
    if not isinstance(item, slice):
        end = _end(b, item, extent)
        index = end.along(extent)
        b.require(
            sym.minimum(sym.less_equal(0, index), sym.less(index, extent)),
            "index {} is out of range for an axis of {} elements",
            end.at,
            extent,
            help="keep the index inside the axis, or use a slice, which clips",
        )
        return AxisSlice(index, 1, 1)
    step = 1 if item.step is None else specs.integer(item.step, "the step of a slice")
    if step == 0:
        raise ProgramError("the step of a slice cannot be 0", help="leave it out, or use 1")
    start, stop = _ends(b, item, extent)
    if step < 0:
        return _backwards(start, stop, step, capacity, extent)
    start = start or _End(0, 0, 0)
    if stop and start.from_end == 0:
        stop = _keeping_its_size(b, start, stop, extent)
    if start.from_end == 0 or not stop or stop.from_end == 1 or type(item.start) is int:
        return _forwards(b, start, stop, step, capacity, extent)
    # `i - 1 : i + 31` is empty where its start counts from the end, and must not pass for a window.
    found, length = _forwards(b, start, stop, step, capacity, extent), stop.at - start.at
    straddles = sym.minimum(start.from_end, sym.less(0, stop.at), sym.less(found.extent, 1))
    is_window = straddles != 0 and sym.is_static(length) and sym.proves_le(0, length)
    room = sym.ceildiv(length, step) if is_window else found.capacity
    return found._replace(capacity=room, skipped=straddles * -start.at)


def unclipped(b: Builder, item: slice | TileWindow, extent: Int) -> tuple[Int, Int | None]:
    """The start and the stop of a window that runs forwards."""
    if isinstance(item, TileWindow):
        return item.start, sym.minimum(item.start + item.size, item.limit)
    start, stop = _ends(b, item, extent)
    return start.along(extent) if start else 0, stop.along(extent) if stop else None


def _ends(b: Builder, item: slice, extent: Int) -> tuple[_End | None, _End | None]:
    start, stop = (None if x is None else _end(b, x, extent) for x in (item.start, item.stop))
    if start and stop and _slides(start, stop):
        return start._replace(from_end=0), stop._replace(from_end=0)
    return start, stop


def _slides(start: _End, stop: _End) -> bool:
    """Whether they bound a window that moves with a position, and has an end inside the axis."""
    is_window = not sym.is_static(start.form) and sym.is_static(stop.form - start.form)
    return is_window and any(
        max(sym.terms_of(end.form).values(), default=0) > 0 for end in (start, stop)
    )


def _keeping_its_size(b: Builder, start: _End, stop: _End, extent: Int) -> _End:
    """`x[: k - 2]` must have the type of `x[2:k]`, so at open sizes its stop cannot count from the
    end as well. The sizes at which it would select something are refused."""
    terms = sym.terms_of(stop.at)
    rises = terms.get(()) == extent or any(atoms and n > 0 for atoms, n in terms.items())
    if isinstance(stop.from_end, int) or not rises or sym.upper_bound(stop.at) <= 0:
        return stop
    b.require(
        sym.maximum(1 - stop.from_end, sym.less_equal(stop.at + extent, start.at)),
        "this slice stops at {}, but its stop is not negative at every size",
        stop.at,
        help="to count from the end, write `x.shape[axis] - k`; to select nothing, `max(0, stop)`",
        implied=True,
    )
    return stop._replace(from_end=0)


def _backwards(
    start: _End | None, stop: _End | None, step: int, capacity: Int, extent: Int
) -> AxisSlice:
    first = sym.minimum(start.along(extent), extent - 1) if start else extent - 1
    below = sym.maximum(stop.along(extent), -1) if stop else -1
    count = sym.maximum(0, sym.ceildiv(first - below, -step))
    moves = start and start.from_end == 0 and not sym.is_static(start.form)
    skipped = sym.maximum(0, start.at - extent + 1) if start and moves else 0
    room = sym.minimum(sym.static_bound(count), capacity)
    return AxisSlice(first, room, count, step, sym.ceildiv(skipped, -step) * sym.positive(count))


def _forwards(
    b: Builder, start: _End, stop: _End | None, step: int, capacity: Int, extent: Int
) -> AxisSlice:
    first = start.at if start.from_end == 0 else sym.maximum(start.along(extent), 0)
    if not stop and step == start.from_end == 1 and isinstance(start.at, sym.Sym):
        wanted = -start.at  # so that `x[-k:]` has the type of `x[:k]`
        room = wanted if sym.is_static(wanted) else sym.minimum(sym.static_bound(wanted), capacity)
        return AxisSlice(first, room, sym.minimum(wanted, extent))
    if not stop or stop.from_end != 0:
        limit = stop.along(extent) if stop else extent
        room = limit - extent + capacity - first
        stops = (limit, extent) if stop and stop.from_end != 1 else (limit,)
        return _clipped(b, first, stops, room if sym.is_static(room) else capacity, step, capacity)
    length = stop.at - first
    if not sym.is_static(length):
        length = sym.minimum(sym.static_bound(length), capacity)
    return _clipped(b, first, (stop.at, extent), length, step, capacity)


def _clipped(
    b: Builder, start: Int, stops: Sequence[Int], length: Int, step: int, whole: Int
) -> AxisSlice:
    # What falls before the tensor is dropped, and the rest keeps its places on the step's grid.
    skipped = sym.ceildiv(sym.maximum(0, -start), step)
    first = start + skipped * step
    count = sym.maximum(0, sym.ceildiv(sym.minimum(*(stop - first for stop in stops)), step))
    capacity = sym.maximum(0, sym.ceildiv(length, step))
    if count == 0 and capacity != 0 and whole != 0:
        b.warn(f"this slice lies wholly outside its axis of {whole} elements, so it is empty")
    moved = 0 if skipped == 0 or capacity == 1 else skipped * sym.positive(count)
    return AxisSlice(first, capacity, count, step, moved)
