"""The caller's arrays and numbers as NumPy arrays."""

from __future__ import annotations

import contextlib
import math
import sys
from typing import Any

import numpy as np

from tilewright.errors import ArgumentError
from tilewright.ir import DType
from tilewright.lazy import Array
from tilewright.runtime import dlpack
from tilewright.runtime.arrays import NUMPY, UNREADABLE, ArrayKind

_KINDS: dict[type, ArrayKind] = {np.ndarray: NUMPY}


class _DLPack(ArrayKind):
    def __init__(self, namespace: Any) -> None:
        self.from_dlpack = getattr(namespace, "from_dlpack", None)

    def view(self, value: Any) -> Array:
        return dlpack.to_numpy(value)

    def wrap(self, array: Array) -> Any:
        return self.from_dlpack(dlpack.producer_of(array)) if self.from_dlpack else array


def view_of(value: Any, label: str) -> tuple[Array, ArrayKind]:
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


def _kind_of(value: Any, label: str) -> ArrayKind:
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
