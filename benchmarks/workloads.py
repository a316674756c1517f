"""The workloads of the CPU suite, each written the usual way for Tilewright, PyTorch and NumPy.

Every tensor is an argument of the call, so no side packs a weight ahead of time. Each workload that
is bound by memory moves at least 256 MiB, which is far more than a cache holds.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from tilewright import Tensor, func, tf

EPS = 1e-5


class Workload(NamedTuple):
    name: str
    shapes: list[tuple[int, ...]]
    program: object
    torch: Callable
    numpy: Callable
    flops: int = 0
    """The multiplies and adds that the math needs, if those bound it rather than its bytes."""
    scale: float = 1.0
    """Of the random inputs."""
    for_iree: Callable | None = None
    """Attention as matmuls and a softmax. IREE takes many seconds over PyTorch's fused op."""


def matmul(name, m, n, k, batch=(), dtype="f32", bound_by_bytes=False):
    left, right = (*batch, m, k), (*batch, k, n)

    @func
    def program(a: Tensor[left, dtype], b: Tensor[right, dtype]):
        return a @ b

    flops = 0 if bound_by_bytes else 2 * m * n * k * int(np.prod(batch))
    sizes = " × ".join(map(str, (*batch, m, n, k)))
    return Workload(f"{name} {sizes}", [left, right], program, torch.matmul, np.matmul, flops)


def bias_gelu(m, n, k):
    @func
    def program(x: Tensor[(m, k), "f32"], w: Tensor[(n, k), "f32"], bias: Tensor[(n,), "f32"]):
        return tf.gelu(x @ w.T + bias, approximate="tanh")

    def with_torch(x, w, bias):
        return functional.gelu(functional.linear(x, w, bias), approximate="tanh")

    def with_numpy(x, w, bias):
        y = x @ w.T + bias
        return 0.5 * y * (1 + np.tanh(0.7978845608 * (y + 0.044715 * y * y * y)))

    name, shapes = f"matmul, bias, GELU {m} × {n} × {k}", [(m, k), (n, k), (n,)]
    return Workload(name, shapes, program, with_torch, with_numpy, 2 * m * n * k, 0.2)


def matvec(n, k, dtype="f32"):
    @func
    def program(w: Tensor[(n, k), dtype], x: Tensor[(k,), dtype]):
        return w @ x

    return Workload(f"matrix-vector {n} × {k}", [(n, k), (k,)], program, torch.mv, np.matmul)


def _softmax(x):
    mass = np.exp(x - x.max(-1, keepdims=True))
    mass /= mass.sum(-1, keepdims=True)
    return mass


def softmax(m, n, dtype="f32"):
    @func
    def program(x: Tensor[(m, n), dtype]):
        return tf.softmax(x, axis=-1)

    def with_torch(x):
        return torch.softmax(x, -1)

    return Workload(f"softmax {m} × {n}", [(m, n)], program, with_torch, _softmax)


def residual_rms_norm(m, n):
    Rows = Tensor[(m, n), "f32"]

    @func
    def program(x: Rows, residual: Rows, gain: Tensor[(n,), "f32"]):
        total = x + residual
        return total, tf.rms_norm(total, gain, eps=EPS)

    def with_torch(x, residual, gain):
        total = x + residual
        return total, functional.rms_norm(total, (n,), gain, EPS)

    def with_numpy(x, residual, gain):
        total = x + residual
        return total, total / np.sqrt(np.vecdot(total, total)[:, None] / n + EPS) * gain

    shapes = [(m, n), (m, n), (n,)]
    return Workload(f"residual, RMSNorm {m} × {n}", shapes, program, with_torch, with_numpy)


def layer_norm(m, n):
    @func
    def program(x: Tensor[(m, n), "f32"], gain: Tensor[(n,), "f32"], bias: Tensor[(n,), "f32"]):
        return tf.layer_norm(x, gain, bias, eps=EPS)

    def with_torch(x, gain, bias):
        return functional.layer_norm(x, (n,), gain, bias, EPS)

    def with_numpy(x, gain, bias):
        y = x - x.mean(-1, keepdims=True)
        return y / np.sqrt(np.vecdot(y, y)[:, None] / n + EPS) * gain + bias

    return Workload(f"LayerNorm {m} × {n}", [(m, n), (n,), (n,)], program, with_torch, with_numpy)


def gated_mlp(tokens, width, hidden, dtype="f32"):
    shapes = [(tokens, width), (hidden, width), (hidden, width), (width, hidden)]
    X, Up, _, Down = (Tensor[shape, dtype] for shape in shapes)

    @func
    def program(x: X, gate: Up, up: Up, down: Down):
        return (tf.silu(x @ gate.T) * (x @ up.T)) @ down.T

    def with_torch(x, gate, up, down):
        gated = functional.silu(functional.linear(x, gate))
        return functional.linear(gated * functional.linear(x, up), down)

    def with_numpy(x, gate, up, down):
        y = x @ gate.T
        return (y / (1 + np.exp(-y)) * (x @ up.T)) @ down.T

    name, flops = f"gated MLP {tokens} × {width} × {hidden}", 6 * tokens * width * hidden
    return Workload(name, shapes, program, with_torch, with_numpy, flops, 0.2)


def causal_attention(heads, length, dim):
    shape, scale = (1, heads, length, dim), dim**-0.5
    Heads = Tensor[shape, "f32"]

    @func
    def program(q: Heads, k: Heads, v: Heads):
        at = tf.arange(Tensor[(length,), "i32"])
        scores = tf.matmul(q, k, b_layout="NK") * scale
        return tf.softmax(tf.where(at[:, None] >= at[None, :], scores, float("-inf")), -1) @ v

    def with_torch(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    mask = np.triu(np.full((length, length), -np.inf, np.float32), 1)

    def with_numpy(q, k, v):
        return _softmax(q * scale @ k.swapaxes(-1, -2) + mask) @ v

    def for_iree(q, k, v):
        at = torch.arange(length)
        scores = q * scale @ k.transpose(2, 3)
        return torch.softmax(scores.masked_fill(at[:, None] < at[None, :], -torch.inf), -1) @ v

    name, flops = f"causal attention {heads} × {length} × {dim}", 2 * heads * length**2 * dim
    return Workload(name, [shape] * 3, program, with_torch, with_numpy, flops, for_iree=for_iree)


def grouped_decode(heads, groups, length, dim):
    """The queries that share a head are its rows, which is also the quickest way for PyTorch."""
    query, cache, scale = (1, groups, heads // groups, dim), (1, groups, length, dim), dim**-0.5

    @func
    def program(q: Tensor[query, "f32"], k: Tensor[cache, "f32"], v: Tensor[cache, "f32"]):
        return tf.softmax(tf.matmul(q, k, b_layout="NK") * scale, -1) @ v

    def with_numpy(q, k, v):
        return _softmax(q * scale @ k.swapaxes(-1, -2)) @ v

    def for_iree(q, k, v):
        return torch.softmax(q * scale @ k.transpose(2, 3), -1) @ v

    name = f"grouped-query decode {heads}/{groups} × {length} × {dim}"
    with_torch = functional.scaled_dot_product_attention
    return Workload(name, [query, cache, cache], program, with_torch, with_numpy, for_iree=for_iree)


def linear_attention_chunk(heads, chunk, dim):
    rows, square = (heads, chunk, dim), (heads, dim, dim)
    Rows = Tensor[rows, "f32"]

    @func
    def program(q: Rows, k: Rows, v: Rows, state: Tensor[square, "f32"]):
        at = tf.arange(Tensor[(chunk,), "i32"])
        scores = tf.where(at[:, None] >= at[None, :], tf.matmul(q, k, b_layout="NK"), 0.0)
        return q @ state + scores @ v, state + tf.matmul(k, v, a_layout="KM")

    def with_torch(q, k, v, state):
        k = k.transpose(1, 2)
        return torch.baddbmm(q @ state, torch.tril(q @ k), v), torch.baddbmm(state, k, v)

    def with_numpy(q, k, v, state):
        return q @ state + np.tril(q @ k.mT) @ v, state + k.mT @ v

    name, flops = f"linear-attention chunk {heads} × {chunk} × {dim}", 4 * heads * chunk * dim
    shapes = [rows, rows, rows, square]
    return Workload(name, shapes, program, with_torch, with_numpy, flops * (chunk + dim), 0.5)


def f32_suite():
    return [
        matmul("square matmul", 1024, 1024, 1024),
        matmul("skinny matmul", 8, 8192, 8192, bound_by_bytes=True),
        matmul("ragged matmul", 999, 3999, 777),
        bias_gelu(512, 3072, 768),
        matmul("batched matmul", 32, 32, 32, batch=(100,)),
        matvec(8192, 8192),
        softmax(8192, 4096),
        residual_rms_norm(4096, 4096),
        layer_norm(32768, 1024),
        gated_mlp(128, 576, 1536),
        causal_attention(8, 2048, 64),
        grouped_decode(32, 8, 32768, 128),
        linear_attention_chunk(16, 64, 64),
    ]


def bf16_suite():
    return [
        matmul("square matmul", 512, 512, 512, dtype="bf16"),
        matvec(16384, 8192, "bf16"),
        softmax(16384, 4096, "bf16"),
        gated_mlp(1, 4096, 11008, "bf16")._replace(flops=0, scale=0.1),
    ]
