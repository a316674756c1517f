"""How a tile's elements lie over the threads of a block, and over each thread's registers.

A thread's number and a register's number are each written in mixed radix, and every digit moves one
coordinate by a fixed stride. A row of 24 elements over 4 threads, in pairs:

    registers: (2, stride 1), (3, stride 8)      threads: (4, stride 2)
    element    0 1 2 3 4 5 6 7 8 9 ...
    thread     0 0 1 1 2 2 3 3 0 0 ...

A digit that moves no coordinate makes copies. Digits are kept prime, so equal layouts compare
equal, and no size has to be a power of two. A layout may cover more than its tile.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tilewright import sym
from tilewright.sym import Int

WARP = 32
LANE_DIGITS = 5


class Digit(NamedTuple):
    size: int
    dim: int | None = None
    stride: int = 0


Digits = tuple[Digit, ...]


def primes(number: int) -> list[int]:
    found, factor = [], 2
    while number > 1:
        if number % factor:
            factor += 1
        else:
            found.append(factor)
            number //= factor
    return found


def split(digits: Iterable[Digit]) -> Digits:
    """The same digits, each cut into primes."""
    result = []
    for size, dim, stride in digits:
        for prime in primes(size):
            result.append(Digit(prime) if dim is None else Digit(prime, dim, stride))
            stride *= prime
    return tuple(result)


def count(digits: Iterable[Digit]) -> int:
    return math.prod(digit.size for digit in digits)


def weighted(digits: Digits, number: Int, weight: Callable[[Digit], int]) -> Int:
    """The sum of the digits of `number`, each times its weight."""
    runs: list[list[int]] = []
    place = 1
    for digit in digits:
        if runs and runs[-1][1] * runs[-1][2] == weight(digit):
            runs[-1][1] *= digit.size
        else:
            runs.append([place, digit.size, weight(digit)])
        place *= digit.size
    return sum(_digit(number, at, size) * scale for at, size, scale in runs)


def _digit(number: Int, place: int, size: int) -> Int:
    common = math.gcd(place, *sym.terms_of(number).values())
    return sym.mod(sym.floordiv(sym.floordiv(number, common), place // common), size)


def coordinate(digits: Digits, number: Int, dim: int) -> Int:
    return weighted(digits, number, lambda digit: digit.stride if digit.dim == dim else 0)


def reachable(digits: Iterable[Digit], weight: Callable[[Digit], int]) -> set[int]:
    """Every value that `weighted` can take."""
    values = {0}
    for digit in digits:
        if step := weight(digit):
            values = {value + step * at for value in values for at in range(digit.size)}
    return values


class ThreadLayout(NamedTuple):
    """Least significant digits first."""

    threads: Digits
    registers: Digits

    @staticmethod
    def of(threads: Iterable[Digit], registers: Iterable[Digit]) -> ThreadLayout:
        return ThreadLayout(split(threads), split(registers))

    @property
    def size(self) -> int:
        """The elements that each thread holds."""
        return count(self.registers)

    def cover(self, dim: int) -> int:
        digits = self.threads + self.registers
        return 1 + sum((d.size - 1) * d.stride for d in digits if d.dim == dim)

    def moved(self, to: Callable[[int], int | None]) -> ThreadLayout:
        """The layout after `dim` becomes `to(dim)`. Along a dim that goes, all hold copies."""

        def move(digit: Digit) -> Digit:
            dim = None if digit.dim is None else to(digit.dim)
            return Digit(digit.size) if dim is None else digit._replace(dim=dim)

        return ThreadLayout(tuple(map(move, self.threads)), tuple(map(move, self.registers)))

    def divided(self, dim: int, count: int) -> ThreadLayout | None:
        """The layout of what each `count` neighbours along `dim` share, if no digit straddles."""
        own = [digit for digit in self.threads + self.registers if digit.dim == dim]
        if any(digit.stride % count and count % (digit.stride * digit.size) for digit in own):
            return None

        def divide(digit: Digit) -> Digit:
            if digit.dim != dim:
                return digit
            return Digit(digit.size, *(dim, digit.stride // count) * (digit.stride >= count))

        return ThreadLayout(tuple(map(divide, self.threads)), tuple(map(divide, self.registers)))

    def unflattened(self, box: Sequence[Sequence[int]]) -> ThreadLayout | None:
        """The layout after each dim is cut into those of its box, if no digit straddles two."""
        parts = [
            (dim, math.prod(sizes[at + 1 :]), size if at else 0)
            for dim, sizes in enumerate(box)
            for at, size in enumerate(sizes)
        ]
        new = {digit: digit for digit in self.threads + self.registers if digit.dim is None}
        for digit in self.threads + self.registers:
            for at, (dim, unit, size) in enumerate(parts):
                stride, rest = divmod(digit.stride, unit)
                if dim == digit.dim and not rest and size % (stride * digit.size) == 0:
                    new.setdefault(digit, Digit(digit.size, at, stride))
            if digit not in new:
                return None
        return ThreadLayout(*(tuple(map(new.__getitem__, digits)) for digits in self))

    def multiplied(self, dim: int, count: int) -> ThreadLayout:
        """The layout after each element becomes `count` along `dim`, in the first registers."""
        threads, registers = (
            [d._replace(stride=d.stride * count) if d.dim == dim else d for d in digits]
            for digits in self
        )
        return ThreadLayout.of(threads, [Digit(count, dim, 1), *registers])

    def compact(self) -> ThreadLayout:
        """Without the registers that would hold copies."""
        return self._replace(registers=tuple(d for d in self.registers if d.dim is not None))

    def in_runs(self, dim: int | None) -> ThreadLayout:
        """The same shares, with each thread's elements along `dim` side by side."""
        own = [digit for digit in (*self.registers, *self.threads) if digit.dim == dim]
        new = {digit: digit._replace(stride=count(own[:at])) for at, digit in enumerate(own)}
        return ThreadLayout(*(tuple(new.get(digit, digit) for digit in side) for side in self))

    def run(self, dim: int | None, digits: Digits | None = None, start: int = 1) -> int:
        """How many consecutive elements along `dim` the first digits hold."""
        for digit in self.registers if digits is None else digits:
            if (digit.dim, digit.stride) != (dim, start):
                break
            start *= digit.size
        return start

    def provides(self, wanted: ThreadLayout) -> bool:
        """Whether each thread already holds the elements that `wanted` gives it."""
        return self.threads == wanted.threads and set(self.registers) >= {
            digit for digit in wanted.registers if digit.dim is not None
        }

    def register(self, wanted: Digits, number: Int) -> Int:
        """The register with the element that `number`, written in the digits `wanted`, names."""
        places = {digit: count(self.registers[:at]) for at, digit in enumerate(self.registers)}
        return weighted(wanted, number, lambda digit: places.get(digit, 0))


def blocked(
    shape: Sequence[int], order: Sequence[int], vector: int, threads: int, along_rows: bool = False
) -> ThreadLayout:
    """The layout for memory whose axes are in `order`, innermost first. Each thread takes
    `vector` neighbours, and the lanes of a warp take neighbouring vectors.
    With `along_rows`, so do the warps."""
    cover = dict.fromkeys(order, 1)

    def grow(dim: int, size: int) -> Digit:
        cover[dim] *= size
        return Digit(size, dim, cover[dim] // size)

    def left(dim: int) -> int:
        return -(-shape[dim] // cover[dim])

    registers = [grow(order[0], vector)] if order else []
    digits = []
    for at, prime in enumerate(primes(threads)):
        # Warps go to the outer axes, so that a row's reduction stays within one.
        preferred = order if at < LANE_DIGITS or along_rows else [*order[1:], *order[:1]]
        waste = {dim: -left(dim) % prime / left(dim) for dim in preferred if left(dim) > 1}
        dim = min(waste, key=lambda dim: max(waste[dim], 1 / 8), default=None)
        digits.append(Digit(prime) if dim is None else grow(dim, prime))
    return ThreadLayout.of(digits, registers + [grow(dim, left(dim)) for dim in order])
