"""Counts as plain data: for the whole program, each function, each line and each op.

A count is a number or, while a dimension is open, the text of a formula.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tilewright import sym
from tilewright.analysis.advice import label
from tilewright.analysis.cost import Cost, Tally, flops
from tilewright.analysis.figures import Figures
from tilewright.analysis.sites import CallFrame, OpSite
from tilewright.analysis.spans import Record, place, tidy
from tilewright.cost.usage import GMEM_READ, GMEM_WRITE, MOVES, Key
from tilewright.errors import Span
from tilewright.ir import Node
from tilewright.sym import Int


def plain(value: Int) -> int | str:
    return value if isinstance(value, int) else sym.render(value)


def headline(cost: Cost) -> dict[str, Int]:
    reads, writes = (cost.get(key, 0) for key in (GMEM_READ, GMEM_WRITE))
    return {"flops": flops(cost), "gmem_read_bytes": reads, "gmem_write_bytes": writes}


def _plain_values(counts: Mapping[str, Int]) -> dict[str, int | str]:
    return {name: plain(amount) for name, amount in counts.items()}


def _sums(cost: Cost, by: str, *kinds: str) -> dict[str, int | str]:
    sums: dict[str, Int] = {}
    for key in sorted(cost):
        if key.kind in kinds:
            sums[getattr(key, by)] = sums.get(getattr(key, by), 0) + cost[key]
    return _plain_values(sums)


def counts(cost: Cost) -> Record:
    storages = dict.fromkeys(sorted(key.place for key in cost if key.kind in ("read", "write")))
    return {
        "flops": _sums(cost, "dtype", "flop"),
        "other_ops": _sums(cost, "kind", *{key.kind for key in cost} - {"flop", *MOVES}),
        "traffic": {
            name: {way: plain(cost.get(Key(way, name), 0)) for way in ("read", "write")}
            for name in storages
        },
        "communication": {  # units take in as much as they send
            level: {"read": amount, "write": amount} for level, amount in sent(cost).items()
        },
    }


def sent(cost: Cost) -> dict[str, int | str]:
    return _sums(cost, "place", "sent")


def operations(total: Cost, per_unit: Cost) -> list[Record]:
    return [
        {
            "kind": key.kind,
            "unit": key.place,
            "dtype": key.dtype,
            "total": plain(total[key]),
            "per_unit": plain(per_unit.get(key, 0)),
        }
        for key in sorted(total)
        if key.kind not in MOVES
    ]


def spread_counts(tally: Tally, levels: list[str]) -> Record:
    """Each count as `{total, per_unit}`, with a share for each level, under TileFoundry's keys."""
    whole, *shares = (counts(tally.total(level)) for level in (None, *levels))

    def paired(group: str, nothing: Any) -> Record:
        return {
            name: {"total": total, "per_unit": [s[group].get(name, nothing) for s in shares]}
            for name, total in whole[group].items()
        }

    work = {group: paired(group, 0) for group in ("flops", "other_ops")}
    idle = {"read": 0, "write": 0}
    traffic = {"storage": paired("traffic", idle), "communication": paired("communication", idle)}
    return {
        "compute-cost": {"topologies": levels, **work, "precision": tally.precision.name},
        "memory": {"topologies": levels, "traffic": traffic},
    }


def functions(
    figures: Figures, module: str, operands: bool, intervals: Mapping[Node, Record]
) -> list[Record]:
    """Each function of the source, the entry first. Its figures cover all its calls and callees."""
    levels = [topology.level for topology in figures.function.topologies]
    groups: dict[tuple[str, Span | None], list[CallFrame]] = {}
    for frame in figures.frames:
        groups.setdefault((frame.function.name, frame.function.span), []).append(frame)
    records = []
    for (name, span), frames in groups.items():
        tally = Tally()
        # Units that make a call together count as one.
        calls = sum(frame.repeats * frame.body.nest.total(1).value for frame in frames)
        for frame in frames:
            tally.include(figures.tallies[frame], frame.repeats)
        record = {"function": f"{module}.{name}" if module else name, **place(span)}
        record |= {"call_count": plain(calls), **_plain_values(headline(tally.total()))}
        if not figures.function.dims:
            plans = (figures.timeline.plans.get(frame.body) for frame in frames)
            record["predicted_ns"] = tidy(sum(plan.critical_ns for plan in plans if plan))
        record["totals"] = counts(tally.total())
        record["function_records"] = spread_counts(tally, levels)
        record["calls"] = _ops(frames, operands, intervals)
        records.append(record)
    return records


def _ops(frames: list[CallFrame], operands: bool, intervals: Mapping[Node, Record]) -> list[Record]:
    by_node: dict[Node, list[OpSite]] = {}
    for frame in frames:
        for site in frame.sites:
            if site.price.cost:
                by_node.setdefault(site.node, []).append(site)
    records = []
    for node, sites in by_node.items():
        record: Record = {"value": f"{label(node.results[0])}:{node.span.line if node.span else 0}"}
        record |= {"op": node.op.name, **place(node.span), **counts(_total(sites))}
        if node in intervals:
            record["performance"] = {"timeline": intervals[node]}
        records.append(record | {"operands": _operands(sites)} if operands else record)
    return records


def _operands(sites: list[OpSite]) -> list[Record]:
    first = sites[0]
    names = [label(value) if value else "" for value in first.read_operands]
    names += [label(first.node.results[0])] * len(first.work.writes)
    moves = [("read", type) for type in first.work.reads]
    moves += [("write", type) for type in first.work.writes]
    amounts = (
        [amount * site.body.frame.repeats for amount in (*site.price.reads, *site.price.writes)]
        for site in sites
    )
    return [
        {"name": name, "access": access, "storage": type.storage.value, "bytes": plain(sum(each))}
        for name, (access, type), *each in zip(names, moves, *amounts, strict=True)
        if sum(each) != 0
    ]


def _total(sites: list[OpSite]) -> Cost:
    tally = Tally()
    for site in sites:
        tally.add(site.price.cost, site.body.mesh, site.body.frame.repeats)
    return tally.total()


def lines(figures: Figures) -> list[Record]:
    """Each line's own ops, apart from what it calls or encloses. So the lines add up."""
    times = {} if figures.function.dims else figures.timeline.own_ns
    by_line: dict[tuple[str, int], list[OpSite]] = {}
    for site in dict.fromkeys((*figures.ops(), *times)):
        by_line.setdefault((site.node.span or Span("", 0))[:2], []).append(site)
    records = []
    for _, sites in sorted(by_line.items()):
        span = sites[0].node.span
        record = place(span) | {"text": span.text.strip() if span else ""}
        record |= _plain_values(headline(_total(sites)))
        record["precision"] = max(site.precision for site in sites).name
        if not figures.function.dims:
            record["predicted_ns"] = tidy(sum(times.get(site, 0.0) for site in sites))
        records.append(record)
    return records
