"""Compiles the calls of a host program, and the kernels that merge terms, for one rank."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from tilewright import pipeline
from tilewright.backends.base import Backend, Options
from tilewright.distributed.program import DeviceProgram
from tilewright.distributed.ranked import donations, for_rank, merging
from tilewright.distributed.runtime import tensors as memory
from tilewright.distributed.runtime.machine import Piece
from tilewright.ir import CALL, DType, Function, Node, Op
from tilewright.pipeline.workload import BUILDING


@dataclass
class Compiler:
    backend: Backend
    is_batched: bool
    """Collectives go through the user's process group, in the form that NCCL needs."""
    _merges: dict[tuple[Op, DType, int], Piece] = field(default_factory=dict)

    @functools.cached_property
    def device(self) -> torch.device:
        return (
            memory.CPU
            if self.backend.is_on_host
            else torch.device("cuda", torch.cuda.current_device())
        )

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
        backend = self.backend
        code = backend.generate(pipeline.run(function, Options(backend, frozenset(bound), donated)))
        run = backend.on_tensors(code, function, bound, donated)
        return Piece(run, (), code.program.aliases, donated, code.source, code.launches)
