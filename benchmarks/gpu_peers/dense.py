"""Products, rows and attention on dense tensors."""

import math

import torch
import triton
import triton.language as tl

from gpu_peers.search import tuned

LOG2_E = math.log2(math.e)


@tuned(
    "BM BN BK",
    [
        (128, 256, 64, 8, 3),
        (256, 128, 64, 8, 3),
        (128, 128, 64, 4, 4),
        (128, 128, 32, 4, 4),
        (64, 128, 32, 4, 4),
        (64, 64, 64, 4, 4),
        (32, 32, 32, 2, 3),
    ],
    ["m", "n", "k"],
)
@triton.jit
def _matmul(a, b, c, m, n, k, down, across, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """`down` and `across` are the strides of b. Bands of eight rows of tiles share the cache."""
    item, per_band = tl.program_id(1), 8 * tl.cdiv(n, BN)
    band, place = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    height = min(tl.cdiv(m, BM) - 8 * band, 8)
    rows = (8 * band + place % height) * BM + tl.arange(0, BM)[:, None]
    columns = place // height * BN + tl.arange(0, BN)[None, :]
    depths = tl.arange(0, BK)
    a += (item * m + rows) * k + depths[None, :]
    b += item * n * k + depths[:, None] * down + columns * across
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, k, BK):
        left = tl.load(a, (rows < m) & (depths[None, :] < k - start), 0.0)
        right = tl.load(b, (depths[:, None] < k - start) & (columns < n), 0.0)
        total = tl.dot(left, right, total)
        a += BK
        b += BK * down
    tl.store(c + (item * m + rows) * n + columns, total, (rows < m) & (columns < n))


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    (m, k), n = a.shape[-2:], b.shape[-1]
    c = a.new_empty((*a.shape[:-1], n))

    def grid(tiles):
        return triton.cdiv(m, tiles["BM"]) * triton.cdiv(n, tiles["BN"]), math.prod(a.shape[:-2])

    _matmul[grid](a, b, c, m, n, k, *b.stride()[-2:])
    return c


_WARPS = [(16, 1), (8, 1), (2, 1), (4, 1)]


@tuned("", _WARPS, ["n"])
@triton.jit
def _softmax(x, y, n, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    row = tl.load(x + tl.program_id(0) * n + columns, columns < n, -float("inf")).to(tl.float32)
    mass = tl.exp(row - tl.max(row))
    tl.store(y + tl.program_id(0) * n + columns, mass / tl.sum(mass), columns < n)


def softmax(x: torch.Tensor) -> torch.Tensor:
    y, (rows, n) = torch.empty_like(x), x.shape
    _softmax[(rows,)](x, y, n, triton.next_power_of_2(n))
    return y


@tuned("", _WARPS, ["n"])
@triton.jit
def _rms_norm(x, gain, y, n, eps, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    row = tl.load(x + tl.program_id(0) * n + columns, columns < n, 0.0).to(tl.float32)
    normed = row * tl.rsqrt(tl.sum(row * row) / n + eps) * tl.load(gain + columns, columns < n)
    tl.store(y + tl.program_id(0) * n + columns, normed, columns < n)


def rms_norm(x: torch.Tensor, gain: torch.Tensor, eps: float) -> torch.Tensor:
    y, (rows, n) = torch.empty_like(x), x.shape
    _rms_norm[(rows,)](x, gain, y, n, eps, triton.next_power_of_2(n))
    return y


@triton.jit
def absorb(logits, values, peak, denom, numer):
    higher = tl.maximum(peak, tl.max(logits, 1))
    mass, fade = tl.exp2(logits - higher[:, None]), tl.exp2(peak - higher)
    numer = tl.dot(mass.to(values.dtype), values, numer * fade[:, None])
    return higher, denom * fade + tl.sum(mass, 1), numer


@tuned(
    "BM BN",
    [(128, 128, 8, 3), (128, 64, 8, 3), (128, 64, 4, 2), (128, 32, 4, 3), (64, 64, 4, 2)],
    ["n"],
)
@triton.jit
def _attention(
    q,
    k,
    v,
    o,
    n,
    scale,
    H: tl.constexpr,
    KV: tl.constexpr,
    D: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
):
    """Causal. Only the blocks of keys on the diagonal are masked."""
    item, head = tl.program_id(1) // H, tl.program_id(1) % H
    top = (tl.num_programs(0) - 1 - tl.program_id(0)) * BM
    rows, features = top + tl.arange(0, BM)[:, None], tl.arange(0, D)[None, :]
    own = ((item * n + rows) * H + head) * D + features
    shared = ((item * n + tl.arange(0, BN)[:, None]) * KV + head // (H // KV)) * D + features
    query = tl.load(q + own, rows < n, 0.0)
    peak, denom = tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)
    numer = tl.zeros((BM, D), tl.float32)
    for start in range(0, top, BN):
        keys, values = tl.load(k + shared + start * KV * D), tl.load(v + shared + start * KV * D)
        peak, denom, numer = absorb(tl.dot(query, keys.T) * scale, values, peak, denom, numer)
    for start in range(top, top + BM, BN):
        at = start + tl.arange(0, BN)
        keys = tl.load(k + shared + start * KV * D, at[:, None] < n, 0.0)
        values = tl.load(v + shared + start * KV * D, at[:, None] < n, 0.0)
        logits = tl.where(at[None, :] <= rows, tl.dot(query, keys.T) * scale, -float("inf"))
        peak, denom, numer = absorb(logits, values, peak, denom, numer)
    tl.store(o + own, numer / denom[:, None], rows < n)


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    o, (batch, n, heads, width) = torch.empty_like(q), q.shape

    def grid(tiles):
        return triton.cdiv(n, tiles["BM"]), batch * heads

    _attention[grid](q, k, v, o, n, LOG2_E / math.sqrt(width), heads, k.shape[2], width)
    return o


@tuned("BN", [(128, 4, 2), (32, 2, 3), (64, 4, 3)], ["n"])
@triton.jit
def _decode(
    q,
    k,
    v,
    parts,
    logs,
    n,
    stretch,
    scale,
    H: tl.constexpr,
    KV: tl.constexpr,
    D: tl.constexpr,
    BN: tl.constexpr,
):
    """One stretch of the cache, for the heads that share it: at most 16."""
    split, item, shared = tl.program_id(0), tl.program_id(1) // KV, tl.program_id(1) % KV
    members, features = tl.arange(0, 16), tl.arange(0, D)[None, :]
    heads, is_head = item * H + shared * (H // KV) + members, members < H // KV
    query = tl.load(q + heads[:, None] * D + features, is_head[:, None], 0.0)
    peak, denom = tl.full((16,), -float("inf"), tl.float32), tl.zeros((16,), tl.float32)
    numer = tl.zeros((16, D), tl.float32)
    for start in range(split * stretch, min((split + 1) * stretch, n), BN):
        at = start + tl.arange(0, BN)
        offsets = ((item * n + at[:, None]) * KV + shared) * D + features
        keys = tl.load(k + offsets, at[:, None] < n, 0.0)
        values = tl.load(v + offsets, at[:, None] < n, 0.0)
        logits = tl.where(at[None, :] < n, tl.dot(query, keys.T) * scale, -float("inf"))
        peak, denom, numer = absorb(logits, values, peak, denom, numer)
    slots = heads * tl.num_programs(0) + split
    tl.store(parts + slots[:, None] * D + features, numer / denom[:, None], is_head[:, None])
    tl.store(logs + slots, peak + tl.log2(denom), is_head)


@triton.jit
def combine(parts, logs, o, splits, MOST: tl.constexpr, D: tl.constexpr):
    slots, features = tl.program_id(0) * splits + tl.arange(0, MOST), tl.arange(0, D)
    is_used = tl.arange(0, MOST) < splits
    own = tl.load(logs + slots, is_used, -float("inf"))
    shares = tl.exp2(own - tl.max(own))
    each = tl.load(parts + slots[:, None] * D + features[None, :], is_used[:, None], 0.0)
    tl.store(
        o + tl.program_id(0) * D + features, tl.sum(each * shares[:, None], 0) / tl.sum(shares)
    )


def decode(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, most: int = 16) -> torch.Tensor:
    o, (batch, n, kv_heads, width), heads = torch.empty_like(q), k.shape, q.shape[2]
    stretch = triton.cdiv(n, most * 128) * 128
    splits, scale = triton.cdiv(n, stretch), LOG2_E / math.sqrt(width)
    parts = q.new_empty((batch * heads, splits, width), dtype=torch.float32)
    logs = q.new_empty((batch * heads, splits), dtype=torch.float32)
    sizes = (n, stretch, scale, heads, kv_heads, width)
    _decode[(splits, batch * kv_heads)](q, k, v, parts, logs, *sizes)
    combine[(batch * heads,)](parts, logs, o, splits, most, width)
    return o
