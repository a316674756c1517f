"""The base of the passes that build one device's program."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.distributed.mesh import inner_axes, on_device, with_layout_of
from tilewright.ir import Builder, Node, Op, TensorType, Value
from tilewright.ir.rewrite import Rewriter
from tilewright.ops.generate import EMPTY
from tilewright.ops.views import window


class _DeviceBuilder(Builder):
    """Every value is a device's own, so types say only what varies inside a device."""

    def emit(self, op: Op, *operands: Value, **attrs: Any) -> Value:
        node = self.append(op, operands, attrs, op.infer([x.type for x in operands], attrs))
        varies = inner_axes(node.axes) - op.merges(attrs)
        layout = replace(on_device(node.result.type.layout), varies=varies)
        node.result.type = replace(node.result.type, layout=layout)
        return node.result


class Emitter(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.b = _DeviceBuilder()
        self.emit = self.b.emit

    def empty(self, type: TensorType) -> Value:
        return self.emit(EMPTY, type=type)

    def resized(
        self, node: Node, operands: Sequence[Value], types: Sequence[TensorType], **changes: Any
    ) -> list[Value]:
        """The op of `node` on parts of its operands. `types` are those of the results' parts."""
        attrs = node.attrs_for(types[0]) | changes
        inferred = node.op.infer([x.type for x in operands], attrs)
        placed = self.b.append(node.op, operands, attrs, [*map(with_layout_of, inferred, types)])
        return [window(self.b, x, type) for x, type in zip(placed.results, types, strict=True)]
