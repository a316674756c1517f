"""The time of a collective between devices, as a ring or a tree of steps.

A collective library has two ways to send. The eager one starts at once and uses part of the link;
the other uses most of it, after a time to fill its pipeline. It takes whichever is quicker.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from tilewright import sym
from tilewright.cost.rates import NS
from tilewright.layout import MeshAxis
from tilewright.target import Target

_LOOPBACK_START_NS, _LOOPBACK_BANDWIDTH = 300_000, 1e9
"""About what gloo takes between the processes of one host, for a CPU that states no link."""


class Way(NamedTuple):
    """How the devices of one group are joined."""

    name: str
    bytes_per_ns: float
    """What one device sends, at the rate of the slowest link that it uses."""
    latency_ns: float
    """From one device until all have heard from it."""


def way_between(axes: Iterable[MeshAxis], target: Target) -> Way:
    """Ranks fill one host before the next, and each device has a network port of its own."""
    per_host, size, near = int(target.get("link.devices")), 1, 1
    for axis in axes:
        count, stride = sym.upper_bound(axis.size), sym.upper_bound(axis.stride)
        size *= count
        near *= min(count, max(1, per_host // stride)) if per_host else count
    rate = target.get("link.bandwidth") or (
        target.get("gmem.bandwidth") if target.is_gpu else _LOOPBACK_BANDWIDTH
    )
    latency = (near - 1) * target.get("link.latency_ns")
    if near == size:
        return Way("link", rate / NS, latency)
    latency += math.ceil(math.log2(size / near)) * target.get("network.latency_ns")
    return Way("network", min(rate, near * target.get("network.bandwidth", rate)) / NS, latency)


def collective_ns(sent: float, passes: int, way: Way, target: Target) -> float:
    """Each device sends `sent` bytes in all. An all-reduce makes two passes, and the rest one. The
    launch is not included."""
    if not sent:
        return 0.0
    alone = sent / way.bytes_per_ns
    efficiency = target.get("link.efficiency", 1)
    eager = alone / target.get("link.eager_efficiency", efficiency)
    pipelined = target.get("link.fill_ns") + alone / efficiency
    start = target.get("link.start_ns", 0 if target.is_gpu else _LOOPBACK_START_NS)
    return start + passes * way.latency_ns + min(eager, pipelined)


def whole_tensor_ns(size: float, devices: int, passes: int, way: Way, target: Target) -> float:
    """A collective in which a tensor of `size` bytes is divided among the devices. In each pass,
    one sends all but its own share."""
    return collective_ns(passes * size * (devices - 1) / devices, passes, way, target)


def one_shot_ns(size: float, devices: int, target: Target) -> float:
    """An all-reduce of `size` bytes within a host, as serving engines make a small one: each device
    reads every other's terms. The launch is not included, and without such links it never ends."""
    rate = target.get("link.bandwidth") * target.get("link.efficiency", 1) / NS
    start = target.get("link.one_shot_ns", math.inf)
    return start + size * (devices - 1) / rate if rate else math.inf
