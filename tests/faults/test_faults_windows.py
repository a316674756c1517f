"""Slices whose bounds are computed, and windows that start outside their tensor."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewright as tw
from tilewright import DimVar, Mesh, Tensor, func, tf, tile

K, N = DimVar("k", 0, 12), DimVar("n", 1, 64)
Scalar, Eight, Count = Tensor[(), "i64"], Tensor[(8,), "i32"], Tensor[(K,), "i8"]
Rows = Tensor[(64, 4), "f32"]
ROWS = np.arange(256, dtype="f4").reshape(64, 4)

SLICES = {
    "last": lambda x, k: x[-k:],
    "all but the last": lambda x, k: x[:-k],
    "one more": lambda x, k: x[-k - 1 : -1],
    "one less": lambda x, k: x[-k + 1 :],
    "but one less": lambda x, k: x[: 1 - k],
    "both ends": lambda x, k: x[-2 * k : -k],
    "to a fixed stop": lambda x, k: x[-k:6],
    "either sign": lambda x, k: x[k - 5 :],
    "a window": lambda x, k: x[k - 5 : k - 2],
    "strided": lambda x, k: x[-k::2],
    "backwards": lambda x, k: x[-k::-1],
    "backwards to": lambda x, k: x[:-k:-3],
}


def test_sizes_count_from_the_end(backend):
    @func
    def sums(x: Tensor[(8,), "f32"], k: Count):
        return tf.sum(x[-K:]), tf.sum(x[:-K]), x[-K]

    for dims in ({}, {"k": 3}):
        found = backend(sums, dims=dims)(np.arange(8, dtype="f4"), np.zeros(3, "i1"))
        assert_array_equal(found, (18, 10, 5))


@pytest.mark.parametrize("name", SLICES)
def test_slices_at_every_size_are_numpys(name):
    cut = SLICES[name]

    @func
    def fixed(x: Eight, k: Count):
        return cut(x, K)

    @func
    def open_length(x: Tensor[(N,), "i32"], k: Count):
        return cut(x, k.shape[0])

    x, functions = np.arange(8, dtype="i4"), [tw.interpret(fixed), tw.interpret(open_length)]
    for k in range(13):
        for f in (*functions, tw.interpret(fixed, {"k": k})):
            assert_array_equal(f(x, np.zeros(k, "i1")), cut(x, k), err_msg=f"k={k}")


def test_compiled_slices_of_an_inner_axis(backend):
    @func
    def parts(x: Tensor[(3, N), "i32"], k: Count):
        changed = x
        changed[:, -K:] = 0
        changed[:, : -K - 1] += 100
        return changed, x[:, -K::2], x[:, :-K:-1]

    f = backend(parts)
    for n, k in itertools.product((1, 9), (0, 1, 4, 12)):
        x = np.arange(3 * n, dtype="i4").reshape(3, n)
        changed = x.copy()
        changed[:, -k:] = 0
        changed[:, : -k - 1] += 100
        wanted = changed, x[:, -k::2], x[:, :-k:-1]
        for actual, expected in zip(f(x, np.zeros(k, "i1")), wanted, strict=True):
            assert_array_equal(actual, expected)


def test_the_two_ends_of_an_axis_have_one_type():
    some = DimVar("some", 1, 12)

    @func
    def ends(x: Tensor[(N,), "i32"], w: Tensor[(some,), "i32"]):
        return x[-some:] * w + x[:some], x[:-some] - x[some:], x[: N - 3] + x[3:]

    x, w = np.arange(9, dtype="i4"), np.array([5, 7], "i4")
    wanted = x[-2:] * w + x[:2], x[:-2] - x[2:], x[:6] + x[3:]
    for actual, expected in zip(tw.interpret(ends)(x, w), wanted, strict=True):
        assert_array_equal(actual, expected)


def test_negated_positions_count_from_the_end(backend):
    @func
    def tails(x: Eight, n: Tensor[(), "i32"]):
        total = tf.zeros((), "i32")
        for i in range(1, 4):
            total += tf.sum(x[-i:]) * x[-i - 1]
        return total, tf.sum(x[-n:]), tf.sum(x[:-n])

    x, f = np.arange(8, dtype="i4"), backend(tails)
    total = sum(x[-i:].sum() * x[-i - 1] for i in range(1, 4))
    for n in (0, 3, 20):
        assert_array_equal(f(x, n), (total, x[-n:].sum(), x[:-n].sum()))


@pytest.mark.parametrize("dims", [{}, {"n": 5}])
def test_the_size_of_an_axis_less_too_much_stops_at_its_start(dims):
    @func
    def recent(x: Tensor[(N,), "i32"]):
        return x[N - 8 :], x[x.shape[0] - 7 : N], x[: N - 7]

    last, same, rest = tw.interpret(recent, dims)(np.arange(5, dtype="i4"))
    assert last.tolist() == same.tolist() == [0, 1, 2, 3, 4] and rest.size == 0


def test_a_stop_of_either_sign_is_never_misread():
    @func
    def head(x: Eight, k: Count):
        return x[: K - 5]

    x = np.arange(8, dtype="i4")
    assert_array_equal(tw.interpret(head)(x, np.zeros(7, "i1")), x[:2])
    assert_array_equal(tw.interpret(head, {"k": 3})(x, np.zeros(3, "i1")), x[:-2])
    with pytest.raises(tw.ExecutionError, match="stops at -2"):
        tw.interpret(head)(x, np.zeros(3, "i1"))


def test_a_position_that_folds_to_a_constant_still_clips():
    gains = (1.0, 10.0)

    @func
    def sums(x: Rows):
        total, out = 0.0, tf.zeros((2,))
        for i in range(2):
            total = total + gains[i] * tf.sum(x[i - 1 : i + 2])
        with Mesh(("cta",), (2,), ("b",)) as m:
            out[m.b] = tf.sum(x[m.b // 8 - 1 : m.b // 8 + 2])
        return total, out

    total, out = tw.interpret(sums)(ROWS)
    assert total == ROWS[:2].sum() + 10 * ROWS[:3].sum()
    assert out.tolist() == [ROWS[:2].sum()] * 2


def test_neighbours_never_change_place(backend):
    @func
    def pairs(x: Rows, i: Scalar):
        return tf.insert_slice(tf.zeros((32, 4)), x[i : i + 32] + x[i - 1 : i + 31], (0, 0))

    f = backend(pairs)
    assert_array_equal(f(ROWS, 5), ROWS[5:37] + ROWS[4:36])
    with pytest.raises(tw.ExecutionError, match=r"(?s)windows.py:\d+.*lacks 1 .*tf\.pad"):
        f(ROWS, 0)


def test_neighbours_in_a_mesh_and_their_remedy(backend):
    def stencil(before):
        @func
        def pairs(x: Rows):
            with Mesh(("cta",), (2,), ("b",)) as m:
                i = m.b * 32
                return tf.insert_slice(x, x[i : i + 32] + before(x, i), (i, 0))

        return backend(pairs)(ROWS)

    with pytest.raises(tw.ExecutionError, match=r"tf\.pad"):
        stencil(lambda x, i: x[i - 1 : i + 31])
    padded = stencil(lambda x, i: tf.pad(x, ((1, 0), (0, 0)))[i : i + 32])
    assert_array_equal(padded, ROWS + np.pad(ROWS, ((1, 0), (0, 0)))[:64])


@func
def _plus(a, b):
    return a + b


def _assigned(x, i, value):
    return x.assigned(slice(i, i + 8), value)


MISPLACING = {
    "where": lambda x, w, i: tf.where(tf.arange(8)[:, None] > 2, w, 0.0),
    "another axis": lambda x, w, i: x.T[:, i - 1 : i + 7] * x.T[:, i : i + 8],
    "matmul": lambda x, w, i: x[:8].T @ tf.exp(w * 0.0),
    "a running sum": lambda x, w, i: w * tf.cumsum(tf.ones((8, 4)), 0),
    "a callee": lambda x, w, i: _plus(x[:8], w),
    "a halo": lambda x, w, i: w[1:] - w[:-1],
    "an element": lambda x, w, i: w[2],
    "insert": lambda x, w, i: tf.insert_slice(x, w, (8, 0)),
    "insert back": lambda x, w, i: tf.insert_slice(x, w, (i - 1, 0)),
    "assign": lambda x, w, i: _assigned(x, i, w),
    "assign to it": lambda x, w, i: _assigned(x, i - 1, x[:8]),
    "argmax": lambda x, w, i: tf.argmax(w, 0),
    "gather": lambda x, w, i: w[tf.arange(2)],
    "concat": lambda x, w, i: tf.concat([x[:2], w]) + x[:10],
    "reshape": lambda x, w, i: tf.reshape(w, (32,)) + tf.reshape(x[:8], (32,)),
    "strided": lambda x, w, i: x[i - 1 : i + 15 : 2] + x[:8],
    "tf.slice": lambda x, w, i: tf.slice(x, (i - 1, 0), (8, 4)) + x[:8],
}


@pytest.mark.parametrize("name", MISPLACING)
def test_every_way_to_change_place_is_an_error(name):
    use = MISPLACING[name]

    @func
    def program(x: Rows, at: Scalar):
        total = 0.0
        for i in range(at, 2):
            total += tf.sum(tf.cast(use(x, x[i - 1 : i + 7], i), "f32"))
        return total

    f = tw.interpret(program)
    assert np.isfinite(f(ROWS, 1))
    with pytest.raises(tw.ExecutionError, match=r"tf\.pad|does not fit"):
        f(ROWS, 0)


@pytest.mark.parametrize("dims", [{}, {"k": 0}])
def test_a_start_from_sizes_is_no_way_round(dims):
    @func
    def pairs(x: Rows, k: Count):
        return x[K : K + 32] + x[K - 1 : K + 31]

    with pytest.raises(tw.ExecutionError, match=r"tf\.pad"):
        tw.interpret(pairs, dims)(ROWS, np.zeros(0, "i1"))


def test_carries_and_branches_are_no_way_round():
    @func
    def carried(x: Rows):
        total = tf.zeros((8, 4))
        for t in tile(64, 8):
            total += x[t - 1]
        return total

    @func
    def picked(x: Rows, i: Scalar):
        early = x[i - 1 : i + 7]
        window = early if i < 3 else x[:8]
        return tf.sum(window), tf.sum(window * x[:8]) if i > -1 else 0.0

    assert tw.interpret(picked)(ROWS, -2)[0] == ROWS[:5].sum()
    for program, arguments in ((carried, ()), (picked, (0,))):
        with pytest.raises(tw.ExecutionError, match=r"tf\.pad"):
            tw.interpret(program)(ROWS, *arguments)


def test_windows_that_are_clipped_alike_keep_working(backend):
    @func
    def sliding(q: Rows, k: Rows, v: Rows):
        out, peaks, doubled = tf.zeros((64, 4)), tf.zeros((64, 4)), v
        for i in range(64):
            keys, values = k[i - 7 : i + 1], v[i - 7 : i + 1]
            out[i] = tf.softmax(keys @ q[i] * 0.5) @ values
            peaks[i] = tf.amax(keys, 0) + tf.mean(values, 0) + keys[-1]
        for t in tile(64, 16):
            doubled[t - 3] = doubled[t - 3] * 2
        return out, peaks, doubled

    q, k, v = np.random.default_rng(0).standard_normal((3, 64, 4)).astype("f4")
    out, peaks, doubled = backend(sliding)(q, k, v)
    for i in range(64):
        seen = slice(max(0, i - 7), i + 1)
        odds = np.exp(k[seen] @ q[i] * 0.5)
        assert_allclose(out[i], odds / odds.sum() @ v[seen], atol=1e-5)
        assert_allclose(peaks[i], k[seen].max(0) + v[seen].mean(0) + k[i], atol=1e-5)
    assert_array_equal(doubled, np.concatenate([2 * v[:61], v[61:]]))


def test_an_op_along_another_axis_keeps_a_window_in_its_place():
    @func
    def doubled(x: Rows, at: Scalar):
        return tf.sum(tf.repeat_interleave(x[at : at + 8], 2, 1), 0)

    assert_array_equal(tw.interpret(doubled)(ROWS, -3), ROWS[:5].sum(0).repeat(2))


def test_a_program_may_make_up_for_what_is_left_out():
    @func
    def back(x: Rows, at: Scalar):
        window = x[at : at + 8]
        ramp = tf.cast(tf.arange(window.shape[0]), "f32")[:, None]
        return tf.insert_slice(x, window + ramp, (max(at, 0), 0))

    expected = ROWS.copy()
    expected[:5] += np.arange(5)[:, None]
    assert_array_equal(tw.interpret(back)(ROWS, -3), expected)


@pytest.mark.filterwarnings("ignore:.*wholly outside")
def test_nothing_may_be_written_to_a_row_past_the_end(backend):
    @func
    def past(x: Rows):
        x[70:71] += x[70:71][::-1]
        x[:, 4:5] = x[:, 9:10][:, ::-1]
        return x + 1

    assert_array_equal(backend(past)(ROWS), ROWS + 1)
