"""NumPy arrays as native code sees them: an address, and dense bytes."""

from __future__ import annotations

import ctypes
import math
import mmap
import sys
from typing import Any

import numpy as np

from tilewright.lazy import Array

ALIGNMENT = 64
LEAST_FOR_HUGE_PAGES = 4 << 20
_BYTE = np.dtype(np.uint8)
_libc = ctypes.CDLL(None)
_pointer_at, _OBJECT_HEADER = ctypes.c_size_t.from_address, object.__basicsize__


def address(array: Array) -> int:
    """`array.ctypes.data` costs over a microsecond. NumPy's C ABI puts the same pointer first in
    the object, where reading it costs a tenth of that."""
    return _pointer_at(id(array) + _OBJECT_HEADER).value


def allocate(shape: tuple[int, ...], dtype: Any, make: Any = np.empty) -> Array:
    """A dense array that starts on a cache line. It is uninitialized, unless `make` is `zeros`."""
    size = math.prod(shape) * dtype.itemsize + ALIGNMENT
    if size > sys.maxsize:
        raise MemoryError(f"An array of shape {shape} is larger than the address space")
    raw = make(size, _BYTE)
    return np.ndarray(shape, dtype, raw, -address(raw) % ALIGNMENT)


def advise_huge_pages(start: int, size: int) -> None:
    """As NumPy does for its large arrays: faults on small pages cost more than a simple kernel."""
    if sys.platform == "linux":
        skipped = -start % mmap.PAGESIZE
        _libc.madvise(*map(ctypes.c_size_t, (start + skipped, size - skipped)), mmap.MADV_HUGEPAGE)


def is_dense(array: Array) -> bool:
    """Whether native code can use the array as it lies."""
    flags = array.flags
    return flags.c_contiguous and flags.aligned and array.dtype.isnative  # type: ignore[no-any-return]


def dense_copy(array: Array) -> Array:
    copy = allocate(array.shape, native_dtype(array.dtype))
    copy[...] = array
    return copy


def as_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def shape_only(shape: tuple[int, ...], dtype: Any) -> Array:
    """A stand-in for an array, which holds no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def native_dtype(dtype: Any) -> Any:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def may_repeat_elements(array: Array) -> bool:
    """Whether two indices may name the same memory, as in a broadcast view."""
    if array.flags.forc:
        return False
    reach = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def overlap(first: Array, second: Array) -> bool:
    """Whether two arrays share an element. Where that is too hard to tell, they are taken to."""
    try:
        return bool(np.shares_memory(first, second, 1 << 16))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
