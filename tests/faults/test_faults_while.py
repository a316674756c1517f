"""`while`, `break` and `continue` do what Python's do, at the top level and in a mesh's units."""

import itertools

import numpy as np
import pytest
from gpus import A100, on_every_build, simulate
from programs import close, normal

import tilewright as tw
from tilewright import DimVar, Mesh, Tensor, frontend, func, tf, tile
from tilewright.checking import reference

N = DimVar("n", 0, 64)
Vector, Count = Tensor[(N,), "f32"], Tensor[(), "i32"]


def as_python(program, *arrays):
    """The function itself, run by Python on NumPy's arrays."""
    return program.definition.function(*(x.copy() for x in arrays))


@func
def jumps(x: Vector, n: Count):
    total, seen = x[:1] * 0, 0
    for i in range(len(x)):
        if x[i] < -1:
            continue
        if x[i] > 0:
            if i > n:
                break
            total = total + x[i]
        elif i % 3 == 0:
            continue
        seen += 1
    at = 0
    while at < len(x) and x[at] < 1:
        x[at] = x[at] * 2
        at += 1
    steps = 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    for limit in (1, 5, 9):
        if steps < limit:
            break
        seen += 100
    while True:
        last = steps % 4
        inner = last
        while inner > 0:
            inner -= 2
            seen += 1000
        if last == 0:
            break
        steps -= 1
    return total, seen, at, x, steps + last


def test_jumps_as_in_python(backend):
    f = backend(jumps)
    for size, n in ((0, 1), (9, 3), (23, 6), (5, 16)):
        arrays = normal(size), np.array(n, "i4")
        for ours, theirs in zip(f(*arrays), as_python(jumps, *arrays), strict=True):
            close(ours, theirs)


@func
def roots(x: Tensor[(5, 40), "f32"]):
    """Each unit takes as many of Newton's steps as its row needs."""
    out, steps = tf.empty((5, 40)), tf.zeros(Tensor[(5,), "i64"])
    with Mesh(("cta",), layout=(5,), names=("row",)) as m:
        square = x[m.row]
        root, count = square, 0
        while tf.amax(tf.abs(root * root - square) / square) > 1e-3:
            root, count = (root + square / root) / 2, count + 1
        out[m.row], steps[m.row] = root, count
    return out, steps


@on_every_build
def test_each_unit_runs_its_own_trips(build):
    x = np.linspace(1, 1.0005, 40, dtype="f4") * np.array([[1], [2], [100], [1e4], [1]], "f4")
    out, steps = build(roots)(x)
    close(out / np.sqrt(x), np.ones_like(x), 1e-3)
    for square, count in zip(x[:, -1], steps, strict=True):
        guesses = [*itertools.accumulate([square] * 20, lambda root, x: (root + x / root) / 2)]
        assert count == sum(abs(root * root / square - 1) > 1e-3 for root in guesses)


@func
def early_products(
    a: Tensor[(128, 200), "f16"], b: Tensor[(200, 64), "f16"], ends: Tensor[(2,), "i32"]
):
    out = tf.zeros((128, 64))
    with Mesh(("cta",), layout=(2,), names=("i",)) as m:
        rows, total = slice(m.i * 64, m.i * 64 + 64), tf.zeros((64, 64))
        for k in tile(200, 64):
            total += tf.matmul(a[rows, k], b[k], out_dtype="f32")
            if k >= ends[m.i]:
                break
        out[rows] = total
    return out


@on_every_build
def test_a_loop_of_products_ends_early(build):
    a, b = normal(128, 200, dtype="f2"), normal(200, 64, dtype="f2")
    out = build(early_products)(a, b, np.array([64, 999], "i4"))
    a[:64, 128:] = 0
    close(out, a.astype("f8") @ b, 1e-3)


@pytest.mark.parametrize("target", [A100, "nvidia.h200_sxm"])
def test_its_loads_run_ahead_and_land_before_it_ends(target):
    f = simulate(early_products, target)
    assert max(launch.kernel.stages for launch in f.kernels) > 1
    assert "tw_wait_for_copies<0>();" in f.source


@func
def together(x: Tensor[(4, 6), "f32"], y: Tensor[(8,), "f32"]):
    with Mesh(("cta",), layout=(4,), names=("row",)) as m:
        while tf.amax(x) > 1:  # all units take the same trips
            x[m.row] = x[m.row] / (2 + m.row)
    for i in range(8):  # which would replace all of `y`
        y[i] = 1.0
        if i == 2:
            break
    return x, y


@on_every_build
def test_units_loop_together_and_a_break_keeps_the_rest(build):
    x, y = build(together)(np.full((4, 6), 8, "f4"), np.zeros(8, "f4"))
    close(x[:, 0], 8 / np.arange(2, 6) ** 3)
    assert y.tolist() == [1, 1, 1, 0, 0, 0, 0, 0]


def test_a_constant_test_unrolls_and_may_change_shapes():
    @func
    def folded(x: Tensor[(16,), "f32"]):
        while len(x) > 1:
            x = x[::2] + x[1::2]
        return x

    assert tw.interpret(folded)(np.arange(16, dtype="f4")).tolist() == [120]


@func
def counted(x: Tensor[(1000,), "f32"]):
    i = 3
    while i <= 30:
        x = x * 2
        i += 3
    return x


@func
def bounded(x: Tensor[(1000,), "f32"]):
    i = 10
    while x[0] < 1 and i > 0:
        x = x * 2
        i = i - 1
    return x


@func
def unbounded(x: Tensor[(1000,), "f32"]):
    while x[0] < 1:
        x = x * 2
    return x


@pytest.mark.parametrize("stage", ["written", "scheduled"])
@pytest.mark.parametrize("target", ["cpu", "nvidia.h200_sxm"])
def test_trips_are_exact_or_a_stated_bound(stage, target):
    for program, trips, severities in (
        (counted, 10, []),
        (bounded, 10, ["note"]),
        (unbounded, 1, ["warning"]),
    ):
        report = tw.analyze(program, target=target, stage=stage).to_dict()
        assert report["totals"]["flops"] == 1000 * trips
        assert report["precision"] == {counted: "exact", bounded: "upper_bound"}.get(
            program, "estimate"
        )
        assert [x["severity"] for x in report["advice"] if x["kind"] == "bound"] == severities


def test_check_gives_up_on_random_inputs_that_never_end_a_loop(monkeypatch):
    @func
    def chase(following: Tensor[(8,), "i32"], at: Tensor[(), "i32"]):
        while at >= 0:
            at = following[at]
        return at

    monkeypatch.setattr(reference, "_PATIENCE", 20)
    with pytest.raises(tw.ExecutionError, match="not ended after 20 trips") as caught:
        reference.Reference(frontend.trace(chase), {})
    assert "--inputs" in str(caught.value)
    given = {"following": np.arange(-1, 7, dtype="i4"), "at": np.array(7, "i4")}
    monkeypatch.setattr(reference, "_PATIENCE", 2)
    assert reference.Reference(frontend.trace(chase), given).results == [-1]
