"""Rewrites a convolution's nest as the steps of Winograd's method."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright import sym
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.matmul.weights import in_panels
from tilewright.backends.cpu.winograd.layer import Layer, find_layer
from tilewright.backends.cpu.winograd.transforms import (
    FILTERS,
    IMAGE,
    POINTS,
    SUMS,
    TAPS,
    Grid,
    transformed,
)
from tilewright.ir import DType, Op
from tilewright.lower import host
from tilewright.lower.buffers import Frame
from tilewright.lower.kernels import show_extents, site_identity
from tilewright.lower.nest import CONSTANT, LOAD, Access, Nest, Term
from tilewright.ops import elementwise as ew
from tilewright.schedule.decisions import Decisions, Picker
from tilewright.sym import Int, Var, VarKind

_F32 = DType.f32
_BLOCK_TILES = 48
_SUM = Op("sum")
"""Stands in an epilogue for what the convolution sums."""


def use_winograd(
    program: host.HostProgram, decisions: Decisions, isa: Isa, threads: int
) -> host.HostProgram:
    """The site `winograd` chooses the tile. A width of 1 leaves the convolution as it is."""
    preparation = [*program.preparation]

    def change(compute: host.Compute, frame: Frame) -> Sequence[host.Statement]:
        if (layer := find_layer(compute.nest)) is None:
            return [compute]

        def define(pick: Picker) -> list[int]:
            *others, last = layer.best_sides(isa)
            if (width := pick.option("width", last, [1, *POINTS])) == 1:
                return []
            return [*(pick.option("height", side, [*POINTS]) for side in others), width]

        title = f"{compute.summary} over {show_extents(layer.nest)}"
        if not (sides := decisions.decide("winograd", site_identity(layer.nest), title, define)):
            return [compute]
        writer = _Writer(layer, compute, sides, isa)
        filters, weights = writer.filters()
        work = writer.in_blocks(weights, frame, threads)
        if layer.has_fixed_filters:
            preparation.append(filters)
            return work
        assert weights.buffer is not None
        frame.slots.append(weights.buffer)
        return [filters, *work]

    return host.with_computes(program, change)._replace(preparation=preparation)


def _stored(grid: Grid, place: Callable[[tuple[int, ...]], Access]) -> tuple[Term, Access]:
    """The root and the `out` of a nest that stores them all."""
    stores = [(grid[at], place(at)) for at in sorted(grid)]
    nest = Nest((), (), *stores[0]).storing(stores)
    return nest.root, nest.out


def _shifted(access: Access, moves: Mapping[int, Int]) -> Access:
    return access._replace(offset=access.offset + sum(access.step(x) * n for x, n in moves.items()))


@dataclass
class _Writer:
    layer: Layer
    compute: host.Compute
    sides: Sequence[int]
    isa: Isa

    def __post_init__(self) -> None:
        layer = self.layer
        self.side = dict(zip(layer.taps, self.sides, strict=True))
        self.points = [*itertools.product(*(range(m + TAPS - 1) for m in self.sides))]
        self.inputs, self.outputs = layer.channels
        self.tiles = {
            x: sym.ceildiv(layer.nest.extents[x], self.side.get(x, 1)) for x in layer.rows
        }

    def part(self, nest: Nest, summary: str) -> host.Compute:
        why = "it is a step of Winograd's convolution"
        return self.compute._replace(nest=nest, summary=summary, boundary=why)

    def filters(self) -> tuple[host.Compute, Access]:
        """What transforms them, and where they are along the loops of `products`."""
        layer, nest = self.layer, self.layer.nest
        is_slim = sym.proves_le(self.outputs, 2 * self.isa.lanes)
        width = self.isa.lanes * (2 if is_slim else self.isa.tile_vectors)
        panels = in_panels(
            _F32, (len(self.points), 1, self.outputs, self.inputs), (0,), 2, 3, width
        )
        assert panels.buffer is not None
        panels.buffer.is_constant = layer.has_fixed_filters
        own, grid = replace(nest, root=layer.filters, reduced=(), slides=False), {}
        for at in itertools.product(range(TAPS), repeat=len(self.sides)):
            moves = dict(zip(layer.taps.values(), at, strict=True))
            tap = own.with_accesses(functools.partial(_shifted, moves=moves))
            grid[at] = tap.with_loops([layer.inputs, layer.outputs]).root.cast(_F32)
        target = Nest((), (), Term(CONSTANT, _F32), panels).with_strides(lambda x: (x[3], x[2]))

        def place(at: tuple[int, ...]) -> Access:
            return target.out._replace(offset=self.points.index(at) * panels.step(0))

        stores = _stored(transformed(grid, self.sides, FILTERS), place)
        return self.part(Nest((self.inputs, self.outputs), (), *stores), "winograd_filters"), panels

    def in_blocks(self, weights: Access, frame: Frame, threads: int) -> list[host.Statement]:
        """A block has some trips of one loop, one of each outside it, and all of those inside."""
        rows, usual = self.layer.rows, self.layer.usual_tiles(self.sides)
        wanted = max(_BLOCK_TILES, math.prod(self.layer.usual_channels) // 1024)
        if math.prod(usual) < 2 * threads * wanted and not sym.free_vars(self.tiles.values()):
            return [*self.steps(weights, frame, dict.fromkeys(rows, 0), self.tiles, self.tiles)]
        cut = next(at for at in range(len(rows)) if math.prod(usual[at + 1 :]) <= wanted)
        most = wanted // math.prod(usual[cut + 1 :])
        size = min(range(most, most // 2, -1), key=lambda n: -(-usual[cut] // n) * n)
        starts: dict[int, Int] = dict.fromkeys(rows, 0)
        counts, room, loops = dict(self.tiles), dict(self.tiles), []
        for axis, step in zip(rows, [*[1] * cut, size], strict=False):
            trips = sym.ceildiv(self.tiles[axis], step)
            var = Var("block", 0, sym.maximum(0, trips - 1), VarKind.LOOP)
            starts[axis], room[axis] = var * step, step
            is_even = sym.is_multiple(self.tiles[axis], step)
            counts[axis] = step if is_even else sym.minimum(step, self.tiles[axis] - var * step)
            loops.append((var, trips))
        own = Frame()
        body: list[host.Statement] = [*self.steps(weights, own, starts, counts, room)]
        for var, trips in reversed(loops):
            body = [host.For(var, 0, trips, 1, body, True, own if var is loops[0][0] else None)]
        return body

    def steps(
        self,
        weights: Access,
        frame: Frame,
        starts: Mapping[int, Int],
        counts: Mapping[int, Int],
        room: Mapping[int, Int],
    ) -> list[host.Compute]:
        """For `counts` tiles from `starts` along each of the rows' loops, of `room` at most."""
        layer, rows, extents = self.layer, self.layer.rows, [*counts.values()]

        def planes(channels: Int) -> tuple[Callable[[tuple[int, ...]], Access], Int]:
            pitch = sym.product(room.values()) * channels + 16  # apart in the cache's sets
            buffer = frame.reserve(4 * len(self.points) * pitch)
            strides = (*(sym.product(extents[at + 1 :]) * channels for at in range(len(rows))), 1)
            return lambda at: Access(buffer, _F32, self.points.index(at) * pitch, strides), pitch

        def at_tiles(root: Term, at: tuple[int, ...], channels: int, is_image: bool) -> Nest:
            """The terms at one place in each tile. Nothing past the last window is touched."""
            moves, nest = (
                dict(zip(self.side, at, strict=True)),
                replace(layer.nest, root=root, reduced=()),
            )

            def moved(access: Access) -> Access:
                guards = [*access.guards]
                for axis, move in moves.items() if access.buffer else ():
                    limit = nest.extents[axis] + (TAPS - 1) * is_image
                    is_inside = sym.proves_le(
                        (self.tiles[axis] - 1) * self.side[axis] + move + 1, limit
                    )
                    if axis in access.axes and not is_inside:
                        steps = tuple(
                            self.side[axis] if x == axis else None for x in range(len(nest.extents))
                        )
                        guards.append(
                            (
                                Access(
                                    None, DType.i64, starts[axis] * self.side[axis] + move, steps
                                ),
                                limit,
                            )
                        )
                first = {x: n * self.side.get(x, 1) + moves.get(x, 0) for x, n in starts.items()}
                strides = (
                    n if n is None else n * self.side.get(x, 1)
                    for x, n in enumerate(access.strides)
                )
                return _shifted(access, first)._replace(
                    strides=tuple(strides), guards=tuple(guards)
                )

            return nest.with_accesses(moved).with_loops([*rows, channels])

        (images, image_pitch), (sums, sum_pitch) = planes(self.inputs), planes(self.outputs)
        image = layer.image.cast(_F32)
        grid = {at: at_tiles(image, at, layer.inputs, True).root for at in self.points}
        first = Nest(
            (*extents, self.inputs), (), *_stored(transformed(grid, self.sides, IMAGE), images)
        )

        left = images(self.points[0])._replace(strides=(image_pitch, self.inputs, None, 1))
        out = sums(self.points[0])._replace(strides=(sum_pitch, self.outputs, 1, None))
        factors = tuple(Term(LOAD, _F32, access=x) for x in (left, weights))
        total = replace(layer.total, args=(Term(ew.MUL, _F32, factors),))
        sizes = (len(self.points), sym.product(extents), self.outputs, self.inputs)
        products = Nest(sizes, (3,), total, out, from_matrices=True)

        grid = {at: Term(LOAD, _F32, access=sums(at)) for at in self.points}
        hole = Term(_SUM, _F32)
        epilogue, ends = layer.nest.replacing({layer.total: hole}).root, {}
        for at, term in transformed(grid, self.sides, SUMS).items():
            end = at_tiles(epilogue, at, layer.outputs, False)
            ends[at] = end.replacing({x: term for x in end.terms if x.op is _SUM})
        stores = _stored({at: end.root for at, end in ends.items()}, lambda at: ends[at].out)
        last = self.compute._replace(nest=Nest((*extents, self.outputs), (), *stores))
        return [self.part(first, "winograd_image"), self.part(products, "matmul"), last]
