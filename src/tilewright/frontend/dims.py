"""Symbolic sizes as programs declare them, and what one trace makes of them."""

from __future__ import annotations

import numbers
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tilewright.errors import ArgumentError, ProgramError
from tilewright.frontend.limits import MAX_SIZE
from tilewright.sym import Int, Var, VarKind


class DimVar(Var):
    """A size from `lo` to `hi`, both included. It never enters the IR: each trace replaces it,
    by name, with a number or a variable of its own."""

    lo: int
    hi: int

    def __init__(self, name: str, lo: int = 1, hi: int = (1 << 31) - 1) -> None:
        if not isinstance(name, str) or not name:
            raise ProgramError(
                f"a DimVar needs a name, not {name!r}", help='write `DimVar("n", 1, 4096)`'
            )
        if not (_is_integer(lo) and _is_integer(hi) and 0 <= lo <= hi <= MAX_SIZE):
            raise ProgramError(
                f"DimVar `{name}` cannot range from {lo!r} to {hi!r}",
                help="give integers with 0 <= lo <= hi; both ends are included",
            )
        super().__init__(name, int(lo), int(hi), VarKind.DIM)


class Choice(DimVar):
    """A size that a schedule picks from `values`. Without one, it is the first."""

    def __init__(self, name: str, values: Iterable[int]) -> None:
        listed = [*values] if isinstance(values, Iterable) else []
        is_named = isinstance(name, str) and name.isidentifier() and re.fullmatch(r"\w+", name)
        if not (is_named and listed and all(_is_integer(n) and 0 <= n <= MAX_SIZE for n in listed)):
            raise ProgramError(
                f"a Choice needs a plain name and whole numbers, not {name!r} and {values!r}",
                help='write `Choice("rows", (64, 32, 128))`; the first is the default',
            )
        self.values = tuple(dict.fromkeys(map(int, listed)))
        super().__init__(name, min(self.values), max(self.values))


@dataclass(frozen=True)
class RangePattern:
    """The sizes from `lo` to `hi`, both included, of the DimVar with this name."""

    dim: str
    lo: int
    hi: int
    excludes_end: bool = False
    """It was written as a half-open range, with `hi + 1`."""

    def __post_init__(self) -> None:
        if not (isinstance(self.dim, str) and _is_integer(self.lo) and _is_integer(self.hi)) or (
            self.lo > self.hi
        ):
            raise ProgramError(
                f"{self.lo!r} to {self.hi!r} is not a range of a dimension named {self.dim!r}",
                help='write `RangePattern("n", 1, 128)`; both ends are included',
            )


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


class EntryDims:
    """The dimensions of an entry function, in the order in which the trace meets them."""

    def __init__(self, given: Mapping[str, int]) -> None:
        self.given = given
        self._declared: dict[str, DimVar] = {}
        self.values: dict[str, Int] = {}

    def lookup(self, dim: DimVar) -> Int:
        first = self._declared.setdefault(dim.name, dim)
        if (first.lo, first.hi) != (dim.lo, dim.hi):
            raise ProgramError(
                f"two DimVars are named `{dim.name}`: one from {first.lo} to {first.hi}, "
                f"one from {dim.lo} to {dim.hi}",
                help="use one DimVar for one size, and another name for another",
            )
        if dim.name not in self.values:
            self.values[dim.name] = self._value(dim)
        return self.values[dim.name]

    def _value(self, dim: DimVar) -> Int:
        if dim.name not in self.given:
            if isinstance(dim, Choice):
                return dim.values[0]
            return Var(dim.name, dim.lo, dim.hi, VarKind.DIM)
        size = self.given[dim.name]
        if not _is_integer(size) or not dim.lo <= size <= dim.hi:
            problem = "out of range" if _is_integer(size) else "not an integer"
            raise ArgumentError(
                f"dimension {dim.name}={size!r} is {problem}",
                help=f"give `{dim.name}` a size from {dim.lo} to {dim.hi}, or widen its DimVar",
            )
        return int(size)

    @property
    def choices(self) -> tuple[tuple[str, tuple[int, ...]], ...]:
        free = (dim for name, dim in self._declared.items() if name not in self.given)
        return tuple((dim.name, dim.values) for dim in free if isinstance(dim, Choice))

    @property
    def open(self) -> tuple[Var, ...]:
        return tuple(value for value in self.values.values() if isinstance(value, Var))
