"""Times work on a GPU by the device's own clock, with nothing of it left in the L2 cache."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence

from tilewright.backends.cuda.runtime.api import LEGACY_STREAM
from tilewright.backends.cuda.runtime.device import Allocation, Device

_WARM_UP_CALLS = 5
_CALLS_A_ROUND = 10
_LEAST_FLUSH_BYTES = 256 << 20
"""The flush must also outlast the host's work for a call, or the events would time that."""


def sample(
    device: Device, calls: Sequence[Callable[[], object]], seconds: float
) -> list[list[float]]:
    """The seconds of each run of each call, least first. The calls take turns, and must queue
    their work on the default stream."""
    cu = device.cu
    size = max(_LEAST_FLUSH_BYTES, 2 * device.attribute("L2_CACHE_SIZE"))
    flushed = Allocation(device, size)
    samples: list[list[float]] = [[] for _ in calls]
    with device, contextlib.ExitStack() as cleanup:

        def event() -> object:
            handle = cu.cuEventCreate(0)
            cleanup.callback(cu.cuEventDestroy, handle)
            return handle

        turns = [(at, event(), event()) for _ in range(_CALLS_A_ROUND) for at in range(len(calls))]
        for call in [*calls] * _WARM_UP_CALLS:
            call()
        end = time.perf_counter() + seconds
        while not samples[0] or time.perf_counter() < end:
            for at, start, stop in turns:
                cu.cuMemsetD32Async(flushed.address, 0, size // 4, LEGACY_STREAM)
                cu.cuEventRecord(start, LEGACY_STREAM)
                calls[at]()
                cu.cuEventRecord(stop, LEGACY_STREAM)
            cu.cuStreamSynchronize(LEGACY_STREAM)
            for at, start, stop in turns:
                samples[at].append(cu.cuEventElapsedTime(start, stop) / 1e3)
    return [sorted(each) for each in samples]
