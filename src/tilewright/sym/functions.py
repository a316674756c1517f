"""The functions of symbolic integers, each simplified as it is built.

Division rounds down, as Python's does, and dividing by a run-time 0 gives 0. A truth value is an
integer that is 0 or 1, so `and` is `minimum`, `or` is `maximum`, and a count under a condition is
a product.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from tilewright.sym.bounds import exact_quotient, is_multiple, lower_bound, proves_le, upper_bound
from tilewright.sym.expr import (
    BY_NAME,
    Apply,
    Int,
    Sym,
    Var,
    VarKind,
    from_terms,
    key_of,
    product,
    terms_of,
)


def floordiv(value: Int, by: Int) -> Int:
    if by == 0:
        return 0
    if isinstance(by, Sym):
        quotient = exact_quotient(value, by) if lower_bound(by) > 0 else None
        return Apply.of("floordiv", value, by) if quotient is None else quotient
    if isinstance(value, int):
        return value // by
    if by < 0:
        return floordiv(-value, -by)
    whole, rest = _split_multiples(value, by)
    if (least := lower_bound(rest) // by) == upper_bound(rest) // by:
        return whole + least
    return whole + Apply.of("floordiv", rest, by)


def mod(value: Int, by: Int) -> Int:
    if by == 0:
        return 0
    if isinstance(by, Sym):
        return 0 if exact_quotient(value, by) is not None else Apply.of("mod", value, by)
    if isinstance(value, int):
        return value % by
    if by < 0:
        return -mod(-value, -by)
    if is_multiple(value, by):
        return 0
    rest = _split_multiples(value, by)[1]
    if (least := lower_bound(rest) // by) == upper_bound(rest) // by:
        return rest - least * by
    return Apply.of("mod", rest, by)


def _split_multiples(value: Int, by: int) -> tuple[Int, Int]:
    """`whole` and `rest` such that `value = whole * by + rest`."""
    terms = terms_of(value)
    whole = from_terms({m: f // by for m, f in terms.items() if not m or f % by == 0})
    return whole, value - whole * by


def ceildiv(value: Int, by: Int) -> Int:
    """`value / by`, rounded up."""
    if lower_bound(by) > 0:
        return floordiv(value + by - 1, by)
    return -floordiv(-value, by)


def trip_count(start: Int, stop: Int, step: Int) -> Int:
    """The length of `range(start, stop, step)`. The sign of a step is always known."""
    if upper_bound(step) < 0:
        start, stop, step = -start, -stop, -step
    return maximum(0, ceildiv(stop - start, step))


def minimum(*values: Int) -> Int:
    return _extreme("min", values, proves_le)


def maximum(*values: Int) -> Int:
    return _extreme("max", values, lambda a, b: proves_le(b, a))


def _extreme(function: str, values: tuple[Int, ...], beats: Callable[[Int, Int], bool]) -> Int:
    flat: set[Int] = set()
    for value in values:
        nested = isinstance(value, Apply) and value.function == function
        flat.update(value.args if isinstance(value, Apply) and nested else (value,))
    kept: list[Int] = []
    for value in sorted(flat, key=key_of):
        if not any(beats(other, value) for other in kept):
            kept = [other for other in kept if not beats(value, other)] + [value]
    return kept[0] if len(kept) == 1 else Apply.of(function, *kept)


def positive(value: Int) -> Int:
    least, most = lower_bound(value), upper_bound(value)
    if least > 0 or most <= 0:
        return int(least > 0)
    return value if (least, most) == (0, 1) else Apply.of("positive", value)


def less(left: Int, right: Int) -> Int:
    return positive(right - left)


def less_equal(left: Int, right: Int) -> Int:
    return positive(right - left + 1)


def equal(left: Int, right: Int) -> Int:
    return minimum(less_equal(left, right), less_equal(right, left))


BY_NAME.update(floordiv=floordiv, mod=mod, min=minimum, max=maximum, positive=positive)
_Table = Mapping[str, Callable[..., int]]
_ON_NUMBERS: _Table = {
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    "positive": lambda a: int(a > 0),
}


def substitute(value: Int, bindings: Mapping[Var, Int]) -> Int:
    if isinstance(value, int) or not any(var in bindings for var in value.vars):
        return value
    if isinstance(value, Var):
        return bindings[value]
    if isinstance(value, Apply):
        return BY_NAME[value.function](*(substitute(arg, bindings) for arg in value.args))
    terms = terms_of(value).items()
    return sum(product(substitute(a, bindings) for a in monomial) * f for monomial, f in terms)


def evaluate(value: Int, bindings: Mapping[Var, int], functions: _Table = _ON_NUMBERS) -> int:
    if isinstance(value, int):
        return value
    if isinstance(value, Var):
        return bindings[value]
    if isinstance(value, Apply):
        return functions[value.function](
            *(evaluate(arg, bindings, functions) for arg in value.args)
        )
    return sum(
        factor * math.prod(evaluate(atom, bindings, functions) for atom in monomial)
        for monomial, factor in terms_of(value).items()
    )


def is_static(value: Int) -> bool:
    """Whether the value is fixed for a whole call: it uses no variable but dimensions."""
    return isinstance(value, int) or all(var.kind is VarKind.DIM for var in value.vars)


def static_bound(value: Int) -> Int:
    """An upper bound on `value` that is fixed for a whole call."""
    if isinstance(value, int) or is_static(value):
        return value
    if isinstance(value, Var):
        return static_bound(value.hi)
    if isinstance(value, Apply):
        if value.function == "min":
            fixed = [arg for arg in value.args if is_static(arg)]
            return minimum(*(fixed or map(static_bound, value.args)))
        if value.function == "max":
            return maximum(*map(static_bound, value.args))
        if value.function == "floordiv" and isinstance(value.args[1], int):
            return floordiv(static_bound(value.args[0]), value.args[1])
        return upper_bound(value)
    total: Int = 0
    for monomial, factor in terms_of(value).items():
        term = product(monomial) * factor
        if not is_static(term):
            rising = factor > 0 and all(lower_bound(atom) >= 0 for atom in monomial)
            term = product(map(static_bound, monomial)) * factor if rising else upper_bound(term)
        total = total + term
    return total
