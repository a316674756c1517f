"""Compiles the calls of a host program, and the kernels that merge terms, for one rank."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from tilewright.backends.cpu import backend
from tilewright.distributed.program import DeviceProgram
from tilewright.distributed.ranked import donations, for_rank, merging
from tilewright.distributed.runtime import tensors as memory
from tilewright.distributed.runtime.machine import Piece
from tilewright.driver.compile import BUILDING
from tilewright.ir import CALL, DType, Function, Node, Op
from tilewright.target import Target


@dataclass
class Backend:
    """`gpu` is None for this CPU."""

    gpu: Target | None
    simulate: bool
    threads: int
    isa: str | None
    is_batched: bool
    """Collectives go through the user's process group, in the form that NCCL needs."""
    _merges: dict[tuple[Op, DType, int], Piece] = field(default_factory=dict)

    @property
    def on_gpu(self) -> bool:
        return self.gpu is not None and not self.simulate

    @functools.cached_property
    def device(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device()) if self.on_gpu else memory.CPU

    def pieces(
        self, program: DeviceProgram, rank: int, weights: Mapping[int, torch.Tensor]
    ) -> dict[Node, Piece]:
        fixed = {program.host.body.params[at]: tensor for at, tensor in weights.items()}
        pieces = {}
        for node in program.host.body.walk():
            if node.op is CALL:
                bound = {at: fixed[x] for at, x in enumerate(node.operands) if x in fixed}
                with BUILDING:
                    function, dims = for_rank(node.attrs["callee"], rank, program.meshes)
                    donated = frozenset(donations(function).values()).difference(bound)
                    pieces[node] = self.piece(function, bound, donated)._replace(dims=dims)
        return pieces

    def merge(
        self, op: Op, dtype: DType, terms: Sequence[torch.Tensor], total: torch.Tensor
    ) -> None:
        key = (op, dtype, len(terms))
        if key not in self._merges:
            with BUILDING:
                self._merges[key] = self.piece(merging(*key), {}, frozenset())
        self._merges[key].run([*terms, total], (total.numel(),))

    def piece(
        self, function: Function, bound: Mapping[int, torch.Tensor], donated: frozenset[int]
    ) -> Piece:
        if self.gpu:
            return self._for_gpu(function, self.gpu, donated)
        build = backend.build(function, bound=frozenset(bound), donated=donated, isa=self.isa)
        executable = build.load({at: x.data_ptr() for at, x in bound.items()}, self.threads)

        def run(tensors: Sequence[torch.Tensor], dims: tuple[int, ...]) -> None:
            executable.run([tensor.data_ptr() for tensor in tensors], dims)

        return Piece(run, (), build.aliases, donated, build.source, build.kernels)

    def _for_gpu(self, function: Function, target: Target, donated: frozenset[int]) -> Piece:
        from tilewright.backends.cuda import backend, compiled
        from tilewright.backends.cuda.runtime.api import LEGACY_STREAM
        from tilewright.backends.cuda.runtime.arrays import TorchKind
        from tilewright.backends.cuda.runtime.device import device
        from tilewright.backends.cuda.runtime.loaded import DeviceQueue, Loader
        from tilewright.backends.cuda.runtime.runner import Runner
        from tilewright.backends.cuda.runtime.simulated import Simulation

        plan = backend.build(function, target, donated=donated)
        binary = compiled.GpuCode(plan, target).binary
        runner = Runner(plan, [param.name for param in function.params], donated)
        dtypes = [value.type.dtype for value in (*function.body.params, *function.body.results)]
        if self.simulate:
            simulation = Simulation(runner, binary.ptx, {})

            def run(tensors: Sequence[torch.Tensor], dims: tuple[int, ...]) -> None:
                simulation.run([*map(memory.as_numpy, tensors, dtypes)], dims)

        else:
            loader, kind = Loader(plan, binary.cubin, {}), TorchKind(torch)

            def run(tensors: Sequence[torch.Tensor], dims: tuple[int, ...]) -> None:
                stream = torch.cuda.current_stream(self.device).cuda_stream or LEGACY_STREAM
                with DeviceQueue(loader, device(self.device.index), stream, kind) as queue:
                    runner.run(queue, [tensor.data_ptr() for tensor in tensors], dims)

        return Piece(run, (), plan.aliases, donated, plan.source, plan.kernels)
