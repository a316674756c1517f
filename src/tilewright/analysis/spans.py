"""The timeline as a tree of spans with absolute times, and the bytes live along it.

A loop's children are its first trip. A callee is spelled out at each call until the tree is
large, and from then on only at its first.
"""

from __future__ import annotations

from typing import Any

from tilewright.analysis.figures import Figures
from tilewright.analysis.kernels import KernelCost
from tilewright.analysis.liveness import Bytes
from tilewright.analysis.plan import Plan, PlanStep
from tilewright.errors import Span
from tilewright.ir import MESH, Node

Record = dict[str, Any]
ONCE: Record = {"trips": 1, "stride_ns": 0}
_MOST_REPEATED_SPANS = 20_000


def place(span: Span | None) -> Record:
    return {"file": span.file if span else None, "line": span.line if span else None}


def tidy(value: float) -> float:
    """Without the noise in a float's last digits."""
    rounded = round(value, 3)
    return int(rounded) if rounded == int(rounded) else rounded


class SpanTree:
    def __init__(self, figures: Figures, numbers: dict[KernelCost, int]) -> None:
        self._figures = figures
        self._numbers = numbers
        self._shown: set[Plan] = set()
        self._count = 0
        self._loops = [ONCE]
        self.intervals: dict[Node, Record] = {}
        """The first run of each op, with the trips of the loop nearest around it."""
        self._samples: list[tuple[float, Bytes]] = [(0.0, figures.liveness.entry.persistent)]
        function = figures.function
        self.root = _span("call", function.name, function.span, 0, figures.predicted_ns, True)
        self.root["children"] = self._children(figures.timeline.root, 0.0, 1.0, {}, True)

    def memory(self) -> dict[str, list[list[float]]]:
        """For each storage, the times at which its live bytes change, and the bytes from then."""
        series: dict[str, list[list[float]]] = {name: [] for name in self._figures.peak_bytes}
        for ns, live in sorted(self._samples, key=lambda sample: sample[0]):
            for storage, points in series.items():
                if not points or points[-1][1] != live.get(storage, 0):
                    points.append([tidy(ns), live.get(storage, 0)])
        return series

    def _children(
        self, plan: Plan, origin: float, scale: float, base: Bytes, critical: bool
    ) -> list[Record]:
        self._shown.add(plan)
        self._count += len(plan.steps)
        children = []
        for step in plan.steps:
            start = origin + step.start * scale
            children.append(self._step(step, start, scale, base, critical and step.share > 0))
        return children

    def _step(
        self, step: PlanStep, start: float, scale: float, base: Bytes, critical: bool
    ) -> Record:
        site, figures = step.site, self._figures
        source, end = site.node.span, start + step.ns * scale
        outer = inner = _span(step.kind, site.name, source, start, end, critical)
        if site.node.op is not MESH or not step.parts:  # a measured kernel is not opened
            inside = site.inner[0].sites if site.node.op is MESH else ()
            own = (
                figures.liveness.live[inside[0]] if inside else figures.liveness.live.get(site, {})
            )
            base = {name: base.get(name, 0) + own.get(name, 0) for name in base | own}
        if step.kind == "kernel":
            outer["kernel"] = self._numbers[figures.kernels[site]]
        if not step.parts:
            outer["lane"] = next(iter(step.busy))
            if dispatch := site.node.attrs.get("dispatch"):
                outer["ops"] = dispatch.launch.summary
            self._samples.append((start, base))
            times = {key: outer[key] for key in ("start_ns", "end_ns")}
            self.intervals.setdefault(site.node, times | self._loops[-1])
            return outer
        if step.kind == "kernel":
            launched = start + step.parts[0].offset * scale
            inner = _span("waves", "waves", source, launched, end, critical)
            launch = _span("launch", "launch", source, start, launched, critical)
            outer["children"] = [launch, inner]
        repeats = {"trips": tidy(step.trips), "stride_ns": tidy(step.stride * scale)}
        if step.kind in ("kernel", "loop"):
            inner |= repeats
        self._loops.append(repeats if step.kind == "loop" else self._loops[-1])
        inner["children"] = []
        for part in step.parts:
            if part.plan in self._shown and self._count > _MOST_REPEATED_SPANS:
                inner["folded"] = True
                continue
            origin = start + part.offset * scale
            inner["children"] += self._children(
                part.plan, origin, scale * part.scale, base, critical
            )
        self._loops.pop()
        return outer


def _span(
    kind: str, name: str, source: Span | None, start: float, end: float, critical: bool
) -> Record:
    times = {"start_ns": tidy(start), "end_ns": tidy(end)}
    return {"kind": kind, "name": name, **place(source), **times, "critical": critical}
