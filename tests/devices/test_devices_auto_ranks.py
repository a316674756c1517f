"""`shard="auto"` on real gloo ranks, against one device."""

import random
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import plain_programs as programs
import pytest
from cases import make_case
from commands import tilewright
from on_ranks import message
from programs import close, normal
from trials import _as_tuple, _compare

import tilewright as tw
from tilewright import DimVar, Tensor, frontend, func, models, tf
from tilewright.distributed.auto import prices
from tilewright.models.model import Model
from tilewright.target import Target

N = DimVar("n", 1, 4096)


def costly_work(ns):
    """Prices that make a small program worth splitting."""
    real = prices.Prices.op_ns
    return mock.patch.object(prices.Prices, "op_ns", lambda *args: [*map(ns, real(*args))])


def usual_programs(group, names):
    sent = {}
    cases = {
        "mlp": (programs.mlp(N, 10, 13), {}),
        "block": (programs.block(13, 5, 4, 23), {}),
        "experts": (programs.experts(3, 7, 5, 2, 6, 11), {}),
        "step": (programs.step(11, 10, 13), {"donate": ["up", "down"]}),
    }
    for name in names:
        plain, options = cases[name]
        types = [
            x.type for x in frontend.trace(plain, {"n": 11} if name == "mlp" else {}).body.params
        ]
        arrays = [normal(*x.shape, seed=at) / 2 for at, x in enumerate(types)]
        with costly_work(lambda ns: ns * 1e5):
            f = tw.compile(plain, devices=group, shard="auto", **options)
        expected = _as_tuple(tw.interpret(plain)(*arrays))
        for actual, wanted in zip(_as_tuple(f(*arrays)), expected, strict=True):
            close(actual, wanted, 2e-4)
        sent[name] = f.sent_bytes, f.placement
    return sent


@pytest.mark.parametrize("count", [2, 4])
def test_the_usual_programs(ranks, count):
    first, *others = ranks(count, usual_programs, ["mlp", "block", "experts", "step"])
    for name, (sent, placement) in first.items():
        assert sent and "@ " in placement and all(own[name][1] == placement for own in others)


def test_a_training_step_as_compiled_code(ranks):
    assert all(own["step"][0] for own in ranks(2, usual_programs, ["step"], native=True))


def loaded(group, path, x):
    with costly_work(lambda ns: ns * 1e5):
        f = tw.compile(tw.load(path), devices=group, shard="auto")
    return f(x), f.placement


def test_an_onnx_file_brings_its_weights(ranks, tmp_path):
    onnx = pytest.importorskip("onnx")
    weight, x, make = normal(8, 301), normal(1, 8), onnx.helper
    ends = [[make.make_tensor_value_info(name, 1, (1, n))] for name, n in (("x", 8), ("y", 301))]
    nodes, held = [make.make_node("MatMul", "xw", "y")], [onnx.numpy_helper.from_array(weight, "w")]
    onnx.save(make.make_model(make.make_graph(nodes, "net", *ends, held)), tmp_path / "net.onnx")
    for result, placement in ranks(2, loaded, str(tmp_path / "net.onnx"), x):
        close(result, x @ weight)
        assert "301 @ " in placement and placement.split("\n")[1].endswith("the body of net")
    given = (tmp_path / "net.onnx", "--devices", 2, "--shard", "auto")
    assert tilewright("check", *given).status == 0


def random_placements(group, seeds):
    """Random prices reach the strategies that real ones seldom choose."""
    warnings.simplefilter("ignore", tw.TilewrightWarning)
    sent = 0
    for seed in seeds:
        rng = random.Random(seed)
        with tempfile.TemporaryDirectory() as folder, np.errstate(all="ignore"):
            case = make_case(seed, Path(folder))
            expected = _as_tuple(tw.interpret(case.program)(*case.arguments))
            with costly_work(lambda _, rng=rng: rng.random() * 10 ** rng.randint(4, 7)):
                f = tw.compile(case.program, devices=group, shard="auto", dims=case.dims)
            for actual, wanted in zip(_as_tuple(f(*case.arguments)), expected, strict=True):
                _compare(f"seed {seed}", actual, wanted, max(case.tolerance, 1e-5), case.is_scaled)
        sent += f.sent_bytes
    return sent


def test_the_programs_of_the_fuzzer(ranks):
    assert all(ranks(3, random_placements, range(10)))


def tables(split):
    @func
    def tables(table: Tensor[(23, 3), "f32"], at: Tensor[(4,), "i32"], new: Tensor[(40, 3), "f32"]):
        rows, few = split(table, 0), new[:4]
        many = tf.arange(40) % 23
        return (
            rows[at],
            tf.take_along_axis(split(tf.transpose(table, (1, 0)), 1), at[:3, None], 1),
            split(tf.index_copy(rows, at, few), 0),
            split(tf.index_add(split(table, 1), at, few), 1),
            tf.index_add(table, split(many, 0), split(new, 0)),
            split(tf.repeat_interleave(split(new[:6], 0), 2, 0), 0),
        )

    return tables


def on_tables(group, *arrays):
    f = tw.compile(tables(programs.splitting(3)), devices=group)
    return f(*arrays)


@pytest.mark.parametrize("native", [False, True])
def test_tables_stay_on_their_shards(ranks, native):
    table, at, new = normal(23, 3), np.int32([22, 0, 8, 7]), normal(40, 3)
    copied, added, summed = table.copy(), table.copy(), table.copy()
    copied[at] = new[:4]
    np.add.at(added, at, new[:4])
    np.add.at(summed, np.arange(40) % 23, new)
    picked = table[at[:3], np.arange(3)][:, None]
    expected = table[at], picked, copied, added, summed, new[:6].repeat(2, 0)
    for results in ranks(3, on_tables, table, at, new, native=native):
        for actual, wanted in zip(results, expected, strict=True):
            close(actual, wanted)
    report = tw.analyze(tables(programs.splitting(3)), target="nvidia.h100_sxm").to_dict()
    assert {each["kind"] for each in report["devices"]["collectives"]} == {"all_reduce"}


def by_expert(group, *arrays):
    f = tw.compile(programs.picked(6, 5, 16, 19, split=programs.splitting(3)), devices=group)
    return f(*arrays), f.sent_bytes


def test_picked_experts_stay_on_their_devices(ranks):
    x, up, down = normal(6, 16), normal(5, 16, 19), normal(5, 19, 16)
    chosen = np.arange(12, dtype="i").reshape(6, 2) * 3 % 5
    inner = np.einsum("tw,tcwh->tch", x, up[chosen]).clip(0)
    for result, sent in ranks(3, by_expert, x, chosen, up, down):
        close(result, np.einsum("tch,tchw->tw", inner, down[chosen]), 2e-4)
        assert 0 < sent < up[0].nbytes * 2


def scaled_picks(group, *arrays):
    split = programs.splitting(2)

    @func
    def scaled(x: Tensor[(2, 3), "f32"], at: Tensor[(2, 2), "i32"], w: Tensor[(11, 4, 3), "f16"]):
        picks = tf.cast(split(w, 0)[at], "f32")
        product = tf.matmul(x[:, None, None], picks, b_layout="NK")
        moved = tf.transpose(tf.reshape(picks, (2, 2, 2, 2, 3)), (2, 3, 1, 0, 4))
        return product, moved * x, -picks[1:] / (1.0 / x[0]), tf.reshape(picks, (4, 4, 3)) * x[0]

    return tw.compile(scaled, devices=group)(*arrays)


@pytest.mark.parametrize("native", [False, True])
def test_an_infinity_never_meets_the_rows_of_another_device(ranks, native):
    x, at = np.float32([[np.inf, 1, 2], [3, 4, 5]]), np.int32([[0, 10], [7, 2]])
    w = normal(11, 4, 3).astype("e")
    w[[1, 5, 6]] = np.nan
    picks = w[at].astype("f")
    moved = picks.reshape(2, 2, 2, 2, 3).transpose(2, 3, 1, 0, 4)
    expected = (
        x[:, None, None] @ picks.swapaxes(2, 3),
        moved * x,
        -picks[1:] * x[0],
        picks.reshape(4, 4, 3) * x[0],
    )
    for results in ranks(2, scaled_picks, x, at, w, native=native):
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, wanted, 1e-5)


def picked_bits(group, *arrays):
    split = programs.splitting(2)

    @func
    def bits(table: Tensor[(9, 2), "f32"], at: Tensor[(2,), "i32"]):
        return tf.bitcast(split(table, 0)[at] + 1.0, "i16")

    return tw.compile(bits, devices=group)(*arrays)


def test_a_sum_is_finished_before_its_bits_are_read(ranks):
    table, at = normal(9, 2), np.int32([8, 1])
    for result in ranks(2, picked_bits, table, at):
        np.testing.assert_array_equal(result, (table[at] + 1).view(np.int16))


def bad_index(group, write):
    split = programs.splitting(2)

    @func
    def rows(table: Tensor[(9, 2), "f32"], at: Tensor[(1,), "i64"]):
        return (
            tf.index_copy(split(table, 0), at, tf.zeros((1, 2))) if write else split(table, 0)[at]
        )

    return message(tw.compile(rows, devices=group), normal(9, 2), np.int64([9]))


@pytest.mark.parametrize("write", [False, True])
def test_an_index_past_every_shard_is_an_error(ranks, write):
    for text in ranks(2, bad_index, write):
        assert "index 9 is out of range for an axis of 9 elements" in text


def fed_back(group):
    split = programs.splitting(2)

    @func
    def doubled(x: Tensor[(5, 2), "f32"]):
        return split(x, 0) * 2

    f = tw.compile(doubled, devices=group)
    (part,) = f.parts(np.arange(10, dtype="f").reshape(5, 2))
    return f(part), message(f, part._replace(index=(slice(1, 4), slice(0, 2))))


def test_a_shard_of_a_result_is_an_argument(ranks):
    for result, refusal in ranks(2, fed_back):
        close(result, np.arange(10).reshape(5, 2) * 4)
        assert "is given ((1, 4), (0, 2))" in refusal


def generated(group, checkpoint, prompts):
    with costly_work(lambda ns: ns * 1e4):
        model = Model(checkpoint, None, None, {"target": "cpu"}, group)
    seed = model._steps.agreed(7 + group.rank())
    heads = model._steps.types["cache"][0][3], model._steps.types["states"][0][2]
    return model.logits(prompts[1]), model.generate(prompts[:1], 2), seed, heads


def test_a_model_with_its_heads_split(ranks, tmp_path):
    import tiny_checkpoints

    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    theirs = tiny_checkpoints.write(tmp_path, "qwen3_5_moe_text", **layers)
    prompts = [tiny_checkpoints.IDS[:2], tiny_checkpoints.IDS[2:22]]
    checkpoint = models.checkpoint.read(str(tmp_path))._replace(tokenizer=None)
    outcomes = ranks(2, generated, checkpoint, prompts)
    for logits, replies, seed, heads in outcomes:
        close(logits, tiny_checkpoints.logits(theirs, prompts[1]), 3e-4)
        tiny_checkpoints.assert_greedy(theirs, prompts[:1], replies, 2)
        assert seed == 7 and heads == (1, 2)


def too_large(group):
    with mock.patch.object(Target, "capacity", lambda *_: 1 << 20):
        return message(tw.compile, programs.mlp(1, 1024, 1024), devices=group, shard="auto")


def test_a_program_that_fits_no_placement_is_refused(ranks):
    for text in ranks(2, too_large):
        assert "fits no placement on 2 devices" in text and "3.01 MiB more" in text
