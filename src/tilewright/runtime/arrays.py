"""The caller's arrays as NumPy views, and results as arrays of the caller's kind."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tilewright.errors import ArgumentError
from tilewright.ir import DType
from tilewright.lazy import Array
from tilewright.runtime import dlpack, memory


class Kind:
    """NumPy's arrays, and the base for those of other libraries."""

    dense: Callable[[Sequence[Any]], tuple[Hashable, list[int]] | None] | None = None
    """For a library that allocates its own results. If it can tell quickly that all the values
    are its dense arrays, it gives a key to their shapes and dtypes, and their addresses."""
    allocator: Callable[[tuple[int, ...], Any], Callable[[], Any]]
    """With `dense`: what makes its arrays of this shape and dtype."""

    def view(self, value: Any) -> Array:
        return np.asarray(value)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return memory.allocate(shape, dtype)

    def wrap(self, array: Array) -> Any:
        """What `empty` made, or the start of a donated array, as the caller's kind of array."""
        return array

    def before_write(self, value: Any, label: str) -> None:
        """Refuses or records a write that goes around the array's own library."""

    def __reduce__(self) -> Any:
        return "NUMPY" if self is NUMPY else super().__reduce__()


class _DLPack(Kind):
    def __init__(self, namespace: Any) -> None:
        self.from_dlpack = getattr(namespace, "from_dlpack", None)

    def view(self, value: Any) -> Array:
        return dlpack.to_numpy(value)

    def wrap(self, array: Array) -> Any:
        return self.from_dlpack(dlpack.producer_of(array)) if self.from_dlpack else array


UNREADABLE = (TypeError, RuntimeError, BufferError, ValueError)
NUMPY = Kind()
_KINDS: dict[type, Kind] = {np.ndarray: NUMPY}


def view_of(value: Any, label: str) -> tuple[Array, Kind]:
    """The same memory as a plain NumPy array. `label` names the value in errors."""
    kind = _KINDS.get(type(value)) or _KINDS.setdefault(type(value), _kind_of(value, label))
    try:
        return kind.view(value), kind
    except UNREADABLE as error:
        raise ArgumentError(
            f"{label} cannot be read as an array in the CPU's memory",
            notes=str(error).splitlines()[:1],
            help="pass a plain strided array on the CPU, of a dtype that the program declares",
        ) from None


def _kind_of(value: Any, label: str) -> Kind:
    if isinstance(value, np.ndarray | np.generic):
        if isinstance(value, np.ma.MaskedArray):
            raise ArgumentError(
                f"{label} is a masked array, and its mask would be ignored",
                help="pass `array.filled(value)`",
            )
        return NUMPY
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        from tilewright.runtime.tensors import TENSORS

        return TENSORS
    if hasattr(type(value), "__dlpack__"):
        if hasattr(value, "__array_namespace__"):
            return _DLPack(value.__array_namespace__())
        return _DLPack(sys.modules.get(type(value).__module__.partition(".")[0]))
    raise ArgumentError(
        f"{label} must be an array, but it is a {type(value).__name__}",
        help="pass a NumPy array, a PyTorch tensor or any array that supports DLPack",
    )


def scalar(value: float, dtype: DType, label: str) -> Array:
    """A Python number as a rank-0 array, if the dtype can hold it."""
    if dtype.is_float:
        with np.errstate(over="ignore"), contextlib.suppress(OverflowError):
            array = np.asarray(float(value)).astype(dtype.numpy)
            if np.isfinite(array) or not math.isfinite(value):
                return array
    elif isinstance(value, int) and dtype.lowest <= value <= dtype.highest:
        return np.asarray(value, dtype.numpy)
    raise ArgumentError(
        f"{label} must be {dtype}, which cannot hold {value!r}",
        help="pass a value of that type, or declare another dtype",
    )
