"""The scheduled stage, against the simulator's counts and against figures found by hand."""

import json
import os

import numpy as np
import pytest
from commands import tilewright
from gpus import A100, simulate
from pricing import EXAMPLES, H200, program, spans
from programs import normal
from random_graphs import random_graph

import tilewright as tw
from tilewright import frontend

CAUSAL = (
    'tf.softmax(tf.where(tf.arange(300)[:, None] >= tf.arange(300), tf.matmul(x, y, b_layout="NK"),'
    ' float("-inf"))) @ y'
)
PLAIN = {
    "a chain with a bias": ("tf.silu(x * 2.0 + y)", "f32", (37, 100), (100,)),
    "a tile smaller than its block": ("x + y", "f16", (5,), (1,)),
    "a softmax": ("tf.softmax(x) * y", "f32", (9, 1000), (9, 1)),
    "a row too long to hold": ("tf.rms_norm(x, y)", "bf16", (2, 20_001), (20_001,)),
    "a matmul with an epilogue": ("tf.gelu(x @ y + y[0])", "f16", (150, 200), (200, 72)),
    "an unaligned matmul": ("x @ y", "bf16", (67, 131), (131, 45)),
    "a convolution": ("tf.conv2d(x, y, padding=1, stride=2)", "f32", (1, 3, 9, 11), (4, 3, 3, 3)),
    "causal attention": (CAUSAL, "f16", (2, 300, 64), (2, 300, 64)),
    "split keys": ("tf.softmax(x @ y.T) @ y", "f16", (3, 32), (1000, 32)),
}


def plain(folder, expression, dtype, x, y):
    params = f'x: Tensor[{x}, "{dtype}"], y: Tensor[{y}, "{dtype}"]'
    return program(folder, f"@func\ndef main({params}):\n    return {expression}\n")


def scheduled(source, target, dims=None, **options):
    return tw.analyze(source, dims, target, stage="scheduled", **options).to_dict()


def moved(report):
    return report["totals"]["gmem_read_bytes"], report["totals"]["gmem_write_bytes"]


def check_against_the_simulator(
    source, target, dims=None, arguments=None, precision="exact", **options
):
    types = [param.type for param in frontend.trace(source, dims).body.params]
    f = simulate(source, target, dims=dims, **options)
    f(*arguments or (normal(*type.shape, dtype=type.dtype.numpy) for type in types))
    report = scheduled(source, target, dims, **options)
    assert moved(report) == (f.counts.global_read_bytes, f.counts.global_write_bytes)
    assert report["precision"] == precision
    assert report["totals"]["roofline_ns"] <= report["totals"]["predicted_ns"]
    return report, f


@pytest.mark.parametrize("name", PLAIN)
def test_its_bytes_are_those_that_the_kernels_move(tmp_path, name):
    report, f = check_against_the_simulator(plain(tmp_path, *PLAIN[name]), A100)
    assert sorted(k["name"] for k in report["kernels"]) == sorted(k.name for k in f.kernels)


def test_the_copy_engine_and_a_load_that_two_blocks_share(tmp_path):
    check_against_the_simulator(plain(tmp_path, *PLAIN["causal attention"]), H200)
    schedule = "tilewright schedule 1\nmatmul0.cluster = yes"
    target = tmp_path / "small.toml"
    target.write_text(f'version = 1\nextends = "{H200}"\n[chip]\nunits = 2\n')
    source = plain(tmp_path, "x @ y", "f16", (500, 128), (128, 512))
    (kernel,) = check_against_the_simulator(source, target, schedule=schedule)[0]["kernels"]
    assert any("clusters" in note for note in kernel["notes"])


@pytest.mark.parametrize(
    ("source", "dims"),
    [
        ("gemm_tiled.py:GemmSplit", {}),
        ("rmsnorm.py:PerCta", {"rows": 37}),
        ("rmsnorm_threads.py", {}),
        ("flash_decode.py", {"kv_len": 333}),
        ("layers.py", {"length": 333}),
    ],
)
def test_the_placed_examples(source, dims):
    check_against_the_simulator(tw.load(f"{EXAMPLES}/{source}"), A100, dims)


@pytest.mark.parametrize("seed", range(100, 100 + int(os.environ.get("TILEWRIGHT_TEST_SEEDS", 3))))
def test_random_graphs(tmp_path, seed):
    graph = random_graph(seed)
    check_against_the_simulator(graph.load(tmp_path), A100, graph.dims, graph.arguments)


def test_a_gather_reads_its_rows(tmp_path):
    text = """
    @func
    def main(table: Tensor[(1000, 64), "f32"], rows: Tensor[(7,), "i32"]):
        return tf.index_select(table, rows) + 1.0
    """
    source = program(tmp_path, text)
    arguments = [normal(1000, 64), np.arange(7, dtype="i4")]
    check_against_the_simulator(source, A100, None, arguments)
    assert 7 * 256 < moved(scheduled(source, "cpu"))[0] < 8 * 256


@pytest.mark.parametrize("target", ["cpu", H200])
def test_fused_ops_keep_their_flops_and_lose_their_traffic(tmp_path, target):
    source = plain(tmp_path, "tf.relu(x * y + x)", "f32", (64, 1024), (64, 1024))
    report, size = scheduled(source, target), 64 * 1024
    assert (report["stage"], report["totals"]["flops"]) == ("scheduled", 3 * size)
    assert moved(report) == (8 * size, 4 * size)
    assert report["totals"]["peak_bytes"] == {"gmem": 12 * size}
    assert (report["memory"]["workspace_bytes"], report["performance"]["launches"]) == (0, 1)
    written = tw.analyze(source, target=target).totals
    assert report["totals"]["predicted_ns"] < written["predicted_ns"]


@pytest.mark.parametrize("target", ["cpu", H200])
def test_what_one_dispatch_leaves_for_the_next_is_workspace(tmp_path, target):
    report = scheduled(plain(tmp_path, "(x @ y) @ y", "f32", (512, 512), (512, 512)), target)
    matrix = 4 * 512 * 512
    assert report["totals"]["flops"] == 4 * 512**3
    assert report["memory"]["workspace_bytes"] == matrix
    assert report["totals"]["peak_bytes"]["gmem"] == 4 * matrix
    assert [kernel["workspace_bytes"] for kernel in report["kernels"]] == [matrix, matrix]
    assert report["memory"]["distinct_read_bytes"] == 3 * matrix
    first, second = (s for s in spans(report["performance"]["timeline"]) if s["kind"] == "kernel")
    assert first["end_ns"] <= second["start_ns"]


@pytest.mark.parametrize("target", ["cpu", H200])
def test_attention_skips_masked_blocks_and_stores_no_scores(tmp_path, target):
    shape = (8, 8192, 64)
    source = plain(tmp_path, CAUSAL.replace("300", "8192"), "f16", shape, shape)
    report, products = scheduled(source, target), 4 * 8 * 8192**2 * 64
    done = sum(op["total"] for op in report["compute-cost"]["operations"] if op["unit"] == "matrix")
    assert 0.5 * products <= done <= 0.55 * products
    assert report["totals"]["peak_bytes"]["gmem"] < 8192**2
    assert (report["precision"], len(report["kernels"])) == ("exact", 1)


@pytest.mark.parametrize("target", ["cpu", A100])
def test_an_open_size_gives_formulas(tmp_path, target):
    report = scheduled(plain(tmp_path, "x * y + 1.0", "f32", "(N,)", "(N,)"), target)
    for n in (0, 5, 4096, 100_001):
        assert [eval(text, {"n": n}) for text in report["formulas"].values()] == [
            2 * n,
            8 * n,
            4 * n,
        ]


def test_the_command_lists_the_dispatches_and_draws_them(tmp_path):
    words = ["analyze", EXAMPLES / "flash_decode.py:FlashDecode.reference", "--dim", "kv_len=4096"]
    page, trace = tmp_path / "page.html", tmp_path / "trace.json"
    outcome = tilewright(*words, "--stage", "scheduled", "--html", page, "--perfetto", trace)
    assert outcome.status == 0
    assert "as scheduled" in outcome.out and "reduce_max" in outcome.out.partition("Dispatches")[2]
    assert "scheduled" in page.read_text() and json.loads(trace.read_text())["traceEvents"]
