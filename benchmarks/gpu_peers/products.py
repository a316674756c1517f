"""Products with quantized weights, and with one matrix for each group of rows."""

import torch
import triton
import triton.language as tl

from gpu_peers.search import searched, tiled


@triton.jit
def _matmul_4bit(x, w, scales, y, m, n, k, GROUP: tl.constexpr):
    """The weights are the left operand, so that they stay in registers once unpacked. A nibble
    becomes an f16 by way of the mantissa of 1024."""
    BM: tl.constexpr = x.block_shape[0]
    BK: tl.constexpr = x.block_shape[1]
    BN: tl.constexpr = w.block_shape[0]
    top, side, stretch = tl.program_id(0) * BM, tl.program_id(1) * BN, k // tl.num_programs(2)
    columns = side + tl.arange(0, BN)[:, None]
    scales += columns % n * (k // GROUP)
    total = tl.zeros((BN, BM), tl.float32)
    for start in range(tl.program_id(2) * stretch, (tl.program_id(2) + 1) * stretch, BK):
        pairs = w.load([side, start // 2]).to(tl.uint16)
        bits = tl.interleave(pairs & 15, pairs >> 4) ^ 0x6408
        weights = (bits.to(tl.float16, bitcast=True) - 1032) * tl.load(scales + start // GROUP)
        total = tl.dot(weights, x.load([top, start]).T, total)
    rows = top + tl.arange(0, BM)[None, :]
    tl.store(y + (tl.program_id(2) * m + rows) * n + columns, total, (rows < m) & (columns < n))


@searched(
    *((16, n, 128, splits, 4, 4) for n in (32, 64, 128) for splits in (1, 2, 4)),
    (128, 128, 64, 1, 8, 4),
    (256, 128, 64, 1, 8, 3),
)
def matmul_4bit(x, w, scales, choice):
    (height, width, depth, splits, warps, stages), (m, k), n = choice, x.shape, len(w)
    y = x.new_empty((splits, m, n), dtype=torch.float32 if splits > 1 else x.dtype)
    _matmul_4bit[(triton.cdiv(m, height), triton.cdiv(n, width), splits)](
        *(tiled(x, height, depth), tiled(w, width, depth // 2), scales, y),
        *(m, n, k, k // scales.shape[1]),
        num_warps=warps,
        num_stages=stages,
    )
    return y.sum(0).to(x.dtype) if splits > 1 else y[0]


@triton.jit
def _block_scaled(a, b, c, a_scales, b_scales, m, blocks):
    BM: tl.constexpr = a.block_shape[0]
    top, column = tl.program_id(0) * BM, tl.program_id(1)
    a_scales += (top + tl.arange(0, BM)) % m * blocks
    total = tl.zeros((BM, 128), tl.float32)
    for at in range(blocks):
        scale = tl.load(a_scales + at) * tl.load(b_scales + column * blocks + at)
        part = tl.dot(a.load([top, at * 128]), b.load([column * 128, at * 128]).T)
        total += part * scale[:, None]
    c.store([top, column * 128], total.to(c.dtype))


@searched((64, 4, 4), (128, 8, 4), (128, 8, 3))
def block_scaled_matmul(a, a_scales, b, b_scales, choice):
    (height, warps, stages), c = choice, a.new_empty((len(a), len(b)), dtype=torch.half)
    _block_scaled[(triton.cdiv(len(a), height), len(b_scales))](
        *(tiled(a, height, 128), tiled(b, 128, 128), tiled(c, height, 128)),
        *(a_scales, b_scales, *a_scales.shape),
        num_warps=warps,
        num_stages=stages,
    )
    return c


@triton.jit
def _grouped(x, w, y, offsets, n, k, EXPERTS: tl.constexpr):
    """Each block counts the experts' tiles to find its own."""
    BM: tl.constexpr = x.block_shape[0]
    BN: tl.constexpr = w.block_shape[0]
    number, side, experts = tl.program_id(1), tl.program_id(0) * BN, tl.arange(0, EXPERTS)
    tiles = tl.cdiv(tl.load(offsets + experts + 1) - tl.load(offsets + experts), BM)
    is_before = tl.cumsum(tiles, 0) <= number
    expert = tl.sum(is_before.to(tl.int32))
    if expert < EXPERTS:
        top = tl.load(offsets + expert) + (number - tl.sum(tl.where(is_before, tiles, 0))) * BM
        total = tl.zeros((BM, BN), tl.float32)
        for start in range(0, k, x.block_shape[1]):
            total = tl.dot(x.load([top, start]), w.load([expert * n + side, start]).T, total)
        rows, columns = top + tl.arange(0, BM)[:, None], side + tl.arange(0, BN)[None, :]
        is_own = (rows < tl.load(offsets + expert + 1)) & (columns < n)
        tl.store(y + rows * n + columns, total, is_own)


@searched((64, 128, 64, 4, 4), (128, 128, 64, 4, 4), (128, 256, 64, 8, 4), (128, 256, 64, 8, 3))
def grouped_matmul(x, w, offsets, choice):
    (height, width, depth, warps, stages), (experts, n, k) = choice, w.shape
    y = x.new_empty((len(x), n))
    _grouped[(triton.cdiv(n, width), len(x) // height + experts)](
        *(tiled(x, height, depth), tiled(w.flatten(0, 1), width, depth), y, offsets, n, k, experts),
        num_warps=warps,
        num_stages=stages,
    )
    return y
