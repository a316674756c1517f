"""The analytic time of one kernel on a GPU under its choices. It only has to rank them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewright import sym
from tilewright.backends.cuda import space
from tilewright.backends.cuda.lowering.nest_tiles import Tiling
from tilewright.backends.cuda.lowering.placed import held_in_memory, held_in_tiles
from tilewright.backends.cuda.lowering.tiles import GLOBAL, PRODUCT, STORE, Chip, Choices, capacity
from tilewright.backends.cuda.runtime.resources import Resources, resident_blocks
from tilewright.ir import LOOP, Node, Region
from tilewright.layout.threads import WARP
from tilewright.lower import host
from tilewright.lower.nest import Nest
from tilewright.schedule.decisions import Site
from tilewright.sym import Int
from tilewright.target import Target

_SECTOR = 32
_SCHEDULERS = 4
_CONFLICTS = 4
"""How many times slower a tile without a swizzle is read."""


class _Block(NamedTuple):
    """What each of these `blocks` does."""

    blocks: int
    arithmetic: float
    """The seconds that it would take the whole chip."""
    moved: float
    """Bytes to and from the L2 cache, as `shared` are from shared memory."""
    shared: float
    steps: float
    stage_bytes: int
    held: int
    """The most elements in registers."""
    distinct: float = 0.0
    """The bytes of device memory that all the blocks touch."""


def seconds(site: Site, target: Target, chip: Chip, compiled: Resources | None = None) -> float:
    """With what it `compiled` to, the registers, the spills and the occupancy are the real ones."""
    choices: Choices = site.result
    if isinstance(site.subject, Tiling):
        describe = _of_matmul if site.subject.product else _of_sweep
        block = describe(site.subject, choices, target, chip)
    else:
        block = _of_mesh(_Same(site.subject), _Same(target), chip)
    warps = compiled.threads // WARP if compiled else choices.warps or _usual_warps(block.held)
    stages = max(1, min(choices.stages or 3, chip.shared_bytes // max(1, block.stage_bytes)))
    stages = stages if block.stage_bytes and block.steps > 1 else 1
    registers = min(255, 32 + block.held // (warps * WARP))
    limits = resident_blocks(warps * WARP, registers, stages * block.stage_bytes, target)
    resident = max(1, compiled.blocks_per_sm if compiled else min(limits.values()))
    spilled = (compiled.spill_load_bytes + compiled.spill_store_bytes) if compiled else 0

    queued, clock = -(-block.blocks // chip.units), target.get("chip.clock_hz")
    active = min(queued, resident) * warps
    busy = min(1.0, active / _SCHEDULERS) * active / (active + 1)
    waits = -(-queued // resident) * (1 + (block.steps - 1) / max(0.8, stages - 1))
    moved = block.moved * (16 / choices.vector_bytes) ** 0.25 + spilled * warps * WARP * block.steps
    shared = block.shared * math.sqrt(warps) * (1 if choices.swizzles else _CONFLICTS)
    *lesser, most = sorted(
        [
            queued * block.arithmetic * chip.units / busy,
            queued * moved / target.get("cache.bytes_per_clock") / clock,
            queued * shared / target.get("smem.bytes_per_clock") / clock,
            block.distinct / target.get("gmem.bandwidth"),
            waits * target.get("gmem.latency_ns", 470) * 1e-9,
        ]
    )
    return site.runs * (target.get("model.launch_ns") * 1e-9 + most + sum(lesser) / 8)


def _usual_warps(held: int) -> int:
    return max(1, min(4, held // (8 * WARP)), min(32, held // (128 * WARP)))


def _traffic(nest: Nest, spans: Sequence[int], tile: Sequence[int]) -> float:
    """The bytes of a block that `spans` this much of each loop, in whole sectors of its `tile`."""
    total = 0.0
    for access in (access for access in nest.accesses if access.buffer):
        size = access.dtype.itemsize
        run = size * (tile[access.strides.index(1)] if 1 in access.strides else 1)
        waste = -(-run // _SECTOR) * _SECTOR / run * max(1, 16 / math.gcd(run, 16)) ** 0.5
        total += size * math.prod(spans[axis] for axis in access.axes) * waste
    return total


def _of_nest(nest: Nest, tile: Sequence[int]) -> _Block:
    sizes = [max(1, sym.upper_bound(extent)) for extent in nest.extents]
    tiles = [-(-size // each) for size, each in zip(sizes, tile, strict=True)]
    spans = [
        n * each if at in nest.reduced else each
        for at, (n, each) in enumerate(zip(tiles, tile, strict=True))
    ]
    stored = (access for access in nest.accesses if access.buffer)
    return _Block(
        blocks=math.prod(tiles[axis] for axis in nest.kept),
        arithmetic=0.0,
        moved=_traffic(nest, spans, tile),
        shared=0.0,
        steps=math.prod(tiles[axis] for axis in nest.reduced),
        stage_bytes=0,
        held=math.prod(tile),
        distinct=sum(a.dtype.itemsize * math.prod(sizes[axis] for axis in a.axes) for a in stored),
    )


def _of_sweep(tiling: Tiling, choices: Choices, target: Target, chip: Chip) -> _Block:
    block = _of_nest(tiling.nest, choices.sizes or tiling.sizes)
    operations = block.held * block.steps * len(tiling.nest.terms)
    return block._replace(arithmetic=2 * operations / target.get("vector.f32"), held=4 * block.held)


def _of_matmul(tiling: Tiling, choices: Choices, target: Target, chip: Chip) -> _Block:
    nest, axes = tiling.nest, (*(tiling.product or ()), *tiling.nest.reduced)
    m, n, k = choices.tile or [tiling.sizes[axis] for axis in axes]
    along = dict(zip(axes, (m, n, k), strict=True))
    block = _of_nest(nest, [along.get(axis, 1) for axis in range(len(nest.extents))])
    dtype, on_tensor_cores = space.operand_dtype(nest, chip)
    warps = choices.warps or _usual_warps(m * n)
    tile = space.cover(m, n, warps, on_tensor_cores, choices.by_rows)
    count = space.products(nest)
    stage, held = space.stage_bytes(tile, k, dtype, count), count * tile.rows * tile.columns
    rate = (
        target.rate("flop", "matrix", dtype.name) if on_tensor_cores else target.get("vector.f32")
    )
    return block._replace(
        arithmetic=2 * held * -(-k // 16) * 16 * block.steps / rate,
        shared=stage * block.steps * (1.25 if choices.by_rows else 1),
        stage_bytes=stage,
        held=held,
    )


class _Same:
    """Makes anything a key, by its identity."""

    def __init__(self, thing: object) -> None:
        self.thing = thing

    def __hash__(self) -> int:
        return id(self.thing)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.thing is other.thing


@functools.lru_cache(256)
def _of_mesh(statement: _Same, on: _Same, chip: Chip) -> _Block:
    grid, target = statement.thing, on.thing
    assert isinstance(grid, host.Grid | host.For) and isinstance(target, Target)
    if isinstance(grid, host.Grid):
        program = held_in_tiles(grid, chip, Choices())
    else:
        program, _ = held_in_memory(grid, chip, Choices())
    arithmetic = moved = shared = 0.0
    steps, stage, held = 1.0, 0, 1
    for node, runs in _counted(program.body, 1.0):
        values = node.operands[:1] if node.op is STORE else node.results
        size = max((math.prod(capacity(value.type)) for value in values), default=0)
        if node.op in (GLOBAL, STORE):
            size *= values[0].type.dtype.itemsize
            moved, steps, stage = moved + runs * size, max(steps, runs), stage + size * (runs > 1)
        elif node.op is PRODUCT:
            left = node.operands[0].type
            is_fast = chip.multiplies(left.dtype, node.result.type.dtype)
            rate = target.rate("flop", "matrix" if is_fast else "vector", left.dtype.name)
            arithmetic += runs * 2 * size * capacity(left)[-1] / rate
            sizes = (math.prod(capacity(x.type)) for x in node.operands[:2])
            shared, held = shared + runs * sum(sizes) * left.dtype.itemsize, max(held, size)
        elif not node.regions and not node.op.is_view:
            arithmetic, held = (
                arithmetic + runs * 2 * size / target.get("vector.f32"),
                max(held, size),
            )
    return _Block(
        max(1, sym.upper_bound(program.count)), arithmetic, moved, shared, steps, stage, held
    )


def _counted(region: Region, runs: float) -> Iterator[tuple[Node, float]]:
    for node in region.nodes:
        yield node, runs
        trips = 1.0
        if node.op is LOOP:
            count: Int = sym.ceildiv(node.attrs["stop"] - node.attrs["start"], node.attrs["step"])
            trips = (max(0, sym.lower_bound(count)) + max(0, sym.upper_bound(count))) / 2
        for inner in node.regions:
            yield from _counted(inner, runs * trips)
