"""Timelines in the Trace Event Format, the JSON that Perfetto opens.

Each analysis is a process. Its calls and loops nest on `program` tracks, its ops lie on a track
for each lane, and each storage has a counter. Perfetto needs the slices of a track to nest exactly,
in whole nanoseconds, so times are rounded first and whatever then overlaps gets another track.
"""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright._version import __version__
from tilewright.errors import ArgumentError, Span
from tilewright.report.bars import bars
from tilewright.report.labels import Record, sizes, title

VERSION = 1
_SHOWN_TRIPS = (64, 16, 8, 4, 2)
_MOST_SLICES = 50_000
_LONGEST_NS = 1 << 62
_EXACT_DIGITS = 14
"""Times are written as floats, in microseconds."""
_STRUCTURE = "program"
_LANES = (_STRUCTURE, "copy", "compute", "link")


@dataclass(eq=False)
class _Slice:
    name: str
    start: int
    end: int
    bar: Record
    parent: _Slice | None
    is_leaf: bool = False

    @property
    def lane(self) -> str:
        return str(self.bar.get("lane", _STRUCTURE))

    def holds(self, later: _Slice) -> bool:
        """A trip has its loop's bar, and so may hold what the loop does."""
        return later.end <= self.end and later.parent is not None and later.parent.bar is self.bar


def perfetto_trace(reports: Sequence[Record]) -> str:
    tids = itertools.count(len(reports) + 1)
    events = [
        {**event, "pid": pid}
        for pid, report in enumerate(reports, 1)
        for event in _events(report, tids, _MOST_SLICES // len(reports))
    ]
    about = {"format": "tilewright trace", "version": VERSION, "tilewright": __version__}
    trace = {"traceEvents": events, "displayTimeUnit": "ns", "metadata": about}
    return json.dumps(trace, separators=(",", ":")) + "\n"


def _events(report: Record, tids: Iterator[int], most_slices: int) -> Iterator[Record]:
    root, kind = bars(report), "measured" if "measured_ns" in report["totals"] else "predicted"
    name = f"{title(report)} on {report['target']}{sizes(report)} ({kind})"
    if root["end_ns"] > _LONGEST_NS:
        entry = report["functions"][0]
        raise ArgumentError(
            f"{name} takes over a century, which a trace cannot hold",
            span=entry["file"] and Span(entry["file"], entry["line"]),
            help="give smaller sizes, or use --html",
        )
    yield {"ph": "M", "name": "process_name", "args": {"name": name}}
    shown = next((n for n in _SHOWN_TRIPS if _count(root, n) <= most_slices), 1)
    slices = list(_Unroller(root["end_ns"], shown).slices(root, 0, None))
    for lane in _LANES:
        for number, track in enumerate(_tracks([s for s in slices if s.lane == lane]), 1):
            tid = next(tids)
            label = lane if number == 1 else f"{lane} {number}"
            yield {"ph": "M", "name": "thread_name", "tid": tid, "args": {"name": label}}
            yield from (_complete(piece, tid) for piece in track)
    yield from _counters(list(report["memory"]["over_time"]), slices)


def _count(bar: Record, shown: int) -> int:
    inner = sum(_count(child, shown) for child in bar.get("children", ()))
    return 2 + min(shown, math.ceil(bar["trips"])) * (1 + inner) if "trips" in bar else 1 + inner


class _Unroller:
    """Spells out the first `shown` trips of each loop. One slice stands for the rest."""

    def __init__(self, total_ns: float, shown: int) -> None:
        self.tick = 10 ** max(0, len(str(round(total_ns))) - _EXACT_DIGITS)
        self.shown = shown

    def cut(
        self, name: str, start: float, end: float, bar: Record, parent: _Slice | None
    ) -> _Slice:
        first, last = (round(ns / self.tick) * self.tick for ns in (start, end))
        if parent:
            first, last = (min(max(ns, parent.start), parent.end) for ns in (first, last))
        return _Slice(name, first, last, bar, parent)

    def slices(self, bar: Record, shift: float, parent: _Slice | None) -> Iterator[_Slice]:
        start, end = bar["start_ns"] + shift, bar["end_ns"] + shift
        children = bar.get("children", ())
        own = self.cut(bar["name"], start, end, bar, parent)
        own.is_leaf = not children
        yield own
        trips, stride = math.ceil(bar.get("trips", 1)), bar.get("stride_ns", 0)
        # Trips may overlap. One's slice lasts until the next starts and its own loops have ended.
        inner_ends = [
            child["end_ns"] - bar["start_ns"] for child in children if "lane" not in child
        ]
        begin, first_length = start, max([stride, *inner_ends])
        for trip in range(min(trips, self.shown)):
            if trips > 1:
                until = end if trip + 1 == trips else start + trip * stride + first_length
                yield self.cut(f"trip {trip + 1}", begin, until, bar, own)
                begin = until
            for child in children:
                shown = child | {"critical": False} if trip and "hidden_later" in child else child
                yield from self.slices(shown, shift + trip * stride, own)
        if trips > self.shown:
            rest = self.cut(f"trips {self.shown + 1:,} to {trips:,}, folded", begin, end, bar, own)
            rest.is_leaf = True
            yield rest


def _tracks(slices: list[_Slice]) -> list[list[_Slice]]:
    """A slice goes on the first track where it follows all others, or lies within its parent."""
    tracks: list[tuple[list[_Slice], list[_Slice]]] = []
    for piece in sorted(slices, key=lambda s: (s.start, s.end > s.start, -s.end)):
        for placed, stack in tracks:
            while stack and stack[-1].end <= piece.start:
                stack.pop()
            if not stack or stack[-1].holds(piece):
                placed.append(piece)
                stack.append(piece)
                break
        else:
            tracks.append(([piece], [piece]))
    return [placed for placed, _ in tracks]


def _complete(piece: _Slice, tid: int) -> Record:
    bar = piece.bar
    args = {"source": f"{bar['file']}:{bar['line']}"} if bar["file"] else {}
    args |= {key: bar[key] for key in ("critical", "trips", "stride_ns") if key in bar}
    times = {"ts": piece.start / 1000, "dur": (piece.end - piece.start) / 1000}
    return {"ph": "X", "name": piece.name, "cat": bar["kind"], **times, "tid": tid, "args": args}


def _counters(storages: list[str], slices: list[_Slice]) -> Iterator[Record]:
    """Over folded trips, a counter holds the most that they reach."""
    moments: dict[int, list[list[float]]] = {}
    for piece in slices:
        if piece.is_leaf:
            moments.setdefault(piece.start, []).append(piece.bar["live"])
    for at, storage in enumerate(storages):
        last = None
        for ns, lives in sorted(moments.items()):
            if (size := max(live[at] for live in lives)) != last:
                yield {
                    "ph": "C",
                    "name": f"live {storage}",
                    "ts": ns / 1000,
                    "args": {"bytes": size},
                }
            last = size
