"""The time of work at the rates that real kernels sustain, in nanoseconds."""

from __future__ import annotations

from collections.abc import Mapping

from tilewright import sym
from tilewright.analysis.cost import MOVES, Key, exchanged_along
from tilewright.analysis.kernels import NS
from tilewright.analysis.links import collective_ns, way_between
from tilewright.analysis.nest import number
from tilewright.analysis.sites import Site
from tilewright.ir import TensorType
from tilewright.target import Target

Amounts = Mapping[Key, float]


def moved(cost: Amounts, storage: str) -> float:
    return cost.get(Key("read", storage), 0) + cost.get(Key("write", storage), 0)


def arithmetic_ns(cost: Amounts, target: Target) -> float:
    """On the whole chip. An elementwise flop is no FMA, so it gets half the peak."""
    seconds = 0.0
    for key, amount in cost.items():
        if key.kind not in MOVES:
            share = 0.5 if key.kind == "flop" else 1.0
            if key.place == "matrix":
                share = target.get("model.matrix_efficiency", 1)
            seconds += amount / (target.rate(*key) * share)
    return seconds * NS


def smem_ns(cost: Amounts, target: Target) -> float:
    """On one unit."""
    return moved(cost, "smem") / per_ns(target, "smem.bytes_per_clock")


def host_ns(cost: Amounts, target: Target) -> float:
    return moved(cost, "host") / target.get("host.bandwidth", target.get("gmem.bandwidth")) * NS


def per_ns(target: Target, per_clock: str) -> float:
    return target.get(per_clock) * target.get("chip.clock_hz") / NS


def gmem_bytes_per_ns(target: Target) -> float:
    return target.get("gmem.bandwidth") * target.get("model.gmem_efficiency", 1) / NS


def memory_ns(reads: float, writes: float, target: Target) -> float:
    """For one launch. Writes that the cache can hold do not wait for memory."""
    dirty = target.get("cache.bytes") * target.get("model.dirty_share")
    return (reads + max(0.0, writes - dirty)) / gmem_bytes_per_ns(target)


def link_ns(sent: float, site: Site, target: Target) -> float:
    """A collective in which each device sends `sent` bytes."""
    if not sent:
        return 0.0
    own = site.work.transfer
    axes, passes = (own.axes, own.passes) if own else exchanged_along(site.node, "gpu")
    return collective_ns(sent, passes, way_between(axes, target), target)


def main_space(site: Site) -> TensorType | None:
    """The elements that an op's time follows."""
    work = site.work
    return next(iter((*(count.space for count in work.counts), *work.writes, *work.reads)), None)


def valid_fraction(site: Site, space: TensorType) -> float:
    """The mean share of a tile's capacity that is valid."""
    if space.stored_shape == space.extents:
        return 1.0
    nest, axes = site.body.nest, site.node.axes
    room = number(nest.total(sym.product(space.stored_shape), axes).value)
    return number(nest.total(space.elements, axes).value) / room if room else 0.0
