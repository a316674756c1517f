"""A candidate for a GPU as a worker runs it: on the device, or under the simulator."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tilewright.backends.cuda.plan import Plan
from tilewright.backends.cuda.runtime import nvrtc, timing
from tilewright.backends.cuda.runtime.api import LEGACY_STREAM
from tilewright.backends.cuda.runtime.device import Allocation, current_device
from tilewright.backends.cuda.runtime.loaded import DeviceQueue, Loader
from tilewright.backends.cuda.runtime.runner import Runner
from tilewright.lazy import Array
from tilewright.tuning.harness import Data, Loaded


class GpuCode(NamedTuple):
    plan: Plan
    is_simulated: bool

    @property
    def aliases(self) -> Mapping[int, int]:
        return self.plan.aliases

    def build(self) -> nvrtc.Binary:
        return nvrtc.compile(self.plan.source, self.plan.architecture)

    def load(self, data: Data, buffers: list[Array]) -> Loaded:
        runner = Runner(self.plan, data.names, data.donated)
        if not self.is_simulated:
            return self._on_device(runner, buffers, len(data.names))
        from tilewright.backends.cuda.runtime.simulated import Simulation

        run = functools.partial(Simulation(runner, self.build().ptx, {}).run, buffers, ())
        return Loaded(run, run)

    def _on_device(self, runner: Runner, buffers: list[Array], count: int) -> Loaded:
        """The results are uploaded too, so that none starts as an earlier candidate left it."""
        device, loader = current_device(), Loader(self.plan, self.build().cubin, {})
        memory = [_room(at, buffer.nbytes) for at, buffer in enumerate(buffers)]
        for result, parameter in self.aliases.items():
            memory[count + result] = memory[parameter]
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

    def sample(
        self, calls: Sequence[Callable[[], object]], seconds: float, rounds: int
    ) -> list[float]:
        return [
            max(1e-9, statistics.median(x)) for x in timing.sample(current_device(), calls, seconds)
        ]


@functools.cache
def _room(position: int, size: int) -> Allocation:
    """Every candidate uses the same memory for one argument."""
    return Allocation(current_device(), size)
