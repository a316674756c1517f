"""Moves each view of a whole tensor out to where that tensor is made.

Otherwise its cotangent would be zeroed, and then added to the tensor's, in each trip of a loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.ir import Node, Region, Value
from tilewright.ir.rewrite import Rewriter
from tilewright.ops.views import PERMUTE, RESHAPE


class ViewHoister(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.depths: dict[Value, int] = {}
        """Of the scope that defines each new value."""

    def splice(self, region: Region, args: Sequence[Value]) -> list[Value]:
        self.depths.update(dict.fromkeys(args, len(self.b.scopes) - 1))
        return super().splice(region, args)

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        b, depth = self.b, len(self.b.scopes) - 1
        if node.op in (PERMUTE, RESHAPE) and self.depths[operands[0]] < depth and _is_whole(node):
            depth, type = self.depths[operands[0]], node.result.type
            type = replace(type, layout=replace(type.layout, varies=operands[0].type.varies))
            with b.resume(b.scopes[depth]):
                results: Sequence[Value] = b.append(node.op, operands, node.attrs, [type]).results
        else:
            results = super().rewrite(node, operands)
        self.depths.update(dict.fromkeys(results, depth))
        return results


def _is_whole(view: Node) -> bool:
    keeps_all = view.result.type.elements == view.operands[0].type.elements
    return keeps_all and all(map(sym.is_static, view.variables))
