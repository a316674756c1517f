"""Where one tile of a nest lies: along each loop, and in each buffer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from tilewright import sym
from tilewright.backends.cuda.lowering.tile_sizes import usual
from tilewright.backends.cuda.lowering.tiles import TileBuilder
from tilewright.backends.cuda.lowering.tilings import NestTiling
from tilewright.ir import DType, TensorType
from tilewright.lower.buffers import Guard, View
from tilewright.lower.nest import (
    Access,
)
from tilewright.sym import Int, Var, VarKind


class TilePlace:
    def __init__(self, b: TileBuilder, tiling: NestTiling, based: Callable[[View], View]) -> None:
        """`based` moves a view to the block's own part of its buffer."""
        self.b, self.based = b, based
        self.tiling, self.nest, self.sizes = tiling, tiling.nest, tiling.sizes
        spans = tiling.spans[:2] if tiling.product else [range(len(self.sizes))]
        self.dims = [a for span in spans for a in span if tiling.product or self.sizes[a] > 1]
        """The loop along each axis of a tile."""
        self.starts: dict[int, Int] = dict.fromkeys((*self.nest.reduced, *self.nest.dealt), 0)

    def start(self, axis: int, name: str, kind: VarKind) -> Var:
        size = self.sizes[axis]
        last = sym.floordiv(self.nest.extents[axis] - 1, size) * size
        self.starts[axis] = var = Var(name, 0, last, kind, multiple_of=size)
        return var

    def places(self, axes: Sequence[int], number: Int) -> dict[int, Int]:
        """The position of a tile along each of these loops, from its number among them."""
        places: dict[int, Int] = {}
        for axis in reversed(axes):
            tiles = self.tiling.tiles(axis)
            places[axis], number = sym.mod(number, tiles), sym.floordiv(number, tiles)
        return places

    def locate(self, number: Int, group: int) -> None:
        """Blocks that run together take `group` rows of a product's tiles."""
        tiles, product = self.tiling.tiles, self.tiling.product or ()
        own = [*(a for a in self.nest.kept if a not in (*product, *self.nest.dealt)), *product]
        places = self.places(own, number)
        if self.nest.dealt:
            self.part = Var("part", 0, self.nest.parts - 1, VarKind.COORDINATE)
            self.b.let(self.part, sym.floordiv(number, sym.product(map(tiles, own))))
        if product and min(map(usual, map(tiles, product))) > group:
            rows, columns = product
            first = sym.floordiv(places[rows], group) * group
            inside = sym.mod(places[rows], group) * tiles(columns) + places[columns]
            height = sym.minimum(group, tiles(rows) - first)
            places[rows] = first + sym.mod(inside, height)
            places[columns] = sym.floordiv(inside, height)
        self.place_tile(places)

    def place_tile(self, places: Mapping[int, Int]) -> None:
        names = dict(zip(self.tiling.product or (), ("row", "column"), strict=False))
        for axis in sorted(places):
            if self.tiling.tiles(axis) == 1:
                self.starts[axis] = 0
            else:
                var = self.start(axis, names.get(axis, "start"), VarKind.COORDINATE)
                self.b.let(var, places[axis] * self.sizes[axis])

    def type(self, dtype: DType, axes: frozenset[int], dims: Sequence[int]) -> TensorType:
        def extent(axis: int) -> Int:
            return sym.minimum(self.sizes[axis], self.nest.extents[axis] - self.starts[axis])

        shape = tuple(self.sizes[axis] if axis in axes else 1 for axis in dims)
        return TensorType(dtype, shape, tuple(extent(axis) if axis in axes else 1 for axis in dims))

    def place(self, access: Access, dims: Sequence[int]) -> tuple[Int, tuple[Int, ...]]:
        strides = [0 if stride is None else stride for stride in access.strides]
        moves = (self.starts[axis] * strides[axis] for axis in access.axes)
        return sum(moves, access.offset), tuple(strides[axis] for axis in dims)

    def view(self, access: Access, dims: Sequence[int]) -> View:
        assert access.buffer is not None
        return self.based(View(access.buffer, access.dtype, *self.place(access, dims)))

    def guards(self, access: Access, dims: Sequence[int]) -> tuple[Guard, ...]:
        return tuple(Guard(*self.place(index, dims), limit) for index, limit in access.guards)
