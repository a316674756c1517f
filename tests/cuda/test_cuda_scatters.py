"""The units of a mesh write and add into one tensor, against NumPy."""

import functools

import numpy as np
import pytest

import tilewright as tw
from tilewright import DimVar, Mesh, Tensor, ceildiv, func, tf, tile

N = DimVar("n", 1, 4096)
RNG = np.random.default_rng(0)
CHIPS = {"sm_80": "nvidia.a100_sxm", "sm_90a": "nvidia.h200_sxm"}


def simulated(program, chip="sm_90a", **options):
    return tw.compile(program, target=CHIPS[chip], simulate=True, **options)


@pytest.fixture(params=["interpreter", "cpu", "sm_90a"])
def build(request):
    if request.param not in CHIPS:
        return tw.interpret if request.param == "interpreter" else tw.compile
    request.getfixturevalue("nvrtc")
    return functools.partial(simulated, chip=request.param)


def normal(*shape, dtype=np.float32):
    return RNG.standard_normal(shape).astype(dtype)


def close(result, expected, tolerance=1e-4):
    np.testing.assert_allclose(result.astype("f8"), expected, tolerance, tolerance)


def test_units_add_into_the_same_and_into_overlapping_windows(build):
    @func
    def sums(x: Tensor[(N, 24), "f32"], start: Tensor[(24,), "f32"]):
        total, overlapped, count = start, tf.zeros((N + 7,)), tf.zeros((), "i32")
        with Mesh(("cta",), layout=(ceildiv(N, 4), 2), names=("row", "half")) as m:
            part = x[m.row * 4 : m.row * 4 + 4, m.half * 12 : m.half * 12 + 12]
            total[m.half * 12 : m.half * 12 + 12] -= tf.sum(part, 0)
            overlapped[m.row * 4 : m.row * 4 + 8] += tf.sum(part)
            count += tf.sum(tf.cast(part > 0, "i32"))
        return total, overlapped, count

    x, start = normal(75, 24), normal(24)
    total, overlapped, count = build(sums)(x, start)
    expected = np.zeros(82)
    for top in range(0, 75, 4):
        expected[top : top + 8] += x[top : top + 4].sum()
    close(total, start - x.sum(0))
    close(overlapped, expected)
    assert count == (x > 0).sum()


def test_a_loop_of_windows_stays_in_the_units_kernel():
    @func
    def sums(x: Tensor[(3, 1024, 300), "f32"]):
        up = down = tf.ones((1024, 300))
        with Mesh(("cta",), layout=(3,), names=("j",)) as m:
            for rows in tile(1024, 16):
                up[rows] += x[m.j, rows]
                down[rows] -= x[m.j, rows]
        return up, down

    x = normal(3, 1024, 300)
    close(np.stack(tw.compile(sums)(x)), [1 + x.sum(0), 1 - x.sum(0)])
    cost = tw.analyze(sums, target=CHIPS["sm_90a"], stage="scheduled").to_dict()
    assert all(kernel["launches"] == 1 for kernel in cost["kernels"])


def test_narrow_sums_are_rounded_once(build):
    @func
    def ones(x: Tensor[(2,), "bf16"]):
        with Mesh(("cta",), layout=(30, 20), names=("a", "b")) as m:
            x += tf.cast(m.a + m.b, "bf16") * 0 + 1
        return x

    close(build(ones)(np.array([0, 8], tw.DType.bf16.numpy)), [600, 608], 0)


def causal(atomic, dtype="f32"):
    @func
    def products(a: Tensor[(2, 70, 80), "f16"], b: Tensor[(2, 80, 16), "f16"]):
        out = tf.zeros((2, 70, 16), dtype)
        with Mesh(("cta",), layout=(2, 5), names=("h", "j")) as m:
            keys = slice(m.j * 16, m.j * 16 + 16)
            for rows in tile(m.j * 16, 70, 16):
                term = tf.matmul(a[m.h, rows, keys], b[m.h, keys], out_dtype=dtype)
                if atomic:
                    out = tf.add_at(out, (m.h, rows), term, atomic=True)
                else:
                    out[m.h, rows] += term
        return out

    a, b = normal(2, 70, 80, dtype=np.float16), normal(2, 80, 16, dtype=np.float16)
    mask = np.arange(70)[:, None] // 16 >= np.arange(80) // 16
    return products, (a, b), (a * mask).astype("f8") @ b


def test_units_add_in_loops_of_their_own(build):
    program, arrays, expected = causal(atomic=False, dtype="f16")
    close(build(program)(*arrays), expected, 2e-2)


@pytest.mark.parametrize("chip", CHIPS)
def test_atomics_need_no_copies(chip, nvrtc):
    program, arrays, expected = causal(atomic=True)
    f = simulated(program, chip)
    close(f(*arrays), expected)
    assert [launch.blocks for launch in f.counts.launches][1:] == [10]


def test_units_add_at_indices_and_at_offsets_from_data(build):
    @func
    def combine(rows: Tensor[(N, 70), "f32"], at: Tensor[(N,), "i32"]):
        out, firsts, counts = tf.zeros((9, 70)), tf.zeros((9, 70)), tf.zeros((9,), "i32")
        with Mesh(("cta",), layout=(ceildiv(N, 8), 2), names=("i", "j")) as m:
            own, columns = slice(m.i * 8, m.i * 8 + 8), slice(m.j * 40, m.j * 40 + 40)
            out[at[own], columns] += rows[own, columns]
            counts[at[own]] += 1
            firsts[at[m.i * 8], columns] += rows[m.i * 8, columns]
        return out, firsts, counts

    rows, at = normal(43, 70), RNG.integers(0, 8, 43, np.int32)
    out, firsts, counts = build(combine)(rows, at)
    picks = at == np.arange(9)[:, None]
    close(out, picks @ rows)
    close(firsts, picks[:, ::8] @ rows[::8])
    assert counts.tolist() == picks.sum(1).tolist()


def test_units_write_at_indices_and_strides_and_into_tiles_of_their_own(build):
    @func
    def writes(x: Tensor[(3, 20, 6), "f32"], at: Tensor[(3, 20), "i32"]):
        out, dealt, sums = tf.zeros((15, 6)), tf.zeros((60, 6)), tf.zeros((3, 5, 6))
        with Mesh(("cta",), layout=(3,), names=("b",)) as m:
            out[at[m.b] + 5 * m.b] = x[m.b]
            dealt[m.b :: 3] = x[m.b]
            own = tf.zeros(Tensor[(5, 6), "f32", "rmem"])
            own[at[m.b]] += x[m.b]
            sums[m.b] = own
        return out, dealt, sums

    x, at, last = normal(3, 20, 6), RNG.integers(0, 5, (3, 20), np.int32), np.zeros((15, 6))
    last[at + 5 * np.arange(3)[:, None]] = x
    out, dealt, sums = build(writes)(x, at)
    close(out, last, 0)
    close(dealt, x.transpose(1, 0, 2).reshape(60, 6), 0)
    close(sums, (at[:, None] == np.arange(5)[:, None]) @ x)


@func
def row_by_row(x: Tensor[(24, 40), "f32"], to: Tensor[(24,), "i32"]):
    out = tf.zeros_like(x)
    with Mesh(("cta",), layout=(3,), names=("b",)) as m:
        for r in range(8):
            out[to[m.b * 8 + r]] = x[m.b * 8 + r]
    return out


def test_a_loop_of_writes_at_offsets_from_data_is_one_launch(nvrtc):
    x, to, f = normal(24, 40), RNG.permutation(24).astype(np.int32), simulated(row_by_row)
    close(f(x, to)[to], x, 0)
    assert [launch.blocks for launch in f.counts.launches][1:] == [3]


def test_units_that_meet_in_different_trips_are_found():
    to = np.arange(24, dtype=np.int32)
    to[13] = 2
    with pytest.raises(tw.ExecutionError, match="overlaps that of another unit"):
        tw.interpret(row_by_row)(normal(24, 40), to)


def test_a_mesh_that_reads_its_sum_keeps_one_for_each_unit():
    @func
    def private(x: Tensor[(3, 4), "f32"], start: Tensor[(4,), "f32"]):
        out = tf.zeros_like(x)
        with Mesh(("cta",), layout=(3,), names=("b",)) as m:
            start[:2] += x[m.b, :2]
            out[m.b] = start
        return out

    x, start = normal(3, 4), normal(4)
    close(tw.interpret(private)(x, start), start + x * [1, 1, 0, 0])


def test_donated_rows_are_updated_in_place(nvrtc):
    @func
    def own(pool: Tensor[(1024, 32), "f32"], slots: Tensor[(4,), "i32"]):
        with Mesh(("cta",), layout=(4,), names=("b",)) as m:
            pool[slots[m.b]] = pool[slots[m.b]] * 2
        return pool

    @func
    def neighbours(pool: Tensor[(5, 32), "f32"]):
        with Mesh(("cta",), layout=(4,), names=("b",)) as m:
            pool[m.b + 1] = pool[m.b] * 2
        return pool

    pool, slots = normal(1024, 32), np.array([9, 1000, 0, 3], np.int32)
    doubled = pool * (1 + np.isin(np.arange(1024), slots))[:, None]
    for build in (tw.compile, simulated):
        shifted = build(neighbours, donate=["pool"])(pool[:5].copy())
        close(shifted[1:], 2 * pool[:4], 0)
        f = build(own, donate=["pool"])
        close(f(pool.copy(), slots), doubled, 0)
    assert f.counts.global_write_bytes == 4 * 32 * 4
    cost = tw.analyze(own, target="cpu", stage="scheduled", donate=["pool"]).to_dict()
    assert len(cost["kernels"]) == 1
