"""Several index tensors, and assignment through indices and strides, against NumPy."""

import functools

import numpy as np
import pytest
from op_harness import draw, program, refused, run, same

import tilewright as tw
from tilewright import DimVar, Tensor, frontend, func, tf
from tilewright.checking.rounding import rounding_noise

SIMULATED = functools.partial(tw.compile, target="nvidia.a100_sxm", simulate=True)
N, ALL = DimVar("n", 0, 63), slice(None)
RNG = np.random.default_rng(0)


@pytest.fixture(params=[tw.interpret, tw.compile, SIMULATED], ids=["interpreter", "cpu", "cuda"])
def build(request):
    if request.param is SIMULATED:
        request.getfixturevalue("nvrtc")
    return request.param


def subscripts(i, j):
    """Of a (4, 5, 6, 7) tensor. `i` is (3, 1), and `j` is (2,)."""
    return [
        (ALL, i, j, slice(1, None, 3)),
        (i, slice(4, 0, -2), j),
        (None, slice(1, 3), j, 2, i),
        (1, ALL, i, j),
        (ALL, ALL, i, ..., j),
    ]


def added(x, index, value):
    wide = x.astype("f8" if x.dtype.kind not in "iu" else x.dtype)
    np.add.at(wide, index, value.astype(wide.dtype))
    return wide


def test_several_indices_read_as_in_numpy(build):
    def picks(x, i, j):
        return (*(x[index] for index in subscripts(i, j)), x.T[1:][i, :, j])

    arrays = draw("f32", 4, 5, 6, 7), np.array([[3], [0], [3]]), np.array([2, 1], np.int8)
    for result, expected in zip(run(build, picks, *arrays), picks(*arrays), strict=True):
        same(result, expected)


def test_several_indices_write_as_in_numpy(build):
    def writes(x, i, j):
        ops = [tf.set_at, tf.add_at] * 4
        return tuple(op(x, at, x[at] * 2) for op, at in zip(ops, subscripts(i, j), strict=False))

    x, *indices = draw("i32", 4, 5, 6, 7), np.array([[3], [0], [3]]), np.array([2, 1], np.uint8)
    results = run(build, writes, x, *indices)
    for number, (result, at) in enumerate(zip(results, subscripts(*indices), strict=True)):
        expected = x.copy()
        expected[at] = x[at] * 2
        same(result, added(x, at, x[at] * 2) if number % 2 else expected)


def test_item_assignment_with_indices_and_steps(build):
    @func
    def assign(x: Tensor[(6, 7), "f32"], at: Tensor[(N,), "i32"], rows: Tensor[(N, 7), "f32"]):
        x[at] = rows
        x[1::2, ::-3] = 5
        x[::4] += x[1::4]
        x[::-1] = x
        x[:, at] -= rows.T[:6]
        return x

    f = build(assign)
    for n in (0, 9):
        x, at, rows = draw("f32", 6, 7), RNG.integers(0, 4, n, np.int32), draw("f32", n, 7)
        result = f(x, at, rows)
        x[at] = rows
        x[1::2, ::-3] = 5
        x[::4] += x[1::4]
        same(result, added(x[::-1], (ALL, at), -rows.T[:6]), 1e-6)


@pytest.mark.parametrize(
    ("dtype", "table", "terms"),
    [
        ("f32", (5,), 3001),
        ("f32", (4000, 2), 2500),
        ("bf16", (7, 70), 90),
        ("i64", (3,), 2000),
        ("i8", (9, 3), 100),
    ],
)
def test_repeated_positions(build, dtype, table, terms):
    def scatters(x, at, rows):
        atomic = tf.index_add(x, at, rows, atomic=True)
        return tf.index_copy(x, at, rows), tf.index_add(x, at, rows), atomic

    x, at = draw(dtype, *table), RNG.integers(0, table[0], terms)
    rows, last = draw(dtype, terms, *table[1:]), x.copy()
    last[at] = rows
    copied, *sums = run(build, scatters, x, at, rows)
    same(copied, last)
    for result in sums:
        same(result, added(x, at, rows), 1e-4 if dtype == "f32" else 1e-2)


def test_sums_keep_their_range_and_what_is_not_finite(build):
    big, inf = np.finfo("f4").max, np.inf
    terms = [[1e-40, 2e-40], [big / 2, big / 4], [inf, 1], [-inf, -inf], [inf, -inf], [np.nan, 1]]
    x = np.zeros((len(terms) + 1, 100), np.float32)
    x[:-1, :2], x[-1] = terms, draw("f32", 100) * 1e-20
    at, zeros = np.repeat(np.arange(len(x)), 100), np.zeros(len(x), np.float32)
    with np.errstate(all="ignore"):
        expected = x.sum(1, "f8")
    np.testing.assert_allclose(run(build, tf.add_at, zeros, at, x.ravel()), expected, 1e-4)


@pytest.mark.parametrize(("table", "terms"), [((10,), 300_001), ((40, 200), 900)])
def test_threads_change_no_bit(table, terms):
    arrays = draw("f32", *table), RNG.integers(0, table[0], terms), draw("f32", terms, *table[1:])
    one, many = (run(functools.partial(tw.compile, threads=n), tf.add_at, *arrays) for n in (1, 3))
    same(one, many)
    same(one, added(*arrays), 1e-3)


@pytest.mark.parametrize(
    ("op", "table", "terms"),
    [
        (tf.index_copy, (1 << 15, 1024), 8192),
        (tf.index_add, (1 << 15, 1024), 8192),
        (tf.index_add, (256,), 1 << 24),
    ],
)
def test_scatters_use_the_whole_chip(op, table, terms):
    scatter = program(op, (table, "f32"), ((terms,), "i32"), ((terms, *table[1:]), "f32"))
    kernels = tw.analyze(scatter, target="nvidia.h200_sxm", stage="scheduled").to_dict()["kernels"]
    assert kernels[0]["blocks"] >= 1024
    assert all(kernel["launches"] == 1 for kernel in kernels)


def test_check_allows_for_the_order_of_a_sum():
    scatter = program(tf.add_at, ((3,), "f32"), ((500,), "i32"), ((500,), "f32"))
    (noise,) = rounding_noise(frontend.trace(scatter))
    assert noise == pytest.approx(501**0.5 * 2**-24)


def test_an_index_out_of_range_is_an_error(build):
    x, inside, outside = draw("f32", 3, 4), np.array([0, 2]), np.array([1, 4])
    for body in (lambda x, i, j: x[i, j], lambda x, i, j: tf.add_at(x, (i, j), 1)):
        with pytest.raises(tw.ExecutionError, match="index 4 is out of range"):
            run(build, body, x, inside, outside)


@pytest.mark.parametrize("step", [2, -2])
def test_a_strided_write_from_data_drops_nothing(step):
    def write(x, at):
        return tf.set_at(x, slice(at, at + 3 * step, step), 1)

    x = np.zeros(14, np.float32)
    assert run(tw.interpret, write, x, np.array(7)).nonzero()[0].tolist() == sorted(
        range(7, 7 + 3 * step, step)
    )
    with pytest.raises(tw.ExecutionError, match="does not fit"):
        run(tw.interpret, write, x, np.array(7 + 2 * step))


def test_a_broken_promise_of_unique_indices_is_found():
    with pytest.raises(tw.ExecutionError, match="repeats a position"):
        run(tw.interpret, lambda x, i: tf.set_at(x, i, 1, unique=True), *np.ones((2, 2), int))


def test_what_is_refused():
    x, i = ((4, 5), "f32"), ((3,), "i32")
    refused("cannot broadcast", lambda x, i: x[i, i[:2]], x, i)
    refused("does not take bool", lambda x, i: tf.set_at(x, i > 0, 1), x, i)
    refused("cannot broadcast", lambda x, i: tf.set_at(x, i, x), x, i)
    refused("does not take bool", lambda x, i: tf.add_at(x > 0, i, True), x, i)
    refused(r"x\[tf.stack\(\[0, 2\]\)\]", lambda x: x[[0, 2]], x)


def test_an_empty_slice_can_be_sliced_again():
    size = DimVar("k", 0, 8)

    @func
    def twice(x: Tensor[(20,), "f32"], like: Tensor[(size,), "f32"]):
        return tf.sum(x[-size:3][1:]), tf.sum(x[-size:3][::-1])

    f, x = tw.interpret(twice), np.arange(20, dtype=np.float32)
    assert [[*map(float, f(x, x[:k]))] for k in (0, 4)] == [[3, 3], [0, 0]]
