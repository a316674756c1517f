"""The time of an op outside any mesh, taken to be one kernel of a tuned library.

Three kinds of kernel differ in what limits them. A stream is limited by bandwidth. A matmul is
limited by how its tiles fill the units. A normalization gives each row to a block, whose threads
sweep it twice with one load in flight each, so that latency limits it.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from tilewright import sym
from tilewright.analysis import rates
from tilewright.analysis.cost import Key
from tilewright.analysis.kernels import NS, Kernel
from tilewright.analysis.nest import number
from tilewright.ir import TensorType
from tilewright.target import Target

_TILES = [(256, 128), (128, 128), (128, 64), (64, 64), (64, 32), (64, 16)]
_TILES += [(columns, rows) for rows, columns in _TILES if rows != columns]
_SPLITS = (1, 2, 4, 8)


class Launch(NamedTuple):
    """One launch: its time, and the blocks that the model chose for it, if it chose any."""

    ns: float
    blocks: int = 0


class _Chip(NamedTuple):
    units: int
    flops_per_ns: float
    """Of one unit, as is `bytes_per_ns`."""
    bytes_per_ns: float
    cache_bytes_per_ns: float
    second_launch_ns: float


def library_launch(kernel: Kernel, target: Target) -> Launch:
    site, share = kernel.site, 1 / (kernel.launches * kernel.devices)
    cost = {key: amount * share for key, amount in kernel.cost.items()}
    reads, writes = kernel.distinct_read * share, kernel.distinct_write * share
    memory = rates.memory_ns(reads, writes, target)
    fixed = target.get("model.launch_ns") + target.get("gmem.latency_ns")
    fixed += rates.link_ns(cost.get(Key("sent", "gpu"), 0), site, target)
    stream = max(
        memory,
        (reads + writes) / target.get("cache.bandwidth") * NS,
        rates.arithmetic_ns(cost, target),
        rates.smem_ns(cost, target) / target.units,
        rates.host_ns(cost, target),
    )
    if site.work.transfer:  # it reads and writes memory while it sends
        return Launch(max(fixed, stream))
    space = rates.main_space(site)
    if space is None:
        return Launch(fixed + stream)
    shape = _on_one_device(space)
    key = next((key for key in cost if key.place == "matrix"), None)
    if key and space.rank >= 3 and len(site.work.reads) >= 2:
        chip = _Chip(
            target.units,
            1 / rates.arithmetic_ns({key: target.units}, target),
            rates.per_ns(target, "cache.bytes_per_clock"),
            target.get("cache.bandwidth") / NS,
            fixed,
        )
        problem = _problem(shape, *site.work.reads[:2])
        fraction = rates.valid_fraction(site, space)
        ns, blocks = _matmul(chip, *problem, space.dtype.bits / 8, memory, fraction)
        return Launch(fixed + target.get("model.matmul_fill_ns") + ns, blocks)
    dims = site.node.attrs.get("dims")
    if dims and site.work.counts and site.node.results[0].type.shape == space.shape:
        width = math.prod(shape[dim] for dim in dims)
        ns = _sweeps(math.prod(shape) // max(1, width), width, reads, writes, target)
        ns = ns * rates.valid_fraction(site, space) - target.get("gmem.latency_ns")
        return Launch(fixed + max(stream, ns))
    return Launch(fixed + stream)


def _on_one_device(type: TensorType) -> list[int]:
    shape = list(type.stored_shape)
    for axis, dim in type.layout.splits:
        if axis.level == "gpu":
            shape[dim] = sym.ceildiv(shape[dim], axis.size)
    return [*map(number, shape)]


def _problem(shape: list[int], left: TensorType, right: TensorType) -> tuple[int, int, int, int]:
    """Batch, M, N and K. A batch axis that only one operand has adds to its rows or columns."""
    *batches, m, n, k = shape
    batch = 1
    for dim, size in enumerate(batches):
        if right.rank == len(shape) and right.shape[dim] == 1:
            m *= size
        elif left.rank == len(shape) and left.shape[dim] == 1:
            n *= size
        else:
            batch *= size
    return batch, m, n, k


@functools.lru_cache(maxsize=1 << 10)
def _matmul(
    chip: _Chip, batch: int, m: int, n: int, k: int, size: float, memory_ns: float, valid: float
) -> tuple[float, int]:
    """The best of the usual tiles and splits of K. Work on the units and traffic to memory overlap
    in part, so their times add in quadrature."""
    options = []
    for rows, columns in _TILES:
        live_rows, live_columns = min(rows, m), min(columns, n)
        for split in _SPLITS:
            blocks = batch * -(-m // rows) * -(-n // columns) * split
            multiply = 2 * rows * columns * k / split / chip.flops_per_ns
            load = (live_rows + live_columns) * k / split * size / chip.bytes_per_ns
            store = live_rows * live_columns * (size if split == 1 else 4) / chip.bytes_per_ns
            on_units = -(-blocks // chip.units) * (max(multiply, load) + store) * valid
            ns = math.hypot(on_units, memory_ns)
            if split > 1:
                ns += chip.second_launch_ns + batch * m * n * 4 * split / chip.cache_bytes_per_ns
            options.append((ns, blocks))
    return min(options)


def _sweeps(rows: int, width: int, reads: float, writes: float, target: Target) -> float:
    """The first sweep finds its row in the cache while the whole tensor takes under half of it.
    So does the second while the rows in flight do; past that, it reads them from memory again."""
    threads = max(1, min(width, int(target.get("chip.block_threads", 1024))))
    in_flight = target.get("chip.threads", threads) * target.units / threads
    half_cache = target.get("cache.bytes") / 2
    near = target.get("model.near_step_clocks")
    misses = min(1.0, max(0.0, (reads + writes) / half_cache - 1))
    first = near + misses * (target.get("model.far_step_clocks", near) - near)
    steps = math.ceil(rows / in_flight) * -(-width // threads)
    ns = steps * (first + near) / target.get("chip.clock_hz") * NS
    if (reads + writes) * min(1.0, in_flight / max(1, rows)) > half_cache:
        ns = max(ns, (2 * reads + writes) / rates.gmem_bytes_per_ns(target))
    return ns
