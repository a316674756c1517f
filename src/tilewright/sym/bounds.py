"""What can be proved about an expression: its range and its divisors.

Every answer is sound and may be loose. A bound is found by removing one atom at a time: a `min`
or `max` splits into cases, and a variable gives way to its own bound, latest variable first. So
`n - t` is at least 1 when `t` is a loop variable that stops below `n`.
"""

from __future__ import annotations

import math

from tilewright.sym.expr import Apply, Int, Sym, Var, from_terms, key_of, product, terms_of
from tilewright.sym.memo import memoized

_MAX_CASE_SPLITS = 7


def lower_bound(value: Int) -> int:
    return _lower(value, _MAX_CASE_SPLITS)


def upper_bound(value: Int) -> int:
    return -lower_bound(-value)


def clamped(guess: int, value: Int) -> int:
    """The number nearest to `guess` that `value` may be."""
    return max(lower_bound(value), min(upper_bound(value), guess))


def proves_le(left: Int, right: Int) -> bool:
    return left == right or lower_bound(right - left) >= 0


def known_divisor(value: Int) -> int:
    """A number that always divides `value`; 0 if the value is 0."""
    return math.gcd(
        *(
            factor * math.prod(map(_atom_divisor, monomial))
            for monomial, factor in terms_of(value).items()
        )
    )


def is_multiple(value: Int, of: int) -> bool:
    return known_divisor(value) % of == 0


def alignment(value: Int) -> int:
    """`known_divisor`, which also sees through exact quotients. A trace is simplified without
    that, since its text is the key of its tuning records."""

    def of_atom(atom: Sym) -> int:
        if not isinstance(atom, Apply) or atom.function == "positive":
            return _atom_divisor(atom)
        if atom.function != "floordiv":
            return math.gcd(*map(alignment, atom.args))
        whole, by = alignment(atom.args[0]), atom.args[1]
        return whole // by if isinstance(by, int) and whole % by == 0 else 1

    terms = terms_of(value).items()
    return math.gcd(*(factor * math.prod(map(of_atom, atoms)) for atoms, factor in terms))


def _atom_divisor(atom: Sym) -> int:
    if isinstance(atom, Var):
        return atom.multiple_of
    if isinstance(atom, Apply) and atom.function in ("min", "max", "mod"):
        return math.gcd(*map(known_divisor, atom.args))
    return 1


@memoized(1 << 16)
def _lower(value: Int, splits: int) -> int:
    if isinstance(value, int):
        return value
    options = [
        (_urgency(atom, rising, rest), key_of(atom), atom, rising, slope, rest)
        for atom, rising, slope, rest in _monotone_atoms(value)
        if splits or isinstance(atom, Var)
    ]
    if not options:
        return _interval(value)[0]
    _, _, atom, rising, slope, rest = max(options, key=lambda option: option[:2])
    if isinstance(atom, Var):
        return _lower(rest + slope * (atom.lo if rising else atom.hi), splits)
    assert isinstance(atom, Apply)
    if atom.function in ("min", "max"):
        cases = [_lower(rest + slope * arg, splits - 1) for arg in atom.args]
        return min(cases) if (atom.function == "min") == rising else max(cases)
    best = _lower(rest + slope * _atom_interval(atom)[0 if rising else 1], splits - 1)
    if atom.function == "floordiv" and isinstance(by := atom.args[1], int) and by > 0:
        scaled = atom.args[0] - (by - 1 if rising else 0)  # bounds `by * atom`
        best = max(best, -(-_lower(rest * by + slope * scaled, splits - 1) // by))
    if atom.function == "mod" and not rising and lower_bound(atom.args[1]) > 0:
        best = max(best, _lower(rest + slope * (atom.args[1] - 1), splits - 1))
    return best


def _urgency(atom: Sym, rising: bool, rest: Int) -> tuple[int, int]:
    """Exact case splits go first, so that each case can then pick its own best alternative.
    Among alternatives the deepest goes first, since it may hold more such splits. A variable
    goes before a quotient that its bound may cancel."""
    if not isinstance(atom, Apply):
        assert isinstance(atom, Var)
        ends = (terms_of(atom.lo if rising else atom.hi), terms_of(rest))
        own, others = ({a for m in terms for a in m if isinstance(a, Apply)} for terms in ends)
        return (1, 1) if own & others else (0, 0)
    if atom.function in ("min", "max"):
        return (3, 0) if (atom.function == "min") == rising else (2, atom.height)
    return 1, 0


def _monotone_atoms(value: Sym) -> list[tuple[Sym, bool, Int, Int]]:
    """Each atom with `value = slope * atom + rest` and a slope of one sign, and that sign."""
    terms = terms_of(value)
    found = []
    for atom in {atom for monomial in terms for atom in monomial}:
        if any(monomial.count(atom) > 1 for monomial in terms):
            continue
        slope = from_terms(
            {tuple(a for a in m if a is not atom): f for m, f in terms.items() if atom in m}
        )
        least, most = _interval(slope)
        if least >= 0 or most <= 0:
            rest = from_terms({m: f for m, f in terms.items() if atom not in m})
            found.append((atom, least >= 0, slope, rest))
    return found


def _interval(value: Int) -> tuple[int, int]:
    least = most = 0
    for monomial, factor in terms_of(value).items():
        ends = [factor, factor]
        for atom in monomial:
            corners = [end * other for end in ends for other in _atom_interval(atom)]
            ends = [min(corners), max(corners)]
        least, most = least + ends[0], most + ends[1]
    return least, most


@memoized(1 << 14)
def _atom_interval(atom: Sym) -> tuple[int, int]:
    if isinstance(atom, Var):
        return lower_bound(atom.lo), upper_bound(atom.hi)
    assert isinstance(atom, Apply)
    lows, highs = [*map(lower_bound, atom.args)], [*map(upper_bound, atom.args)]
    if atom.function == "min":
        return min(lows), min(highs)
    if atom.function == "max":
        return max(lows), max(highs)
    if atom.function == "positive":
        return 0, 1
    if atom.function == "mod":
        return min(0, lows[1] + 1), max(0, highs[1] - 1)
    if lows[1] > 0 and highs[1] > 0:
        corners = [a // b for a in (lows[0], highs[0]) for b in (lows[1], highs[1])]
        return min(corners), max(corners)
    reach = max(abs(lows[0]), abs(highs[0]))
    return (0 if min(lows) >= 0 else -reach), reach


def exact_quotient(value: Int, by: Int) -> Int | None:
    """`value / by` where `by` is one term that divides each term of `value`."""
    if value == by:
        return 1
    if len(terms_of(by)) != 1:
        return None
    ((atoms, scale),) = terms_of(by).items()
    quotient: Int = 0
    for monomial, factor in terms_of(value).items():
        left = list(monomial)
        for atom in atoms:
            if atom not in left:
                return None
            left.remove(atom)
        if factor % scale:
            return None
        quotient = quotient + product(left) * (factor // scale)
    return quotient
