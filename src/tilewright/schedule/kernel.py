"""A kernel: fused nodes that one nest of loops computes, and how each is indexed by those loops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.ir import Attrs, Node, Op, TensorType
from tilewright.ops.scatter import SCATTER
from tilewright.ops.unfold import FOLD
from tilewright.sym import Int

AxisMap: TypeAlias = tuple[int | None, ...]
"""The loop that runs along each axis of a tensor; None where only element 0 is read."""


@dataclass(frozen=True)
class Domain:
    extents: tuple[Int, ...]
    """The length of each loop."""
    reduced: tuple[int, ...]
    """The loops that every reduction, or every matmul, sums over."""
    maps: tuple[AxisMap, ...]
    """For each node of the kernel, its result; for an update or a fold, what it writes."""
    boundary: str = ""
    """Why its result is stored, and not fused into what reads it."""

    def __str__(self) -> str:
        loops = (f"{'reduce ' * (at in self.reduced)}{n}" for at, n in enumerate(self.extents))
        return f"[{', '.join(loops)}]"


class _Kernel(Op):
    """Runs its region, which captures nothing, as one loop nest over `space`. If the region ends
    in an insert or a scatter, operand 0 is the tensor written into."""

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        return (attrs["type"],)


KERNEL = _Kernel("kernel")


def final_update(node: Node) -> Node | None:
    last = node.regions[0].nodes[-1] if node.op is KERNEL else None
    return last if last and last.op.is_update else None


def operand_maps(node: Node, own: AxisMap, reduced: Sequence[int]) -> list[AxisMap]:
    """How a node that is indexed by `own` indexes each of its operands."""
    writes = node.op.is_update or node.op is FOLD  # the loops then run over what it writes
    maps = None if writes else node.op.indexing(node)
    loops = maps.pull((*own, *reduced), None) if maps else [own] * len(node.operands)
    if node.op is SCATTER:
        loops[2:] = [(own[node.attrs["dims"][0]],) for _ in loops[2:]]
    return [
        tuple(None if x.type.is_unit(dim) else loop for dim, loop in enumerate(axes))
        for x, axes in zip(node.operands, loops, strict=True)
    ]
