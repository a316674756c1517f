"""Orders the steps of one region in time, and finds which of them decide its length.

A unit has three lanes: one copies between device memory and the chip, one computes, and one talks
to other devices. A step starts when its inputs are ready and its lane is free. A loop, a call or a
mesh takes every lane.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from tilewright.analysis.sites import OpSite
from tilewright.ir import MESH, READ_INDEX, Value
from tilewright.ops.collectives import START
from tilewright.sym import Var

LANES = ("copy", "compute", "link")


@dataclass(eq=False)
class Subplan:
    """A region inside a step. A trip takes `plan.span * scale`; the next starts `stride` later."""

    plan: Plan
    ns: float
    """What it adds to the step's time."""
    offset: float = 0.0
    scale: float = 1.0


@dataclass(eq=False)
class PlanStep:
    kind: str
    site: OpSite
    ns: float
    """For the mean trip: from its start until its results are ready."""
    busy: dict[str, float]
    """The time for which it uses each lane."""
    parts: tuple[Subplan, ...] = ()
    trips: float = 1.0
    stride: float = 0.0
    loads: bool = False
    start: float = 0.0
    share: float = 0.0
    """The part of its region's time for which it is on the critical path."""

    @property
    def end(self) -> float:
        return self.start + self.ns

    def holds(self, lane: str) -> float:
        busy = self.busy.get(lane, 0.0)
        return self.ns if self.parts and busy else busy


@dataclass(eq=False)
class Plan:
    steps: list[PlanStep] = field(default_factory=list)
    span: float = 0.0
    busy: dict[str, float] = field(default_factory=lambda: dict.fromkeys(LANES, 0.0))
    waits_for_carry: bool = False
    """A load depends on the region's parameters, so it cannot start a trip early."""
    critical_ns: float = 0.0


_Ready = tuple[float, PlanStep | None]


def arrange(params: tuple[Value, ...], items: list[tuple[OpSite, PlanStep | None]]) -> Plan:
    """`items` are in program order. A site with no step takes no time."""
    plan = Plan()
    ready: dict[Value | Var, _Ready] = {}
    carried: set[Value | Var] = set(params)
    free: dict[tuple[str, int, float], _Ready] = {}
    cause: dict[PlanStep, _Ready] = {}
    for site, step in items:
        node = site.node
        inputs = (*node.inputs, *node.variables)
        outputs = (node.attrs["var"],) if node.op is READ_INDEX else node.results
        awaited = (ready[x] for x in inputs if x in ready)
        after = max(awaited, key=lambda each: each[0], default=(0.0, None))
        if not carried.isdisjoint(inputs):
            carried.update(outputs)
            plan.waits_for_carry |= bool(step and step.loads)
        if step and node.op is START:  # it holds nothing up: its `wait` does
            step.start = max(ns for ns, _ in (after, *free.values()))
            plan.steps.append(step)
        elif step:
            lanes = LANES if step.parts else tuple(step.busy)
            low, high = _units(site)
            for (lane, first, last), until in free.items():
                if lane in lanes and first <= high and low <= last and until[0] > after[0]:
                    after = until
            step.start, cause[step] = after[0], after
            for lane in lanes:
                held = step.ns if step.parts else step.busy[lane]
                free[lane, low, high] = (step.start + held, step)
            for lane, ns in step.busy.items():
                plan.busy[lane] += ns
            plan.steps.append(step)
            after = (step.end, step)
        ready.update(dict.fromkeys(outputs, after))
    last_step = max(cause, key=lambda step: step.end, default=None)
    moment = plan.span = last_step.end if last_step else 0.0
    plan.busy = {lane: min(ns, plan.span) for lane, ns in plan.busy.items()}
    while last_step and moment:
        last_step.share = (moment - last_step.start) / plan.span
        moment, last_step = cause[last_step]
    return plan


def _units(site: OpSite) -> tuple[int, float]:
    """The first and last block that a site runs on. Meshes of other blocks may run beside it."""
    if site.node.op is not MESH or site.body.kernel is None:
        return 0, math.inf
    axes = [axis for axis in site.node.attrs["mesh"].axes if axis.level == "cta"]
    first = sum(axis.offset for axis in axes)
    return first, first + sum((a.size - 1) * a.stride for a in axes) if axes else math.inf


def repeat(plan: Plan, trips: float, stages: int) -> tuple[float, float]:
    """The time of a loop, and from one trip to the next, if `stages` trips can be under way at
    once. Its steps' shares become shares of the whole loop."""
    held = {lane: sum(step.holds(lane) for step in plan.steps) for lane in LANES}
    fullest = max(LANES, key=held.__getitem__)
    stride = min(plan.span, max(held[fullest], plan.span / stages))
    first, rest = min(1.0, trips) * plan.span, max(0.0, trips - 1) * stride
    if rest and stride == held[fullest] < plan.span:
        for step in plan.steps:
            step.share = (first * step.share + rest * step.holds(fullest) / stride) / (first + rest)
    return first + rest, stride
