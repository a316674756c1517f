"""The base of the passes that build one device's program."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.distributed.mesh import inner_axes, on_device, with_layout_of
from tilewright.ir import Node, Op, TensorType, Value
from tilewright.ir.rewrite import Rewriter
from tilewright.ops.generate import EMPTY
from tilewright.ops.views import WINDOW
from tilewright.sym import Int


class Emitter(Rewriter):
    """Every value is a device's own, so types say only what varies inside a device."""

    def emit(self, op: Op, *operands: Value, **attrs: Any) -> Value:
        node = self.b.append(op, operands, attrs, op.infer([x.type for x in operands], attrs))
        varies = inner_axes(node.axes) - op.merges(attrs)
        layout = replace(on_device(node.result.type.layout), varies=varies)
        node.result.type = replace(node.result.type, layout=layout)
        return node.result

    def empty(self, type: TensorType) -> Value:
        return self.emit(EMPTY, type=type)

    def window(self, x: Value, like: TensorType, starts: Sequence[Int] | None = None) -> Value:
        starts = tuple(starts or (0,) * like.rank)
        if (x.type.shape, x.type.extents) == (like.shape, like.extents) and set(starts) <= {0}:
            return x
        steps = (1,) * like.rank
        return self.emit(
            WINDOW, x, starts=starts, steps=steps, shape=like.shape, extents=like.extents
        )

    def resized(
        self, node: Node, operands: Sequence[Value], types: Sequence[TensorType], **changes: Any
    ) -> list[Value]:
        """The op of `node` on parts of its operands. `types` are those of the results' parts."""
        attrs = node.attrs_for(types[0]) | changes
        inferred = node.op.infer([x.type for x in operands], attrs)
        placed = [*map(with_layout_of, inferred, types)]
        return [*map(self.window, self.b.append(node.op, operands, attrs, placed).results, types)]
