"""Reshapes a host program's nests to suit a GPU, before any of them is tiled."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.backends.cuda.lowering.convolutions import pack_weights
from tilewright.backends.cuda.lowering.long_axes import either
from tilewright.backends.cuda.lowering.long_scans import LongScan
from tilewright.backends.cuda.lowering.long_sorts import LongSort
from tilewright.backends.cuda.lowering.matvecs import split_blocks
from tilewright.backends.cuda.lowering.padding import pad_nest
from tilewright.backends.cuda.lowering.tile_sizes import matmul_tile, usual
from tilewright.backends.cuda.lowering.tiles import Chip
from tilewright.backends.cuda.lowering.tilings import NestTiling, tiling_of
from tilewright.cost.tiles import Gemm, tile_cost
from tilewright.lower import host
from tilewright.lower.bufferize import bufferize_grid
from tilewright.lower.buffers import Frame
from tilewright.lower.contraction import is_plain_matmul
from tilewright.lower.join import is_movable
from tilewright.lower.merge import merge_siblings
from tilewright.lower.nest import Nest
from tilewright.lower.ordered import OrderedNest
from tilewright.lower.split import MERGE, in_batches, legal_parts
from tilewright.ops.scan import SCAN
from tilewright.schedule import fuse
from tilewright.schedule.decisions import ladder
from tilewright.sym import Int, Var, VarKind

FUSIONS = fuse.Fusions(prologues=True, siblings=True, most_repeats=64)
_SMALL_ELEMENTS = 8192
_LEAST_TRIPS = 4
_MACS_PER_CLOCK, _BYTES_PER_CLOCK, _LAUNCH_CLOCKS = 2048, 16, 3500
"""Rough figures for one SM, the bytes being its share of device memory. Like the default tile, the
default split takes no rates from the target."""
_WORTH_SPLITTING = 0.8
_MOST_BOX_PARTS, _OPEN_PARTS = 256, 32
_ROUND_DEPTHS, _PART_GRAIN = (4096, 8192, 16384, 32768), 128


def reshape_nests(program: host.HostProgram, chip: Chip, *, aligns: bool) -> host.HostProgram:
    program = _spread_long_axes(program, chip)
    program = merge_siblings(program, lambda nest: default_parts(nest.coalesced(), chip) == 1)
    program = host.with_computes(program, pack_weights)
    program = host.with_computes(program, split_blocks)
    program = host.with_computes(program, functools.partial(_split_boxes, chip=chip))
    program = host.with_computes(program, pad_nest) if aligns else program
    return program._replace(body=_gather_small_loops(program.body))


def _spread_long_axes(program: host.HostProgram, chip: Chip) -> host.HostProgram:
    def spread(body: Sequence[host.Statement], frame: Frame, units: int) -> list[host.Statement]:
        new: list[host.Statement] = []
        for statement in body:
            if isinstance(statement, host.Compute) and isinstance(statement.nest, OrderedNest):
                kind = LongScan if statement.nest.ordered[0].op is SCAN else LongSort
                new += kind(statement, statement.nest, frame).statements(chip, units)
            elif isinstance(statement, host.For) and statement.frame:  # one block runs its body
                own = replace(statement.frame, slots=[*statement.frame.slots])
                new.append(statement._replace(body=spread(statement.body, own, 0), frame=own))
            else:
                new.append(host.with_blocks(statement, lambda block: spread(block, frame, units)))
        return new

    frame = replace(program.frame, slots=[*program.frame.slots])
    return program._replace(body=spread(program.body, frame, chip.units), frame=frame)


def in_memory(grid: host.Grid, chip: Chip) -> list[host.Statement]:
    """A grid whose tiles do not fit on the chip, with its values in global memory."""
    body = bufferize_grid(grid, functools.partial(fuse.fuse, policy=FUSIONS))
    return reshape_nests(host.HostProgram((), (), Frame(), body, {}), chip, aligns=False).body


def _gather_small_loops(body: Sequence[host.Statement]) -> list[host.Statement]:
    """A loop that reads an index in each trip and does little with it runs in one block."""
    new: list[host.Statement] = []
    for statement in body:
        if not isinstance(statement, host.For | host.If) or getattr(statement, "frame", None):
            new.append(statement)
            continue
        inside = list(host.walk([statement]))
        reads = any(isinstance(each, host.Read) for each in inside)
        if isinstance(statement, host.For) and reads and all(map(_is_small, inside)):
            unit = Var("unit", 0, 0, VarKind.COORDINATE)
            new.append(host.For(unit, 0, 1, 1, [statement], False, Frame()))
        else:
            new.append(host.with_blocks(statement, _gather_small_loops))
    return new


def _is_small(statement: host.Statement) -> bool:
    if isinstance(statement, host.Compute):
        return sym.upper_bound(sym.product(statement.nest.extents)) <= _SMALL_ELEMENTS
    needs_host = isinstance(statement, host.Grid | host.Start | host.Wait)
    return not needs_host and not getattr(statement, "frame", None)


def default_parts(nest: Nest, chip: Chip) -> int:
    """Splits a long reduction whose tiles would leave most of the chip idle."""
    tiling = tiling_of(nest, chip)
    blocks, trips = usual(tiling.count), usual(tiling.tiles(nest.reduced[0]))
    most = min(2 * chip.units // blocks, trips // _LEAST_TRIPS) if 2 * blocks <= chip.units else 1
    parts = max(parts for parts in legal_parts(nest) if parts == 1 or 4 <= parts <= most)
    return _matmul_parts(tiling, chip) if parts == 1 and tiling.product else parts


def split_unevenly(
    compute: host.Compute, nest: Nest, frame: Frame, chip: Chip
) -> list[host.Statement]:
    """For a matmul whose K is open, or has no divisors. It is cut as one of a round K would be, and
    as an implicit GEMM, whose loads give zeros past the end. A call with a short K stays whole."""
    is_plain = is_plain_matmul(nest) and is_movable(nest) and not (nest.slides or nest.gathers)
    if not is_plain or sym.free_vars([nest.results]) or len(legal_parts(nest)) > 1:
        return [compute]
    (axis,), length = nest.reduced, nest.extents[nest.reduced[0]]

    def as_deep_as(depth: Int) -> Nest:
        return replace(nest, extents=(*nest.extents[:axis], depth, *nest.extents[axis + 1 :]))

    depths = [depth for depth in _ROUND_DEPTHS if depth <= sym.upper_bound(length)]
    wanted = {depth: default_parts(as_deep_as(depth), chip) for depth in depths}
    if not depths or (parts := wanted[depths[-1]]) < 4:
        return [compute]
    least = next(depth for depth in depths if wanted[depth] >= max(2, parts // 4))

    def split() -> list[host.Statement]:
        long = as_deep_as(sym.maximum(least, length))
        batch, merge = in_batches(long, axis, parts, frame, _PART_GRAIN)
        return _in_two(compute, replace(batch, slides=True), merge)

    return either(sym.less_equal(length, least - 1), lambda: [compute], split)


def _in_two(compute: host.Compute, batch: Nest, merge: Nest) -> list[host.Statement]:
    return [
        compute._replace(nest=batch, boundary=f"its reduction is cut in {batch.extents[0]} parts"),
        compute._replace(nest=merge, summary=MERGE),
    ]


def _split_boxes(compute: host.Compute, frame: Frame, chip: Chip) -> list[host.Statement]:
    """Cuts a loop along an implicit GEMM's K, if that fills the chip with larger tiles."""
    tiling = tiling_of(compute.nest, chip) if compute.nest.slides else None
    if not (tiling and tiling.boxes) or len(legal_parts(nest := tiling.nest)) > 1:
        return [compute]
    if sym.free_vars([nest.results]) or usual(nest.results) > 128 * 128 * chip.units:
        return [compute]

    def clocks(own: NestTiling) -> float:
        (m, n, k), trips = own.tile, math.prod(usual(own.tiles(x)) for x in own.nest.reduced)
        each = tile_cost(Gemm(usual(own.count), m, n, k), (m, n), chip.units)
        return each * trips * k / _MACS_PER_CLOCK

    def cost(cut: tuple[int, int]) -> float:
        merging = _LAUNCH_CLOCKS + 8 * usual(nest.results) * cut[1] / _BYTES_PER_CLOCK / chip.units
        return merging + clocks(tiling_of(in_batches(nest, *cut, Frame())[0], chip))

    cuts: dict[int, int] = {}
    for axis in sorted(tiling.sides[2], key=lambda x: not isinstance(nest.extents[x], int)):
        extent = nest.extents[axis]
        most = min(_MOST_BOX_PARTS if isinstance(extent, int) else _OPEN_PARTS, usual(extent))
        even = [n for n in range(2, most + 1) if sym.is_multiple(extent, n)]
        for parts in even if len(even) > 1 else {*even, *ladder(2, most)}:
            cuts.setdefault(parts, axis)
    deepest = usual(tiling.lengths[2]) // (_LEAST_TRIPS * tiling.tile[2])
    options = [(axis, parts) for parts, axis in sorted(cuts.items()) if parts <= deepest]
    best = min(options, key=cost, default=None)
    if best is None or cost(best) > _WORTH_SPLITTING * clocks(tiling):
        return [compute]
    return _in_two(compute, *in_batches(nest, *best, frame))


def _matmul_parts(tiling: NestTiling, chip: Chip) -> int:
    """Small tiles fill the chip too, but read their operands many times. Parts allow large ones."""
    nest, matmul = tiling.nest, tiling.matmul
    assert matmul and tiling.product
    m, n, k = map(usual, tiling.lengths)
    results, rate = usual(nest.results), _BYTES_PER_CLOCK * chip.units
    dtype = max((operand.dtype for operand in matmul.operands), key=lambda dtype: dtype.bits)
    batches, repeats = max(1, results // (m * n)), (j.size for a in nest.accesses for j in a.jumps)
    grain = math.lcm(16 // dtype.itemsize, *repeats)

    def multiplying(parts: int) -> float:
        tile = matmul_tile((m, n, k // parts), batches * parts, dtype, chip)[:2]
        each = tile_cost(Gemm(batches * parts, m, n, k), tile, chip.units)
        return each * k / parts / _MACS_PER_CLOCK

    def merging(parts: int) -> float:
        return _LAUNCH_CLOCKS + 4 * results * parts / rate

    options = (parts for parts in legal_parts(nest) if k // parts % grain == 0)
    best = min(options, key=lambda parts: multiplying(parts) + merging(parts), default=1)
    reading = batches * (m + n) * k * dtype.itemsize / rate
    split, whole = max(reading, multiplying(best)) + merging(best), max(reading, multiplying(1))
    return best if split < _WORTH_SPLITTING * whole else 1
