"""The op that a gradient does not pass."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir import Attrs, Builder, Evaluate, Node, TensorType, Value, Work
from tilewright.ir.indexing import AxisKind
from tilewright.lazy import Array
from tilewright.ops.composite import Composite
from tilewright.ops.generate import constant


class _StopGradient(Composite):
    is_view = True
    along = AxisKind.PARALLEL

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        return (operands[0],)

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        return operands[0]

    def work(self, node: Node) -> Work:
        return Work()

    def expand(self, b: Builder, operands: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        return operands


STOP_GRADIENT = _StopGradient("stop_gradient")


def stop_gradient(b: Builder, x: Value) -> Value:
    """`x`, which `grad` takes for a constant."""
    return b.emit(STOP_GRADIENT, constant(b, x))
