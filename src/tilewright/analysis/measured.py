"""A scheduled analysis with the times that its kernels took beside those that it predicts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tilewright.analysis import records
from tilewright.analysis.figures import Figures
from tilewright.analysis.kernels import KernelCost, whole_ns
from tilewright.analysis.modules import module_tree
from tilewright.analysis.plan import PlanStep
from tilewright.analysis.spans import Record, SpanTree, tidy
from tilewright.analysis.timeline import Timeline, Timing


class Measured(NamedTuple):
    """All the runs of one launch in one call."""

    ns: float
    runs: float


class _MeasuredTimeline(Timeline):
    """Nothing is known of a kernel's inside. Each trip of a loop takes the mean trip's time."""

    def __init__(self, figures: Figures, times: Mapping[str, Measured]) -> None:
        self.times = times
        super().__init__(figures.entry, figures.kernels, figures.target, {})

    def _launch(self, kernel: KernelCost) -> PlanStep:
        ns = self.times[kernel.site.name].ns / kernel.launches
        self.timings[kernel] = Timing(ns, kernel.blocks)
        return PlanStep("kernel", kernel.site, ns, {"compute": ns})


class _MeasuredFigures(Figures):
    def __init__(self, predicted: Figures, times: Mapping[str, Measured]) -> None:
        vars(self).update(vars(predicted), timeline=_MeasuredTimeline(predicted, times))

    @property
    def predicted_ns(self) -> int:
        return whole_ns(self.timeline.root.span)


def add_times(report: Record, figures: Figures, times: Mapping[str, Measured]) -> None:
    """`report` is the document of `figures`, and `times` are by the names of the launches. Its
    timeline and its rates become the measured ones."""
    measured = _MeasuredFigures(figures, times)
    positions = {kernel["name"]: at for at, kernel in enumerate(report["kernels"])}
    tree = SpanTree(measured, {x: positions[x.site.name] for x in figures.kernels.values()})
    report["performance"]["timeline"], report["memory"]["over_time"] = tree.root, tree.memory()
    report["performance"]["critical_path"] = []
    report["totals"]["measured_ns"] = measured.predicted_ns
    report["roofline"]["flops_per_s"] *= figures.predicted_ns / max(1, measured.predicted_ns)
    report["modules"] = module_tree(figures, measured)
    for kernel in report["kernels"]:
        ns, runs = times[kernel["name"]]
        kernel |= {"measured_ns": tidy(ns), "measured_launches": tidy(runs)}
        kernel["launch_time_ns"] = tidy(each := ns / runs if runs else 0)
        kernel["flops_per_s"] = each and kernel["flops"] / kernel["launches"] / each * 1e9
    by_line = {(x["file"], x["line"]): x["predicted_ns"] for x in records.lines(measured)}
    for line in report["lines"]:
        line["measured_ns"] = by_line.get((line["file"], line["line"]), 0)
