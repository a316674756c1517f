"""The kernels of language models: their sizes and inputs, and each in PyTorch.

PyTorch has no fused op for most of them. Its side then gets a head start, which is not timed: pages
gathered into a dense cache, weights already unpacked, and lengths that the host knows.
"""

import functools
import itertools
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from gpu_cases import Case, attend

import tilewright as tw
from tilewright import kernels, tf

PAGE, TILES = 64, (128, 64)


def normal(*shape: int, dtype: torch.dtype = torch.half) -> torch.Tensor:
    return torch.randn(shape).to(dtype)


def spread(count: int, least: int, most: int) -> list[int]:
    """Uneven sizes, in no order."""
    return [least + (most - least) * (7919 * (at + 1) % 101) // 100 for at in range(count)]


def offsets_of(sizes: list[int]) -> torch.Tensor:
    return torch.tensor([0, *itertools.accumulate(sizes)], dtype=torch.int32)


def paged(
    batch: int, longest: int, heads: int, kv_heads: int, width: int, latent: int = 0, splits=None
) -> Case:
    """With `latent`, one cache holds the keys, whose first features are the values."""
    lengths, slots = spread(batch, longest // 2, longest), -(-longest // PAGE)
    scale, row = width**-0.5, (width,) if latent else (kv_heads, width)

    def inputs():
        caches = [normal(batch * slots, PAGE, *row) for _ in range(1 if latent else 2)]
        table = torch.randperm(batch * slots).view(batch, slots).int()
        return normal(batch, 1, heads, width), *caches, table, torch.tensor(lengths).int()

    def gathered(q, *rest):
        *caches, table, lengths = rest
        k, v = (x[table].view(batch, -1, kv_heads, width).transpose(1, 2) for x in (caches * 2)[:2])
        is_there = torch.arange(slots * PAGE) < lengths[:, None, None, None]
        return q.view(batch, kv_heads, -1, width), k, v[..., : latent or width], is_there

    def triton(peers, q, k, *rest, **options):
        rest = (k, *rest)[-3:]
        return peers.paged_decode(q, k, *rest, scale, latent or width, **options)

    if latent:
        program = kernels.latent_decode(
            heads, latent, width - latent, "f16", scale=scale, splits=splits
        )
    else:
        program = kernels.paged_decode(heads, kv_heads, width)
    return Case(
        "latent_decode" if latent else "paged_decode",
        f"{batch} × up to {longest}, {heads}/{kv_heads} heads of {width}",
        program,
        {"batch": batch, "slots": slots, "pages": batch * slots},
        inputs,
        lambda *tensors: F.scaled_dot_product_attention(*tensors).reshape(batch, 1, heads, -1),
        triton,
        flops=2 * sum(lengths) * heads * (width + latent) if latent else 0,
        ahead=gathered,
        unread=(2 if latent else 4) * (batch * slots * PAGE - sum(lengths)) * kv_heads * width,
    )


def ragged(count: int, longest: int, heads: int, kv_heads: int, width: int) -> Case:
    lengths = spread(count, 1, longest)

    def pytorch(q, k, v, _):
        parts = zip(*(x[None].split(lengths, 1) for x in (q, k, v)), strict=True)
        return torch.cat([attend(*part)[0] for part in parts])

    return Case(
        "ragged_attention",
        f"{count} × up to {longest}, {heads}/{kv_heads} heads of {width}",
        kernels.ragged_attention(heads, kv_heads, width),
        {"tokens": sum(lengths), "ends": count + 1},
        lambda: (
            *(normal(sum(lengths), n, width) for n in (heads, kv_heads, kv_heads)),
            offsets_of(lengths),
        ),
        pytorch,
        lambda peers, *tensors: peers.ragged_attention(*tensors, max(lengths)),
        2 * heads * width * sum(n * (n + 1) for n in lengths),
    )


def block_sparse(length: int, most: int, heads: int, kv_heads: int, width: int) -> Case:
    """Each tile of queries sees the diagonal's tiles of keys, and random ones before them."""
    rows, columns = (-(-length // size) for size in TILES)
    seen = [min(most, columns, (row + 1) * TILES[0] // TILES[1]) for row in range(rows)]

    def inputs():
        ahead = torch.arange(columns) - torch.arange(rows)[:, None] * TILES[0] // TILES[1]
        ranks = torch.rand(1, heads, rows, columns) + (ahead >= 0)
        chosen = ranks.masked_fill(ahead >= TILES[0] // TILES[1], -1).topk(most).indices.int()
        counts = torch.tensor(seen).int().repeat(1, heads, 1)
        return *(normal(1, length, n, width) for n in (heads, kv_heads, kv_heads)), chosen, counts

    def masked(q, k, v, chosen, _):
        mask = torch.zeros(1, heads, rows, columns, dtype=torch.bool).scatter(3, chosen.long(), 1)
        mask = mask.repeat_interleave(TILES[0], 2).repeat_interleave(TILES[1], 3)
        k, v = (x.repeat_interleave(heads // kv_heads, 2) for x in (k, v))
        return *(x.transpose(1, 2) for x in (q, k, v)), mask[..., :length, :length].tril()

    return Case(
        "block_sparse_attention",
        f"{length}, {most} of {columns} tiles, {heads}/{kv_heads} heads of {width}",
        kernels.block_sparse_attention(heads, kv_heads, width, tiles=TILES),
        {"batch": 1, "length": length, "most": most},
        inputs,
        lambda *tensors: F.scaled_dot_product_attention(*tensors).transpose(1, 2),
        lambda peers, *tensors: peers.block_sparse_attention(*tensors, TILES),
        4 * heads * width * sum(seen) * math.prod(TILES),
        ahead=masked,
    )


def backward(batch: int, length: int, heads: int, kv_heads: int, width: int) -> Case:
    def inputs():
        q, k, v, do = (normal(batch, length, n, width) for n in (heads, kv_heads, kv_heads, heads))
        is_later, lse = torch.ones(length, length).triu(1).bool(), torch.empty(batch, heads, length)
        for head in range(heads):
            logits = q[:, :, head].float() @ k[:, :, head * kv_heads // heads].float().mT
            lse[:, head] = (logits * width**-0.5).masked_fill(is_later, -math.inf).logsumexp(2)
        return q, k, v, attend(q.float(), k.float(), v.float()).half().contiguous(), do, lse

    def forward(q, k, v, _, do, __):
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        return attend(*leaves), leaves, do

    return Case(
        "attention_backward",
        f"{batch} × {length}, {heads}/{kv_heads} heads of {width}",
        kernels.attention_backward(heads, kv_heads, width),
        {"batch": batch, "length": length},
        inputs,
        functools.partial(torch.autograd.grad, retain_graph=True),
        lambda peers, *tensors, **options: peers.attention_backward(*tensors, **options),
        5 * batch * heads * length * (length + 1) * width,
        ahead=forward,
        is_cancelling=True,
    )


def four_bit(m: int, n: int, k: int) -> Case:
    def inputs():
        scales = (torch.rand(n, k // 128) + 0.5).half() / 64
        return normal(m, k), torch.randint(256, (n, k // 2), dtype=torch.uint8), scales

    def unpacked(x, w, scales):
        codes = torch.stack([w << 4, w], 2).view(torch.int8) >> 4
        return x, (codes.view(n, -1, 128) * scales[..., None]).view(n, k)

    return Case(
        "matmul_4bit",
        f"{m} × {n} × {k}, i4 in groups of 128",
        kernels.matmul_4bit(n, k),
        {"m": m},
        inputs,
        F.linear,
        lambda peers, *tensors, **options: peers.matmul_4bit(*tensors, **options),
        2 * m * n * k * (m > 16),
        ahead=unpacked,
    )


def block_scaled(m: int, n: int, k: int) -> Case:
    def inputs():
        a, b = (normal(rows, k, dtype=torch.float8_e4m3fn) for rows in (m, n))
        return a, torch.rand(m, k // 128) + 0.5, b, torch.rand(n // 128, k // 128) + 0.5

    def unpacked(a, a_scales, b, b_scales):
        dtype = a.dtype if a.dtype is torch.float32 else torch.half
        pairs = (a, a_scales), (b, b_scales.repeat_interleave(128, 0))
        return [(x.float() * scales.repeat_interleave(128, 1)).to(dtype) for x, scales in pairs]

    return Case(
        "block_scaled_matmul",
        f"{m} × {n} × {k}, fp8",
        kernels.block_scaled_matmul(n, k, "f16"),
        {"m": m},
        inputs,
        F.linear,
        lambda peers, *tensors: peers.block_scaled_matmul(*tensors),
        2 * m * n * k,
        ahead=unpacked,
    )


def grouped(experts: int, most: int, n: int, k: int, dtype: str) -> Case:
    """PyTorch's fused op is for bf16, which Triton's interpreter lacks."""
    sizes, own = spread(experts, 0, most), {"f16": torch.half, "bf16": torch.bfloat16}[dtype]
    rows = sum(sizes)
    return Case(
        "grouped_matmul",
        f"{rows} × {n} × {k}, {experts} experts, {dtype}",
        kernels.grouped_matmul(experts, n, k, dtype),
        {"rows": rows},
        lambda: (normal(rows, k, dtype=own), normal(experts, n, k, dtype=own), offsets_of(sizes)),
        lambda x, w, offsets: torch._grouped_mm(x, w.mT, offsets[1:]),
        lambda peers, *tensors, **options: peers.grouped_matmul(*tensors, **options),
        2 * rows * n * k,
    )


def delta_rule(q, k, v, g, beta, state):
    """In chunks of 64, each a triangular system, and in f32."""
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    chunks = (
        x.transpose(1, 2).float().split(64, 2) for x in (q, k, v, g[..., None], beta[..., None])
    )
    results = []
    for query, key, value, gate, rate in zip(*chunks, strict=True):
        decay = gate.cumsum(2)
        fade, last = (decay - decay.mT).tril().exp().tril(), decay[:, :, -1:]
        update = rate * (value - key @ state * decay.exp())
        if key.shape[2] > 1:
            system = key @ key.mT * fade * rate
            update = torch.linalg.solve_triangular(system, update, upper=False, unitriangular=True)
        results.append(query @ state * decay.exp() + query @ key.mT * fade @ update)
        state = state * last.exp() + key.mT @ (update * (last - decay).exp())
    return (torch.cat(results, 2).transpose(1, 2) * k.shape[3] ** -0.5).to(v.dtype), state


def delta(batch: int, length: int, heads: int, key_heads: int, width: int) -> Case:
    name = "gated_delta" if length > 1 else "gated_delta_step"

    def inputs():
        q, k = (F.normalize(torch.randn(batch, length, key_heads, width), dim=3) for _ in range(2))
        g, beta = torch.rand(2, batch, length, heads)
        state = torch.randn(batch, heads, width, width)
        return q.half(), k.half(), normal(batch, length, heads, width), -g / 8, beta.clone(), state

    return Case(
        name,
        f"{batch} × {length}, {heads}/{key_heads} heads of {width}",
        getattr(kernels, name)(heads, key_heads, width, width, "f16"),
        {"batch": batch} | ({"length": length} if length > 1 else {}),
        inputs,
        delta_rule,
        lambda peers, *tensors: getattr(peers, name)(*tensors),
        donate=() if length > 1 else ("state",),
    )


def selective(batch: int, length: int, channels: int) -> Case:
    def inputs():
        u, b, c = (normal(batch, length, n) for n in (channels, 16, 16))
        delta, a = torch.rand(batch, length, channels).half() / 8, -torch.rand(channels, 16) - 0.1
        return u, delta, a, b, c, torch.randn(channels), torch.randn(batch, channels, 16)

    def pytorch(u, delta, a, b, c, d, state):
        results = []
        for at in range(length):
            step, x = delta[:, at, :, None].float(), u[:, at, :, None]
            state = torch.addcmul((step * a).exp() * state, step * x, b[:, at, None])
            results.append((state * c[:, at, None]).sum(2))
        return (torch.stack(results, 1) + d * u).to(u.dtype), state

    return Case(
        "selective_scan",
        f"{batch} × {length} × {channels}, 16 states",
        kernels.selective_scan(channels, 16, "f16"),
        {"batch": batch, "length": length},
        inputs,
        pytorch,
        lambda peers, *tensors: peers.selective_scan(*tensors),
    )


def routing(tokens: int, experts: int, k: int) -> Case:
    def pytorch(logits):
        best, chosen = logits.topk(k)
        ordered, order = chosen.flatten().sort(stable=True)
        counter = torch.arange(max(len(order), experts + 1), device=logits.device)
        rows = torch.empty_like(order).scatter_(0, order, counter[: len(order)]).view(tokens, k)
        offsets = torch.searchsorted(ordered, counter[: experts + 1])
        return best.softmax(1), rows, order // k, offsets

    return Case(
        "route",
        f"{tokens} to {k} of {experts}, f32",
        kernels.route(experts, k),
        {"tokens": tokens},
        lambda: [torch.rand(tokens, experts).argsort(1) / 32],  # no two of a row are equal
        pytorch,
        lambda peers, logits: peers.route(logits, k),
    )


def sampling(batch: int, vocabulary: int, k: int) -> Case:
    @tw.func
    def draw(seed: tw.Tensor[(batch,), "i64"], offset: tw.Tensor[(batch,), "i64"]):
        return tf.uniform((batch,), seed, offset - tf.arange(batch))

    def inputs():
        settings = torch.rand(2, batch) / 2 + 0.5
        counters = torch.randint(1 << 20, (2, batch))
        return torch.randn(batch, vocabulary), *map(torch.clone, (*settings, *counters))

    def drawn(logits, temperature, top_p, *counters):
        points = tw.interpret(draw)(*(x.cpu().numpy() for x in counters))
        return logits, temperature[:, None], top_p[:, None], torch.tensor(points)[:, None]

    def pytorch(logits, temperature, top_p, point):
        best, ids = logits.topk(k)
        mass = (best / temperature).softmax(1)
        so_far = mass.cumsum(1)
        total = so_far.masked_fill(so_far - mass >= top_p, 0).amax(1, keepdim=True)
        return ids.gather(1, torch.searchsorted(so_far, point * total))[:, 0]

    return Case(
        "sample",
        f"{batch} × {vocabulary}, top {k}, f32",
        kernels.sample(vocabulary, k),
        {"batch": batch},
        inputs,
        pytorch,
        lambda peers, *tensors: peers.sample(*tensors, k),
        ahead=drawn,
    )


SIZES = [
    (paged, [(64, 4096, 32, 8, 128), (3, 150, 4, 2, 64)]),
    (paged, [(64, 4096, 128, 1, 576, 512), (2, 150, 16, 1, 80, 64)]),
    (ragged, [(16, 4096, 32, 8, 128), (3, 150, 2, 1, 64)]),
    (block_sparse, [(8192, 16, 32, 8, 128), (200, 3, 2, 1, 64)]),
    (backward, [(4, 4096, 32, 8, 128), (1, 150, 2, 1, 64)]),
    (four_bit, [(1, 14336, 4096), (16, 4096, 14336), (4096, 4096, 4096), (5, 72, 256)]),
    (block_scaled, [(4096, 7168, 2048), (130, 128, 256)]),
    (grouped, [(128, 1024, 1536, 2048, "bf16"), (4, 150, 72, 64, "f16")]),
    (delta, [(4, 4096, 32, 16, 128), (1, 100, 2, 1, 32)]),
    (delta, [(64, 1, 32, 16, 128), (2, 1, 2, 1, 32)]),
    (selective, [(8, 4096, 4096), (1, 43, 32)]),
    (routing, [(8192, 128, 8), (70, 8, 2)]),
    (sampling, [(64, 151_936, 50), (3, 300, 5)]),
]
"""Each list ends with the size that is simulated."""


def cases(are_small: bool) -> Iterator[Case]:
    for make, sizes in SIZES:
        yield from itertools.starmap(make, sizes[-1:] if are_small else sizes[:-1])
