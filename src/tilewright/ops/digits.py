"""Positions that are sums of the digits of a result's indices, and ops that read or give them.

Reshapes, slices, repeats and concatenations all move elements by such sums. Element `k` of
`reshape(stack((w & 15, w >> 4), 1), (2 * n,))` comes from `w[k // 2]`, by way of part `k % 2`.
Only passes emit these ops.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tilewright import sym
from tilewright.ir import Attrs, Evaluate, Node, Op, TensorType
from tilewright.ir.indexing import IndexingMaps, aligned, keeping
from tilewright.lazy import Array, np
from tilewright.sym import Int
from tilewright.sym.bounds import exact_quotient


class Digit(NamedTuple):
    """`index // place % count` along an axis, times `weight`. A leading digit never wraps round."""

    axis: int
    place: int
    count: Int  # type: ignore[assignment]
    weight: Int = 1
    is_leading: bool = True

    def split(self, radix: Int | None) -> tuple[Digit, Digit] | None:
        """Two digits that add up to it, the second of which has `radix` values."""
        if not isinstance(radix, int) or not (self.is_leading or sym.mod(self.count, radix) == 0):
            return None
        count, weight = sym.ceildiv(self.count, radix), self.weight * radix
        high = Digit(self.axis, self.place * radix, count, weight, self.is_leading)
        return high, Digit(self.axis, self.place, radix, self.weight, False)


class Position(NamedTuple):
    start: Int = 0
    digits: tuple[Digit, ...] = ()

    def times(self, factor: Int) -> Position:
        digits = (digit._replace(weight=digit.weight * factor) for digit in self.digits)
        return Position(self.start * factor, tuple(digits))

    def plus(self, other: Position) -> Position:
        return Position(self.start + other.start, self.digits + other.digits)

    def divided(self, by: Int) -> tuple[Position, Position] | None:
        """The quotient and the remainder, unless one digit may carry into another."""
        if by == 0:
            return None
        high, low = [], []
        for digit in self.digits:
            radix = exact_quotient(by, digit.weight)
            is_cut = isinstance(radix, int) and radix > 1 and not sym.proves_le(digit.count, radix)
            for part in (digit.split(radix) if is_cut else None) or [digit]:
                if (weight := exact_quotient(part.weight, by)) is not None:
                    high += [part._replace(weight=weight)] * (part.count != 1)
                else:
                    low.append(part)
        rest = sym.mod(self.start, by)
        is_rising = all(sym.proves_le(0, digit.weight) for digit in low)
        most = sum((digit.weight * (digit.count - 1) for digit in low), rest)
        if not (is_rising and sym.proves_le(most + 1, by)):
            return None
        return Position(sym.floordiv(self.start, by), tuple(high)), Position(rest, tuple(low))

    def moves(self) -> dict[tuple[int, int], Int]:
        """For an axis and a size, how far it moves for each whole `size` in that axis's index."""
        moves: dict[tuple[int, int], Int] = defaultdict(int)
        for axis, place, count, weight, is_leading in self.digits:
            moves[axis, place] += weight
            if not is_leading:
                moves[axis, place * sym.upper_bound(count)] -= weight * count
        return {key: move for key, move in sorted(moves.items()) if move != 0}

    def at(self, indices: Sequence[Array], number: Evaluate) -> Array:
        moves = (indices[axis] // size * number(x) for (axis, size), x in self.moves().items())
        return sum(moves, number(self.start))


def flattened(index: Sequence[Position], strides: Sequence[Int]) -> Position:
    total = Position()
    for position, stride in zip(index, strides, strict=True):
        total = total.plus(position.times(stride))
    return total


class _Digits(Op):
    """Each element is the number that `position` gives for it."""

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        return (attrs["type"],)

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        shape = [*map(number, node.result.type.extents)]
        return np.broadcast_to(node.attrs["position"].at(np.indices(shape), number), shape)


class _Reindex(_Digits):
    """Reads its first operand at `index`, which has a position for each of its axes. A second
    operand, which broadcasts to the result, is added to the position along `dim`. A result of a
    wider dtype joins neighbours along the last axis."""

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        shape = [*map(number, node.result.type.extents)]
        index = [position.at(np.indices(shape), number) for position in node.attrs["index"]]
        for more in operands[1:]:
            index[node.attrs["dim"]] += more.astype(np.int64)
        dtype, (*outer, last) = node.result.type.dtype, index or [0]
        source, count = np.atleast_1d(operands[0]), dtype.itemsize // operands[0].itemsize
        parts = [np.broadcast_to(source[(*outer, last + at)], shape) for at in range(count)]
        return np.stack(parts, -1).view(dtype.numpy)[..., 0]

    def indexing(self, node: Node) -> IndexingMaps:
        source, *more = (operand.type for operand in node.operands)
        return IndexingMaps(
            [keeping(source, {}), *(aligned(x, node.result.type, {}) for x in more)]
        )


DIGITS = _Digits("digits")
REINDEX = _Reindex("reindex")
