"""Lets a gather take its computed index in the index's own shape, so that the two fuse.

A gather by an index of several axes is written as one by a vector, between two reshapes, and a
reshape needs its operand in memory.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir import Function, Node, Value
from tilewright.ir.control import is_parallel
from tilewright.ir.rewrite import Rewriter
from tilewright.ops import views
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.gather import GATHER, IndexCheck


def unflatten_gathers(function: Function) -> Function:
    """It leaves the old ops for `simplify` to remove."""
    has_gather = any(node.op is GATHER for node in function.walk())
    return _Unflattener().run(function) if has_gather else function


class _Unflattener(Rewriter):
    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        if is_parallel(node):  # a tile is gathered by a vector
            return self.copier.rewrite(node, operands)
        gather = operands[0].node if node.op is views.RESHAPE else None
        flat = gather.operands[1].node if gather and gather.op is GATHER else None
        index = flat.operands[0] if flat and flat.op is views.RESHAPE else None
        maker = index.node.op if index and index.node else None
        if (
            gather
            and index
            and isinstance(maker, Elementwise)
            and not isinstance(maker, IndexCheck)
        ):
            (type,) = GATHER.infer([gather.operands[0].type, index.type], gather.attrs)
            if type.extents == node.result.type.extents:
                found = self.b.emit(GATHER, gather.operands[0], index, **gather.attrs)
                return [views.window(self.b, found, node.result.type)]
        return super().rewrite(node, operands)
