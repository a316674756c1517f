"""Comparing a result with the expected one, element by element or by one figure."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from tilewright.lazy import Array

CHUNK = 1 << 16


class Element(NamedTuple):
    at: tuple[int, ...]
    actual: float
    expected: float


@dataclass
class Verdict:
    """The outcome of one test of one result. `worst` is the element nearest to failing it."""

    test: str
    passed: bool
    figures: dict[str, float]
    worst: Element | None = None
    note: str = ""


def is_float(array: Array) -> bool:
    return array.dtype.kind not in "biu"


def wide(array: Array) -> Array:
    return np.asarray(array).astype(np.float64)


def distance(actual: Array, expected: Array) -> Array:
    """`|actual - expected|`. A NaN matches only a NaN and an infinity only itself; anything else
    is infinitely far from them."""
    if actual.dtype == expected.dtype and actual.dtype.kind in "iu":
        high, low = np.maximum(actual, expected), np.minimum(actual, expected)
        return wide(np.subtract(high.astype(np.uint64), low.astype(np.uint64)))
    left, right = wide(actual), wide(expected)
    with np.errstate(invalid="ignore"):
        gap = np.abs(left - right)
    same = (left == right) | (np.isnan(left) & np.isnan(right))
    return np.where(same, 0.0, np.where(np.isnan(gap), np.inf, gap))


def finite_magnitude(array: Array) -> Array:
    return np.nan_to_num(np.abs(wide(array)), nan=0.0, posinf=0.0)


def ratio(gap: Array, scale: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.where(gap == 0, 0.0, np.where(np.isinf(gap), np.inf, gap / scale))


def chunks(*arrays: Array) -> Iterator[tuple[Any, ...]]:
    """A slice of the flat positions and each array's elements there, few enough to widen."""
    flat = [x.reshape(-1) if x.flags.c_contiguous else x.flat for x in arrays]
    for start in range(0, arrays[0].size, CHUNK):
        part = slice(start, start + CHUNK)
        yield part, *(x[part] for x in flat)


Scale: TypeAlias = Callable[[slice, Array], Any]
"""What the errors of a chunk are measured against, from its place and its expected values."""


class Errors:
    """The distance of each element from the expected one, as a share of its scale."""

    def __init__(self, actual: Array, expected: Array, scale: Scale) -> None:
        self.max_abs = self.squares = 0.0
        self.over = 0
        """How many shares pass 1."""
        worst, flat = (0.0, -1.0), 0
        for part, got, wanted in chunks(actual, expected):
            gap = distance(got, wanted)
            shares = ratio(gap, scale(part, wanted))
            self.max_abs = max(self.max_abs, float(gap.max()))
            self.squares += _squares(shares)
            self.over += int(np.count_nonzero(shares > 1))
            at = int(np.argmax(np.where(shares == shares.max(), gap, -1.0)))
            if (own := (float(shares[at]), float(gap[at]))) > worst:
                worst, flat = own, part.start + at
        self.max_share = worst[0]
        self.worst = _element(actual, expected, flat) if actual.size else None

    def verdict(self, test: str, **figures: float) -> Verdict:
        """Whether every element is within its scale."""
        figures |= {"max_abs": self.max_abs, "mismatched": self.over}
        return Verdict(test, not self.over, figures, self.worst)


def _squares(values: Array) -> float:
    with np.errstate(over="ignore"):
        return float(np.square(values).sum())


def _element(actual: Array, expected: Array, flat: int) -> Element:
    at = tuple(map(int, np.unravel_index(flat, actual.shape)))
    values = (float(x[at]) if is_float(x) else int(x[at]) for x in (actual, expected))
    return Element(at, *values)


def _allclose(actual: Array, expected: Array, atol: float, rtol: float) -> Verdict:
    errors = Errors(actual, expected, lambda _, x: atol + rtol * finite_magnitude(x))
    return errors.verdict("allclose", atol=atol, rtol=rtol)


def _equal(actual: Array, expected: Array) -> Verdict:
    return Errors(actual, expected, lambda *_: 0.0).verdict("equal")


def _largest(test: str, scale: Callable[[Array, Array], Array]) -> Callable[..., Verdict]:
    def compare(actual: Array, expected: Array, max: float) -> Verdict:
        errors = Errors(actual, expected, lambda _, x: scale(actual, x))
        value = errors.max_share
        return Verdict(test, value <= max, {test: value, "max": max}, errors.worst)

    return compare


def _spacing(actual: Array, expected: Array) -> Array:
    """The gap between neighbouring values of the result's dtype, at each expected value."""
    if not is_float(actual):
        return 1.0
    info = ml_dtypes.finfo(actual.dtype)
    exponent = np.frexp(np.maximum(finite_magnitude(expected), float(info.smallest_normal)))[1]
    return np.ldexp(float(info.eps), exponent - 1)


def _norm(array: Array) -> float:
    return math.sqrt(sum(_squares(finite_magnitude(x)) for _, x in chunks(array)))


def _rel_l2(actual: Array, expected: Array, max: float) -> Verdict:
    errors = Errors(actual, expected, lambda *_: 1.0)
    value = float(ratio(np.sqrt(errors.squares), _norm(expected)))
    return Verdict("rel_l2", value <= max, {"rel_l2": value, "max": max}, errors.worst)


def _cosine(actual: Array, expected: Array, min: float) -> Verdict:
    errors = Errors(actual, expected, lambda *_: 1.0)
    if errors.max_abs in (0, math.inf):
        value = math.nan if errors.max_abs else 1.0
    else:
        products = (
            float(np.dot(*(np.nan_to_num(wide(x), posinf=0, neginf=0) for x in pair)))
            for _, *pair in chunks(actual, expected)
        )
        lengths = _norm(actual) * _norm(expected)
        value = sum(products) / lengths if lengths else 0.0
    return Verdict("cosine", value >= min, {"cosine": value, "min": min}, errors.worst)


def count_not_finite(array: Array) -> int:
    return sum(int(np.count_nonzero(~np.isfinite(x))) for _, x in chunks(array))


def _nan_inf(actual: Array, expected: Array) -> Verdict:
    count = count_not_finite(actual)
    worst = _element(actual, expected, int(np.argmin(np.isfinite(actual)))) if count else None
    return Verdict("nan_inf", not count, {"not_finite": count}, worst)


_TESTS: dict[str, Callable[..., Verdict]] = {
    "allclose": _allclose,
    "cosine": _cosine,
    "max_abs": _largest("max_abs", lambda actual, expected: 1.0),
    "max_rel": _largest("max_rel", lambda actual, expected: finite_magnitude(expected)),
    "rel_l2": _rel_l2,
    "ulp": _largest("ulp", _spacing),
    "equal": _equal,
    "nan_inf": _nan_inf,
}


def by_name(test: str, actual: Array, expected: Array, bounds: Mapping[str, float]) -> Verdict:
    return _TESTS[test](actual, expected, **bounds)
