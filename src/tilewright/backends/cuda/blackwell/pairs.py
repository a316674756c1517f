"""Lets two blocks multiply as one. Each has its own rows and half of the right operand, and the
first issues the products of both. That halves what either loads and reads of that operand."""

from __future__ import annotations

from tilewright import sym
from tilewright.backends.cuda.architectures import TENSOR_LANES
from tilewright.backends.cuda.blackwell.tensor_memory import TensorMemory
from tilewright.backends.cuda.layouts import transposed_from
from tilewright.backends.cuda.lowering.tiles import LET, TileProgram
from tilewright.backends.cuda.tma.clusters import varying_in_cluster
from tilewright.backends.cuda.tma.feed import TmaLoad
from tilewright.backends.cuda.tma.tensor_maps import TmaBox
from tilewright.ir import Node, Region, Value
from tilewright.sym import Int, Var, VarKind

_GRAIN = 32
"""Of the columns."""


def paired(program: TileProgram, memory: TensorMemory) -> tuple[TileProgram, set[Var]]:
    """The program with its blocks in pairs, and the variables that differ within one; if it can
    have no pairs, none. Two blocks are neighbours, or one row of the grid apart."""
    if memory.gate or memory.is_ring_read or memory.issuers != [False]:
        return program, set()
    lets = (node.attrs["var"] for node in program.body.nodes if node.op is LET)
    for gap in sorted({1, *(sym.upper_bound(var) // var.multiple_of + 1 for var in lets)}):
        if isinstance(program.count, int) and program.count % (2 * gap) == 0:
            own = _renumbered(program, gap) if gap > 1 else program
            if (apart := varying_in_cluster(own, memory.fed)) and _halve(memory, apart):
                return own, apart
    return program, set()


def _renumbered(program: TileProgram, gap: int) -> TileProgram:
    block = Var("paired", 0, program.count - 1, VarKind.COORDINATE)
    row = 2 * sym.floordiv(block, 2 * gap) + sym.mod(block, 2)
    value = row * gap + sym.mod(sym.floordiv(block, 2), gap)
    let = Node(LET, (), {"var": program.block, "value": value}, ())
    return program._replace(block=block, body=Region((), (let, *program.body.nodes), ()))


def _halve(memory: TensorMemory, apart: set[Var]) -> bool:
    """The right operands, if all are common to a pair and can be cut."""
    layouts, halves = memory.layouts, dict[Value, bool]()
    loads = {load.value: load for each in memory.fed.values() for load in each}
    lefts = {layouts.sources[node, 0] for node in memory.products}
    for node in memory.products:
        last, own = node.result.type.rank - 1, layouts.products[node].result
        right, (dim,) = transposed_from(node.operands[1], [last])
        if right not in loads or right in lefts or own.cover(last - 1) < TENSOR_LANES:
            return False
        load = loads[right]
        is_across = load.view.strides[dim] == 1
        is_common = sym.free_vars(load.box.coordinates).isdisjoint(apart)
        is_alike = halves.setdefault(right, is_across) == is_across
        if not (is_common and is_alike and _has_halves(load, own.cover(last), is_across)):
            return False
    which = memory.code.indices.own("(int)(blockIdx.x % 2)", 1)
    for each in memory.fed.values():
        each[:] = (_half(x, halves[x.value], which) if x.value in halves else x for x in each)
    memory.code.loads.multicast.update(x.node for x in halves)
    memory.blocks = 2
    return True


def _has_halves(load: TmaLoad, columns: int, is_across: bool) -> bool:
    """With `is_across`, the product's columns lie along the rows of the tile."""
    tile, map = load.tile, load.box.map
    if columns % _GRAIN or not map.box[1] == load.box.rows == tile.rows or max(map.steps) > 1:
        return False
    if not is_across:
        return tile.rows == columns
    return tile.pitch == columns * map.itemsize and tile.pitch // 2 % tile.panel == 0


def _half(load: TmaLoad, is_across: bool, which: Int) -> TmaLoad:
    tile, view, (map, (column, row, *others), _) = load.tile, load.view, load.box
    if is_across:
        tile.pitch //= 2
        column += which * (tile.pitch // map.itemsize)
        view = view._replace(strides=tuple(sym.ceildiv(x, 2) for x in view.strides))
    else:
        tile.rows //= 2
        row += which * tile.rows
        map = map._replace(box=(map.box[0], tile.rows, *map.box[2:]))
    return load._replace(view=view, box=TmaBox(map, (column, row, *others)))
