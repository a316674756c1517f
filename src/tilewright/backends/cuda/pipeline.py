"""Copies a loop's tiles into shared memory several trips before they are needed.

With S stages, a trip waits for its own copies, passes one barrier, and starts those of the trip
S - 1 ahead, into the stage that the trip before has just finished with.
"""

from __future__ import annotations

import math

from tilewright import sym
from tilewright.backends.cuda import moves
from tilewright.backends.cuda.indices import TYPES, bits_of
from tilewright.backends.cuda.lowering.tiles import GLOBAL, capacity
from tilewright.backends.cuda.moves import Place
from tilewright.backends.cuda.values import Values
from tilewright.ir import LOOP, REQUIRE, Node, Value, trip_count
from tilewright.ir.builder import Builder
from tilewright.ir.rewrite import Substituter
from tilewright.lower.buffers import Buffer
from tilewright.sym import Int, Var

_LEAST_BYTES = 2048
_DEEP_BELOW = 16384
"""Stages of at most this many bytes come in fours, and larger ones in threes."""


def prefetched(values: Values, loop: Node, written: set[Buffer]) -> list[Value]:
    trips = trip_count(*(loop.attrs[key] for key in ("start", "stop", "step")))
    if values.code.threads == 1 or sym.upper_bound(trips) < 2 or "is_tail" in loop.attrs:
        return []
    return loads_ahead(values, loop, written)


def loads_ahead(values: Values, loop: Node, written: set[Buffer]) -> list[Value]:
    """The loads that can run ahead: their addresses follow from the loop's variable alone."""
    var, (body,) = loop.attrs["var"], loop.regions
    if "until" in loop.attrs or any(node.op is LOOP for node in body.walk()):
        return []
    found, unknown = [], set()
    for node in body.nodes:
        if node.op is REQUIRE:  # it may be all that keeps a later load in bounds
            break
        unknown.add(node.attrs.get("var"))
        if node.op is GLOBAL and var in node.variables and not unknown & node.variables:
            is_wanted = node.result in values.layouts.staged or _streams(values, loop, node)
            if is_wanted and node.attrs["view"].buffer not in written:
                found.append(node.result)
    return found


def _streams(values: Values, loop: Node, load: Node) -> bool:
    view, shape = load.attrs["view"], capacity(load.result.type)
    size = view.dtype.itemsize
    if not loop.attrs.get("prefetches") or load.result not in values.layouts.chosen:
        return False
    if math.prod(shape) * size < _LEAST_BYTES:
        return False
    run = moves.aligned_run(values.code.indices, view, shape, moves.order_of(view, shape)[0])
    return bool(run * size == moves.WIDEST)


class Pipeline:
    def __init__(
        self, values: Values, loop: Node, loads: list[Value], stages: int | None, most: int
    ) -> None:
        self.values, self.code, self.attrs = values, values.code, loop.attrs
        self.rings = {value: values.tile_for(value) for value in loads}
        size = sum(tile.bytes for tile, _, _ in self.rings.values())
        trips = sym.upper_bound(trip_count(*(loop.attrs[k] for k in ("start", "stop", "step"))))
        self.stages = min(stages or (4 if size <= _DEEP_BELOW else 3), most, trips + 1)
        for tile, _, _ in self.rings.values():
            tile.stages = self.stages
        indices = self.code.indices
        self.ready, self.free = (
            indices.own(indices.fresh(n), self.stages - 1) for n in ("ready", "free")
        )

    def start(self) -> None:
        code = self.code
        tiles = [tile for tile, _, _ in self.rings.values()]
        code.line("", writes=tiles, needs_barrier=True)
        stage = code.indices.own("stage", self.stages - 2)
        with code.block(f"TW_EACH(stage, {self.stages - 1})"):
            self._copy(self.attrs["start"] + stage * self.attrs["step"], stage)
        code.line(f"int {self.ready} = 0, {self.free} = {self.stages - 1};")

    def begin_trip(self) -> None:
        code = self.code
        code.line(f"tw_wait_for_copies<{self.stages - 2}>();")
        code.line(code.barrier, is_barrier=True)
        self._copy(self.attrs["var"] + (self.stages - 1) * self.attrs["step"], self.free)
        for value, (_, view, _) in self.rings.items():
            code.known[value, "place"] = Place(view, self.ready)

    def end_trip(self) -> None:
        ready, free = self.ready, self.free
        self.code.line(
            f"{free} = {ready}, {ready} = {ready} == {self.stages - 1} ? 0 : {ready} + 1;"
        )

    def _copy(self, at: Int, stage: Int) -> None:
        code, var, span = self.code, self.attrs["var"], self.code.span
        toward = ">" if sym.upper_bound(self.attrs["step"]) < 0 else "<"
        code.loads.at = None
        ahead = Var("ahead", var.lo, var.hi, var.kind, multiple_of=var.multiple_of)
        later = Substituter(Builder(), {var: ahead}).changed
        with code.block(f"if ({code.text(at)} {toward} {code.text(self.attrs['stop'])})"):
            code.line(f"const {TYPES[bits_of(var)]} {code.indices.local(ahead)} = {code.text(at)};")
            for value, (_, view, room) in self.rings.items():
                assert value.node is not None
                source, code.span = later(value.node.attrs["view"]), value.node.span
                moves.copy_in(code, source, later(value.type), Place(view, stage), room)
        code.span = span
        code.line("tw_commit_copies();")
