"""Three ways to multiply matrices whose sizes no tile divides.

`pack` copies both operands into whole tiles, multiplies those, and unpacks the result. `pad` rounds
the operands up to whole tiles, and slices the result. `mask` leaves the matmul as it is, so that
the back end clips its tiles at the edges.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright import sym
from tilewright.ir import Function, Node, Value
from tilewright.ir.rewrite import Rewriter
from tilewright.ops import views
from tilewright.ops.elementwise import ADD
from tilewright.ops.generate import FILL
from tilewright.ops.matmul import MATMUL
from tilewright.ops.packing import PACK, UNPACK, Tiling, pad
from tilewright.schedule.inline import inline

STRATEGIES = ("mask", "pack", "pad")
_TILE = (128, 256)


def apply_strategy(function: Function, strategy: str | None) -> Function:
    """Rewrites each matmul that the program has not placed. It runs before any other pass.

    The default is `mask`: the other two do the same products and more, and add three dispatches
    that each move a whole matrix.
    """
    if strategy in (None, "mask"):
        return function
    return _Tiler(strategy == "pack").run(inline(function))


class _Whole(NamedTuple):
    """A product in whole tiles, and what turns such a tensor into the ragged one."""

    value: Value
    trim: Callable[[Value], Value]


def _is_unplaced_matrix_product(node: Node) -> bool:
    if node.op is not MATMUL:
        return False
    result = node.result.type
    types = (result, *(operand.type for operand in node.operands))
    return all(type == type.unplaced() for type in types) and 1 not in result.shape[-2:]


def has_unplaced_product(function: Function) -> bool:
    """Whether the strategy matters to it."""
    return any(map(_is_unplaced_matrix_product, function.walk()))


class _Tiler(Rewriter):
    def __init__(self, packs: bool) -> None:
        super().__init__()
        self.product = self.packed if packs else self.padded
        self.wholes: dict[Value, _Whole] = {}

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        whole = self.initialized(node, operands) if node.op is ADD else None
        if _is_unplaced_matrix_product(node):
            whole = self.product(node, *operands)
        if whole is None:
            return super().rewrite(node, operands)
        result = whole.trim(whole.value)
        self.wholes[result] = whole
        return [result]

    def initialized(self, node: Node, operands: list[Value]) -> _Whole | None:
        """A constant that a product is added to becomes a constant of whole tiles."""
        for product, start in (operands, operands[::-1]):
            whole = self.wholes.get(product)
            if whole and start.node and start.node.op is FILL and product.type == node.result.type:
                fill = self.b.emit(FILL, type=whole.value.type, value=start.node.attrs["value"])
                return whole._replace(value=self.b.emit(ADD, fill, whole.value))
        return None

    def padded(self, node: Node, left: Value, right: Value) -> _Whole:
        def rounded(x: Value, dim: int, tile: int) -> Value:
            widths = [(0, 0)] * x.type.rank
            extent = x.type.extents[dim]
            return pad(self.b, x, [*widths[:dim], (0, sym.mod(-extent, tile)), *widths[dim:][1:]])

        operands = rounded(left, -2, _TILE[0]), rounded(right, -1, _TILE[1])
        product = self.b.emit(MATMUL, *operands, dtype=node.attrs["dtype"])
        return _Whole(product, lambda whole: views.window(self.b, whole, node.result.type))

    def packed(self, node: Node, left: Value, right: Value) -> _Whole:
        """Bands of rows times bands of columns, each with the whole depth: a batch of tiles."""
        b, result = self.b, node.result.type

        def bands(x: Value, dim: int, tile: int, order: Sequence[int | None]) -> Value:
            *batch, first, second = range(x.type.rank)
            cut, depth = (first, second) if dim == -2 else (second, first)
            tiling = Tiling((tile,), (cut,), (*batch, cut, depth))
            places = (None if at is None else first + at for at in order)
            return views.permute(b, b.emit(PACK, x, tiling=tiling, fill=0), [*batch, *places])

        def unpack(whole: Value) -> Value:
            dims = tuple(range(result.rank))
            tiling = Tiling(_TILE, dims[-2:], dims)
            return views.window(
                b, b.emit(UNPACK, whole, tiling=tiling, extents=result.extents), result
            )

        rows = bands(left, -2, _TILE[0], (0, None, 2, 1))
        columns = bands(right, -1, _TILE[1], (None, 0, 1, 2))
        return _Whole(b.emit(MATMUL, rows, columns, dtype=node.attrs["dtype"]), unpack)
