"""The ops by which devices exchange their shards.

Every collective moves boxes. A device holds one box of a tensor and wants another; from each device
of its group it gets what the two have in common. So shards may be uneven or empty.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.ir import Attrs, Node, Op, TensorType
from tilewright.ir.work import RingTraffic, Work
from tilewright.layout import MeshAxis
from tilewright.ops.generate import EMPTY
from tilewright.sym import Int, Var


class CollectiveKind(enum.StrEnum):
    ALL_GATHER = "all_gather"
    ALL_TO_ALL = "all_to_all"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_REDUCE = "all_reduce"

    @property
    def passes(self) -> int:
        """How often its data goes round the ring of its group."""
        return 2 if self is CollectiveKind.ALL_REDUCE else 1


@dataclass(frozen=True)
class Collective:
    """A `start` in one rank's program. Its boxes keep the device coordinates, since the rank must
    also know those of its peers. `variables` are the others that they mention."""

    kind: CollectiveKind
    axes: tuple[MeshAxis, ...]
    combine: str | None
    held: tuple[Int, ...]
    extents: tuple[Int, ...]
    wanted: tuple[Int, ...]
    size: tuple[Int, ...]
    variables: tuple[Var, ...]

    def __str__(self) -> str:
        return f"{self.kind} along {' '.join(axis.name for axis in self.axes)}"


class _Update(Op):
    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        return (operands[0],)


class _Asynchronous(_Update):
    has_effect = True  # the other ranks count on it

    def work(self, node: Node) -> Work:
        if (own := node.attrs.get("collective")) is None:
            return Work()
        return Work(transfer=RingTraffic(own.axes, own.kind.passes, node.attrs["sent"]))


COLLECTIVE = _Update("collective")
"""The first operand, with the box of `size` elements from `wanted` written at `offsets`. The second
operand is the box from `held`. The group is the devices along `axes`, and `combine` is the
reduction that merges what several of them send for one element."""

START = _Asynchronous("start")
"""Begins a collective. Its result may be carried, and only `wait` reads the box that it writes.
In one rank's program, its attributes are `offsets`, a `collective`, the `values` of that one's
variables, and the bytes `sent`."""

WAIT = _Asynchronous("wait")
"""Its first operand, once the collective that writes it has ended. The second holds what that
collective sends, and so stays alive until here."""

COMMUNICATING = (COLLECTIVE, START, WAIT)


def communicates(node: Node) -> bool:
    return any(each.op in COMMUNICATING for each in node.walk())


def fills_new_tensor(node: Node) -> bool:
    """Whether it is a collective whose result is the wanted box and nothing else."""
    if node.op is not COLLECTIVE or node.attrs["size"] != node.result.type.extents:
        return False
    source = node.operands[0].node
    return source is not None and source.op is EMPTY
