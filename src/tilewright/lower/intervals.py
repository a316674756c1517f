"""The ranges of the terms whose values are all whole numbers, whatever their dtypes."""

from __future__ import annotations

import itertools

from tilewright import sym
from tilewright.ir import DType, Op
from tilewright.lower.nest import CONSTANT, INDEX, Access, Term
from tilewright.ops import elementwise as ew
from tilewright.ops.bits import NIBBLE
from tilewright.schedule.ranges import INTERVAL_RULES

_WHOLE_FLOATS = {DType.f32: 1 << 24, DType.f16: 1 << 11, DType.bf16: 1 << 8}
"""Each holds every whole number up to this."""
_DEEPEST = 12


def bounds(term: Term, depth: int = _DEEPEST, through: Op = ew.CAST) -> tuple[int, int] | None:
    """Both ends are included. Like a cast, the op `through` gives its argument if that fits."""
    if found := _unrounded(term, depth, through):
        return found
    return None if term.dtype.is_float else (int(term.dtype.lowest), int(term.dtype.highest))


def is_exact(term: Term) -> bool:
    """Whether it neither rounds nor wraps round."""
    widens = term.op is ew.CAST and term.dtype is DType.f32 and term.args[0].dtype.is_float
    return widens or _unrounded(term, _DEEPEST, ew.CAST) is not None


def fits(term: Term, dtype: DType) -> bool:
    own = bounds(term)
    return own is not None and dtype.lowest <= own[0] and own[1] <= dtype.highest


def is_below(term: Term, limit: int) -> bool:
    """Whether it is always from 0 to below the limit."""
    own = bounds(term)
    return own is not None and own[0] >= 0 and own[1] < limit


def _unrounded(term: Term, depth: int, through: Op) -> tuple[int, int] | None:
    found, dtype = _ideal(term, depth - 1, through) if depth else None, term.dtype
    most = _WHOLE_FLOATS.get(dtype, 0)
    lo, hi = (-most, most) if dtype.is_float else (dtype.lowest, dtype.highest)
    return found if found and lo <= found[0] and found[1] <= hi else None


def _ideal(term: Term, depth: int, through: Op) -> tuple[int, int] | None:
    op = term.op
    if op is CONSTANT:
        assert isinstance(term.value, int | float)
        return (int(term.value),) * 2 if float(term.value).is_integer() else None
    if op is INDEX and term.access:
        return _of_digits(term.access)
    if op is NIBBLE:
        return {DType.u8: (0, 15), DType.i8: (-8, 7)}.get(term.dtype)
    if op not in INTERVAL_RULES and op not in (ew.CAST, through, ew.WHERE):
        return None
    args = term.args[op is ew.WHERE :]
    ranges = [found for arg in args if (found := bounds(arg, depth, through))]
    if len(ranges) < len(args):
        return None
    if op not in INTERVAL_RULES:
        return min(lo for lo, _ in ranges), max(hi for _, hi in ranges)
    ends = INTERVAL_RULES[op](*ranges)
    return ends and (sym.lower_bound(ends[0]), sym.upper_bound(ends[1]))


def _of_digits(number: Access) -> tuple[int, int] | None:
    """The range of a number that wraps round along each of its loops."""
    if not all(any(map(jump.counts, number.axes)) for jump in number.jumps):
        return None
    lo = hi = number.offset
    for digits in map(number.digits, number.axes):
        for (place, stride), (above, _) in itertools.pairwise(digits):
            if above % place:
                return None
            reach = stride * (above // place - 1)
            lo, hi = lo + sym.minimum(0, reach), hi + sym.maximum(0, reach)
        if digits[-1][1] != 0:
            return None
    return sym.lower_bound(lo), sym.upper_bound(hi)
