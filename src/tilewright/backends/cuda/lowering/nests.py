"""Reshapes a host program's nests to suit a GPU, before any of them is tiled."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.backends.cuda.lowering.long_scans import LongScan
from tilewright.backends.cuda.lowering.long_sorts import LongSort
from tilewright.backends.cuda.lowering.nest_tiles import tiling_of
from tilewright.backends.cuda.lowering.tile_sizes import usual
from tilewright.backends.cuda.lowering.tiles import Chip
from tilewright.lower import host
from tilewright.lower.bufferize import bufferize_grid
from tilewright.lower.buffers import Frame
from tilewright.lower.contraction import find_matmul
from tilewright.lower.merge import merge_siblings
from tilewright.lower.nest import LOAD, Access, Nest, Term
from tilewright.lower.ordered import OrderedNest
from tilewright.lower.split import legal_parts
from tilewright.ops.scan import SCAN
from tilewright.schedule import fuse
from tilewright.sym import Int, Var, VarKind

FUSIONS = fuse.Fusions(prologues=True, siblings=True, most_repeats=64)
_SMALL_ELEMENTS = 8192
_LEAST_TRIPS = 4
_LEAST_REUSE = 256
"""An operand is worth an aligned copy if each element meets this many of the other."""
_ROW_BYTES = 128


def reshape_nests(program: host.HostProgram, chip: Chip, *, aligns: bool) -> host.HostProgram:
    program = _spread_long_axes(program, chip)
    program = merge_siblings(program, lambda nest: default_parts(nest.coalesced(), chip) == 1)
    program = host.with_computes(program, _aligned) if aligns else program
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


def _aligned(launch: host.Compute, frame: Frame) -> list[host.Statement]:
    """Pads the rows of a matmul's operands to whole lines, so that wide copies can load them. With
    open sizes, each call decides whether that is needed and worth it."""
    nest = launch.nest
    operands = matmul.operands if (matmul := find_matmul(nest)) else ()
    needs = {term: need for term in operands if (need := _need(nest, term)) != 0}
    if not needs:
        return [launch]
    condition = sym.maximum(*needs.values())
    copies, changes = [], {}
    for term in needs:
        assert term.access is not None
        size, axes = term.dtype.itemsize, _innermost_first(term.access)
        pitch = sym.ceildiv(nest.extents[axes[0]], _ROW_BYTES // size) * (_ROW_BYTES // size)
        room = [pitch, *(nest.extents[axis] for axis in axes[1:])]
        strides: dict[int, Int] = {axis: sym.product(room[:at]) for at, axis in enumerate(axes)}
        buffer = frame.reserve(sym.product(room) * size * condition)
        place = Access(buffer, term.dtype, 0, tuple(map(strides.get, range(len(nest.extents)))))
        changes[term] = Term(LOAD, term.dtype, access=place)
        copy = Nest(nest.extents, (), term, place).with_loops(axes[::-1])
        copies.append(host.Compute(copy, launch.span, "pad", "a matmul needs its rows aligned"))
    padded: list[host.Statement] = [*copies, launch._replace(nest=nest.replacing(changes))]
    return padded if condition == 1 else [host.If(condition, padded, [launch])]


def _innermost_first(access: Access) -> list[int]:
    return sorted(access.axes, key=lambda axis: (access.step(axis) != 1, usual(access.step(axis))))


def _need(nest: Nest, term: Term) -> Int:
    """1 where an operand's rows are misaligned, and it is read often enough to repay a copy."""
    access, size = term.access, term.dtype.itemsize
    if term.op is not LOAD or access is None or term.args or access.guards or size > 2:
        return 0
    if access.jumps:
        return 0
    axes = _innermost_first(access)
    steps = [access.offset, *map(access.step, axes[1:])]
    steps = [x for x in steps if _is_known(x) and not sym.is_multiple(x * size, 16)]
    if not steps or not all(map(_is_known, nest.extents)):
        return 0
    is_odd = sym.maximum(*(sym.positive(sym.mod(step, 16 // size)) for step in steps))
    reuse = sym.product(n for axis, n in enumerate(nest.extents) if axis not in axes)
    return sym.minimum(is_odd, sym.less_equal(_LEAST_REUSE, reuse))


def _is_known(size: Int) -> bool:
    """When a call starts."""
    return all(var.kind is VarKind.DIM for var in sym.free_vars([size]))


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
    return max(parts for parts in legal_parts(nest) if parts == 1 or 4 <= parts <= most)
