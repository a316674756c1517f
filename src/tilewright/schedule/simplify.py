"""Computes each expression once, but gives each user of a constant or of an index's check a copy of
its own to fuse."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Sequence

from tilewright.ir import PRINT, Function, Node, Region, Value
from tilewright.ir.rewrite import Rewriter
from tilewright.ops.collectives import START, WAIT
from tilewright.ops.gather import IndexCheck
from tilewright.ops.generate import EMPTY, FILL, IOTA, Generator
from tilewright.ops.views import PERMUTE
from tilewright.schedule.prune import prune


def simplify(function: Function) -> Function:
    return _ConstantSinker().run(prune(_Merger().run(function)))


class _Merger(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.known: ChainMap[Hashable, Sequence[Value]] = ChainMap()

    def nodes(self, region: Region) -> None:
        self.known = self.known.new_child()
        super().nodes(region)
        self.known = self.known.parents

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        is_private = "slides" in node.attrs
        if (
            is_private
            or node.regions
            or node.op.is_update
            or node.op in (EMPTY, START, WAIT, PRINT)
        ):
            return super().rewrite(node, operands)
        source = operands[0].node if node.op.is_view else None
        if source and source.op is FILL:
            return [self.b.emit(FILL, type=node.result.type, value=source.attrs["value"])]
        # A float is keyed by its text, which tells 0.0 from -0.0.
        attrs = tuple((k, repr(v) if isinstance(v, float) else v) for k, v in node.attrs.items())
        key = (node.op, *operands, attrs)
        if key not in self.known:
            self.known[key] = super().rewrite(node, operands)
        return self.known[key]


def _is_constant(node: Node) -> bool:
    if node.op is PERMUTE:
        source = node.operands[0].node
        return source is not None and source.op is IOTA
    return isinstance(node.op, Generator | IndexCheck)


class _ConstantSinker(Rewriter):
    def visit(self, node: Node) -> None:
        if not _is_constant(node):
            super().visit(node)

    def lookup(self, values: Sequence[Value]) -> list[Value]:
        return [
            self.copy(v.node) if v.node and _is_constant(v.node) else self.new[v] for v in values
        ]

    def copy(self, node: Node) -> Value:
        operands = self.lookup(node.operands)
        copy = self.b.append(node.op, operands, node.attrs, [node.result.type])
        copy.span, copy.result.name = node.span, node.result.name
        return copy.result
