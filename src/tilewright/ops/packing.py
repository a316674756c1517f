"""Padding, and packing into tiles. Each op is one `unfold` or one `fold`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.ir import Attrs, Builder, Evaluate, Node, TensorType, Value, Work
from tilewright.ir.numerics import convert
from tilewright.lazy import Array, np
from tilewright.ops import blocks, shapes, specs
from tilewright.ops.composite import Composite
from tilewright.ops.generate import literal
from tilewright.ops.unfold import FOLD, UNFOLD, Walk
from tilewright.sym import Int


class Tiling(NamedTuple):
    """A packed tensor has an outer axis for each axis, in the order of `outer`, and then one of
    `tiles[i]` elements for each axis `inner[i]`."""

    tiles: tuple[Int, ...]
    inner: tuple[int, ...]
    outer: tuple[int, ...]

    def tile(self, dim: int) -> Int:
        return self.tiles[self.inner.index(dim)] if dim in self.inner else 1

    def packed(self, sizes: Sequence[Int]) -> tuple[Int, ...]:
        return (*(sym.ceildiv(sizes[dim], self.tile(dim)) for dim in self.outer), *self.tiles)

    def covered(self, sizes: Sequence[Int]) -> tuple[Int, ...]:
        """The sizes, rounded up to whole tiles."""
        return tuple(sym.ceildiv(n, self.tile(dim)) * self.tile(dim) for dim, n in enumerate(sizes))

    @property
    def walks(self) -> list[Walk]:
        return [*(Walk(dim, self.tile(dim)) for dim in self.outer), *map(Walk, self.inner)]

    @property
    def order(self) -> list[int]:
        """Where each packed axis is, among each axis's outer and inner parts in turn."""
        return [*(2 * dim for dim in self.outer), *(2 * dim + 1 for dim in self.inner)]


def _padded(x: Array, before: Sequence[int], shape: Sequence[int], node: Node) -> Array:
    result = np.full(shape, convert(node.attrs["fill"], node.result.type.dtype))
    result[tuple(slice(at, at + n) for at, n in zip(before, x.shape, strict=True))] = x
    return result


class _Pad(Composite):
    """`before` and `after` elements of `fill` around each axis."""

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        (type,) = operands
        for dim, widths in enumerate(zip(attrs["before"], attrs["after"], strict=True)):
            capacity, extent = (size + sum(widths) for size in shapes.axis_of(type, dim))
            type = type.resized(
                dim, capacity if sym.is_static(capacity) else sym.static_bound(extent), extent
            )
        return (type,)

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        before, shape = node.attrs["before"], node.result.type.extents
        return _padded(operands[0], [*map(number, before)], [*map(number, shape)], node)

    def expand(self, b: Builder, operands: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        (x,) = operands
        (type,) = self.infer([x.type], attrs)
        starts = [-width for width in attrs["before"]]
        return [UNFOLD(b, x, type, [*map(Walk, range(type.rank))], starts, attrs["fill"])]


class _Pack(Composite):
    """The operand in the tiles of `tiling`, those at the edges completed with `fill`."""

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        (type,), tiling = operands, attrs["tiling"]
        shape, extents = tiling.packed(type.shape), tiling.packed(type.extents)
        layout = type.layout.moved(tiling.outer.index)
        return (replace(type, shape=shape, extents=extents, layout=layout),)

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        (x,), tiling = operands, node.attrs["tiling"]
        whole = _padded(x, [0] * x.ndim, [*map(number, tiling.covered(x.shape))], node)
        tiles = [number(tiling.tile(dim)) for dim in range(x.ndim)]
        parts = [
            size for n, tile in zip(whole.shape, tiles, strict=True) for size in (n // tile, tile)
        ]
        untiled = [at for at in range(len(parts)) if at not in tiling.order]
        packed = whole.reshape(parts).transpose(tiling.order + untiled)
        return packed.reshape(packed.shape[: len(tiling.order)])

    def expand(self, b: Builder, operands: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        (x,) = operands
        (type,) = self.infer([x.type], attrs)
        return [UNFOLD(b, x, type, attrs["tiling"].walks, fill=attrs["fill"])]


class _Unpack(Composite):
    """The tensor of `extents` that the operand holds in the tiles of `tiling`."""

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        (type,), tiling, extents = operands, attrs["tiling"], attrs["extents"]
        layout = type.layout.moved(lambda at: tiling.walks[at].dim)
        shape = tuple(map(sym.static_bound, extents))
        return (replace(type, shape=shape, extents=extents, layout=layout),)

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        tiling, extents = node.attrs["tiling"], node.attrs["extents"]
        whole = operands[0].transpose(np.argsort(tiling.order))
        whole = whole.reshape([*map(number, tiling.covered(extents))])
        return whole[tuple(slice(number(extent)) for extent in extents)]

    def work(self, node: Node) -> Work:
        return Work(reads=(node.result.type,), writes=(node.result.type,))

    def expand(self, b: Builder, operands: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        (x,) = operands
        (type,) = self.infer([x.type], attrs)
        return [FOLD(b, x, type, attrs["tiling"].walks)]


PAD = _Pad("pad")
PACK = _Pack("pack")
UNPACK = _Unpack("unpack")


def pad(b: Builder, x: Value, widths: Sequence[Sequence[Int]], value: float = 0) -> Value:
    """`widths` has a pair for each axis: the elements to add before it and after it."""
    x = blocks.settle(b, specs.tensor(x, "pad"))
    pairs = [specs.listed(pair) for pair in specs.listed(widths)]
    if [*map(len, pairs)] != [2] * x.type.rank:
        raise ProgramError(
            f"`pad` needs one pair of widths for each of the {x.type.rank} axes",
            help="write `tf.pad(x, ((before, after), ...))`, with `(0, 0)` for an axis that stays",
        )
    before, after = (
        tuple(_at_least(b, 0, pair[end], "a width") for pair in pairs) for end in (0, 1)
    )
    if set(before + after) <= {0}:
        return x
    return b.emit(PAD, x, before=before, after=after, fill=literal(value, x.type.dtype))


def _at_least(b: Builder, least: int, value: Any, what: str) -> Int:
    size = specs.size(value)
    message = f"{what} must be at least {least}, and is {{}}"
    b.require(sym.less_equal(least, size), message, size, help="to shorten an axis, slice it")
    return sym.maximum(least, size)


def pack(
    b: Builder,
    x: Value,
    inner_tiles: Sequence[Int],
    inner_dims: Sequence[int] | None = None,
    outer_perm: Sequence[int] | None = None,
    padding_value: float = 0,
) -> Value:
    """Cuts `inner_dims`, by default the last axes, into tiles, which become the last axes."""
    x = blocks.settle(b, specs.tensor(x, "pack"))
    tiling = _tiling(b, x.type.rank, specs.listed(inner_tiles), inner_dims, outer_perm)
    return b.emit(PACK, x, tiling=tiling, fill=literal(padding_value, x.type.dtype))


def unpack(
    b: Builder,
    x: Value,
    shape: Sequence[Int],
    inner_dims: Sequence[int] | None = None,
    outer_perm: Sequence[int] | None = None,
) -> Value:
    """Undoes `pack` of a tensor of `shape`. The tiles are the axes of `x` beyond its rank."""
    x = blocks.settle(b, specs.tensor(x, "unpack"))
    extents = tuple(sym.maximum(0, specs.size(size)) for size in specs.listed(shape))
    tiling = _tiling(b, len(extents), x.type.extents[len(extents) :], inner_dims, outer_perm)
    for at, (needed, held) in enumerate(zip(tiling.packed(extents), x.type.extents, strict=True)):
        b.require(
            sym.equal(needed, held),
            f"axis {at} of a packed tensor of this shape has {{}} elements, and this one has {{}}",
            needed,
            held,
            help="give `unpack` the shape, `inner_dims` and `outer_perm` that `pack` had",
        )
    return b.emit(UNPACK, x, tiling=tiling, extents=extents)


def _tiling(b: Builder, rank: int, tiles: Sequence[Any], inner: object, outer: object) -> Tiling:
    if not 1 <= len(tiles) <= rank:
        raise ProgramError(
            f"a tensor of rank {rank} cannot be tiled along {len(tiles)} axes",
            help="tile at least one axis, and each at most once",
        )
    tiling = Tiling(
        tuple(_at_least(b, 1, tile, "a tile") for tile in tiles),
        tuple(range(rank - len(tiles), rank)) if inner is None else specs.dimensions(inner, rank),
        tuple(range(rank)) if outer is None else specs.dimensions(outer, rank),
    )
    if len(tiling.inner) != len(tiles) or len(tiling.outer) != rank:
        raise ProgramError(
            f"`inner_dims` must list {len(tiles)} axes, and `outer_perm` {rank}",
            help="give an axis for each tile, and every axis once in `outer_perm`",
        )
    if not all(map(sym.is_static, tiling.tiles)):
        raise ProgramError(
            "the size of a tile cannot change during a call",
            help="use integers, or sizes made of DimVars",
        )
    return tiling
