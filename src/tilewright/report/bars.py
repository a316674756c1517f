"""An analysis's timeline as the pictures draw it: without wrappers, and with memory at each op."""

from __future__ import annotations

import bisect

from tilewright.report.labels import Record

Series = dict[str, list[list[float]]]

_COPIED = (
    "kind",
    "name",
    "file",
    "line",
    "start_ns",
    "end_ns",
    "critical",
    "lane",
    "kernel",
    "ops",
)


def bars(report: Record) -> Record:
    """The root bar. A bar has `children` or a `lane`. A loop's children are its first trip, and it
    has `trips` and `stride_ns` only if more follow. `live` is the most bytes in each storage.
    A bar of the link has the name of the collective that its `op` becomes."""
    root = _bar(report["performance"]["timeline"], report["memory"]["over_time"])
    kinds: dict[tuple[str, int], dict[str, None]] = {}
    for each in report.get("devices", {}).get("collectives", ()):
        kinds.setdefault((each["file"], each["line"]), {})[each["kind"]] = None
    pending = [root] if kinds else []
    for bar in pending:
        pending += bar.get("children", ())
        if bar.get("lane") == "link" and (own := kinds.get((bar["file"], bar["line"]))):
            bar |= {"op": bar["name"], "name": " / ".join(own)}
    return root


def _bar(span: Record, memory: Series) -> Record:
    bar = {key: span[key] for key in _COPIED if key in span}
    children = [_bar(child, memory) for child in _unwrapped(span)]
    if not children:
        bar["live"] = [_live_at(points, span["start_ns"]) for points in memory.values()]
        return bar if "lane" in bar else bar | {"children": [], "folded": span.get("folded", False)}
    bar["children"] = children
    bar["live"] = [max(sizes) for sizes in zip(*(c["live"] for c in children), strict=True)]
    if span.get("trips", 1) > 1:
        # The report's stride is rounded, and a billion trips would multiply the difference.
        after_first = span["end_ns"] - max(child["end_ns"] for child in children)
        bar |= {"trips": span["trips"], "stride_ns": max(0, after_first) / (span["trips"] - 1)}
        _mark_hidden_loads(children, bar["stride_ns"])
    return bar


def _mark_hidden_loads(trip: list[Record], stride_ns: float) -> None:
    """Where computing fills the time from trip to trip, only the first waits for its loads."""
    computing = [bar for bar in trip if bar.get("lane") != "copy"]
    if computing and sum(bar["end_ns"] - bar["start_ns"] for bar in computing) > 0.99 * stride_ns:
        first = min(bar["start_ns"] for bar in computing)
        for bar in trip:
            if bar["start_ns"] < first:
                bar["hidden_later"] = True


def _unwrapped(span: Record) -> list[Record]:
    """Its children, with a single wave or a call's only mesh replaced by what that holds."""
    children = span.get("children", [])
    result: list[Record] = []
    for child in children:
        is_one_wave = child["kind"] == "waves" and child["trips"] <= 1
        is_only_mesh = child["kind"] == "mesh" and len(children) == 1 and "trips" not in span
        is_wrapper = (is_one_wave or is_only_mesh) and child.get("children")
        result += _unwrapped(child) if is_wrapper else [child]
    return result


def _live_at(points: list[list[float]], ns: float) -> float:
    """Of ops that start together, the one that sees the most."""
    first = bisect.bisect_left(points, ns, key=lambda point: point[0])
    last = bisect.bisect_right(points, ns, key=lambda point: point[0])
    return max((size for _, size in points[min(first, last - 1) : last]), default=0)
