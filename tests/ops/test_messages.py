"""`tf.print`, and the values in a failed `assert`."""

import numpy as np
import pytest
from gpus import on_every_build
from op_harness import refused

import tilewright as tw
from tilewright import DimVar, Mesh, Tensor, frontend, func, ir, tf, tile

N = DimVar("n", 1, 64)
TEXT = '100% "%n" {x} \\ */ é ??/ tw_min a_ @'


@func
def plain(x: Tensor[(N, 2), "bf16"], big: Tensor[(), "u64"]):
    tf.print(TEXT, N, big, x.shape, N > 2)
    for i in range(2):
        tf.print("twice")
        tf.print("twice")
        if x[i, 0] > 1:
            tf.print(f"row {i:02d}: {x[i, 1]:+.2f}", x[i], x[i] > 2.75, x[:1])
    return x


@on_every_build
def test_lines_come_in_order_and_text_stays_text(build, capfd):
    build(plain)(np.array([[1, 0.5], [2.5, 3], [4, 5]], ir.DType.bf16.numpy), np.uint64(2**64 - 1))
    assert capfd.readouterr().out.splitlines() == [
        f"{TEXT} 3 {2**64 - 1} (3, 2) 1",
        *["twice"] * 4,
        "row 01: +3.00 [0]=2.5 0 ...",
        "row 01: +3.00 [1]=3 1 ...",
        "row 01: +3.00 ... ... [0, 0]=1",
        "row 01: +3.00 ... ... [0, 1]=0.5",
    ]


@func
def placed(x: Tensor[(2, 3), "f32"]):
    with Mesh(("cta", "thread"), layout=(2, 32), names=("row", "lane")) as m:
        for t in tile(3, 2):
            part = x[m.row, t] * 2
            tf.print(TEXT, t, part)
            x[m.row, t] = part
        own = tf.reshard(x, (2 @ m.row, 3), "smem")
        tf.print("block", tf.sum(own, 1))
        if m.lane == 5:
            tf.print("lane")
    tf.print("after")
    return x


@on_every_build
def test_each_unit_prints_its_own(build, capfd):
    x = np.arange(6, dtype="f4").reshape(2, 3)
    assert np.array_equal(build(placed)(x), 2 * x)
    lines = [
        f"[row={r}] {TEXT} {c // 2 * 2} [{c % 2}]={2 * v:g}" for (r, c), v in np.ndenumerate(x)
    ]
    lines += ["[row=0] block [0]=6", "[row=1] block [0]=24"]
    lines += ["[row=0, lane=5] lane", "[row=1, lane=5] lane"]
    *printed, last = capfd.readouterr().out.splitlines()
    assert sorted(printed) == sorted(lines) and last == "after"


@func
def guarded(x: Tensor[(3, N), "f32"], at: Tensor[(), "i64"]):
    assert at < N, f"{{row}} {at} of {N}, 100% in {x}"
    with Mesh(("cta",), layout=(3,), names=("row",)) as m:
        top = tf.amax(x[m.row])
        assert top < 10, f"unit {m.row} has {top} ({top:.1e})"
        x[m.row] = x[m.row] / top
    return x


@on_every_build
def test_a_failed_assert_shows_its_values(build):
    f, x = build(guarded), np.ones((3, 5), "f4")
    assert np.array_equal(f(x, np.int64(4)), x)
    with pytest.raises(tw.ExecutionError, match=r"failed: \{row\} 7 of 5, 100% in a f32 tensor"):
        f(x, np.int64(7))
    x[2, 3] = 12.25
    with pytest.raises(tw.ExecutionError, match=r"unit 2 has 12.25 \(1.2e\+01\)") as caught:
        f(x, np.int64(0))
    assert "top < 10" in caught.value.span.text


def test_the_values_of_an_assert_are_no_part_of_a_tuning_key():
    @func
    def f(x: Tensor[(N,), "f32"]):
        assert N < 9, f"size {N}"
        return x

    @func
    def g(x: Tensor[(N,), "f32"]):
        assert N < 9, "size n"
        return x

    one, two = (ir.print_function(frontend.trace(each), with_implied=False) for each in (f, g))
    assert one.replace("func f", "func g") == two


def test_refusals():
    refused("cannot have the format `>4`", _aligned, ((), "f32"))
    refused("at most 32 values", lambda x: tf.print(*[x + n for n in range(33)]), ((), "f32"))


@func
def _aligned(x):
    tf.print(f"{x:>4}")
    return x
