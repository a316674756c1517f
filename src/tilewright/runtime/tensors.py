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
from torch.autograd import forward_ad

from tilewright import sym
from tilewright.errors import ArgumentError
from tilewright.ir import DType
from tilewright.lazy import Array
from tilewright.runtime import arrays, memory

_ORDINARY: set[type] = {torch.Tensor, torch.nn.Parameter}
"""Types whose elements are in their own storage."""
_guards = torch._C._dynamo.guards
_empty_on_cpu = _guards._empty_strided_cpu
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
    if not _is_backed(tensor):
        raise ValueError("its storage has been freed or cut short, or was never allocated")
    return tensor.resolve_conj().resolve_neg() if tensor.is_neg() or tensor.is_conj() else tensor


def span_length(tensor: Any) -> Any:
    """The elements from its first to its last, with the gaps. Its sizes may be symbolic."""
    if isinstance(tensor.numel(), int) and tensor.numel() == 0:
        return 0
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum([(size - 1) * stride for size, stride in pairs])


def _is_backed(x: Any) -> bool:
    size = x.nbytes if x.is_contiguous() else span_length(x) * x.itemsize
    needed = x.storage_offset() * x.itemsize + size
    return not size or (x.untyped_storage().nbytes() >= needed and x.data_ptr() != 0)


def dense(values: Sequence[Any]) -> tuple[tuple[Any, ...], list[int]] | None:
    """If all are tensors that a kernel can use as they lie, but for their alignment: a key to
    their shapes, dtypes and devices, and their addresses. It is `resolved`'s quick subset."""
    key: list[Any] = []
    addresses = []
    try:
        for x in values:
            if type(x) not in _ORDINARY or not x.is_contiguous() or x.is_neg():
                return None
            key += (x.shape, x.dtype, x.get_device())
            addresses.append(address := x.data_ptr())
            if (not address or x.storage_offset()) and not _is_backed(x):
                return None
    except RuntimeError:  # it has no storage or no strides
        return None
    return tuple(key), addresses


def repeater(
    examples: Sequence[Any],
    run: Callable[..., Any],
    makers: Sequence[int | Callable[[], Any]],
    written: Sequence[tuple[int, str]] = (),
) -> arrays.Repeat:
    """`run` takes the address of each argument and result. For each result, `makers` has the
    argument that it is, or what allocates it. `written` are arguments, with their labels."""
    guards = _guards.TensorGuards(*examples, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    count, fits = len(examples), guards.check
    requires_grad = any(x.requires_grad for x in examples)  # the guards check it too

    def repeat(values: Sequence[Any], addresses: list[int] | None = None) -> list[Any] | None:
        if addresses is None:
            if len(values) != count or not fits(*values):
                return None
            if (requires_grad and torch.is_grad_enabled()) or forward_ad._current_level >= 0:
                return None
            addresses = []
            for x in values:
                addresses.append(address := x.data_ptr())
                if (not address or x.storage_offset()) and not _is_backed(x):
                    return None
        results = []
        for maker in makers:
            results.append(result := values[maker] if isinstance(maker, int) else maker())
            addresses.append(result.data_ptr())
        for slot, label in written:
            before_write(values[slot], label)
        return results if run(*addresses) else None

    return repeat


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


@functools.lru_cache(maxsize=256)
def allocator(shape: tuple[int, ...], dtype: Any, strides: tuple[int, ...] = ()) -> Any:
    """What makes such tensors. `strides` leave no gaps, and are row-major by default."""
    strides = strides or sym.row_major(shape)
    allocate = functools.partial(_empty_on_cpu, shape, strides, torch_dtype(dtype))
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
    allocator = staticmethod(allocator)
    repeater = staticmethod(repeater)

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
