"""Times work on a GPU by the device's own clock. A call finds nothing of it in the L2 cache."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, cast

from tilewright.backends.base import Communicate, Recorder
from tilewright.backends.cuda.program import CudaCode
from tilewright.backends.cuda.runtime.api import LEGACY_STREAM
from tilewright.backends.cuda.runtime.device import Allocation, Device
from tilewright.backends.cuda.runtime.loaded import DeviceQueue
from tilewright.backends.cuda.runtime.packing import PackedLaunch
from tilewright.backends.cuda.runtime.runner import Queue, Runner

_WARM_UP_CALLS = 5
_CALLS_A_ROUND = 10
_LEAST_FLUSH_BYTES = 256 << 20
"""The flush must also outlast the host's work for a call, or the events would time that."""
_LAUNCHES_A_FLUSH = 2
"""The host queues about so many launches, with their events, while the device flushes once."""


def _flusher(device: Device) -> Callable[[int], object]:
    """What flushes the L2 cache on a stream."""
    size = max(_LEAST_FLUSH_BYTES, 2 * device.attribute("L2_CACHE_SIZE"))
    memory = Allocation(device, size)
    return lambda stream: device.cu.cuMemsetD32Async(memory.address, 0, size // 4, stream)


def _event(device: Device, cleanup: contextlib.ExitStack) -> object:
    handle = device.cu.cuEventCreate(0)
    cleanup.callback(device.cu.cuEventDestroy, handle)
    return handle


def sample(
    device: Device, calls: Sequence[Callable[[], object]], seconds: float
) -> list[list[float]]:
    """The seconds of each run of each call, least first. The calls take turns, and must queue
    their work on the default stream."""
    cu = device.cu
    flush = _flusher(device)
    samples: list[list[float]] = [[] for _ in calls]
    with device, contextlib.ExitStack() as cleanup:
        event = functools.partial(_event, device, cleanup)
        turns = [(at, event(), event()) for _ in range(_CALLS_A_ROUND) for at in range(len(calls))]
        for call in [*calls] * _WARM_UP_CALLS:
            call()
        end = time.perf_counter() + seconds
        while not samples[0] or time.perf_counter() < end:
            for at, start, stop in turns:
                flush(LEGACY_STREAM)
                cu.cuEventRecord(start, LEGACY_STREAM)
                calls[at]()
                cu.cuEventRecord(stop, LEGACY_STREAM)
            cu.cuStreamSynchronize(LEGACY_STREAM)
            for at, start, stop in turns:
                samples[at].append(cu.cuEventElapsedTime(start, stop) / 1e3)
    return [sorted(each) for each in samples]


class _TimedQueue:
    """A queue that puts each launch between two events, and replays no graph."""

    def __init__(self, queue: DeviceQueue, cleanup: contextlib.ExitStack) -> None:
        self._queue, self._cleanup = queue, cleanup
        self.events: list[tuple[str, object, object]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def launch(self, dispatch: PackedLaunch, addresses: Sequence[int]) -> None:
        queue = self._queue
        start, stop = (_event(queue.device, self._cleanup) for _ in range(2))
        queue.cu.cuEventRecord(start, queue.handle)
        queue.launch(dispatch, addresses)
        queue.cu.cuEventRecord(stop, queue.handle)
        self.events.append((dispatch.launch.name, start, stop))

    def replay(self, dispatches: Sequence[PackedLaunch], addresses: Sequence[int], _: Any) -> None:
        for dispatch in dispatches:
            self.launch(dispatch, addresses)


class TimedRunner(Runner):
    """Gives the times of each call's launches to `record`. The host queues them while the device
    flushes its cache, so that they run back to back."""

    def __init__(
        self, record: Recorder, code: CudaCode, parameters: Sequence[str], donated: frozenset[int]
    ) -> None:
        super().__init__(code, parameters, donated)
        self._record, self._flusher = record, functools.cache(_flusher)
        self._launches = len(code.launches)

    def run(
        self,
        queue: Queue,
        arguments: Sequence[int],
        dims: tuple[int, ...],
        communicate: Communicate | None = None,
    ) -> None:
        assert isinstance(queue, DeviceQueue)
        queue.refuse_capture("a profile waits for its kernels", "capture it without the profile")
        times = {launch.name: [0.0, 0.0] for launch in self.code.launches}
        with contextlib.ExitStack() as cleanup:
            timed = _TimedQueue(queue, cleanup)
            for _ in range(0, self._launches, _LAUNCHES_A_FLUSH):
                self._flusher(queue.device)(queue.handle)
            super().run(cast("Queue", timed), arguments, dims, communicate)
            queue.cu.cuStreamSynchronize(queue.handle)
            for name, start, stop in (x for x in timed.events if x[0] in times):
                times[name][0] += queue.cu.cuEventElapsedTime(start, stop) * 1e6
                times[name][1] += 1
        self._launches = len(timed.events)
        self._record(dims, [*times.values()])
