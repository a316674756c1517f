"""Plain math around products, each beside its value in NumPy. The sizes are open, so each program
is compiled as for large ones."""

import math

import numpy as np
from programs import normal

from tilewright import DimVar, Tensor, func, tf

B, T, S, N = (DimVar(name, 1, 1 << 16) for name in "btsn")
WIDTH, DEEP = 32, 320
Queries, Keys = (Tensor[(B, n, WIDTH), "f16"] for n in (T, S))
CASES = {}


def case(arguments, reference, launches=1):
    def enter(program):
        CASES[program.name] = program, arguments, reference, launches
        return program

    return enter


def half(*shape, seed=0, scale=1.0):
    return (normal(*shape, seed=seed) * scale).astype(np.float16)


def numbers(below, *shape):
    return np.random.default_rng(shape).integers(0, below, shape)


def heads(rows=150, keys=333, count=2):
    return [half(count, n, WIDTH, seed=at, scale=0.5) for at, n in enumerate((rows, keys, keys))]


def pairs(q, k):
    return tf.matmul(q, k, b_layout="NK", out_dtype="f32")


def attend(scores, v):
    return tf.cast(tf.softmax(scores), "f16") @ v


def softmax(x):
    mass = np.exp(x - x.max(-1, keepdims=True))
    return mass / mass.sum(-1, keepdims=True)


def log_sum_exp(x):
    return np.logaddexp.reduce(x, -1, keepdims=True)


def causal(x, fill=-np.inf):
    return np.where(np.tri(*x.shape[-2:]) > 0, x, fill)


def is_past():
    return tf.arange(T)[:, None] >= tf.arange(S)


@case(heads, lambda q, k, v: (softmax(causal(q @ k.mT)) @ v, log_sum_exp(causal(q @ k.mT))))
@func
def with_log_sum_exp(q: Queries, k: Keys, v: Keys):
    scores = tf.where(is_past(), pairs(q, k), -math.inf)
    top = tf.amax(scores, 2, True)
    mass = tf.exp(scores - top)
    total = tf.sum(mass, 2, True)
    log_total = top + tf.log(total)
    return tf.matmul(tf.cast(mass, "f16"), v, out_dtype="f32") / total, log_total


def gradients(q, k, v, grad):
    odds = softmax(causal(q @ k.mT))
    slopes = grad @ v.mT
    slopes = odds * (slopes - (odds * slopes).sum(-1, keepdims=True))
    return slopes @ k, slopes.mT @ q, odds.mT @ grad


@case(lambda: [*heads(), half(2, 150, WIDTH, seed=5, scale=0.3)], gradients, 4)
@func
def backward(q: Queries, k: Keys, v: Keys, grad: Queries):
    odds = tf.softmax(tf.where(is_past(), pairs(q, k), -math.inf))
    narrow = tf.cast(odds, "f16")
    mean = tf.sum(tf.matmul(narrow, v, out_dtype="f32") * tf.cast(grad, "f32"), 2, True)
    slopes = tf.cast(odds * (pairs(grad, v) - mean), "f16")
    return slopes @ k, tf.matmul(slopes, q, a_layout="KM"), tf.matmul(narrow, grad, a_layout="KM")


def paged_arguments():
    pages = [half(40, 16, 2, WIDTH, seed=at) for at in range(2)]
    return half(3, 2, 4, WIDTH, scale=0.3), *pages, numbers(40, 3, 21), np.array([1, 200, 336])


def paged_reference(q, keys, values, table, lengths):
    k, v = (x[table].reshape(3, -1, 2, WIDTH).transpose(0, 2, 1, 3) for x in (keys, values))
    is_held = np.arange(336) < lengths[:, None, None, None]
    return softmax(np.where(is_held, q @ k.mT, -np.inf)) @ v


Pages = Tensor[(N, 16, 2, WIDTH), "f16"]


@case(paged_arguments, paged_reference, 2)
@func
def paged(
    q: Tensor[(B, 2, 4, WIDTH), "f16"],
    keys: Pages,
    values: Pages,
    table: Tensor[(B, S), "i64"],
    lengths: Tensor[(B,), "i64"],
):
    k, v = (
        tf.transpose(tf.reshape(x[table], (B, S * 16, 2, WIDTH)), (0, 2, 1, 3))
        for x in (keys, values)
    )
    is_past_end = tf.arange(S * 16) >= lengths[:, None, None, None]
    return attend(tf.where(is_past_end, -math.inf, pairs(q, k)), v)


def between(q, k, v, starts, ends):
    at = np.arange(k.shape[1])
    return softmax(np.where((starts <= at) & (at <= ends), q @ k.mT, -np.inf)) @ v


def documents():
    ends = np.minimum(np.arange(150) * 2 + 40, 1 << 40)[:, None]
    return *heads(), (ends // 100 * 100).astype(np.int32), np.where(ends > 320, 1 << 62, ends)


@case(documents, between)
@func
def bounded_by_row(
    q: Queries, k: Keys, v: Keys, starts: Tensor[(T, 1), "i32"], ends: Tensor[(T, 1), "i64"]
):
    at = tf.arange(S)
    return attend(
        tf.where((tf.cast(starts, "i64") <= at) & (at <= ends), pairs(q, k), -math.inf), v
    )


def sparse_arguments():
    keeps = numbers(3, 3, 10) == 0
    keeps[:, 7] = True
    return *heads(192, 640), keeps


def sparse_reference(q, k, v, keeps):
    return softmax(np.where(keeps.repeat(64, 0).repeat(64, 1), q @ k.mT, -np.inf)) @ v


@case(sparse_arguments, sparse_reference, 4)
@func
def block_sparse(
    q: Tensor[(B, T * 64, WIDTH), "f16"],
    k: Tensor[(B, S * 64, WIDTH), "f16"],
    v: Tensor[(B, S * 64, WIDTH), "f16"],
    keeps: Tensor[(T, S), "bool"],
):
    mask = tf.repeat_interleave(tf.repeat_interleave(keeps, 64, 0), 64, 1)
    return attend(tf.where(mask, pairs(q, k), -math.inf), v)


@case(
    lambda: (half(1, 20, 352, scale=0.1), half(1, 70, 352)),
    lambda q, cache: softmax(q @ cache.mT) @ cache[..., :320],
    2,
)
@func
def latent(q: Tensor[(B, 20, 352), "f16"], cache: Tensor[(B, S, 352), "f16"]):
    return attend(pairs(q, cache), cache[:, :, :320])


@case(heads, lambda q, k, v: causal(np.maximum(q @ k.mT, 0) ** 2 / 64, 0) @ v)
@func
def without_softmax(q: Queries, k: Keys, v: Keys):
    weights = tf.square(tf.relu(pairs(q, k))) / 64 * tf.cast(is_past(), "f32")
    return tf.cast(weights, "f16") @ v


def classes():
    return half(2, 37, DEEP, scale=0.2), half(700, DEEP), numbers(700, 74)


def losses(x, w, labels):
    logits = np.tanh(x.reshape(74, DEEP) @ w.T / 8) * 8
    return log_sum_exp(logits)[:, 0] - logits[np.arange(74), labels]


Hidden, Head = Tensor[(B, T, DEEP), "f16"], Tensor[(N, DEEP), "f16"]


@case(classes, losses, 2)
@func
def cross_entropy(x: Hidden, w: Head, labels: Tensor[(B * T,), "i64"]):
    logits = tf.reshape(tf.tanh(pairs(x, w) / 8) * 8, (B * T, N))
    return -tf.log_softmax(logits)[tf.arange(B * T), labels]


def greedy_arguments():
    x, w, _ = classes()
    x, w = np.sign(x), np.sign(w)
    x[0, 3, 0] = np.nan
    return x, np.concatenate([w, w[::-1]])


@case(greedy_arguments, lambda x, w: (x @ w.T).argmax(-1), 2)
@func
def greedy(x: Hidden, w: Head):
    return tf.argmax(pairs(x, w))


def divergence(x, w, _):
    a, b = (logits - log_sum_exp(logits) for logits in (x @ w.T, x[::-1] @ w.T))
    return (np.exp(a) * (a - b)).sum(-1)


@case(classes, divergence, 2)
@func
def distillation(x: Hidden, w: Head, labels: Tensor[(B * T,), "i64"]):
    a, b = tf.log_softmax(pairs(x, w)), tf.log_softmax(pairs(x[::-1], w))
    return tf.sum(tf.exp(a) * (a - b), 2)


def distances(x, y):
    gaps = ((x[:, :, None] - y[:, None]) ** 2).sum(-1)
    return gaps.min(2), gaps.mean(1), np.abs(x @ y.mT).max()


@case(lambda: heads()[:2], distances, 8)
@func
def nearest(x: Queries, y: Keys):
    near, far = (tf.sum(tf.square(tf.cast(each, "f32")), 2) for each in (x, y))
    products = pairs(x, y)
    gaps = near[:, :, None] + far[:, None] - 2 * products
    return tf.amin(gaps, 2), tf.mean(gaps, 1), tf.amax(tf.abs(products))


def scaled_arguments():
    return half(3, 150, 64), half(3, 64, 256), normal(3, 150, 1), normal(3, 1, 2)


@case(scaled_arguments, lambda x, w, a, b: (x @ w * a * b.repeat(128, 2)).sum(0))
@func
def scaled_by_blocks(
    x: Tensor[(B, T, 64), "f16"],
    w: Tensor[(B, 64, N * 128), "f16"],
    a: Tensor[(B, T, 1), "f32"],
    b: Tensor[(B, 1, N), "f32"],
):
    return tf.sum(tf.matmul(x, w, out_dtype="f32") * a * tf.repeat_interleave(b, 128, 2), 0)


@case(
    lambda: (half(90, 72, scale=0.1), numbers(90, 5, 40), half(4, 72, 88), numbers(4, 5)),
    lambda x, tokens, w, expert: (
        np.maximum(x[tokens] @ w[expert], 0) * (x[tokens] @ w[(expert + 1) % 4])
    ),
    2,
)
@func
def experts(
    x: Tensor[(T, 72), "f16"],
    tokens: Tensor[(B, 40), "i64"],
    w: Tensor[(N, 72, 88), "f16"],
    expert: Tensor[(B,), "i64"],
):
    rows = x[tokens]
    return tf.relu(rows @ w[expert]) * (rows @ w[(expert + 1) % N])


def routes(logits):
    odds = softmax(logits)
    chosen = np.argsort(-odds, -1)[:, :4]
    best = np.take_along_axis(odds, chosen, -1)
    return best / best.sum(-1, keepdims=True), chosen


@case(lambda: [normal(77, 60)], routes)
@func
def route(logits: Tensor[(T, 60), "f32"]):
    best, chosen = tf.topk(tf.softmax(logits), 4)
    return best / tf.sum(best, 1, True), chosen


def with_sink(q, k, v, sink):
    scores = np.concatenate([sink + 0 * q[..., :1], q @ k.mT], 2)
    return softmax((scores - np.arange(scores.shape[2]) / 100) / 2)[..., 1:] @ v


@case(lambda: [*heads(), normal(2, 1, 1) + 9], with_sink, launches=2)
@func
def sink_beside_the_scores(q: Queries, k: Keys, v: Keys, sink: Tensor[(B, 1, 1), "f32"]):
    scores = tf.concat((tf.broadcast_to(sink, (B, T, 1)), pairs(q, k)), -1)
    scores = scores - tf.cast(tf.arange(S + 1), "f32") / 100
    mass = tf.exp2((scores - tf.amax(scores, 2, True)) * (math.log2(math.e) / 2))
    return tf.cast((mass / tf.sum(mass, 2, True))[..., 1:], "f16") @ v
