"""What the CPU says to the merging of kernels without a matmul."""

from __future__ import annotations

import functools
import math
import operator

from tilewright import sym
from tilewright.backends.cpu.costs import (
    choose_vector_axis,
    element_cycles,
    is_costly,
    vector_cycles,
)
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.ordered import suits_scalars
from tilewright.cost.sweeps import SweepPrices, at_usual_dims, sweep_price
from tilewright.ir.graph import reachable
from tilewright.lower.merge import Policy
from tilewright.lower.nest import LOAD, Nest, Term
from tilewright.lower.ordered import OrderedNest
from tilewright.sym import Int

_PRICES = SweepPrices(launch=1000, op=0.3)
_MOST_PARTS, _SHORTEST_PART, _LONGEST_PART = 64, 32, 4096
"""In rows. The sums of a longer part would lose digits in f32."""


def merging(isa: Isa) -> Policy:
    return Policy(functools.partial(_price, isa=isa), _parts)


def _price(nest: Nest, isa: Isa) -> float:
    axis = choose_vector_axis(nest, isa)
    if isinstance(nest, OrderedNest) and not nest.is_plain and suits_scalars(nest, axis, isa.lanes):
        return math.inf
    sizes = [*map(at_usual_dims, nest.extents)]
    slowdown = element_cycles(nest, axis, sizes, isa) * isa.lanes / vector_cycles(nest)
    loaded_at = (index for term in nest.terms if term.op is LOAD for index in term.args)
    indices = reachable(loaded_at, operator.attrgetter("args"))
    gathers = nest.gathers
    across = (out for _, out in nest.stores if out.step(axis) != 1 and 1 in out.strides)
    inner = nest.reduced or [out.strides.index(1) for out in across]
    """The loops that run inside the one over vectors."""

    def waste(term: Term) -> float:
        """What is the same in all lanes still takes a vector. What is slow, as an index or a 64-bit
        number is too, counts again for each trip of the loops outside its own. Around a gather,
        everything does."""
        axes = nest.axes[term]
        once = slowdown if term.reduces or axis in axes else isa.lanes
        if gathers and axis in nest.kept and axes:
            vectors = 1 if axis in axes or axes.isdisjoint(inner) else -(-sizes[axis] // isa.lanes)
            others = {*nest.kept} - {axis, *axes, *inner}
            return once * vectors * math.prod(sizes[at] for at in others)
        is_wide = any(x.dtype.bits == 64 for x in (term, *term.args))
        if term.reduces or not (is_costly(term) or is_wide or term in indices):
            return once
        outside = {*range(len(sizes) if axis in axes else max(axes, default=0))} - axes - {axis}
        return once * math.prod(sizes[at] for at in outside)

    return sweep_price(nest, _PRICES, waste)


def _parts(nest: Nest) -> Int:
    rows = nest.results
    if sym.upper_bound(rows) < 8 * _SHORTEST_PART:  # too few parts would leave threads idle
        return 0
    some = sym.minimum(_MOST_PARTS, sym.ceildiv(rows, _SHORTEST_PART))
    return sym.maximum(1, some, sym.ceildiv(rows, _LONGEST_PART))
