"""Winograd's F(m, 3): a convolution by 3 taps at stride 1 as fewer, batched matmuls.

Along each of one or two axes, `m` results come from `m + 2` products in place of `3 m`. The image
and the filters are evaluated at `m + 2` points (Toom-Cook), a matmul for each point sums over the
channels, and the results are interpolated and fed to the convolution's epilogue. A large image goes
in blocks, whose transforms stay in one core's cache.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

from tilewright import sym
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.matmul.weights import Panels, in_panels
from tilewright.ir import DType, Op
from tilewright.lower import host
from tilewright.lower.buffers import Frame
from tilewright.lower.contraction import by_stride, find_contraction
from tilewright.lower.kernels import show_extents, site_identity
from tilewright.lower.nest import AFTER, CONSTANT, LOAD, STORE, Access, Nest, Term
from tilewright.ops import elementwise as ew
from tilewright.schedule.decisions import Decisions
from tilewright.sym import Int, Var, VarKind

_TAPS, _F32 = 3, DType.f32
_POINTS = {2: (0, 1, -1), 3: (0, 1, -1, 2), 4: (0, 0.625, -0.625, 1.5, -1.5)}
"""For each `m`, beside infinity. Those for 4 lose fewer bits than the integers do."""
_LEAST_CHANNELS = 32
_USUAL_SIDE, _BLOCK_TILES = 64, 48
_SUM = Op("sum")
"""Stands in an epilogue for what the convolution sums."""
_Grid = dict[tuple[int, ...], Term]
_Matrix = Sequence[Sequence[Fraction]]


@functools.cache
def _matrices(m: int) -> tuple[_Matrix, _Matrix, _Matrix]:
    """The transforms of the image, of the filters and of the products."""
    points = [*map(Fraction, _POINTS[m])]

    def with_roots(roots: Sequence[Fraction]) -> list[Fraction]:
        factors = [Fraction(1)]
        for root in roots:
            factors = [a - root * b for a, b in zip([0, *factors], [*factors, 0], strict=True)]
        return factors + [Fraction(0)] * (m + 2 - len(factors))

    def powers(count: int) -> list[list[Fraction]]:
        at_infinity = [Fraction(n == count - 1) for n in range(count)]
        return [*([point**n for n in range(count)] for point in points), at_infinity]

    others = [[x for x in points if x != point] for point in points]
    scales = [math.prod(p - x for x in own) for p, own in zip(points, others, strict=True)]
    filters = [[x / n for x in row] for row, n in zip(powers(_TAPS), [*scales, 1], strict=True)]
    return [*map(with_roots, [*others, points])], filters, [*zip(*powers(m), strict=True)]


def _transformed(grid: _Grid, matrix: _Matrix) -> _Grid:
    """`matrix` applied along each axis."""
    for axis in range(len(next(iter(grid)))):
        lines: dict[tuple[int, ...], list[Term]] = {}
        for at, term in sorted(grid.items()):
            lines.setdefault(at[:axis] + at[axis + 1 :], []).append(term)
        grid = {
            (*rest[:axis], n, *rest[axis:]): term
            for rest, line in lines.items()
            for n, term in enumerate(_applied(matrix, line))
        }
    return grid


def _applied(matrix: _Matrix, line: Sequence[Term]) -> list[Term]:
    """Opposite points share their even and their odd part, or their sum and their difference."""

    @functools.cache
    def combined(pairs: tuple[tuple[Fraction, Term], ...]) -> Term:
        total = None
        for factor, x in sorted(pairs, key=lambda pair: pair[0] != 1):
            if factor != 1 and (factor != -1 or total is None):
                x = Term(ew.MUL, _F32, (x, Term(CONSTANT, _F32, value=float(factor))))
            total = (
                x if total is None else Term(ew.SUB if factor == -1 else ew.ADD, _F32, (total, x))
            )
        assert total is not None
        return total

    def row_of(row: Sequence[Fraction]) -> Term:
        pairs = [(factor, x) for factor, x in zip(row, line, strict=True) if factor]
        even, odd = (tuple((f, x) for f, x in pairs if line.index(x) % 2 == n) for n in (0, 1))
        mirrors = [[sign * f * (-1) ** n for n, f in enumerate(row)] for sign in (1, -1)]
        if even and odd and any(list(other) in mirrors for other in matrix):
            parts = [(1 if own[-1][0] > 0 else -1, own) for own in (even, odd)]
            halves = (
                (Fraction(s), combined(tuple((s * f, x) for f, x in own))) for s, own in parts
            )
            return combined(tuple(halves))
        merged: list[tuple[Fraction, Term]] = []
        for factor, x in pairs:
            if merged[-1:] and abs(merged[-1][0]) == abs(factor) and line.index(x) % 2 == 0:
                own, y = merged.pop()
                factor, x = own, combined(((Fraction(1), y), (factor / own, x)))
            merged.append((factor, x))
        return combined(tuple(merged))

    return [*map(row_of, matrix)]


class _Layer(NamedTuple):
    """A convolution's terms, and the role of each of its loops."""

    nest: Nest
    total: Term
    image: Term
    filters: Term
    taps: Mapping[int, int]
    """The loop of the taps, for each loop of the windows that has 3."""
    rows: Sequence[int]
    """The batch and the windows, from the outermost in."""
    inputs: int
    outputs: int


def _layer(nest: Nest) -> _Layer | None:
    found = find_contraction(nest) if nest.slides and len(nest.reductions) == 1 else None
    if not found or found.batch or len(found.columns) != 1 or not found.rows:
        return None
    ((total, (image, filters)),) = found.factors.items()
    access, (outputs,) = image.access, found.columns
    if (
        image.op is not LOAD
        or access is None
        or image.value
        or {image.dtype, filters.dtype} != {_F32}
    ):
        return None
    if any(x.check or (x.op is LOAD and x.args) for x in nest.terms) or any(
        x.jumps for x in nest.accesses
    ):
        return None
    *slid, inputs = by_stride(access, found.depth)
    places = (access, *(index for index, _ in access.guards))
    taps = {
        row: tap
        for tap, row in itertools.product(slid, found.rows)
        if nest.extents[tap] == _TAPS and all(x.step(tap) == x.step(row) for x in places)
    }
    sizes = [nest.extents[axis] for axis in (inputs, outputs)]
    is_wide = all(isinstance(size, int) and size >= _LEAST_CHANNELS for size in sizes)
    is_last = access.step(inputs) == nest.out.step(outputs) == 1
    if not (
        is_wide and is_last and 0 < len(slid) == len(taps) <= 2 and {*taps.values()} == {*slid}
    ):
        return None
    return _Layer(
        nest, total, image, filters, taps, by_stride(nest.out, found.rows), inputs, outputs
    )


def _usual(layer: _Layer, axis: int, m: int) -> int:
    """The tiles along one of the rows' loops."""
    extent = layer.nest.extents[axis]
    size = (
        extent
        if isinstance(extent, int)
        else min(sym.upper_bound(extent), _USUAL_SIDE if axis in layer.taps else 1)
    )
    return max(1, -(-size // m) if axis in layer.taps else size)


def _is_constant(term: Term) -> bool:
    accesses = [x.access for x in term.walk() if x.access]
    is_fixed = not sym.free_vars([[x.offset, x.strides] for x in accesses])
    return is_fixed and all(x.buffer and x.buffer.is_constant for x in accesses)


def _cycles(layer: _Layer, m: int, isa: Isa) -> float:
    """Of the products, the transforms, and the filters' way from memory. An `m` of 1 is direct."""
    inputs, outputs = (
        sym.upper_bound(layer.nest.extents[x]) for x in (layer.inputs, layer.outputs)
    )
    tiles = math.prod(_usual(layer, axis, m) for axis in layer.rows)
    points, weights = (m + _TAPS - 1) ** len(layer.taps), inputs * outputs
    each = (tiles + 2) * weights / (2 * isa.lanes) * (1 + 8 / inputs * (m > 1))
    each += tiles * (inputs + outputs) * 6 / isa.lanes * (m > 1)
    return points * (each + weights * (0.5 if _is_constant(layer.filters) else 1.5))


def use_winograd(
    program: host.HostProgram, decisions: Decisions, isa: Isa, threads: int
) -> host.HostProgram:
    """The site `winograd` chooses `m`, of which 1 leaves the convolution as it is."""
    preparation = [*program.preparation]

    def change(compute: host.Compute, frame: Frame) -> Sequence[host.Statement]:
        if (layer := _layer(compute.nest)) is None:
            return [compute]
        legal = [1, *_POINTS]
        best = min(legal, key=lambda m: _cycles(layer, m, isa) * (1 + 0.02 * m))
        title = f"{compute.summary} over {show_extents(layer.nest)}"
        m = decisions.decide(
            "winograd",
            site_identity(layer.nest),
            title,
            lambda pick: pick.option("tile", best, legal),
        )
        if m == 1:
            return [compute]
        writer = _Writer(layer, compute, m, isa)
        filters, weights = writer.filters()
        work = writer.in_blocks(weights, frame, threads)
        if _is_constant(layer.filters):
            preparation.append(filters)
            return work
        assert weights.buffer is not None
        frame.slots.append(weights.buffer)
        return [filters, *work]

    return host.with_computes(program, change)._replace(preparation=preparation)


def _stored(grid: _Grid, place: Callable[[tuple[int, ...]], Access]) -> tuple[Term, Access]:
    """The root and the `out` of a nest that stores them all."""
    *others, last = sorted(grid)
    root = grid[last]
    for at in reversed(others):
        root = Term(AFTER, root.dtype, (Term(STORE, grid[at].dtype, (grid[at],), place(at)), root))
    return root, place(last)


def _shifted(access: Access, moves: Mapping[int, Int]) -> Access:
    return access._replace(offset=access.offset + sum(access.step(x) * n for x, n in moves.items()))


@dataclass
class _Writer:
    layer: _Layer
    compute: host.Compute
    m: int
    isa: Isa

    def __post_init__(self) -> None:
        layer = self.layer
        self.slid = [axis for axis in layer.rows if axis in layer.taps]
        self.points = self.grid(self.m + _TAPS - 1)
        self.inputs, self.outputs = (
            sym.upper_bound(layer.nest.extents[x]) for x in (layer.inputs, layer.outputs)
        )
        self.tiles = {
            x: sym.ceildiv(layer.nest.extents[x], self.m if x in self.slid else 1)
            for x in layer.rows
        }

    def grid(self, side: int) -> list[tuple[int, ...]]:
        return [*itertools.product(range(side), repeat=len(self.slid))]

    def part(self, nest: Nest, summary: str) -> host.Compute:
        why = "it is a step of Winograd's convolution"
        return self.compute._replace(nest=nest, summary=summary, boundary=why)

    def filters(self) -> tuple[host.Compute, Access]:
        """What transforms them, and where they are along the loops of `products`."""
        layer, nest = self.layer, self.layer.nest
        width = self.isa.lanes * (
            2 if self.outputs <= 2 * self.isa.lanes else self.isa.tile_vectors
        )
        panels = in_panels(
            _F32, (len(self.points), 1, self.outputs, self.inputs), (0,), 2, 3, width
        )
        assert isinstance(panels.buffer, Panels)
        panels.buffer.is_constant = _is_constant(layer.filters)
        own, grid = replace(nest, root=layer.filters, reduced=(), slides=False), {}
        for at in self.grid(_TAPS):
            moves = dict(zip(map(layer.taps.__getitem__, self.slid), at, strict=True))
            tap = own.with_accesses(functools.partial(_shifted, moves=moves))
            grid[at] = tap.with_loops([layer.inputs, layer.outputs]).root
        target = Nest((), (), Term(CONSTANT, _F32), panels).with_strides(lambda x: (x[3], x[2]))

        def place(at: tuple[int, ...]) -> Access:
            return target.out._replace(offset=self.points.index(at) * panels.step(0))

        stores = _stored(_transformed(grid, _matrices(self.m)[1]), place)
        return self.part(Nest((self.inputs, self.outputs), (), *stores), "winograd_filters"), panels

    def in_blocks(self, weights: Access, frame: Frame, threads: int) -> list[host.Statement]:
        """A block has some trips of one loop, one of each outside it, and all of those inside."""
        rows, usual = self.layer.rows, [_usual(self.layer, x, self.m) for x in self.layer.rows]
        wanted = max(_BLOCK_TILES, self.inputs * self.outputs // 1024)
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

        def planes(channels: int) -> tuple[Callable[[tuple[int, ...]], Access], Int]:
            pitch = sym.product(room.values()) * channels + 16  # apart in the cache's sets
            buffer = frame.reserve(4 * len(self.points) * pitch)
            strides = (*(sym.product(extents[at + 1 :]) * channels for at in range(len(rows))), 1)
            return lambda at: Access(buffer, _F32, self.points.index(at) * pitch, strides), pitch

        def at_tiles(root: Term, at: tuple[int, ...], channels: int, is_image: bool) -> Nest:
            """The terms at one place in each tile. Nothing past the last window is touched."""
            moves, nest = (
                dict(zip(self.slid, at, strict=True)),
                replace(layer.nest, root=root, reduced=()),
            )

            def moved(access: Access) -> Access:
                guards = [*access.guards]
                for axis, move in moves.items() if access.buffer else ():
                    limit = nest.extents[axis] + (_TAPS - 1) * is_image
                    is_inside = sym.proves_le((self.tiles[axis] - 1) * self.m + move + 1, limit)
                    if axis in access.axes and not is_inside:
                        steps = tuple(
                            self.m if x == axis else None for x in range(len(nest.extents))
                        )
                        guards.append(
                            (Access(None, DType.i64, starts[axis] * self.m + move, steps), limit)
                        )
                first = {x: n * self.m + moves[x] if x in moves else n for x, n in starts.items()}
                strides = (
                    n if n is None or x not in moves else n * self.m
                    for x, n in enumerate(access.strides)
                )
                return _shifted(access, first)._replace(
                    strides=tuple(strides), guards=tuple(guards)
                )

            return nest.with_accesses(moved).with_loops([*rows, channels])

        (images, image_pitch), (sums, sum_pitch) = planes(self.inputs), planes(self.outputs)
        grid = {at: at_tiles(layer.image, at, layer.inputs, True).root for at in self.points}
        first = Nest(
            (*extents, self.inputs), (), *_stored(_transformed(grid, _matrices(self.m)[0]), images)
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
        for at, term in _transformed(grid, _matrices(self.m)[2]).items():
            end = at_tiles(epilogue, at, layer.outputs, False)
            ends[at] = end.replacing({x: term for x in end.terms if x.op is _SUM})
        stores = _stored({at: end.root for at, end in ends.items()}, lambda at: ends[at].out)
        last = self.compute._replace(nest=Nest((*extents, self.outputs), (), *stores))
        return [self.part(first, "winograd_image"), self.part(products, "matmul"), last]
