"""Reshapes a host program's nests to suit a GPU, before any of them is tiled."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.backends.cuda.lowering.nest_tiles import NestTiler
from tilewright.backends.cuda.lowering.tile_sizes import usual
from tilewright.backends.cuda.lowering.tiles import Chip, Choices, TileBuilder
from tilewright.ir import DType
from tilewright.lower import host
from tilewright.lower.bufferize import bufferize_grid
from tilewright.lower.buffers import Frame
from tilewright.lower.merge import merge_siblings
from tilewright.lower.nest import LOAD, Access, Nest, Term
from tilewright.lower.parts import legal_parts
from tilewright.ops import elementwise as ew
from tilewright.ops.matmul import MATMUL
from tilewright.ops.reduce import SUM
from tilewright.schedule import fuse
from tilewright.sym import Int, Var, VarKind

FUSIONS = fuse.Policy(prologues=True, siblings=True, most_repeats=64)
_SMALL_ELEMENTS = 8192
_LEAST_TRIPS = 4
_LEAST_REUSE = 256
"""An operand is worth an aligned copy if each element meets this many of the other."""
_ROW_BYTES = 128


def reshape_nests(program: host.HostProgram, chip: Chip, *, aligns: bool) -> host.HostProgram:
    frame = replace(program.frame, slots=[*program.frame.slots])
    body = _each_launch(program.body, lambda launch: [launch._replace(nest=_products(launch.nest))])
    program = merge_siblings(program._replace(body=body), lambda nest: _stays_whole(nest, chip))
    body = program.body
    if aligns:
        body = _each_launch(body, lambda launch: _aligned(launch, frame), on_host=True)
    return program._replace(frame=frame, body=_gather_small_loops(body))


def in_memory(grid: host.Grid, chip: Chip) -> list[host.Statement]:
    """A grid whose tiles do not fit on the chip, with its values in global memory."""
    body = bufferize_grid(grid, functools.partial(fuse.fuse, policy=FUSIONS))
    return reshape_nests(host.HostProgram((), (), Frame(), body, {}), chip, aligns=False).body


def _each_launch(
    body: Sequence[host.Statement],
    change: Callable[[host.Compute], Sequence[host.Statement]],
    *,
    on_host: bool = False,
) -> list[host.Statement]:
    new: list[host.Statement] = []
    for statement in body:
        if isinstance(statement, host.Compute):
            new += change(statement)
        elif on_host and isinstance(statement, host.For) and statement.frame:
            new.append(statement)
        else:
            new.append(
                host.with_blocks(statement, lambda b: _each_launch(b, change, on_host=on_host))
            )
    return new


def _products(nest: Nest) -> Nest:
    """Sums of products that reuse both factors are matmuls, whatever computes the factors."""
    sums = [term for term in nest.terms if term.reduces]
    if (
        len(nest.reduced) != 1
        or nest.reduced[0] in nest.out.axes
        or all(t.op is MATMUL for t in sums)
    ):
        return nest
    pairs = {term: term.args if term.op is MATMUL else _factors(term) for term in sums}
    sides = {tuple(nest.axes[factor] for factor in pair) for pair in pairs.values()}
    (own, *others), reduced = sides, {*nest.reduced}
    is_nested = any(t.reduces for pair in pairs.values() for x in pair for t in x.walk())
    if (
        others
        or is_nested
        or not own
        or not (own[0] - own[1] - reduced and own[1] - own[0] - reduced)
    ):
        return nest
    return nest.replacing({term: Term(MATMUL, term.dtype, pair) for term, pair in pairs.items()})


def _factors(term: Term) -> tuple[Term, ...]:
    (product,) = term.args
    if term.op is not SUM or product.op is not ew.MUL or product.dtype.bits < 32:
        return ()

    def unwidened(x: Term) -> Term:
        source = x.args[0].dtype if x.op is ew.CAST else x.dtype
        is_exact = source.bits < x.dtype.bits and source.is_float == x.dtype.is_float
        return x.args[0] if is_exact and source is not DType.bool else x

    return tuple(map(unwidened, product.args))


def _aligned(launch: host.Compute, frame: Frame) -> list[host.Statement]:
    """Pads the rows of a matmul's operands to whole lines, so that wide copies can load them. With
    open sizes, each call decides whether that is needed and worth it."""
    nest = launch.nest
    operands = dict.fromkeys(x for t in nest.terms if t.op is MATMUL for x in t.args)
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
        changes[term], order = Term(LOAD, term.dtype, access=place), axes[::-1]
        copy = Nest(tuple(nest.extents[axis] for axis in order), (), term, place)
        copy = copy.with_strides(lambda own, order=order: tuple(own[axis] for axis in order))  # type: ignore[misc]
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
    return not isinstance(statement, host.Grid) and not getattr(statement, "frame", None)


def default_parts(nest: Nest, chip: Chip) -> int:
    """Splits a long reduction whose tiles would leave most of the chip idle."""
    tiling = NestTiler(TileBuilder(chip), Choices()).tiling(nest)
    blocks, trips = usual(tiling.count), usual(tiling.tiles(nest.reduced[0]))
    most = min(2 * chip.units // blocks, trips // _LEAST_TRIPS) if 2 * blocks <= chip.units else 1
    return max(parts for parts in legal_parts(nest) if parts == 1 or 4 <= parts <= most)


def _stays_whole(nest: Nest, chip: Chip) -> bool:
    return default_parts(nest.coalesced(), chip) == 1
