"""The base of passes: copies a function node by node, through a method that a pass overrides."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.ir.builder import Builder
from tilewright.ir.nodes import Attrs, Function, Node, Region, Value
from tilewright.ir.types import TensorType
from tilewright.sym import Int, Sym, Var, substitute


class Rewriter:
    def __init__(self) -> None:
        self.b = Builder()
        self.new: dict[Value, Value] = {}
        """What each old value has become. A value that is missing stands for itself."""
        self.old_region = Region((), (), ())
        """The one whose nodes are being visited."""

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
        outer, self.old_region = self.old_region, region
        for node in region.nodes:
            self.visit(node)
        self.old_region = outer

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
        return self.clone(node, operands, node.attrs, [*map(self.region, node.regions)])

    def clone(
        self, node: Node, operands: Sequence[Value], attrs: Attrs, regions: Sequence[Region] = ()
    ) -> tuple[Value, ...]:
        """Emits the node's op, with its result types."""
        types = [self.retype(result.type) for result in node.results]
        return self.b.append(node.op, operands, attrs, types, regions).results

    def keep_carries(self, node: Node, kept: Sequence[int], attrs: Attrs) -> None:
        """Visits a loop or a branch, with only the carries at these positions."""

        def pick(values: Sequence[Value]) -> tuple[Value, ...]:
            return tuple(values[at] for at in kept)

        regions = [
            self.region(Region(pick(r.params), r.nodes, pick(r.results))) for r in node.regions
        ]
        self.b.span = node.span
        types = [result.type for result in pick(node.results)]
        copy = self.b.append(node.op, self.lookup(pick(node.operands)), attrs, types, regions)
        for old, new in zip(pick(node.results), copy.results, strict=True):
            new.name, self.new[old] = old.name, new

    @property
    def copier(self) -> Rewriter:
        """Copies into the same place, for the nodes that this pass leaves as they are."""
        copier = Rewriter()
        copier.b, copier.new = self.b, self.new
        return copier

    def retype(self, type: TensorType) -> TensorType:
        return type


class Substituter(Rewriter):
    """Copies nodes into `b`, with some variables replaced by expressions."""

    def __init__(self, b: Builder, bindings: Mapping[Var, Int]) -> None:
        super().__init__()
        self.b = b
        self.bindings = dict(bindings)

    def changed(self, item: Any) -> Any:
        if isinstance(item, Sym):
            return substitute(item, self.bindings)
        if isinstance(item, TensorType):
            return self.retype(item)
        if isinstance(item, tuple):
            return getattr(item, "_make", tuple)(map(self.changed, item))
        return item

    def attrs_of(self, node: Node) -> dict[str, Any]:
        return {key: self.changed(item) for key, item in node.attrs.items()}

    def retype(self, type: TensorType) -> TensorType:
        layout = replace(type.layout, blocks=self.changed(type.layout.blocks))
        return replace(type, extents=self.changed(type.extents), layout=layout)

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        if (var := node.attrs.get("var")) is not None and var not in self.bindings:
            lo, hi = self.changed((var.lo, var.hi))
            if (lo, hi) != (var.lo, var.hi):
                more = {"multiple_of": var.multiple_of, "follows": var.follows}
                self.bindings[var] = Var(var.name, lo, hi, var.kind, **more)
        regions = [*map(self.region, node.regions)]  # first, for what a loop's `until` mentions
        return self.clone(node, operands, self.attrs_of(node), regions)
