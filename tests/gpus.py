"""Compiles programs for GPUs, and runs them under the simulator.

On a machine with a GPU that can run the code, each call runs there too, and the two must agree.
"""

import numpy as np
import pytest
from lowering import generated

import tilewright as tw
from tilewright import backends, frontend
from tilewright.backends.cuda import compiled
from tilewright.backends.cuda.runtime import api, nvrtc
from tilewright.runtime import arrays

A100 = "nvidia.a100_sxm"
ARCHITECTURES = {
    A100: "sm_80",
    "nvidia.rtx_4090": "sm_89",
    "nvidia.h200_sxm": "sm_90a",
    "nvidia.b200_sxm": "sm_100a",
}


def need_nvrtc():
    try:
        nvrtc.version()
    except tw.ToolchainError:
        pytest.skip("NVRTC is not installed")


def simulate(program, target=A100, **options):
    need_nvrtc()
    simulated = tw.compile(program, target=target, simulate=True, **options)
    return _with_gpu(simulated, target, lambda: tw.compile(program, target=target, **options))


def build(program, target=A100, dims=None, choices=None):
    """The code, and what NVRTC makes of it."""
    need_nvrtc()
    code = generated(program, target, dims, choices=choices)
    return code, nvrtc.compile(code.source, code.architecture)


def scheduled(program, target, choices=None):
    """As `simulate`, under these choices."""
    code, _ = build(program, target, choices=choices)
    arguments = (code, frontend.trace(program), {}, arrays.NUMPY, frozenset())
    return _with_gpu(compiled.Simulated(*arguments), target, lambda: compiled.OnGpu(*arguments))


def opcodes(f):
    """Those that the last call ran."""
    return {row.opcode for row in f.counts.by_instruction}


def _with_gpu(simulated, target, make_real):
    if not api.has_gpu():
        return simulated
    own, present = backends.target_of(target), backends.target_of("cuda")
    wanted, capability = (target.get("chip.capability") for target in (own, present))
    fits = own.get("smem.bytes") <= present.get("smem.bytes")
    runs = wanted == capability or wanted < min(90, capability)
    return _Both(simulated, make_real()) if fits and runs else simulated


class _Both:
    def __init__(self, simulated, real):
        self.simulated, self.real = simulated, real

    def __getattr__(self, name):
        return getattr(self.simulated, name)

    def __call__(self, *args):
        copies = [np.copy(x) if isinstance(x, np.ndarray) else x for x in args]
        expected, actual = self.simulated(*copies), self.real(*args)
        results = [x if isinstance(x, tuple) else (x,) for x in (expected, actual)]
        for simulated, real in zip(*results, strict=True):
            size = np.abs(np.nan_to_num(simulated.astype(float), posinf=0, neginf=0)).max(initial=0)
            slack = 0 if real.dtype.kind in "iub" else 0.02 * size
            np.testing.assert_allclose(real.astype(float), simulated.astype(float), 0, slack)
        return actual


BUILDS = {
    "interpreter": tw.interpret,
    "cpu": tw.compile,
    "sm_80": simulate,
    "sm_90a": lambda program, **options: simulate(program, "nvidia.h200_sxm", **options),
}
on_every_build = pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
