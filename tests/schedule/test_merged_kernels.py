"""Memory-bound programs become one kernel, with NumPy's values, on both back ends."""

from pathlib import Path

import numpy as np
import pytest
from commands import tilewright
from gpus import A100, simulate
from lowering import generated
from programs import normal
from random_rows import random_rows

import tilewright as tw
from tilewright import DimVar, Tensor, func, tf

EXAMPLES = Path(__file__).parents[2] / "examples"
H200 = "nvidia.h200_sxm"
T, N = DimVar("t", 0, 1 << 20), DimVar("n", 0, 1 << 20)
Matrix = Tensor[(T, N), "f32"]
ROWS, IMAGES = {"t": 16384, "n": 4096}, {"b": 64, "h": 32, "t": 56}
BF16 = tw.DType.bf16.numpy
on_both = pytest.mark.parametrize("build", [tw.compile, simulate], ids=["cpu", "cuda"])


def example(name):
    is_plain = name in ("add_rms_norm", "gate_and_quantize", "layer_norm_backward")
    return tw.load(f"{EXAMPLES / ('plain_kernels.py' if is_plain else 'row_kernels.py')}:{name}")


def assert_close(actual, expected, tolerance=1e-4):
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_allclose(one.astype(float), other, tolerance, tolerance)


@pytest.mark.parametrize(
    ("name", "dims", "launches"),
    [
        ("add_rms_norm", ROWS, 1),
        ("gate_and_quantize", ROWS, 1),
        ("layer_norm_backward", ROWS, 2),
        ("softmax_backward", ROWS, 1),
        ("batch_norm_backward", IMAGES, 1),
        ("bias_gelu_backward", ROWS, 2),
        ("swiglu_backward", ROWS, 1),
        ("dropout_add_norm", ROWS, 1),
        ("norm_and_rope", {"t": 4096, "h": 32}, 1),
        ("group_norm_silu", IMAGES, 1),
        ("adamw", ROWS, 1),
        ("loss_and_gradient", ROWS, 2),
        ("discounted_sums", ROWS, 1),
    ],
)
def test_no_large_temporary_is_left(name, dims, launches):
    program = example(name)
    for code in (generated(program), generated(program, H200, dims)):
        written = {buffer for launch in code.launches[:1] for buffer in launch.written}
        assert launches == 2 or written <= {*code.program.arguments}
    assert len(code.launches) == launches
    assert sum(slot.bytes for slot in code.program.frame.slots) < 20e6


def layer_norm_backward(dy, x, gain):
    dy, x, gain = (array.astype(float) for array in (dy, x, gain))
    scale = 1 / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    normed, g = (x - x.mean(1, keepdims=True)) * scale, dy * gain
    dx = (g - g.mean(1, keepdims=True) - normed * (g * normed).mean(1, keepdims=True)) * scale
    return dx, (dy * normed).sum(0), dy.sum(0)


@pytest.mark.parametrize(
    ("target", "dims", "shapes"),
    [
        (None, None, [(1, 5), (301, 77), (2100, 33)]),
        (H200, {"n": 200}, [(3, 200), (301, 200)]),
        (A100, {"t": 450, "n": 2056}, [(450, 2056)]),
        (A100, {"t": 5, "n": 9001}, [(5, 9001)]),  # too long for a block to sum down its columns
    ],
)
def test_sums_down_columns_beside_work_along_rows(target, dims, shapes):
    program = example("layer_norm_backward")
    f = simulate(program, target, dims=dims) if target else tw.compile(program)
    for rows, width in shapes:
        dy, x, gain = (normal(*s, seed=at) for at, s in enumerate([(rows, width)] * 2 + [(width,)]))
        arguments = [array.astype(BF16) for array in (dy, x + 3, gain)]
        actual, expected = f(*arguments), layer_norm_backward(*arguments)
        assert_close(actual[:1], expected[:1], 1e-2)
        assert_close(actual[1:], expected[1:], 1e-3)


def test_a_centred_copy_is_recomputed_where_rows_are_too_long():
    code = generated(example("layer_norm_backward"), H200, {"t": 4096, "n": 32768})
    assert sum(slot.bytes for slot in code.program.frame.slots) < 1e6


@func
def margins(x: Matrix):
    shifted = x - tf.sum(x, 1, True)
    return tf.sum(x, 1), tf.amax(shifted, 0), tf.sum(shifted, 0)


def test_no_rows_no_columns_and_any_number_of_threads():
    one, three = (tw.compile(margins, threads=threads) for threads in (1, 3))
    for shape in (0, 9), (9, 0), (3000, 50):
        x = normal(*shape)
        shifted = x - x.sum(1, keepdims=True, dtype=float)
        assert_close(one(x), (x.sum(1), shifted.max(0, initial=-np.inf), shifted.sum(0)), 2e-3)
        for pair in zip(one(x), three(x), strict=True):
            np.testing.assert_array_equal(*pair)


@on_both
def test_a_step_in_place_reads_each_element_before_it_writes_it(build):
    Vector = Tensor[(1003,), "f32"]

    @func
    def step(weight: Vector, speed: Vector, last: Vector):
        faster = 0.5 * speed + last
        return weight - faster - speed, faster, weight

    w, v, g = (normal(1003, seed=seed) for seed in range(3))
    f = build(step, donate=("weight", "speed", "last"))
    assert_close(f(w.copy(), v.copy(), g.copy()), (w - 1.5 * v - g, 0.5 * v + g, w))
    donated = generated(example("adamw"), H200, ROWS, donate=("weight", "mean", "power"))
    assert len(donated.launches) == 1


@on_both
def test_through_groups_halves_and_a_reversed_scan(build):
    @func
    def mixed(x: Tensor[(7, 120), "f32"], y: Tensor[(5, 77), "f32"]):
        groups = tf.reshape(x * 2, (7, 3, 40))
        groups = groups - tf.mean(groups, 2, True)
        turned = groups + tf.concat([-groups[:, :, 20:], groups[:, :, :20]], 2)
        return tf.reshape(turned, (7, 120)), tf.scan(tf.add, y * y, 1, reverse=True) - y

    x, y = normal(7, 120), normal(5, 77, seed=1)
    groups = 2 * x.reshape(7, 3, 40)
    groups -= groups.mean(2, keepdims=True)
    turned = groups + np.concatenate([-groups[:, :, 20:], groups[:, :, :20]], 2)
    sums = np.cumsum((y * y)[:, ::-1], 1)[:, ::-1]
    assert_close(build(mixed)(x, y), (turned.reshape(7, 120), sums - y))
    assert len(generated(mixed).launches) == len(generated(mixed, A100).launches) == 2


@on_both
def test_a_few_long_rows_are_spread_pass_by_pass(build):
    @func
    def normed(x: Tensor[(2, 150_001), "f32"], gain: Tensor[(150_001,), "f32"]):
        scaled = x * gain
        return tf.softmax(scaled), scaled, tf.amax(scaled, 1)

    x, gain = normal(2, 150_001) * 1e5, normal(150_001, seed=1) * 1e5
    scaled = x * gain  # a product that one pass fused into `scaled - max` would overflow `exp`
    expected = (scaled == scaled.max(1, keepdims=True), scaled, scaled.max(1))
    assert_close(build(normed)(x, gain), expected)
    assert generated(normed, A100).launches[0].blocks > 64


@on_both
def test_pairs_and_picks_of_a_normalized_row(build):
    @func
    def turned(x: Tensor[(9, 36), "f16"], labels: Tensor[(9, 1), "i64"]):
        logs = tf.log_softmax(tf.cast(x, "f32"))
        pairs = tf.stack([x[:, 1::2] - x[:, ::2], x[:, ::2]], 2)
        return tf.take_along_axis(logs, labels), pairs

    x, labels = normal(9, 36).astype(np.float16), np.arange(0, 36, 4)[:, None]
    logs = x - np.log(np.exp(x.astype(float)).sum(1, keepdims=True))
    pairs = np.stack([x[:, 1::2] - x[:, ::2], x[:, ::2]], 2)
    f = build(turned)
    assert_close(f(x, labels), (np.take_along_axis(logs, labels, 1), pairs))
    assert sum(slot.bytes for slot in generated(turned).program.frame.slots) <= 2 * 9 * 4
    with pytest.raises(tw.TilewrightError, match="36"):
        f(x, labels + 4)


@on_both
def test_reductions_before_and_after_a_scan(build):
    @func
    def nucleus(logits: Tensor[(5, 1101), "f32"]):
        shares = tf.softmax(logits)
        kept = shares * tf.relu(0.9 - tf.cumsum(shares))
        return kept / tf.sum(kept, 1, True), tf.amax(kept, 1)

    logits = normal(5, 1101)
    shares = np.exp(logits.astype(float)) / np.exp(logits).sum(1, keepdims=True)
    kept = shares * np.maximum(0, 0.9 - shares.cumsum(1))
    expected = kept / kept.sum(1, keepdims=True), kept.max(1)
    assert_close(build(nucleus)(logits), expected, 1e-6)
    assert len(generated(nucleus).launches) == len(generated(nucleus, A100).launches) == 1


def test_two_tensors_are_interleaved_by_one_kernel():
    @func
    def woven(a: Tensor[(40, 70), "f16"], b: Tensor[(40, 70), "f16"]):
        return tf.stack([a, -b], 2)

    a, b = (normal(40, 70, seed=seed, dtype=np.float16) for seed in (0, 1))
    for f in (tw.compile(woven), simulate(woven)):
        np.testing.assert_array_equal(f(a, b), np.stack([a, -b], 2))
    assert len(f.counts.launches) == len(generated(woven).launches) == 1


def test_a_refusal_keeps_its_reason(tmp_path):
    (source := tmp_path / "model.py").write_text(
        "from tilewright import Tensor, func, tf\n@func\n"
        'def twice(x: Tensor[(512, 512), "f32"]):\n'
        "    return tf.cumsum(tf.cumsum(x, 0), 1)\n"
    )
    reason = "because a scan's kernel takes no second scan, and no gather"
    assert reason in tilewright("emit", source, "--dispatches").out
    advice = tw.analyze(tw.load(source), target=H200, stage="scheduled").to_dict()["advice"]
    (note,) = (item for item in advice if item["kind"] == "stored")
    assert (note["line"], note["message"].endswith(reason)) == (4, True)


def test_an_index_that_one_kernel_makes_and_gathers_at():
    @func
    def picks(x: Tensor[(6, 5), "f32"], at: Tensor[(6, 1), "i32"]):
        places = tf.clamp(at * 2, 0, 4)
        return tf.take_along_axis(x, places), tf.take_along_axis(x, 4 - places), places

    x, at = normal(6, 5), np.array([[0], [1], [2], [3], [-1], [1]], np.int32)
    places = np.clip(at * 2, 0, 4)
    expected = np.take_along_axis(x, places, 1), np.take_along_axis(x, 4 - places, 1), places
    assert_close(tw.compile(picks)(x, at), expected)


@pytest.mark.parametrize("seed", range(6))
def test_random_programs(seed, tmp_path):
    graph = random_rows(seed)
    program = graph.load(tmp_path)
    graph.check(program, simulate(program, dims=graph.dims) if seed < 2 else tw.compile(program))


def test_the_largest_magnitude_of_no_parts_is_zero():
    @func
    def largest(x: Tensor[(DimVar("rows", 0, 300), DimVar("columns", 1, 1200)), "f32"]):
        return tf.reduce(x, (0, 1), True, kind="abs_max")

    assert tw.compile(largest, threads=2)(np.zeros((0, 8), np.float32)).tolist() == [[0]]
