"""Copies nodes with some variables replaced by expressions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright import sym
from tilewright.distributed.mesh import inner_axes
from tilewright.ir import LOOP, READ_INDEX, REQUIRE, Builder, Node, TensorType, Value
from tilewright.ir.rewrite import Rewriter
from tilewright.layout import varying_axes
from tilewright.ops.generate import FILL
from tilewright.sym import Int, Var


class Substituter(Rewriter):
    def __init__(self, b: Builder, bindings: Mapping[Var, Int]) -> None:
        super().__init__()
        self.b = b
        self.bindings = dict(bindings)

    def changed(self, item: Any) -> Any:
        if isinstance(item, sym.Sym):
            return sym.substitute(item, self.bindings)
        if isinstance(item, TensorType):
            return self.retype(item)
        if isinstance(item, tuple):
            return getattr(item, "_make", tuple)(map(self.changed, item))
        return item

    def retype(self, type: TensorType) -> TensorType:
        layout = replace(type.layout, blocks=self.changed(type.layout.blocks))
        return replace(type, extents=self.changed(type.extents), layout=layout)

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
        attrs = {key: self.changed(item) for key, item in node.attrs.items()}
        if node.op is REQUIRE and attrs["condition"] == 1:
            return ()
        if node.op is FILL and node.result.type.dtype.is_float and type(attrs["value"]) is int:
            attrs["value"] = float(attrs["value"])
        regions = [self.region(region) for region in node.regions]
        self.b.span = node.span
        types = [self.retype(result.type) for result in node.results]
        return self.b.append(node.op, operands, attrs, types, regions).results
