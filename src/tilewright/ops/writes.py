"""The inserts and scatters by which a loop or a branch updates a tensor that it does not read."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import sym
from tilewright.ir import BRANCH, LOOP, Node, Region, Value
from tilewright.layout import MeshAxis, varying_axes
from tilewright.ops.generate import filled_with
from tilewright.ops.scatter import SCATTER
from tilewright.ops.slicing import INSERT
from tilewright.sym import VarKind

OWN_WINDOWS = (
    "give each unit a window of its own, or `reshard` the tensor to `rmem` or `smem` so that each "
    "has a copy; to sum them, use `tf.add_at`"
)
"""The remedy for units whose windows overlap."""


def is_uniform(value: Value) -> bool:
    """Whether every element is one constant."""
    return isinstance(filled_with(value.base), int | float)


def writes_to(node: Node, at: int) -> list[Node] | None:
    """The updates that turn an operand into result `at`, if nothing else touches it on the way."""
    if node.op.is_update:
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


def inserts_to(node: Node, at: int) -> list[Node]:
    """Those of `writes_to` that fill whole windows."""
    return [write for write in writes_to(node, at) or () if write.op is INSERT]


def is_placed_by_data(writes: Sequence[Node], axis: MeshAxis) -> bool:
    """Whether it is one write, for which each unit reads its own positions. The language then
    promises that the units keep apart through all the trips of a loop."""
    return len(writes) == 1 and not accumulates(writes[0]) and axis in axes_of_data(writes[0])


def axes_of_data(write: Node) -> frozenset[MeshAxis]:
    """Those along which an insert or a scatter takes its positions from data that varies."""
    data = (var for var in sym.free_vars(write.attrs["offsets"]) if var.kind is VarKind.DATA)
    return varying_axes(data).union(*(index.type.varies for index in write.operands[2:]))


def accumulates(write: Node) -> bool:
    """Whether it adds, at positions where other units may add too."""
    return write.op is SCATTER and bool(write.attrs["combine"]) and not write.attrs["unique"]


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
