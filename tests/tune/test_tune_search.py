"""Whole searches. None of these tests depends on which candidate is the fastest."""

import math
import random
import signal
import subprocess
import sys
import time
import xml.etree.ElementTree as ElementTree
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from commands import tilewright, write_program
from programs import close, normal
from sampling import matmul, space_of

import tilewright as tw
from tilewright import DimVar, Tensor, func, tf
from tilewright.backends.cpu.backend import CpuBackend
from tilewright.tuning import proposals
from tilewright.tuning.database import Database
from tilewright.tuning.lookup import task_of
from tilewright.tuning.records import Record

ENTRY = "int tw_entry(int64_t *raw) {"
SABOTAGE = {
    "wrong": "return 0;",
    "crashed": "__builtin_trap();",
    "timeout": "for (volatile int spin = 1; spin;) {}",
    "failed": "not C",
}
SCALE = """
def scale(x: Tensor[(N, 640), "f32"]):
    return x - tf.sum(x, 0)
"""


@pytest.fixture(autouse=True)
def path(scratch, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_DB", str(path := scratch / "tuning.sqlite"))
    return path


def test_a_wrong_crashing_or_hanging_candidate_fails_and_the_search_goes_on(monkeypatch):
    program, honest = tw.load(write_program(SCALE)), CpuBackend.generate
    waiting, spoiled = [None, *SABOTAGE.values()], {}

    def generate(backend, program):
        lowered = honest(backend, program)
        if lowered.source not in spoiled:
            spoiled[lowered.source] = waiting.pop(0) if waiting else None
        source = lowered.source.replace(ENTRY, ENTRY + (spoiled[lowered.source] or ""))
        return replace(lowered, source=source)

    monkeypatch.setattr(CpuBackend, "generate", generate)
    tuned = tw.tune(program, dims={"n": 8}, trials=6, timeout=1.5)
    assert [trial.status for trial in tuned.trials] == ["ok", *SABOTAGE, "ok"]
    assert tuned.schedule in {trial.schedule for trial in tuned.trials if trial.status == "ok"}
    x = normal(8, 640)
    close(tw.compile(program, dims={"n": 8})(x), x - x.sum(0))


@pytest.mark.parametrize("status", ["wrong", "failed"])
def test_a_default_schedule_that_fails_ends_the_search_with_an_error(monkeypatch, status):
    honest = CpuBackend.generate

    def generate(backend, program):
        code = honest(backend, program)
        return replace(code, source=code.source.replace(ENTRY, ENTRY + SABOTAGE[status]))

    monkeypatch.setattr(CpuBackend, "generate", generate)
    with pytest.raises(tw.errors.ArgumentError, match=f"its default schedule fails: {status}"):
        tw.tune(tw.load(write_program(SCALE)), dims={"n": 8}, trials=2)


def test_tuning_never_updates_a_donated_argument():
    @func
    def bump(counts: Tensor[(6, 500), "f32"], at: Tensor[(), "i64"]):
        return tf.insert_slice(counts, counts[at : at + 1] + 1.0, (at, 0))

    counts = np.zeros((6, 500), np.float32)
    tuned = tw.tune(bump, donate=["counts"], inputs={"counts": counts, "at": 2}, trials=2)
    assert not tuned.failures and not counts.any()
    tw.compile(bump, donate=["counts"])(counts, 2)
    assert counts.sum(1).tolist() == [0, 0, 500, 0, 0, 0]


def stored_trials(path):
    if not path.exists():
        return []
    with Database(path, writes=False) as database:
        return [trial for task in database.tasks() for trial in database.trials(task.key)]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_search_resumes_with_every_trial(path, how):
    words = ["tune", write_program(SCALE), "--dim", "n=8", "--trials"]
    with subprocess.Popen(
        [sys.executable, "-m", "tilewright", *words, "1000"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as search:
        while len(seen := stored_trials(path)) < 2 and search.poll() is None:
            time.sleep(0.02)
        search.send_signal(how)
        _, err = search.communicate(timeout=60)
    assert search.returncode == (130 if how is signal.SIGINT else -how)
    assert b"Traceback" not in err
    kept = stored_trials(path)
    assert kept[: len(seen)] == seen
    (run,) = tilewright(*words, len(kept) + 1, "--json").json()["runs"]
    assert (run["resumed"], len(run["trials"])) == (len(kept), len(kept) + 1)
    assert stored_trials(path)[:-1] == kept


def test_a_near_shape_is_refitted_and_tried_first(path):
    task = task_of(space_of(matmul(200, 16, 16)).workload)
    with Database(path) as database:
        database.add_task(task)
        schedule = "tilewright schedule 1\nmatmul0.unroll = 7\nmatmul0.tile_vectors = 64\n"
        database.set_record(task.key, Record(schedule, 1.0, 2.0, False))
    tuned = tw.tune(matmul(48, 16, 16), trials=2)
    assert tuned.trials[1].status == "ok"
    assert "matmul0.unroll = 7\n" in tuned.trials[1].schedule


def test_the_command_gives_a_table_a_plot_and_a_schedule():
    source = write_program(SCALE)
    outputs = ["--plot", "plot.svg", "-o", "best.txt"]
    status, out, err = tilewright("tune", source, "--dim", "n=8", "--trials", 2, *outputs)
    assert status == 0 and "] 2 trials, best " in err
    assert out.startswith("tune scale n=8 on ") and "(measured)" in out and "reduce0" in out
    assert len(ElementTree.parse("plot.svg").findall("{*}circle")) == 2
    emitted = tilewright("emit", source, "--dim", "n=8", "--format", "schedule").out
    assert emitted == Path("best.txt").read_text("utf-8")
    assert tilewright("tune", source, "--dim", "n=8", "--plot", source).status == 1
    assert tilewright("tune", source, "--time", 0).status == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "the dimension `n` has no size"),
        ({"trials": 0}, "`trials` must be 1 or more"),
        ({"seconds": math.nan}, "`seconds` must be a positive number"),
        ({"method": "luck"}, "unknown method"),
        ({"inputs": [1]}, "must be a dict"),
        ({"dims": {"n": 4}, "db": "."}, "cannot use the tuning database"),
        ({"inputs": {"x": np.full(4, np.nan, np.float32)}}, "every expected value is NaN"),
    ],
)
def test_bad_options_are_errors(options, message):
    size = DimVar("n", 1, 64)

    @func
    def double(x: Tensor[(size,), "f32"]):
        return x + x

    with pytest.raises(tw.ArgumentError, match=message):
        tw.tune(double, **options)


def test_evolution_beats_sampling_on_a_known_cost(monkeypatch):
    """The cost is the distance from one schedule, of which the analytic model knows nothing."""
    pytest.importorskip("sklearn")
    monkeypatch.setattr("tilewright.tuning.space.estimate", lambda usage, target: 1e9)
    space = space_of(matmul(200, 200, 200))
    ideal = {"tile_rows": 4, "unroll": 8, "depth": 96, "panel_kib": 48, "packs_right": "no"}

    def cost(candidate):
        values = candidate.values
        return 1.05 ** sum(values.get(f"matmul0.{name}") != ideal[name] for name in ideal)

    def best(method, seed):
        rng, tried = random.Random(seed), [(space.default, cost(space.default))]
        while len(tried) < 48:
            batch = zip(range(6), method(space, tried, rng), strict=False)
            tried += [(candidate, cost(candidate)) for _, candidate in batch]
        return min(seconds for _, seconds in tried)

    bred, drawn = (
        sum(best(method, seed) for seed in range(3)) for method in proposals.METHODS.values()
    )
    assert bred < drawn


def test_a_search_on_a_gpu_measures(gpu):
    program = matmul(1000, 520, 768, "f16")
    tuned = tw.tune(program, "cuda", trials=6)
    assert not tuned.is_predicted and not tuned.failures
    a, b = normal(1000, 768, dtype=np.float16), normal(768, 520, dtype=np.float16)
    close(tw.compile(program, "cuda")(a, b), a.astype(np.float32) @ b.astype(np.float32), 4e-3)
