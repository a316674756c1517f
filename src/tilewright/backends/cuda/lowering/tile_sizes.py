"""The default tile for each loop of a nest, or of a tiled group of ops, on a GPU."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.backends.cuda.architectures import TENSOR_LANES, BlockScaling
from tilewright.backends.cuda.lowering.tiles import Chip
from tilewright.cost.tiles import Gemm, default_tile
from tilewright.ir import DType
from tilewright.lower.nest import Access, Nest
from tilewright.lower.ordered import OrderedNest
from tilewright.ops.scan import SCAN
from tilewright.schedule.tiling import Blocking, Demand, Tiles
from tilewright.sym import Int

_MAP_ELEMENTS = 2048
_PASS_ELEMENTS = 4096
_LONGEST_HELD_ROW = 16384
_FEW_READERS = 8
_SORTED_RUN = 2048
"""What a block sorts of a longer row."""
_LINE_BYTES = 128
_MOST_SUMS = 192 * 256
"""The floats that two groups of warps can keep in registers, and still have some to work with."""
_ROW_OVERHEAD, _SHORT_STORE, _IN_PIECES = 32, 1 / 16, 1.25
"""Starting a row of a box or a trip costs about as much as so many bytes more. A store's rows count
for less, since it happens once. A box whose rows are in pieces takes more and narrower copies."""
_FEW_GATHERS = 256
"""TMA loads no gathered rows, so their product has no `tcgen05`. At a third of its rate, so many
columns cost as much as a copy of the rows."""
_OPEN_BATCH, _OPEN_SIDE, _FULL_SIDE = 4, 48, 128
_USUAL_SIZE = 4096
"""What a symbolic size is taken to be, if it may be that large."""


def usual(size: Int) -> int:
    return max(1, size if isinstance(size, int) else min(sym.upper_bound(size), _USUAL_SIZE))


def innermost_first(access: Access) -> list[int]:
    def stride(axis: int) -> float:
        return usual(step) if (step := access.pitch(axis)) != 0 else math.inf

    return sorted(range(len(access.strides) - 1, -1, -1), key=stride)


def fitted(size: Int, room: int) -> int:
    """The whole axis if it fits, else a power of two."""
    most = max(1, sym.upper_bound(size))
    return most if most <= room else 1 << max(1, room).bit_length() - 1


def _busiest(nest: Nest) -> tuple[Access, frozenset[int]]:
    """The access that moves the most elements, and its loops, with those of an index it follows."""
    moves = [(x.access, nest.axes[x]) for x in nest.terms if x.access and x.access.buffer]
    return max(
        [*moves, (nest.out, nest.out.axes)],
        key=lambda move: (math.prod(usual(nest.extents[at]) for at in move[1]), len(move[1])),
    )


def elementwise_tile(nest: Nest) -> list[int]:
    """For a nest with no matmul. A reduced loop that is longer than its tile takes passes."""
    if nest.dealt and not nest.reduced:
        return elementwise_tile(replace(nest, reduced=(*nest.dealt,)))
    loads = [term.access for term in nest.terms if term.access and term.access.buffer]
    main, along = _busiest(nest) if nest.reduced else (nest.out, nest.out.axes)
    order = innermost_first(main)
    tile, room = [1] * len(nest.extents), _MAP_ELEMENTS
    crossing = [axis for a in (*loads, nest.out) for axis in order[1:] if a.strides[axis] == 1
                if a.strides[order[0]] not in (None, 0)]  # fmt: skip
    if nest.reduced:
        row = math.prod(max(1, sym.upper_bound(nest.extents[axis])) for axis in nest.reduced)
        is_fixed = all(isinstance(nest.extents[axis], int) for axis in nest.reduced)
        room = row if row <= (_LONGEST_HELD_ROW if is_fixed else _PASS_ELEMENTS) else _PASS_ELEMENTS
        if order[0] not in nest.reduced:
            tile[order[0]] = fitted(nest.extents[order[0]], _LINE_BYTES // main.dtype.itemsize)
            room = _PASS_ELEMENTS // tile[order[0]]
        readers = {axis: usual(nest.extents[axis]) for axis in nest.kept if axis not in along}
        if 1 < math.prod(readers.values()) <= _FEW_READERS:  # they share one read of it
            tile = [readers.get(axis, size) for axis, size in enumerate(tile)]
            room = min(room, _PASS_ELEMENTS // math.prod(tile))
        for axis in (axis for axis in order if axis in nest.reduced):
            tile[axis] = fitted(nest.extents[axis], room)
            room //= tile[axis]
        order = [axis for axis in order if axis not in nest.reduced]
    elif crossing:  # a transpose: both sides get whole lines
        tile[crossing[0]] = fitted(nest.extents[crossing[0]], 32)
    for axis in order:
        room = _MAP_ELEMENTS * tile[axis] // math.prod(tile)
        tile[axis] = max(tile[axis], fitted(nest.extents[axis], room))
    return tile


def ordered_tile(nest: OrderedNest) -> list[int]:
    """A scan is cut as a reduction would be. A sort takes whole rows, or runs of long ones."""
    axis, extents = nest.axis, [*nest.extents]
    row = max(2, sym.upper_bound(extents[axis]))
    extents[axis] = row = row if row <= 2 * _SORTED_RUN else _SORTED_RUN
    if nest.ordered[0].op is SCAN:
        return elementwise_tile(replace(nest, extents=tuple(extents), reduced=(axis,)))
    tile = [row if at == axis else 1 for at in range(len(extents))]
    for other in (at for at in innermost_first(nest.out) if at != axis):
        tile[other] = fitted(extents[other], _SORTED_RUN // math.prod(tile))
    return tile


def runs_along_memory(nest: Nest, axis: int) -> bool:
    return any(access.buffer and access.step(axis) == 1 for access in nest.accesses)


def spanned_loop(nest: Nest, group: Sequence[int]) -> int:
    """Of a matmul's loops along M or N, the one that fills a tile best, the innermost of equals.
    An open loop may well be short, and one that runs along memory loads whole lines."""

    def worth(axis: int) -> float:
        size = usual(extent := nest.extents[axis])
        filled = size / -(-size // _FULL_SIDE) if isinstance(extent, int) else min(size, _OPEN_SIDE)
        return filled * (4 if runs_along_memory(nest, axis) else 1)

    return max((axis for axis in innermost_first(nest.out) if axis in group), key=worth)


def matmul_tile(
    sizes: tuple[Int, Int, Int], batches: Int, dtype: DType, chip: Chip, siblings: int = 1
) -> tuple[int, int, int]:
    """Its M, N and K."""
    rows, columns, depth = map(usual, sizes)
    on_tensor_cores = dtype.bits <= 16
    sides = (16, 32, 64, 128, 256) if on_tensor_cores else (16, 32, 64, 128)

    def stage_bytes(m: int, n: int, k: int) -> int:
        return (m + n * siblings) * k * dtype.itemsize

    step = 64 // dtype.itemsize
    is_doubled = not on_tensor_cores or chip.architecture.promotes(dtype)
    most = 128 * 256 // siblings // (1 + is_doubled)
    fitting = [
        (m, n)
        for m in sides
        for n in sides
        if m * n <= most and max(3 * stage_bytes(m, n, step), 2 * m * n) <= chip.shared_bytes
    ]
    m, n = default_tile(
        Gemm(usual(batches), rows, columns, depth),
        fitting or [(16, 16)],
        chip.units,
        chip.architecture.pace if on_tensor_cores else 1,
    )
    if on_tensor_cores and depth > step and 3 * stage_bytes(m, n, 2 * step) <= chip.shared_bytes:
        step *= 2
        is_small = depth >= 8 * step and stage_bytes(m, n, 2 * step) <= 49152
        if chip.architecture.warpgroup_mma and is_small:
            step *= 2  # a small tile's trip is too short to hide its barriers
    return m, n, min(step, -(-depth // 16) * 16)


def scaled_tile(
    sizes: tuple[Int, Int, Int], batches: Int, scaling: BlockScaling, chip: Chip, siblings: int
) -> tuple[int, int, int] | None:
    """For a block-scaled product: that of its bytes, with whole words of scales."""
    per_byte, wide = 8 // scaling.codes.bits, chip.architecture.async_mma
    packed = (*sizes[:2], sym.ceildiv(sizes[2], per_byte))
    m, n, k = matmul_tile(packed, batches, DType.u8, chip, siblings)
    if wide and usual(sizes[0]) <= wide.rows // 2:
        return None
    m, n = (TENSOR_LANES, n if m <= TENSOR_LANES else min(n, 128)) if wide else (m, n)
    k = max(4 * scaling.group, 1 << (k * per_byte - 1).bit_length())
    while wide and k >= usual(sizes[2]) and k > 32 * per_byte:  # `tcgen05` needs a loop
        k //= 2
    return m, n, k


def box_tile(
    nest: Nest,
    sides: Sequence[Sequence[int]],
    tile: Sequence[int],
    loads: Sequence[Access],
    *,
    may_shrink: bool,
) -> list[int]:
    """Shares M, N and K of a tile among the loops of each side, in powers of two. A box should
    overhang its loops little, and its rows in memory should be long."""

    def covered(axis: int, size: int, side: Sequence[int]) -> float:
        """An open loop overhangs by half a box. The outermost, a batch, may well be short."""
        if isinstance(extent := nest.extents[axis], int):
            return max(1, -(-extent // size)) * size
        overhang = 0 if sym.is_multiple(extent, size) else (size - 1) / 2
        return min(usual(extent), _OPEN_BATCH if axis == side[0] else _OPEN_SIDE) + overhang

    def cost(side: Sequence[int], box: Sequence[int]) -> float:
        pairs = [*zip(side, box, strict=True)]
        price = math.prod(covered(axis, n, side) for axis, n in pairs)
        for access in (*loads, nest.out):
            size, weight = access.dtype.itemsize, _SHORT_STORE if access is nest.out else 1
            for axis, n in (pair for pair in pairs if access.step(pair[0]) == 1):
                run = min(n, usual(nest.extents[axis])) * size
                price *= 1 + weight * _ROW_OVERHEAD / min(run, _LINE_BYTES)
                if access is not nest.out and n < math.prod(box):
                    price *= _IN_PIECES
        return price * (1 + _ROW_OVERHEAD / (math.prod(box) * loads[0].dtype.itemsize))

    sizes = [1] * len(nest.extents)
    for side, size in zip(sides, tile, strict=True):
        most, least = (size - 1).bit_length(), (32 // loads[0].dtype.itemsize - 1).bit_length()
        totals = range(most, min(most, max(4, least)) - 1, -1)
        boxes = (
            [1 << picks.count(at) for at in reversed(range(len(side)))]
            for bits in (totals if may_shrink and side is sides[2] else [most])
            for picks in itertools.combinations_with_replacement(range(len(side)), bits)
        )
        for axis, length in zip(side, min(boxes, key=functools.partial(cost, side)), strict=True):
            sizes[axis] = length
    return sizes


def attention_tiles(chip: Chip, dtype: DType, width: int) -> Tiles:
    """Two stages of keys and values must fit, and the running sums must stay in registers."""
    if dtype.bits > 16:
        return Tiles(32, 32)
    if chip.architecture.async_mma and width <= 128 and chip.shared_bytes >= 7 * 128 * 256:
        return Tiles(128, 128)
    fits = 4 * 64 * width * dtype.itemsize <= chip.shared_bytes
    return Tiles(128 if width <= 128 else 64, 64 if fits and width <= 128 else 32)


def blocking(chip: Chip) -> Blocking:
    tiles = functools.partial(_group_tiles, chip)
    own = Blocking(tiles, (16, 32, 64, 128, 256), 16, chip.units, 1 << 22, 512, is_on_chip=True)
    return own._replace(most_gathers=_FEW_GATHERS) if chip.architecture.has_tensor_memory else own


def _group_tiles(chip: Chip, demand: Demand) -> Tiles | None:
    """The largest that fit."""
    dtype, (rows, keys, columns, depth) = demand.dtype, demand.sizes
    if not demand.products and not keys:
        return Tiles(max(1, _SORTED_RUN // max(16, demand.width)), 1)
    if columns or not demand.products:  # the tile of a matmul, with a product or a term to a step
        sizes = (rows or 1, columns or 1, keys or depth or demand.width)
        m, n, k = matmul_tile(
            sizes, demand.items, dtype, chip, demand.products + max(1, demand.sums)
        )
        return Tiles(m, k if keys else 1, n, k)
    if depth and not demand.sums:
        m, n, k = matmul_tile((rows or 1, keys, depth), demand.items, dtype, chip, demand.products)
        return Tiles(m, n, depth=k)
    if demand.products == 1 and demand.width <= 256 and not depth:
        return attention_tiles(chip, dtype, demand.width)
    options = [(128, 128), (128, 64), (64, 64), (64, 32), (32, 32), (16, 32), (16, 16)]
    step = 128 // dtype.itemsize
    for height, stride in options if dtype.bits <= 16 else options[4:]:
        shared = height * demand.held + 2 * stride * demand.streamed
        shared += 2 * 128 * (height + stride) * demand.products * bool(depth)
        registers = height * (demand.sums + (demand.products + 1) // 2 * 2 * stride)
        if shared + 2048 <= chip.shared_bytes and registers <= _MOST_SUMS:
            return Tiles(height, stride, depth=step)
    return None
