"""`--donate` and `--weights`, on each command that takes them."""

from pathlib import Path

import numpy as np
import pytest
from commands import tilewright, write_program
from programs import close, normal

STEP = """
def step(cache: Tensor[(64, 8), "f32"], x: Tensor[(2, N), "f32"], w: ConstTensor[(N, 8), "f32"]):
    return tf.insert_slice(cache, x @ w, (3, 0))
"""
CACHE, X, W = normal(64, 8), normal(2, 5), normal(5, 8)


@pytest.fixture(autouse=True)
def files(scratch):
    write_program(STEP)
    np.savez("inputs.npz", cache=CACHE, x=X)
    np.savez("weights.npz", w=W)


def test_run_check_and_bench_donate():
    given = ("prog.py", "-i", "inputs.npz", "-w", "weights.npz", "--donate", "cache")
    assert tilewright("run", *given, "-o", "out.npy").status == 0
    close(np.load("out.npy"), np.vstack([CACHE[:3], X @ W, CACHE[5:]]))
    assert tilewright("check", *given, "--json").json()["passed"]
    (timed,) = tilewright("bench", *given, "--seconds", 0, "--json").json()["runs"]
    kept = tilewright("emit", "prog.py", "--dim", "n=5", "--json").json()["kernels"]
    assert timed["kernels"] == len(kept) - 1, "the cache is not copied"


@pytest.mark.parametrize("command", ["run", "check", "bench", "emit", "export"])
def test_a_name_that_cannot_be_donated(command):
    given = (command, "prog.py", "-w", "weights.npz", *["-i", "inputs.npz"] * (command == "run"))
    assert "both bound as a weight and donated" in tilewright(*given, "--donate", "w").err
    status, _, err = tilewright(*given, "--donate", "cash")
    assert status == 1 and "`cash`" in err and "cache" in err


def test_weights_fix_the_sizes_where_nothing_runs():
    given = ("prog.py", "-w", "weights.npz")
    assert tilewright("emit", *given).out == tilewright("emit", "prog.py", "--dim", "n=5").out
    assert tilewright("emit", *given).out != tilewright("emit", "prog.py").out
    for folder, words in (("a", given), ("b", ("prog.py", "--dim", "n=5"))):
        assert tilewright("export", *words, "--no-library", "-o", folder).status == 0
    with_weights, without = (Path(folder, "step.h").read_text().splitlines() for folder in "ab")
    assert [line for line in without if line not in with_weights] == []
    report = tilewright("analyze", *given, "--stage", "scheduled", "--json").json()
    assert report["dims"] == {"n": 5} and report["totals"]["flops"] == 2 * 2 * 5 * 8
    assert "`weights` is for the compiled kernels" in tilewright("analyze", *given).err


@pytest.mark.parametrize("command", ["run", "check", "bench", "emit"])
def test_a_report_does_not_replace_the_schedule(command):
    Path("tiles.txt").write_text("tilewright schedule 1\n")
    given = ("prog.py", "-w", "weights.npz", *["-i", "inputs.npz"] * (command == "run"))
    status, _, err = tilewright(command, *given, "--schedule", "tiles.txt", "--json", "tiles.txt")
    assert status == 1 and "refusing to overwrite" in err


@pytest.mark.parametrize("command", [("run", "-i", "random"), ("check", "--checks", "deferred")])
def test_what_a_program_prints_stays_out_of_the_json(command, capfd):
    write_program('def shown(x: Tensor[(2,), "f32"]):\n    tf.print("marked")\n    return x\n')
    assert tilewright(*command, "prog.py", "--json").json()["function"] == "shown"
    out, err = capfd.readouterr()
    assert "marked" in err and not out
