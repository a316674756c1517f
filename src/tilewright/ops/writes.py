"""The inserts by which a loop or a branch updates a tensor that it does not read."""

from __future__ import annotations

from tilewright.ir import BRANCH, LOOP, Node, Region, Value
from tilewright.ops.generate import FILL
from tilewright.ops.slicing import INSERT

OWN_WINDOWS = (
    "give each unit a window of its own, or `reshard` the tensor to `rmem` or `smem` so that each "
    "has a copy"
)
"""The remedy for units whose windows overlap."""


def is_uniform(value: Value) -> bool:
    """Whether every element is one constant."""
    while value.node and value.node.op.is_view:
        value = value.node.operands[0]
    node = value.node
    return node is not None and node.op is FILL and isinstance(node.attrs["value"], int | float)


def writes_to(node: Node, at: int) -> list[Node] | None:
    """The inserts that turn an operand into result `at`, if nothing else touches it on the way."""
    if node.op is INSERT:
        return [node]
    if node.op not in (LOOP, BRANCH):
        return None
    writes: list[Node] = []
    for region in node.regions:
        chain = _chain(region, at)
        if chain is None:
            return None
        writes += chain
    return writes


def _chain(region: Region, at: int) -> list[Node] | None:
    writes: list[Node] = []
    value = region.results[at]
    while region.use_counts[value] == 1:
        if value is region.params[at]:
            return writes
        if value.node is None or value not in region.defined:
            break
        position = value.node.results.index(value)
        step = writes_to(value.node, position)
        if step is None:
            break
        writes += step
        value = value.node.operands[position]
    return None
