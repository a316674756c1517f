"""A program compiled for a GPU: which target, and the function that runs it or simulates it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tilewright.backends.cuda.plan import Plan
from tilewright.backends.cuda.runtime import nvrtc, resources
from tilewright.backends.cuda.runtime.api import LEGACY_STREAM, has_gpu
from tilewright.backends.cuda.runtime.arrays import kind_of
from tilewright.backends.cuda.runtime.call import DeviceCall
from tilewright.backends.cuda.runtime.device import current_device
from tilewright.backends.cuda.runtime.loaded import DeviceQueue, Loader
from tilewright.backends.cuda.runtime.present import target_of
from tilewright.backends.cuda.runtime.runner import Runner
from tilewright.errors import ArgumentError
from tilewright.ir import Function
from tilewright.lazy import Array
from tilewright.runtime import arrays
from tilewright.runtime.call import Runnable
from tilewright.runtime.signature import Signature
from tilewright.target import Target, load_target

if TYPE_CHECKING:
    from tilewright.backends.cuda.runtime.simulated import CallCounts

PRESENT = "cuda"
_SIMULATED_BY_DEFAULT = "nvidia.a100_sxm"
_OLDEST = 80


def find_target(target: Any, *, needs_gpu: bool) -> Target:
    """`cuda` is the GPU that is present. If there is none and none is needed, it is an A100."""
    if isinstance(target, str) and target == PRESENT:
        is_real = needs_gpu or has_gpu()
        target = target_of(current_device()) if is_real else _SIMULATED_BY_DEFAULT
    found = load_target(target)
    capability = found.get("chip.capability")
    if not found.is_gpu or not capability:
        raise ArgumentError(
            f"cannot generate code for the target {found.label}: "
            + ("it states no `chip.capability`" if found.is_gpu else "it is not this CPU or a GPU"),
            help="use the target `cpu`, `cuda` or one of NVIDIA's; `analyze` takes any target",
        )
    if capability < _OLDEST:
        raise ArgumentError(
            f"{found.label if found.file else found.description or found.name} is sm_{capability}, "
            f"and code is generated for sm_{_OLDEST} and later",
            help="use the target `cpu`, or simulate a newer GPU with `--simulate`",
        )
    return found


class GpuCode:
    """A plan and what NVRTC makes of it."""

    def __init__(self, plan: Plan, target: Target) -> None:
        self.plan, self.target = plan, target

    @functools.cached_property
    def binary(self) -> nvrtc.Binary:
        return nvrtc.compile(self.plan.source, self.plan.architecture)

    @functools.cached_property
    def resources(self) -> dict[str, resources.Resources]:
        """By the name of each kernel."""
        kernels = self.plan.kernels
        return {k.name: resources.resources(self.binary, k, self.target) for k in kernels}

    @functools.cached_property
    def sass(self) -> str:
        return resources.sass(self.binary)


class _ForGpu(Runnable):
    """`source` is the CUDA C++, and `kernels` has an entry for each dispatch."""

    def _set_up(self, function: Function, code: GpuCode, donated: frozenset[int]) -> Runner:
        self._code = code
        self.source = code.plan.source
        self.kernels = code.plan.kernels
        return Runner(code.plan, [parameter.name for parameter in function.params], donated)


class Simulated(_ForGpu):
    """A program whose PTX runs on the CPU, with every access checked."""

    def __init__(
        self,
        function: Function,
        weights: Mapping[int, Array],
        kind: arrays.Kind,
        code: GpuCode,
        donated: frozenset[int],
    ) -> None:
        from tilewright.backends.cuda.runtime.simulated import Simulation

        runner = self._set_up(function, code, donated)
        self._simulation = Simulation(runner, code.binary.ptx, weights)
        super().__init__(function, self._simulation.run, weights, kind, donated, code.plan.aliases)

    @property
    def counts(self) -> CallCounts | None:
        """What the last call did, in sum and launch by launch."""
        return self._simulation.counts


class OnGpu(_ForGpu):
    """A program for a real GPU. Nothing touches the driver before the first call."""

    def __init__(
        self,
        function: Function,
        weights: Mapping[int, Array],
        kind: arrays.Kind,
        code: GpuCode,
        donated: frozenset[int],
    ) -> None:
        runner = self._set_up(function, code, donated)
        loader = Loader(code.plan, code.binary.cubin, weights)
        self._on_device = DeviceCall(Signature(function, weights), runner, loader, donated)

        def run(buffers: list[Array], dims: tuple[int, ...]) -> None:
            with DeviceQueue(loader, current_device(), LEGACY_STREAM) as queue:
                runner.run_on_host_arrays(queue, buffers, dims, queue.loaded.weights)

        super().__init__(function, run, weights, kind, donated, code.plan.aliases)

    def _run(self, args: tuple[Any, ...], outs: tuple[Any, ...] | None) -> Sequence[Any]:
        """If any array is on a GPU, the results are there too."""
        if any(map(kind_of, (*args, *(outs or ())))):
            return self._on_device(args, outs)
        return super()._run(args, outs)
