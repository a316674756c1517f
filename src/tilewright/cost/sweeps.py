"""The price of a nest without a matmul, by which fusion compares two ways to do the same work.

It is in bytes of memory traffic. It takes no rates from the target, so that a calibration cannot
change which kernels a stored schedule finds.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from tilewright import sym
from tilewright.lower.nest import AFTER, STORE, Nest, Partial, Term
from tilewright.ops.elementwise import Elementwise
from tilewright.sym import Int, VarKind

_USUAL_DIM = 4096
_COSTLY_OPS = 10
_CROSSING = 4
"""How many times the bytes of a tensor count, if it lies across the rows that a nest works on."""


class SweepPrices(NamedTuple):
    launch: float
    op: float
    """For one element."""


def at_usual_dims(size: Int) -> int:
    """Each open dimension has one value, so that a product of them is the product of theirs."""
    dims = (var for var in sym.free_vars([size]) if var.kind is VarKind.DIM)
    values = {var: sym.clamped(_USUAL_DIM, var) for var in dims}
    return max(1, sym.upper_bound(sym.substitute(size, values)))


def sweep_price(
    nest: Nest, prices: SweepPrices, waste: Callable[[Term], float] = lambda term: 1.0
) -> float:
    """Each access moves its elements once. `waste` stretches the arithmetic of a term."""
    parts, *sizes = map(at_usual_dims, (nest.parts, *nest.extents))
    partials = {out for term, out in nest.stores if isinstance(term.op, Partial)}
    along: Counter[int | None] = Counter()
    for access in (access for access in nest.accesses if access.buffer):
        moving = [axis for axis in access.axes if access.pitch(axis) != 0]
        count = math.prod(-(-sizes[axis] // access.repeats(axis)) for axis in moving)
        is_whole = 1 in access.strides and len(moving) == len(sizes)
        inner = access.strides.index(1) if is_whole else None
        count *= 2 if 2 in access.strides and 1 not in access.strides else 1
        along[inner] += count * access.dtype.itemsize * (parts if access in partials else 1)
    traffic = sum(along.values())
    if nest.reduced or len({out.strides for _, out in nest.stores}) > 1:
        whole = sorted(size for axis, size in along.items() if axis is not None)
        traffic += (_CROSSING - 1) * sum(whole[:-1])
    ops = 0.0
    for term in (term for term in nest.terms if term.op not in (AFTER, STORE)):
        axes = nest.axes[term] | {*nest.reduced} if term.reduces else nest.axes[term]
        weight = _COSTLY_OPS if isinstance(term.op, Elementwise) and term.op.is_costly else 1
        ops += weight * waste(term) * math.prod(sizes[axis] for axis in axes)
    return prices.launch + traffic + prices.op * ops
