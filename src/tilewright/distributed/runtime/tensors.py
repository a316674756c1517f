"""A rank's tensors. Each is held as integers of its element's size, which every backend moves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tilewright.ir import DType
from tilewright.lazy import Array
from tilewright.runtime import tensors
from tilewright.runtime.memory import dense_copy, is_dense

Index = tuple[slice, ...]
_RAW = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_GPU_ALIGNMENT = 256
CPU = torch.device("cpu")


def empty(shape: Sequence[int], dtype: DType, device: torch.device) -> torch.Tensor:
    return torch.empty(shape, dtype=_RAW[dtype.itemsize], device=device)


def from_caller(value: Array | torch.Tensor, index: Index, device: torch.device) -> torch.Tensor:
    """Part of an array, dense and on this device. It is copied only if it must be."""
    if isinstance(value, torch.Tensor):
        part = value.detach()[index]
        tensor = part.view(_RAW[part.element_size()]).to(device).contiguous()
    else:
        array = value[(*index, ...)]
        array = array if is_dense(array) and array.flags.writeable else dense_copy(array)
        bits = array.view(np.uint8 if array.itemsize == 1 else f"i{array.itemsize}")
        tensor = torch.from_numpy(bits).to(device)
    return tensor.clone() if device != CPU and tensor.data_ptr() % _GPU_ALIGNMENT else tensor


def as_numpy(tensor: torch.Tensor, dtype: DType) -> Array:
    """A view that is valid until the storage is resized."""
    return tensors.borrow(tensor.cpu(), dtype.numpy)


def as_torch(tensor: torch.Tensor, dtype: DType) -> torch.Tensor:
    theirs: Any = getattr(torch, dtype.numpy_name, tensor.dtype)
    return tensor.view(theirs)


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """Ready for a kernel."""
    return tensor if is_ready(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def is_ready(tensor: torch.Tensor) -> bool:
    is_aligned = tensor.is_cpu or tensor.data_ptr() % _GPU_ALIGNMENT == 0
    return bool(is_aligned and tensor.is_contiguous())


def box(starts: Sequence[int], sizes: Sequence[int]) -> Index:
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two dense tensors share memory."""
    return bool(-first.nbytes < first.data_ptr() - second.data_ptr() < second.nbytes)
