"""The legal values of each choice of a kernel on the CPU."""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright import sym
from tilewright.backends.cpu.choices import (
    Choices,
    MatmulChoices,
    SweepChoices,
    for_matmul,
    for_sweep,
)
from tilewright.backends.cpu.costs import NEVER_THREADED, transposed_loads, vector_axes
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.matmul.product import Product
from tilewright.lower.kernels import Nesting
from tilewright.lower.nest import Nest
from tilewright.schedule.decisions import Picker, ladder

_MOST_THIN_ROWS = 32
_WORTH_STREAMING = 1 << 18
_SURELY_THREADED = 1 << 23
"""With this many points, a kernel takes every thread as it is."""


def pick_choices(
    pick: Picker, kernel: Nest | Product, isa: Isa, threads: int, context: Nesting
) -> Choices:
    choices: Choices
    if isinstance(kernel, Product):
        nest, choices = kernel.nest, _for_matmul(pick, kernel, isa)
    else:
        nest, choices = kernel, _for_sweep(pick, kernel, isa)
    choices = replace(choices, is_default=pick.is_default)
    if threads > 1:
        least = {"auto": choices.thread_cycles, "all": 1, "one": NEVER_THREADED}
        is_large = nest.most_points >= _SURELY_THREADED
        how = pick.option(
            "threads", "auto", [*least], () if is_large or context.is_threaded else None
        )
        choices = replace(choices, thread_cycles=least[str(how)])
    return choices


def _for_sweep(pick: Picker, nest: Nest, isa: Isa) -> SweepChoices:
    choices = for_sweep(nest, isa)
    sizes = [*map(sym.upper_bound, nest.extents)]
    long = [axis for axis in vector_axes(nest) if sizes[axis] > 1]
    why = f"the kernel's loops have the extents {', '.join(map(str, nest.extents))}"
    axis = pick.option("vector_loop", choices.vector_axis, long, why=why)
    choices = replace(choices, vector_axis=axis)
    if math.prod(sizes[at] for at in nest.out.axes) >= _WORTH_STREAMING:
        least = {"auto": choices.stream_bytes, "yes": 1, "no": 0}
        how = pick.option("streams", "auto", [*least])
        choices = replace(choices, stream_bytes=least[str(how)])
    if axis in nest.reduced:
        ways = [n for n in (1, 2, 4, 8) if n * isa.lanes <= sizes[axis]]
        return replace(choices, ways=pick.option("accumulators", choices.ways, ways))
    transposes = bool(transposed_loads(nest, axis, isa)[1])
    legal = range(64, (1024 if transposes else 1 << 16) + 1, 64)
    usual = ladder(64, 2 * sizes[axis])
    choices = replace(choices, strip=pick.option("strip", choices.strip, legal, usual))
    if transposes or nest.reduced:
        bands = range(isa.lanes, 129, isa.lanes) if transposes else range(1, 65)
        choices = replace(choices, band=pick.option("band", choices.band, bands, ladder(2, 128)))
    return choices


def _for_matmul(pick: Picker, product: Product, isa: Isa) -> MatmulChoices:
    may_turn = min(product.sizes[:2]) > 1 and not product.nest.out.jumps
    transposes = may_turn and pick.flag("transposes", False)
    product = product.transposed() if transposes else product
    choices = replace(for_matmul(product, isa), transposes=transposes)
    if product.reads_weights:
        choices = replace(choices, packs_weights=pick.flag("packs_weights", choices.packs_weights))
    rows = product.most(product.row)
    if not isinstance(product.nest.extents[product.row], int) and rows > choices.thin_rows:
        return _for_tiles(pick, product, isa, choices)
    forms = ["tiled", "thin"] if 0 < rows <= _MOST_THIN_ROWS else ["tiled"]
    usual = "thin" if 0 < rows <= choices.thin_rows else "tiled"
    why = f"a thin kernel takes at most {_MOST_THIN_ROWS} rows, and this has {rows}"
    if (form := pick.option("form", usual, forms, why=why)) != usual:
        choices = replace(choices, thin_rows=rows if form == "thin" else 0)
    return (_for_thin if form == "thin" else _for_tiles)(pick, product, isa, choices)


def _for_thin(pick: Picker, product: Product, isa: Isa, choices: MatmulChoices) -> MatmulChoices:
    if any(map(product.is_one_run, product.rights)):
        choices = replace(choices, thin_fans_out=pick.flag("fans_out", choices.thin_fans_out))
    why = f"{isa.name} has {isa.registers} registers"
    return replace(
        choices,
        thin_sums=pick.option(
            "sums", choices.thin_sums, range(1, isa.registers + 1), ladder(2, 32), why
        ),
        thin_band=pick.option("band", choices.thin_band, range(1, 17), ladder(2, 16)),
        thin_lookahead=pick.option(
            "lookahead", choices.thin_lookahead, range(1 << 17), [0, 256, 1024, 4096, 16384, 65536]
        ),
    )


def _for_tiles(pick: Picker, product: Product, isa: Isa, choices: MatmulChoices) -> MatmulChoices:
    rows, columns, depth = product.sizes
    fixed = product.nest.extents[product.row]
    extent = fixed if isinstance(fixed, int) else None
    room = isa.registers
    widest = max(choices.tile_vectors, min(room // 4, -(-columns // isa.lanes)))
    why = f"{isa.name} has {room} registers, and the product has {columns} columns"
    vectors = pick.option("tile_vectors", choices.tile_vectors, range(1, widest + 1), why=why)
    tallest = min(14, (room - vectors - 1) // vectors)
    why = (
        f"{isa.name}'s {room} registers hold {tallest} rows of {vectors} vectors, and the operands"
    )
    usual = range(max(2, min(rows, tallest // 2)), tallest + 1)
    high = pick.option("tile_rows", choices.tile_rows, range(1, tallest + 1), usual, why, extent)
    choices = replace(
        choices,
        tile_vectors=vectors,
        tile_rows=high,
        unroll=pick.option("unroll", choices.unroll, range(1, 17), (1, 2, 4, 8)),
        depth=pick.option(
            "depth", choices.depth, range(16, 4097, 16), ladder(64, min(2048, 3 * depth // 2))
        ),
    )
    panels = 4 * columns * min(depth, choices.depth) * len(product.rights) // 1024
    default, sizes = choices.panel_bytes // 1024, ladder(16, min(4096, 2 * panels))
    if (kib := pick.option("panel_kib", default, range(1, 1 << 16), sizes)) != default:
        choices = replace(choices, panel_bytes=1024 * kib)
    if depth > choices.depth:
        blocks = ladder(64, min(4096, rows))
        most = pick.option("block_rows", choices.block_rows, range(1, 1 << 16), blocks, "", extent)
        choices = replace(choices, block_rows=most)
    if any(product.step(right, product.column) == 1 for right in product.rights):
        choices = replace(choices, packs_right=pick.flag("packs_right", choices.packs_right))
    return replace(
        choices,
        packs_left=pick.flag("packs_left", choices.packs_left),
        prefetches=pick.flag("prefetches", choices.prefetches),
        panel_lookahead=pick.option("lookahead", choices.panel_lookahead, range(257), (0, 32, 96)),
    )
