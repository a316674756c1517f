"""Finds the small integers in an operand, and the factors that are constant over a group of them.

No format is known here. Whatever expression a program wrote, the ranges of its integers and the
strides of its loads say whether it is `(code - zero) * scale + offset`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tilewright import sym
from tilewright.ir import DType, Op
from tilewright.lower.intervals import bounds, is_exact
from tilewright.lower.nest import CONSTANT, LOAD, Term
from tilewright.ops import elementwise as ew

LEAST_GROUP = 16
FACTOR = Op("factor")
"""Its argument, as the dtype of the sums. It is computed once for a group, or for a column."""
_TABLE_BITS = 4
_LINEAR = (ew.ADD, ew.SUB, ew.MUL, ew.NEG)


def grain(term: Term, depth: int) -> int:
    """The length of the aligned runs of the depth over which it is constant. 0 is all of it."""
    size = 0
    for access in (part.access for part in term.walk() if part.access):
        if access.step(depth) != 0 or access.guards:
            return 1
        for jump in (jump for jump in access.jumps if depth in jump.counter.axes):
            size = math.gcd(size, jump.size if jump.counts(depth) else 1)
    return size


class Coded(NamedTuple):
    """`(value - zero) * scale + offset`, rounded to `rounds`. The value is the `bits` of
    `code - low`, or what those select from a `table`. The factors have the dtype of the sums."""

    code: Term
    bits: int
    low: int
    zero: Term | None = None
    scale: Term | None = None
    offset: Term | None = None
    table: Term | None = None
    """A load that `code` indexes, or a narrow float, whose own bits are the code."""
    rounds: DType | None = None

    @property
    def most(self) -> int:
        """The greatest value. Only for bytes is it worth knowing more than their bits say."""
        own = bounds(self.code) if self.bits == 8 else None
        return max(1, own[1] - self.low) if own else (1 << self.bits) - 1

    @property
    def factors(self) -> list[Term]:
        """What `zero`, `scale` and `offset` are computed from."""

        def inside(term: Term) -> list[Term]:
            return [*term.args] if term.op is FACTOR else [x for y in term.args for x in inside(y)]

        roots = filter(None, (self.zero, self.scale, self.offset))
        return [*dict.fromkeys(factor for root in roots for factor in inside(root))]


class Scaled(NamedTuple):
    """Whole numbers of at most 16 bits, times some factors."""

    code: Term
    scales: tuple[Term, ...] = ()


def combined(op: Op, left: Term | None, right: Term) -> Term:
    """`left` is the op's identity if it is None."""
    if left is None and op in (ew.ADD, ew.MUL):
        return right
    left = left or Term(CONSTANT, right.dtype, value=int(op is ew.DIV))
    return Term(op, right.dtype, (left, right))


def whole_range(factor: Term) -> tuple[int, int] | None:
    return bounds(factor, through=FACTOR)


class CodeFinder:
    def __init__(self, depth: int, total: DType) -> None:
        self.depth, self.total = depth, total

    def is_coarse(self, term: Term) -> bool:
        return grain(term, self.depth) % LEAST_GROUP == 0

    def coded(self, term: Term) -> Coded | None:
        found = self.affine(term)
        if not found and term.op is ew.CAST and term.dtype.is_float:
            inner = self.affine(term.args[0])
            return inner and inner._replace(rounds=term.dtype)
        return found

    def scaled(self, term: Term) -> Scaled | None:
        if (own := bounds(term)) and own[0] >= -(1 << 15) and own[1] < 1 << 15:
            source = term.args[0] if term.op is ew.CAST and is_exact(term) else term
            return Scaled(source if source.dtype.is_integer else term)
        fine = self.linear_in(term) if term.op in (ew.MUL, ew.CAST) else None
        inner = self.scaled(fine) if fine else None
        scales = (arg for arg in term.args if arg is not fine)
        return inner and Scaled(inner.code, (*inner.scales, *scales))

    def linear_in(self, term: Term) -> Term | None:
        """The one argument that changes within a group, if the term is linear in it."""
        fine = [arg for arg in term.args if not self.is_coarse(arg)]
        if len(fine) != 1:
            return None
        is_linear = term.op in _LINEAR or (term.op is ew.DIV and fine[0] is term.args[0])
        is_ring = term.dtype is self.total is DType.i32
        # A 16-bit float may keep its precision, unless a cast rounds it.
        is_wide = term.dtype.is_float and term.dtype.bits >= 16
        keeps = is_linear and (is_ring or is_wide)
        return fine[0] if keeps or ((is_linear or term.op is ew.CAST) and is_exact(term)) else None

    def affine(self, term: Term) -> Coded | None:
        own, fine = self.leaf(term), self.linear_in(term)
        found = fine and self.affine(fine)
        if not found or (own and own.bits < found.bits):
            return own
        if term.op is ew.NEG or (term.op is ew.SUB and fine is term.args[1]):
            found = _times(found, ew.MUL, Term(CONSTANT, self.total, value=-1))
        for other in (self.lifted(arg) for arg in term.args if arg is not fine):
            adds = term.op is ew.ADD or fine is not term.args[0]
            if term.op in (ew.MUL, ew.DIV):
                found = _times(found, term.op, other)
            elif found.scale:
                sign = ew.ADD if adds else ew.SUB
                found = found._replace(offset=combined(sign, found.offset, other))
            else:
                found = found._replace(zero=combined(ew.SUB if adds else ew.ADD, found.zero, other))
        return found

    def leaf(self, term: Term) -> Coded | None:
        """The term as a code of its own."""
        if self.is_coarse(term):
            return None
        if term.dtype in (DType.f4e2m1, DType.fp8e4m3):
            return Coded(term, term.dtype.bits, 0, table=term)
        is_lookup = term.op is LOAD and term.args and term.access and not term.access.axes
        if is_lookup and self.total.is_float:
            (index,), most = term.args, 1 << _TABLE_BITS
            if index.check and isinstance(extent := index.value, int):  # the range may prove it
                (index,), most = index.args, min(most, extent)
            if (own := bounds(index)) and 0 <= own[0] < own[1] < most and _has(term, own[1]):
                return Coded(index, own[1].bit_length(), 0, table=term)
        if not (own := bounds(term)) or term.dtype is DType.bool:
            return None
        lo, hi = own
        bits = max(1, hi.bit_length()) if lo >= 0 else max(hi, ~lo).bit_length() + 1
        # Counted from their least, bytes that span no more than this can be multiplied in pairs.
        low = lo if bits == 8 and hi - lo <= 128 else -(1 << bits - 1) * (lo < 0)
        zero = Term(CONSTANT, self.total, value=-low) if low else None
        return Coded(term, bits, low, zero) if bits <= 8 else None

    def lifted(self, term: Term) -> Term:
        """A factor over its narrowest parts, so that a scale of scales stays as small as it was."""
        if (own := bounds(term)) and own[0] == own[1] and abs(own[0]) < 1 << 24:
            return Term(CONSTANT, self.total, value=own[0])
        if term.dtype.is_float and grain(term, self.depth):
            if term.op is ew.CAST and (is_exact(term) or term.dtype is DType.f32):
                return self.lifted(term.args[0])
            if term.op in _LINEAR and term.dtype is DType.f32:
                return Term(term.op, self.total, tuple(map(self.lifted, term.args)))
        return Term(FACTOR, self.total, (term,))


def _has(table: Term, index: int) -> bool:
    """Whether a table's buffer reaches this far, even if no code does."""
    access, step = table.access, table.value
    assert access is not None and access.buffer is not None
    if not isinstance(step, int) or step < 1:
        return False
    return sym.proves_le(
        (access.offset + index * step + 1) * access.dtype.itemsize, access.buffer.bytes
    )


def _times(found: Coded, op: Op, factor: Term) -> Coded:
    offset = found.offset and combined(op, found.offset, factor)
    return found._replace(scale=combined(op, found.scale, factor), offset=offset)
