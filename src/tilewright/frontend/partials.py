"""A partial sum stays partial through linear ops. Before any other, an all-reduce finishes it."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir import Attrs, Builder, Op, Value
from tilewright.ops.reshard import RESHARD
from tilewright.ops.slicing import INSERT


def needs_whole(op: Op, operands: Sequence[Value], attrs: Attrs) -> list[int]:
    """The positions of the operands that are partial, and that this op cannot take as terms."""
    partial = [at for at, operand in enumerate(operands) if operand.type.layout.partial]
    if op is INSERT:  # its result has the type of its target, partial or not
        return [at for at in partial if at > 0]
    return [at for at in partial if at not in op.linear_with(partial[0], attrs)]


def finished(b: Builder, x: Value) -> Value:
    type = x.type
    if not type.layout.partial:
        return x
    return b.emit(RESHARD, x, shape=type.shape, splits=type.layout.splits, storage=type.storage)
