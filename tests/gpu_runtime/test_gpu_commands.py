"""`compile` and the commands, with a GPU for a target."""

from pathlib import Path

import numpy as np
import pytest
from commands import LINEAR, tilewright, write_program
from device_arrays import Packed, on_device
from numpy.testing import assert_array_equal

import tilewright as tw
from tilewright.backends.cuda.runtime.api import has_gpu

pytestmark = pytest.mark.usefixtures("scratch")

A100 = ("--target", "nvidia.a100_sxm")
X = np.arange(72, dtype="f4").reshape(3, 24) % 7
W = np.arange(960, dtype="f4").reshape(24, 40) % 5
TWICE = 'def twice(x: Tensor[(N, 64), "f32"]):\n    return x + x'


def test_check_prints_what_the_simulator_counted():
    words = ("check", write_program(TWICE), "--dim", "n=50", "--simulate", *A100)
    status, out, _ = tilewright(*words)
    assert status == 0
    assert all(word in out for word in ("simulated for nvidia.a100_sxm", "12,800", "conflicts"))
    (run,) = tilewright(*words, "--json").json()["runs"]
    total = run["simulated"]["total"]
    assert (total["global_read_bytes"], total["global_write_sectors"]) == (12_800, 400)


def test_run_with_a_target_file():
    Path("small.toml").write_text('version = 1\nextends = "nvidia.l40s"\n[smem]\nbytes = 49152\n')
    np.savez("in.npz", x=X, w=W)
    words = ("-i", "in.npz", "-o", "y.npy", "--target", "small.toml", "--simulate", "--json")
    report = tilewright("run", write_program(LINEAR), *words).json()
    assert_array_equal(np.load("y.npy"), X @ W + 1, strict=True)
    assert report["simulated"]["total"]["global_write_bytes"] >= 3 * 40 * 4


def test_emit_gives_each_form():
    source = write_program(TWICE)
    f = tw.compile(tw.load(source), "nvidia.a100_sxm")
    name = f.kernels[0].name
    assert tilewright("emit", source, *A100).out == f.source
    for form, words in {
        "plan": f"{name}<<<",
        "ptx": ".entry twice_map_k0",
        "resources": "spills     none",
    }.items():
        assert words in tilewright("emit", source, *A100, "--format", form).out
    assert tilewright("emit", source, *A100, "-o", "twice.cubin") == (0, "", "")
    assert Path("twice.cubin").read_bytes() == f._binary.cubin
    report = tilewright("emit", source, *A100, "--json").json()
    assert (report["cuda"], report["architecture"]) == (f.source, "sm_80")
    assert 0 < report["kernels"][0]["registers"] < 256
    passes = tilewright("emit", source, *A100, "--passes").out.split()
    assert "# after " + passes[-1] in tilewright("emit", source, *A100, "--after", "all").out


def test_dispatches_say_what_they_hold_and_why_they_end():
    source = write_program(
        'def f(x: Tensor[(64, 64), "f16"]):\n    return tf.sum(tf.exp(x @ x).T @ x @ x, 1)'
    )
    lines = tilewright("emit", source, *A100, "--dispatches").out.splitlines()
    kernels = tw.compile(tw.load(source), "nvidia.a100_sxm").kernels
    assert lines[0] == f"{len(kernels)} dispatches"
    assert lines[1].startswith("1. f.matmul at ") and lines[1].endswith("matmul, exp")
    assert lines[2].startswith("   stored because a matmul reads it")


def test_the_analyzer_takes_the_present_gpu(mock):
    source = write_program(TWICE)
    report = tilewright("analyze", source, "--dim", "n=50", "--target", "cuda", "--json").json()
    assert (report["target"], report["target_description"]) == ("cuda", "NVIDIA A100-SXM4-80GB")
    assert report["totals"] == tw.analyze(tw.load(source), {"n": 50}, "cuda").totals
    assert "the driver" in tilewright("targets", "cuda").out


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("emit --format ptx", 2, "is for a GPU"),
        ("emit -o old.ptx", 2, "is for a GPU"),
        ("emit --target nvidia.l40s --format cubin", 2, "not text"),
        ("emit --target nvidia.l40s --format ptx --passes", 2, "not the IR"),
        ("emit --target nvidia.l40s --isa avx2", 2, "--isa is for the target `cpu`"),
        ("emit --target nvidia.h20 -o old.ptx", 1, "did you mean"),
        ("check --target cpu --simulate", 2, "only code for a GPU"),
        ("run --simulate --interpret", 2, "--interpret"),
        ("bench --simulate", 2, "no time"),
    ],
)
def test_options_that_do_not_go_together(words, status, message):
    Path("old.ptx").write_text("old")
    outcome = tilewright(*words.split(), write_program(TWICE), "--dim", "n=2")
    assert (outcome.status, message in outcome.err) == (status, True)
    assert Path("old.ptx").read_text() == "old"


@pytest.mark.parametrize("command", ["check", "run", "bench"])
@pytest.mark.parametrize("target", ["cuda", "nvidia.h200_sxm"])
def test_with_no_gpu(command, target):
    if has_gpu():
        pytest.skip("needs a machine with no GPU")
    status, _, err = tilewright(command, write_program(TWICE), "--dim", "n=2", "--target", target)
    assert (status, "there is no GPU" in err, "--simulate" in err) == (1, True, True)


def test_check_and_bench_on_the_present_gpu(mock):
    words = (write_program(TWICE), "--dim", "n=50", "--target", "cuda")
    assert tilewright("check", *words).status == 0
    report = tilewright("bench", *words, "--seconds", "0", "--json").json()
    (run,) = report["runs"]
    assert report["gpu"] == "NVIDIA A100-SXM4-80GB"
    assert (run["median_ns"], run["bytes"], run["bound_by"]) == (250_000, 25_600, "memory")
    assert "L2 cache flushed" in tilewright("bench", *words, "--seconds", "0").out


def test_a_profile_has_the_time_between_each_launchs_events(mock, monkeypatch):
    monkeypatch.setattr("tilewright.backends.cuda.runtime.timing._LAUNCHES_A_FLUSH", 100)
    body = TWICE.replace(
        "return x + x", "for _ in range(3):\n        x = x + tf.sum(x, 0)\n    return x"
    )
    words = (write_program(body), "--dim", "n=50", "--target", "cuda", "--seconds", "0", "--json")
    (run,) = tilewright("profile", *words).json()["runs"]
    assert 3 in [kernel["launches"] for kernel in run["kernels"]]
    assert all(k["measured_ns"] == 250_000 * k["launches"] for k in run["kernels"])


def test_weights_may_be_on_the_device_already(mock):
    w = Packed(on_device(mock, W.T.copy()).T)
    f = tw.compile(tw.load(write_program(LINEAR)), "cuda", weights={"w": w})
    w.host[:] = 0
    assert_array_equal(f(Packed(on_device(mock, X))).host, X @ W + 1)


def test_the_manuals_example_runs():
    page = (Path(__file__).parents[2] / "docs" / "gpu.md").read_text("utf-8")
    scope = {}
    exec(page.split("```python")[1].split("```")[0], scope)
    documented = page.split("### Counts")[1].split("\n## ")[0]
    assert all(f"`{name}`" in documented for name in scope["f"].counts.to_dict()["total"])
