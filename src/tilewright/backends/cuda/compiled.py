"""A program compiled for a GPU, called on arrays: on the device, or under the simulator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tilewright.backends.base import Communicate, RankProgram
from tilewright.backends.cuda.program import CudaCode
from tilewright.backends.cuda.runtime import nvrtc
from tilewright.backends.cuda.runtime.api import LEGACY_STREAM
from tilewright.backends.cuda.runtime.arrays import TorchKind, kind_of
from tilewright.backends.cuda.runtime.call import DeviceCall
from tilewright.backends.cuda.runtime.device import current_device, device
from tilewright.backends.cuda.runtime.loaded import DeviceQueue, Loader
from tilewright.backends.cuda.runtime.runner import Runner
from tilewright.ir import Function
from tilewright.lazy import Array
from tilewright.runtime.arrays import ArrayKind
from tilewright.runtime.call import Engine, Runnable

if TYPE_CHECKING:
    from tilewright.backends.cuda.runtime.simulated import CallCounts


class _ForGpu(Runnable):
    """`source` is the CUDA C++, and `kernels` has an entry for each dispatch."""

    def __init__(
        self,
        code: CudaCode,
        function: Function,
        weights: Mapping[int, Array],
        kind: ArrayKind,
        donated: frozenset[int],
        defers_checks: bool = False,
        runner: Callable[[CudaCode, Sequence[str], frozenset[int]], Runner] = Runner,
    ) -> None:
        self._defers_checks = defers_checks
        self.source, self.kernels = code.source, code.launches
        self._code, self._binary = code, nvrtc.compile(code.source, code.architecture)
        self._runner = runner(code, [parameter.name for parameter in function.params], donated)
        engine = self._load(weights)
        super().__init__(function, engine, weights, kind, donated, code.program.aliases)

    def _load(self, weights: Mapping[int, Array]) -> Engine:
        """What runs it on arrays in the CPU's memory."""
        raise NotImplementedError


class Simulated(_ForGpu):
    """A program whose PTX runs on the CPU, with every access checked."""

    def _load(self, weights: Mapping[int, Array]) -> Engine:
        from tilewright.backends.cuda.runtime.simulated import Simulation

        self._simulation = Simulation(self._runner, self._binary.ptx, weights)
        return self._simulation.run

    @property
    def counts(self) -> CallCounts | None:
        """What the last call did, in sum and launch by launch."""
        return self._simulation.counts


class OnGpu(_ForGpu):
    """A program for a real GPU. Nothing touches the driver before the first call."""

    def _load(self, weights: Mapping[int, Array]) -> Engine:
        runner = self._runner
        self._loader = loader = Loader(self._code, self._binary.cubin, weights, self._defers_checks)

        def run(buffers: list[Array], dims: tuple[int, ...]) -> None:
            with DeviceQueue(loader, current_device(), LEGACY_STREAM) as queue:
                runner.run_on_host_arrays(queue, buffers, dims, queue.loaded.weights)

        return run

    def synchronize(self) -> None:
        self._loader.synchronize()

    @functools.cached_property
    def _on_device(self) -> DeviceCall:
        return DeviceCall(self._signature, self._runner, self._loader)

    def _run(self, args: tuple[Any, ...], outs: tuple[Any, ...] | None) -> Sequence[Any]:
        """If any array is on a GPU, the results are there too."""
        if any(map(kind_of, (*args, *(outs or ())))):
            return self._on_device(args, outs)
        return super()._run(args, outs)


def on_tensors(
    code: CudaCode, function: Function, donated: frozenset[int], simulate: bool
) -> RankProgram:
    import torch

    from tilewright.runtime.tensors import borrow

    binary = nvrtc.compile(code.source, code.architecture)
    runner = Runner(code, [param.name for param in function.params], donated)
    if simulate:
        from tilewright.backends.cuda.runtime.simulated import Simulation

        simulation = Simulation(runner, binary.ptx, {})
        dtypes = [x.type.dtype.numpy for x in (*function.body.params, *function.body.results)]

        return lambda tensors, dims, communicate: simulation.run(
            [*map(borrow, tensors, dtypes)], dims, communicate
        )
    loader, kind = Loader(code, binary.cubin, {}), TorchKind(torch)
    index = torch.cuda.current_device()

    def run(tensors: Sequence[Any], dims: tuple[int, ...], communicate: Communicate) -> None:
        stream = torch.cuda.current_stream(index).cuda_stream or LEGACY_STREAM
        with DeviceQueue(loader, device(index), stream, kind) as queue:
            runner.run(queue, [tensor.data_ptr() for tensor in tensors], dims, communicate)

    return run
