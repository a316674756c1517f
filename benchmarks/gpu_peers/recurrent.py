"""Layers that carry a state along the sequence."""

import torch
import triton
import triton.language as tl

from gpu_peers.search import searched


@triton.jit
def _prepare_chunks(
    q, k, g, beta, solvers, scores, decays, n,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    """For one chunk: the decays, the faded scores, and the inverse of its triangular system."""
    chunk, head, item = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    row, column = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    at = chunk * C + tl.arange(0, C)
    own = (item * n + at) * H + head
    shared = own[:, None] // GROUP * K + tl.arange(0, K)
    query, key = (
        tl.load(q + shared, at[:, None] < n, 0.0),
        tl.load(k + shared, at[:, None] < n, 0.0),
    )
    decay, rate = tl.cumsum(tl.load(g + own, at < n, 0.0), 0), tl.load(beta + own, at < n, 0.0)
    fade = tl.where(row >= column, tl.exp(decay[:, None] - decay[None, :]), 0.0)
    below = (tl.dot(key, key.T) * fade * rate[:, None]).to(tl.float16)
    apart = tl.where(row > column, row ^ column, 0)
    inverse = (row == column).to(tl.float32) - tl.where(apart == 1, below, 0.0)
    for level in tl.static_range(1, 6):
        known, corners = inverse.to(tl.float16), tl.where(apart >> level == 1, below, 0.0)
        inverse -= tl.dot(known, tl.dot(corners, known).to(tl.float16))
    part = ((item * H + head) * tl.num_programs(0) + chunk) * C
    tl.store(solvers + (part + row) * C + column, inverse * rate[None, :])
    tl.store(scores + (part + row) * C + column, tl.dot(query, key.T) * fade)
    tl.store(decays + part + tl.arange(0, C), decay)


@triton.jit
def _carry_state(
    q, k, v, solvers, scores, decays, state, o, after, n, scale,
    H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr,
    SLAB: tl.constexpr,
):  # fmt: skip
    head, item, steps = tl.program_id(1), tl.program_id(2), tl.arange(0, C)
    columns = tl.program_id(0) * SLAB + tl.arange(0, SLAB)[None, :]
    cells = ((item * H + head) * K + tl.arange(0, K)[:, None]) * V + columns
    held, chunks = tl.load(state + cells), tl.cdiv(n, C)
    for chunk in range(chunks):
        at, part = chunk * C + steps[:, None], ((item * H + head) * chunks + chunk) * C
        own, square = (item * n + at) * H + head, (part + steps[:, None]) * C + steps[None, :]
        query = tl.load(q + own // GROUP * K + tl.arange(0, K), at < n, 0.0)
        key = tl.load(k + own // GROUP * K + tl.arange(0, K), at < n, 0.0)
        decay, last = tl.load(decays + part + steps)[:, None], tl.load(decays + part + C - 1)
        known, fade = held.to(key.dtype), tl.exp(decay)
        error = tl.load(v + own * V + columns, at < n, 0.0) - tl.dot(key, known) * fade
        update = tl.dot(tl.load(solvers + square), error.to(key.dtype))
        mixed = tl.dot(tl.load(scores + square), update.to(key.dtype), tl.dot(query, known) * fade)
        tl.store(o + own * V + columns, mixed * scale, at < n)
        held = tl.dot(key.T, (update * tl.exp(last - decay)).to(key.dtype), held * tl.exp(last))
    tl.store(after + cells, held)


@searched((64, 4, 2), (64, 4, 3), (64, 8, 2), (32, 2, 3), (32, 4, 2))
def gated_delta(q, k, v, g, beta, state, choice):
    (slab, warps, stages), (batch, n, heads, width), depth = choice, v.shape, k.shape[3]
    chunks, group = triton.cdiv(n, 64), heads // k.shape[2]
    solvers, scores = v.new_empty((2, batch, heads, chunks, 64, 64))
    decays, o, after = g.new_empty((batch, heads, chunks, 64)), *map(torch.empty_like, (v, state))
    _prepare_chunks[(chunks, heads, batch)](
        q, k, g, beta, solvers, scores, decays, n, heads, group, depth, 64
    )
    _carry_state[(width // slab, heads, batch)](
        *(q, k, v, solvers, scores, decays, state, o, after, n, depth**-0.5),
        *(heads, group, depth, width, 64, slab),
        num_warps=warps,
        num_stages=stages,
    )
    return o, after


@triton.jit
def _delta_step(
    q, k, v, g, beta, state, o, scale,
    GROUP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, SLAB: tl.constexpr,
):  # fmt: skip
    head, rows = tl.program_id(1), tl.arange(0, K)[:, None]
    columns = tl.program_id(0) * SLAB + tl.arange(0, SLAB)
    query, key = tl.load(q + head // GROUP * K + rows), tl.load(k + head // GROUP * K + rows)
    cells = state + (head * K + rows) * V + columns[None, :]
    held = tl.load(cells) * tl.exp(tl.load(g + head))
    error = tl.load(v + head * V + columns) - tl.sum(key * held, 0)
    held += key * (error * tl.load(beta + head))[None, :]
    tl.store(o + head * V + columns, tl.sum(query * held, 0) * scale)
    tl.store(cells, held)


@searched((8, 1), (64, 8), (32, 2), (32, 4))
def gated_delta_step(q, k, v, g, beta, state, choice):
    (slab, warps), (batch, heads, depth, width), o = choice, state.shape, torch.empty_like(v)
    _delta_step[(width // slab, batch * heads)](
        *(q, k, v, g, beta, state, o, depth**-0.5, heads // k.shape[2], depth, width, slab),
        num_warps=warps,
    )
    return o, state


@triton.jit
def _then(decay, gain, later_decay, later_gain):
    return decay * later_decay, gain * later_decay + later_gain


@triton.jit
def _selective_scan(
    u, delta, a, b, c, d, state, y, after, n,
    C: tl.constexpr, S: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    item, channels = tl.program_id(1), tl.program_id(0) * BC + tl.arange(0, BC)
    cells, steps = channels[:, None] * S + tl.arange(0, S), tl.arange(0, BT)[:, None]
    rate, skip = tl.load(a + cells) * 1.4426950408889634, tl.load(d + channels)
    held = tl.load(state + item * C * S + cells)
    for start in tl.range(0, n, BT, num_stages=STAGES):
        own, exists = item * n + start + steps, start + steps < n
        x = tl.load(u + own * C + channels, exists, 0.0).to(tl.float32)
        dt = tl.load(delta + own * C + channels, exists, 0.0).to(tl.float32)
        into = tl.load(b + own * S + tl.arange(0, S), exists, 0.0)[:, None, :]
        out = tl.load(c + own * S + tl.arange(0, S), exists, 0.0)[:, None, :]
        decay, gain = tl.exp2(dt[:, :, None] * rate), (dt * x)[:, :, None] * into
        gain = tl.where(steps[:, :, None] == 0, decay * held + gain, gain)
        _, history = tl.associative_scan((decay, gain), 0, _then)
        tl.store(y + own * C + channels, tl.sum(history * out, 2) + skip * x, exists)
        held = tl.sum(tl.where(steps[:, :, None] == BT - 1, history, 0.0), 0)
    tl.store(after + item * C * S + cells, held)


@searched((1, 128, 4, 8), (4, 64, 4, 4), (8, 128, 8, 3), (16, 32, 4, 3), (8, 16, 2, 3))
def selective_scan(u, delta, a, b, c, d, state, choice):
    (step, width, warps, stages), (batch, n, _) = choice, u.shape
    y, after = torch.empty_like(u), torch.empty_like(state)
    _selective_scan[(len(a) // width, batch)](
        u, delta, a, b, c, d, state, y, after, n, *a.shape, step, width, stages, num_warps=warps
    )
    return y, after
