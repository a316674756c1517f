"""The base of passes: copies a function node by node, through a method that a pass overrides."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Function, Node, Region, Value
from tilewright.ir.types import TensorType


class Rewriter:
    def __init__(self) -> None:
        self.b = Builder()
        self.new: dict[Value, Value] = {}
        """What each old value has become. A value that is missing stands for itself."""

    def run(self, function: Function) -> Function:
        return replace(function, body=self.region(function.body))

    def region(self, region: Region) -> Region:
        params = [Value(self.retype(param.type), param.name) for param in region.params]
        with self.b.region(params) as scope:
            return scope.close(self.splice(region, params))

    def splice(self, region: Region, args: Sequence[Value]) -> list[Value]:
        """Rewrites a region's nodes into the current scope, and gives its results."""
        self.new.update(zip(region.params, args, strict=True))
        self.nodes(region)
        return self.lookup(region.results)

    def nodes(self, region: Region) -> None:
        for node in region.nodes:
            self.visit(node)

    def visit(self, node: Node) -> None:
        self.b.span = node.span
        self.bind(node, self.rewrite(node, self.lookup(node.operands)))

    def bind(self, node: Node, results: Sequence[Value]) -> None:
        for old, new in zip(node.results, results, strict=True):
            new.name = new.name or old.name
            self.new[old] = new

    def lookup(self, values: Sequence[Value]) -> list[Value]:
        return [self.new.get(value, value) for value in values]

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        """Emits what stands for `node`. By default, a copy."""
        regions = [self.region(region) for region in node.regions]
        types = [self.retype(result.type) for result in node.results]
        return self.b.append(node.op, operands, node.attrs, types, regions).results

    @property
    def copier(self) -> Rewriter:
        """Copies into the same place, for the nodes that this pass leaves as they are."""
        copier = Rewriter()
        copier.b, copier.new = self.b, self.new
        return copier

    def retype(self, type: TensorType) -> TensorType:
        return type
