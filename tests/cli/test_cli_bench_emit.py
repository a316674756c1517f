"""`bench` and `emit`."""

from pathlib import Path

import numpy as np
import pytest
from commands import LINEAR, tilewright, write_program

import tilewright as tw
from tilewright.cli import bench
from tilewright.target import Figure, Target

pytestmark = pytest.mark.usefixtures("scratch")


def test_bench_counts_the_work_of_each_size():
    words = ("bench", write_program(LINEAR), "--dim", "n=3,50", "--seconds", "0")
    for n, run in zip((3, 50), tilewright(*words, "--json").json()["runs"], strict=True):
        assert run["flops"] == 2 * n * 24 * 40 + n * 40
        assert run["bytes"] == 4 * (n * 24 + 24 * 40 + n * 40)
        assert run["gflops_per_s"] == pytest.approx(run["flops"] / run["median_ns"], rel=0.01)
        assert run["gb_per_s"] == pytest.approx(run["bytes"] / run["median_ns"], rel=0.01)
    text = tilewright(*words).out
    assert all(text.count(word) == 2 for word in ("median", "GFLOP/s", "GB/s", "roofline"))


def test_samples_leave_out_the_warm_up():
    now, calls = 0.0, 0

    def call():
        nonlocal now, calls
        calls += 1
        now += 0.01 if calls == 1 else 1e-5

    samples, timed = bench.sample(call, 0.1, clock=lambda: now)
    assert samples == pytest.approx([1e-5] * len(samples))
    assert timed == pytest.approx(10_000, rel=0.01)


def test_the_roofline_follows_the_threads_and_the_cache():
    figures = {
        "chip.units": 4,
        "vector.f32": 100,
        "cache.bytes": 50,
        "cache.bandwidth": 25,
        "gmem.bandwidth": 10,
    }
    target = Target("toy", "", "cpu", {key: Figure(value, "") for key, value in figures.items()})
    assert bench.roofline(target, 200, 50, threads=8) == {"compute": 2, "cache": 2}
    assert bench.roofline(target, 200, 60, threads=1) == {"compute": 8, "memory": 6}


def test_emit_gives_the_code_that_runs():
    source = write_program(LINEAR)
    compiled = tw.compile(tw.load(source), weights={"w": np.ones((24, 40), "f4")})
    assert tilewright("emit", source, "-o", "linear.c") == (0, "", "")
    assert Path("linear.c").read_text() == compiled.source
    report = tilewright("emit", source, "--json").json()
    assert report["c"] == compiled.source
    assert [kernel["name"] for kernel in report["kernels"]] == [k.name for k in compiled.kernels]


def test_emit_shows_the_ir_beside_the_source():
    source = write_program(LINEAR)
    passes = tilewright("emit", source, "--passes").out.split()
    assert passes[:2] == ["frontend", "inline"] and passes[-1] == "form_kernels"
    every = tilewright("emit", source, "--after", "all").out
    headings = [line for line in every.splitlines() if line.startswith("# after ")]
    assert [line.split()[2].rstrip(":") for line in headings] == passes
    for name in (passes[0], passes[-1]):
        assert "# 5: return x @ w + 1.0" in tilewright("emit", source, "--after", name).out
    assert "return x @" not in tilewright("emit", source, "--after", "all", "--no-source").out


@pytest.mark.parametrize("isa", ["avx512", "avx2", "neon"])
def test_emit_needs_no_such_cpu(isa):
    source = write_program(LINEAR)
    status, out, _ = tilewright("emit", source, "--isa", isa)
    assert status == 0
    assert out != tilewright("emit", source, "--isa", "generic").out
