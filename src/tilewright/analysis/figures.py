"""Every analysis of one function on one target, each made when it is first needed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from tilewright.analysis.cost import Cost, Tally, bound_unless
from tilewright.analysis.footprint import Footprints
from tilewright.analysis.kernels import KernelCost, Roofline, find_kernels, whole_ns
from tilewright.analysis.lanes import Lanes
from tilewright.analysis.liveness import Liveness
from tilewright.analysis.sites import CallFrame, OpSite, build_frames
from tilewright.analysis.timeline import Timeline
from tilewright.ir import CALL, Function, TensorType
from tilewright.ir.work import Precision
from tilewright.ops.collectives import WAIT
from tilewright.target import Target


class DeviceFigures(NamedTuple):
    """Of a function that runs on several."""

    params: Sequence[TensorType]
    """As the devices hold them."""
    report: Callable[[], dict[str, Any]]
    """The analysis of its host program."""
    precision: Precision = Precision.exact
    """Of counts that take the first device for each."""


class Figures:
    """With a dimension left open, only the counts can be had, as formulas."""

    def __init__(
        self, function: Function, target: Target, devices: DeviceFigures | None = None
    ) -> None:
        self.devices = devices
        self.function = function
        self.target = target
        self.frames = [frame for frame in build_frames(function) if frame.repeats != 0]
        self.entry = self.frames[0].body

    def ops(self) -> Iterator[OpSite]:
        """The sites that cost something."""
        return (site for frame in self.frames for site in frame.sites if site.price.cost)

    @cached_property
    def tallies(self) -> dict[CallFrame, Tally]:
        """One repeat of each frame, with its callees."""
        tallies: dict[CallFrame, Tally] = {}
        for frame in reversed(self.frames):
            tally = tallies[frame] = Tally()
            tally.precision = max([bound_unless(frame.exact), *(x.precision for x in frame.sites)])
            for site in frame.sites:
                if site.price.cost:
                    tally.add(site.price.cost, site.body.mesh)
                elif site.node.op is CALL and site.inner[0].frame in tallies:
                    tally.include(tallies[site.inner[0].frame], site.calls)
        return tallies

    @cached_property
    def cost(self) -> Cost:
        return self.tallies[self.frames[0]].total()

    @property
    def precision(self) -> Precision:
        own = self.tallies[self.frames[0]].precision
        return max(own, self.devices.precision) if self.devices else own

    @cached_property
    def footprints(self) -> Footprints:
        return Footprints(self.entry)

    @cached_property
    def liveness(self) -> Liveness:
        declared = [param.type for param in self.function.body.params]
        return Liveness(self.entry, self.devices.params if self.devices else declared)

    @cached_property
    def peak_bytes(self) -> dict[str, int]:
        """On several devices, that of `gmem` is the host program's, with its collectives."""
        peaks = self.liveness.entry.peaks
        found = {"gmem": 0} | {name: peak.bytes for name, peak in peaks.items() if peak.bytes}
        if self.devices:
            found["gmem"] = self.devices.report().get("peak_bytes", found["gmem"])
        return found

    @cached_property
    def kernels(self) -> dict[OpSite, KernelCost]:
        return find_kernels(self.frames, self.footprints, self.liveness, self.target)

    @cached_property
    def roofline(self) -> Roofline:
        rooflines = (kernel.roofline for kernel in self.kernels.values())
        return Roofline(*map(sum, zip(*rooflines, strict=True)))

    @cached_property
    def lanes(self) -> Lanes:
        """For one rank's program."""
        return Lanes(self.entry, Timeline(self.entry, self.kernels, self.target, stalls={}))

    @cached_property
    def timeline(self) -> Timeline:
        waits = any(site.node.op is WAIT for site in self.frames[0].sites)
        return Timeline(self.entry, self.kernels, self.target, self.lanes.stalls if waits else {})

    @property
    def predicted_ns(self) -> int:
        return whole_ns(max(self.timeline.root.span, self.roofline.ideal_ns))

    def time_of(self, kernel: KernelCost) -> float:
        """Over all its launches."""
        return self.timeline.timings[kernel].ns * kernel.launches
