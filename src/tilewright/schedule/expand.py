"""Leaves only primitives: no placement, composite op or 4-bit integer, and checks on gathers."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir import Function, Node, Region, TensorType, Value
from tilewright.ir.rewrite import Rewriter
from tilewright.ops import elementwise as ew
from tilewright.ops import views
from tilewright.ops.bits import NIBBLE, cast_in_byte
from tilewright.ops.composite import Composite
from tilewright.ops.gather import CHECK_READ, GATHER, checked
from tilewright.ops.generate import Generator
from tilewright.ops.reduce import Reduction
from tilewright.ops.reshard import RESHARD
from tilewright.ops.scatter import SCATTER, Scatter
from tilewright.schedule.ranges import prove_ranges

_PLACEMENT_ATTRS = ("block", "copies", "shared", "masks", "local")


def expand(function: Function) -> Function:
    return prove_ranges(_Expander().run(function))


class _Expander(Rewriter):
    def retype(self, type: TensorType) -> TensorType:
        return TensorType(type.dtype.held, type.shape, type.extents)

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        results = [*self.expanded(node, operands)]
        for at in node.op.positions:
            extent = operands[0].type.extents[node.attrs["dim"]]
            results[at] = self.b.emit(CHECK_READ, results[at], extent=extent, holds=True)
        return results

    def expanded(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        b, op = self.b, node.op
        if node.regions:
            return super().rewrite(node, operands)
        if isinstance(op, Composite):
            with b.region() as scope:
                parts: Region = scope.close(op.expand(b, operands, node.attrs))
            return self.splice(parts, ())
        if op is RESHARD:
            marks = {"resident": True} if "resident" in node.attrs else {}
            return [views.window(b, operands[0], node.result.type, None, None, **marks)]
        if op is ew.CAST and node.result.type.dtype.is_packed:
            with b.region() as scope:
                parts = scope.close([cast_in_byte(b, operands[0], node.result.type.dtype)])
            return self.splice(parts, ())
        if op is ew.CAST and operands[0].type.dtype is node.result.type.dtype:
            return operands
        if isinstance(op, Reduction) and all(map(operands[0].type.is_unit, node.attrs["dims"])):
            return [op.over(b, operands[0], node.attrs["dims"])]
        if op is GATHER and not node.attrs.get("in_range"):
            with b.region() as scope:
                index = checked(b, operands[1], operands[0].type.extents[node.attrs["dim"]])
            operands[1:] = self.splice(scope.close([index]), ())
        if op is SCATTER:
            return [Scatter.of(node, operands)._replace(shared=frozenset(), copies=()).emit(b)]
        attrs = {key: value for key, value in node.attrs.items() if key not in _PLACEMENT_ATTRS}
        types = [self.retype(result.type) for result in node.results]
        if isinstance(op, Generator):
            attrs["type"] = types[0]
        if op is NIBBLE:
            attrs["dtype"] = types[0].dtype
        return b.append(op, operands, attrs, types).results
