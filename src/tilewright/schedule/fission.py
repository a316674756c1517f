"""Leaves each parallel loop with at most one inner loop of units, so that the two can be one grid.

Meshes that share only some of their axes, and a write that reads only some of a mesh's coordinates,
put several writers in one loop. Inner loops of one shape are fused, and the other writers each get
a copy of the outer loop. What they compute on the way is repeated, as the program says.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir import LOOP, Builder, Function, Node, Region, Value
from tilewright.ir.control import is_parallel
from tilewright.ir.rewrite import Rewriter, Substituter
from tilewright.ops.messages import holds_print
from tilewright.schedule.prune import prune

_Writers = dict[Node, list[int]]
"""Nodes of a loop's body, each with the positions of the carries that it writes."""


def split_grids(function: Function) -> Function:
    splitter = _Splitter()
    result = splitter.run(function)
    return prune(result) if splitter.has_split else function


def _level(loop: Node) -> str:
    """A loop that is not over a mesh's axis is over blocks."""
    return getattr(loop.attrs["var"], "level", "cta")


def _shape(node: Node) -> list[object]:
    loops = node.walk() if is_parallel(node) else ()
    return [(_level(x), x.attrs["stop"]) for x in loops if is_parallel(x)]


def _runs(loop: Node, body: Region) -> list[_Writers]:
    """The writers that can share a grid, in order. Empty if the loop is to stay as it is."""
    outputs, level = {param: at for at, param in enumerate(body.params)}, _level(loop)
    runs: list[_Writers] = []
    for node in body.nodes:
        places = [outputs[x] for x in node.operands if x in outputs]
        if len(places) < len(node.results) and (places or is_parallel(node)):
            return []
        if not places:
            continue
        outputs.update(zip(node.results, places, strict=True))
        last = runs[-1] if runs else {}
        races = is_parallel(node) and any(set(places) & set(own) for own in last.values())
        if not last or races or _shape(node) != _shape(next(iter(last))):
            runs.append({})
        runs[-1][node] = places
    writers = [node for run in runs for node in run]
    has_units = any(is_parallel(x) and _level(x) == level for x in writers)
    return runs if has_units and len(writers) > 1 and not holds_print(loop) else []


class _Splitter(Rewriter):
    has_split = False

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        regions = [self.region(region) for region in node.regions]
        if not (is_parallel(node) and (runs := _runs(node, regions[0]))):
            return self.clone(node, operands, node.attrs, regions)
        self.has_split, writers = True, {writer for run in runs for writer in run}
        for run in runs:
            places = sorted({at for own in run.values() for at in own})
            params = {at: Value(operands[at].type, node.results[at].name) for at in places}
            with self.b.region([*params.values()]) as scope:
                for inner in regions[0].nodes:
                    if inner not in writers:
                        self.copier.visit(inner)
                self.write(run, params)
                body = scope.close([*params.values()])
            self.b.span, inits = next(iter(run)).span, [operands[at] for at in places]
            loop = self.b.append(LOOP, inits, node.attrs, [x.type for x in inits], [body])
            for at, result in zip(places, loop.results, strict=True):
                operands[at], result.name = result, node.results[at].name
        return operands

    def write(self, run: _Writers, carries: dict[int, Value]) -> None:
        for node in [_fused([*run])] if is_parallel(next(iter(run))) else run:
            places = run.get(node) or [at for own in run.values() for at in own]
            self.new.update(zip(node.operands, [carries[at] for at in places], strict=False))
            self.visit(node)
            carries.update(zip(places, self.lookup(node.results), strict=True))


def _fused(loops: Sequence[Node]) -> Node:
    first, bodies = loops[0], [loop.regions[0] for loop in loops]
    joined = Region(
        tuple(x for body in bodies for x in body.params),
        tuple(x for body in bodies for x in body.nodes),
        tuple(x for body in bodies for x in body.results),
    )
    bindings = {loop.attrs["var"]: first.attrs["var"] for loop in loops[1:]}
    body = Substituter(Builder(), bindings).region(joined)
    inits = [x for loop in loops for x in loop.operands]
    return Node(LOOP, inits, first.attrs, [x.type for x in inits], [body], first.span)
