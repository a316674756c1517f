"""The gradients of causal attention, with no atomics. Only the diagonal's blocks are masked."""

import math

import torch
import triton
import triton.language as tl

from gpu_peers.search import searched, tiled

_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _rows(x, item, start, head):
    return x.load([item, start, head * x.block_shape[2]]).reshape(x.block_shape[1:])


@triton.jit
def _put(x, item, start, head, rows):
    x.store([item, start, head * x.block_shape[2]], rows.to(x.dtype).reshape(x.block_shape))


@triton.jit
def _of_queries(q, o, do, dq, k, v, lse, deltas, n, scale, H: tl.constexpr, GROUP: tl.constexpr):
    BM: tl.constexpr = q.block_shape[1]
    BN: tl.constexpr = k.block_shape[1]
    head, item = tl.program_id(0), tl.program_id(2)
    top = (tl.num_programs(1) - 1 - tl.program_id(1)) * BM
    query, grad, rows = _rows(q, item, top, head), _rows(do, item, top, head), tl.arange(0, BM)
    delta = tl.sum(_rows(o, item, top, head).to(tl.float32) * grad.to(tl.float32), 1)
    own = (item * H + head) * n + top + rows
    tl.store(deltas + own, delta, top + rows < n)
    peak = tl.load(lse + own, top + rows < n, 0.0)[:, None] * _LOG2_E
    total = tl.zeros(query.shape, tl.float32)
    for masks in tl.static_range(2):
        for start in range(top * masks, min(top + BM * masks, n), BN):
            key, value = _rows(k, item, start, head // GROUP), _rows(v, item, start, head // GROUP)
            p = tl.exp2(tl.dot(query, key.T) * (scale * _LOG2_E) - peak)
            if masks:
                p = tl.where(start + tl.arange(0, BN)[None, :] <= top + rows[:, None], p, 0.0)
            ds = p * (tl.dot(grad, value.T) - delta[:, None])
            total = tl.dot(ds.to(key.dtype), key, total)
    _put(dq, item, top, head, total * scale)


@triton.jit
def _of_keys(k, v, dk, dv, q, do, lse, deltas, n, scale, H: tl.constexpr, GROUP: tl.constexpr):
    BM: tl.constexpr = k.block_shape[1]
    BN: tl.constexpr = q.block_shape[1]
    shared, top, item = tl.program_id(0), tl.program_id(1) * BM, tl.program_id(2)
    key, value = _rows(k, item, top, shared), _rows(v, item, top, shared)
    of_keys, of_values = tl.zeros(key.shape, tl.float32), tl.zeros(key.shape, tl.float32)
    for head in range(shared * GROUP, (shared + 1) * GROUP):
        for masks in tl.static_range(2):
            for start in range(top + BM - BM * masks, min(top + BM, n) if masks else n, BN):
                query, grad = _rows(q, item, start, head), _rows(do, item, start, head)
                at = start + tl.arange(0, BN)
                own = (item * H + head) * n + at
                peak, delta = tl.load(lse + own, at < n, 0.0), tl.load(deltas + own, at < n, 0.0)
                p = tl.exp2(tl.dot(key, query.T) * (scale * _LOG2_E) - peak[None, :] * _LOG2_E)
                if masks:
                    p = tl.where(top + tl.arange(0, BM)[:, None] <= at[None, :], p, 0.0)
                of_values = tl.dot(p.to(grad.dtype), grad, of_values)
                ds = p * (tl.dot(value, grad.T) - delta[None, :])
                of_keys = tl.dot(ds.to(query.dtype), query, of_keys)
    _put(dk, item, top, shared, of_keys * scale)
    _put(dv, item, top, shared, of_values)


@searched((64, 64, 4, 2), (128, 32, 8, 3), (128, 64, 8, 2), (128, 64, 8, 3))
def attention_backward(q, k, v, o, do, lse, choice):
    (height, step, warps, stages), (batch, n, heads, width) = choice, q.shape
    dq, dk, dv, deltas = map(torch.empty_like, (q, k, v, lse))
    for kernel, held, walked in (
        (_of_queries, (q, o, do, dq), (k, v)),
        (_of_keys, (k, v, dk, dv), (q, do)),
    ):
        kernel[(held[0].shape[2], triton.cdiv(n, height), batch)](
            *(tiled(x.flatten(2), 1, height, width) for x in held),
            *(tiled(x.flatten(2), 1, step, width) for x in walked),
            *(lse, deltas, n, width**-0.5, heads, heads // k.shape[2]),
            num_warps=warps,
            num_stages=stages,
        )
    return dq, dk, dv
