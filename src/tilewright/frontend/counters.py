"""Drops the bounds checks of writes whose offset is a counter that a loop carries.

A write at an offset read from data is checked, and one at a loop's index is clipped. A carried
counter is a scalar tensor as data is, so only a taint analysis after the trace tells them apart.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from tilewright import sym
from tilewright.ir import CALL, Function, Node, Storage, Value
from tilewright.ir.graph import reachable
from tilewright.ir.rewrite import Rewriter
from tilewright.sym import Var


def drop_counter_checks(function: Function) -> Function:
    if not any("if_data" in node.attrs for node in function.walk()):
        return function
    return _Dropper(_from_data(function)).run(function)


def _from_data(function: Function) -> set[Value | Var]:
    """The values and variables that depend on a tensor in memory."""
    feeds: dict[Value | Var, list[Value | Var]] = defaultdict(list)
    roots: list[Value | Var] = [*function.body.params]
    for node in function.walk():
        made: list[Value | Var] = [*node.results, *sym.free_vars([node.attrs.get("var")])]
        regions = [node.attrs["callee"].body] if node.op is CALL else node.regions
        for var in node.variables:
            feeds[var] += made
        for operand in () if regions else node.operands:
            feeds[operand] += made
        for region in regions:
            pairs = [*zip(node.operands, region.params, strict=True)]
            pairs += zip(region.results, node.results, strict=True)
            if node.op is not CALL and region.params:
                pairs += zip(node.results, region.params, strict=True)
                pairs += zip(node.operands, node.results, strict=True)
            for source, target in pairs:
                feeds[source].append(target)
        roots += (x for x in node.results if x.type.rank or x.type.storage is not Storage.umat)
    return reachable(roots, feeds.__getitem__)


class _Dropper(Rewriter):
    def __init__(self, from_data: set[Value | Var]) -> None:
        super().__init__()
        self.from_data = from_data
        self.callees: dict[Function, Function] = {}

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        attrs = dict(node.attrs)
        if node.op is CALL:
            if (callee := attrs["callee"]) not in self.callees:
                self.callees[callee] = self.run(callee)
            attrs["callee"] = self.callees[callee]
        elif "if_data" not in attrs:
            return super().rewrite(node, operands)
        elif self.from_data.isdisjoint(attrs.pop("if_data")):
            return ()
        return self.clone(node, operands, attrs)
