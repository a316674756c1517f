"""Every decision about a kernel that changes its speed but not its meaning, and the defaults."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TypeAlias

from tilewright import sym
from tilewright.backends.cpu.costs import choose_vector_axis, sharing_loop, transposed_loads
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.matmul.product import MOST_TAPS, Product, plain_load
from tilewright.ir import DType
from tilewright.lower.nest import Nest

_THREAD_CYCLES = 6000
"""About two microseconds."""
_UNCACHED_BYTES = 1 << 24
_USUAL_THIN_ROWS = 12
_FEW = 4
_MOST_KEPT_BYTES = 1 << 22
_NARROW_TILES = {1: (8, 1), 3: (4, 3), 5: (4, 3)}
"""By the vectors in a row. Six sums would wait for their own additions."""
_WAY_WORDS = 1024
"""Rows that lie a multiple of this apart share a set of the L1 cache."""


@dataclass(frozen=True)
class SweepChoices:
    """For a kernel without a matmul."""

    vector_axis: int
    ways: int = 4
    """Independent accumulators along a row, to hide the latency of an add."""
    strip: int = 2048
    """The most elements in a unit of work along a loop that is kept. A multiple of 64."""
    band: int = 8
    """The rows that a strip reduces in registers, or transposes, at a time. A multiple of the lanes
    for the latter."""
    stream_bytes: int = 0
    """A result of this size is written around the caches, which it would only flush. 0 is never."""
    thread_cycles: int = _THREAD_CYCLES
    """The least work that is worth a thread."""
    takes_sizes: bool = False
    """It runs once, and so is not worth compiling for its own sizes."""
    is_default: bool = True
    """No schedule has chosen any of these, so a form that has no use for them may run."""


@dataclass(frozen=True)
class MatmulChoices:
    tile_rows: int
    tile_vectors: int
    """The register tile. It is also the width of the panels that weights are packed in."""
    unroll: int
    depth: int
    """The most 32-bit words in a step along the depth. A multiple of 16."""
    panel_bytes: int
    """The room for a block of the right operands, which stays in the L2 cache."""
    block_rows: int
    """The most rows in a block. It bounds the scratch for partial sums."""
    packs_left: bool
    packs_right: bool
    """If not, an operand is read where it lies, if it can be."""
    packs_weights: bool
    prefetches: bool
    panel_lookahead: int
    """The steps by which a register tile fetches ahead in its panel, or 0."""
    thin_rows: int
    """With at most this many rows, the right operands stream past once and are never copied."""
    thin_sums: int
    """The registers that then hold sums."""
    thin_band: int
    """The steps along the depth that it takes at a time, if columns are adjacent."""
    thin_lookahead: int
    """The least number of bytes that it fetches ahead."""
    thin_fans_out: bool
    """If an operand is one run of memory, it fetches from several pages at once instead."""
    thread_cycles: int = _THREAD_CYCLES
    is_default: bool = True
    """No schedule has chosen any of these, so a quantized kernel, which has none, may run."""
    transposes: bool = False
    """The rows and the columns trade places, and so do the left and the right operands."""


Choices: TypeAlias = SweepChoices | MatmulChoices


def for_sweep(nest: Nest, isa: Isa) -> SweepChoices:
    axis = choose_vector_axis(nest, isa)
    stream_bytes = min(max(isa.cache_bytes[2] // 2, 1 << 23), 1 << 25)
    if transposed_loads(nest, axis, isa)[1]:
        return SweepChoices(axis, strip=64, band=128, stream_bytes=stream_bytes)
    return SweepChoices(axis, stream_bytes=stream_bytes)


def for_matmul(product: Product, isa: Isa) -> MatmulChoices:
    """The figures for a large L2 cache and 16 lanes were tuned on an Intel Xeon, the slim tile on
    an AMD Zen 5, and the rest on a Zen 3."""
    l2_bytes = min(max(isa.cache_bytes[1], 1 << 18), 1 << 21)
    is_roomy, is_wide = l2_bytes >= 1 << 20, isa.lanes >= 16
    rows, columns, depth = product.sizes
    batch = math.prod(map(product.most, product.batch))
    footprint = 4 * batch * (rows * depth + depth * columns + rows * columns)
    source = product.source(product.rights[0])
    is_weight = bool(source and source.is_constant)
    is_widened = is_weight and source is not None and source.dtype.itemsize < 4
    sizes = source.buffer.sizes if source and source.buffer else ()
    stored_bytes = max(map(sym.upper_bound, sizes), default=0)
    left_pitch = sym.upper_bound(product.step(product.lefts[0], product.row))
    right_pitch = sym.upper_bound(product.step(product.rights[0], product.depth))
    is_short = isa.name == "avx2" and rows in (16, 20, 28, 32) and depth <= 64
    is_slim = is_wide and rows > _USUAL_THIN_ROWS and columns <= 2 * isa.lanes
    is_small = depth * columns <= 1 << 14
    is_open = not isinstance(product.nest.extents[product.row], int)
    is_batch = is_widened and is_open and rows > 8 and not is_small
    tile = (4, 2) if is_short else (8, 2) if is_slim else (isa.tile_rows, isa.tile_vectors)
    if isa.name == "avx2" and product.nest.slides:
        tile = _NARROW_TILES.get(-(-columns // isa.lanes), tile)
    is_busy = source is not None and source.dtype.itemsize < 4 and product.fewest_rows > 1
    """So much arithmetic for each line that finding the addresses of a fan-out would slow it."""
    choices = MatmulChoices(
        *tile,
        unroll=8 if is_widened and not is_wide else 4,
        depth=768 if is_weight and not is_wide else 512 if is_roomy else 256,
        panel_bytes=int(l2_bytes * (0.4 if is_roomy else 0.52)),
        block_rows=2048,
        packs_left=not is_wide and columns >= 128 and left_pitch > 256,
        packs_right=not 0 < right_pitch <= 128,
        packs_weights=True,
        prefetches=footprint > l2_bytes and not (is_short and footprint < 4 * l2_bytes),
        panel_lookahead=0,
        thin_rows=8 if is_batch else 4 if is_weight or is_small else _USUAL_THIN_ROWS,
        thin_sums=isa.tile_rows * isa.tile_vectors,
        thin_band=8,
        thin_lookahead=1024 * (depth * columns > 1 << 16)
        if is_weight
        else 2048 * _needs_fetching(product),
        thin_fans_out=_has_short_rows(product) and stored_bytes >= _UNCACHED_BYTES and not is_busy,
    )
    if not is_weight:
        return choices
    stays = rows > 2 * columns and weight_bytes(product) <= choices.panel_bytes
    """The whole weight stays in the L2 cache, and it is the left operand that streams past."""
    narrow = replace(
        choices,
        panel_bytes=choices.panel_bytes if stays else l2_bytes // 5,
        block_rows=512 if is_widened else 256,
        packs_left=choices.packs_left and columns >= 256 and left_pitch % _WAY_WORDS == 0,
        prefetches=choices.prefetches or depth * columns > 1 << 14,
    )
    if has_room_for_left(product, narrow):
        return narrow
    is_in_place = all(
        plain_load(x, DType.f32) and product.step(x, product.depth) == 1 for x in product.lefts
    )
    return replace(narrow, packs_left=False) if is_in_place else choices


def leaves_lanes_idle(product: Product) -> bool:
    """Whether it is so narrow that a plain reduction, with vectors along any loop, is quicker."""
    rows, columns, depth = product.sizes
    if product.nest.slides:
        is_along_pixels = product.step(product.lefts[0], product.row) == 1
        return is_along_pixels and columns <= _FEW < rows and depth <= MOST_TAPS
    if rows == 1 and sharing_loop(product.nest, product.column) is not None:
        return True
    is_strided = product.is_along_depth(product.rights[0])
    return is_strided and rows <= _FEW and depth < 2 * _FEW


def weight_bytes(product: Product) -> int:
    """Of the right operands in 32-bit words, for one item of the batch."""
    return 4 * product.most(product.column) * product.most(product.depth) * len(product.rights)


def has_room_for_left(product: Product, choices: MatmulChoices) -> bool:
    """Whether each thread may keep a copy of its block of the left operands, at full depth."""
    rows, _, depth = product.sizes
    return 4 * min(rows, choices.block_rows) * depth * len(product.lefts) <= _MOST_KEPT_BYTES


def _needs_fetching(product: Product) -> bool:
    """A processor follows long rows of f32 by itself, and a small matrix is over too soon."""
    source = product.source(product.rights[0])
    if source is None or product.most(product.column) * product.most(product.depth) <= 1 << 12:
        return False
    is_narrow = product.is_along_depth(product.rights[0]) and source.dtype.itemsize < 4
    return is_narrow or _has_short_rows(product)


def _has_short_rows(product: Product) -> bool:
    """So short that those which a thin kernel reads side by side lie in one page or two."""
    right = product.rights[0]
    source = product.source(right)
    pitch = product.step(right, product.column if product.is_along_depth(right) else product.depth)
    return source is not None and sym.upper_bound(pitch) * source.dtype.itemsize <= 2048
