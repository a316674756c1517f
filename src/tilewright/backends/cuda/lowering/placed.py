"""The tile program of a grid that the user placed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.backends.cuda.lowering.narrow import narrow
from tilewright.backends.cuda.lowering.nest_tiles import NestTiler
from tilewright.backends.cuda.lowering.peel import peel
from tilewright.backends.cuda.lowering.sums import unmask_sums
from tilewright.backends.cuda.lowering.tiles import (
    MEET,
    Chip,
    Choices,
    TileBuilder,
    TileProgram,
    global_view,
)
from tilewright.ir import BRANCH, Attrs, DType, Node, Region, Value
from tilewright.ir.rewrite import Rewriter, Substituter
from tilewright.layout import MeshAxis
from tilewright.lower import host
from tilewright.lower.buffers import Buffer, View
from tilewright.lower.index import scattering
from tilewright.ops import elementwise as ew
from tilewright.ops import views
from tilewright.ops.generate import EMPTY, FILL, IOTA
from tilewright.ops.matmul import MATMUL
from tilewright.ops.scan import SCAN
from tilewright.ops.scatter import SCATTER, Scatter
from tilewright.ops.slicing import INSERT
from tilewright.ops.views import permute
from tilewright.schedule.grid import grid_loops
from tilewright.sym import Int, Var, VarKind
from tilewright.sym.sums import Range

_MOST_FOR_A_THREAD = 256
"""The largest tile of a grid whose units may be single threads."""


def _bind_units(b: TileBuilder, unit: Int, levels: Sequence[tuple[Var, Int]]) -> None:
    for var, size in reversed(levels):
        b.let(var, unit if var is levels[0][0] else sym.mod(unit, size))
        unit = sym.floordiv(unit, size)


def _unit_count(levels: Sequence[tuple[Var, Int]]) -> Int:
    return sym.product(sym.maximum(0, size) for _, size in levels)


def held_in_tiles(
    grid: host.Grid, chip: Chip, choices: Choices, *, reloads: bool = False
) -> TileProgram:
    """If it `reloads`, no tile is resident: each slice of one is loaded anew."""
    loops = grid_loops(grid.loop)
    levels = [(loop.attrs["var"], loop.attrs["stop"]) for loop in loops]
    block = Var("block", 0, _unit_count(levels) - 1, VarKind.COORDINATE)
    per_thread = grid.loop.attrs["tiles"] <= _MOST_FOR_A_THREAD and any(
        isinstance(var, MeshAxis) and var.level == "thread" for var, _ in levels
    )
    converter = _Converter(chip, reloads or per_thread)
    b = converter.b
    b.span = grid.loop.span
    _bind_units(b, block, levels)
    converter.unit(grid)
    return TileProgram(block, _unit_count(levels), converter.finish(), choices, per_thread)


def merged_in_clusters(
    first: host.Grid, second: host.Grid, size: int, chip: Chip, choices: Choices
) -> TileProgram:
    """The innermost loop of `first` runs over the parts that a unit of `second` merges."""
    *outer, (part, parts) = ((x.attrs["var"], x.attrs["stop"]) for x in grid_loops(first.loop))
    rank = part if size == parts else Var("rank", 0, size - 1, VarKind.COORDINATE)
    levels = [*outer, (rank, size)]
    block = Var("block", 0, _unit_count(levels) - 1, VarKind.COORDINATE)
    converter = _Converter(chip, reloads=False)
    b = converter.b
    b.span = first.loop.span
    _bind_units(b, block, levels)
    if size == parts:
        converter.unit(first)
    else:
        b.loop(Range(part, rank, parts, size), b.enclosed(converter.unit, first))
    b.append(MEET, (), {}, ())
    same = {x.attrs["var"]: var for x, (var, _) in zip(grid_loops(second.loop), outer, strict=True)}
    merge = Substituter(b, same).region(b.enclosed(converter.unit, second))
    b.append(BRANCH, (), {"condition": sym.equal(rank, 0)}, (), [merge, Region((), (), ())])
    choices = replace(choices, persistent=False, cluster=False)
    return TileProgram(block, _unit_count(levels), converter.finish(), choices, cluster=size)


class _Converter(Rewriter):
    b: TileBuilder

    def __init__(self, chip: Chip, reloads: bool) -> None:
        super().__init__()
        self.b, self.reloads = TileBuilder(chip), reloads
        self.outputs: dict[Value, View] = {}
        self.sums: dict[Node, Node] = {}
        """The matmul that each addition takes in as an accumulation."""

    def unit(self, grid: host.Grid) -> None:
        loops = grid_loops(grid.loop)
        for value, view in grid.inputs.items():
            self.new[value] = self.b.load(view, value.type)
            self.new[value].name = value.name
        # Not the loop's operands: one of them may start two outputs, or be read as an input too.
        self.outputs.update(zip(grid.loop.regions[0].params, grid.outputs, strict=True))
        for loop in loops[1:]:
            self.pass_outputs(loop)
        self.nodes(loops[-1].regions[0])

    def finish(self) -> Region:
        return unmask_sums(narrow(peel(self.b.finish())))

    def pass_outputs(self, node: Node) -> list[int]:
        """Hands each output on through a loop or a branch. Gives the other carries."""
        tiles = []
        for at, operand in enumerate(node.operands):
            if view := self.outputs.get(operand):
                carriers = (node.results[at], *(region.params[at] for region in node.regions))
                self.outputs.update(dict.fromkeys(carriers, view))
            else:
                tiles.append(at)
        return tiles

    def nodes(self, region: Region) -> None:
        for node in region.nodes:
            for term in node.operands if node.op is ew.ADD else ():
                is_own = term in region.defined and region.use_counts[term] == 1
                is_alike = term.type.dtype.bits >= 32 and term.type.same_elements(node.result.type)
                if is_own and is_alike and term.node and term.node.op is MATMUL:
                    self.sums[node] = term.node
        absorbed = set(self.sums.values())
        for node in region.nodes:
            if node not in absorbed:
                self.visit(node)

    def visit(self, node: Node) -> None:
        self.b.span = node.span
        if node.regions:
            self.keep_carries(node, self.pass_outputs(node), {**node.attrs, "prefetches": True})
        elif node.op is INSERT and (view := self.outputs.get(node.operands[0])):
            (update,) = self.lookup(node.operands[1:])
            self.b.store(update, view.shifted(node.attrs["offsets"]), update.type)
            self.outputs[node.result] = view
        elif node.op is SCATTER:
            self.outputs[node.result] = view = self.outputs[node.operands[0]]
            scatter, (update, *indices) = Scatter.of(node), self.lookup(node.operands[1:])
            along = [0 if scatter.dims[:1] == (dim,) else None for dim in range(update.type.rank)]
            indices = [permute(self.b, index, along) for index in indices]
            self.b.scatter(*scattering(scatter, view.shifted(scatter.offsets)), update, *indices)
        else:
            super().visit(node)

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        b, op, attrs = self.b, node.op, node.attrs
        if op is SCAN:
            return self.scan(operands, attrs)
        if len(node.results) != 1:
            return super().rewrite(node, operands)
        type = node.result.type
        if matmul := self.sums.get(node):
            other = operands[1 - node.operands.index(matmul.result)]
            b.span = matmul.span
            left, right = self.lookup(matmul.operands)
            return [b.product(left, right, type, other)]
        if op is MATMUL:
            return [b.cast(b.product(operands[0], operands[1], type, None), type.dtype)]
        if op in (FILL, EMPTY):
            return [b.fill(attrs.get("value", 0), type)]
        if op is IOTA:
            wide = replace(type, dtype=DType.i64)
            return [b.cast(b.ramp(attrs["start"], [attrs["step"]], wide), type.dtype)]
        if "resident" in attrs and (self.reloads or not global_view(operands[0])):
            return [views.window(b, operands[0], type)]
        return [b.emit(op, *operands, **attrs)]

    def scan(self, operands: list[Value], attrs: Attrs) -> list[Value]:
        """That of a tile runs forwards, in the dtypes that it combines."""
        b, dim = self.b, attrs["dim"]

        def turned(x: Value) -> Value:
            starts = [n - 1 if at == dim else 0 for at, n in enumerate(x.type.extents)]
            steps = [-1 if at == dim else 1 for at in range(x.type.rank)]
            return views.window(b, x, x.type, starts, steps) if attrs["reverse"] else x

        wide = map(b.cast, map(turned, operands), attrs["combine"].dtypes)
        results = b.emit_all(SCAN, *wide, dim=dim, combine=attrs["combine"])
        return [turned(b.cast(y, x.type.dtype)) for x, y in zip(operands, results, strict=True)]


def held_in_memory(
    loop: host.For, chip: Chip, choices: Choices
) -> tuple[TileProgram, dict[Buffer, Int]]:
    """For a grid with values too large for tiles. Each block works through them a tile at a time,
    and keeps them in memory of its own; the second result gives the bytes of that memory."""
    assert loop.frame is not None
    loops = loop.levels
    levels = [(level.var, level.stop) for level in loops]
    units = _unit_count(levels)
    count = sym.minimum(sym.static_bound(units), 2 * chip.units if loop.is_parallel else 1)
    block = Var("block", 0, count - 1, VarKind.COORDINATE)
    sizes = {slot: sym.ceildiv(sym.maximum(0, *slot.sizes), 16) for slot in loop.frame.slots}
    b = TileBuilder(chip)
    tiler = NestTiler(b, choices, {slot: block * size for slot, size in sizes.items()})
    unit = Var("unit", 0, units - 1, VarKind.LOOP)
    with b.region() as scope:
        _bind_units(b, unit, levels)
        tiler.statements(loops[-1].body)
    b.loop(Range(unit, block, units, count), scope.close(()))
    note = "a value is too large for a tile, so each block keeps its values in global memory"
    program = TileProgram(block, count, b.finish(), choices, notes=(note,) * bool(sizes))
    return program, {slot: count * size * 16 for slot, size in sizes.items()}
