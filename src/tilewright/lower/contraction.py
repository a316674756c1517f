"""Recognizes a nest whose reductions are all sums of products, and groups its loops."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.ir import DType
from tilewright.lower.nest import Nest, Term
from tilewright.ops import elementwise as ew
from tilewright.ops.matmul import MATMUL
from tilewright.ops.reduce import SUM

_TOTALS = (DType.f32, DType.i32)


class Contraction(NamedTuple):
    """The loops that are in none of these groups, nor reduced, are the batch."""

    factors: dict[Term, tuple[Term, Term]]
    """The left and the right operand of each sum."""
    rows: frozenset[int]
    """M: the loops that only left operands run along."""
    columns: frozenset[int]
    """N: those that only right operands run along."""


def find_contraction(nest: Nest) -> Contraction | None:
    sums = [term for term in nest.terms if term.reduces]
    if len(nest.reduced) != 1 or not nest.out.axes.isdisjoint(nest.reduced) or nest.out.guards:
        return None
    if not all(map(_is_product, sums)) or len({term.dtype for term in sums}) != 1:
        return None
    pairs = {term: factors(term) for term in sums}
    sides = [*zip(*pairs.values(), strict=True)]
    left, right = (frozenset().union(*(nest.axes[term] for term in side)) for side in sides)
    has_depth = all(nest.reduced[0] in nest.axes[term] for side in sides for term in side)
    if (not has_depth and not nest.matmul) or left == right:
        return None
    return Contraction(pairs, left - right, right - left)


def _is_product(term: Term) -> bool:
    if term.op is MATMUL:
        return True
    (products,) = term.args
    is_sum = term.op is SUM and products.op is ew.MUL and term.dtype in _TOTALS
    return is_sum and not any(inner.reduces for inner in products.walk())


def factors(term: Term) -> tuple[Term, Term]:
    left, right = map(_narrowest, term.args if term.op is MATMUL else term.args[0].args)
    return left, right


def _narrowest(term: Term) -> Term:
    """Without the casts that change no register."""
    while term.op is ew.CAST and _holds(term.dtype, term.args[0].dtype):
        (term,) = term.args
    return term


def _holds(wide: DType, narrow: DType) -> bool:
    if wide is DType.f32:
        return narrow.is_float
    return wide is DType.i32 and narrow.is_integer and narrow.bits < 32
