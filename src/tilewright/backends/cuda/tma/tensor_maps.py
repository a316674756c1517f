"""Describes a tile of global memory as a box of a tensor map, so that TMA moves it.

TMA clips a box at the map's sizes, which the host sets. So each ragged extent must be a
size that the host knows, less the coordinate at which the tile starts. Rows may also end where data
says, at the cost of two more axes.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tilewright import sym
from tilewright.backends.cuda.code import KernelCode, Unsuitable
from tilewright.backends.cuda.indices import Indices
from tilewright.backends.cuda.lowering.tile_sizes import usual
from tilewright.backends.cuda.program import TensorMap
from tilewright.backends.cuda.shared import SharedTile
from tilewright.ir import TensorType
from tilewright.lower.buffers import Guard, View
from tilewright.sym import Apply, Int, Var, VarKind
from tilewright.sym.bounds import exact_quotient

_GRAIN, _MOST_RANK, _LONGEST_BOX, _LONGEST_STEP = 16, 5, 256, 8
_LARGEST_SIZE, _LARGEST_STRIDE = (1 << 31) - 1, (1 << 40) - 1
_FAR = 1 << 30


class TmaBox(NamedTuple):
    """One panel of a tile. The next panel is `map.box[0]` further along the first coordinate."""

    map: TensorMap
    coordinates: tuple[Int, ...]
    pieces: tuple[int, ...] = ()
    """If a row of the tile is in pieces in memory, their number along each of the next axes."""

    @property
    def rows(self) -> int:
        return math.prod(self.map.box[1:]) // math.prod(self.map.steps)


def each_panel(code: KernelCode, call: str, tile: SharedTile, start: Int, box: TmaBox) -> str:
    """`call` takes a panel's address in shared memory, and then its map and coordinates."""
    name, panels = code.tensor_map(box.map), tile.pitch // tile.panel
    counts = panels // math.prod(box.pieces), *box.pieces

    def statement(i: Int) -> str:
        panel = f"shared + {code.name(tile)} + {code.text(start + i * tile.rows * tile.panel)}"
        at = [*box.coordinates]
        for axis, count in enumerate(counts):
            at[axis] += sym.mod(i, count) * box.map.box[axis]
            i = sym.floordiv(i, count)
        return call.format(panel, ", ".join([name, *map(code.text, at)]))

    return code.each(panels, statement)


class _Axis(NamedTuple):
    stride: Int
    length: int
    coordinate: Int = 0
    size: Int | None = None
    """None if nothing clips it."""
    step: int = 1


def box_of(
    view: View,
    type: TensorType,
    staged: tuple[SharedTile, View, Sequence[int]],
    inside: Collection[Var],
    indices: Indices,
    *,
    stores: bool = False,
    bounds: Sequence[tuple[Guard, Int | None]] | None = None,
) -> TmaBox:
    """`inside` are the variables that only the kernel knows. A `BOX` gives its guards and their
    pitches as `bounds`."""
    tile, within, room = staged
    size = view.dtype.itemsize
    dims = sorted(
        (d for d, n in enumerate(room) if n > 1), key=lambda dim: usual(within.strides[dim])
    )
    is_vector, is_box = len(dims) == 1 and not stores, stores or bounds is not None
    is_shaped = len(dims) == 2 - is_vector or (is_box and len(dims) > 2)
    if not is_shaped or view.strides[dims[0]] != 1 or tile.panel < 2 * _GRAIN:
        raise Unsuitable("it is not a matrix with contiguous rows of 32 bytes or more")
    sides = [(view.strides[dim], room[dim], type.extents[dim]) for dim in dims]
    sides += [(_GRAIN // size, 1, 1)] * is_vector
    columns, *rows = sides
    pieces = tuple(room[dim] for dim in dims[1:] if usual(within.strides[dim]) * size < tile.pitch)
    is_odd = not is_vector and math.prod(length for _, length, _ in rows[len(pieces) :]) % 8
    is_whole = columns[1] * size * math.prod(pieces) == tile.pitch
    if max(row[1] for row in rows) > _LONGEST_BOX or is_odd or not is_whole:
        raise Unsuitable("its rows are not 8 to 256, in eights")
    if any(dim not in dims and not sym.proves_le(1, n) for dim, n in enumerate(type.extents)):
        raise Unsuitable("it may be empty")
    padded, outer = _padded(bounds or (), dict(zip(dims, sides, strict=False)))
    axes, offset = [padded.get(dims[0]) or _axis(*columns, inside)], view.offset
    if len(rows) == 1 and not padded and _ends_at_data(*rows[0][1:], inside):
        *ragged, offset = _ragged(*rows[0], offset, inside, size)
        axes += ragged
    else:
        pairs = zip([*dims[1:], -1], rows, strict=False)
        axes += (padded.get(dim) or _axis(*row, inside) for dim, row in pairs)
        offset -= sum(axis.coordinate * axis.stride for axis in axes[1:])
    axes += outer
    offset -= sum(axis.coordinate * axis.stride for axis in outer)
    base, rest = _apart(offset - axes[0].coordinate, inside)
    moves = []
    for atoms, factor in sym.terms_of(rest).items():
        moving = sym.product(atom for atom in atoms if not atom.vars.isdisjoint(inside))
        stride = sym.product(atom for atom in atoms if atom.vars.isdisjoint(inside)) * abs(factor)
        if factor < 0 and bounds is not None:  # a transposed convolution walks down its taps
            last = sym.upper_bound(moving)
            moving, base = moving - last, base - last * stride
        moves.append((moving if factor > 0 else -moving, stride))
    if bounds is not None:  # it has few axes to spare, and the finest takes the others' moves
        moves.sort(key=lambda move: sym.upper_bound(move[1]))
    for move in moves:
        _absorb(axes, *move)
    steps = [base, *(axis.stride for axis in axes[1:])]
    if any(indices.divisor(step * size, _GRAIN) < _GRAIN for step in steps):
        raise Unsuitable("its rows do not start on 16-byte boundaries")
    if indices.divisor(axes[0].coordinate * size, _GRAIN) < _GRAIN:
        raise Unsuitable("its columns do not start on a 16-byte boundary")
    row = 0 if axes[0].size is None else axes[0].size
    if stores and indices.divisor(row * size, _GRAIN) < _GRAIN:
        raise Unsuitable("a store would run on past the end of a row, to a 16-byte boundary")
    axes = [*map(_bounded, axes)]
    if len(axes) > _MOST_RANK or not all(_is_in_range(axis, size, inside) for axis in axes):
        raise Unsuitable("its address is not a tensor map's")
    sizes = (
        max(1, sym.upper_bound(axis.coordinate) + axis.length)
        if axis.size is None
        else sym.maximum(1, axis.size)
        for axis in axes
    )
    box = (tile.panel // size, *[1] * len(pieces), *(x.length for x in axes[1 + len(pieces) :]))
    every = tuple(axis.step for axis in axes)
    if max(every[: 1 + len(pieces)]) > 1:
        raise Unsuitable("its windows are too far apart")
    strides = tuple(axis.stride * size for axis in axes[1:])
    described = TensorMap(view.buffer, base * size, size, tuple(sizes), strides, box, every)
    return TmaBox(described, tuple(axis.coordinate for axis in axes), pieces)


def _padded(
    bounds: Sequence[tuple[Guard, Int | None]], sides: Mapping[int, tuple[Int, int, Int]]
) -> tuple[dict[int, _Axis], list[_Axis]]:
    """TMA gives zeros before an axis too, so each guard is one. The first result has those that
    the tile runs along, by its own axes."""
    along: dict[int, _Axis] = {}
    outer = []
    for (start, steps, limit), pitch in bounds:
        dims = [dim for dim in sides if steps[dim] != 0]
        if pitch is None or len(dims) > 1 or along.keys() & dims or sym.lower_bound(limit) < 1:
            raise Unsuitable("its padding is not along the axes of a box")
        if not dims:
            outer.append(_Axis(pitch, 1, start, limit))
            continue
        (stride, length, extent), step = sides[dims[0]], steps[dims[0]]
        if not isinstance(step, int) or stride != step * pitch or _limits(length, extent):
            raise Unsuitable("both its padding and its last window cut it")
        if not 0 < step <= _LONGEST_STEP or length * step > _LONGEST_BOX or stride == step > 1:
            raise Unsuitable("its windows are too far apart")
        along[dims[0]] = _Axis(pitch, length * step, start, limit, step)
    return along, outer


def _apart(value: Int, inside: Collection[Var]) -> tuple[Int, Int]:
    """The terms that the host knows, and the others."""
    terms = (sym.product(atoms) * factor for atoms, factor in sym.terms_of(value).items())
    known = sum(term for term in terms if sym.free_vars([term]).isdisjoint(inside))
    return known, value - known


def _unclamped(extent: Int) -> Int:
    is_clamped = isinstance(extent, Apply) and extent.function == "max" and extent.args[:-1] == (0,)
    return extent.args[-1] if isinstance(extent, Apply) and is_clamped else extent


def _limits(length: int, extent: Int) -> list[Int]:
    """Those of which an extent is the least, and that may cut the tile."""
    extent = _unclamped(extent)
    is_least = isinstance(extent, Apply) and extent.function == "min"
    return [
        limit
        for limit in (extent.args if isinstance(extent, Apply) and is_least else [extent])
        if not sym.proves_le(1 if sym.is_multiple(limit, length) else length, limit)
    ]


def _ends_at_data(length: int, extent: Int, inside: Collection[Var]) -> bool:
    limits = _limits(length, extent)
    has_data = any(var.kind is VarKind.DATA for var in sym.free_vars(limits))
    return has_data and (len(limits) > 1 or sym.upper_bound(_apart(limits[0], inside)[1]) > 0)


def _ragged(
    stride: Int, length: int, extent: Int, offset: Int, inside: Collection[Var], itemsize: int
) -> tuple[_Axis, _Axis, _Axis, Int]:
    """Three axes for rows whose end only the kernel knows, and what is left of the offset.

    The tile is the last rows of an axis of 2 ** 30, so that TMA clips it. A second axis moves that
    end to the true one. A third takes the 2 ** 30 rows off again, as addresses wrap at 2 ** 64.
    """
    terms = (sym.product(atoms) * n for atoms, n in sym.terms_of(_apart(offset, inside)[1]).items())
    steps = (exact_quotient(term, stride) for term in terms)
    start = sum(x for x in steps if x is not None and all(v in inside for v in sym.free_vars([x])))
    if sym.lower_bound(start) < 0:
        raise Unsuitable("its first row may be negative")
    end = sym.maximum(0, start + _unclamped(extent))
    return (
        _Axis(stride, length, _FAR - extent, _FAR),
        _Axis(stride, 1, end, sym.upper_bound(end) + 1),
        _Axis((1 << 64) // _FAR // itemsize - stride, 1, _FAR, _FAR + 1),
        offset - start * stride,
    )


def _bounded(axis: _Axis) -> _Axis:
    """Every start past the end loads the same zeros."""
    if axis.size is None or sym.upper_bound(axis.coordinate) + axis.length <= _LARGEST_SIZE:
        return axis
    return axis._replace(coordinate=sym.minimum(axis.coordinate, sym.maximum(1, axis.size)))


def _axis(stride: Int, length: int, extent: Int, inside: Collection[Var]) -> _Axis:
    is_filled, limits = sym.proves_le(1, extent), _limits(length, extent)
    if not limits:
        return _Axis(stride, length)
    size, rest = _apart(limits[0], inside)
    if sym.upper_bound(rest) > 0:  # the tiles are counted from the far end
        size, rest = size + sym.static_bound(rest), rest - sym.static_bound(rest)
    if len(limits) > 1 or not (is_filled or sym.proves_le(1, size)):
        raise Unsuitable("its end is not at one size that the host knows")
    return _Axis(stride, length, -rest, size)


def _absorb(axes: list[_Axis], steps: Int, stride: Int) -> None:
    """Adds a move to the coordinate of an axis that nothing clips, or else of a new one."""
    for at, axis in sorted(enumerate(axes), key=lambda pair: -sym.upper_bound(pair[1].stride)):
        scale = exact_quotient(stride, axis.stride) if axis.size is None else None
        if scale is not None:
            moved = axis._replace(coordinate=axis.coordinate + steps * scale)
            if sym.upper_bound(moved.coordinate) + moved.length <= _LARGEST_SIZE:
                axes[at] = moved
                return
    axes.append(_Axis(stride, 1, steps))


def _is_in_range(axis: _Axis, itemsize: int, inside: Collection[Var]) -> bool:
    size = 0 if axis.size is None else axis.size
    reach = max(sym.upper_bound(axis.coordinate) + axis.length, sym.upper_bound(size))
    return (
        sym.lower_bound(axis.coordinate) >= (0 if axis.size is None else -_LARGEST_SIZE)
        and reach <= _LARGEST_SIZE
        and sym.free_vars([axis.stride]).isdisjoint(inside)
        and sym.lower_bound(axis.stride) >= 0
        and sym.upper_bound(axis.stride) * itemsize <= _LARGEST_STRIDE
    )
