"""The examples under the simulator: their values, and their traffic beside the analyzer's."""

from pathlib import Path

import pytest
from commands import tilewright
from gpus import A100, ARCHITECTURES, build, need_nvrtc, simulate
from programs import normal

import tilewright as tw
from tilewright import frontend

EXAMPLES = Path(__file__).parents[2] / "examples"
PROGRAMS = {
    "gemm_tiled.py:GemmSplit": {},
    "gemm_tiled.py:GemmCoords": {},
    "rmsnorm.py:Logical": {"rows": 37},
    "rmsnorm.py:PerCta": {"rows": 37},
    "rmsnorm_threads.py": {},
    "flash_decode.py": {"kv_len": 333},
    "flash_decode.py:FlashDecode.reference": {"kv_len": 333},
    "layers.py": {"length": 333},
    "hybrid.py": {"seq_len": 77},
}


@pytest.mark.parametrize("source", PROGRAMS)
def test_it_matches_the_interpreter(source):
    need_nvrtc()
    dims = [f"--dim={name}={size}" for name, size in PROGRAMS[source].items()]
    status, out, err = tilewright("check", f"{EXAMPLES}/{source}", "--simulate", *dims)
    assert (status, err) == (0, ""), out
    assert "no race" in out


@pytest.mark.parametrize("target", [name for name in ARCHITECTURES if name != A100])
@pytest.mark.parametrize("source", PROGRAMS)
def test_it_compiles_with_open_sizes(source, target):
    _, binary = build(tw.load(f"{EXAMPLES}/{source}"), target)
    assert f".target {ARCHITECTURES[target]}" in binary.ptx


@pytest.mark.parametrize(
    "source", ["gemm_tiled.py:GemmCoords", "rmsnorm.py:PerCta", "rmsnorm_threads.py"]
)
def test_it_moves_the_bytes_that_the_analyzer_counts(source):
    program, dims = tw.load(f"{EXAMPLES}/{source}"), PROGRAMS[source]
    types = [param.type for param in frontend.trace(program, dims).body.params]
    f = simulate(program)
    f(*(normal(*type.shape, dtype=type.dtype.numpy) for type in types))
    totals = tw.analyze(program, dims=dims, target=A100).to_dict()["totals"]
    assert f.counts.global_read_bytes == totals["gmem_read_bytes"]
    assert f.counts.global_write_bytes == totals["gmem_write_bytes"]
    assert f.counts.bank_conflicts == 0
