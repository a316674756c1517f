"""What a host program costs: its collectives, and the time and memory of its first device.

That device has the largest shards. It has two lanes: one runs the calls in order, and one the
collectives. A wait stalls the first lane for whatever the second has left.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright import sym
from tilewright.analysis.advice import label
from tilewright.analysis.figures import Figures
from tilewright.analysis.links import collective_ns, way_between
from tilewright.analysis.nest import Nest
from tilewright.analysis.spans import Record, place, tidy
from tilewright.distributed.host import START, WAIT, Kind
from tilewright.distributed.mesh import coordinates
from tilewright.distributed.program import DeviceProgram
from tilewright.distributed.ranked import donations, for_rank, free_variables
from tilewright.distributed.traffic import group_bytes, group_size, traffic
from tilewright.ir import BRANCH, CALL, LOOP, READ_INDEX, Function, Node, Region, Value, trip_count
from tilewright.sym import Int, Var
from tilewright.target import Target

_TRIPS_FOLLOWED = 8
_MOST_SPANS = 200


@dataclass(eq=False)
class _Buffer:
    bytes: int
    tile: Record
    """Its name, type and line."""
    ready_ns: float = 0.0
    in_flight: tuple[_Buffer, ...] = ()
    """What the collective that writes it still reads, and where it receives terms."""


def _unnamed(size: int, what: str, node: Node) -> _Buffer:
    return _Buffer(size, {"name": f"({what})", "type": "", **place(node.span)})


class _Device:
    def __init__(
        self, program: DeviceProgram, target: Target, stage: Callable[[Function], Function]
    ) -> None:
        self.program, self.target, self.stage = program, target, stage
        self.sizes: dict[Var, Any] = coordinates(program.axes, 0)
        self.buffers: dict[Value, _Buffer] = {}
        self.arguments: list[_Buffer] = []
        self.prices: dict[tuple[object, ...], tuple[float, int]] = {}
        self.now = self.link_free = 0.0
        self.busy: dict[Node, float] = {}
        self.spans: list[Record] = []
        self.peak = 0
        self.at_peak: list[_Buffer] = []

    def number(self, value: Int) -> int:
        return sym.evaluate(value, self.sizes)

    def new(self, value: Value) -> _Buffer:
        span = value.node.span if value.node else self.program.function.span
        tile = {"name": label(value), "type": str(value.type), **place(span)}
        return _Buffer(self.number(value.type.elements) * value.type.dtype.itemsize, tile)

    def note_peak(self, results: Sequence[_Buffer]) -> None:
        held = [*self.arguments, *self.buffers.values(), *results]
        live = [*dict.fromkeys(each for buffer in held for each in (buffer, *buffer.in_flight))]
        if (size := sum(buffer.bytes for buffer in live)) > self.peak:
            self.peak, self.at_peak = size, live

    def region(self, region: Region, arguments: Sequence[_Buffer]) -> list[_Buffer]:
        self.buffers.update(zip(region.params, arguments, strict=True))
        for at, node in enumerate(region.nodes):
            results = self.node(node, [self.buffers[x] for x in node.operands])
            self.buffers.update(zip(node.results, results, strict=True))
            for value in node.inputs:
                if region.last_uses[value] == at and value in region.defined:
                    self.buffers.pop(value, None)
        results = [self.buffers[value] for value in region.results]
        for value in region.defined:
            self.buffers.pop(value, None)
        return results

    def node(self, node: Node, operands: list[_Buffer]) -> list[_Buffer]:
        op = node.op
        if op is CALL:
            return self.call(node, operands)
        if op is START:
            self.start(node, *operands)
        elif op is WAIT:
            self.now, operands[0].in_flight = max(self.now, operands[0].ready_ns), ()
        elif op is READ_INDEX:
            var = node.attrs["var"]
            self.sizes[var] = max(self.number(var.lo), min(0, self.number(var.hi)))
        elif op is BRANCH:
            return self.region(node.regions[not self.number(node.attrs["condition"])], operands)
        elif op is LOOP:
            return self.loop(node, operands)
        return operands[: len(node.results)] or [*map(self.new, node.results)]

    def occupy(self, lane: str, name: str, node: Node, start: float, ns: float) -> float:
        self.busy[node] = self.busy.get(node, 0.0) + ns
        if len(self.spans) < _MOST_SPANS:
            times = {"start_ns": tidy(start), "end_ns": tidy(start + ns)}
            self.spans.append({"lane": lane, "name": name, **place(node.span), **times})
        return start + ns

    def call(self, node: Node, operands: Sequence[_Buffer]) -> list[_Buffer]:
        callee, results = node.attrs["callee"], [*map(self.new, node.results)]
        types = (x.type for inner in callee.body.walk() for x in inner.results)
        fixed = {var: self.sizes[var] for var in free_variables(callee)}
        extents = [n for type in types for n in type.extents if sym.free_vars([n]) <= fixed.keys()]
        key = (callee, *map(self.number, extents))
        if key not in self.prices:
            function = self.stage(for_rank(callee, 0, self.program.meshes, fixed)[0])
            figures = Figures(function, self.target)
            self.prices[key] = figures.predicted_ns, figures.peak_bytes["gmem"]
        ns, peak = self.prices[key]
        for at, position in donations(callee).items():
            results[at] = operands[position]
        inner = max(0, peak - sum(x.bytes for x in {*operands, *results}))
        self.note_peak([*results, _unnamed(inner, "intermediates", node)])
        self.now = self.occupy("compute", callee.name, node, self.now, ns)
        return results

    def start(self, node: Node, target: _Buffer, source: _Buffer) -> None:
        kind, way = node.attrs["kind"], way_between(node.attrs["axes"], self.target)
        sent = self.number(group_bytes(node)) / group_size(node)
        passes = 2 if kind is Kind.ALL_REDUCE else 1
        launch = self.target.get("model.launch_ns") + self.target.get("gmem.latency_ns")
        ns = launch + collective_ns(sent, passes, way, self.target)
        terms = _unnamed(round(sent / passes) if node.attrs["combine"] else 0, "received", node)
        start = max(self.now, self.link_free)
        target.ready_ns = self.link_free = self.occupy("link", kind.value, node, start, ns)
        target.in_flight = (source, terms)
        self.note_peak([])

    def loop(self, node: Node, carries: list[_Buffer]) -> list[_Buffer]:
        """Past its first trips, each takes as long as the last of those."""
        var, start, stop, step = (node.attrs[key] for key in ("var", "start", "stop", "step"))
        trips = self.number(Nest().bound(trip_count(start, stop, step)))
        for trip in range(min(trips, _TRIPS_FOLLOWED)):
            before, busy = self.now, dict(self.busy)
            self.sizes[var] = self.number(start + trip * step)
            carries = self.region(node.regions[0], carries)
        if (left := trips - _TRIPS_FOLLOWED) > 0:
            later = left * (self.now - before)
            self.now, self.link_free = self.now + later, self.link_free + later
            for buffer in set(carries):
                buffer.ready_ns += later
            self.busy = {n: ns + left * (ns - busy.get(n, 0.0)) for n, ns in self.busy.items()}
        return carries


def device_report(
    program: DeviceProgram, target: Target, stage: Callable[[Function], Function]
) -> Record:
    """Every dimension must be fixed. `stage` makes of each call what is priced."""
    device, body = _Device(program, target, stage), program.host.body
    device.arguments = [*map(device.new, body.params)]
    device.note_peak(device.region(body, device.arguments))
    rows: dict[tuple[object, ...], Record] = {}
    is_exact = True
    for node, runs, sent_bytes, exact in traffic(body, program.devices):
        kind, axes = node.attrs["kind"], node.attrs["axes"]
        row = rows.setdefault(
            (node.span, kind, axes),
            {"kind": kind.value, **place(node.span), "axes": [axis.name for axis in axes]}
            | {"group": group_size(node), "over": way_between(axes, target).name}
            | {"runs": 0, "sent_bytes": 0, "ns": 0},
        )
        row["runs"] = tidy(row["runs"] + runs)
        row["sent_bytes"] += sent_bytes
        row["ns"] = tidy(row["ns"] + device.busy.get(node, 0.0))
        is_exact &= exact
    compute = sum(ns for node, ns in device.busy.items() if node.op is CALL)
    link = sum(device.busy.values()) - compute
    exposed = min(link, max(0.0, device.now - compute))
    return {
        "count": program.devices,
        "collectives": [*rows.values()],
        "sent_bytes": sum(row["sent_bytes"] for row in rows.values()),
        "precision": "exact" if is_exact else "upper_bound",
        "argument_bytes": sum(buffer.bytes for buffer in device.arguments),
        "peak_bytes": device.peak,
        "tiles": [
            {**buffer.tile, "bytes": buffer.bytes}
            for buffer in sorted(device.at_peak, key=lambda buffer: -buffer.bytes)
            if buffer.bytes
        ],
        "capacity_bytes": target.capacity("gmem"),
        "compute_ns": round(compute),
        "communication_ns": round(link),
        "exposed_ns": round(exposed),
        "hidden_ns": round(link) - round(exposed),
        "predicted_ns": round(device.now),
        "timeline": device.spans,
    }
