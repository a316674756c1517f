"""However attention or a cross-entropy is spelled, its gradient stores no scores."""

import math

import numpy as np
import pytest
from programs import close, normal

import tilewright as tw
from tilewright import DimVar, Tensor, func, kernels, tf
from tilewright.frontend import trace
from tilewright.ir import LOOP

T = DimVar("t", 1, 8192)
Heads = Tensor[(2, T, 32), "f16"]
SCALE = 32**-0.5
TARGETS = ("cpu", "nvidia.h200_sxm")


def by_softmax(s, v):
    return tf.cast(tf.softmax(s), "f16") @ v


def divided_first(s, v):
    e = tf.exp(s - tf.amax(s, 2)[:, :, None])
    return tf.cast(e / tf.sum(e, 2, True), "f16") @ v


def divided_last(s, v):
    e = tf.exp2((s - tf.maximum(tf.amax(s, 2, True), -1e30)) * math.log2(math.e))
    return tf.cast(tf.matmul(tf.cast(e, "f16"), v, out_dtype="f32") / tf.sum(e, 2, True), "f16")


def by_a_reciprocal(s, v):
    e = tf.exp(s - tf.amax(s, 2, True))
    return tf.cast(e * (1 / tf.sum(e, 2, True)), "f16") @ v


def by_log_sum_exp(s, v):
    top = tf.amax(s, 2, True)
    return tf.cast(tf.exp(s - (top + tf.log(tf.sum(tf.exp(s - top), 2, True)))), "f16") @ v


SPELLINGS = (by_softmax, divided_first, divided_last, by_a_reciprocal, by_log_sum_exp)


def gradient_of(mix):
    @func
    def attention(q: Heads, k: Heads, v: Heads):
        s = tf.matmul(q, k, b_layout="NK", out_dtype="f32") * SCALE
        return mix(tf.where(tf.arange(T)[:, None] >= tf.arange(T), s, -math.inf), v)

    return tw.grad(attention, cotangents=True)


def by_hand(q, k, v, do):
    q, k, v, do = (x.astype(np.float64) for x in (q, k, v, do))
    p = np.tril(np.exp(q @ k.swapaxes(1, 2) * SCALE))
    p /= p.sum(2, keepdims=True)
    dp = do @ v.swapaxes(1, 2)
    ds = p * (dp - (p * dp).sum(2, keepdims=True)) * SCALE
    return ds @ k, ds.swapaxes(1, 2) @ q, p.swapaxes(1, 2) @ do


def peak_bytes(program, target):
    return tw.analyze(program, {"t": 8192}, target, "scheduled").totals["peak_bytes"]["gmem"]


def check(function):
    arrays = [normal(2, 70, 32, seed=seed, dtype=np.float16) for seed in range(4)]
    for pair in zip(function(*arrays), by_hand(*arrays), strict=True):
        close(*pair, 5e-3)


@pytest.mark.parametrize("mix", SPELLINGS)
def test_attention(mix):
    gradient = gradient_of(mix)
    check(tw.interpret(gradient))
    for target in TARGETS if mix is by_softmax else [TARGETS[SPELLINGS.index(mix) % 2]]:
        assert peak_bytes(gradient, target) < 8192 * 8192


def test_attention_compiled():
    check(tw.compile(gradient_of(divided_last), dims={"t": 70}))


def test_heads_that_share_their_keys():
    @func
    def shared(q: Heads, k: Tensor[(T, 32), "f16"]):
        return tf.softmax(q @ k.T) @ k

    assert peak_bytes(tw.grad(shared, cotangents=True), "cpu") < 8192 * 8192


def test_an_online_softmax_keeps_only_its_running_maxima():
    def gradient(tiles):
        return tw.grad(kernels.attention(1, 1, 32, tiles=tiles), cotangents=True)

    function = tw.interpret(gradient((32, 16)))
    check(lambda *xs: [y[:, :, 0] for y in function(*(x[:, :, None] for x in xs))])
    loops = (x for x in trace(gradient((128, 64)), {"length": 8192}).walk() if x.op is LOOP)
    assert {x.type.shape[-1] for loop in loops for x in loop.results if x.type.rank == 3} == {1}


def test_a_small_cotangent_is_not_divided_by_the_sum_in_f16():
    q, v = np.zeros((2, 512, 32), np.float16), normal(2, 512, 32, dtype=np.float16)
    do = np.full_like(v, 2**-16)
    actual = tw.interpret(gradient_of(divided_last))(q, q, v, do)[2]
    close(actual.astype(np.float32) * 2**16, by_hand(q, q, v, do)[2] * 2**16, 1e-2)


def test_a_maximum_that_matters_keeps_its_gradient():
    @func
    def leaky(s: Tensor[(2,), "f32"]):
        e = tf.exp(s - tf.amax(s))
        return e[0] / (tf.sum(e) + 1)

    slope = 2 / math.e / (2 + 1 / math.e) ** 2
    close(tw.interpret(tw.grad(leaky, "s"))(np.array([0, 1], np.float32)), [slope, -slope])


@pytest.mark.parametrize("target", TARGETS)
def test_a_linear_layer_with_cross_entropy(target):
    @func
    def loss(x: Tensor[(T, 64), "bf16"], w: Tensor[(8192, 64), "bf16"], at: Tensor[(T,), "i64"]):
        logits = tf.matmul(x, w, b_layout="NK", out_dtype="f32")
        return -tf.mean(tf.log_softmax(logits)[tf.arange(T), at])

    assert peak_bytes(tw.grad(loss, value=True), target) < 8192 * 8192
