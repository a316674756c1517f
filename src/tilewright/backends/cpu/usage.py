"""What a kernel's choices cost on the CPU.

A target's rates are measured on kernels with the default choices. So other choices are priced by
their cycles over those of the defaults.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tilewright import sym
from tilewright.backends.cpu.choices import (
    Choices,
    MatmulChoices,
    SweepChoices,
    for_matmul,
    for_sweep,
    has_room_for_left,
)
from tilewright.backends.cpu.costs import NEVER_THREADED, element_cycles, vector_cycles
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.kernels import NestKernel
from tilewright.backends.cpu.matmul.product import Product
from tilewright.backends.cpu.quantized.blocks import Plan
from tilewright.backends.cpu.quantized.kernel import planned
from tilewright.backends.cpu.quantized.packing import PackedProduct
from tilewright.cost import nests
from tilewright.cost.cpu import PACKED
from tilewright.cost.usage import VECTOR_FLOP, Key, Usage
from tilewright.cost.writer import WorkWriter
from tilewright.lower import host
from tilewright.lower.nest import Nest
from tilewright.schedule.decisions import Site

_PIPES, _LATENCY = 2, 4
"""A core starts two FMAs and two loads in a cycle, and an FMA takes four."""
_CALL_CYCLES = 30
_DECODING_OPS, _DOT_CYCLES = 2.5, 1.6
"""To make a float of a code; and an integer dot's time over that of an FMA."""


def of_site(site: Site, isa: Isa, cores: int) -> Usage:
    subject, choices = site.subject, site.result
    nest, key, each = subject, VECTOR_FLOP, 0
    if isinstance(subject, Product):
        nest, key, each = subject.nest, Key("flop", "matrix"), 2 * len(subject.operands)
    share = 1 / cores if site.is_threaded else 1.0
    flops = share * (each or vector_cycles(nest)) * nest.most_points
    amounts = {key: flops * _slowdown(subject, choices, isa)}
    blocks = 1 if site.is_threaded else _threads(choices, cores)
    return Usage(amounts, nests.distinct_bytes(nest).times(share), blocks)


def describe(launch: host.Launch, writer: WorkWriter, isa: Isa, cores: int) -> None:
    def overheads(kernel: NestKernel) -> dict[str, float]:
        form, slowdown = kernel.form, _slowdown(kernel.subject, kernel.choices, isa)
        buffers = form.nest.buffers if isinstance(form, Product) else ()
        is_packed = isinstance(form, PackedProduct) or any(
            buffer in writer.prepared for buffer in buffers if buffer not in kernel.buffers
        )
        factors = dict.fromkeys(("matrix", "vector", "special"), slowdown)
        if isinstance(form, Product):
            factors |= _by_groups(*planned(form, isa, kernel.choices))
        return factors | {PACKED.place: not is_packed}

    nests.describe(launch, writer, _threads(launch.choices, cores), overheads)


def _by_groups(product: Product, plans: Sequence[Plan]) -> dict[str, float]:
    """A quantized kernel decodes with few ops, however many the program wrote."""
    if not plans:
        return {}
    dot, terms = plans[0].dot, (term for right in product.rights for term in right.walk())
    written = sum(bool(x.args) and product.depth in product.nest.axes[x] for x in terms)
    needed = len(plans) * (_DECODING_OPS / dot.group**2 if dot else _DECODING_OPS)
    matrix = _DOT_CYCLES / dot.group if dot and product.total.is_float else 1
    return {"vector": min(1, needed / max(1, written)), "matrix": matrix}


def _threads(choices: Choices | None, cores: int) -> int:
    return 1 if choices and choices.thread_cycles == NEVER_THREADED else cores


def _slowdown(subject: Nest | Product, choices: Choices, isa: Isa) -> float:
    def cycles(choices: Any) -> float:
        if isinstance(subject, Nest):
            return _CALL_CYCLES + _sweep(subject, choices, isa)
        product = subject.transposed() if choices.transposes else subject
        is_thin = product.most(product.row) <= choices.thin_rows
        return _CALL_CYCLES + (_thin if is_thin else _tiled)(product, choices, isa)

    default = for_sweep(subject, isa) if isinstance(subject, Nest) else for_matmul(subject, isa)
    return cycles(choices) / cycles(default)


def _sweep(nest: Nest, choices: SweepChoices, isa: Isa) -> float:
    axis, sizes = choices.vector_axis, [max(1, sym.upper_bound(n)) for n in nest.extents]
    each = element_cycles(nest, axis, sizes, isa) / _PIPES
    if axis in nest.reduced:
        return math.prod(sizes) * max(each, _LATENCY / choices.ways / isa.lanes)
    each += 2 / choices.band / isa.lanes * bool(nest.reduced)
    return math.prod(sizes) * (each + 10 * -(-sizes[axis] // choices.strip) / sizes[axis])


def _sizes(product: Product) -> tuple[int, int, int, int]:
    """Rows, columns and depth, and the number of such products."""
    rows, columns, depth = (max(1, size) for size in product.sizes)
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
    source = product.source(product.rights[0])
    is_weight = choices.packs_weights and source and source.is_constant
    keeps_left = is_weight and has_room_for_left(product, choices)
    cycles += rows * depth / isa.lanes * (1 if keeps_left else 4 * deep * columns / panel)
    is_in_order = product.step(product.rights[0], product.column) == 1
    if choices.packs_right or not is_in_order:
        blocks = -(-rows // choices.block_rows) if passes > 1 else 1
        cycles += blocks * depth * vectors * (2 if is_in_order else 4)
    elif 4 * deep * columns > isa.cache_bytes[0]:
        cycles *= 1.2
    return count * (cycles + rows * columns * _stores(product, isa))
