"""The time of a kernel on a CPU, in a program that is called again and again.

A core has no copy engine and hides little latency, so a kernel is limited by its arithmetic and by
the cache level that holds its data.
"""

from __future__ import annotations

from tilewright.cost import rates
from tilewright.cost.rates import NS
from tilewright.cost.usage import Distinct, Key, Usage
from tilewright.target import Target

REREAD = Key("read", "cache")
"""Bytes that are read again, from the cache that holds the kernel's own."""
PACKED, SWEPT = Key("write", "panel"), Key("read", "row")
"""The bytes of a product's operand that are packed, and of a norm's further sweeps of its rows.
Both are passes of their own, which nothing overlaps."""
ROUNDED = Key("write", "rounded")
"""The results that are rounded from f32 in software."""


def kernel_ns(usage: Usage, target: Target) -> float:
    """On one core or on several, whichever is sooner."""
    alone, blocks = serial_ns(usage, target), usage.blocks or target.units
    shared = alone * max(-(-blocks // target.units), usage.imbalance) / blocks
    return min(alone, shared + target.get("model.wake_ns"))


def serial_ns(usage: Usage, target: Target) -> float:
    """On one core, with its share of each bandwidth."""
    amounts, units = usage.amounts, target.units
    products, others = rates.arithmetic_ns(amounts, target)
    others += amounts.get(ROUNDED, 0) * target.get("model.rounding_ns") / units
    share = target.get("model.gmem_efficiency", 1)
    traffic = memory_ns(usage.distinct, target, share, share / target.get("model.write_cost", 1))
    traffic += amounts.get(REREAD, 0) / stream_bandwidth(target, usage.distinct.own_set) * NS
    traffic += rates.smem_ns(rates.moved(amounts, "smem") / units, target)
    passes = amounts.get(PACKED, 0) / own_cache_bandwidth(target) * NS
    passes += rates.smem_ns(amounts.get(SWEPT, 0) / units, target)
    rest = rates.overlapped(others, traffic + rates.host_ns(amounts, target))
    return (products + passes + rest) * units


def memory_ns(distinct: Distinct, target: Target, reading: float = 1, writing: float = 1) -> float:
    """On all cores, if the reads and writes that miss get these shares of memory's peak."""
    reads, writes, own_set, firsts, parameter_set = distinct
    return NS * (
        firsts / stream_bandwidth(target, max(parameter_set, own_set), reading)
        + (reads - firsts) / stream_bandwidth(target, own_set, reading)
        + writes / stream_bandwidth(target, own_set, writing)
    )


def cached_share(capacity: float, working_set: float) -> float:
    """Past its size, a cache that resists scans still keeps a part, which falls off quickly."""
    return 1.0 if working_set <= capacity else (capacity / working_set) ** 2


def stream_bandwidth(target: Target, working_set: float, memory_share: float = 1.0) -> float:
    """Bytes/s for all cores, if what misses the caches gets `memory_share` of memory's peak."""
    own = cached_share(target.get("cache.unit_bytes") * target.units, working_set)
    cached = max(own, cached_share(target.get("cache.bytes"), working_set))
    seconds = (
        own / own_cache_bandwidth(target)
        + (cached - own) / target.get("cache.bandwidth")
        + (1 - cached) / (target.get("gmem.bandwidth") * memory_share)
    )
    return 1 / seconds


def own_cache_bandwidth(target: Target) -> float:
    """Bytes/s for all cores, each from the cache that it has to itself."""
    return target.get("cache.unit_bandwidth") * target.units or target.get("cache.bandwidth")
