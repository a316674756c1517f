"""Moves work that all blocks of a grid have in common into each of them, to save its launch.

That is on-chip work, which each block does in the program as written, and cheap work: on a few
elements, such as arithmetic on a scalar, or on positions alone, such as a mask.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.ir import Function, Node, Region, Value
from tilewright.ir.control import is_parallel
from tilewright.ir.indexing import AxisKind
from tilewright.ir.rewrite import Rewriter
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.generate import EMPTY, FILL, IOTA
from tilewright.ops.reduce import Reduction
from tilewright.schedule.grid import grid_loops
from tilewright.schedule.localize import ON_CHIP
from tilewright.schedule.prune import prune

_LONGEST_CHAIN = 64
_FEW_ELEMENTS = 1024


def sink_into_grids(function: Function) -> Function:
    return prune(_Sinker(function).run(function))


def _size(value: Value) -> int:
    return sym.upper_bound(value.type.elements)


def _is_pointwise(node: Node) -> bool:
    return isinstance(node.op, Elementwise) or node.op.along is AxisKind.PARALLEL


class _Sinker(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.grids: dict[Region, Node] = {}
        """The outermost loop of each, by its innermost body."""
        self.updated = {
            operand.base
            for node in function.body.walk()
            for operand, result in zip(node.operands, node.results, strict=False)
            if not (node.op.is_view or _is_pointwise(node))
            if operand.type.same_elements(result.type)
        }
        """Tensors that may be written in place, which a later read would prevent."""
        self.generated: set[Node | None] = set()
        """Plain arithmetic on positions and constants, which costs less than a load."""
        for node in function.body.walk():
            is_plain = isinstance(node.op, Elementwise) and not node.op.is_costly
            is_made = all(x.node in self.generated for x in node.operands)
            if node.op in (FILL, IOTA) or (is_made and (is_plain or node.op.is_view)):
                self.generated.add(node)

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        if is_parallel(node):
            self.grids.setdefault(grid_loops(node)[-1].regions[0], node)
        return super().rewrite(node, operands)

    def is_cheap(self, value: Value, most: int) -> bool:
        node = value.base.node
        if node is None or not (_is_pointwise(node) or isinstance(node.op, Reduction)):
            return False
        most = most if node in self.generated else min(most, _FEW_ELEMENTS)
        is_small = all(_size(x) <= most for x in (*node.operands, *node.results, value))
        return is_small and self.updated.isdisjoint(x.base for x in node.operands)

    def nodes(self, region: Region) -> None:
        if region not in self.grids:
            return super().nodes(region)
        repeated: dict[Node, None] = {}

        def repeat(value: Value, most: int, depth: int) -> None:
            source = value.node
            if source is None or source.regions or source in repeated or not depth:
                return
            is_on_chip = value.type.storage in ON_CHIP and source.op is not EMPTY
            if is_on_chip or self.is_cheap(value, most):
                for operand in source.operands:
                    repeat(operand, most, depth - 1)
                repeated[source] = None

        # A block repeats no op that is larger than its own, and none of which it wants only a part.
        work = [node for node in region.walk() if not (node.op.is_view or node.regions)]
        largest = max((_size(node.operands[-1]) for node in work if node.operands), default=1)
        parted = {x for node in region.walk() if not _is_pointwise(node) for x in node.operands[:1]}
        for value in self.grids[region].captures:
            most = 1 if value in parted else largest
            repeat(value, most, _LONGEST_CHAIN)
        outside = {r: self.new[r] for source in repeated for r in source.results}
        order: dict[Node, None] = {}

        def place(node: Node) -> None:
            for source in (x.node for x in node.inputs):
                if source in repeated and source not in order:
                    place(source)
            order[node] = None

        # What is generated waits for its first reader, so that it holds no registers before.
        for node in (*(x for x in repeated if x not in self.generated), *region.nodes):
            place(node)
        self.copier.nodes(replace(region, nodes=tuple(order)))
        self.new.update(outside)
