"""The three linear maps of F(m, 3), as sums of a nest's terms."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction

from tilewright.ir import DType
from tilewright.lower.nest import CONSTANT, Term
from tilewright.ops import elementwise as ew

TAPS, _F32 = 3, DType.f32
POINTS = {2: (0, 1, -1), 3: (0.375, -0.375, 1.25, -1.25), 4: (0, 0.625, -0.625, 1.5, -1.5)}
"""For each `m`, beside infinity. These fractions lose fewer bits than integers do."""
IMAGE, FILTERS, SUMS = range(3)
"""The stages."""
Grid = dict[tuple[int, ...], Term]
_Matrix = Sequence[Sequence[float]]


@functools.cache
def _matrices(m: int) -> list[_Matrix]:
    """The transforms of the image, of the filters and of the products."""
    points, zero = [*map(Fraction, POINTS[m])], Fraction(0)

    def with_roots(roots: Sequence[Fraction]) -> list[Fraction]:
        factors = [Fraction(1)]
        for root in roots:
            factors = [
                a - root * b for a, b in zip([zero, *factors], [*factors, zero], strict=True)
            ]
        return factors + [zero] * (m + 2 - len(factors))

    def powers(count: int) -> list[list[Fraction]]:
        at_infinity = [Fraction(n == count - 1) for n in range(count)]
        return [*([point**n for n in range(count)] for point in points), at_infinity]

    others = [[x for x in points if x != point] for point in points]
    scales = [math.prod(p - x for x in own) for p, own in zip(points, others, strict=True)]
    filters = [[x / n for x in row] for row, n in zip(powers(TAPS), [*scales, 1], strict=True)]
    exact = map(with_roots, [*others, points]), filters, zip(*powers(m), strict=True)
    return [[[*map(float, row)] for row in matrix] for matrix in exact]


def transformed(grid: Grid, sides: Iterable[int], stage: int) -> Grid:
    """The transform of one stage, along each axis of a tile of these sides."""
    for axis, matrix in enumerate(_matrices(m)[stage] for m in sides):
        lines: dict[tuple[int, ...], list[Term]] = {}
        for at, term in sorted(grid.items()):
            lines.setdefault(at[:axis] + at[axis + 1 :], []).append(term)
        grid = {
            (*rest[:axis], n, *rest[axis:]): term
            for rest, line in lines.items()
            for n, term in enumerate(_applied(matrix, line))
        }
    return grid


def _applied(matrix: _Matrix, line: Sequence[Term]) -> list[Term]:
    """Opposite points share work. As rows they have one even and one odd part, and as columns they
    meet only as their sum and their difference."""
    rows = [[*map(abs, row)] for row in matrix]
    sizes = [*zip(*rows, strict=True)]

    @functools.cache
    def combined(*pairs: tuple[float, Term]) -> Term:
        products = [
            (factor == -1, x if abs(factor) == 1 else _times(x, factor))
            for factor, x in sorted(pairs, key=lambda pair: (pair[0] == -1, pair[0] != 1))
        ]
        is_negated, total = products[0]
        total = _times(total, -1.0) if is_negated else total
        for is_negated, x in products[1:]:
            total = Term(ew.SUB if is_negated else ew.ADD, _F32, (total, x))
        return total

    def half(row: Sequence[float], parity: int) -> tuple[int, Term]:
        pairs = [pair for pair in zip(row[parity::2], line[parity::2], strict=True) if pair[0]]
        sign = 1 if pairs[-1][0] > 0 else -1
        return sign, combined(*((sign * factor, x) for factor, x in pairs))

    def result(row: Sequence[float]) -> Term:
        if rows.count([*map(abs, row)]) > 1 and any(row[::2]) and any(row[1::2]):
            return combined(half(row, 0), half(row, 1))
        pairs: list[tuple[float, Term]] = []
        for at, (factor, x) in enumerate(zip(row, line, strict=True)):
            if factor and at and sizes[at] == sizes[at - 1]:
                own, y = pairs.pop()
                pairs.append((own, combined((1, y), (factor / own, x))))
            elif factor:
                pairs.append((factor, x))
        return combined(*pairs)

    return [*map(result, matrix)]


def _times(x: Term, factor: float) -> Term:
    return Term(ew.MUL, _F32, (x, Term(CONSTANT, _F32, value=factor)))
