"""Removes the nodes and carries that no result and no run-time check depends on."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from tilewright.ir import BRANCH, LOOP, READ_INDEX, Function, Node, Region
from tilewright.ir.graph import reachable
from tilewright.ir.rewrite import Rewriter
from tilewright.sym import Var


def prune(function: Function) -> Function:
    return replace(function, body=_Pruner(_live(function.body)).region(function.body))


def _live(body: Region) -> set[object]:
    needs: dict[object, list[object]] = defaultdict(list)
    roots: list[object] = [*body.results]

    def scan(region: Region, parent: Node | None) -> None:
        for node in region.nodes:
            needs[node] += [parent, *node.variables]
            if node.op is READ_INDEX:
                var: Var = node.attrs["var"]
                needs[var].append(node)
            elif node.op.has_effect:
                roots.append(node)
            if node.op not in (LOOP, BRANCH):
                needs[node] += node.operands
            for at, result in enumerate(node.results):
                needs[result].append(node)
                for inner in node.regions:
                    needs[result] += [node.operands[at], inner.results[at]]
                    needs[inner.params[at]].append(result)
            for inner in node.regions:
                scan(inner, node)

    scan(body, None)
    return reachable(roots, needs.__getitem__)


class _Pruner(Rewriter):
    def __init__(self, live: set[object]) -> None:
        super().__init__()
        self.live = live

    def visit(self, node: Node) -> None:
        if node not in self.live:
            return
        if not node.regions:
            super().visit(node)
            return
        kept = [at for at, result in enumerate(node.results) if result in self.live]
        self.keep_carries(node, kept, node.attrs)
