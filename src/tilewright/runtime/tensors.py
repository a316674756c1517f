"""PyTorch's tensors as native code sees them.

`Tensor.numpy()` and `torch.from_numpy` leave a storage that can never be resized, and FSDP resizes
its parameters at each step. So a tensor is read by its address, and PyTorch allocates each result.
"""

from __future__ import annotations

import ctypes
import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tilewright import sym
from tilewright.errors import ArgumentError
from tilewright.ir import DType
from tilewright.lazy import Array
from tilewright.runtime import arrays, memory

_ORDINARY: set[type] = {torch.Tensor, torch.nn.Parameter}
"""Types whose elements are in their own storage."""
_empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu
"""Inductor's allocator. Unlike `torch.empty`, it gives real memory under any dispatch mode."""


@functools.cache
def numpy_dtype(dtype: Any) -> Any:
    """A pair of 4-bit floats is the byte that holds it."""
    name = str(dtype).removeprefix("torch.").replace("float4_e2m1fn_x2", "uint8")
    return next((d.numpy for d in DType if d.numpy_name == name), None) or np.dtype(name)


@functools.cache
def torch_dtype(dtype: Any) -> Any:
    if not hasattr(torch, dtype.name):
        raise ArgumentError(
            f"PyTorch has no dtype for a result of {dtype.name}",
            help="cast the result in the program",
        )
    return getattr(torch, dtype.name)


def awaited(tensor: Any) -> Any:
    """What an `AsyncCollectiveTensor` holds once its collective is done, or the tensor itself."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    while module and isinstance(tensor, module.AsyncCollectiveTensor):
        tensor = tensor.trigger_wait()
    return tensor


def resolved(tensor: Any) -> Any:
    """A tensor of the same values, with each element at its address. Else raises ValueError."""
    if type(tensor) not in _ORDINARY:
        tensor = awaited(tensor)
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise ValueError(f"a {type(tensor).__name__} does not hold its own elements")
        _ORDINARY.add(type(tensor))
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        raise ValueError("a sparse, nested or meta tensor has no strided elements")
    if tensor.numel():
        last = sum([(n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)])
        needed = (tensor.storage_offset() + last + 1) * tensor.itemsize
        if tensor.untyped_storage().nbytes() < needed or not tensor.data_ptr():
            raise ValueError("its storage has been freed or cut short, or was never allocated")
    return tensor.resolve_conj().resolve_neg() if tensor.is_neg() or tensor.is_conj() else tensor


def dense(
    values: Sequence[Any], known: tuple[Any, ...] = (), fits: Callable[..., bool] | None = None
) -> tuple[tuple[Any, ...], list[int]] | None:
    """If all are tensors that a kernel can use as they lie, but for their alignment: a key to
    their shapes, dtypes and devices, and their addresses. It is `resolved`'s quick subset.
    `fits` tells in one step that they have the `known` key."""
    is_known = fits is not None and 3 * len(values) == len(known) and fits(*values)
    key: list[Any] = []
    addresses = []
    try:
        for x in values:
            if not is_known:
                if type(x) not in _ORDINARY or not x.is_contiguous() or x.is_neg():
                    return None
                key += (x.shape, x.dtype, x.get_device())
            address, start = x.data_ptr(), x.storage_offset()
            if start and x.untyped_storage().nbytes() < start * x.itemsize + x.nbytes:
                return None
            if not address and x.nbytes:
                return None
            addresses.append(address)
    except RuntimeError:  # it has no storage or no strides
        return None
    return known if is_known else tuple(key), addresses


def before_write(tensor: Any, label: str) -> None:
    """Refuses what PyTorch would not write, and tells autograd that its saved copy is stale."""
    held = tensor if type(tensor) in _ORDINARY else awaited(tensor)
    if held.is_neg():
        raise ArgumentError(
            f"{label} cannot be written: it is a negated view", help="pass `tensor.clone()`"
        )
    base = tensor if tensor._base is None else tensor._base
    if tensor.requires_grad and (tensor.is_leaf or base.is_leaf) and torch.is_grad_enabled():
        raise ArgumentError(
            f"{label} cannot be written: it requires a gradient",
            help="call under `torch.no_grad()`, or pass `tensor.detach().clone()`",
        )
    torch.autograd.graph.increment_version(tensor)
    if held is not tensor:
        torch.autograd.graph.increment_version(held)


class _Memory(ctypes.c_char * sys.maxsize):  # type: ignore[misc]
    """The buffer under a view. It keeps its tensor alive."""

    tensor: Any


def borrow(tensor: Any, dtype: Any) -> Array:
    """A NumPy view of a resolved tensor, which is valid until its storage is resized."""
    held = _Memory.from_address(tensor.data_ptr() or memory.ALIGNMENT)
    held.tensor = tensor
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    return np.ndarray(tensor.shape, dtype, held, 0, strides)


def _allocator(shape: tuple[int, ...], dtype: Any) -> Callable[[], Any]:
    allocate = functools.partial(_empty_on_cpu, shape, sym.row_major(shape), torch_dtype(dtype))
    size = math.prod(shape) * dtype.itemsize
    if size < memory.LEAST_FOR_HUGE_PAGES:
        return allocate

    def allocate_large() -> Any:
        try:
            tensor = allocate()
        except RuntimeError:
            raise MemoryError(f"Unable to allocate a tensor of shape {shape}") from None
        memory.advise_huge_pages(tensor.data_ptr(), size)
        return tensor

    return allocate_large


class Tensors(arrays.ArrayKind):
    dense = staticmethod(dense)
    allocator = staticmethod(functools.lru_cache(maxsize=256)(_allocator))

    def dense_like(self, values: Sequence[Any], key: Any) -> Any:
        guard = torch._C._dynamo.guards.TensorGuards
        fits = guard(*values, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        return lambda given: dense(given, key, fits)

    def view(self, value: Any) -> Array:
        tensor = resolved(value)
        if not tensor.is_cpu:
            raise ValueError(f"it is on the device {tensor.device}")
        return borrow(tensor, numpy_dtype(tensor.dtype))

    def before_write(self, value: Any, label: str) -> None:
        before_write(value, label)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return borrow(self.allocator(shape, dtype)(), dtype)

    def wrap(self, array: Array) -> Any:
        if isinstance(array.base, _Memory):
            return array.base.tensor
        donor = getattr(array.base, "base", None)
        if isinstance(donor, _Memory):
            elements = donor.tensor.detach().view(-1).view(torch_dtype(array.dtype))
            return elements[: array.size].view(array.shape)
        copy = self.empty(array.shape, array.dtype)
        copy[...] = array
        return self.wrap(copy)

    def __reduce__(self) -> str:
        return "TENSORS"


TENSORS = Tensors()
