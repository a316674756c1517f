"""Changes of a nest's loops, which let two nests run in the same ones.

Reshapes, slices and transposes are only strides here, so one rule sees through them all: two loops
are the same if they step through a shared buffer alike. A loop of `t * 512` trips with stride 1
meets the loops `[t, 4, 128]` by being split in three. If the other nest reads only a half of each
row, the loop over the two halves is left over, and is unrolled.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from tilewright import sym
from tilewright.ir import DType
from tilewright.lower.nest import CONSTANT, Access, Nest, Term, counter
from tilewright.ops import elementwise as ew
from tilewright.ops.reduce import ABS_MAX, MEAN, Reduction
from tilewright.sym import Int
from tilewright.sym.bounds import exact_quotient

_N = TypeVar("_N", bound=Nest)
_UNROLLED = (2, 3, 4)


def substituted(nest: _N, indices: Sequence[Access], extents: Sequence[Int]) -> _N:
    """In new loops. `indices` gives the index of each old loop as a number of the new ones."""

    def moved(access: Access) -> Access:
        own = [(access.step(axis), indices[axis]) for axis in access.axes]
        moves = (
            [step * index.step(at) for step, index in own if at in index.axes]
            for at in range(len(extents))
        )
        offset = sum((step * index.offset for step, index in own), access.offset)
        return access._replace(offset=offset, strides=tuple(sum(x) if x else None for x in moves))

    reduced = sorted({at for axis in nest.reduced for at in indices[axis].axes})
    return replace(nest.with_accesses(moved), extents=tuple(extents), reduced=tuple(reduced))


def reversed_along(nest: _N, axis: int) -> _N:
    indices = [counter(at, len(nest.extents)) for at in range(len(nest.extents))]
    steps = tuple(None if step is None else -1 for step in indices[axis].strides)
    indices[axis] = indices[axis]._replace(offset=nest.extents[axis] - 1, strides=steps)
    return substituted(nest, indices, nest.extents)


def writer_indices(
    store: Access, stored: Sequence[Int], load: Access, loaded: Sequence[Int]
) -> list[Access] | None:
    """The trip in which `store` wrote what each trip of `load` reads, if that is provably so.
    `stored` and `loaded` are the extents of their loops."""
    axes = sorted(store.moving, key=lambda axis: -sym.upper_bound(store.step(axis)))
    offsets: list[Int] = [0] * len(stored)
    steps: list[list[Int | None]] = [[None] * len(loaded) for _ in stored]
    rest, loops = load.offset - store.offset, load.moving
    for axis in axes:
        stride = store.step(axis)
        if sym.lower_bound(stride) < 0:
            return None
        for atoms, factor in sym.terms_of(rest).items():
            times = exact_quotient(factor * sym.product(atoms), stride)
            is_number = not atoms and isinstance(stride, int)
            times = sym.floordiv(factor, stride) if is_number else times
            offsets[axis] += 0 if times is None else times
        rest -= offsets[axis] * stride
        for at in loops:
            steps[axis][at] = exact_quotient(load.step(at), stride)
        loops = [at for at in loops if steps[axis][at] is None]
    indices = [
        Access(None, DType.i64, *own) for own in zip(offsets, map(tuple, steps), strict=True)
    ]
    is_inside = all(is_below(indices[axis], loaded, stored[axis]) for axis in store.axes)
    return indices if rest == 0 and not loops and is_inside else None


def is_below(index: Access, extents: Sequence[Int], limit: Int) -> bool:
    least = most = index.offset
    for axis in index.axes:
        reach = index.step(axis) * (extents[axis] - 1)
        if sym.proves_le(0, index.step(axis)):
            most += reach
        elif sym.proves_le(index.step(axis), 0):
            least += reach
        else:
            return False
    return sym.proves_le(0, least) and sym.proves_le(most + 1, limit)


def are_apart(one: Access, other: Access, extents: Sequence[Int]) -> bool:
    """Whether two accesses to a buffer provably have no element in common. They do not if they
    are the two trips of one more loop, and each loop steps over all those inside it."""
    if (one.dtype, one.strides) != (other.dtype, other.strides) or one.jumps or other.jumps:
        return False
    distance = other.offset - one.offset
    loops = [(one.step(axis), extents[axis]) for axis in one.moving]
    loops.append((distance if sym.proves_le(0, distance) else -distance, 2))
    reach: Int = 0
    for step, extent in sorted(loops, key=lambda loop: sym.upper_bound(loop[0])):
        if not (sym.proves_le(0, step) and sym.proves_le(reach + 1, step)):
            return False
        reach += step * (extent - 1)
    return True


class _Piece(NamedTuple):
    """A loop that is to stand for all or a part of the loop `axis`, and moves that by `step`."""

    axis: int
    step: Int
    extent: Int
    stride: Int
    """Its stride in what the two nests share."""

    def split(self, inner: Int) -> tuple[_Piece, _Piece] | None:
        outer = exact_quotient(self.extent, inner)
        if outer is None or sym.upper_bound(outer) < 1:
            return None
        rest = _Piece(self.axis, self.step * inner, outer, self.stride * inner)
        return self._replace(extent=inner), rest


_Pair = tuple[_Piece | None, _Piece | None]


def aligned(first: Nest, one: Access, second: Nest, other: Access) -> tuple[Nest, Nest] | None:
    """Both nests in the same loops, along which `one` and `other` move alike. A nest may gain the
    loops that the other reduces along, if it does nothing along them."""
    sides = (first, one), (second, other)
    moving = [
        [_Piece(axis, 1, nest.extents[axis], access.step(axis)) for axis in access.moving]
        for nest, access in sides
    ]
    rests = [_dense(nest, {*range(len(nest.extents))} - {*x.moving}) for nest, x in sides]
    has_rests = all(rests)
    pairs = [*_paired(*moving), *_paired(*rests)]
    for left, rest, (nest, _), (opposite, _) in zip(moving, rests, sides, sides[::-1], strict=True):
        if has_rests:
            left += rest
            rest.clear()
        if len(left) > 1 or (left and left[0].extent not in _UNROLLED):
            return None
        if rest and (opposite.reduced or {piece.axis for piece in rest} != {*nest.reduced}):
            return None
    pairs += [(piece, None) for piece in rests[0]] + [(None, piece) for piece in rests[1]]
    pairs.reverse()  # the outer piece of a loop was found later
    pairs.sort(key=lambda pair: (0, pair[1].axis) if pair[1] else (1, pair[0] and pair[0].axis))
    extents = [next(filter(None, pair)).extent for pair in pairs]
    first, second = (
        _in_pieces(nest, [pair[side] for pair in pairs], extents, moving[side])
        for side, (nest, _) in enumerate(sides)
    )
    is_whole = all(
        bool(new.reduced) == bool(old.reduced)
        for new, (old, _) in zip((first, second), sides, strict=True)
    )
    return (first, second) if is_whole else None


def refined(nest: _N, load: Access, store: Access, stored: Sequence[Int]) -> _N:
    """With each loop split that reads across several of those that wrote `store`."""
    own = [_Piece(axis, 1, nest.extents[axis], load.step(axis)) for axis in load.moving]
    pairs = _paired(own, [_Piece(at, 1, stored[at], store.step(at)) for at in store.moving])
    pieces = [
        *(x for x, _ in pairs if x),
        *own,
        *_dense(nest, {*range(len(nest.extents))} - {*load.moving}),
    ]
    pieces.sort(key=lambda piece: (piece.axis, -sym.upper_bound(piece.step)))
    return _in_pieces(nest, pieces, [piece.extent for piece in pieces], ())


def _dense(nest: Nest, axes: Iterable[int]) -> list[_Piece]:
    """With the strides of a tensor that had only these loops."""
    order = sorted(axes)
    strides = sym.row_major([nest.extents[axis] for axis in order])
    return [_Piece(at, 1, nest.extents[at], step) for at, step in zip(order, strides, strict=True)]


def _paired(ones: list[_Piece], others: list[_Piece]) -> list[_Pair]:
    """Takes the pairs out of the lists, and splits loops to make more."""
    pairs: list[_Pair] = []
    for one, other in ((one, other) for one in ones for other in others):
        if one.stride == other.stride and one.extent == other.extent:
            ones.remove(one)
            others.remove(other)
            return [(one, other), *_paired(ones, others)]
    for gap in (1, *_UNROLLED):
        for own, opposite in ((ones, others), (others, ones)):
            for piece, other in ((piece, other) for piece in own for other in opposite):
                is_near = piece.stride * gap == other.stride
                parts = is_near and piece.split(other.extent if gap == 1 else gap)
                if parts and parts[1].extent != 1:
                    own.remove(piece)
                    own += parts
                    return _paired(ones, others)
    return pairs


def _in_pieces(
    nest: _N, pieces: Sequence[_Piece | None], extents: Sequence[Int], left: Sequence[_Piece]
) -> _N:
    pieces, extents = [*pieces, *left], [*extents, *(piece.extent for piece in left)]
    indices = [
        Access(None, DType.i64, 0, tuple(x.step if x and x.axis == axis else None for x in pieces))
        for axis in range(len(nest.extents))
    ]
    nest = substituted(nest, indices, extents)
    return unrolled(nest) if left else nest


def unrolled(nest: _N) -> _N:
    """Without its last loop, each trip of which has terms of its own."""
    *extents, count = nest.extents
    assert isinstance(count, int)
    last = len(extents)
    kept = [counter(axis, last) for axis in range(last)]
    trips = [
        substituted(nest, [*kept, Access(None, DType.i64, trip, (None,) * last)], extents)
        for trip in range(count)
    ]
    new: dict[Term, Term] = {}
    for copies in zip(*(trip.terms for trip in trips), strict=True):
        new |= {x: x.over(new) for x in copies}
        if copies[0].reduces and last in nest.reduced:
            new |= dict.fromkeys(copies, _of_all([new[x] for x in copies]))
    stores = {out: new[term] for trip in trips for term, out in trip.stores}
    return trips[0].storing([(term, out) for out, term in stores.items()])


def _of_all(reductions: Sequence[Term]) -> Term:
    """One reduction of the elements of several."""
    op, dtype = reductions[0].op, reductions[0].dtype
    assert isinstance(op, Reduction)
    wide = dtype.wide
    values = [term.args[0].cast(wide) for term in reductions]
    values = [Term(ew.ABS, wide, (x,)) for x in values] if op is ABS_MAX else values
    total = Term(op, wide, (functools.reduce(lambda *xs: Term(op.combine, wide, xs), values),))
    if op is MEAN:
        total = Term(ew.DIV, wide, (total, Term(CONSTANT, wide, value=len(values))))
    return total.cast(dtype)
