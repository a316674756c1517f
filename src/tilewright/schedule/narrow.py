"""Computes only the window of a value that is read.

A classifier reads one token of its last layer, and a language model the logits of the last one. A
window that all the readers of a value agree on moves up through its producer, and on from there.
So do the two halves of a fused gate-and-up product, each by itself.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from tilewright import sym
from tilewright.ir import Function, Node, Region, TensorType, Value
from tilewright.ir.control import is_parallel
from tilewright.ir.graph import reachable
from tilewright.ir.rewrite import Rewriter
from tilewright.ops import views
from tilewright.ops.elementwise import CAST, Elementwise
from tilewright.ops.gather import Indexed
from tilewright.ops.matmul import MATMUL
from tilewright.schedule.reshapes import move_reshapes
from tilewright.schedule.simplify import simplify
from tilewright.sym import Int

_ALIGNMENT = 16
_DEEPEST = 4
"""Siblings are never split along K, so that may be only so many times the product's width."""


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


def slice_products(function: Function) -> Function:
    """Two slices of a product's columns that meet again, element by element, become products of
    slices of its weight. Those are siblings, so one kernel makes them and what follows."""
    if not (slices := _sibling_slices(function.body)):
        return function
    sliced = _Slicer(slices).run(function)
    is_reshaped = any(node.op is views.RESHAPE for plans in slices.values() for node in plans)
    return simplify(move_reshapes(sliced) if is_reshaped else sliced)


def _sibling_slices(region: Region) -> dict[Node, dict[Node, _Plan]]:
    """For each such window, the plans that move it up."""
    slices: dict[Node, dict[Node, _Plan]] = {}
    for node in region.nodes:
        for inner in () if is_parallel(node) else node.regions:
            slices |= _sibling_slices(inner)
        if node.op is not MATMUL or not _is_stored(node.operands[1]):
            continue
        chain = [node]
        while len(readers := region.readers(chain[-1])) == 1 and _is_pointwise(readers[0]):
            chain += filter(None, readers)
        windows = [x for x in readers if x and x.op is views.WINDOW]
        if len(windows) == len(readers) == 2 and _meet(windows, region):
            plans = {x: _moved_up([*chain, x], region) for x in windows}
            if _are_siblings(node, [own.get(node) for own in plans.values()]):
                slices |= plans
    return slices


def _is_stored(x: Value) -> bool:
    while x.node and (x.node.op.is_view or x.node.op is CAST):
        x = x.node.operands[0]
    return x.node is None


def _is_pointwise(node: Node | None) -> bool:
    return node is not None and (isinstance(node.op, Elementwise) or node.op is views.RESHAPE)


def _meet(windows: Sequence[Node], region: Region) -> bool:
    """Whether elementwise ops make one value of them all, and nothing else that is read."""
    live, size = {*windows}, windows[0].result.type.elements
    while len(live) > 1:
        live.remove(first := min(live, key=region.positions.__getitem__))
        for x in region.readers(first):
            is_pointwise = x and (isinstance(x.op, Elementwise) or x.op is views.PERMUTE)
            if not (x and is_pointwise and x.result.type.elements == size):
                return False
            live.add(x)
    return len({x.result.type.shape for x in windows}) == 1


def _moved_up(chain: Sequence[Node], region: Region) -> dict[Node, _Plan]:
    """As far as the last node, a window, can go. It passes the cast of a weight or a bias too."""

    def makers(node: Node) -> list[Node]:
        own = (x.node for x in node.operands if x.node in region.positions)
        return [x for x in own if x and x.op in (CAST, views.PERMUTE)]

    plans: dict[Node, _Plan] = {}
    reads: dict[Value, set[_Box | None]] = defaultdict(set)
    for node in sorted(reachable(chain, makers), key=region.positions.__getitem__, reverse=True):
        if plan := _plan_node(node, reads):
            plans[node] = plan
            for value, box in zip(node.operands, plan.operands, strict=True):
                reads[value].add(box)
    return plans


def _are_siblings(product: Node, plans: Sequence[_Plan | None]) -> bool:
    """Whether they share the left operand, repeat no column, and load rows in wide accesses."""
    left, right = product.operands
    boxes = [x.operands[1] for x in plans if x and x.operands[0] == _whole(left.type)]
    if len(boxes) < len(plans) or {box[:-1] for box in boxes} != {_whole(right.type)[:-1]}:
        return False
    runs, dim, x = [box[-1] for box in boxes], right.type.rank - 1, right
    while x.node and x.node.op in (views.PERMUTE, CAST):
        dim = x.node.attrs["dims"][dim] if x.node.op is views.PERMUTE else dim
        x = x.node.operands[0]
    is_wide = dim != x.type.rank - 1 or all(
        run.step == 1 and sym.is_multiple(run.start * x.type.dtype.itemsize, _ALIGNMENT)
        for run in runs
    )
    (depth, width), taken = right.type.shape[-2:], sum(run.size for run in runs)
    return is_wide and sym.proves_le(taken, width) and sym.proves_le(depth, _DEEPEST * taken)


class _Slicer(_Narrower):
    def __init__(self, slices: dict[Node, dict[Node, _Plan]]) -> None:
        super().__init__({})
        self.slices = slices

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        if node not in self.slices:
            return super().rewrite(node, operands)
        own = _Narrower(dict(self.slices[node]))
        own.b, own.new = self.b, {**self.new}
        for each in reversed(own.plans):
            own.visit(each)
        return own.lookup(node.results)
