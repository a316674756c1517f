"""Kernels as written, their rooflines, and how their blocks fill the chip.

The outermost mesh of blocks or threads is one kernel, with all that it calls. Each op outside
such a mesh is a kernel of its own.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright import sym
from tilewright.analysis.cost import in_bytes
from tilewright.analysis.footprint import BufferReads, Footprints
from tilewright.analysis.liveness import Liveness
from tilewright.analysis.nest import copies, number
from tilewright.analysis.sites import CallFrame, OpSite
from tilewright.cost import cpu
from tilewright.cost.rates import NS
from tilewright.cost.usage import GMEM_READ, MOVES, Distinct, Key, Usage
from tilewright.cost.work import PREPARED, Dispatch
from tilewright.ir import Storage
from tilewright.sym import Int
from tilewright.target import Target


class Roofline(NamedTuple):
    """The time that each resource needs at its peak rate."""

    compute_ns: float = 0.0
    memory_ns: float = 0.0
    link_ns: float = 0.0

    @property
    def ideal_ns(self) -> float:
        return max(self)

    @property
    def bound_by(self) -> str:
        most = whole_ns(self.ideal_ns)
        names = [name for name, ns in zip(self._fields, self, strict=True) if whole_ns(ns) == most]
        return "none" if not most else "balanced" if names[1:] else names[0].removesuffix("_ns")


def whole_ns(ns: float) -> int:
    """Rounded up, but not because of a float's last bits."""
    return math.ceil(ns * (1 - 1e-12))


@dataclass(eq=False)
class KernelCost:
    """Counts are totals over all launches and devices."""

    site: OpSite
    launches: float
    sites: list[OpSite] = field(default_factory=list)
    cost: dict[Key, int] = field(default_factory=dict)
    buffers: list[BufferReads] = field(default_factory=list)
    distinct_read: int = 0
    distinct_write: int = 0
    devices: int = 1
    """The devices that share the work. A CPU runs every device's part itself."""
    blocks: int = 1
    threads: int = 0
    """0 if the program does not say."""
    peaks: dict[str, int] = field(default_factory=dict)
    distinct: Distinct = field(default_factory=Distinct)
    """Of one launch on one device."""
    roofline: Roofline = field(default_factory=Roofline)

    @property
    def is_placed(self) -> bool:
        return bool(self.site.inner)

    @property
    def dispatch(self) -> Dispatch | None:
        """What the compiler chose, at the scheduled stage."""
        return self.site.node.attrs.get("dispatch")

    def mean(self, value: Int) -> int:
        """Over its launches, rounded up."""
        nest = self.site.body.nest
        return -(-number(nest.total(value).value) // number(nest.total(1).value))

    @property
    def resources(self) -> Usage:
        held = self.peaks | ({"rmem": self.dispatch.register_bytes} if self.dispatch else {})
        return Usage(blocks=self.blocks, threads=self.threads, held=held)

    def cached(self, target: Target) -> set[BufferReads]:
        """The buffers whose re-reads hit the last-level cache: the smallest, while they fit."""
        room, kept = target.get("cache.bytes"), set()
        reread = [buffer for buffer in self.buffers if buffer.traffic > buffer.distinct]
        for buffer in sorted(reread, key=self._bytes_at_once):
            room -= self._bytes_at_once(buffer)
            if room >= 0:
                kept.add(buffer)
        return kept

    def _bytes_at_once(self, buffer: BufferReads) -> float:
        return self.on_devices(buffer) / (buffer.instances * self.devices or 1)

    def on_devices(self, buffer: BufferReads) -> int:
        """Its distinct bytes, counted again on each device that holds a copy."""
        axes = buffer.reader.body.mesh.axes if self.devices > 1 else ()
        holders = [number(a.size) for a in axes if a.level == "gpu" and a not in buffer.axes]
        return min(buffer.traffic, buffer.distinct * math.prod(holders))

    def fetched(self, target: Target) -> dict[BufferReads, float]:
        """The bytes of each buffer that come from device memory. One that the cache cannot keep
        is still shared by the blocks that read it at the same time."""
        cached, together = self.cached(target), min(self.blocks, target.units)
        result = {}
        for buffer in self.buffers:
            axes = [axis for axis in buffer.axes if axis.level == "cta"]
            parts = math.prod(min(number(a.size), -(-together // number(a.stride))) for a in axes)
            shared = buffer.traffic * min(1, parts / max(1, together))
            result[buffer] = max(self.on_devices(buffer), 0 if buffer in cached else shared)
        return result


def find_kernels(
    frames: Iterable[CallFrame], footprints: Footprints, liveness: Liveness, target: Target
) -> dict[OpSite, KernelCost]:
    kernels: dict[OpSite, KernelCost] = {}
    for frame in frames:
        for site in frame.sites:
            if site.kernel and site.executions:
                if site.kernel not in kernels:
                    kernels[site.kernel] = KernelCost(site.kernel, site.kernel.executions)
                _include(kernels[site.kernel], site, target)
    for site, kernel in kernels.items():
        kernel.buffers = footprints.by_kernel.get(site, [])
        kernel.peaks = liveness.mesh_peaks.get(site, {})
        if dispatch := kernel.dispatch:
            kernel.blocks, kernel.threads = kernel.mean(dispatch.blocks), dispatch.launch.threads
        untraced = kernel.cost.get(GMEM_READ, 0) - sum(b.traffic for b in kernel.buffers)
        kernel.distinct_read = untraced + sum(map(kernel.on_devices, kernel.buffers))
        share = 1 / (kernel.launches * kernel.devices)
        kernel.distinct = Distinct(kernel.distinct_read, kernel.distinct_write).times(share)
        per_device = NS / kernel.devices
        sent, link = kernel.cost.get(Key("sent", "gpu"), 0), target.get("link.bandwidth")
        moved = kernel.distinct_read + kernel.distinct_write
        kernel.roofline = Roofline(
            compute_seconds(kernel.cost, target) * per_device,
            moved / target.get("gmem.bandwidth") * per_device,
            sent / link * per_device if link else 0.0,
        )
    if not target.is_gpu:
        _settle_in_caches(kernels.values(), liveness, target)
    return kernels


def _settle_in_caches(kernels: Collection[KernelCost], liveness: Liveness, target: Target) -> None:
    """On a CPU, bytes move at the rate of the cache that holds them."""
    first_reads = [
        min(k.distinct_read, _parameter_reads(k.buffers, number(k.site.body.frame.repeats)))
        for k in kernels
    ]
    parameter_set = min(sum(first_reads), liveness.entry.persistent.get("gmem", 0))
    peak = liveness.entry.peaks.get("gmem")
    for kernel, first in zip(kernels, first_reads, strict=True):
        reads, writes, *_ = kernel.distinct
        own_set = min(reads + writes, peak.bytes if peak else 0)
        kernel.distinct = Distinct(reads, writes, own_set, first / kernel.launches, parameter_set)
        memory_ns = cpu.memory_ns(kernel.distinct, target) * kernel.launches
        kernel.roofline = kernel.roofline._replace(memory_ns=memory_ns)


def _parameter_reads(buffers: Iterable[BufferReads], calls: float) -> float:
    """The bytes of a function's parameters that are read for the first time in one of its calls."""
    total = 0.0
    for buffer in buffers:
        value = buffer.value.base
        if value.node is None or value.node.op is PREPARED:
            size = number(in_bytes(sym.product(value.type.stored_shape), value.type.dtype))
            total += min(buffer.distinct, size * calls)
    return total


def _include(kernel: KernelCost, site: OpSite, target: Target) -> None:
    mesh, repeats = site.body.mesh, number(site.body.frame.repeats)
    kernel.sites.append(site)
    for key, amount in site.price.cost.items():
        kernel.cost[key] = kernel.cost.get(key, 0) + number(amount) * repeats
    if mesh.axes:
        gpus = number(mesh.units("gpu"))
        kernel.devices = max(kernel.devices, gpus if target.is_gpu else 1)
        blocks = number(mesh.units("cta")) * (1 if target.is_gpu else gpus)
        kernel.blocks = max(kernel.blocks, blocks)
        if "thread" in mesh.levels:
            kernel.threads = max(kernel.threads, number(mesh.units("thread")))
    for type, amount in zip(site.work.writes, site.price.writes, strict=True):
        if type.storage is Storage.gmem:
            writers = number(copies(type, mesh, site.node.axes, ("cta", "thread")))
            writers = 1 if kernel.dispatch else max(1, writers)
            kernel.distinct_write += number(amount) // writers * repeats


def compute_seconds(cost: Mapping[Key, float], target: Target) -> float:
    """At peak rates. Flops of all kinds share one pipe; special and integer ops have their own."""
    pipes = {"flop": 0.0, "special": 0.0, "integer": 0.0}
    for key, amount in cost.items():
        if key.kind not in MOVES:
            pipes[key.kind if key.kind in pipes else "integer"] += amount / target.rate(*key)
    return max(pipes.values())
