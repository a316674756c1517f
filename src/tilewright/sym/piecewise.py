"""The exact sum of an expression over an interval, in time that does not depend on its length.

The interval is cut where a `min`, `max` or `positive` changes sides, and into whole periods of a
`floordiv` or `mod`, until only polynomials are left. Those have Faulhaber's closed forms.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from tilewright.sym.bounds import lower_bound, upper_bound
from tilewright.sym.expr import (
    BY_NAME,
    Apply,
    Int,
    Sym,
    Var,
    VarKind,
    as_line,
    atoms_of,
    by_factor,
    from_terms,
    product,
    terms_of,
)
from tilewright.sym.functions import evaluate, floordiv, less, maximum, minimum, substitute

_MAX_PIECES = 600
_MAX_ATOMS = 60
_MAX_PERIOD = 256
_QUICKER_TO_ADD = 32


class NoClosedForm(Exception):
    pass


class Ratio(NamedTuple):
    """An integer whose polynomial has fractional coefficients, such as `n * (n - 1) / 2`."""

    numerator: Int
    denominator: int = 1

    def plus(self, other: Ratio, times: Int = 1, over: int = 1) -> Ratio:
        theirs = other.denominator * over
        common = math.lcm(self.denominator, theirs)
        added = other.numerator * times * (common // theirs)
        numerator = self.numerator * (common // self.denominator) + added
        shared = math.gcd(common, *terms_of(numerator).values())
        if shared > 1:
            numerator = from_terms({m: f // shared for m, f in terms_of(numerator).items()})
        return Ratio(numerator, common // shared)

    @property
    def value(self) -> Int:
        return floordiv(self.numerator, self.denominator)


def counter(start: Int, stop: Int) -> Var:
    return Var("k", start, stop - 1, VarKind.LOOP)


class IntervalSum:
    pieces = 0

    def over(self, value: Int, var: Var, start: Int, stop: Int) -> Ratio:
        """The sum for `var` from `start` up to `stop`, which must be no less than `start`."""
        if value == 0 or start == stop:
            return Ratio(0)
        if isinstance(value, int) or var not in value.vars:
            return Ratio(value * (stop - start))
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= _QUICKER_TO_ADD:
            if len(value.vars) == 1:
                return Ratio(sum(evaluate(value, {var: point}) for point in range(start, stop)))
            if stop - start <= 2:
                return Ratio(sum(substitute(value, {var: point}) for point in range(start, stop)))
        atoms = list(dict.fromkeys(_applications(value, var)))
        if not atoms:
            return _polynomial_sum(value, var, start, stop)
        self.pieces += 1
        if self.pieces > _MAX_PIECES or len(atoms) > _MAX_ATOMS:
            raise NoClosedForm
        for atom in atoms:
            if atom.function not in ("floordiv", "mod") and (sides := _sides(atom, var)):
                point, before, after = sides
                middle = minimum(maximum(point, start), stop)
                first = self.piece(_replace(value, atom, before), var, start, middle)
                return first.plus(self.piece(_replace(value, atom, after), var, middle, stop))
        return self.periodic(value, var, start, stop, atoms[0])

    def piece(self, value: Int, var: Var, start: Int, stop: Int) -> Ratio:
        """A variable with the piece's own bounds lets other atoms pick their side at once."""
        if start == stop:
            return Ratio(0)
        inside = counter(start, stop)
        return self.over(substitute(value, {var: inside}), inside, start, stop)

    def periodic(self, value: Int, var: Var, start: Int, stop: Int, atom: Apply) -> Ratio:
        if atom.function not in ("floordiv", "mod") or not isinstance(by := atom.args[1], int):
            raise NoClosedForm
        line = as_line(atom.args[0], var)
        aligned = line is not None and line[0] in (1, -1)
        shift: Int = 0  # with it, the quotient changes only from one period to the next
        if line and aligned:
            shift = line[1] if line[0] == 1 else -line[1] - 1
        period = by // math.gcd(by, line[0]) if line and isinstance(line[0], int) else by
        if period > _MAX_PERIOD and not aligned:
            raise NoClosedForm

        def one_period(index: Int, length: Int) -> Ratio:
            base = index * period - shift
            if aligned:
                offset = counter(0, period)
                return self.over(substitute(value, {var: base + offset}), offset, 0, length)
            offsets = range(min(period, upper_bound(length)))
            return Ratio(
                sum(less(at, length) * substitute(value, {var: base + at}) for at in offsets)
            )

        first, last = floordiv(start + shift, period), floordiv(stop + shift, period)
        result = one_period(last, stop + shift - last * period)
        result = result.plus(one_period(first, start + shift - first * period), -1)
        if first != last:
            index = counter(first, last)
            whole = one_period(index, period)
            for term, times in by_factor(whole.numerator, index).items():
                result = result.plus(self.over(term, index, first, last), times, whole.denominator)
        return result


def _applications(value: Int, var: Var) -> Iterator[Apply]:
    """The applications that use `var`, inner ones first."""
    for atom in dict.fromkeys(atoms_of(value)):
        if isinstance(atom, Apply) and var in atom.vars:
            for arg in atom.args:
                yield from _applications(arg, var)
            yield atom


def _sides(atom: Apply, var: Var) -> tuple[Int, Int, Int] | None:
    """A point, and simpler values of the atom for `var` below it and from it on."""
    if atom.function == "positive":
        return _threshold(atom.args[0], var, 1, 0)
    function = BY_NAME[atom.function]
    for at, left in enumerate(atom.args):
        for right in atom.args[:at]:
            loser_if_greater, loser = (left, right) if atom.function == "min" else (right, left)
            kept = (
                function(*(arg for arg in atom.args if arg != lost))
                for lost in (loser_if_greater, loser)
            )
            if sides := _threshold(left - right, var, *kept):
                return sides
    return None


def _threshold(test: Int, var: Var, holds: Int, fails: Int) -> tuple[Int, Int, Int] | None:
    """Where `test > 0` changes, if it is linear in `var`."""
    slope, rest = as_line(test, var) or (None, 0)
    if slope == 0:
        both = fails + less(0, rest) * (holds - fails)
        return var.lo, both, both
    if slope is not None and lower_bound(slope) > 0:
        return floordiv(-rest, slope) + 1, fails, holds
    if slope is not None and upper_bound(slope) < 0:
        return floordiv(rest - 1, -slope) + 1, holds, fails
    return None


def _replace(value: Int, atom: Apply, by: Int) -> Int:
    if value is atom:
        return by
    if not isinstance(value, Sym) or not atom.vars <= value.vars or isinstance(value, Var):
        return value
    if isinstance(value, Apply):
        args = tuple(_replace(arg, atom, by) for arg in value.args)
        return value if args == value.args else BY_NAME[value.function](*args)
    terms = terms_of(value).items()
    return sum(product(_replace(a, atom, by) for a in monomial) * f for monomial, f in terms)


def _polynomial_sum(value: Int, var: Var, start: Int, stop: Int) -> Ratio:
    result = Ratio(0)
    for power, times in by_factor(value, var).items():
        (monomial,) = terms_of(power)
        for degree, factor in enumerate(_faulhaber(len(monomial))):
            if factor:
                change = product([stop] * degree) - product([start] * degree)
                result = result.plus(Ratio(change * factor.numerator, factor.denominator), times)
    return result


@functools.cache
def _faulhaber(power: int) -> tuple[Fraction, ...]:
    """The coefficients, lowest degree first, of the sum of `k ** power` for `k` below `n`."""
    factors = [Fraction(0)] * (power + 1) + [Fraction(1)]
    for lower in range(power):
        for degree, factor in enumerate(_faulhaber(lower)):
            factors[degree] -= math.comb(power + 1, lower) * factor
    return tuple(factor / (power + 1) for factor in factors)
