"""Finds the line at which a run goes wrong: where a NaN appears, or where compiled code parts from
the interpreter.

For the second, the function gains a *probe* for each line: one more result, with an entry for the
line's value in each unit, and in the first trips and the last of each loop around it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tilewright import sym
from tilewright.checking import compare
from tilewright.checking.blockwise import blockwise
from tilewright.checking.dataflow import typical
from tilewright.checking.reference import Reference
from tilewright.errors import Span
from tilewright.interp.machine import Machine
from tilewright.ir import LOOP, MESH, Function, Node, Region, TensorType, Value, trip_count
from tilewright.ir.rewrite import Rewriter
from tilewright.layout import MeshAxis
from tilewright.lazy import Array
from tilewright.ops.generate import EMPTY, FILL, promises
from tilewright.ops.messages import prints
from tilewright.ops.slicing import INSERT
from tilewright.ops.views import PERMUTE
from tilewright.schedule.inline import inline

_MOST_TRIPS = 64
"""Of all the loops around a line together."""
_MOST_ELEMENTS = 1 << 26
"""Of all probes. A line that would pass this gets none."""


class Finding(NamedTuple):
    span: Span | None
    text: str


class _Found(Exception):
    pass


class _NanWatch(Machine):
    def node(self, node: Node, operands: list[Any]) -> list[Any]:
        results = super().node(node, operands)
        is_plain = node.results and not node.regions and "callee" not in node.attrs
        if is_plain and node.op is not EMPTY and has_nan(results) and not has_nan(operands):
            raise _Found(node)
        return results


def has_nan(arrays: Sequence[Array]) -> bool:
    floats = filter(compare.is_float, arrays)
    return any(np.isnan(part).any() for x in floats for _, part in compare.chunks(x))


def first_nan(function: Function, arguments: Mapping[str, Array]) -> Finding | None:
    """The first op that the interpreter finds to make a NaN of numbers, or else an argument."""
    try:
        _NanWatch({}).run(blockwise(function), [*arguments.values()])
    except _Found as found:
        (node,) = found.args
        return Finding(node.span, f"the first NaN appears here, in `{node.op.name}`")
    given = (param for param in function.params if has_nan([arguments[param.name]]))
    return next((Finding(x.span, f"the argument `{x.name}` holds a NaN") for x in given), None)


def unwritten(function: Function, results: Sequence[Array]) -> list[Finding]:
    """Each `tf.empty` that is not zeroed, if the interpreter's results may show a gap in it."""
    integers = (x for x in results if x.dtype.kind in "iu")
    if not (lines := promises(function)) or not (
        has_nan(results) or any((x == np.iinfo(x.dtype).max).any() for x in integers)
    ):
        return []
    text = (
        "part of this tensor may be unwritten: the interpreter has NaN or the largest integer "
        "there, and compiled code has whatever the memory held"
    )
    return [Finding(line, text) for line in lines]


class _Probe(NamedTuple):
    value: Value
    path: tuple[Node, ...]
    """The nodes around it, outermost first, and then its own."""
    slots: tuple[int, ...]
    """How many trips of each loop it keeps. The last slot has the last trip."""
    axes: tuple[MeshAxis, ...]

    @property
    def loops(self) -> list[Node]:
        return [node for node in self.path if node.op is LOOP]

    @property
    def type(self) -> TensorType:
        shape = (*self.slots, *(axis.size for axis in self.axes), *self.value.type.stored_shape)
        return TensorType.whole(self.value.type.dtype, shape)


def _probes(region: Region, path: tuple[Node, ...] = ()) -> Iterator[_Probe]:
    """Of each value that is computed, and has a name or is the last of its line."""
    nodes = [x for x in region.nodes if x.regions or (x.operands and x.results and x.span)]
    nodes = [x for x in nodes if not (x.op.is_view or x.op.is_update)]
    for node, after in itertools.zip_longest(nodes, nodes[1:]):
        for inner in node.regions:
            yield from _probes(inner, (*path, node))
        is_last = after is None or (after.span or ())[:2] != (node.span or ())[:2]
        for value in () if node.regions else node.results:
            type = value.type
            if (is_last or value.name) and not (type.layout.partial or type.dtype.is_packed):
                trips = [typical(_trips(loop)) for loop in path if loop.op is LOOP]
                most = max(2, round(_MOST_TRIPS ** (1 / max(1, len(trips)))))
                axes = tuple(sorted(type.varies, key=lambda axis: axis.key))
                yield _Probe(value, (*path, node), tuple(max(1, min(most, n)) for n in trips), axes)


def _trips(loop: Node, stop: str = "stop") -> sym.Int:
    return trip_count(*(loop.attrs[key] for key in ("start", stop, "step")))


class _Prober(Rewriter):
    """Loops and branches carry the probes that lie inside them, and meshes give them out."""

    def __init__(self, probes: Sequence[_Probe]) -> None:
        super().__init__()
        self.probes = probes
        self.held: dict[int, Value] = {}

    def run(self, function: Function) -> Function:
        body = function.body
        with self.b.region(params := [Value(x.type, x.name) for x in body.params]) as scope:
            for at, probe in enumerate(self.probes):
                self.held[at] = self.b.emit(FILL, type=probe.type, value=0)
            self.splice(body, params)
        plain = tuple(replace(param, is_const=False) for param in function.params)
        body = scope.close([*self.held.values()])
        return replace(function, params=plain, body=body, returns_tuple=True, interface=None)

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        own = [at for at, probe in enumerate(self.probes) if node in probe.path]
        if node.regions:
            return self.around(node, operands, own)
        results = () if prints(node) else self.clone(node, operands, node.attrs)
        for at in own:
            probe = self.probes[at]
            x = results[node.results.index(probe.value)]
            trips = (_trips(loop, "var") for loop in probe.loops)
            offsets = [*map(sym.minimum, trips, (n - 1 for n in probe.slots)), *probe.axes]
            dims = (*[None] * len(offsets), *range(x.type.rank))
            entry = self.b.append(PERMUTE, [x], {"dims": dims}, [x.type.taking(dims)]).result
            attrs = {"offsets": (*offsets, *[0] * x.type.rank), "shared": x.type.varies}
            self.held[at] = self.b.append(
                INSERT, [self.held[at], entry], attrs, [probe.type]
            ).result
        return results

    def around(self, node: Node, operands: list[Value], own: Sequence[int]) -> Sequence[Value]:
        carried = {} if node.op is MESH else {at: self.held[at] for at in own}
        regions = []
        for region in node.regions:
            params = [Value(x.type, x.name) for x in (*region.params, *carried.values())]
            self.held.update(zip(carried, params[len(region.params) :], strict=True))
            with self.b.region(params) as scope:
                results = self.splice(region, params[: len(region.params)])
            regions.append(scope.close([*results, *(self.held[at] for at in own)]))
        types = [*(x.type for x in node.results), *(self.probes[at].type for at in own)]
        new = self.b.append(node.op, [*operands, *carried.values()], node.attrs, types, regions)
        self.held.update(zip(own, new.results[len(node.results) :], strict=True))
        return new.results[: len(node.results)]


def first_difference(
    function: Function,
    arguments: Mapping[str, Array],
    run: Callable[[Function], Sequence[Array]],
    failure: Callable[[Reference, int, Array], compare.Verdict | None],
) -> Finding | None:
    """`run` compiles a function and calls it. `failure` holds a result to the reference's."""
    function, room, probes = inline(function), _MOST_ELEMENTS, []
    for probe in _probes(function.body):
        if (size := math.prod(map(typical, probe.type.shape))) <= room:
            probes.append(probe)
            room -= size
    if not probes:
        return None
    probed = _Prober(probes).run(function)
    reference, results = Reference(probed, arguments), run(probed)
    positions = {node: at for at, node in enumerate(function.body.walk())}

    def moment(entry: tuple[int, tuple[int, ...]]) -> list[float]:
        probe = probes[entry[0]]
        trips = (
            math.inf if 0 < at == n - 1 else at for at, n in zip(entry[1], probe.slots, strict=True)
        )
        return [
            x
            for node in probe.path
            for x in (positions[node], next(trips) if node.op is LOOP else 0)
        ]

    entries = ((at, slot) for at, probe in enumerate(probes) for slot in np.ndindex(probe.slots))
    for at, slot in sorted(entries, key=moment):
        actual, expected = results[at], reference.results[at]
        if actual[slot].tobytes() != expected[slot].tobytes():
            alone = expected.copy()
            alone[slot] = actual[slot]
            if (verdict := failure(reference, at, alone)) and verdict.worst:
                return _finding(probes[at], verdict.worst)
    return None


def _finding(probe: _Probe, worst: compare.Element) -> Finding:
    at, places = iter(worst.at), []
    for loop, slots in zip(probe.loops, probe.slots, strict=True):
        trip = "the last trip" if 0 < (slot := next(at)) == slots - 1 else f"trip {slot}"
        places.append(f"in {trip} of line {loop.span.line if loop.span else '?'}")
    places += (f"in the unit {axis.name}={next(at)}" for axis in probe.axes)
    name = f"`{probe.value.name}`" if probe.value.name else "its value"
    places.append(f"{name} at {[*at]} is {worst.actual:.9g}, and should be {worst.expected:.9g}")
    text = f"the compiled program first parts from the interpreter here: {', '.join(places)}"
    return Finding(probe.path[-1].span, text)
