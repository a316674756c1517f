"""The back end for this machine's processor: loop nests as C with vector extensions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tilewright.backends.base import (
    Backend,
    Loaded,
    Options,
    Pass,
    RankProgram,
    Recorder,
)
from tilewright.backends.cpu.chains import chain_layers
from tilewright.backends.cpu.fusion import merging
from tilewright.backends.cpu.isa import FLAGS, Isa, find_isa, require_isa
from tilewright.backends.cpu.kernels import form_kernels
from tilewright.backends.cpu.program import CpuCode, ProgramWriter
from tilewright.backends.cpu.tile_sizes import blocking_for
from tilewright.backends.cpu.winograd.steps import use_winograd
from tilewright.backends.settings import Settings, SettingsError
from tilewright.errors import ArgumentError
from tilewright.ir import Function
from tilewright.lazy import Array
from tilewright.lower import host
from tilewright.lower.arena import workspace_bytes
from tilewright.lower.bufferize import bufferize
from tilewright.lower.contraction import is_plain_matmul
from tilewright.lower.merge import merge_kernels, merge_siblings
from tilewright.lower.split import among_threads, split_reductions
from tilewright.schedule import fuse, tiling
from tilewright.schedule.decisions import Decisions, Site
from tilewright.schedule.decoding import fuse_decoding
from tilewright.schedule.distribute import distribute
from tilewright.schedule.folding import fold_norms, fold_pads
from tilewright.schedule.group_sums import merge_group_sums
from tilewright.schedule.inline import inline
from tilewright.schedule.layouts import choose_layouts, stage_group_reductions
from tilewright.schedule.prologues import expose_prologues
from tilewright.sym import Int
from tilewright.target import Target
from tilewright.target.cpu import estimated_target
from tilewright.target.host import HostCpu, host_cpu

if TYPE_CHECKING:
    from tilewright.backends.abi.weights import Weights
    from tilewright.backends.abi.wrapper import Sources
    from tilewright.cost.usage import Usage
    from tilewright.cost.writer import WorkWriter
    from tilewright.runtime.arrays import ArrayKind
    from tilewright.runtime.call import Runnable


@dataclass(frozen=True)
class CpuBackend(Backend):
    cpu: HostCpu
    isa: Isa
    threads: int

    language = "c"

    @classmethod
    def create(cls, target: Target | None, settings: Settings) -> CpuBackend:
        threads, isa, simulate, _ = settings
        if simulate:
            raise SettingsError(
                "only code for a GPU is simulated, and the target is `cpu`",
                help="name a GPU, such as nvidia.a100_sxm, or leave the target out",
            )
        if threads is not None and (type(threads) is not int or threads < 1):
            raise ArgumentError(
                f"`threads` must be a positive integer, not {threads!r}",
                help="leave it out to use every core",
            )
        cpu = host_cpu()
        return cls(target or estimated_target(cpu), cpu, find_isa(isa, cpu), threads or cpu.cores)

    def passes(self, function: Function, options: Options, decisions: Decisions) -> Sequence[Pass]:
        return (
            *map(Pass.of, (inline, distribute)),
            Pass.of(fold_norms, options.bound),
            *self.to_primitives(
                fold_pads,
                choose_layouts,
                stage_group_reductions,
                merge_group_sums,
                expose_prologues,
            ),
            Pass.of(tiling.stream, blocking_for(self.cpu.cores), decisions),
            Pass.of(fuse_decoding),
            Pass.of(fuse.fuse, fuse.Fusions(prologues=True, siblings=True, stores_indices=True)),
            Pass.of(bufferize, options.bound, options.donated, prepares=True, shares_slots=False),
            Pass.of(merge_kernels, merging(self.isa)),
            Pass.of(split_reductions, decisions, spread=among_threads),
            Pass.of(merge_siblings, is_plain_matmul),
            Pass.of(use_winograd, decisions, self.isa, self.threads),
            Pass.of(chain_layers, decisions, self.isa, self.threads),
            Pass.of(form_kernels, decisions, self.isa, self.threads),
        )

    def generate(self, program: host.HostProgram) -> CpuCode:
        return ProgramWriter(self.isa).program(program)

    def require_device(self) -> None:
        require_isa(self.isa, self.cpu)

    def load(
        self,
        code: CpuCode,
        function: Function,
        weights: Mapping[int, Array],
        kind: ArrayKind,
        donated: frozenset[int],
    ) -> Runnable:
        from tilewright.backends.cpu.compiled import Compiled

        return Compiled(code, function, weights, kind, donated, self.isa, self.threads)

    def load_cached(
        self,
        code: CpuCode,
        function: Function,
        weights: Mapping[int, Callable[[], Array]],
        donated: frozenset[int],
        key: str,
        version: str,
    ) -> Runnable:
        from tilewright.backends.cpu.cached import load_cached

        return load_cached(code, function, weights, donated, self.isa, self.threads, key, version)

    def load_timed(
        self,
        program: host.HostProgram,
        function: Function,
        weights: Mapping[int, Array],
        kind: ArrayKind,
        donated: frozenset[int],
        record: Recorder,
    ) -> Runnable:
        from tilewright.backends.cpu.timed import TimedCompiled, TimedWriter

        code = TimedWriter(self.isa, program).program(program)
        return TimedCompiled(record, code, function, weights, kind, donated, self.isa, self.threads)

    def shared_by(self, processes: int) -> CpuBackend:
        return replace(self, threads=max(1, min(self.threads, self.cpu.usable_cores // processes)))

    def on_tensors(
        self, code: CpuCode, function: Function, weights: Mapping[int, Any], donated: frozenset[int]
    ) -> RankProgram:
        from tilewright.backends.cpu.native import Executable

        fixed = {at: tensor.data_ptr() for at, tensor in weights.items()}
        executable = Executable(code, self.isa, self.threads, fixed)
        return lambda tensors, dims, communicate: executable.run_on_rank(
            [x.data_ptr() for x in tensors], dims, communicate
        )

    @property
    def _cores(self) -> int:
        """Those that are priced: all of the target's, unless fewer threads were asked for."""
        units = self.target.units
        return min(self.threads, units) if self.threads < self.cpu.cores else units

    def describe(self, launch: host.Launch, writer: WorkWriter) -> None:
        from tilewright.backends.cpu import usage

        usage.describe(launch, writer, self.isa, self._cores)

    def workspace_bytes(self, program: host.HostProgram) -> Int:
        return workspace_bytes(program, self.target.units)

    def export(
        self,
        name: str,
        function: Function,
        options: Options,
        code: CpuCode,
        weights: Weights | None,
    ) -> Sources:
        from tilewright.backends.cpu.export import sources

        return sources(name, function, options.donated, code, self.isa, weights)

    def identity(self, options: Options) -> tuple[str, Sequence[int]]:
        return f"{self.cpu.name}, {self.isa.name}, {self.threads} threads", sorted(options.bound)

    def usage(self, site: Site) -> Usage:
        from tilewright.backends.cpu import usage

        return usage.of_site(site, self.isa, self._cores)

    def build(self, code: CpuCode) -> None:
        from tilewright.runtime import toolchain

        toolchain.build_library(code.source, toolchain.for_kernels((*FLAGS, *self.isa.flags)))

    def bind(
        self, code: CpuCode, options: Options, names: Sequence[str], buffers: list[Array]
    ) -> Loaded:
        from tilewright.backends.cpu.native import Executable
        from tilewright.runtime.memory import address

        addresses = [*map(address, buffers)]
        weights = {at: addresses[at] for at in options.bound}
        executable = Executable(code, self.isa, self.threads, weights)
        run = functools.partial(executable.run, addresses, ())
        return Loaded(run, run)
