"""The time of a kernel that our compiler made. Its ops overlap, so only their sums count."""

from __future__ import annotations

import math

from tilewright import sym
from tilewright.analysis import rates
from tilewright.analysis.cost import GMEM_READ, Key
from tilewright.analysis.kernels import NS, Kernel
from tilewright.analysis.nest import number
from tilewright.analysis.processor import Processor
from tilewright.analysis.sites import Site
from tilewright.ops.reduce import Reduction
from tilewright.target import Target

_INSTRUCTION_ROWS = 16


def fused_ns(
    kernel: Kernel, imbalance: float, target: Target, cpu: Processor | None
) -> tuple[float, float]:
    """One launch: the time until it starts, and from then on."""
    if cpu:
        return cpu.launch_ns, cpu.fused_ns(kernel, imbalance)
    runs = kernel.launches * kernel.devices
    cost = {key: amount / runs for key, amount in kernel.cost.items()}
    products = [site for site in kernel.sites if any(map(_is_matrix, site.price.cost))]
    multiply = sum(_product_ns(site, target) for site in products) / runs
    others = rates.arithmetic_ns({k: n for k, n in cost.items() if not _is_matrix(k)}, target)
    is_chain = _is_chain(kernel, products)
    work = multiply + others * (target.get("model.chain_exposed_share", 1) if is_chain else 1)
    traffic, occupancy = rates.moved(cost, "gmem"), kernel.occupancy(target)
    feed = traffic / target.units / rates.per_ns(target, "cache.bytes_per_clock")
    slack = max(occupancy.waves, imbalance) * target.units / kernel.blocks
    on_units = max(max(work, feed) * slack, traffic / target.get("cache.bandwidth") * NS)
    reads, writes = kernel.distinct_read, kernel.distinct_write
    memory = rates.memory_ns(reads / runs, writes / runs, target)
    launch = target.get("model.launch_ns")
    latency = target.get("gmem.latency_ns") if GMEM_READ in cost else 0.0
    if not products:
        return launch, latency + max(on_units, memory)
    fill = target.get("model.matmul_fill_ns")
    if is_chain:
        fill = target.get("model.chain_fill_ns", fill)
        on_units += occupancy.rounds * target.get("model.chain_block_ns")
    return launch, latency + fill + math.hypot(on_units, memory)


def _is_matrix(key: Key) -> bool:
    return key.place == "matrix"


def _is_chain(kernel: Kernel, products: list[Site]) -> bool:
    """Whether a reduction stands between two products, as a softmax does in attention."""
    if len(products) < 2:
        return False
    between = kernel.sites[kernel.sites.index(products[0]) : kernel.sites.index(products[-1])]
    return any(isinstance(site.node.op, Reduction) for site in between)


def _product_ns(site: Site, target: Target) -> float:
    """On the whole chip, over all launches. Instructions run on a tile's padding too."""
    (count,) = site.work.counts
    *batch, rows, columns, depth = map(number, count.space.shape)
    padded = (-(-n // _INSTRUCTION_ROWS) * _INSTRUCTION_ROWS for n in (rows, columns, depth))
    times = site.executions * number(site.body.mesh.units())
    (key,) = site.price.cost
    return rates.arithmetic_ns({key: 2 * number(sym.product((*batch, *padded))) * times}, target)
