"""Scans and sorts under the simulator: in a tile, along a long axis, and in placed kernels."""

import numpy as np
import pytest
from gpus import A100, simulate
from op_harness import draw, program, same
from test_ranking import check_sorted, with_ties
from test_scans import affine, recurrence

from tilewright import DimVar, Mesh, Tensor, ceildiv, func, tf

H200 = "nvidia.h200_sxm"
SMALL_CHIP = f'version = 1\nname = "small"\nextends = "{A100}"\n[chip]\nunits = 2\n'


@pytest.mark.parametrize(
    ("target", "shape", "axis", "reverse", "launches"),
    [(A100, (1, 8300), 1, False, 3), (H200, (300, 5), 0, True, 1)],
)
def test_a_scan_along_many_tiles(target, shape, axis, reverse, launches):
    def body(a, x):
        return tf.scan(affine, (a, x), axis, reverse)[1]

    f = simulate(program(body, (shape, "i32"), (shape, "i32")), target)
    a, x = draw("i32", *shape) | 1, draw("i32", *shape, seed=1)
    same(f(a, x), recurrence(a, x, axis, reverse)[1])
    assert len(f.kernels) == launches


@pytest.mark.parametrize(("target", "dtype", "k"), [(A100, "f32", 4200), (H200, "u64", 3)])
def test_a_long_row_is_sorted_in_runs_that_one_launch_merges(target, dtype, k):
    f = simulate(program(lambda x: tf.topk(x, k), ((1, 4200), dtype)), target)
    x = np.where(draw("bool", 1, 4200), with_ties(dtype, 1, 4200), draw(dtype, 1, 4200))
    check_sorted(f(x), x, 1, True, k)
    assert len(f.kernels) == 2


def test_many_long_rows_are_filtered_first(tmp_path):
    (small := tmp_path / "small.toml").write_text(SMALL_CHIP)
    f = simulate(program(lambda x: tf.topk(x, 3, largest=False), ((2, 4130), "f16")), str(small))
    x = np.stack([np.full(4130, np.nan, "f2"), -np.sort(draw("f16", 4130))])
    x[0, -1] = np.inf
    check_sorted(f(x), x, 1, False, 3)
    assert f.kernels[0].summary == "minima"


def test_rows_that_are_split_over_blocks_stay_there():
    @func
    def split(x: Tensor[(8, 20), "f32"]):
        with Mesh(("cta",), (4,), ("block",)) as g:
            best, _ = tf.topk(tf.reshard(x, (8 @ g.block, 20), "smem"), 4)
            return tf.reshard(tf.scan(affine, (best, best))[1], (8, 4), "gmem")

    f, x = simulate(split), draw("f32", 8, 20)
    best = -np.sort(-x)[:, :4]
    same(f(x), recurrence(best, best, 1)[1], 1e-5)
    assert [kernel.blocks for kernel in f.kernels] == [4]


def test_clipped_tiles_of_a_placed_kernel():
    n = DimVar("n", 1, 99)

    @func
    def placed(x: Tensor[(n, 3), "f16"]):
        values, places = tf.empty(Tensor[(n, 3), "f16"]), tf.empty(Tensor[(n, 3), "i64"])
        with Mesh(("cta",), (ceildiv(n, 40),), ("block",)) as g:
            top = g.block * 40
            ordered, order = tf.sort(x[top : top + 40], 0)
            values[top : top + 40] = ordered
            places[top : top + 40] = tf.scan(lambda a, b: a + b, order, 0, reverse=True)
        return values, places

    f, x = simulate(placed, H200), with_ties("f16", 3, 57).T.copy()
    values, places = f(x)
    assert len(f.counts.launches) == 1
    for part in (slice(40), slice(40, 57)):
        order = -np.diff(places[part], axis=0, append=0)
        check_sorted((values[part], order), x[part], 0, False)
