"""An op of PyTorch's that has no translation. It can be priced, and not run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from tilewright.errors import ProgramError, Span
from tilewright.ir import Attrs, Builder, Evaluate, Node, TensorType, Value, Work
from tilewright.lazy import Array
from tilewright.ops.composite import Composite


class Opaque(Composite):
    """Its `cost` is a `Work` with no reads or writes: it reads each operand and writes each
    result once."""

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        return tuple(attrs["types"])

    def work(self, node: Node) -> Work:
        cost: Work = node.attrs["cost"]
        moved = super().work(node)
        return cost._replace(reads=moved.reads, writes=moved.writes)

    def evaluate(self, node: Node, operands: Sequence[Array], number: Evaluate) -> NoReturn:
        self._refuse(node.attrs, node.span)

    def expand(self, b: Builder, operands: Sequence[Value], attrs: Attrs) -> NoReturn:
        self._refuse(attrs, b.span)

    def _refuse(self, attrs: Attrs, span: Span | None) -> NoReturn:
        raise ProgramError(
            f"`{self.name}` can be analyzed, but not run: {attrs['reason']}",
            span=span,
            help='use `torch.compile(model, backend="tilewright")`, which leaves it to PyTorch',
        )
