"""The tree of modules and calls as a table."""

from __future__ import annotations

import heapq
from collections.abc import Iterator

from tilewright.analysis.units import show_bytes, show_count, show_time
from tilewright.report.labels import Record, time_of
from tilewright.report.table import percent, table

_ROWS = 32


def module_table(root: Record, most: int = _ROWS) -> list[str]:
    """The costliest rows are opened, while there is room. Nothing, if there is only the root."""
    if "children" not in root:
        return []
    opened, pending = set(), [(0.0, 0, root)]
    while pending:
        *_, node = heapq.heappop(pending)
        if (children := node.get("children")) and (len(children) <= most or node is root):
            most -= len(children)
            opened.add(id(node))
            for child in children:
                heapq.heappush(pending, (-time_of(child), id(child), child))

    def rows(node: Record, depth: int) -> Iterator[list[object]]:
        yield [
            "  " * depth + node["name"] + f" (x {node['count']:,})" * (node["count"] > 1),
            *(show_time(time_of(node)), percent(time_of(node), time_of(root))),
            show_time(node["predicted_ns"]) if "measured_ns" in node else "",
            *(show_count(node["flops"]), show_bytes(node["bytes"]), round(node["launches"])),
        ]
        for child in node["children"] if id(node) in opened else ():
            yield from rows(child, depth + 1)

    overheads = {"launches": root.get("launch_ns"), "communication": root.get("communication_ns")}
    totalled = [
        [f"of which {name}", show_time(ns), percent(ns, time_of(root)), *[""] * 4]
        for name, ns in overheads.items()
        if ns
    ]
    header = ["module or call", ">time", ">share", ">predicted", ">FLOPs", ">gmem", ">launches"]
    return table(header, [*rows(root, 0), *totalled])
