"""Code as the tuner times it: on the device, or under the simulator."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tilewright.backends.base import Loaded
from tilewright.backends.cuda.program import CudaCode
from tilewright.backends.cuda.runtime.api import LEGACY_STREAM
from tilewright.backends.cuda.runtime.device import Allocation, current_device
from tilewright.backends.cuda.runtime.loaded import DeviceQueue, Loader
from tilewright.backends.cuda.runtime.nvrtc import Binary
from tilewright.backends.cuda.runtime.runner import Runner
from tilewright.lazy import Array


def bind(
    code: CudaCode,
    binary: Binary,
    donated: frozenset[int],
    names: Sequence[str],
    buffers: list[Array],
    simulate: bool,
) -> Loaded:
    """On a device the results are uploaded too, so that none starts as an earlier run left it."""
    runner = Runner(code, names, donated)
    if simulate:
        from tilewright.backends.cuda.runtime.simulated import Simulation

        simulated = functools.partial(Simulation(runner, binary.ptx, {}).run, buffers, ())
        return Loaded(simulated, simulated)
    device, loader = current_device(), Loader(code, binary.cubin, {})
    memory = [_room(at, buffer.nbytes) for at, buffer in enumerate(buffers)]
    for result, parameter in code.program.aliases.items():
        memory[len(names) + result] = memory[parameter]
    addresses = [each.address for each in memory]

    def repeat() -> None:
        with DeviceQueue(loader, device, LEGACY_STREAM) as queue:
            runner.run(queue, addresses, ())

    def run() -> None:
        with DeviceQueue(loader, device, LEGACY_STREAM) as queue:
            for place, buffer in zip(addresses, buffers, strict=True):
                queue.write(place, buffer)
            runner.run(queue, addresses, ())
            for place, buffer in zip(addresses, buffers, strict=True):
                queue.download(place, buffer)

    return Loaded(run, repeat)


@functools.cache
def _room(position: int, size: int) -> Allocation:
    """Every candidate uses the same memory for one argument."""
    return Allocation(current_device(), size)
