"""Computes only the window of a value that is read.

A classifier reads one token of its last layer, and a language model the logits of the last one. A
window that all the readers of a value agree on moves up through its producer, and on from there.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from tilewright import sym
from tilewright.ir import Function, Node, Region, TensorType, Value
from tilewright.ir.rewrite import Rewriter
from tilewright.ops import views
from tilewright.ops.gather import Indexed
from tilewright.ops.matmul import MATMUL
from tilewright.sym import Int


class _Run(NamedTuple):
    start: Int
    size: Int
    step: int = 1


_Box: TypeAlias = tuple[_Run, ...]


def narrow(function: Function) -> Function:
    plans = _plan(function.body)
    return _Narrower(plans).run(function) if plans else function


def _whole(type: TensorType) -> _Box:
    return tuple(_Run(0, extent) for extent in type.extents)


class _Plan(NamedTuple):
    result: _Box
    operands: list[_Box]


def _plan(region: Region) -> dict[Node, _Plan]:
    """The windows that move up past a matmul. Past cheaper ops, fusion gains more."""
    reads: dict[Value, set[_Box | None]] = defaultdict(set)
    for value in region.results:
        reads[value].add(None)
    plans = {}
    for node in reversed(region.nodes):
        if plan := _plan_node(node, reads):
            plans[node] = plan
        for at, value in enumerate(node.inputs):
            reads[value].add(plan.operands[at] if plan else None)
    worthwhile: dict[Node, _Plan] = {}
    for node, plan in reversed(plans.items()):
        saves = node.op is MATMUL and plan.result != _whole(node.result.type)
        if saves or any(x.node in worthwhile for x in node.operands):
            worthwhile[node] = plan
    return worthwhile


def _plan_node(node: Node, reads: dict[Value, set[_Box | None]]) -> _Plan | None:
    types = [value.type for value in (*node.operands, *node.results)]
    if node.regions or len(node.results) != 1 or any(t.shape != t.extents for t in types):
        return None
    whole, wanted = _whole(node.result.type), reads[node.result]
    box = (next(iter(wanted)) if len(wanted) == 1 else None) or whole
    if node.op is views.WINDOW:
        outer = zip(node.attrs["starts"], node.attrs["steps"], box, strict=True)
        moved = tuple(_Run(at + step * r.start, r.size, step * r.step) for at, step, r in outer)
        is_fixed = all(sym.is_static(run.start) and run.step > 0 for run in moved)
        return _Plan(box, [moved]) if is_fixed else None
    operands = None if box == whole else _operand_boxes(node, box)
    return None if operands is None else _Plan(box, operands)


def _operand_boxes(node: Node, box: _Box) -> list[_Box] | None:
    if any(sym.lower_bound(run.size) < 1 for run in box):
        return None
    if node.op is views.RESHAPE:
        return _before_reshape(node, box)
    maps = node.op.indexing(node)
    if not maps or isinstance(node.op, Indexed):  # which must check every index
        return None
    runs: dict[int | None, _Run] = dict(enumerate(box))
    narrowed = {dim for dim, run in enumerate(_whole(node.result.type)) if run != runs[dim]}
    if not narrowed.issubset(loop for loops in maps.cut_by for loop in loops):
        return None
    return [
        tuple(map(runs.get, loops, _whole(x.type)))
        for x, loops in zip(node.operands, maps.cut_by, strict=True)
    ]


def _before_reshape(node: Node, box: _Box) -> list[_Box] | None:
    """A group of axes is whole, or it is split from one axis and only one of them has a run."""
    source, result = node.operands[0].type, node.result.type
    before = [*_whole(source)]
    for sources, targets in node.attrs["groups"]:
        if all(box[dim] == _Run(0, result.shape[dim]) for dim in targets):
            continue
        merged = [dim for dim in sources if source.shape[dim] != 1]
        strides = {dim: sym.product(result.shape[dim + 1 : targets[-1] + 1]) for dim in targets}
        long = [dim for dim in targets if box[dim].size != 1]
        count, step = (box[long[0]].size, box[long[0]].step * strides[long[0]]) if long else (1, 1)
        if len(merged) != 1 or len(long) > 1 or not isinstance(step, int):
            return None
        before[merged[0]] = _Run(sum(box[d].start * strides[d] for d in targets), count, step)
    return [tuple(before)]


class _Narrower(Rewriter):
    def __init__(self, plans: dict[Node, _Plan]) -> None:
        super().__init__()
        self.plans = plans

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        if node not in self.plans:
            return super().rewrite(node, operands)
        plan = self.plans[node]
        parts = [*map(self.part, node.operands, plan.operands)]
        if node.op is views.WINDOW:
            return parts
        like = TensorType.whole(node.result.type.dtype, [run.size for run in plan.result])
        return [self.b.emit(node.op, *parts, **node.attrs_for(like))]

    def part(self, value: Value, box: _Box) -> Value:
        (x,) = self.lookup([value])
        if value.node in self.plans and self.plans[value.node].result == box:
            return x
        like = TensorType.whole(x.type.dtype, [run.size for run in box])
        return views.window(self.b, x, like, [r.start for r in box], [r.step for r in box])
