"""The values of an expression at many points at once."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from tilewright.lazy import Array, np
from tilewright.sym.expr import Apply, Int, Var, terms_of

_LARGEST = 1 << 40
"""Larger sizes are not listed, so that sums and small multiples of them stay within 64 bits."""


def evaluate_each(value: Int, values: Mapping[Var, Array]) -> Any:
    """Raises `OverflowError` where 64 bits may not do."""
    if isinstance(value, Var):
        return values[value]
    if isinstance(value, Apply):
        args = [evaluate_each(arg, values) for arg in value.args]
        if value.function == "positive":
            return 1 * (args[0] > 0)
        name = {"min": "minimum", "max": "maximum", "floordiv": "floor_divide"}
        with np.errstate(divide="ignore"):
            return functools.reduce(getattr(np, name.get(value.function, value.function)), args)
    total: Any = 0
    for monomial, term in terms_of(value).items():
        for atom in monomial:
            factor = evaluate_each(atom, values)
            if np.max(np.abs(term) * np.abs(factor, dtype=float), initial=0) > _LARGEST:
                raise OverflowError
            term = term * factor
        total = total + term
    return total
