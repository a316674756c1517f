"""`--devices N`, and a script under `torchrun`. These compile every rank's code."""

import itertools
import multiprocessing
import multiprocessing.util
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from commands import tilewright
from programs import close, normal

PAGE = Path(__file__).parents[2] / "docs" / "devices.md"
PROGRAM = """
from tilewright import ConstTensor, DimVar, Mesh, Tensor, func, tf
DEVICES = DimVar("devices", 1, 64)
@func
def rows(table: ConstTensor[(5, 3), "f32"], index: Tensor[(7,), "i64"]):
    with Mesh(("gpu",), layout=(DEVICES,), names=("rank",)) as m:
        found = table[tf.reshard(index, (7 @ m.rank,))]
        return found - tf.mean(found, 0)
"""


@pytest.fixture
def files(scratch, local_ranks):
    Path("rows.py").write_text(PROGRAM)
    np.savez("good.npz", table=normal(5, 3), index=np.arange(7) % 5)
    np.savez("bad.npz", table=normal(5, 3), index=np.arange(7))
    before = multiprocessing.active_children()
    yield
    assert set(multiprocessing.active_children()) <= set(before)


def test_run_check_and_bench(files):
    given = ("rows.py", "--devices", 2, "-i", "good.npz")
    assert "2 ranks sent 12, 12 bytes" in tilewright("run", *given, "-o", "out.npy").out
    found = normal(5, 3)[np.arange(7) % 5]
    close(np.load("out.npy"), found - found.mean(0))
    (checked,) = tilewright("check", *given, "--json").json()["runs"]
    assert checked["passed"] and checked["dims"] == {"devices": 2}
    assert "on 2 ranks, which sent 24 bytes" in tilewright("bench", *given, "--seconds", 0).out


def test_one_rank_meets_bad_data(files):
    status, _, err = tilewright("run", "rows.py", "--devices", 2, "-i", "bad.npz", "-o", "out.npy")
    assert status == 1 and not os.path.exists("out.npy")
    assert "rows.py:7" in err and "out of range" in err
    assert "this was on rank 1; every rank has been stopped" in err


@pytest.mark.parametrize("started", [0, 1])
@pytest.mark.parametrize("error", [EOFError, BrokenPipeError, ConnectionRefusedError])
def test_a_helper_that_ends_as_the_ranks_start(files, monkeypatch, tmp_path, started, error):
    """Each error is what `start` raises if the fork server, or the new rank, is killed."""
    process = multiprocessing.get_context("forkserver").Process
    start, calls = process.start, itertools.count()

    def start_or_fail(self):
        if next(calls) == started:
            raise error
        start(self)

    multiprocessing.util.get_temp_dir()  # the fork server's, which outlives this test
    monkeypatch.setattr(process, "start", start_or_fail)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    status, _, err = tilewright("check", "rows.py", "--devices", 2)
    assert status == 1 and f"helper process ended while rank {started} of 2 was starting" in err
    assert not [*tmp_path.glob("tilewright-*")]


def test_options_that_do_not_fit(files):
    assert tilewright("run", "rows.py", "--devices", 0).status == 2
    assert tilewright("run", "rows.py", "--chunks", 2).status == 2
    assert tilewright("run", "rows.py", "--devices", 2, "--interpret").status == 2
    assert "from 1 to 64" in tilewright("check", "rows.py", "--devices", 65).err


def test_the_page_runs_under_torchrun(scratch, local_ranks):
    Path("script.py").write_text(re.search(r"(?s)```python\n(.*?)```", PAGE.read_text("utf-8"))[1])
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    where = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *where]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback}
    done = subprocess.run(
        [*command, "script.py"], env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("sent 6,400 bytes") == 2
