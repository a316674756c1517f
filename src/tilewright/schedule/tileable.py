"""Marks the grids in which a block can hold every value that it computes, as a tile."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright import sym
from tilewright.ir import BRANCH, LOOP, PRINT, READ_INDEX, REQUIRE, Function, Node, Region, Value
from tilewright.ir.control import is_parallel
from tilewright.ir.rewrite import Rewriter
from tilewright.ops.bits import JOIN, SPREAD
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.gather import GATHER
from tilewright.ops.generate import EMPTY, FILL, IOTA
from tilewright.ops.matmul import MATMUL
from tilewright.ops.ranking import Sort
from tilewright.ops.reduce import Reduction
from tilewright.ops.scan import Scan
from tilewright.ops.scatter import SCATTER
from tilewright.ops.slicing import INSERT
from tilewright.ops.unfold import FOLD, UNFOLD
from tilewright.ops.views import EXPAND, PERMUTE, RESHAPE, WINDOW
from tilewright.ops.writes import writes_to

_VIEWS = (EXPAND, PERMUTE, RESHAPE, WINDOW)
_MOVES = (GATHER, INSERT, UNFOLD, FOLD, SPREAD, JOIN)
_OTHERS = (*_VIEWS, *_MOVES, MATMUL, EMPTY, FILL, IOTA, READ_INDEX, REQUIRE, PRINT, LOOP, BRANCH)


def mark_tiles(function: Function, most_elements: int) -> Function:
    """Sets `tiles` on such a grid's outer loop, to the elements of its largest tile."""
    return _Marker(most_elements).run(function)


class _Marker(Rewriter):
    def __init__(self, most_elements: int) -> None:
        super().__init__()
        self.most_elements = most_elements

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        if not is_parallel(node):
            return super().rewrite(node, operands)
        (body,), attrs = node.regions, node.attrs
        if all(writes_to(node, at) is not None for at in range(len(node.results))):
            largest = _largest(body, set(node.captures), set(body.params))
            attrs = {**attrs, "tiles": largest} if largest <= self.most_elements else attrs
        return self.clone(node, operands, attrs, [self.copier.region(body)])


def _largest(region: Region, in_memory: set[Value], outputs: set[Value]) -> float:
    """`outputs` are the tensors that the grid writes, which it never reads."""
    largest: float = 1
    for node in region.nodes:
        tiles = [*node.operands, *node.results]
        is_stored = node.op is SCATTER and node.operands[0] in outputs
        computes = isinstance(node.op, Elementwise | Reduction | Scan | Sort)
        if not (is_stored or computes or node.op in _OTHERS):
            return math.inf
        if node.op in _VIEWS and _is_free(node, in_memory):
            in_memory.add(node.result)
            continue
        if node.op in (GATHER, UNFOLD) and node.operands[0] in in_memory:
            tiles = tiles[1:]
        for at, operand in enumerate(node.operands[: len(node.results)]):
            if operand in outputs:
                outputs.update((node.results[at], *(inner.params[at] for inner in node.regions)))
        sizes = (_elements(value) for value in tiles if value not in outputs)
        inside = (_largest(inner, in_memory, outputs) for inner in node.regions)
        largest = max((largest, *sizes, *inside))
    return largest


def _is_free(view: Node, in_memory: set[Value]) -> bool:
    merges = any(len(sources) > 1 for sources, _ in view.attrs.get("groups", ()))
    return view.operands[0] in in_memory and not merges


def _elements(value: Value) -> int:
    pairs = zip(value.type.shape, value.type.extents, strict=True)
    return math.prod(max(1, min(map(sym.upper_bound, pair))) for pair in pairs)
