"""Code as the tuner and `bench` time it: on the device, or under the simulator."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Sequence

from tilewright.backends.base import Loaded
from tilewright.backends.cuda.program import CudaCode, kernel_of
from tilewright.backends.cuda.runtime import timing
from tilewright.backends.cuda.runtime.api import LEGACY_STREAM
from tilewright.backends.cuda.runtime.device import Allocation, current_device
from tilewright.backends.cuda.runtime.loaded import DeviceQueue, Loader
from tilewright.backends.cuda.runtime.nvrtc import Binary
from tilewright.backends.cuda.runtime.resources import resources
from tilewright.backends.cuda.runtime.runner import Runner
from tilewright.backends.cuda.runtime.transfer import to_device
from tilewright.errors import ArgumentError
from tilewright.lazy import Array
from tilewright.target import Target


def spilled_bytes(code: CudaCode, binary: Binary, target: Target) -> int:
    used = {x: resources(binary, x, target) for x in code.kernels}
    for launch in code.launches:
        if (own := used[kernel_of(launch)]).blocks_per_sm < 1:
            raise ArgumentError(f"no SM can hold `{launch.name}`, for its {own.limited_by}")
    return sum(own.spill_store_bytes for own in used.values())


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


def race(calls: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    samples = timing.sample(current_device(), calls, seconds)
    return [max(1e-9, statistics.median(each)) for each in samples]


def sample(
    bind: Callable[..., Callable[[], object]], arrays: Sequence[Array], seconds: float
) -> list[float]:
    device = current_device()
    on_device = [to_device(array, device) for array in arrays]
    return timing.sample(device, [bind(*on_device)], seconds)[0]


@functools.cache
def _room(position: int, size: int) -> Allocation:
    """Every candidate uses the same memory for one argument."""
    return Allocation(current_device(), size)
