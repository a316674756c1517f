"""One tile program as one `__global__` function."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.backends import c_text
from tilewright.backends.cuda import dependent, shared
from tilewright.backends.cuda.architectures import WARPGROUP
from tilewright.backends.cuda.barriers import insert_barriers
from tilewright.backends.cuda.blackwell.pairs import paired
from tilewright.backends.cuda.blackwell.tensor_memory import TensorMemory
from tilewright.backends.cuda.body import BodyWriter
from tilewright.backends.cuda.code import (
    Compound,
    CudaStatement,
    KernelCode,
    Line,
    Refusal,
    Status,
    Unsuitable,
)
from tilewright.backends.cuda.indices import TYPES, Indices, bits_of
from tilewright.backends.cuda.layouts import Layouts, choose_threads
from tilewright.backends.cuda.lowering.block_scales import with_block_scales
from tilewright.backends.cuda.lowering.tiles import STORE, Chip, Choices, TileProgram, strided
from tilewright.backends.cuda.program import CudaKernel, Scalar, SourceLine
from tilewright.backends.cuda.shared import SharedTile
from tilewright.backends.cuda.tma.clusters import varying_in_cluster
from tilewright.backends.cuda.tma.feed import Ring, followed, tma_loops
from tilewright.backends.cuda.tma.producer import block_threads, specialize
from tilewright.backends.cuda.values import Values
from tilewright.errors import Span
from tilewright.layout.threads import WARP
from tilewright.ops.reduce import Reduction
from tilewright.sym import Var

THREADS_OF_SINGLE_UNITS = 128
MOST_STAGES, _RING_STAGES, _DEEPEST_RING = 8, 4, 6


def fit_kernel(program: TileProgram, chip: Chip, status: Status, *, assumes: bool) -> Draft:
    """Tensor cores apply a product's block scales if they can."""
    refusals: list[Refusal] = []
    if scaled := with_block_scales(program, chip):
        try:
            if (draft := _fitted(scaled, chip, status, refusals, assumes=assumes)).fits:
                return draft
        except Unsuitable as reason:
            refusals = [Refusal("block scales", refusals[0].reason if refusals else str(reason))]
    return _fitted(program, chip, status, refusals, assumes=assumes)


def _fitted(
    program: TileProgram, chip: Chip, status: Status, refusals: list[Refusal], *, assumes: bool
) -> Draft:
    """Pipelines give up stages until the kernel fits. Without any left, it may still not. Where
    TMA is a choice for any loop, it gives way first to the stages that a schedule asks for, and to
    the last two: a ring has its memory from the start, while `cp.async` can reuse a tile's."""
    choices = program.choices
    most_stages = choices.stages or MOST_STAGES
    while True:
        try:
            draft = Draft(program, chip, Indices(assumes=assumes), choices, most_stages, status)
        except Unsuitable as reason:
            if not chip.architecture.async_mma or choices.wgmma is False:
                raise
            refusals.append(Refusal(chip.architecture.async_mma.name, str(reason)))
            choices, most_stages = replace(choices, wgmma=False), choices.stages or MOST_STAGES
            continue
        if draft.fits or draft.writer.deepest == 1:
            draft.notes[:0] = refusals
            return draft
        ring, is_shallow = draft.writer.ring, draft.writer.deepest == 2 and not draft.writer.memory
        is_optional = chip.architecture.feeds_mma and (choices.stages or is_shallow) and ring
        if is_optional and choices.persistent is None and draft.is_persistent:
            choices = replace(choices, persistent=False)
        elif is_optional and choices.tma is None:
            refusals.append(Refusal("TMA", "shared memory has no room for its stages"))
            choices, most_stages = replace(choices, tma=False), choices.stages or MOST_STAGES
        else:
            most_stages = draft.writer.deepest - 1


class Draft:
    """A kernel with its layouts, its pipelines and its shared memory settled."""

    def __init__(
        self,
        program: TileProgram,
        chip: Chip,
        indices: Indices,
        choices: Choices,
        most_stages: int,
        status: Status,
    ) -> None:
        """Raises `Unsuitable` if its products cannot have the tensor memory that they chose."""
        self.program, self.chip, self.status = program, chip, status
        self.original, self.most_stages, self.is_persistent = program, most_stages, False
        threads = choices.warps * WARP if choices.warps else choose_threads(program.body, chip)
        self.code = code = KernelCode(1 if program.per_thread else threads, indices, choices)
        indices.local(program.block)
        self.layouts = Layouts(program.body, code, chip)
        self.notes: list[str | Refusal] = [*program.notes, *self.layouts.refusals]
        stages = (choices.stages, most_stages)
        self.writer = BodyWriter(Values(code, self.layouts), program.body, stages, status)
        has_room = block_threads(threads) <= chip.threads and most_stages > 1
        async_mma, architecture = self.layouts.async_mma, chip.architecture
        may_feed = architecture.has_tma and choices.tma is not False and has_room
        has_wgmma = architecture.async_mma and choices.wgmma is not False
        is_wanted = choices.swizzles if architecture.feeds_mma else has_wgmma
        if may_feed and is_wanted and code.threads % WARPGROUP == 0:
            self.add_producer()
        ring, memory = self.writer.ring, self.writer.memory
        if async_mma and async_mma.in_tensor_memory and not memory:
            raise Unsuitable(self.why_no("TMA", "TMA does not feed its loop"))
        code.publishes = bool(async_mma or (ring and architecture.feeds_mma))
        code.barrier = f"tw_sync_consumers<{threads}>();" if ring else code.barrier
        code.barrier = "tw_publish(); " * code.publishes + code.barrier
        self.block = indices.local(self.program.block)
        lasting = [ring.pool, ring.barriers] if ring else []
        lasting += [memory.barriers] if memory else []
        if ring and ring.is_reused:
            code.line("", reads=[lasting.pop(0)])
        self.writer.region(self.program.body)
        if ring and memory and memory.variables:
            written = self.writer.written
            ring.follows = followed(self.program.body, ring.loops, written, memory.variables)
            if not ring.follows:
                raise Unsuitable("an operand's place needs more than one thread can compute")
        self.tiles = shared.allocate(code.body, lasting)
        self.size = max((tile.offset + tile.bytes for tile in self.tiles), default=0)
        self.fits = self.size <= chip.shared_bytes or program.per_thread

    def why_no(self, feature: str, otherwise: str) -> str:
        refusals = (x for x in self.notes if isinstance(x, Refusal) and x.feature == feature)
        return str(next(refusals, otherwise))

    def add_producer(self) -> None:
        program, writer, choices = self.program, self.writer, self.code.choices
        nodes, architecture = list(program.body.walk()), self.chip.architecture
        bound = (node.attrs["var"] for node in nodes if "var" in node.attrs)
        writer.inside, async_mma = {program.block, *bound}, self.layouts.async_mma
        fed, reasons = tma_loops(
            writer.values, program.body, writer.inside, writer.written, architecture.feeds_mma
        )
        self.notes += reasons
        if not fed:
            return
        if not followed(program.body, fed, writer.written):
            why = "an address or a check needs more than one thread can compute"
            self.notes.append(Refusal("TMA", why))
            return
        if async_mma and async_mma.in_tensor_memory:
            writer.memory = TensorMemory(self.layouts, fed)
        # Work of uneven length, such as causal attention, is better dealt out by the hardware.
        is_even = all(sym.free_vars([loop.attrs["stop"]]).isdisjoint(writer.inside) for loop in fed)
        is_plain = is_even and not any(isinstance(node.op, Reduction) for node in nodes)
        units, memory = self.chip.units // 2 * 2, writer.memory
        is_plain = is_plain and async_mma is not None
        is_large = not sym.proves_le(program.count, units)
        # Multicast alone is not the default: on an H100 it measured 1 to 2% slower.
        clusters = bool(memory and is_large) if choices.cluster is None else choices.cluster
        may_pair = units and clusters and architecture.has_clusters
        apart: set[Var] = set()
        if may_pair and memory:
            program, apart = paired(program, memory)
            self.program = program
            writer.inside.add(program.block)
        elif may_pair:
            apart = varying_in_cluster(program, fed)
        if units and is_large and (is_plain if choices.persistent is None else choices.persistent):
            self.program = strided(program, sym.minimum(program.count, units))
            self.is_persistent = True
            self.notes.append("persistent blocks")
        # Without `wgmma`, a stage fewer leaves room for a second block, to cover the waits.
        stages = _RING_STAGES - (not async_mma)
        if memory:
            size = max(sum(load.tile.stage_bytes for load in loads) for loads in fed.values())
            stages = max(2, min(_DEEPEST_RING, (self.chip.shared_bytes - 1) // size))
        ring = writer.ring = Ring(
            self.code, fed, min(self.most_stages, choices.stages or stages), apart, architecture
        )
        ring.is_paired = bool(memory and apart)
        ring.follows = followed(self.program.body, fed, writer.written)
        together = ", for pairs of blocks" if memory else ", for clusters of 2"
        self.notes.append("a producer warp loads by TMA" + together * bool(apart))

    def finished(self, symbol: Callable[[Sequence[SourceLine]], str]) -> CudaKernel:
        program, code, ring = self.program, self.code, self.writer.ring
        memory, statement = self.writer.memory, self.writer.statement
        insert_barriers(code.body, "tw_order();" if program.per_thread else code.barrier)
        self.writer.defer(ring.follows if ring else (), program.body)
        body = specialize(ring, memory, program.body, statement) if ring else code.body
        head = _opening(program, code, self.block, self.tiles, self.size)
        if program.is_gated:
            head.insert(0, f"if (tw_has_failed({code.name(self.status.buffer)})) return;")
        first = None if program.inputs is None else dependent.opening(program, code, program.inputs)
        head[:0] = first.lines if first else ()
        buffers = [buffer for buffer in code.buffer_names if not isinstance(buffer, SharedTile)]
        written, scalars = {self.status.buffer, *self.writer.written}, code.indices.parameters
        constants = set() if first else {*buffers} - written
        parameters = [
            *(f"const __grid_constant__ tw_tensor_map {x}" for x in code.tensor_maps.values()),
            *(f"{'const ' * (x in constants)}char* __restrict__ {code.name(x)}" for x in buffers),
            *(f"{TYPES[bits]} {code.indices.names[var]}" for var, bits in scalars.items()),
        ]
        threads = block_threads(code.threads, len(memory.issuers) if memory else 0)
        threads = threads if ring else code.threads
        threads = THREADS_OF_SINGLE_UNITS if program.per_thread else threads
        bounds = f"__launch_bounds__({threads}{', 1' * bool(ring)})"
        cluster = max(program.cluster, ring.cluster if ring else 1)
        bounds += f" __cluster_dims__({cluster}, 1, 1)" * (cluster > 1)
        signature = f'extern "C" __global__ void {bounds} @({", ".join(parameters)})'
        lines = [*_render([Compound(signature, body=[*map(Line, head), *body])], "", [None])]
        stores = (node.attrs["view"] for node in program.body.walk() if node.op is STORE)
        notes = *_notes(self.layouts, self.writer.deepest), *map(str, self.notes)
        return CudaKernel(
            symbol=symbol(lines),
            body=self.original.body,
            tiles=self.original,
            loads=code.loads,
            lines=lines,
            helpers=code.helpers,
            slowdown=self.chip.architecture.slowdown(program.choices.wgmma, bool(memory)),
            arguments=(*code.tensor_maps, *buffers, *(Scalar(*x) for x in scalars.items())),
            buffers=tuple(dict.fromkeys([*(x.buffer for x in code.tensor_maps), *buffers])),
            written=frozenset(view.buffer for view in stores),
            choices=program.choices,
            blocks=sym.ceildiv(program.count, threads) if program.per_thread else program.count,
            threads=threads,
            shared_bytes=0 if program.per_thread else self.size,
            stages=self.writer.deepest,
            ahead_bytes=first.bytes if first else None,
            notes=tuple(dict.fromkeys(notes)),
        )


def _opening(
    program: TileProgram, code: KernelCode, block: str, tiles: Sequence[SharedTile], size: int
) -> list[str]:
    type = TYPES[bits_of(program.count + THREADS_OF_SINGLE_UNITS)]
    if program.per_thread:
        lines = [
            f"const {type} {block} = ({type})blockIdx.x * {THREADS_OF_SINGLE_UNITS} + threadIdx.x;",
            f"if ({block} >= {code.text(program.count)}) return;",
            *[f"__align__(16) char shared[{size}];"] * bool(tiles),
        ]
    else:
        lines = [f"const int {block} = blockIdx.x, tid = threadIdx.x;"]
        lines += (f"const int {v} = {code.text(value)};" for value, v in code.thread_values.items())
        if code.helpers or code.tensor_maps:  # the shuffle tells the compiler that a warp agrees
            lines.append(f"const int warpgroup = __shfl_sync(0xffffffff, tid / {WARPGROUP}, 0);")
        if tiles:
            lines.append("extern __shared__ __align__(1024) char smem[];")
            lines.append("const unsigned shared = __cvta_generic_to_shared(smem);")
    for tile in tiles:
        stages = f"{tile.stages} stages of " * (tile.stages > 1)
        lines.append(
            f"constexpr int {code.name(tile)} = {tile.offset};  // {stages}{tile.stage_bytes} bytes"
        )
    return lines


def _notes(layouts: Layouts, stages: int) -> list[str]:
    notes = [
        f"{own.instruction.mnemonic} on tensor cores{', with block scales' * bool(own.scales)}"
        if own.instruction
        else "a product outside tensor cores, which do not take its dtype"
        for own in layouts.products.values()
    ]
    return notes + [f"{stages} pipeline stages"] * (stages > 1)


def _render(
    body: Sequence[CudaStatement], indent: str, shown: list[Span | None]
) -> Iterator[SourceLine]:
    for statement in body:
        span = statement.span
        if isinstance(statement, Line) and not statement.text:
            continue
        if span and (not shown[0] or span[:2] != shown[0][:2]):
            shown[0] = span
            yield from ((indent + comment, None) for comment in c_text.comment(span))
        if isinstance(statement, Line):
            yield indent + statement.text, span
        else:
            yield indent + f"{statement.header} {{".lstrip(), span
            yield from _render(statement.body, indent + "  ", shown)
            yield indent + "}", span
