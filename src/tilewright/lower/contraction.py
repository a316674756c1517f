"""Recognizes a nest whose reductions are all sums of products, and groups its loops.

A matmul has no term of its own: `a @ b` is the sum of products that a user might spell out. In
`out[b, m, n] = sum over k of left[b, m, k] * right[k, n]`, the M group is `b` and `m`, N is `n`
and K is `k`. A convolution is the same form, with a K loop for each axis of its window.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright import sym
from tilewright.ir import DType
from tilewright.lower.nest import LOAD, Access, Jump, Nest, Term
from tilewright.ops import elementwise as ew
from tilewright.ops.reduce import SUM
from tilewright.sym import Int


class Contraction(NamedTuple):
    """Each loop of the nest is in one group."""

    factors: dict[Term, tuple[Term, Term]]
    """The left and the right operand of each sum, before they are widened to its dtype."""
    batch: tuple[int, ...]
    rows: tuple[int, ...]
    """M: the kept loops that only left operands run along."""
    columns: tuple[int, ...]
    """N: those that only right operands run along."""
    depth: tuple[int, ...]
    """K: the reduced loops."""

    @property
    def operands(self) -> list[Term]:
        return [*dict.fromkeys(x for pair in self.factors.values() for x in pair)]

    @property
    def dtype(self) -> DType:
        """That of the sums."""
        return next(iter(self.factors)).dtype


def find_contraction(nest: Nest) -> Contraction | None:
    sums = nest.reductions
    if len({term.dtype for term in sums}) != 1 or not all(map(_sums_products, sums)):
        return None
    if not nest.reduced or not nest.out.axes.isdisjoint(nest.reduced):
        return None
    pairs = {term: _factors(term) for term in sums}
    left, right = ({a for pair in pairs.values() for a in nest.axes[pair[side]]} for side in (0, 1))
    rows, columns = (
        tuple(a for a in nest.kept if a in own) for own in (left - right, right - left)
    )
    has_depth = all(nest.axes[x] >= {*nest.reduced} for pair in pairs.values() for x in pair)
    # A product that reuses neither operand, or merely scales a sum, is a plain reduction.
    if not (rows and columns) and not (has_depth and (rows or columns)):
        return None
    batch = tuple(axis for axis in nest.kept if axis not in rows + columns)
    return Contraction(pairs, batch, rows, columns, nest.reduced)


def find_matmul(nest: Nest) -> Contraction | None:
    """A contraction over one loop that reuses both of its operands."""
    found = find_contraction(nest)
    return found if found and found.rows and found.columns and len(found.depth) == 1 else None


def is_plain_matmul(nest: Nest) -> bool:
    """Whether it is a matmul of two float matrices that are read from memory, not computed."""
    found = find_matmul(nest) if nest.from_matrices else None
    return found is not None and all(x.op is LOAD and x.dtype.is_float for x in found.operands)


def by_stride(access: Access, loops: Sequence[int]) -> list[int]:
    """The outermost first."""
    return sorted(loops, key=lambda axis: -abs(sym.upper_bound(access.step(axis))))


def merged_loops(nest: Nest, groups: Sequence[Sequence[int]]) -> Nest:
    """Makes one loop of each group, whose loops are given from the outermost in. Where an access or
    a guard does not go on from one loop to the next, it jumps. Nothing may jump along any of them
    yet."""
    for group in (group for group in groups if len(group) > 1):
        nest = _merged(nest, group)
    gone = {axis for group in groups for axis in group[:-1]}
    return nest.with_loops([axis for axis in range(len(nest.extents)) if axis not in gone])


def _merged(nest: Nest, group: Sequence[int]) -> Nest:
    """The last loop takes the trips of all."""
    *outer, last = group
    sizes = nest.extents

    def in_elements(access: Access) -> Access:
        """A guard on the taps of a window, which holds for all of a tap's channels, as one on the
        run of both."""
        tap, count = outer[-1], sizes[last]

        def scaled(index: Access, limit: Int) -> tuple[Access, Int]:
            if index.jumps or (index.step(tap), index.step(last)) != (1, 0):
                return index, limit
            steps = [None if step is None else step * count for step in index.strides]
            steps[last] = 1
            return index._replace(offset=index.offset * count, strides=tuple(steps)), limit * count

        is_run = access.step(tap) == count * access.step(last)
        return (
            access._replace(guards=tuple(itertools.starmap(scaled, access.guards)))
            if is_run
            else access
        )

    def jumping(access: Access) -> Access:
        if access.axes.isdisjoint(group):
            return access
        jumps = []
        for at, (axis, inner) in enumerate(itertools.pairwise(group), 1):
            size = sym.maximum(1, sym.product(map(sizes.__getitem__, group[at:])))
            if (stride := access.step(axis) - sizes[inner] * access.step(inner)) != 0:
                jumps.append(Jump.along(last, len(access.strides), size, stride))
        strides = [None if axis in outer else step for axis, step in enumerate(access.strides)]
        strides[last] = access.step(last)
        return access._replace(strides=tuple(strides), jumps=(*access.jumps, *jumps))

    extents = [*nest.extents]
    extents[last] = sym.product(extents[axis] for axis in group)
    return replace(nest.with_accesses(in_elements).with_accesses(jumping), extents=tuple(extents))


def _sums_products(term: Term) -> bool:
    (products,) = term.args
    is_sum = term.op is SUM and products.op is ew.MUL and products.dtype.bits >= 32
    return is_sum and not any(inner.reduces for inner in products.walk())


def _factors(term: Term) -> tuple[Term, Term]:
    left, right = map(_unwidened, term.args[0].args)
    return left, right


def _unwidened(term: Term) -> Term:
    source = term.args[0].dtype if term.op is ew.CAST else term.dtype
    is_same_kind = source.is_float if term.dtype.is_float else source.is_integer
    return term.args[0] if is_same_kind and source.bits < term.dtype.bits else term
