"""Costs by the user's modules and calls: a tree in which each row includes those below it.

Numbered siblings that do the same work, as a model's layers do, fold into one row. A callee is
summed once however often it is called, and only the costliest rows are spelled out.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from tilewright.analysis.cost import flops
from tilewright.analysis.figures import Figures
from tilewright.analysis.nest import number
from tilewright.analysis.parts import add_parts
from tilewright.analysis.sites import CallFrame, OpSite
from tilewright.analysis.spans import Record, tidy
from tilewright.cost.rates import moved
from tilewright.cost.usage import Key
from tilewright.ir import CALL
from tilewright.ops.collectives import WAIT

OWN = "(own)"
"""The name of a row for what a module does outside those below it."""
_KEYS = ("predicted_ns", "flops", "bytes", "launches", "launch_ns", "communication_ns")
_MOST_ROWS = 2000
_ALIKE = 0.05
"""Fusion may move a little of the first or the last layer's work to its neighbour."""


@dataclass(eq=False)
class _Work:
    """An op's amounts, or a callee's with the parts that they are the sum of."""

    amounts: Mapping[str, float]
    parts: _Parts = field(default_factory=dict)
    runs: float = 1
    """The trips of the loops around all of it, which its amounts cover."""


_Parts: TypeAlias = dict[tuple[tuple[str, ...], _Work], float]
"""How often some work is done, at each path below a row."""


def scope_of(site: OpSite) -> str:
    """A compiled kernel belongs to one module, whatever it fuses."""
    is_compiled = site.kernel is not None and "dispatch" in site.kernel.node.attrs
    span = (site.kernel if site.kernel and is_compiled else site).node.span
    scope = span.scope if span else ""
    return "" if is_compiled and scope == site.body.frame.function.name else scope


def module_tree(figures: Figures, measured: Figures | None = None) -> Record:
    callees: dict[CallFrame, _Work] = {}
    for frame in reversed(figures.frames):
        parts: _Parts = defaultdict(float)
        own: dict[str, Counter[str]] = defaultdict(Counter)
        runs: dict[str, float] = {}
        for site in frame.sites:
            if site.node.op is CALL and site.inner[0].frame in callees:
                path = _path(scope_of(site) or site.name)
                parts[path, callees[site.inner[0].frame]] += number(site.calls)
            elif site.price.cost or site.kernel is site or site in figures.timeline.own_ns:
                own[scope := scope_of(site)].update(_amounts(site, figures, measured))
                launch = site.kernel if site.kernel and site.kernel.body.frame is frame else site
                runs[scope] = min(runs.get(scope, math.inf), launch.body.runs or math.inf)
        parts |= {(_path(scope), _Work(own[scope], runs=runs[scope])): 1 for scope in own}
        callees[frame] = _Work(dict.fromkeys(_KEYS, 0) | _total(parts), parts)
    return dict.fromkeys(_KEYS, 0) | _tree(figures.function.name, callees[figures.frames[0]].parts)


def tree_of(name: str, entries: Iterable[tuple[str, Mapping[str, float]]]) -> Record:
    """From amounts by scope."""
    return _tree(name, {(_path(scope), _Work(amounts)): 1 for scope, amounts in entries})


def _path(scope: str) -> tuple[str, ...]:
    return tuple(filter(None, scope.split(".")))


def _amounts(site: OpSite, figures: Figures, measured: Figures | None) -> dict[str, float]:
    """For one repeat of its frame."""
    cost = {key: number(amount) for key, amount in site.price.cost.items()}
    repeats, timeline = number(site.body.frame.repeats), figures.timeline
    ns = timeline.own_ns.get(site, 0.0) / repeats
    launches = site.body.runs if site in figures.kernels else 0
    communicates = site.node.op is WAIT or Key("sent", "gpu") in cost
    launch_ns = min(ns, launches * timeline.launch_ns)
    return {
        "predicted_ns": ns,
        **({"measured_ns": measured.timeline.own_ns.get(site, 0.0)} if measured else {}),
        "flops": number(flops(cost)),
        "bytes": moved(cost, "gmem"),
        "launches": launches,
        "launch_ns": launch_ns,
        "communication_ns": (ns - launch_ns) * communicates,
    }


def _total(parts: _Parts) -> dict[str, float]:
    total: dict[str, float] = defaultdict(float)
    for (_, work), times in parts.items():
        for key, amount in work.amounts.items():
            total[key] += amount * times
    return total


def _below(parts: _Parts) -> dict[str, _Parts]:
    """By the next name in their paths."""
    rows: dict[str, _Parts] = defaultdict(lambda: defaultdict(float))
    for (path, work), times in parts.items():
        inside = work.parts if work.parts and not path else {(path, work): 1}
        for (names, each), count in inside.items():
            rows[names[0] if names else OWN][names[1:], each] += times * count
    return {} if [*rows] == [OWN] else rows


def _runs(parts: _Parts) -> float:
    """How often all of some work is done."""
    found = (times * work.runs for (_, work), times in parts.items())
    return max(1, min((runs for runs in found if 0 < runs < math.inf), default=1))


def _folded(whole: _Parts, runs: float) -> list[tuple[str, int, _Parts]]:
    """The rows below one that has so many `runs`. Each has its name, the siblings, calls and trips
    that it stands for, and the parts of them all."""
    rows = _below(whole)

    def are_alike(a: str, b: str) -> bool:
        pairs = [(totals[a][key], totals[b][key]) for key in ("flops", "bytes")]
        is_close = all(math.isclose(*pair, rel_tol=_ALIKE) for pair in pairs)
        return is_close and names[a] == names[b]

    numbered = [name for name in rows if name.isdecimal()]
    totals = {name: _total(rows[name]) for name in numbered}
    names = {name: {*_below(rows[name])} for name in numbered}
    groups: dict[str, list[str]] = {}
    for name in rows:
        firsts = (first for first in groups if first in totals and name in totals)
        groups.setdefault(next((x for x in firsts if are_alike(x, name)), name), []).append(name)
    result = []
    for members in groups.values():
        parts: _Parts = defaultdict(float)
        for key, times in itertools.chain(*(rows[name].items() for name in members)):
            parts[key] += times
        count = sum(1 if x == OWN else max(1, round(_runs(rows[x]) / runs)) for x in members)
        result.append((_ranges(members) if members[1:] else members[0], count, parts))
    return result


def _ranges(names: Iterable[str]) -> str:
    """As in `0-3,5`."""
    numbers = enumerate(sorted(map(int, names)))
    runs = ([n for _, n in run] for _, run in itertools.groupby(numbers, lambda x: x[1] - x[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def _tree(name: str, whole: _Parts) -> Record:
    pending: list[tuple[float, int, Record, _Parts]] = []
    numbers = itertools.count()

    def row(name: str, count: int, parts: _Parts) -> Record:
        total = _total(parts)
        record = {"name": name, "count": count, **{key: tidy(x) for key, x in total.items()}}
        ns = total.get("measured_ns", total["predicted_ns"])
        heapq.heappush(pending, (-ns, next(numbers), record, parts))
        return record

    root, room = row(name, 1, whole), _MOST_ROWS
    while pending and room > 0:
        *_, record, parts = heapq.heappop(pending)
        below = _folded(parts, 1 if record is root else _runs(parts))
        while len(below) == 1 and record is not root:  # `encoder` and `layers` are one row
            ((name, count, parts),) = below
            record |= {"name": f"{record['name']}.{name}", "count": record["count"] * count}
            below = _folded(parts, _runs(parts))
        if below:
            record["children"] = [row(*each) for each in below]
            room -= len(below)
    add_parts(root)
    return root
