"""Rough cycle counts, which choose the loop to vectorize and the number of threads."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright import sym
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.matmul.product import MOST_TAPS
from tilewright.lower.nest import LOAD, Nest, Term
from tilewright.lower.ordered import OrderedNest
from tilewright.lower.sweeps import sweeps
from tilewright.ops.elementwise import Elementwise

NEVER_THREADED = 1 << 50
"""As the least cycles that are worth a thread."""
_COSTLY_CYCLES = 10
_LANE_MERGE_CYCLES = 12
_TRANSPOSE_CYCLES = 4
_NEAR = 4
"""Lanes that are at most so many elements apart share their cache lines."""
_LEAST_SHARERS, _MOST_TILED_TERMS = 128, 24
_TILED_ROW = range(128, 1 << 21)
"""The elements that one row of a tile reduces. Fewer would not repay its time to compile."""
_USUAL_EXTENT = 1024


def is_costly(term: Term) -> bool:
    return isinstance(term.op, Elementwise) and term.op.is_costly


def vector_cycles(nest: Nest) -> int:
    """For one vector of the innermost loop."""
    return 1 + sum(_COSTLY_CYCLES if is_costly(term) else 1 for term in nest.terms)


def transposed_loads(nest: Nest, axis: int, isa: Isa) -> tuple[int, list[Term]]:
    """Another loop, and the loads that are adjacent along it but not along `axis`."""
    found: dict[int, list[Term]] = {}
    for term in nest.terms if not (nest.reduced or nest.scatter) else ():
        access = (
            term.access if term.op is LOAD and not term.args and term.dtype.bits <= 32 else None
        )
        if access and access.step(axis) not in (0, 1) and 1 in access.strides:
            down = access.strides.index(1)
            if sym.upper_bound(nest.extents[down]) > isa.lanes // 2 and not access.guards:
                found.setdefault(down, []).append(term)
    return max(found.items(), key=lambda item: len(item[1]), default=(axis, []))


def swept_loads(nest: Nest, axis: int) -> list[Term]:
    """Those that read another vector along `axis` in each trip of a reduction."""
    loads = (term for term in nest.terms if term.op is LOAD and axis in nest.axes[term])
    return [term for term in loads if not nest.axes[term].isdisjoint(nest.reduced)]


def sharing_loop(nest: Nest, axis: int) -> int | None:
    """In a reduction over all pairs, such as of distances: the loop whose trips all sweep the same
    vectors, and so share them in a register tile. It is long enough for the threads to share."""
    loads = swept_loads(nest, axis)
    free = {*nest.kept}.difference(*(nest.axes[term] for term in loads))
    row = max(free, key=lambda at: (sym.lower_bound(nest.extents[at]), at), default=None)
    if row is None or not loads or sym.lower_bound(nest.extents[row]) < _LEAST_SHARERS:
        return None
    each = sym.product(nest.extents[at] for at in (axis, *nest.reduced))
    is_worth = len(nest.terms) <= _MOST_TILED_TERMS and sym.upper_bound(each) in _TILED_ROW
    return row if is_worth and not nest.slides and fits_tile(nest, axis) else None


def fits_tile(nest: Nest, axis: int) -> bool:
    """Whether it is one short pass of plain loads, which leaves a result for each lane."""
    if axis in nest.reduced or len(nest.kept) < 2 or len(passes := sweeps(nest)) != 1:
        return False
    inner = (term for total in nest.reductions for term in total.walk())
    is_plain = not any(x.access and (x.args or x.access.jumps) for x in inner)
    is_short = sym.upper_bound(sym.product(nest.extents[at] for at in nest.reduced)) <= MOST_TAPS
    return is_plain and is_short and not passes[0].stores


def element_cycles(nest: Nest, axis: int, sizes: Sequence[int], isa: Isa) -> float:
    """With vectors along `axis`. It is least with unit strides, and few idle lanes."""
    summed = math.prod(sizes[at] for at in nest.reduced)
    total = float(vector_cycles(nest))
    transposed = [term.access for term in transposed_loads(nest, axis, isa)[1]]
    outs = [out for _, out in nest.stores]
    shared = [] if sharing_loop(nest, axis) is None else swept_loads(nest, axis)
    for access in nest.accesses:
        if any(access is term.access for term in shared):
            continue
        if access in transposed:
            total += _TRANSPOSE_CYCLES
        elif access.buffer and access.strides[axis] not in (None, 0, 1):
            per_row = access.axes.isdisjoint(nest.reduced)
            each = 2 if access in outs else 1
            is_near = abs(sym.upper_bound(access.step(axis))) <= _NEAR
            total += isa.lanes * each / (2 if is_near else 1) / (summed if per_row else 1)
    total += isa.lanes * bool(transposed and sizes[axis] <= isa.lanes // 2)  # masked stores
    total += 2 * isa.lanes * bool(nest.scatter and nest.out.strides[axis] == 0)
    gathers = (term for term in nest.terms if term.op is LOAD and term.args)
    total += isa.lanes * sum(axis in nest.axes[term.args[0]] for term in gathers)
    total *= -(-sizes[axis] // isa.lanes) / sizes[axis]
    return total + (_LANE_MERGE_CYCLES / summed if axis in nest.reduced else 0)


def vector_axes(nest: Nest) -> Sequence[int]:
    """Rows that are dealt among parts, or are both scanned and reduced, go one after another."""
    is_by_rows = nest.dealt or (nest.reduced and isinstance(nest, OrderedNest))
    return nest.reduced if is_by_rows else range(len(nest.extents))


def choose_vector_axis(nest: Nest, isa: Isa) -> int:
    sizes = [max(1, min(sym.upper_bound(extent), _USUAL_EXTENT)) for extent in nest.extents]
    return min(reversed(vector_axes(nest)), key=lambda at: element_cycles(nest, at, sizes, isa))
