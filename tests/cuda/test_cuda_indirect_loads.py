"""Loads through an index get the pipelines that other loads get."""

import numpy as np
import pytest
from gpus import scheduled
from lowering import code_of, workload_of
from programs import close, normal
from test_cuda_hopper import H200, each_schedule, uses

import tilewright as tw
from tilewright import Mesh, Tensor, func, tf, tile

A100 = "nvidia.a100_sxm"
Pool, Square = Tensor[(576, 64), "f16"], Tensor[(64, 64), "f16"]
POOL, W = normal(576, 64, dtype=np.float16), normal(64, 64, dtype=np.float16)


def summed(pick, dtype="i32"):
    """Each of two blocks sums the products of `counts[b]` tiles that `pick` chooses."""
    table, pair = Tensor[(2, 256), dtype], Tensor[(2,), "i32"]

    @func
    def summed(x: Pool, w: Square, i: table, counts: pair):
        with Mesh(("cta",), (2,), ("b",)) as m:
            right = tf.reshard(w, "smem")
            total = tf.zeros(Tensor[(64, 64), "f32", "rmem"])
            for p in range(counts[m.b]):
                total += tf.matmul(tf.reshard(pick(x, i[m.b], p), "smem"), right, out_dtype="f32")
            return tf.insert_slice(tf.empty((2, 64, 64)), total, (m.b, 0, 0))

    return summed


def pages(x):
    return tf.reshape(x, (9, 64, 64))


def window(x, start):
    return x[start : start + 64]


def positions(p):
    return tf.arange(64, p * 64, dtype="i32")


BY_TMA = {
    "page": lambda x, i, p: pages(x)[i[p]],
    "computed": lambda x, i, p: pages(x)[i[p] % 9],
    "chained": lambda x, i, p: pages(x)[i[i[p]]],
    "window": lambda x, i, p: window(x, i[p] * 8),
}
BY_ROW = {
    "rows": lambda x, i, p: x[window(i, p * 64)],
    "small pages": lambda x, i, p: x[i[positions(p) // 16] * 16 + positions(p) % 16],
    "merged pages": lambda x, i, p: tf.reshape(
        tf.reshape(x, (36, 16, 64))[i[tf.arange(4, p * 4)]], (64, 64)
    ),
}


@pytest.mark.parametrize("name", BY_TMA | BY_ROW)
def test_each_spelling_gets_the_stages(name):
    program, schedule = summed((BY_TMA | BY_ROW)[name]), "tilewright schedule 1\nmesh0.stages = 5"
    for target in (A100, H200):
        code = code_of(workload_of(program, target), schedule)
        assert [kernel.stages for kernel in code.kernels] == [5]
        assert ("tw_load_box" in code.source) == (target == H200 and name in BY_TMA)


@pytest.mark.parametrize(
    ("name", "target", "dtype"),
    [
        ("chained", A100, "i64"),
        ("window", H200, "i32"),
        ("rows", H200, "i32"),
        ("merged pages", A100, "i32"),
    ],
)
def test_results_and_failures(name, target, dtype):
    pick = (BY_TMA | BY_ROW)[name]
    program, counts = summed(pick, dtype), np.array([4, 0], np.int32)
    f, i = scheduled(program, target), np.random.default_rng(0).integers(0, 9, (2, 256))
    i = i.astype(np.int64 if dtype == "i64" else np.int32)
    rows = {
        "chained": i[0, i[0, :4], None] * 64 + np.arange(64),
        "window": i[0, :4, None] * 8 + np.arange(64),
        "rows": i[0].reshape(4, 64),
        "merged pages": (i[0, :16, None] * 16 + np.arange(16)).reshape(4, 64),
    }
    i[1] = -7  # no trip reads these
    for actual in each_schedule(f, POOL, W, i, counts):
        close(actual, [POOL[rows[name]].astype(float).sum(0) @ W, np.zeros((64, 64))], 1e-3)
    assert uses(f, "cp.async.bulk.tensor" if name == "window" else "cp.async.wait_group")
    with pytest.raises(tw.ExecutionError) as expected:
        tw.interpret(program)(POOL, W, i, np.array([4, 1], np.int32))
    with pytest.raises(tw.ExecutionError) as actual:
        f(POOL, W, i, np.array([4, 1], np.int32))
    assert actual.value.message == expected.value.message


def test_rows_that_every_trip_gathers_are_read_once():
    @func
    def routed(x: Tensor[(90, 200), "f16"], w: Tensor[(200, 32), "f16"], i: Tensor[(50,), "i32"]):
        with Mesh(("cta",), (2,), ("b",)) as m:
            rows, total = i[m.b * 32 : m.b * 32 + 32], tf.zeros(Tensor[(32, 32), "f32", "rmem"])
            for k in tile(200, 64):
                left, right = tf.reshard(x[rows, k], "smem"), tf.reshard(w[k], "smem")
                total += tf.matmul(left, right, out_dtype="f32")
            return tf.insert_slice(tf.empty((50, 32)), total, (m.b * 32, 0))

    f, i = scheduled(routed, A100), np.arange(89, 39, -1, dtype=np.int32)
    x, w = normal(90, 200, dtype=np.float16), normal(200, 32, dtype=np.float16)
    close(f(x, w, i), x[i].astype(float) @ w, 1e-3)
    assert f.kernels[0].kernel.stages > 1 and "tw_fail(" not in f.source.rpartition("TW_ROLLED")[2]


def test_a_sum_of_picked_rows_reads_along_them():
    @func
    def bags(x: Pool, picks: Tensor[(70, 6), "i32"], shares: Tensor[(70, 6), "f16"]):
        return tf.sum(x[picks] * shares[:, :, None], 1)

    picks = np.random.default_rng(0).integers(0, 576, (70, 6), np.int32)
    shares = normal(70, 6, dtype=np.float16)
    f = tw.compile(bags, target=A100, simulate=True)
    close(f(POOL, picks, shares), np.einsum("bkd,bk->bd", POOL[picks].astype(float), shares), 4e-3)
    assert 32 * f.counts.global_read_sectors < 2 * 70 * 6 * POOL[0].nbytes
