"""The work of one call, queued on a stream of a real GPU."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
from array import array as Words
from collections.abc import Sequence
from importlib.resources import files
from typing import Any, NamedTuple, Self

import numpy as np

from tilewright.backends.cuda.runtime import arrays, nvrtc
from tilewright.backends.cuda.runtime.arrays import DeviceKind, DeviceView, TorchKind
from tilewright.backends.cuda.runtime.copying import copies
from tilewright.backends.cuda.runtime.device import Cubin, Device
from tilewright.errors import ArgumentError
from tilewright.lazy import Array
from tilewright.runtime import memory

_GRAIN = 256
"""Temporaries share one allocation, and each starts on a multiple of this."""
_COPY_THREADS = 256
_BYTE = np.dtype(np.uint8)


class Support:
    """The kernels of support.cu, on one device."""

    def __init__(self, device: Device) -> None:
        source = (files(__package__) / "support.cu").read_text("utf-8")
        self._module = Cubin(device, nvrtc.compile(source, f"sm_{device.capability}").cubin)
        self.copy = self._module.function("tw_copy")
        self.trap_if_failed = self._module.function("tw_trap_if_failed")
        self.report_if_failed = self._module.function("tw_report_if_failed")


support = functools.cache(Support)


class LaunchConfig(NamedTuple):
    function: Any
    blocks: int
    threads: int
    shared_bytes: int
    packed: bytearray
    offsets: Sequence[int]
    is_dependent: bool = False

    def shaped(self, struct: Any) -> Any:
        """One of the driver's, with the sizes filled in."""
        struct.gridDimX, struct.gridDimY, struct.gridDimZ = self.blocks, 1, 1
        struct.blockDimX, struct.blockDimY, struct.blockDimZ = self.threads, 1, 1
        struct.sharedMemBytes = self.shared_bytes
        return struct

    def pointers(self) -> Words[int]:
        """The driver takes a pointer to each parameter, and has copied them all when it returns."""
        base = ctypes.addressof(ctypes.c_char.from_buffer(self.packed)) if self.packed else 0
        return Words("Q", [base + offset for offset in self.offsets])


class Stream:
    """Within `with stream:`, the device's context is current, and temporaries are alive."""

    def __init__(self, device: Device, handle: int, kind: DeviceKind = arrays.OWN) -> None:
        """`kind` is that of the caller, whose library says that it works on this stream."""
        self.device, self.handle, self.kind = device, handle, kind
        self.cu = device.cu
        self.waits_at_end = False
        self._kept: list[Any] = []
        self._allocated: list[int] = []

    def __enter__(self) -> Self:
        self.device.__enter__()
        try:
            self._begin()
        except BaseException:
            self.device.__exit__()
            raise
        return self

    def _begin(self) -> None:
        self.is_capturing = bool(self.cu.cuStreamIsCapturing(self.handle))
        if self.device.releases.due and not self.is_capturing:
            self.device.releases.flush()

    def __exit__(self, *_: object) -> None:
        try:
            for address in self._allocated:
                self.cu.cuMemFreeAsync(address, self.handle)
            if self.waits_at_end:
                self.cu.cuStreamSynchronize(self.handle)
            self._kept.clear()
        finally:
            self.device.__exit__()

    def refuse_capture(self, reason: str, help: str) -> None:
        if self.is_capturing:
            raise ArgumentError(
                f"this call cannot be captured in a CUDA graph: {reason}", help=help
            )

    def allocate(self, sizes: Sequence[int], names: Sequence[str] = ()) -> list[int]:
        if not any(sizes):
            return [0] * len(sizes)
        *starts, total = itertools.accumulate([n + -n % _GRAIN for n in sizes], initial=0)
        if isinstance(self.kind, TorchKind):
            self._kept.append(tensor := self.kind.tensor(self.device, (total,), _BYTE))
            base = tensor.data_ptr()
        else:
            base = int(self.cu.cuMemAllocAsync(total, self.handle))
            self._allocated.append(base)
        return [base + start for start in starts]

    def upload(self, array: Array, name: str = "", writable: bool = True) -> int:
        (address,) = self.allocate([array.nbytes])
        self.write(address, array, name)
        return address

    def write(self, address: int, array: Array, name: str = "") -> None:
        """A scalar travels inside the commands, which a capture can keep and nothing waits for."""
        if array.nbytes in (4, 8):
            for at, word in enumerate(Words("I", array.tobytes())):
                self.cu.cuMemsetD32Async(address + 4 * at, word, 1, self.handle)
        elif array.nbytes <= 2:
            for at, byte in enumerate(array.tobytes()):
                self.cu.cuMemsetD8Async(address + at, byte, 1, self.handle)
        else:
            self.refuse_capture(f"{name} is in the CPU's memory", "move it to the GPU first")
            self._kept.append(array)
            self.waits_at_end = True
            self.cu.cuMemcpyHtoDAsync(address, memory.address(array), array.nbytes, self.handle)

    def download(self, address: int, array: Array) -> None:
        self.refuse_capture(
            "the host must read a value that the device computes",
            "give loops and branches outside kernels bounds that follow from the shapes",
        )
        if array.nbytes:
            self.cu.cuMemcpyDtoHAsync(memory.address(array), address, array.nbytes, self.handle)
        self.cu.cuStreamSynchronize(self.handle)

    def clear(self, address: int, size: int) -> None:
        self.cu.cuMemsetD8Async(address, 0, size, self.handle)

    def copy(self, target: DeviceView, source: DeviceView) -> None:
        for words in copies(target, source):
            blocks = -(-words[2] // _COPY_THREADS)
            self.launch_on_words(support(self.device).copy, blocks, _COPY_THREADS, words)

    def temporary(self, shape: Sequence[int], dtype: Any) -> DeviceView:
        (address,) = self.allocate([math.prod(shape) * dtype.itemsize])
        return DeviceView.dense(address, shape, dtype)

    def new_array(self, shape: Sequence[int], dtype: Any) -> DeviceView:
        """Memory that outlives the call, for `kind.wrap`."""
        if not isinstance(self.kind, TorchKind):
            self.refuse_capture("a result needs new memory", "pass arrays for the results in `out`")
        return self.kind.empty(self.device, shape, dtype, self.handle)

    def dense_copy(self, view: DeviceView) -> DeviceView:
        copy = self.temporary(view.shape, view.dtype)
        self.copy(copy, view)
        return copy

    def launch_on_words(
        self, function: Any, blocks: int, threads: int, words: Sequence[int]
    ) -> None:
        packed = bytearray(Words("q", words))
        self.send(LaunchConfig(function, blocks, threads, 0, packed, range(0, len(packed), 8)))

    def send(self, launch: LaunchConfig) -> None:
        function, blocks, threads, shared, *_ = launch
        pointers = launch.pointers()
        table = pointers.buffer_info()[0]
        cu = self.cu
        if not launch.is_dependent:
            cu.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, shared, self.handle, table, 0)
            return
        early, config = cu.CUlaunchAttribute(), launch.shaped(cu.CUlaunchConfig())
        early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        config.hStream, config.attrs, config.numAttrs = self.handle, [early], 1
        cu.cuLaunchKernelEx(config, function, table, 0)
