"""Moves a reshape that stands between elementwise ops and a matmul to before those ops.

`reshape(cast(w) * scale)`, with one scale for each group of weights, becomes
`cast(reshape(w)) * reshape(expand(scale))`, all of which the matmul can compute as it reads.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir import Function, Node, Region, Value
from tilewright.ir.rewrite import Rewriter
from tilewright.ops import views
from tilewright.ops.elementwise import CAST, Elementwise
from tilewright.ops.matmul import MATMUL
from tilewright.ops.reshape import stretch

_DEEPEST = 8


def expose_prologues(function: Function) -> Function:
    """It leaves the old ops for `simplify` to remove."""
    return _Exposer().run(function)


def _feeds_on(value: Value, region: Region) -> Node | None:
    """The reshape that a matmul reads, after any transposes and casts."""
    while value in region.defined and value.node and value.node.op in (views.PERMUTE, CAST):
        value = value.node.operands[0]
    node = value.node if value in region.defined else None
    if node is None or node.op is not views.RESHAPE:
        return None
    merges = all(
        len(sources) <= 2 and len(targets) <= 1 for sources, targets in node.attrs["groups"]
    )
    return node if merges else None


class _Exposer(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.reshapes: set[Node | None] = set()

    def nodes(self, region: Region) -> None:
        operands = (x for node in region.nodes if node.op is MATMUL for x in node.operands)
        self.reshapes.update(_feeds_on(operand, region) for operand in operands)
        super().nodes(region)

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        if node in self.reshapes and self.is_movable(node.operands[0], node):
            return [self.reshaped(node.operands[0], node, _DEEPEST)]
        return super().rewrite(node, operands)

    def is_movable(self, value: Value, reshape: Node) -> bool:
        node = value.node
        if node is None or not isinstance(node.op, Elementwise) or node.op.is_costly:
            return False
        is_private = self.old_region.is_private(value)
        return is_private and value.type.extents == reshape.operands[0].type.extents

    def reshaped(self, old: Value, reshape: Node, depth: int) -> Value:
        b, node = self.b, old.node
        if node and depth and self.is_movable(old, reshape):
            operands = [self.reshaped(operand, reshape, depth - 1) for operand in node.operands]
            return b.emit(node.op, *operands, **node.attrs)
        (value,) = self.lookup([old])
        return b.emit(views.RESHAPE, stretch(b, value, reshape.operands[0].type), **reshape.attrs)
