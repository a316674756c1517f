"""The user's source, with each line's cost beside it."""

from __future__ import annotations

from tilewright.analysis.units import show_bytes, show_count, show_time
from tilewright.report.labels import Record
from tilewright.report.listing import own_lines
from tilewright.report.table import table

_COUNTS = {"flops": show_count, "gmem_read_bytes": show_bytes, "gmem_write_bytes": show_bytes}
_SIGNS = {"exact": "", "upper_bound": "<=", "estimate": "~"}
_LONGEST_GAP = 12
_MOST_LINES = 400


def annotated_source(report: Record) -> list[str]:
    """Each function from its first line to the last that costs anything. Of a very long program,
    only the costliest lines."""
    lines = [line for line in report["lines"] if line["file"]]
    starts = [(f["file"], f["line"]) for f in report["functions"] if f["file"]]
    marked: dict[tuple[str, int], Record] = {start: {} for start in starts}
    note = []
    if is_cut := len(lines) > _MOST_LINES:
        note = [f"  The {_MOST_LINES} costliest of {len(lines):,} lines; --json has them all."]
        lines = sorted(lines, key=lambda line: -line.get("predicted_ns", 0))[:_MOST_LINES]
    marked |= {(line["file"], line["line"]): line for line in lines}
    files: dict[str, list[list[object]]] = {}
    shown, last = own_lines([report]), 0
    for (file, number), line in sorted(marked.items(), key=lambda item: item[0]):
        rows, text, gap = files.setdefault(file, []), shown[file], range(last + 1, number)
        if rows and len(gap) < _LONGEST_GAP and not is_cut and all(n in text for n in gap):
            rows += [_row(report, text, between, {}) for between in gap]
        elif rows and gap:
            rows.append(["", "", "", "", "", "..."])
        rows.append(_row(report, text, number, line))
        last = number
    header = [">FLOPs", ">read", ">written", ">time", ">line"]
    return [text for file, rows in files.items() for text in table([*header, file], rows)] + note


def _row(report: Record, own: dict[int, str], number: int, line: Record) -> list[object]:
    text = own.get(number, "").expandtabs(4).rstrip()
    if report["open_dims"]:
        names = zip(("FLOPs", "read", "written"), _COUNTS, strict=True)
        formulas = [f"{name} {line[key]}" for name, key in names if line.get(key)]
        comment = f"  # {'; '.join(formulas)}" if formulas else ""
        return ["", "", "", "", str(number), text + comment]
    bound = _SIGNS[line.get("precision", "exact")]
    cells = [bound + show(line[key]) if line.get(key) else "" for key, show in _COUNTS.items()]
    ns = line.get("predicted_ns") if "performance" in report else None
    return [*cells, show_time(ns) if ns else "", str(number), text]
