"""What `profile` returns: measured times beside predicted ones, as data and as tables."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from tilewright.analysis.kernels import Roofline
from tilewright.analysis.modules import tree_of
from tilewright.analysis.spans import tidy
from tilewright.analysis.units import show_time
from tilewright.errors import plural
from tilewright.report.labels import Record, sizes, title
from tilewright.report.modules import module_table
from tilewright.report.table import percent, table

VERSION = 1
_ROWS = 24
_SUMS = ("measured_ns", "predicted_ns", "roofline_ns", "flops", "bytes", "launches")
_LAYER = re.compile(r"(?<![^.])\d+(?=\.)")


@dataclass(frozen=True, repr=False)
class Profile:
    """The time of each kernel in one call. `str()` gives tables, and `to_dict()` everything."""

    analyses: Sequence[Record]
    """One for each compiled program, with its measured times and its number of `calls`."""

    def to_dict(self) -> Record:
        """Plain data, as `--json` writes it."""
        first = self.analyses[0]
        name = title(first) if len(self.analyses) == 1 else plural(len(self.analyses), "program")
        kernels = [_kernel(k, x["share_of_cores"]) for x in self.analyses for k in x["kernels"]]
        kernels.sort(key=lambda kernel: kernel["number"])
        quoted = (line for analysis in self.analyses for line in analysis["lines"])
        texts = {(line["file"], line["line"]): line["text"] for line in quoted}
        lines = [
            {"file": k["file"], "line": k["line"], "text": texts.get((k["file"], k["line"]), "")}
            | sums
            for k, sums in _grouped(kernels, lambda k: (k["file"], k["line"]))
        ]
        return {
            "version": VERSION,
            "function": name,
            "target": first["target"],
            "target_description": first["target_description"],
            "dims": {dim: n for analysis in self.analyses for dim, n in analysis["dims"].items()},
            "calls": min(analysis["calls"] for analysis in self.analyses),
            "totals": _sums(kernels),
            "modules": _sums([]) | tree_of(name, ((k["scope"], _sums([k])) for k in kernels)),
            "kernels": kernels,
            "lines": lines,
        }

    def html(self) -> str:
        """The page of `analyze`, with the measured times."""
        from tilewright.report.html import html_report

        return html_report(self.analyses)

    def perfetto(self) -> str:
        """The measured timeline, as JSON in the Trace Event Format."""
        from tilewright.report.perfetto import perfetto_trace

        return perfetto_trace(self.analyses)

    def text(self, rows: int = _ROWS) -> str:
        """Each table has about so many `rows` at most."""
        report = self.to_dict()
        totals, target = report["totals"], report["target_description"] or report["target"]
        measured, predicted, roof = (totals[key] for key in _SUMS[:3])
        summary = [
            f"{report['function']} on {target}{sizes(report)}",
            f"  {show_time(measured)} in {plural(totals['launches'], 'launch')}, "
            f"each at its median over {plural(report['calls'], 'call')}",
            f"  {show_time(predicted)} predicted, and {show_time(roof)} at the kernels' roofs",
        ]
        blocks = [summary, module_table(report["modules"], rows)]
        blocks += [_kernel_table(report, rows), _line_table(report, rows // 2)]
        return "\n\n".join("\n".join(block) for block in blocks if block)

    def __str__(self) -> str:
        return self.text()

    __repr__ = __str__


def _kernel(kernel: Record, share_of_cores: float) -> Record:
    """Its counts are for the launches that ran, where data decides their number."""
    runs, limits = kernel["measured_launches"], kernel["roofline"]
    roof = Roofline(limits["compute_ns"] / share_of_cores, limits["memory_ns"])
    share = runs / kernel["launches"]
    kept = ("number", "name", "scope", "file", "line", "ops", "notes", "measured_ns")
    return {key: kernel[key] for key in kept} | {
        "predicted_ns": tidy(kernel["predicted_ns"] * share),
        "roofline_ns": tidy(roof.ideal_ns * runs),
        "bound_by": roof.bound_by,
        "flops": round(kernel["flops"] * share),
        "bytes": round(kernel["distinct_bytes"] * share),
        "launches": runs,
    }


def _sums(kernels: Sequence[Record]) -> Record:
    return {key: tidy(sum(kernel[key] for kernel in kernels)) for key in _SUMS}


def _grouped(
    kernels: Iterable[Record], key: Callable[[Record], Hashable]
) -> list[tuple[Record, Record]]:
    """The first kernel and the sums of each group, slowest first."""
    groups: dict[Hashable, list[Record]] = {}
    for kernel in kernels:
        groups.setdefault(key(kernel), []).append(kernel)
    pairs = ((members[0], _sums(members)) for members in groups.values())
    return sorted(pairs, key=lambda pair: -pair[1]["measured_ns"])


def _place(record: Record) -> str:
    return f"{os.path.basename(record['file'])}:{record['line']}" if record["file"] else ""


def _times(sums: Record, report: Record) -> list[object]:
    ns = sums["measured_ns"]
    share = percent(ns, report["totals"]["measured_ns"])
    return [show_time(ns), share, show_time(sums["predicted_ns"]), percent(sums["roofline_ns"], ns)]


def _kernel_table(report: Record, most: int) -> list[str]:
    """The same kernel of each layer is one row."""

    def same(kernel: Record) -> Hashable:
        scope, layers = _LAYER.subn("*", kernel["scope"] + ".")
        return scope, layers or _place(kernel), *(kernel[key] for key in ("ops", "flops", "bytes"))

    groups = _grouped((kernel for kernel in report["kernels"] if kernel["launches"]), same)
    rows = [
        [
            _LAYER.sub("*", k["name"]) if sums["launches"] > k["launches"] else k["name"],
            *(_place(k), round(sums["launches"]), *_times(sums, report), k["bound_by"]),
            *(f"{sums[key] / max(1, sums['measured_ns']):,.1f}" for key in ("flops", "bytes")),
            k["ops"],
        ]
        for k, sums in groups[:most]
    ]
    header = ["kernel", "line", ">launches", ">time", ">share", ">predicted", ">of roof", "roof"]
    return table([*header, ">GFLOP/s", ">GB/s", "holds"], rows, total=len(groups))


def _line_table(report: Record, most: int) -> list[str]:
    lines = report["lines"]
    rows = [[_place(line), *_times(line, report), line["text"]] for line in lines[:most]]
    return table(["line", ">time", ">share", ">predicted", ">of roof", ""], rows, total=len(lines))
