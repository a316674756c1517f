"""Shapes the parallel loops that `distribute` made into grids of thread blocks.

The loops of one grid must hold only each other, so what lies between them moves inward, where each
block repeats it, as it does in the program as written.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.ir import LOOP, Function, Node, Region, Value
from tilewright.ir.control import is_parallel
from tilewright.ir.rewrite import Rewriter
from tilewright.ops.generate import EMPTY, FILL, filled_with
from tilewright.ops.messages import holds_print
from tilewright.ops.slicing import INSERT
from tilewright.ops.views import PERMUTE, pad_rank
from tilewright.ops.writes import inserts_to, writes_to
from tilewright.schedule.fission import split_grids


def form_grids(function: Function) -> Function:
    return _Nester().run(split_grids(function))


def grid_loops(node: Node) -> list[Node]:
    """A parallel loop, and those inside it that hold only each other."""
    loops = [node]
    while len((body := loops[-1].regions[0]).nodes) == 1 and is_parallel(inner := body.nodes[0]):
        passed = dict(zip(inner.operands, inner.results, strict=True))
        if tuple(map(passed.get, body.params)) != body.results or len(passed) != len(body.params):
            break
        loops.append(inner)
    return loops


class _Nested(NamedTuple):
    body: Region
    fills: dict[int, float]
    """By position, the number that a carry must now start with, in the place of an inner stack."""


class _Nester(Rewriter):
    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        regions = [self.region(region) for region in node.regions]
        if is_parallel(node) and (nested := _nested(regions[0], operands)):
            regions, operands = [nested.body], [*operands]
            for at, value in nested.fills.items():
                operands[at] = self.b.emit(FILL, type=operands[at].type, value=value)
        return self.clone(node, operands, node.attrs, regions)


def _nested(body: Region, starts: Sequence[Value]) -> _Nested | None:
    """The body of a parallel loop as one inner parallel loop, if it has such a form. `starts` are
    the first values of its carries."""
    inner = next((node for node in reversed(body.nodes) if is_parallel(node)), None)
    if inner is None or len(inner.results) != len(body.results):
        return None
    at = body.nodes.index(inner)
    stacked: dict[int, Node] = {}
    """The inserts that put a whole inner stack into an outer one, by the inner one's position."""
    carried, fills = {}, {}
    for place, (param, result) in enumerate(zip(body.params, body.results, strict=True)):
        insert = result.node if result.node and result.node.op is INSERT else None
        entry = insert.operands[1].node if insert and insert.operands[0] is param else None
        source = entry.operands[0] if entry and entry.op is PERMUTE else result
        if source.node is not inner:
            return None
        position = inner.results.index(source)
        init = inner.operands[position]
        if insert and entry and _is_stack(inner, position, entry):
            stacked[position] = insert
            if (value := filled_with(init)) is not None:
                if not _may_hold(starts[place], value):
                    return None
                fills[place] = value
        elif init is not param or source is not result:
            return None
        carried[position] = param
    if len(body.nodes) - at - 1 != 2 * len(stacked) or len(carried) != len(inner.results):
        return None
    before = [node for node in body.nodes[:at] if not set(node.results) & set(inner.operands)]
    if any(set(node.inputs) & {*body.params, *inner.operands} for node in before):
        return None
    if any(map(holds_print, before)):  # each inner unit would repeat it
        return None
    params = [Value(carried[position].type, carried[position].name) for position in sorted(carried)]
    copier = _Restacker(inner.regions[0], stacked)
    with copier.b.region(params) as scope:
        for node in before:
            copier.visit(node)
        merged = scope.close(copier.splice(inner.regions[0], params))
    inits = [carried[position] for position in sorted(carried)]
    loop = Node(LOOP, inits, inner.attrs, [x.type for x in inits], [merged], inner.span)
    places = [*map(body.params.index, inits)]
    deeper = _nested(merged, [starts[place] for place in places])
    if deeper and all(fills.get(places[at], x) == x for at, x in deeper.fills.items()):
        loop.regions = (deeper.body,)
        fills |= {places[at]: value for at, value in deeper.fills.items()}
    results = tuple(loop.results[inits.index(param)] for param in body.params)
    return _Nested(Region(body.params, (loop,), results), fills)


def _may_hold(start: Value, value: object) -> bool:
    """Whether a carry may start with `value` everywhere, which shows wherever no unit writes."""
    is_empty = start.node is not None and start.node.op is EMPTY
    return isinstance(value, int | float) and (is_empty or repr(filled_with(start)) == repr(value))


def _is_stack(loop: Node, position: int, entry: Node) -> bool:
    init, (body,) = loop.operands[position], loop.regions
    return (
        init.node is not None
        and init.node.op in (EMPTY, FILL)
        and entry.attrs["dims"] == (None, *range(init.type.rank))
        and writes_to(loop, position) == inserts_to(loop, position) == [body.results[position].node]
    )


class _Restacker(Rewriter):
    """Writes the entries of inner stacks straight into the outer ones."""

    def __init__(self, body: Region, stacked: dict[int, Node]) -> None:
        super().__init__()
        self.outer = {body.results[position].node: insert for position, insert in stacked.items()}

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        if (outer := self.outer.get(node)) is None:
            return super().rewrite(node, operands)
        entry = pad_rank(self.b, operands[1], operands[0].type.rank)
        first, *rest = outer.attrs["offsets"]
        offsets = (first, *(a + b for a, b in zip(rest, node.attrs["offsets"], strict=True)))
        return [self.b.emit(INSERT, operands[0], entry, offsets=offsets)]
