"""Products of a matrix and a vector, and the work of a decode step around them."""

import re

import numpy as np
import pytest
from gpus import A100, simulate
from programs import close, normal

from tilewright import DimVar, ExecutionError, Tensor, analyze, func, tf
from tilewright.models.config import Attention, Config, Layer, Mlp, Rotary
from tilewright.models.formats import FORMATS
from tilewright.models.layers.attention import PAGE
from tilewright.models.layers.decoder import cache_types, decoder
from tilewright.models.storage import Precision, Scope, Storage

H200 = "nvidia.h200_sxm"


def norm(x, gain):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6) * gain


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q4_K", "Q6_K"])
def test_a_quantized_matrix_is_read_once_behind_a_norm(name):
    gguf, format, rows, depth = pytest.importorskip("gguf"), FORMATS[name], 515, 768

    @func
    def linear(x: Tensor[(1, depth), "f32"], w: Tensor[(rows, format.row_bytes(depth)), "u8"]):
        return tf.matmul(tf.rms_norm(x, x[0] + 2, eps=1e-6), format.decode(w), b_layout="NK")

    x, w = (
        normal(1, depth),
        np.random.default_rng(0).integers(0, 256, (rows, format.row_bytes(depth)), np.uint8),
    )
    blocks = w.reshape(-1, format.bytes)
    blocks[:, {"Q4_K": [1, 3], "Q6_K": [209]}.get(name, [1])] = 0x1C  # the scales are near 1 / 256
    f = simulate(linear)
    expected = norm(x, x + 2) @ gguf.dequantize(w, gguf.GGMLQuantizationType[name]).T
    close(f(x, w) / np.abs(expected).max(), expected / np.abs(expected).max())
    assert len(f.kernels) == 1


D, HEADS, SIZE, HIDDEN = 320, 4, 64, 520


@func
def step(
    x: Tensor[(1, D), "f32"],
    y: Tensor[(1, D), "f32"],
    gain: Tensor[(D,), "f32"],
    qkv: Tensor[(3 * HEADS * SIZE, D), "f32"],
    up: Tensor[(2, HIDDEN, D), "f32"],
    at: Tensor[(1,), "i64"],
    keys: Tensor[(5, HEADS, SIZE), "f32"],
    values: Tensor[(5, HEADS, SIZE), "f32"],
):
    normed = tf.rms_norm(x, gain, eps=1e-6)
    own = tf.reshape(tf.matmul(normed, qkv, b_layout="NK"), (3, HEADS, SIZE))
    q = tf.rms_norm(own[:1], gain[:SIZE], eps=1e-6)
    keys = tf.set_at(keys, (at,), tf.rms_norm(own[1:2], gain[-SIZE:], eps=1e-6), unique=True)
    values = tf.set_at(values, (at,), own[2:], unique=True)
    normed = tf.rms_norm(y + tf.reshape(values, (1, 5 * HEADS * SIZE))[:, :D], -gain, eps=1e-6)
    gate = tf.matmul(normed, up[0], b_layout="NK")
    return q, keys, values, tf.silu(gate) * tf.matmul(normed, up[1], b_layout="NK")


@pytest.mark.parametrize("target", [A100, H200])
def test_norms_join_the_products_and_the_rest_is_one_launch(target):
    x, gain, qkv, up = (
        normal(1, D),
        normal(D),
        normal(3 * HEADS * SIZE, D),
        normal(2, HIDDEN, D) / 9,
    )
    keys, values = np.zeros((2, 5, HEADS, SIZE), np.float32)
    f = simulate(step, target, donate=["keys", "values"])
    got = f(x, x + 1, gain, qkv, up, np.array([3]), keys.copy(), values.copy())
    q, k, values[3] = (norm(x, gain) @ qkv.T).reshape(3, HEADS, SIZE)
    keys[3], (gate, linear) = norm(k, gain[-SIZE:]), norm(x + 1, -gain) @ up.transpose(0, 2, 1)
    expected = norm(q, gain[:SIZE])[None], keys, values, gate / (1 + np.exp(-gate)) * linear
    for actual, wanted in zip(got, expected, strict=True):
        close(actual, wanted, 2e-4)
    assert len(f.kernels) == 3
    with pytest.raises(ExecutionError, match="index 5 is out of range"):
        f(x, x + 1, gain, qkv, up, np.array([5]), keys, values)


@pytest.mark.parametrize("rows", [5, 300])
def test_each_vector_meets_its_own_quantized_expert(rows):
    gguf = pytest.importorskip("gguf")

    @func
    def routed(
        x: Tensor[(2, 1, 256), "f32"], w: Tensor[(4, rows, 144), "u8"], chosen: Tensor[(2,), "i64"]
    ):
        return tf.matmul(x, FORMATS["Q4_0"].decode(w[chosen]), b_layout="NK")

    x, kind = normal(2, 1, 256), gguf.GGMLQuantizationType.Q4_0
    w, chosen = gguf.quantize(normal(4, rows, 256), kind), np.array([3, 1])
    expected = x @ gguf.dequantize(w, kind)[chosen].transpose(0, 2, 1)
    close(simulate(routed)(x, w, chosen), expected, 1e-4)


@pytest.mark.parametrize(
    ("target", "heads", "rows", "length", "sizes", "cluster"),
    [
        (H200, 3, 2, 1600, [1600], 3),
        (H200, 8, 2, DimVar("length", 1, 1 << 16), [5, 2100], 8),
        ("nvidia.b200_sxm", 9, 2, DimVar("length", 1, 1 << 16), [5], 8),
        ("nvidia.b200_sxm", 3, 72, 1600, [1600], 3),
        ("nvidia.rtx_5090", 3, 2, 1600, [1600], 0),
    ],
)
def test_the_blocks_that_split_the_keys_merge_their_parts(
    target, heads, rows, length, sizes, cluster
):
    Cache = Tensor[(heads, length, 64), "f16"]

    @func
    def attend(
        q: Tensor[(heads, rows, 64), "f16"], k: Cache, v: Cache, w: Tensor[(256, 128), "f32"]
    ):
        odds = tf.softmax(tf.matmul(q, k, b_layout="NK", out_dtype="f32") / 8)
        mixed = tf.matmul(tf.cast(odds, "f16"), v, out_dtype="f32")
        return mixed, tf.matmul(tf.reshape(mixed[0, :2], (1, 128)), w, b_layout="NK")

    f, w = simulate(attend, target), normal(256, 128)
    assert re.findall(r"__cluster_dims__\((\d+),", f.source) == [str(cluster)] * bool(cluster)
    assert ("tcgen05.mma" in f.source) == (rows > 32)
    for size in sizes:
        q, k, v = (normal(heads, n, 64).astype(np.float16) for n in (rows, size, size))
        odds = np.exp(np.float32(q) @ np.float32(k).mT / 8)
        mixed = odds / odds.sum(-1, keepdims=True) @ np.float32(v)
        got = f(q, k, v, w)
        close(got[0], mixed, 2e-3)
        close(got[1], mixed[0, :2].reshape(1, 128) @ w.T, 2e-2)


def test_a_decoder_reads_its_weights_and_cache_once_in_six_launches_a_layer():
    mixer = Attention(16, 8, 128, Rotary.plain(128, 1e6), has_qk_norm=True)
    config = Config(1000, 2048, (Layer(mixer, Mlp(6144)),) * 28, 4096, 1e-6, False, "silu")
    scope = Scope(config, Precision(Storage.named("bf16"), "bf16"))
    dims = {"batch": 1, "tokens": 1, "kept": 1, "span": 2048 // PAGE, "pages": 2048 // PAGE}
    donated = [*cache_types(config, scope.precision)]
    report = analyze(decoder(scope), dims, H200, "scheduled", donate=donated).to_dict()
    assert sum(kernel["launches"] == 28 for kernel in report["kernels"]) == 6
    least = 28 * 2 * (2048 * (4096 + 2048 + 3 * 6144) + 2048 * 2 * 8 * 128)
    assert least < report["memory"]["distinct_read_bytes"] < 1.01 * least
