"""Rough cycle counts, which choose the loop to vectorize and the number of threads."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright import sym
from tilewright.backends.cpu.isa import Isa
from tilewright.lower.nest import LOAD, Nest, Term
from tilewright.lower.ordered import OrderedNest
from tilewright.ops.elementwise import Elementwise

NEVER_THREADED = 1 << 50
"""As the least cycles that are worth a thread."""
_COSTLY_CYCLES = 10
_LANE_MERGE_CYCLES = 12
_TRANSPOSE_CYCLES = 4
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


def element_cycles(nest: Nest, axis: int, sizes: Sequence[int], isa: Isa) -> float:
    """With vectors along `axis`. It is least with unit strides, and few idle lanes."""
    summed = math.prod(sizes[at] for at in nest.reduced)
    total = float(vector_cycles(nest))
    transposed = [term.access for term in transposed_loads(nest, axis, isa)[1]]
    outs = [out for _, out in nest.stores]
    for access in nest.accesses:
        if access in transposed:
            total += _TRANSPOSE_CYCLES
        elif access.buffer and access.strides[axis] not in (None, 0, 1):
            per_row = access.axes.isdisjoint(nest.reduced)
            total += isa.lanes * (2 if access in outs else 1) / (summed if per_row else 1)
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
