"""Substitutes variables in one rank's program, and folds the checks and fills that this settles."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.distributed.mesh import inner_axes
from tilewright.ir import LOOP, READ_INDEX, REQUIRE, Node, Value
from tilewright.ir.rewrite import Substituter
from tilewright.layout import varying_axes
from tilewright.ops.generate import FILL
from tilewright.sym import Var


class RankSubstituter(Substituter):
    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        if node.op in (LOOP, READ_INDEX):  # its range may use a variable that goes
            var = node.attrs["var"]
            self.bindings[var] = Var(
                var.name,
                self.changed(var.lo),
                self.changed(var.hi),
                var.kind,
                multiple_of=var.multiple_of,
                follows=frozenset(inner_axes(varying_axes([var]))),
            )
        regions = [*map(self.region, node.regions)]
        attrs = self.attrs_of(node)
        if node.op is REQUIRE and attrs["condition"] == 1:
            return ()
        if node.op is FILL and node.result.type.dtype.is_float and type(attrs["value"]) is int:
            attrs["value"] = float(attrs["value"])
        return self.clone(node, operands, attrs, regions)
