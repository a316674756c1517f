"""The back end for NVIDIA GPUs: tile programs as CUDA C++ with inline PTX."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from tilewright.backends.base import (
    Backend,
    Loaded,
    Options,
    Pass,
    RankProgram,
    Recorder,
)
from tilewright.backends.cuda import usage, work
from tilewright.backends.cuda.architectures import ARCHITECTURES
from tilewright.backends.cuda.launches import form_kernels
from tilewright.backends.cuda.lowering import fusion, nests
from tilewright.backends.cuda.lowering.convolutions import pad_channels
from tilewright.backends.cuda.lowering.epilogues import fuse_epilogues
from tilewright.backends.cuda.lowering.kept_codes import keep_codes, release_codes
from tilewright.backends.cuda.lowering.merges import pair_merges
from tilewright.backends.cuda.lowering.scatters import parallelize_scatters
from tilewright.backends.cuda.lowering.tile_sizes import blocking
from tilewright.backends.cuda.lowering.tiles import Chip, Choices
from tilewright.backends.cuda.lowering.vectors import fuse_vectors, gather_small_nests
from tilewright.backends.cuda.preparation import prepare, share_slots
from tilewright.backends.cuda.program import CudaCode, generate, kernel_of
from tilewright.backends.settings import Settings, SettingsError
from tilewright.cost.usage import Usage
from tilewright.cost.writer import WorkWriter
from tilewright.errors import ArgumentError
from tilewright.ir import MESH, Function
from tilewright.ir.nodes import Doubts
from tilewright.layout.threads import WARP
from tilewright.lazy import Array
from tilewright.lower import host
from tilewright.lower.bufferize import bufferize
from tilewright.lower.merge import merge_kernels
from tilewright.lower.split import split_reductions
from tilewright.ops.generate import promises
from tilewright.schedule import fuse, tiling
from tilewright.schedule.accumulation import Accumulation
from tilewright.schedule.capacity import check_shared_memory
from tilewright.schedule.decisions import Decisions, Site
from tilewright.schedule.decoding import fuse_decoding
from tilewright.schedule.distribute import distribute
from tilewright.schedule.folding import fold_pads
from tilewright.schedule.grid import form_grids
from tilewright.schedule.inline import inline
from tilewright.schedule.layouts import choose_layouts
from tilewright.schedule.localize import localize
from tilewright.schedule.narrow import slice_products
from tilewright.schedule.overlaps import unproved_grids
from tilewright.schedule.overwrite import zeroed_for_grids
from tilewright.schedule.residence import keep_tiles
from tilewright.schedule.sinking import sink_into_grids
from tilewright.schedule.tileable import mark_tiles
from tilewright.target import Target, load_target

if TYPE_CHECKING:
    from tilewright.backends.abi.weights import Weights
    from tilewright.backends.abi.wrapper import Sources
    from tilewright.runtime.arrays import ArrayKind
    from tilewright.runtime.call import Runnable

_WITHOUT_A_GPU = "nvidia.a100_sxm"
"""What `cuda` stands for on a machine that has none."""
_LARGEST_TILE = 1 << 16


@dataclass(frozen=True)
class CudaBackend(Backend):
    simulate: bool = False
    defers_checks: bool = False
    choices: Choices = field(default_factory=Choices)
    """What holds for every kernel, unless a schedule says otherwise."""

    language = "cuda"
    formats = ("plan", "ptx", "sass", "cubin", "resources")

    @classmethod
    def create(cls, target: Target | None, settings: Settings) -> CudaBackend:
        for option in (name for name in ("isa", "threads") if getattr(settings, name) is not None):
            raise SettingsError(
                f"`{option}` is an option of the target `cpu`", help="leave it out for a GPU"
            )
        target = target or _present() or load_target(_WITHOUT_A_GPU)
        if not (capability := target.get("chip.capability")):
            raise ArgumentError(
                f"cannot generate code for the target {target.label}: "
                "it states no `chip.capability`",
                help="use the target `cpu`, `cuda` or one of NVIDIA's; `analyze` takes any target",
            )
        if capability < (oldest := min(ARCHITECTURES)):
            name = target.label if target.file else target.description or target.name
            raise ArgumentError(
                f"{name} is sm_{capability}, and code is generated for sm_{oldest} and later",
                help="use the target `cpu`, or simulate a newer GPU with `--simulate`",
            )
        return cls(target, settings.simulate, settings.checks == "deferred")

    @property
    def chip(self) -> Chip:
        figures = ("chip.capability", 0), ("chip.units", 0), ("smem.bytes", 49152)
        capability, units, shared = (int(self.target.get(*x)) for x in figures)
        threads = min(self.target.get("chip.block_threads", 1024), 1024)  # CUDA allows no more
        return Chip(capability, units, shared, int(threads))

    def passes(self, function: Function, options: Options, decisions: Decisions) -> Sequence[Pass]:
        chip, name, aligns = self.chip, self.target.name, options.matmul_strategy is None

        def place(function: Function) -> Function:
            return distribute(localize(function), Accumulation(2 * chip.units, has_atomics=True))

        def grids(function: Function) -> Function:
            function = sink_into_grids(form_grids(function))
            check_shared_memory(function, chip.shared_bytes, name)
            return keep_tiles(function)

        choices = replace(self.choices, warps=self.choices.warps or _declared_warps(function, chip))
        return (
            *(Pass.of(inline), Pass.of(place), Pass("form_grids", grids)),
            Pass.of(keep_codes, chip),
            *self.to_primitives(
                fold_pads, choose_layouts, pad_channels, scatters=parallelize_scatters
            ),
            Pass.of(slice_products),
            Pass.of(note_doubts),
            Pass.of(tiling.stream, blocking(chip), decisions),
            Pass.of(fuse_decoding, on_chip=True),
            Pass.of(mark_tiles, _LARGEST_TILE),
            Pass.of(fuse.fuse, nests.FUSIONS),
            Pass.of(release_codes),
            Pass.of(bufferize, (), options.donated, shares_slots=False),
            Pass.of(fuse_epilogues, chip),
            Pass.of(merge_kernels, fusion.merging(chip)),
            Pass.of(fuse_vectors),
            Pass.of(pair_merges, chip),
            Pass.of(share_slots, options.bound),
            Pass.of(nests.reshape_nests, chip, aligns=aligns),
            Pass.of(gather_small_nests, options.bound),
            Pass.of(
                split_reductions,
                decisions,
                functools.partial(nests.default_parts, chip=chip),
                spread=functools.partial(fusion.spread, chip=chip),
            ),
            Pass.of(form_kernels, decisions, chip, choices, name, aligns),
            Pass.of(prepare, options.bound),
        )

    def generate(self, program: host.HostProgram) -> CudaCode:
        return generate(program, f"sm_{self.chip.capability}{self.chip.architecture.suffix}")

    def load(
        self,
        code: CudaCode,
        function: Function,
        weights: Mapping[int, Array],
        kind: ArrayKind,
        donated: frozenset[int],
    ) -> Runnable:
        from tilewright.backends.cuda.compiled import OnGpu, Simulated

        return (Simulated if self.simulate else OnGpu)(
            code, function, weights, kind, donated, self.defers_checks
        )

    def load_timed(
        self,
        program: host.HostProgram,
        function: Function,
        weights: Mapping[int, Array],
        kind: ArrayKind,
        donated: frozenset[int],
        record: Recorder,
    ) -> Runnable:
        from tilewright.backends.cuda.compiled import OnGpu
        from tilewright.backends.cuda.runtime.timing import TimedRunner

        code, runner = self.generate(program), functools.partial(TimedRunner, record)
        return OnGpu(code, function, weights, kind, donated, self.defers_checks, runner)

    def require_device(self) -> None:
        from tilewright.backends.cuda.runtime.api import driver

        if not self.simulate:
            driver()

    def to_host(self, array: Any, label: str) -> Any:
        from tilewright.backends.cuda.runtime.transfer import to_host

        return to_host(array, label)

    def to_device(self, array: Array) -> Any:
        from tilewright.backends.cuda.runtime.device import current_device
        from tilewright.backends.cuda.runtime.transfer import to_device

        return array if self.simulate else to_device(array, current_device())

    @property
    def is_on_host(self) -> bool:
        return self.simulate

    def on_tensors(
        self,
        code: CudaCode,
        function: Function,
        weights: Mapping[int, Any],
        donated: frozenset[int],
    ) -> RankProgram:
        from tilewright.backends.cuda.compiled import on_tensors

        return on_tensors(code, function, donated, self.simulate)

    def describe(self, launch: host.Launch, writer: WorkWriter) -> None:
        work.describe(launch, writer)

    def listing(self, code: CudaCode, format: str) -> str | bytes:
        from tilewright.backends.cuda.listing import listing

        return listing(code, self.target, format)

    def report(self, code: CudaCode) -> dict[str, Any]:
        from tilewright.backends.cuda.listing import kernel_reports

        return {
            "target": self.target.name,
            "architecture": code.architecture,
            "plan": self.listing(code, "plan"),
            "kernels": kernel_reports(code, self.target),
        }

    def export(
        self,
        name: str,
        function: Function,
        options: Options,
        code: CudaCode,
        weights: Weights | None,
    ) -> Sources:
        from tilewright.backends.cuda.export import sources

        return sources(name, function, options.donated, code, weights)

    def sample(
        self, bind: Callable[..., Callable[[], object]], arrays: Sequence[Array], seconds: float
    ) -> Any:
        from tilewright.backends.cuda.runtime import device, timing, transfer

        gpu = device.current_device()
        on_device = [transfer.to_device(array, gpu) for array in arrays]
        return timing.sample(gpu, [bind(*on_device)], seconds)[0]

    def identity(self, options: Options) -> tuple[str, Sequence[int]]:
        limits = ("chip.capability", "chip.units", "chip.block_threads", "smem.bytes")
        text = "{}, sm_{:.0f}, {:.0f} SMs, {:.0f} threads, {:.0f} bytes"
        name = self.target.description or self.target.name
        return text.format(name, *map(self.target.get, limits)), []

    def usage(self, site: Site) -> Usage:
        return usage.of_site(site, self.target, self.chip)

    def is_predicted(self) -> bool:
        present = None if self.simulate else _present()
        keys = ("chip.capability", "chip.units")
        return not present or any(present.get(key) != self.target.get(key) for key in keys)

    def build(self, code: CudaCode) -> Any:
        from tilewright.backends.cuda.runtime import nvrtc

        return nvrtc.compile(code.source, code.architecture)

    def spilled_bytes(self, code: CudaCode, built: Any) -> int:
        from tilewright.backends.cuda.runtime.resources import resources

        used = {kernel: resources(built, kernel, self.target) for kernel in code.kernels}
        for launch in code.launches:
            if (own := used[kernel_of(launch)]).blocks_per_sm < 1:
                raise ArgumentError(f"no SM can hold `{launch.name}`, for its {own.limited_by}")
        return sum(own.spill_store_bytes for own in used.values())

    def bind(
        self, code: CudaCode, options: Options, names: Sequence[str], buffers: list[Array]
    ) -> Loaded:
        from tilewright.backends.cuda.trial import bind

        return bind(code, self.build(code), options.donated, names, buffers, self.is_predicted())

    def race(self, calls: Sequence[Callable[[], object]], seconds: float) -> list[float]:
        import statistics

        from tilewright.backends.cuda.runtime import device, timing

        samples = timing.sample(device.current_device(), calls, seconds)
        return [max(1e-9, statistics.median(each)) for each in samples]


def note_doubts(function: Function) -> Function:
    """It must come while every grid is the program's own."""
    doubts = Doubts(unproved_grids(function), zeroed_for_grids(function), promises(function))
    return replace(function, doubts=doubts)


def _present() -> Target | None:
    from tilewright.backends.cuda.runtime.api import has_gpu

    if not has_gpu():
        return None
    from tilewright.backends.cuda.runtime.device import current_device
    from tilewright.backends.cuda.runtime.present import target_of

    return target_of(current_device())


def _declared_warps(function: Function, chip: Chip) -> int | None:
    """The warps of the program's thread meshes, if they agree on a number that a block can have."""
    meshes = (node.attrs["mesh"] for node in function.walk() if node.op is MESH)
    counts = {mesh.units("thread") for mesh in meshes if "thread" in mesh.levels}
    count = counts.pop() if len(counts) == 1 else None
    if isinstance(count, int) and count % WARP == 0 and 0 < count <= chip.threads:
        return count // WARP
    return None
