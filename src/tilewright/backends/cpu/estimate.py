"""The analytic time of one kernel on the CPU under its choices. It only has to rank them."""

from __future__ import annotations

import math

from tilewright import sym
from tilewright.backends.cpu.choices import MatmulChoices, SweepChoices
from tilewright.backends.cpu.costs import transposed_loads, vector_cycles
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.matmul.product import Product
from tilewright.lower.nest import Nest
from tilewright.schedule.decisions import Site
from tilewright.target import Target

_PIPES, _LATENCY = 2, 4
"""A core starts two FMAs and two loads in a cycle, and an FMA takes four."""
_CALL_CYCLES, _WAKE_CYCLES = 30, 3000


def seconds(site: Site, target: Target, isa: Isa, cores: int) -> float:
    kernel, choices = site.subject, site.result
    if isinstance(kernel, Product):
        product = kernel.transposed() if choices.transposes else kernel
        is_thin = product.most(product.row) <= choices.thin_rows
        nest, cycles = product.nest, (_thin if is_thin else _tiled)(product, choices, isa)
    else:
        nest, cycles = kernel, _sweep(kernel, choices, isa)
    threads = cores
    if not site.is_threaded:
        threads = max(1, min(cores, int(cycles / choices.thread_cycles)))
        cycles += _WAKE_CYCLES * threads * (threads > 1)
    moved = _footprint(nest)
    level = "cache" if moved <= target.get("cache.bytes") else "gmem"
    memory = moved / target.get(f"{level}.bandwidth") * target.units
    times = sorted([(cycles + _CALL_CYCLES) / target.get("chip.clock_hz"), memory])
    return site.runs * (times[1] + times[0] / 4) / threads


def _footprint(nest: Nest) -> int:
    sizes = [*map(sym.upper_bound, nest.extents)]
    stored = (access for access in nest.accesses if access.buffer)
    return sum(a.dtype.itemsize * math.prod(sizes[axis] for axis in a.axes) for a in stored)


def _sweep(nest: Nest, choices: SweepChoices, isa: Isa) -> float:
    axis, sizes = choices.vector_axis, [max(1, sym.upper_bound(n)) for n in nest.extents]
    transposed = [term.access for term in transposed_loads(nest, axis, isa)[1]]
    apart = [a for a in nest.accesses if a.buffer and a.strides[axis] not in (None, 0, 1)]
    each = (
        vector_cycles(nest) + sum(4 if a in transposed else 2 * isa.lanes for a in apart)
    ) / _PIPES
    if axis in nest.reduced:
        each = max(each, _LATENCY / choices.ways)
    elif nest.reduced:
        each += 2 / choices.band
    vectors = -(-sizes[axis] // isa.lanes)
    runs = 1 if axis in nest.reduced else -(-sizes[axis] // choices.strip)
    return math.prod(sizes) / sizes[axis] * (vectors * each + 10 * runs)


def _sizes(product: Product) -> tuple[int, int, int, int]:
    """Rows, columns and depth, and the number of such products."""
    rows, columns, depth = (
        max(1, product.most(axis)) for axis in (product.row, product.column, product.depth)
    )
    return rows, columns, depth, math.prod(map(product.most, product.batch)) * len(product.operands)


def _stores(product: Product, isa: Isa) -> float:
    """The cycles for each result."""
    return 1 / isa.lanes if product.nest.out.strides[product.column] == 1 else 1.5


def _thin(product: Product, choices: MatmulChoices, isa: Isa) -> float:
    rows, columns, depth, count = _sizes(product)
    high = -(-rows // -(-rows // 4))
    wide = max(1, min(8, choices.thin_sums // high))
    step = max(high * wide / _PIPES, (high + wide) / _PIPES, _LATENCY)
    if product.step(product.rights[0], product.column) == 1:
        step += high * wide / choices.thin_band
    steps = -(-rows // high) * depth * columns / (wide * isa.lanes)
    return count * (steps * step + rows * columns * _stores(product, isa))


def _tiled(product: Product, choices: MatmulChoices, isa: Isa) -> float:
    rows, columns, depth, count = _sizes(product)
    high, wide = min(rows, choices.tile_rows), choices.tile_vectors
    passes = -(-depth // choices.depth)
    deep, vectors = depth / passes, -(-columns // isa.lanes)

    def band(height: int) -> float:
        step = max(height * wide / _PIPES, (height + wide) / _PIPES, _LATENCY)
        step += (0.25 + 0.25 * choices.prefetches) / choices.unroll
        return -(-vectors // wide) * (deep * step + height * wide + _CALL_CYCLES) * (height > 0)

    cycles = passes * (rows // high * band(high) + band(rows % high))
    panel = min(choices.panel_bytes, 4 * deep * columns)
    cycles *= 1.15 if panel > 0.75 * isa.cache_bytes[1] else 1
    cycles += rows * depth / isa.lanes * (4 * deep * columns / panel)
    is_in_order = product.step(product.rights[0], product.column) == 1
    if choices.packs_right or not is_in_order:
        blocks = -(-rows // choices.block_rows) if passes > 1 else 1
        cycles += blocks * depth * vectors * (2 if is_in_order else 4)
    elif 4 * deep * columns > isa.cache_bytes[0]:
        cycles *= 1.2
    return count * (cycles + rows * columns * _stores(product, isa))
