"""Attention written as plain math becomes one kernel that never stores its scores."""

import math

import numpy as np
import pytest
from gpus import simulate
from lowering import generated
from programs import close, normal

import tilewright as tw
from tilewright import DimVar, Tensor, func, sym, tf

S, L = DimVar("s", 1, 1 << 15), DimVar("l", 1, 1 << 15)
HEADS, WIDTH, SCALE = 2, 32, 32**-0.5
Q, KV = (Tensor[(HEADS, n, WIDTH), "f16"] for n in (S, L))


def with_softmax(q, k, v, mask):
    return tf.softmax(q @ tf.transpose(k, (0, 2, 1)) * SCALE + mask, -1) @ v


def dividing_last(q, k, v, mask):
    scores = tf.matmul(q * SCALE, k, b_layout="NK", out_dtype="f32") + tf.cast(mask, "f32")
    mass = tf.exp(scores - tf.amax(scores, 2, keepdim=True))
    mixed = tf.matmul(tf.cast(mass, "f16"), v, out_dtype="f32")
    return tf.cast(mixed / tf.sum(mass, 2, keepdim=True), "f16")


def by_hand(q, k, v, mask):
    scores = tf.cast(tf.matmul(q, k, b_layout="NK") / math.sqrt(WIDTH) + mask, "f32")
    mass = tf.exp(scores - tf.amax(scores, -1)[..., None])
    return tf.cast(mass / tf.sum(mass, -1)[..., None], "f16") @ v


def transposed(q, k, v, mask):
    odds = tf.softmax(tf.matmul(k, q, b_layout="NK") * SCALE + mask.T, 1)
    return tf.matmul(odds, v, a_layout="KM")


def expected(q, k, v, change):
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    scores = change(q @ np.swapaxes(k, -1, -2) * q.shape[-1] ** -0.5)
    mass = np.exp(scores - scores.max(-1, keepdims=True))
    return mass / mass.sum(-1, keepdims=True) @ v


def operands(queries, keys, heads=HEADS, dtype=np.float16):
    return [
        normal(heads, n, WIDTH, seed=at, dtype=dtype) for at, n in enumerate((queries, keys, keys))
    ]


def scratch_bytes(program, size):
    """Of the larger back end, with every open dimension at `size`."""
    lowered = (generated(program, target).program for target in ("cpu", "nvidia.a100_sxm"))
    return max(
        sum(sym.evaluate(slot.bytes, dict.fromkeys(each.dims, size)) for slot in each.frame.slots)
        for each in lowered
    )


@pytest.fixture(params=["cpu", "cuda"])
def compiler(request):
    return tw.compile if request.param == "cpu" else simulate


@pytest.mark.parametrize("spelling", [with_softmax, dividing_last, by_hand, transposed])
def test_each_spelling_is_one_kernel(compiler, spelling):
    @func
    def attention(q: Q, k: KV, v: KV, mask: Tensor[(S, L), "f16"]):
        return spelling(q, k, v, mask)

    q, k, v = operands(150, 333)
    mask = normal(150, 333, dtype=np.float16)
    mask[:70, :300] = -np.inf  # whole blocks of keys, the first among them
    close(compiler(attention)(q, k, v, mask), expected(q, k, v, lambda x: x + mask), 5e-3)
    assert len(compiler(attention, dims={"s": 150, "l": 333}).kernels) == 1
    assert scratch_bytes(attention, 1 << 15) < 1 << 22  # the blocks that the mask leaves


def causal(scores, i, j, where):
    return where(j <= i, scores, -math.inf)


def window(scores, i, j, where):
    return scores + where((j > i) | (i - j >= 100), -math.inf, 0.0)


def capped(scores, i, j, where):
    return causal((tf if where is tf.where else np).tanh(scores / 2) * 2, i, j, where)


@pytest.mark.parametrize("change", [causal, window, capped])
def test_masks_from_positions(compiler, change):
    @func
    def attention(q: Q, k: KV, v: KV):
        scores = tf.matmul(q, k, b_layout="NK", out_dtype="f32") * SCALE
        scores = change(scores, tf.arange(S, L - S)[:, None], tf.arange(L), tf.where)
        return tf.cast(tf.softmax(scores), "f16") @ v

    f = compiler(attention)
    for queries, keys in [(700, 700), (5, 333), (1, 1)]:
        q, k, v = operands(queries, keys)
        i, j = np.arange(keys - queries, keys)[:, None], np.arange(keys)
        close(f(q, k, v), expected(q, k, v, lambda x: change(x, i, j, np.where)), 5e-3)  # noqa: B023


@pytest.mark.parametrize(("queries", "keys", "size"), [(70, 333, 1), (2, 3000, 1), (70, 333, 1e5)])
@pytest.mark.parametrize("exponential", ["exp", "exp2"])
def test_a_scale_reaches_the_odds_and_their_maximum(compiler, exponential, queries, keys, size):
    """Few rows split their keys. Scores of 1e10 would overflow under a fused multiply-add."""

    def attend(xp, q, k, v):
        scores = q @ xp.transpose(k, (0, 2, 1)) / 6
        options = {"keepdim" if xp is tf else "keepdims": True}
        peak = xp.amax(scores, 2, **options)
        mass = getattr(xp, exponential)(scores - peak)
        return mass @ v / xp.sum(mass, 2, **options) + peak / size**2

    rows, cache = (Tensor[(1, n, WIDTH), "f32"] for n in (queries, keys))

    @func
    def attention(q: rows, k: cache, v: cache):
        return attend(tf, q, k, v)

    q, k, v = operands(queries, keys, 1, np.float32)
    arguments = q * np.float32(size), k * np.float32(size), v
    f = compiler(attention)
    assert compiler is tw.compile or "exp2f(" in f.source.partition("__global__")[2]
    close(f(*arguments), attend(np, *(x.astype(np.float64) for x in arguments)), 1e-4)


def test_a_single_tile_keeps_its_mask_inside(compiler):
    @func
    def attention(q: Q, k: KV, v: KV):
        scores = tf.matmul(q, k, b_layout="NK", out_dtype="f32") * SCALE
        return (
            tf.cast(
                tf.softmax(causal(scores, tf.arange(S)[:, None], tf.arange(L), tf.where)), "f16"
            )
            @ v
        )

    f, (q, k, v) = compiler(attention, dims={"s": 48, "l": 48}), operands(48, 48)
    close(f(q, k, v), expected(q, k, v, lambda x: np.where(np.tri(48) > 0, x, -np.inf)), 5e-3)
    assert len(f.kernels) == 1


@pytest.mark.parametrize(("change", "most"), [(causal, 0.6), (window, 0.25)])
def test_masked_blocks_are_skipped(change, most):
    @func
    def attention(q: Q, k: KV, v: KV):
        scores = tf.matmul(q, k, b_layout="NK", out_dtype="f32")
        scores = change(scores, tf.arange(S)[:, None], tf.arange(L), tf.where)
        return tf.cast(tf.softmax(scores), "f16") @ v

    f = simulate(attention, dims={"s": 1024, "l": 1024})
    f(*operands(1024, 1024))
    assert f.counts.tensor_core_flops <= most * 4 * HEADS * 1024 * 1024 * WIDTH


def test_shared_heads_and_a_long_cache(compiler):
    @func
    def decode(
        q: Tensor[(1, 4, WIDTH), "f32"],
        k: Tensor[(L, 2, WIDTH), "f32"],
        v: Tensor[(L, 2, WIDTH), "f32"],
    ):
        k, v = (tf.transpose(tf.repeat_interleave(x, 2, 1), (1, 0, 2)) for x in (k, v))
        scores = tf.matmul(tf.transpose(q, (1, 0, 2)), k, b_layout="NK") * SCALE
        return tf.transpose(tf.softmax(scores) @ v, (1, 0, 2))

    f = compiler(decode)
    for keys in (3000, 40):
        q, (_, k, v) = normal(4, 1, WIDTH), operands(1, keys, dtype=np.float32)
        actual = f(*(x.transpose(1, 0, 2) for x in (q, k, v))).transpose(1, 0, 2)
        close(actual, expected(q, k.repeat(2, 0), v.repeat(2, 0), lambda x: x))
    assert len(f.kernels) <= 2


def test_scores_that_are_returned_stay_whole(compiler):
    @func
    def attention(q: Q, k: KV, v: KV):
        odds = tf.softmax(tf.matmul(q, k, b_layout="NK") * SCALE)
        return odds @ v, odds

    q, k, v = operands(40, 70)
    mixed, odds = compiler(attention)(q, k, v)
    close(mixed, expected(q, k, v, lambda x: x), 5e-3)
    close(odds, expected(q, k, np.eye(70), lambda x: x), 5e-3)


def test_a_function_of_the_odds_is_not_rescaled(compiler):
    @func
    def attention(q: Q, k: KV, v: KV):
        return tf.sqrt(tf.softmax(tf.matmul(q, k, b_layout="NK") * SCALE)) @ v

    q, k, v = operands(20, 300)
    close(compiler(attention)(q, k, v), np.sqrt(expected(q, k, np.eye(300), lambda x: x)) @ v, 2e-2)
