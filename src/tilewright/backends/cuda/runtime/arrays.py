"""The caller's arrays on a GPU as views, and new arrays of the caller's kind."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tilewright.backends.cuda.program import ALIGNMENT
from tilewright.backends.cuda.runtime import exchange
from tilewright.backends.cuda.runtime.api import LEGACY_STREAM, driver
from tilewright.backends.cuda.runtime.device import Allocation, Device, current_device
from tilewright.errors import ArgumentError


class DeviceView(NamedTuple):
    """Elements in a device's memory. Strides count bytes, and `owner` keeps the memory alive."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    owner: Any = None
    is_writable: bool = True

    @staticmethod
    def dense(address: int, shape: Sequence[int], dtype: Any, owner: Any = None) -> DeviceView:
        strides = [dtype.itemsize * math.prod(shape[at + 1 :]) for at in range(len(shape))]
        return DeviceView(address, tuple(shape), tuple(strides), dtype, owner)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * int(self.dtype.itemsize)

    @property
    def is_dense(self) -> bool:
        """Whether a kernel can use it as it lies."""
        step = self.dtype.itemsize
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if size > 1 and stride != step:
                return 0 in self.shape
            step *= size
        return self.address % ALIGNMENT == 0

    def outline(self) -> Any:
        """A NumPy array of unsigned integers at the same addresses. It must never be read."""
        interface = {
            "version": 3,
            "data": (self.address or 1, False),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"<u{self.dtype.itemsize}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner))


class DeviceArray:
    """A dense array that other libraries can take through DLPack or the CUDA array interface."""

    def __init__(self, device: Device, shape: Sequence[int], dtype: Any, stream: int) -> None:
        self.shape, self.dtype = tuple(shape), dtype
        self._device, self._stream = device, stream
        self._memory = Allocation(device, math.prod(shape) * dtype.itemsize)
        self.address = self._memory.address

    def hand_over(self, stream: int) -> None:
        """Makes the contents ready for work on another stream."""
        if stream != self._stream:
            with self._device:
                self._device.cu.cuStreamSynchronize(self._stream)
            self._stream = LEGACY_STREAM

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (0 if 0 in self.shape else self.address, False),
            "stream": self._stream,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return exchange.CUDA, self._device.ordinal

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        here = self.__dlpack_device__()
        if options.get("copy") or tuple(options.get("dl_device") or here) != here:
            raise BufferError("this array is only shared where it lies, and never copied")
        if stream != exchange.NO_WAIT:
            self.hand_over(stream or LEGACY_STREAM)
        outline = DeviceView.dense(self.address, self.shape, self.dtype, self._memory).outline()
        return exchange.capsule_of(outline, self.dtype, here[1], options.get("max_version"))

    def __repr__(self) -> str:
        return f"<{self.dtype.name}{[*self.shape]} on {self._device}>"


class DeviceKind:
    """Arrays that have the CUDA array interface, and the base for other kinds."""

    def __init__(self, namespace: Any = None) -> None:
        self._from_dlpack = getattr(namespace, "from_dlpack", None)

    def ordinal(self, value: Any) -> int:
        cu, (address, _) = driver(), value.__cuda_array_interface__["data"]
        if not address:
            return current_device().ordinal
        which = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return int(cu.cuPointerGetAttribute(which, address))

    def stream(self, value: Any) -> int | None:
        """The stream on which the array's library works now, if it says."""
        try:
            return value.__cuda_array_interface__.get("stream") or None
        except (AttributeError, TypeError, ValueError, RuntimeError):
            return None

    def view(self, value: Any, stream: int) -> DeviceView:
        interface = value.__cuda_array_interface__
        address, is_read_only = interface["data"]
        dtype = np.dtype(interface["typestr"])
        if interface.get("mask") is not None or not dtype.isnative:
            raise ValueError("it has a mask, or its bytes are swapped")
        view = DeviceView.dense(address, interface["shape"], dtype, value)
        strides = tuple(interface.get("strides") or view.strides)
        return view._replace(strides=strides, is_writable=not is_read_only)

    def empty(self, device: Device, shape: Sequence[int], dtype: Any, stream: int) -> DeviceView:
        array = DeviceArray(device, shape, dtype, stream)
        return DeviceView.dense(array.address, shape, dtype, array)

    def wrap(self, view: DeviceView) -> Any:
        """What `empty` made, once its work is queued, as the caller's kind of array."""
        array = view.owner
        if self._from_dlpack and exchange.can_describe(view.dtype):
            return self._from_dlpack(array)
        array.hand_over(LEGACY_STREAM)
        return array

    def before_write(self, value: Any, label: str) -> None:
        """Refuses or records a write that goes around the array's own library."""


class _Own(DeviceKind):
    def ordinal(self, value: Any) -> int:
        return int(value.__dlpack_device__()[1])

    def view(self, value: Any, stream: int) -> DeviceView:
        return DeviceView.dense(value.address, value.shape, value.dtype, value)


class _DLPack(_Own):
    def view(self, value: Any, stream: int) -> DeviceView:
        return DeviceView(*exchange.describe(value, stream))


class TorchKind(DeviceKind):
    """Its allocator is quick, is ordered by the stream, and may be used in a capture."""

    def __init__(self, torch: Any) -> None:
        from tilewright.runtime import tensors

        self._torch, self._tensors = torch, tensors

    def ordinal(self, value: Any) -> int:
        return int(value.get_device())

    def stream(self, value: Any) -> int:
        return self._torch.cuda.current_stream(value.get_device()).cuda_stream or LEGACY_STREAM

    def view(self, value: Any, stream: int) -> DeviceView:
        value = self._tensors.resolved(value)
        dtype = self._tensors.numpy_dtype(value.dtype)
        strides = tuple([stride * dtype.itemsize for stride in value.stride()])
        return DeviceView(value.data_ptr(), tuple(value.shape), strides, dtype, value)

    def plain(self, values: Sequence[Any]) -> tuple[tuple[Any, ...], list[int]] | None:
        """If all are tensors that a kernel can use as they lie: a key to their shapes, dtypes and
        devices, and their addresses."""
        found = self._tensors.dense(values)
        if found is None or math.gcd(ALIGNMENT, *found[1]) != ALIGNMENT:
            return None
        return found if all(value.is_cuda for value in values) else None

    def empty(self, device: Device, shape: Sequence[int], dtype: Any, stream: int) -> DeviceView:
        tensor = self.tensor(device, shape, dtype)
        return DeviceView.dense(tensor.data_ptr(), shape, dtype, tensor)

    def tensor(self, device: Device, shape: Sequence[int], dtype: Any) -> Any:
        torch, theirs = self._torch, self._tensors.torch_dtype(dtype)
        return torch.empty(shape, dtype=theirs, device=torch.device("cuda", device.ordinal))

    def wrap(self, view: DeviceView) -> Any:
        return view.owner

    def before_write(self, value: Any, label: str) -> None:
        self._tensors.before_write(value, label)


OWN = _Own()
_KINDS: dict[type, DeviceKind | None] = {np.ndarray: None, DeviceArray: OWN}


def kind_of(value: Any) -> DeviceKind | None:
    """None unless the value is an array on a GPU."""
    try:
        kind = _KINDS[type(value)]
    except KeyError:
        kind = _KINDS[type(value)] = _kind_for(value)
    if isinstance(kind, TorchKind):
        return kind if value.is_cuda else None
    if isinstance(kind, _DLPack):
        return kind if value.__dlpack_device__()[0] in exchange.DEVICES else None
    return kind if kind is OWN or hasattr(value, "__cuda_array_interface__") else None


def _kind_for(value: Any) -> DeviceKind | None:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return TorchKind(torch)
    namespace = sys.modules.get(type(value).__module__.partition(".")[0])
    if not hasattr(type(value), "__dlpack_device__"):
        return DeviceKind(namespace)
    has_own = hasattr(value, "__array_namespace__")
    return _DLPack(value.__array_namespace__() if has_own else namespace)


def view_of(kind: DeviceKind, value: Any, stream: int, label: str) -> DeviceView:
    try:
        return kind.view(value, stream)
    except (TypeError, RuntimeError, BufferError, ValueError, KeyError) as error:
        raise ArgumentError(
            f"{label} cannot be read as an array in the GPU's memory",
            notes=str(error).splitlines()[:1],
            help="pass a plain strided array, of a dtype that the program declares",
        ) from None
