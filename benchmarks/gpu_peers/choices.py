"""Choosing experts, and the next token."""

import torch
import triton
import triton.language as tl

from gpu_peers.search import searched


@triton.jit
def _choose(logits, weights, chosen, counts, n, E: tl.constexpr, K: tl.constexpr, BT: tl.constexpr):
    tokens, experts = tl.program_id(0) * BT + tl.arange(0, BT)[:, None], tl.arange(0, E)[None, :]
    left, ranks = tl.load(logits + tokens * E + experts, tokens < n, 0.0), tl.arange(0, K)[None, :]
    best, where = tl.zeros((BT, K), tl.float32), tl.zeros((BT, K), tl.int32)
    for rank in tl.static_range(K):
        peak, at = tl.max(left, 1, return_indices=True, keep_dims=True)
        best, where = tl.where(ranks == rank, peak, best), tl.where(ranks == rank, at, where)
        left = tl.where(experts == at, -float("inf"), left)
    mass, hits = tl.exp(best - tl.max(best, 1)[:, None]), (left == -float("inf")) & (tokens < n)
    tl.store(weights + tokens * K + ranks, mass / tl.sum(mass, 1)[:, None], tokens < n)
    tl.store(chosen + tokens * K + ranks, where, tokens < n)
    tl.store(counts + tl.program_id(0) * E + experts, tl.sum(hits.to(tl.int32), 0)[None, :])


@triton.jit
def _place(
    chosen, so_far, rows, owners, offsets, n, E: tl.constexpr, K: tl.constexpr, BT: tl.constexpr
):
    block, experts = tl.program_id(0), tl.arange(0, E)
    tokens = block * BT + tl.arange(0, BT)[:, None]
    totals = tl.load(so_far + (tl.num_programs(0) - 1) * E + experts)
    ends, hits = tl.cumsum(totals, 0), tl.zeros((BT, E), tl.int32)
    firsts = ends - totals + tl.load(so_far + (block - 1) * E + experts, experts < block * E, 0)
    for rank in tl.static_range(K):
        hits += tl.load(chosen + tokens * K + rank, tokens < n, -1) == experts[None, :]
    own = tokens * K + tl.arange(0, K)[None, :]
    places = tl.gather(firsts + tl.cumsum(hits, 0) - 1, tl.load(chosen + own, tokens < n, 0), 1)
    tl.store(rows + own, places, tokens < n)
    tl.store(owners + places, tokens, tokens < n)
    if block == 0:
        tl.store(offsets, 0)
        tl.store(offsets + 1 + experts, ends)


@searched((16, 2), (32, 4), (64, 8), (64, 4))
def route(logits, k, choice):
    (step, warps), (n, experts) = choice, logits.shape
    weights, blocks = logits.new_empty((n, k)), triton.cdiv(n, step)
    chosen, rows, counts, owners, offsets = (
        logits.new_empty(shape, dtype=torch.int32)
        for shape in ((n, k), (n, k), (blocks, experts), n * k, experts + 1)
    )
    sizes = (n, experts, k, step)
    _choose[(blocks,)](logits, weights, chosen, counts, *sizes, num_warps=warps)
    so_far = counts.cumsum(0, dtype=torch.int32)
    _place[(blocks,)](chosen, so_far, rows, owners, offsets, *sizes, num_warps=warps)
    return weights, rows, owners, offsets


@triton.jit
def _shortlist(logits, keys, n, K: tl.constexpr, CHUNK: tl.constexpr):
    """A key orders as its logit does, and has the token in its low half."""
    at, item = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK), tl.program_id(1)
    bits = tl.load(logits + item * n + at, at < n, -float("inf")).to(tl.int32, bitcast=True)
    own = (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.int64) << 32 | (n + CHUNK - at)
    start = (item * tl.num_programs(0) + tl.program_id(0)) * K
    tl.store(keys + start + tl.arange(0, K), tl.topk(own, K))


@triton.jit
def _draw(
    keys, temperature, top_p, seed, offset, drawn, count, last, k,
    K: tl.constexpr, MOST: tl.constexpr,
):  # fmt: skip
    item, at, ranks = tl.program_id(0), tl.arange(0, MOST), tl.arange(0, K)
    best = tl.topk(tl.load(keys + item * count + at, at < count, -(1 << 63) + 1), K)
    bits = (best >> 32).to(tl.int32)
    scores = (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.float32, bitcast=True)
    mass = tl.where(ranks < k, tl.exp((scores - tl.max(scores)) / tl.load(temperature + item)), 0.0)
    so_far = tl.cumsum(mass, 0)
    is_kept = so_far - mass < tl.load(top_p + item) * tl.max(so_far)
    word = tl.randint(tl.load(seed + item), tl.load(offset + item)).to(tl.uint32, bitcast=True)
    point = (word >> 8).to(tl.float32) * 2.0**-24 * tl.max(tl.where(is_kept, so_far, 0.0))
    pick = tl.sum((so_far < point).to(tl.int32))
    tl.store(drawn + item, last - tl.sum(tl.where(ranks == pick, best.to(tl.int32), 0)))


@searched((2048, 4), (4096, 8), (8192, 16), (1024, 4))
def sample(logits, temperature, top_p, seed, offset, k, choice):
    (chunk, warps), (batch, n), kept = choice, logits.shape, triton.next_power_of_2(k)
    count, drawn = triton.cdiv(n, chunk) * kept, torch.empty_like(seed)
    keys = seed.new_empty((batch, count))
    _shortlist[(count // kept, batch)](logits, keys, n, kept, chunk, num_warps=warps)
    sizes = (count, n + chunk, k, kept, triton.next_power_of_2(count))
    _draw[(batch,)](keys, temperature, top_p, seed, offset, drawn, *sizes, num_warps=8)
    return drawn
