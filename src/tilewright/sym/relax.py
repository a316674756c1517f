"""Symbolic bounds on an expression that eliminate some variables and keep the others."""

from __future__ import annotations

from collections.abc import Set

from tilewright.sym.bounds import lower_bound, upper_bound
from tilewright.sym.expr import BY_NAME, Apply, Int, Var, product, terms_of
from tilewright.sym.functions import floordiv, maximum, minimum


def bound(value: Int, unknown: Set[Var], above: bool) -> Int:
    """An expression without `unknown` that is never less than `value`, or else never greater."""
    if isinstance(value, int) or value.vars.isdisjoint(unknown):
        return value
    if isinstance(value, Var):
        return bound(value.hi if above else value.lo, unknown, above)
    constant = upper_bound(value) if above else lower_bound(value)
    found: Int = 0
    if not isinstance(value, Apply):
        for monomial, factor in terms_of(value).items():
            term = product(monomial)
            rising = above == (factor > 0)
            if len(monomial) == 1 or all(lower_bound(atom) >= 0 for atom in monomial):
                term = product(bound(atom, unknown, rising) for atom in monomial)
            elif any(not atom.vars.isdisjoint(unknown) for atom in monomial):
                term = upper_bound(term) if rising else lower_bound(term)
            found = found + term * factor
    elif value.function in ("min", "max", "positive"):
        found = BY_NAME[value.function](*(bound(arg, unknown, above) for arg in value.args))
    elif value.function == "floordiv" and isinstance(value.args[1], int):
        found = floordiv(bound(value.args[0], unknown, above), value.args[1])
    else:
        return constant
    return minimum(found, constant) if above else maximum(found, constant)
