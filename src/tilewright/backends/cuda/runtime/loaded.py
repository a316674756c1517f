"""A program on real GPUs: its code and weights on each, and the queue that launches its kernels."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence

from tilewright.backends.cuda.program import CudaCode
from tilewright.backends.cuda.runtime import nvrtc
from tilewright.backends.cuda.runtime.api import tensor_map
from tilewright.backends.cuda.runtime.arrays import OWN, DeviceKind
from tilewright.backends.cuda.runtime.deferred import DeferredChecks
from tilewright.backends.cuda.runtime.device import Allocation, Cubin, Device
from tilewright.backends.cuda.runtime.graphs import Graphs
from tilewright.backends.cuda.runtime.packing import PackedLaunch
from tilewright.backends.cuda.runtime.runner import Queue
from tilewright.backends.cuda.runtime.stream import LaunchConfig, Stream, support
from tilewright.errors import ArgumentError
from tilewright.lazy import Array

_CALL_FIRST = "call the function once before the capture"


class DeviceProgram:
    """A program on one device."""

    def __init__(
        self, code: CudaCode, cubin: bytes, weights: Mapping[int, Array], defers: bool, on: Stream
    ) -> None:
        on.refuse_capture("it is the first on this GPU, and must load the program", _CALL_FIRST)
        device = on.device
        architecture = architecture_for(code, device)
        if architecture != code.architecture:
            cubin = nvrtc.compile(code.source, architecture).cubin
        self._module = Cubin(device, cubin)
        self.functions = {
            k.symbol: self._module.function(k.symbol, k.shared_bytes) for k in code.kernels
        }
        self.graphs = Graphs(device)
        self.deferred = DeferredChecks(code, device) if defers and code.program.checks else None
        support(device)
        self._memory = {at: Allocation(device, array.nbytes) for at, array in weights.items()}
        self.weights = {at: self._memory[at].address for at in sorted(weights)}
        for at, array in weights.items():
            on.write(self.weights[at], array)
        if weights:
            device.cu.cuStreamSynchronize(on.handle)  # other streams may use them at once
        self._unread, self._preparing = code.unread, threading.Lock()
        self._prepared: list[Allocation] = []

    def prepared(
        self, sizes: Sequence[int], fill: Callable[[list[int]], None], on: Stream
    ) -> list[int]:
        """The weights that only `fill` reads are then freed."""
        with self._preparing:
            if not self._prepared:
                on.refuse_capture("it must prepare the weights", _CALL_FIRST)
                made = [Allocation(on.device, size) for size in sizes]
                fill([each.address for each in made])
                on.cu.cuStreamSynchronize(on.handle)
                self._prepared = made
                self._memory = {at: x for at, x in self._memory.items() if at not in self._unread}
        return [each.address for each in self._prepared]


def architecture_for(code: CudaCode, device: Device) -> str:
    """The code's own if the device runs that; the device's if it is newer and the code is not
    tied to one chip."""
    number = code.architecture.removeprefix("sm_")
    is_tied, capability = not number.isdecimal(), int(number.rstrip("af"))
    remedy = 'compile it for the target "cuda", which is the GPU that is present'
    if device.capability < capability or (is_tied and device.capability != capability):
        raise ArgumentError(f"{device} cannot run code for {code.architecture}", help=remedy)
    most = device.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
    for kernel in code.all_launches:
        if kernel.shared_bytes > most:
            raise ArgumentError(
                f"a block needs {kernel.shared_bytes:,} bytes of shared memory; "
                f"{device} allows {most:,}",
                span=kernel.span,
                help=remedy,
            )
    return code.architecture if device.capability == capability else f"sm_{device.capability}"


class Loader:
    """Puts a program on each device at its first call there."""

    def __init__(
        self, code: CudaCode, cubin: bytes, weights: Mapping[int, Array], defers: bool = False
    ) -> None:
        self._load = functools.partial(DeviceProgram, code, cubin, weights, defers)
        self._loaded: dict[Device, DeviceProgram] = {}
        self._lock = threading.Lock()

    def on(self, stream: Stream) -> DeviceProgram:
        with self._lock:
            if stream.device not in self._loaded:
                tidy = stream.device.releases.forget_dead_graphs
                tidy()
                self._loaded[stream.device] = self._load(stream)
                weakref.finalize(self, tidy).atexit = False
            return self._loaded[stream.device]

    def synchronize(self) -> None:
        for device, loaded in [*self._loaded.items()]:
            with device:
                device.cu.cuCtxSynchronize()
            if loaded.deferred:
                loaded.deferred.raise_any()


class DeviceQueue(Stream, Queue):
    """The runner's queue on a real device."""

    stops_at_once = False

    def __init__(self, loader: Loader, device: Device, handle: int, kind: DeviceKind = OWN) -> None:
        super().__init__(device, handle, kind)
        self._loader = loader

    def _begin(self) -> None:
        super()._begin()
        self.loaded = self._loader.on(self)
        if self.loaded.deferred and not self.is_capturing:
            self.loaded.deferred.raise_any()
        if self.is_capturing:
            self.device.releases.keep_for_capture(self.loaded, self.handle)

    def with_weights(self, addresses: list[int]) -> list[int]:
        """Puts the address of each weight in its place among those of the other arguments."""
        for position, address in self.loaded.weights.items():
            addresses.insert(position, address)
        return addresses

    def lasting(self, sizes: Sequence[int], fill: Callable[[list[int]], None]) -> list[int]:
        return self.loaded.prepared(sizes, fill, self)

    def launch(self, dispatch: PackedLaunch, addresses: Sequence[int]) -> None:
        self.send(self._config(dispatch, addresses))

    def replay(
        self, dispatches: Sequence[PackedLaunch], addresses: Sequence[int], dims: tuple[int, ...]
    ) -> None:
        launches = (self._config(dispatch, addresses) for dispatch in dispatches)
        is_worth_a_graph = len(dispatches) > 1 and not self.is_capturing
        if not (is_worth_a_graph and self.loaded.graphs.run((*dims, *addresses), launches, self)):
            for launch in launches:
                self.send(launch)

    def defer_check(self, status: int) -> bool:
        if (deferred := self.loaded.deferred) and not self.waits_at_end:
            words = [status, deferred.address, deferred.count]
            self.launch_on_words(support(self.device).report_if_failed, 1, 1, words)
            return True
        if self.is_capturing:
            self.launch_on_words(support(self.device).trap_if_failed, 1, 1, [status])
        return self.is_capturing

    def _config(self, dispatch: PackedLaunch, addresses: Sequence[int]) -> LaunchConfig:
        kernel, packed = dispatch.kernel, dispatch.pack(addresses, tensor_map)
        sizes = (dispatch.blocks, kernel.threads, kernel.shared_bytes)
        function = self.loaded.functions[kernel.symbol]
        return LaunchConfig(function, *sizes, packed, dispatch.offsets, kernel.is_dependent)
