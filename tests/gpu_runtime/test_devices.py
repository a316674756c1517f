"""Which GPUs run a program, what is said where none does, and the clock."""

import subprocess
import sys

import hand_plans as hand
import numpy as np
import pytest
from hand_plans import ramp

import tilewright as tw
from tilewright.backends import target_of
from tilewright.backends.cuda.compiled import OnGpu
from tilewright.backends.cuda.runtime import timing, transfer
from tilewright.backends.cuda.runtime.api import has_gpu
from tilewright.backends.cuda.runtime.device import current_device, device


@pytest.mark.parametrize(("built", "chip"), [("sm_80", 86), ("sm_80", 90), ("sm_90a", 90)])
def test_code_runs_on_its_own_chip_and_on_newer_ones(mock, built, chip):
    mock.capabilities = (chip,)
    f = hand.add(OnGpu, architecture=built)
    np.testing.assert_array_equal(f(ramp(9), ramp(9)), 2 * ramp(9))


@pytest.mark.parametrize(("built", "chip"), [("sm_80", 75), ("sm_89", 86), ("sm_100a", 90)])
def test_code_for_a_newer_chip_is_refused(mock, built, chip):
    mock.capabilities = (chip,)
    with pytest.raises(tw.ArgumentError, match=rf"sm_{chip}\) cannot run code for {built}"):
        hand.add(OnGpu, architecture=built)(ramp(9), ramp(9))


def test_too_much_shared_memory_for_this_chip(mock):
    mock.capabilities = (86,)
    with pytest.raises(tw.ArgumentError, match=r"120,000 bytes of shared memory.*allows 101,376"):
        hand.staged(OnGpu, shared=120_000)(ramp(9), ramp(9))


def test_an_old_driver(mock):
    mock.version = 12080
    with pytest.raises(tw.ToolchainError, match=r"supports CUDA 12\.8"):
        hand.add(OnGpu)(ramp(9), ramp(9))


def test_a_full_device(mock):
    mock.free_bytes = 100
    with pytest.raises(tw.ExecutionError, match="the GPU is out of memory"):
        hand.add(OnGpu)(ramp(99), ramp(99))


def test_with_no_gpu_the_error_points_to_the_simulator():
    if has_gpu():
        pytest.skip("needs a machine with no GPU")
    f = hand.add(OnGpu)
    with pytest.raises(tw.ToolchainError, match=r"(?s)there is no GPU.*--simulate.*simulate=True"):
        f(ramp(9), ramp(9))
    assert target_of("cuda").name == "nvidia.a100_sxm"


def test_the_present_gpu_as_a_target(mock):
    mock.capabilities = (86, 90, 75)
    a10 = target_of("cuda")
    limits = [a10.get(key) for key in ("chip.capability", "chip.units", "smem.bytes")]
    assert (a10.description, limits) == ("NVIDIA A10", [86, 72, 101376])
    assert a10.get("gmem.bandwidth") == pytest.approx(600e9, rel=0.01)  # the datasheet's figures
    assert a10.get("vector.f32") == pytest.approx(31.2e12, rel=0.01)
    with device(1):
        h200 = target_of("cuda")
    assert "nvidia.h200_sxm" in h200.figures["matrix.bf16"].source
    with device(2), pytest.raises(tw.ArgumentError, match="Tesla T4 is sm_75"):
        target_of("cuda")


def test_events_time_the_kernels_and_not_the_flush(mock):
    x, out = (transfer.to_device(ramp(9), current_device()) for _ in range(2))
    one, two = hand.add(OnGpu), hand.chain(OnGpu)
    calls = [lambda: one(x, x, out=out), lambda: two(x, x, out=out)]
    assert timing.sample(current_device(), calls, 0) == [[0.00025] * 10, [0.0005] * 10]
    assert mock.calls["cuMemsetD32Async"] == 20
    assert mock.count("time") == 0


def test_the_cpu_and_the_analysis_import_nothing_of_cuda():
    script = (
        "import sys, tilewright as tw, tilewright.cli.check, tilewright.cli.emit\n"
        "tw.compile, tw.analyze\n"
        "print([name for name in sys.modules if {'cuda', 'ptxsim'} & {*name.split('.')}])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[]\n"
