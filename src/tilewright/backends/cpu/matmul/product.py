"""A contraction on the CPU: which loop is the row of a register tile, and which its column."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from tilewright import sym
from tilewright.ir import DType
from tilewright.lower.contraction import Contraction, find_contraction, is_plain_matmul
from tilewright.lower.nest import LOAD, Access, Nest, Term
from tilewright.sym import Int

_TOTALS = (DType.f32, DType.i32)


@dataclass(frozen=True)
class Product:
    """Left operands are broadcast, and run along `row`. Right ones run along `column`, which is
    also the loop that the results are stored along, a vector at a time."""

    nest: Nest
    row: int
    column: int
    is_swapped: bool

    @functools.cached_property
    def operands(self) -> dict[Term, tuple[Term, Term]]:
        """The left and the right operand of each sum."""
        contraction = find_contraction(self.nest)
        assert contraction is not None
        pairs = contraction.factors.items()
        return {term: (b, a) if self.is_swapped else (a, b) for term, (a, b) in pairs}

    @property
    def lefts(self) -> list[Term]:
        return [*dict.fromkeys(left for left, _ in self.operands.values())]

    @property
    def rights(self) -> list[Term]:
        return [*dict.fromkeys(right for _, right in self.operands.values())]

    @property
    def total(self) -> DType:
        return next(iter(self.operands)).dtype

    @property
    def depth(self) -> int:
        return self.nest.reduced[0]

    @property
    def batch(self) -> list[int]:
        return [axis for axis in self.nest.kept if axis not in (self.row, self.column)]

    def transposed(self) -> Product:
        return Product(self.nest, self.column, self.row, not self.is_swapped)

    def most(self, axis: int) -> int:
        return sym.upper_bound(self.nest.extents[axis])

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The most rows, columns and depth."""
        return self.most(self.row), self.most(self.column), self.most(self.depth)

    def source(self, operand: Term) -> Access | None:
        """The load that most of an operand's bytes come from."""
        accesses = [term.access for term in loads(operand) if term.access]

        def rank(access: Access) -> tuple[int, int]:
            moves = sum(access.pitch(axis) != 0 for axis in access.axes)
            return moves, -math.prod(map(access.repeats, access.axes))

        return max(accesses, key=rank, default=None)

    def step(self, operand: Term, axis: int) -> Int:
        source = self.source(operand)
        return source.pitch(axis) if source else 0

    def is_along_depth(self, right: Term) -> bool:
        return self.step(right, self.depth) == 1 and self.step(right, self.column) != 1

    def is_one_run(self, right: Term) -> bool:
        """Whether a right operand is a matrix with no gaps between its rows."""
        pair = (self.depth, self.column)
        inner, outer = pair if self.is_along_depth(right) else pair[::-1]
        source = self.source(right)
        steps = self.step(right, inner), self.step(right, outer)
        return bool(source and not source.jumps) and steps == (1, self.nest.extents[inner])


def loads(root: Term) -> list[Term]:
    return [term for term in root.walk() if term.op is LOAD]


def plain_load(operand: Term, dtype: DType) -> Access | None:
    """Where an operand lies, if it is no more than a strided read of this dtype."""
    access = operand.access
    is_read = operand.op is LOAD and operand.dtype is dtype and not operand.args
    return access if is_read and access and not access.guards else None


def _supported(nest: Nest) -> Contraction | None:
    """The matmul kernels take one K loop, sum in 32 bits and store whole vectors."""
    found = find_contraction(nest)
    if not found or len(found.depth) > 1 or found.dtype not in _TOTALS or nest.out.guards:
        return None
    has_depth = all(found.depth[0] in nest.axes[operand] for operand in found.operands)
    return found if has_depth or is_plain_matmul(nest) else None


def is_sweep(nest: Nest) -> bool:
    return _supported(nest.coalesced()) is None


def find_product(nest: Nest, lanes: int) -> Product | None:
    if (contraction := _supported(nest)) is None:
        return None
    row, column = _longest(nest, contraction.rows), _longest(nest, contraction.columns)
    is_swapped = column is None or (row is not None and _is_better_column(nest, row, column, lanes))
    if is_swapped:
        row, column = column, row
    assert column is not None
    if row is None:
        row = len(nest.extents)
        nest = replace(nest.with_strides(lambda own: (*own, None)), extents=(*nest.extents, 1))
    return Product(nest, row, column, is_swapped)


def _longest(nest: Nest, axes: Iterable[int]) -> int | None:
    def rank(axis: int) -> tuple[int, ...]:
        return nest.out.strides[axis] == 1, sym.upper_bound(nest.extents[axis]), axis

    return max(axes, key=rank, default=None)


def _is_better_column(nest: Nest, axis: int, other: int, lanes: int) -> bool:
    """Vectors follow the output, unless they would be mostly empty."""
    most, other_most = (sym.upper_bound(nest.extents[at]) for at in (axis, other))
    if min(most, other_most) <= lanes // 2 < max(most, other_most):
        return most > other_most
    return nest.out.strides[axis] == 1
