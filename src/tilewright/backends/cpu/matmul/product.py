"""A contraction on the CPU: which loop is the row of a register tile, and which its column."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from tilewright import sym
from tilewright.ir import DType
from tilewright.lower.contraction import (
    Contraction,
    by_stride,
    find_contraction,
    is_plain_matmul,
    merged_loops,
)
from tilewright.lower.nest import LOAD, Access, Nest, Term
from tilewright.sym import Int

_TOTALS = (DType.f32, DType.i32)
_SHORT_SUM, _NARROW_GROUP = 64, 8
MOST_TAPS = 1024
"""The longest sum that a kernel over windows takes."""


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
    def reads_weights(self) -> bool:
        """Whether a right operand does."""
        return any(x.access and x.access.is_constant for y in self.rights for x in loads(y))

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
    def fewest_rows(self) -> int:
        """With each open size at its least: the query heads of one token, say."""
        rows = self.nest.extents[self.row]
        least = sym.substitute(rows, {x: sym.lower_bound(x) for x in sym.free_vars([rows])})
        return max(1, sym.lower_bound(least))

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


def find_product(nest: Nest, lanes: int) -> Product | None:
    if nest.slides and not nest.from_matrices:
        return _convolution(nest, lanes)
    if (contraction := _supported(nest)) is None:
        return None
    row, column = _longest(nest, contraction.rows), _longest(nest, contraction.columns)
    is_swapped = column is None or (row is not None and _is_better_column(nest, row, column, lanes))
    return _oriented(nest, row, column, is_swapped)


def _convolution(nest: Nest, lanes: int) -> Product | None:
    """Each group of loops becomes one, so that its windows are the rows of a matrix. A window that
    meets too few filters to pay for its copy is left to the kernels without a matmul."""
    found = find_contraction(nest)
    if not found or found.dtype not in _TOTALS or nest.out.guards or nest.out.jumps:
        return None
    jumping = {axis for x in nest.accesses for jump in x.jumps for axis in jump.counter.axes}
    sizes = {axis: n for axis, n in enumerate(nest.extents) if isinstance(n, int) and n}
    length = math.prod(sym.upper_bound(nest.extents[axis]) for axis in found.depth)
    is_deep = length > _SHORT_SUM
    if not (found.rows and found.columns) and (found.batch or not (found.columns or is_deep)):
        return None
    width = math.prod(sizes.get(axis, MOST_TAPS) for axis in found.columns)
    if found.batch and width <= _NARROW_GROUP and length <= MOST_TAPS:
        return None
    if 0 in nest.extents or any(
        found.depth[0] not in nest.axes[operand] for operand in found.operands
    ):
        return None

    def mergeable(loops: list[int], keeps_vectors: bool = False) -> list[int]:
        """An open jump could fall inside any vector."""
        run = loops[-1:]
        for axis in reversed(loops[:-1]):
            if (keeps_vectors and run[0] not in sizes) or not jumping.isdisjoint([axis, *run]):
                break
            goes_on = nest.out.step(axis) == nest.extents[run[0]] * nest.out.step(run[0])
            if keeps_vectors and not goes_on and math.prod(map(sizes.__getitem__, run)) % lanes:
                break
            run.insert(0, axis)
        return run

    def trips(loops: list[int]) -> int:
        return math.prod(sym.upper_bound(nest.extents[axis]) for axis in loops)

    image = next((x.access for x in loads(found.operands[0]) if x.access), nest.out)
    depth = mergeable(by_stride(image, found.depth))
    if len(depth) < len(found.depth):
        return None
    sides = [by_stride(nest.out, side) for side in (found.rows, found.columns)]

    def rank(side: int) -> tuple[bool, bool, bool]:
        run = mergeable(sides[side], True)
        is_adjacent = 1 in map(nest.out.step, run)
        saves_transpose = side == 1 and is_adjacent and len(depth) > 1
        return bool(run), trips(run) > (1 if saves_transpose else lanes // 2), is_adjacent

    is_swapped = rank(0) > rank(1)
    runs = [mergeable(loops, at != is_swapped) for at, loops in enumerate(sides)]
    gone = [axis for run in (*runs, depth) for axis in run[:-1]]
    row, column = (run[-1] - sum(at < run[-1] for at in gone) if run else None for run in runs)
    return _oriented(merged_loops(nest, [depth, *runs]), row, column, is_swapped)


def _oriented(nest: Nest, row: int | None, column: int | None, is_swapped: bool) -> Product:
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
