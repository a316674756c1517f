"""A seeded share of `fuzz/differential.py`, and checks that it notices what it should."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from trials import Wrong, run_trial

from tilewright.backends.cpu.compiled import Compiled

SCRIPT = Path(__file__).parents[2] / "fuzz" / "differential.py"


@pytest.mark.parametrize("seed", range(10))
def test_on_the_cpu(seed, tmp_path):
    run_trial("cpu-O0", seed, tmp_path)


@pytest.mark.parametrize("seed", [1, 6, 14147])
def test_under_the_simulator(seed, tmp_path, nvrtc):
    run_trial("sim", seed, tmp_path)


@pytest.mark.parametrize("seed", [177, 1086])
def test_a_gradient(seed, tmp_path):
    run_trial("cpu-O0", seed, tmp_path, grad=True)


def test_one_wrong_element_is_noticed(tmp_path, monkeypatch):
    call = Compiled.__call__

    def spoiled(self, **arguments):
        result = call(self, **arguments)
        result[np.unravel_index(result.size - 1, result.shape)] += 1
        return result

    monkeypatch.setattr(Compiled, "__call__", spoiled)
    with pytest.raises(Wrong, match="differs in 1 of"):
        run_trial("cpu-O0", 6, tmp_path)


def test_a_run_resumes_from_a_torn_log(tmp_path):
    log = tmp_path / "log.jsonl"
    failed = {"engine": "cpu-O0", "seed": 5, "family": "ops", "outcome": "crash", "seconds": 0}
    log.write_text(json.dumps(failed) + '\n{"engine": "cpu-O0", "se')
    command = [sys.executable, SCRIPT, "cpu-O0", "5:7", "--log", log, "--workers", "1"]
    assert subprocess.run(command, capture_output=True).returncode == 1
    records = [*map(json.loads, log.read_text().splitlines())]
    assert [(record["seed"], record["outcome"]) for record in records] == [(5, "crash"), (6, "ok")]
