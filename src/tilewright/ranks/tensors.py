"""A rank's tensors. Each is held as integers of its element's size, which every backend moves."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from tilewright.ir import DType
from tilewright.lazy import Array
from tilewright.runtime.memory import dense_copy, is_dense

Index = tuple[slice, ...]
_RAW = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_GPU_ALIGNMENT = 256
CPU = torch.device("cpu")


class Elements(NamedTuple):
    """Elements of a buffer. No stride is negative."""

    shape: Sequence[int]
    strides: Sequence[int]
    offset: int


def at_address(address: int, view: Elements, dtype: DType, device: torch.device) -> torch.Tensor:
    """A tensor over memory that it does not keep alive."""
    shape, strides, offset = view
    if 0 in shape:
        return empty(shape, dtype, device)
    start = address + offset * dtype.itemsize
    size = (
        1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    ) * dtype.itemsize
    if device == CPU:
        flat = torch.frombuffer((ctypes.c_char * size).from_address(start), dtype=torch.uint8)
    else:
        interface = {"shape": (size,), "typestr": "|u1", "data": (start, False), "version": 2}
        flat = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)
    return flat.view(_RAW[dtype.itemsize]).as_strided(shape, strides)


def empty(shape: Sequence[int], dtype: DType, device: torch.device) -> torch.Tensor:
    return torch.empty(shape, dtype=_RAW[dtype.itemsize], device=device)


def from_caller(value: Array | torch.Tensor, index: Index, device: torch.device) -> torch.Tensor:
    """LocalResult of an array, dense and on this device. It is copied only if it must be."""
    if isinstance(value, torch.Tensor):
        part = value.detach()[index]
        tensor = part.view(_RAW[part.element_size()]).to(device).contiguous()
    else:
        array = value[(*index, ...)]
        array = array if is_dense(array) and array.flags.writeable else dense_copy(array)
        bits = array.view(np.uint8 if array.itemsize == 1 else f"i{array.itemsize}")
        tensor = torch.from_numpy(bits).to(device)
    return tensor.clone() if device != CPU and tensor.data_ptr() % _GPU_ALIGNMENT else tensor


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
