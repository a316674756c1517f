"""The pipeline from a traced function to native code for a CPU."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tilewright.backends.cpu.choices import Chooser, default_choices
from tilewright.backends.cpu.isa import FLAGS, Isa, find_isa
from tilewright.backends.cpu.kernels import is_product, is_sweep
from tilewright.backends.cpu.native import Executable
from tilewright.backends.cpu.program import CProgram, Kernel, generate
from tilewright.errors import ArgumentError
from tilewright.ir import Function, verify
from tilewright.lazy import Array
from tilewright.lower.bufferize import bufferize
from tilewright.lower.host import HostProgram
from tilewright.lower.merge import merge_kernels, merge_siblings
from tilewright.lower.split import split_reductions
from tilewright.schedule import fuse as fusion
from tilewright.schedule import streaming
from tilewright.schedule.distribute import distribute
from tilewright.schedule.expand import expand
from tilewright.schedule.inline import inline
from tilewright.schedule.overwrite import drop_overwritten
from tilewright.schedule.packing import fold_packing
from tilewright.schedule.prologues import expose_prologues
from tilewright.schedule.shared_operands import stack_rows
from tilewright.schedule.simplify import simplify
from tilewright.target.host import host_cpu

_STREAM_TILES = streaming.Tiles(rows=96, keys=256)


def fuse(function: Function) -> Function:
    return fusion.fuse(function, fusion.Policy(prologues=True, siblings=True))


def stream(function: Function, tiles: streaming.TileChooser | None = None) -> Function:
    policy = streaming.Policy(lambda dtype, width: _STREAM_TILES, host_cpu().cores, clips=True)
    return streaming.stream(function, policy.under(tiles))


_PASSES = (
    *(inline, distribute, fold_packing, expand, expose_prologues),
    *(simplify, drop_overwritten, stack_rows, stream, fuse),
)
PASS_NAMES = tuple(step.__name__ for step in _PASSES)


@dataclass(frozen=True)
class Build:
    host: HostProgram
    code: CProgram
    isa: Isa

    @property
    def source(self) -> str:
        return self.code.source

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return self.code.kernels

    @property
    def aliases(self) -> dict[int, int]:
        return dict(self.host.aliases)

    @property
    def flags(self) -> tuple[str, ...]:
        return (*FLAGS, *self.isa.flags)

    def without_statements(self) -> Build:
        """All that `load` needs."""
        return Build(self.host._replace(body=[], preparation=()), self.code, self.isa)

    def load(
        self, weights: Mapping[int, int], threads: int | None = None, packed: Array | None = None
    ) -> Executable:
        """Compiles the source and packs the bound weights, which are given by address."""
        cpu = host_cpu()
        if cpu.isa not in self.isa.runs_on:
            raise ArgumentError(
                f"this processor ({cpu.name}) cannot run {self.isa.name} code",
                help=f"leave out the instruction set to use {cpu.isa}; `emit` can show any",
            )
        counts = (len(self.host.arguments), len(self.host.dims))
        return Executable(self.code, self.flags, threads or cpu.cores, weights, counts, packed)


def build(
    function: Function,
    *,
    bound: frozenset[int] = frozenset(),
    donated: frozenset[int] = frozenset(),
    isa: str | None = None,
    observe: Callable[[str, Function], None] | None = None,
    choose: Chooser = default_choices,
    tiles: streaming.TileChooser | None = None,
    arrange: Callable[[HostProgram], HostProgram] = lambda host: host,
) -> Build:
    """`bound` and `donated` are positions of parameters. `observe` sees each pass's result, and
    `choose` decides how each kernel is blocked. `tiles` and `arrange` are a schedule's too."""
    chosen = find_isa(isa)
    for step in _PASSES:
        function = stream(function, tiles) if step is stream else step(function)
        if os.environ.get("TILEWRIGHT_VERIFY"):
            verify(function)
        if observe:
            observe(step.__name__, function)
    host = bufferize(function, bound, donated, prepares=True, shares_slots=False)
    host = merge_siblings(split_reductions(arrange(host)), lambda nest: is_product(nest, chosen))
    host = merge_kernels(host, lambda nest: is_sweep(nest, chosen))
    return Build(host, generate(host, chosen, choose), chosen)
