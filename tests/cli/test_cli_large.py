"""Large sizes: `check` needs a small multiple of its arguments, and what cannot run is refused.

Set TILEWRIGHT_TEST_SEEDS to run more random programs.
"""

import os
import tracemalloc

import numpy as np
import pytest
from commands import tilewright, write_program
from programs import close
from random_graphs import random_graph
from random_ops import random_ops

import tilewright as tw
from tilewright import frontend, interp
from tilewright.checking import blockwise, compare, room
from tilewright.checking.jitter import jittered
from tilewright.checking.reference import Reference

pytestmark = pytest.mark.usefixtures("scratch")
SEEDS = range(int(os.environ.get("TILEWRIGHT_TEST_SEEDS", 20)))
ROWS = 'Tensor[(2, 1000, 8), "f32"]'
HELPER = "@func\ndef weigh(s):\n    return tf.softmax(s)\n"


def softmax(x):
    mass = np.exp(x - x.max(-1, keepdims=True))
    return mass / mass.sum(-1, keepdims=True)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blockwise, "BLOCK", 1 << 14)
    monkeypatch.setattr(compare, "CHUNK", 1 << 10)


def peak_bytes(call):
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("formula", "twin"),
    [
        (
            "tf.softmax(tf.where(tf.arange(1000)[:, None] >= tf.arange(1000), s, -1e9)) @ k",
            lambda s, k: softmax(np.where(np.tri(1000, dtype=bool), s, -1e9)) @ k,
        ),
        ("weigh(s) @ k", lambda s, k: softmax(s) @ k),
        ('tf.matmul(tf.softmax(s), k, a_layout="KM")', lambda s, k: softmax(s).swapaxes(1, 2) @ k),
        (
            "tf.sum(tf.exp(s - tf.reduce(s, (1,), kind='max')), 2)",
            lambda s, k: np.exp(s - s.max(1, keepdims=True)).sum(2),
        ),
        ("tf.mean(s * s)", lambda s, k: (s * s).mean()),
        ("tf.topk(s[:, :, 1:], 3)[0]", lambda s, k: -np.sort(-s[:, :, 1:])[..., :3]),
    ],
    ids=["causal", "callee", "transposed", "columns", "all", "topk"],
)
def test_scores_are_never_stored(small_blocks, formula, twin):
    body = f'def f(q: {ROWS}, k: {ROWS}):\n    s = tf.matmul(q, k, b_layout="NK")\n'
    function = frontend.trace(
        tw.load(write_program(f"{body}    return {formula}\n{HELPER}") + ":f")
    )
    reference, peak = peak_bytes(lambda: Reference(function, {}))
    assert peak < 2 * 1000 * 1000 * 4 / 5
    q, k = (x.astype("f8") for x in reference.arguments.values())
    close(reference.results[0], twin(q @ k.swapaxes(1, 2), k))


@pytest.mark.parametrize(("dtype", "most"), [("f32", 8), ("bf16", 10), ("i32", 6)])
def test_a_passing_and_a_failing_check_take_a_few_copies(small_blocks, dtype, most):
    source = write_program(f'def f(x: Tensor[(300000,), "{dtype}"]):\n    return x * 2 + 1\n')
    function = frontend.trace(tw.load(source))

    def check():
        reference = Reference(function, {})
        (expected,) = reference.results
        actual = expected.copy()
        assert reference.judge(0, actual, expected).passed
        actual[123_400:123_420] += 64
        actual[123_456] += 2**20
        return reference.judge(0, actual, expected), actual.nbytes

    (verdict, size), peak = peak_bytes(check)
    assert not verdict.passed and verdict.figures["mismatched"] == 21
    assert verdict.worst.at == (123_456,)
    assert peak < most * size


@pytest.mark.parametrize("make", [random_graph, random_ops])
@pytest.mark.parametrize("seed", SEEDS)
def test_blocks_give_the_whole_results(seed, make, tmp_path, monkeypatch):
    graph = make(seed)
    function = frontend.trace(graph.load(tmp_path), graph.dims)
    expected = interp.run(function, graph.arguments, {})
    largest = max(x.size for x in (*graph.arguments, *expected))
    rewriter = blockwise._Rewriter(largest // 9 + 16, None)
    monkeypatch.setattr(blockwise, "_BLOCKS_STORED", seed % 3)
    results = interp.run(rewriter.function(function), graph.arguments, {})
    for actual, wanted in zip(results, expected, strict=True):
        close(actual, wanted, graph.tolerance / 100)


def test_trials_agree_on_what_they_compute_twice(small_blocks):
    """Else rounding would seem to explain any count."""
    source = write_program(f"""
        def f(q: {ROWS}):
            s = tf.matmul(q, q, b_layout="NK")
            return tf.sum(tf.cast(s == tf.reduce(s, (2,), kind="max"), "i32"), 2)
    """)
    function = frontend.trace(tw.load(source))
    (counts,) = interp.run(jittered(function, 0), [*Reference(function, {}).arguments.values()], {})
    assert (counts == 1).all()


def test_figures_do_not_depend_on_the_chunks(monkeypatch):
    source = write_program('def f(x: Tensor[(70, 99), "f32"]):\n    return tf.tanh(x) * 3\n')
    tests = "rel_l2 --max 1 --fn cosine --min 0 --fn ulp --max 9 --fn nan_inf"

    def verdicts():
        runs = (tilewright("check", source, "--json", *w) for w in ([], ["--fn", *tests.split()]))
        return [test for run in runs for test in run.json()["runs"][0]["outputs"][0]["tests"]]

    whole = verdicts()
    monkeypatch.setattr(compare, "CHUNK", 100)
    for one, other in zip(whole, verdicts(), strict=True):
        assert one == other | {"figures": pytest.approx(other["figures"], rel=1e-12)}


@pytest.mark.parametrize("command", ["check", "run -i random", "bench", "tune --db tuned.db"])
@pytest.mark.parametrize(
    ("shape", "formula", "line", "message"),
    [
        ("(2**63 - 1,)", "x + 1", 4, "of memory, and this machine has"),
        ("(2**63 - 1, 2**63 - 1)", "x @ x", 4, "of memory, and this machine has"),
        ("(2**63 - 1, 0)", "x + 1", 4, "too large to run"),
        ("(4,)", 'x + tf.sum(tf.cast(tf.arange(2**63 - 1), "f32"))', 5, "too large to run"),
        ("(2**22,)", "x[:, None] * x", 5, "of memory, and this machine has"),
    ],
)
def test_what_cannot_run_is_refused(command, shape, formula, line, message):
    source = write_program(f'def f(x: Tensor[{shape}, "f32"]):\n    return {formula}\n')
    status, out, err = tilewright(*command.split(), source)
    assert (status, out) == (1, "")
    assert f"prog.py:{line}:" in err and message in err and "smaller sizes" in err


def test_a_check_needs_room_for_two_results(monkeypatch):
    source = write_program('def f(x: Tensor[(256,), "f32"]):\n    return -x\n')
    monkeypatch.setattr(room, "memory_bytes", lambda: 2500)
    assert tilewright("run", source, "-i", "random").status == 0
    assert "need 3 KiB of memory" in tilewright("check", source).err
