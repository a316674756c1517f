"""Conversions between dtypes, as the reference does them."""

from __future__ import annotations

import math

from tilewright.ir.dtypes import DType
from tilewright.lazy import Array, np

LARGEST = {DType.fp8e4m3: 448.0, DType.f4e2m1: 6.0}
"""The floats that have no infinity, and so saturate."""


def widen(array: Array) -> Array:
    """Floats as f64, in which the reference computes. Other dtypes stay as they are."""
    return array if array.dtype.kind in "iub" else array.astype(np.float64)


def convert(values: Array, dtype: DType) -> Array:
    """Rounds to nearest even, narrow floats by way of f32. A float becomes an integer by
    truncating and saturating, and NaN becomes 0. Integers wrap."""
    array = np.asarray(values)
    if dtype.is_packed and array.dtype.kind in "iub":
        return np.asarray(array.astype(dtype.numpy) << 4 >> 4)
    if array.dtype == dtype.numpy:
        return array
    if dtype.is_float:
        return _round(array.astype(np.float32, copy=False), dtype)
    if dtype is DType.bool:
        return np.asarray(widen(array) != 0)
    if array.dtype.kind in "iub":
        return array.astype(dtype.numpy)
    wide = widen(array)
    above = wide >= float(dtype.highest + 1)
    inside = np.where(above | np.isnan(wide), 0.0, np.maximum(wide, float(dtype.lowest)))
    return np.where(above, dtype.numpy.type(dtype.highest), inside.astype(dtype.numpy))


def _round(array: Array, dtype: DType) -> Array:
    if dtype is DType.f8e8m0:  # the exponent alone. Ties go up, except from a subnormal
        size = array.view(np.uint32) & np.uint32(0x7FFFFFFF)
        exponent = (size + np.uint32(0x3FFFFF) + (size >= 0x800000)) >> 23
        return np.asarray(np.minimum(exponent, 255), np.uint8).view(dtype.numpy)
    if largest := LARGEST.get(dtype):
        at_most = np.fmin if dtype is DType.f4e2m1 else np.minimum  # it has no NaN either
        array = np.asarray(np.maximum(at_most(array, largest), -largest))
    return array.astype(dtype.numpy, copy=False)


def erf(array: Array) -> Array:
    return np.vectorize(math.erf, otypes=[np.float64])(array)


def erfc(array: Array) -> Array:
    return np.vectorize(math.erfc, otypes=[np.float64])(array)


def sigmoid(array: Array) -> Array:
    return 1 / (1 + np.exp(-array))
