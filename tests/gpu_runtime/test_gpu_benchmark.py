"""The one command for a GPU, with its kernels simulated."""

import argparse
import importlib
import sys
from pathlib import Path

import pytest

from tilewright import kernels


@pytest.fixture
def script(torch, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setenv("TRITON_INTERPRET", "")
    return importlib.import_module("gpu_kernels")


def test_every_kernel_is_checked(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu_kernels.py", "--simulate"])
    assert script.main() == 0
    rows = [row.split(" | ") for row in capsys.readouterr().out.splitlines() if " ok (" in row]
    assert {row[0].removeprefix("| ") for row in rows} > set(kernels.__all__)
    assert all(cell.startswith("ok") for row in rows for cell in row[2:])


@pytest.mark.parametrize("fault", [0.02, float("nan")])
def test_one_wrong_element_fails_the_check(script, torch, fault):
    exact = torch.ones(50, 50)
    result = exact.half()
    result[7, 9] += fault
    assert script.error_of(result, exact) > 1


def test_a_timed_row(script, torch, mock, monkeypatch):
    """The mock's clock gives a kernel 250 µs, and the peer is given twice that."""
    monkeypatch.setattr(script, "DEVICE", "cpu")

    def peer(x):
        mock.enqueue(1, lambda _: setattr(mock, "milliseconds", mock.milliseconds + 0.5), 0)
        return torch.softmax(x, -1)

    case = next(
        case
        for case in script.cases(True, script.backends.find("nvidia.a100_sxm").chip)
        if case.name == "softmax"
    )
    args = argparse.Namespace(simulate=False, target="cuda", seconds=0)
    is_right, (ours, theirs) = script.measure(case._replace(pytorch=peer), args, None)
    assert (is_right, "250 µs" in ours, theirs.endswith("500 µs, 2.00×")) == (True, True, True)
