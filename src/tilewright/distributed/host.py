"""The ops of a host program, beside loops, branches and views.

Every collective moves boxes. A device holds one box of a tensor and wants another; from each device
of its group it gets what the two have in common. So shards may be uneven or empty.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence

from tilewright.ir import Attrs, Node, Op, TensorType
from tilewright.ops.generate import EMPTY


class Kind(enum.StrEnum):
    ALL_GATHER = "all_gather"
    ALL_TO_ALL = "all_to_all"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_REDUCE = "all_reduce"


class _Update(Op):
    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        return (operands[0],)


COLLECTIVE = _Update("collective")
"""The first operand, with the box of `size` elements from `wanted` written at `offsets`. The second
operand is the box from `held`. The group is the devices along `axes`, and `combine` is the
reduction that merges what several of them send for one element."""

START = _Update("start")
"""Begins a collective. Its result may be carried, and only `wait` reads it."""

WAIT = _Update("wait")
"""Its operand, once every collective that writes it has ended."""

COMMUNICATING = (COLLECTIVE, START, WAIT)


def communicates(node: Node) -> bool:
    inner = (child for region in node.regions for child in region.walk())
    return node.op in COMMUNICATING or any(child.op in COMMUNICATING for child in inner)


def fills_new_tensor(node: Node) -> bool:
    """Whether it is a collective whose result is the wanted box and nothing else."""
    if node.op is not COLLECTIVE or node.attrs["size"] != node.result.type.extents:
        return False
    source = node.operands[0].node
    return source is not None and source.op is EMPTY
