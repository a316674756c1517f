"""The implicit GEMM: a contraction with several loops along M, N or K, such as a convolution.

A side of its tile is a box of those loops: 128 rows may be 2 images of 8 × 8 windows. So every
address and every guard stays affine, and no window is ever stored. An operand's box lands in shared
memory as a plain matrix, and the sums are a box again for the epilogue.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright import sym
from tilewright.backends.cuda.lowering.tile_places import TilePlace
from tilewright.backends.cuda.lowering.tiles import BOX, SPLIT
from tilewright.backends.cuda.lowering.tilings import NestTiling
from tilewright.ir import TensorType, Value
from tilewright.lower.nest import Access, Term
from tilewright.ops.composite import repeat
from tilewright.sym import Int, VarKind
from tilewright.sym.bounds import exact_quotient


def multiply_boxes(tile: TilePlace) -> dict[Term, Value]:
    """The sums of a tile. One loop takes all the boxes along K, so its pipeline never drains."""
    b, tiling = tile.b, tile.tiling
    assert tiling.matmul is not None
    factors, (rows, columns, depth) = tiling.matmul.factors, tiling.spans
    walked = [axis for axis in tiling.sides[2] if tiling.tiles(axis) != 1]
    is_loop = walked or tiling.needs_loop(b.chip)

    def step(trip: Int, *sums: Value) -> list[Value]:
        places = tile.places(walked, trip) or ({depth[-1]: trip} if is_loop else {})
        for axis, place in places.items():
            b.let(tile.start(axis, "depth", VarKind.LOOP), place * tiling.sizes[axis])
        return [
            b.product(_box(tile, left, rows, depth), _box(tile, right, depth, columns), x.type, x)
            for (left, right), x in zip(factors.values(), sums, strict=True)
        ]

    zeros = [b.fill(0, TensorType.whole(x.dtype, tiling.tile[:2])) for x in factors]
    trips = sym.product(map(tiling.tiles, walked))
    sums = repeat(b, trips, zeros, step) if is_loop else step(0, *zeros)
    dims, box = [*rows, *columns], _sides(tiling, rows, columns)
    for total in sums:
        total.name = "total"
    return {
        term: b.add(SPLIT, [total], tile.type(term.dtype, frozenset(dims), dims), box=box)
        for term, total in zip(factors, sums, strict=True)
    }


def _sides(tiling: NestTiling, *groups: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(tiling.sizes[axis] for axis in group) for group in groups)


def _box(tile: TilePlace, load: Term, *groups: Sequence[int]) -> Value:
    access, dims = load.access, [axis for group in groups for axis in group]
    assert access is not None and access.buffer is not None
    part = tile.type(load.dtype, frozenset(dims), dims)
    guarded = {axis for index, _ in access.guards for axis in index.axes if index.step(axis) != 0}
    for dim, axis in enumerate(dims):
        if axis in guarded and axis in tile.tiling.nest.kept:  # its sums past the end are dropped
            part = part.resized(dim, part.shape[dim], part.shape[dim])
    box = _sides(tile.tiling, *groups)
    value = tile.b.add(
        BOX,
        (),
        TensorType.whole(load.dtype, [*map(math.prod, box)]),
        view=tile.view(access, dims),
        guards=tile.guards(access, dims),
        pitches=tuple(_pitch(access, index) for index, _ in access.guards),
        part=part,
        box=box,
    )
    value.name = access.buffer.name + "_tile"
    return value


def _pitch(access: Access, index: Access) -> Int | None:
    """How far the access moves for each unit of a guard's number."""
    pairs = ((access.step(axis), index.step(axis)) for axis in sorted(index.axes))
    return next((exact_quotient(*pair) for pair in pairs if pair[1] != 0), None)
