"""argmax, argmin, sort and topk against NumPy and PyTorch's stable sort."""

import numpy as np
import pytest
from op_harness import M, N, compiled_everywhere, draw, numpy_dtype, program, refused, run, same

import tilewright as tw
from tilewright import tf


def with_ties(dtype, *shape):
    """Few distinct values, the extremes among them."""
    if dtype == "bool":
        return draw(dtype, *shape)
    if "f" in dtype:
        values = [-np.inf, -1.5, -0.0, 0.0, 2, np.inf, np.nan]
    else:
        info = np.iinfo(numpy_dtype(dtype))
        values = [info.min, info.min + 1, 3, 7, info.max - 1, info.max]
    rng, values = np.random.default_rng(shape), np.array(values, numpy_dtype(dtype))
    counts = rng.integers(1, len(values) + 1, (*shape[:-1], 1))
    return values[rng.integers(0, counts, shape)]


@pytest.mark.parametrize("dtype", ["f32", "u64", "bool"])
def test_argmax_and_argmin_give_the_first(backend, dtype):
    def body(x):
        return tf.argmax(x), tf.argmax(x, 0), tf.argmin(x), tf.argmin(x, 0, keepdim=True)

    f = backend(program(body, ((M, N), dtype)))
    for shape in [(1, 1), (30, 3), (21, 70)]:
        for x in (with_ties(dtype, *shape), draw(dtype, *shape)):
            wide = x.astype("f8") if "f" in dtype else x
            expected = wide.argmax(1), wide.argmax(0), wide.argmin(1), wide.argmin(0)[None]
            for result, wanted in zip(f(x), expected, strict=True):
                same(result, wanted)
    with pytest.raises(tw.TilewrightError, match="axis 1 is empty"):
        f(draw(dtype, 2, 0))


def check_topk(torch, results, x, k, axis, largest):
    wide = torch.from_numpy(x.astype("f8" if x.dtype.kind in "fV" else "i8"))
    order = wide.sort(dim=axis, descending=largest, stable=True).indices.narrow(axis, 0, k).numpy()
    same(results[1], order)
    same(results[0], np.take_along_axis(x, order, axis))


@pytest.mark.parametrize("dtype", ["bf16", "i64"])
def test_topk_at_fixed_sizes(backend, torch, dtype):
    options = [(4, 1, True), (5, 0, False), (0, 0, True)] + [(50, 1, False)] * (dtype == "i64")

    def body(x):
        return tuple(result for option in options for result in tf.topk(x, *option))

    f = backend(program(body, ((9, 301), dtype)))
    for x in (with_ties(dtype, 9, 301), draw(dtype, 9, 301)):
        results = f(x)
        for at, option in enumerate(options):
            check_topk(torch, results[2 * at : 2 * at + 2], x, *option)


@pytest.mark.parametrize("k", [6, 40])
def test_topk_at_open_sizes(backend, torch, k):
    f = backend(program(lambda x: tf.topk(x, tf.minimum(N // 2, k)), ((M, N), "f32")))
    for rows, columns in [(0, 9), (2, 0), (2, 1), (3, 2), (3, 9), (4, 500), (2, 5000)]:
        for x in (with_ties("f32", rows, columns), draw("f32", rows, columns)):
            check_topk(torch, f(x), x, min(columns // 2, k), 1, True)


def stable_order(x, axis, descending):
    wide = x.astype("f8") if x.dtype.kind in "fV" else x
    ranks = np.unique(wide, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if descending else ranks, axis, kind="stable")


def check_sorted(results, x, axis, descending, k=None):
    order = stable_order(x, axis, descending).take(range(x.shape[axis] if k is None else k), axis)
    same(results[1], order)
    expected = np.take_along_axis(x, order, axis)
    same(results[0], expected)
    same(np.signbit(results[0].astype("f8")), np.signbit(expected.astype("f8")))


@pytest.mark.parametrize("dtype", ["f32", "fp8e5m2", "i8", "u32", "u64", "bool"])
def test_sort_is_stable(backend, dtype):
    f = backend(program(lambda x: (*tf.sort(x), *tf.sort(x, 0, True)), ((M, N), dtype)))
    for shape in [(0, 3), (1, 1), (70, 9), (2, 700)]:
        for x in (with_ties(dtype, *shape), draw(dtype, *shape)):
            results = f(x)
            check_sorted(results[:2], x, 1, False)
            check_sorted(results[2:], x, 0, True)


@compiled_everywhere
def test_topk_filters_in_vectors_of_any_width(build):
    x, y = draw("f32", 2, 999), with_ties("i64", 2, 999)
    results = run(build, lambda x, y: (*tf.topk(x, 70), *tf.topk(y, 5, largest=False)), x, y)
    check_sorted(results[:2], x, 1, True, 70)
    check_sorted(results[2:], y, 1, False, 5)


def test_topk_of_a_vector_sorts_it(backend):
    x = draw("u8", 40)
    values, order = run(backend, lambda x: tf.topk(x, 40, largest=False), x)
    same(values, np.sort(x))
    same(order, np.argsort(x, kind="stable"))


@pytest.mark.parametrize(
    ("message", "body"),
    [
        ("cannot take 5 of 4", lambda x: tf.topk(x, 5)),
        ("must be a size", lambda x: tf.topk(x, 1.5)),
        ("is not a size", lambda x: tf.topk(x, -1)),
        ("must be True or False", lambda x: tf.topk(x, 1, 0, "yes")),
        ("must be True or False", lambda x: tf.sort(x, 0, "down")),
        ("axis 0 is empty", lambda x: tf.argmax(x[:0], 0)),
    ],
)
def test_refusals(message, body):
    refused(message, body, ((3, 4), "f32"))
