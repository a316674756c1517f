"""Attention over keys that a table, offsets or a list of blocks picks."""

import math

import torch
import triton
import triton.language as tl

from gpu_peers.dense import LOG2_E, absorb, combine
from gpu_peers.search import searched, tiled


@triton.jit
def _paged(
    q, k, v, table, lengths, parts, logs, slots, scale,
    H: tl.constexpr, GROUP: tl.constexpr, BM: tl.constexpr, PAGE: tl.constexpr, R: tl.constexpr,
):  # fmt: skip
    """One stretch of a sequence, for the BM heads from `first`. With R, the first features of a
    key are its value, and `k` loads the other R."""
    BN: tl.constexpr = v.block_shape[0]
    D: tl.constexpr = v.block_shape[1]
    split, item, first = tl.program_id(0), tl.program_id(2), tl.program_id(1) * min(BM, GROUP)
    members, features, side = tl.arange(0, BM), tl.arange(0, D)[None, :], first // GROUP * D
    heads, is_head = item * H + first + members, members < GROUP
    query = tl.load(q + heads[:, None] * (D + R) + features, is_head[:, None], 0.0)
    if R:
        turned = tl.load(q + heads[:, None] * (D + R) + D + tl.arange(0, R), is_head[:, None], 0.0)
    peak, denom = tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)
    numer, n = tl.zeros((BM, D), tl.float32), tl.load(lengths + item)
    stretch = tl.cdiv(n, tl.num_programs(0) * BN) * BN
    for start in range(split * stretch, min((split + 1) * stretch, n), BN):
        row = tl.load(table + item * slots + start // PAGE) * PAGE + start % PAGE
        values = v.load([row, side])
        if R:
            logits = tl.dot(turned, k.load([row, D]).T, tl.dot(query, values.T))
        else:
            logits = tl.dot(query, k.load([row, side]).T)
        logits = tl.where(tl.arange(0, BN)[None, :] < n - start, logits * scale, -float("inf"))
        peak, denom, numer = absorb(logits, values, peak, denom, numer)
    at, denom = heads * tl.num_programs(0) + split, tl.maximum(denom, 1e-30)
    tl.store(parts + at[:, None] * D + features, numer / denom[:, None], is_head[:, None])
    tl.store(logs + at, peak + tl.log2(denom), is_head)


@searched(*((s, *rest) for s in (1, 2, 16, 8) for rest in ((32, 4, 2), (64, 8, 2), (64, 4, 3))))
def paged_decode(q, k, v, table, lengths, scale, width, choice):
    """Latent attention passes its one cache twice, and the `width` of its values."""
    splits, step, warps, stages = choice
    (batch, _, heads, whole), (pages, page, *_) = q.shape, k.shape
    k, v, rotary = k.view(pages * page, -1), v.view(pages * page, -1), whole - width
    group = heads // (k.shape[1] // whole)
    height, step = max(16, min(group, 64)), min(step, page)
    o = q.new_empty((batch, 1, heads, width))
    parts = q.new_empty((batch * heads, splits, width), dtype=torch.float32)
    logs = q.new_empty((batch * heads, splits), dtype=torch.float32)
    _paged[(splits, heads // min(group, height), batch)](
        *(q, tiled(k, step, rotary or width), tiled(v, step, width), table, lengths, parts, logs),
        *(table.shape[1], scale * LOG2_E, heads, group, height, page, rotary),
        num_warps=warps,
        num_stages=stages,
    )
    combine[(batch * heads,)](parts, logs, o, splits, splits, width)
    return o


@triton.jit
def _ragged(q, k, v, o, offsets, scale, H: tl.constexpr, GROUP: tl.constexpr):
    BM: tl.constexpr = q.block_shape[0]
    BN: tl.constexpr = k.block_shape[0]
    D: tl.constexpr = q.block_shape[1]
    head, item = tl.program_id(0), tl.program_id(2)
    first, end = tl.load(offsets + item), tl.load(offsets + item + 1)
    top, side = first + (tl.num_programs(1) - 1 - tl.program_id(1)) * BM, head // GROUP * D
    if top < end:
        query, rows = q.load([top, head * D]), top + tl.arange(0, BM)[:, None]
        peak, denom = tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)
        numer = tl.zeros((BM, D), tl.float32)
        for start in range(first, top, BN):
            logits = tl.dot(query, k.load([start, side]).T) * scale
            peak, denom, numer = absorb(logits, v.load([start, side]), peak, denom, numer)
        for start in range(top, min(top + BM, end), BN):
            logits = tl.dot(query, k.load([start, side]).T) * scale
            logits = tl.where(start + tl.arange(0, BN)[None, :] <= rows, logits, -float("inf"))
            peak, denom, numer = absorb(logits, v.load([start, side]), peak, denom, numer)
        tl.store(o + (rows * H + head) * D + tl.arange(0, D), numer / denom[:, None], rows < end)


@searched((128, 128, 8, 2), (128, 64, 8, 3), (128, 64, 4, 2), (64, 64, 4, 3))
def ragged_attention(q, k, v, offsets, longest, choice):
    (height, step, warps, stages), (_, heads, width), o = choice, q.shape, torch.empty_like(q)
    _ragged[(heads, triton.cdiv(longest, height), len(offsets) - 1)](
        tiled(q.flatten(1), height, width),
        *(tiled(x.flatten(1), step, width) for x in (k, v)),
        *(o, offsets, LOG2_E / math.sqrt(width), heads, heads // k.shape[1]),
        num_warps=warps,
        num_stages=stages,
    )
    return o


@triton.jit
def _sparse(q, k, v, o, chosen, counts, most, scale, H: tl.constexpr, GROUP: tl.constexpr):
    BM: tl.constexpr = q.block_shape[1]
    BN: tl.constexpr = k.block_shape[1]
    D: tl.constexpr = q.block_shape[2]
    head, block, item = (
        tl.program_id(0),
        tl.num_programs(1) - 1 - tl.program_id(1),
        tl.program_id(2),
    )
    own, side = (item * H + head) * tl.num_programs(1) + block, head // GROUP * D
    query = q.load([item, block * BM, head * D]).reshape(BM, D)
    peak, denom = tl.full((BM,), -1e38, tl.float32), tl.zeros((BM,), tl.float32)
    numer, rows = tl.zeros((BM, D), tl.float32), block * BM + tl.arange(0, BM)[:, None]
    for at in range(tl.load(counts + own)):
        start = tl.load(chosen + own * most + at) * BN
        logits = tl.dot(query, k.load([item, start, side]).reshape(BN, D).T) * scale
        logits = tl.where(start + tl.arange(0, BN)[None, :] <= rows, logits, -float("inf"))
        values = v.load([item, start, side]).reshape(BN, D)
        peak, denom, numer = absorb(logits, values, peak, denom, numer)
    o.store([item, block * BM, head * D], (numer / denom[:, None]).to(o.dtype).reshape(1, BM, D))


@searched((4, 2), (8, 2), (8, 3))
def block_sparse_attention(q, k, v, chosen, counts, tiles, choice):
    (batch, _, heads, width), o = q.shape, torch.empty_like(q)
    heights = zip((q, k, v, o), (*tiles, *tiles[::-1]), strict=True)
    _sparse[(heads, chosen.shape[2], batch)](
        *(tiled(x.flatten(2), 1, height, width) for x, height in heights),
        *(chosen, counts, chosen.shape[3], LOG2_E / math.sqrt(width), heads, heads // k.shape[2]),
        num_warps=choice[0],
        num_stages=choice[1],
    )
    return o
