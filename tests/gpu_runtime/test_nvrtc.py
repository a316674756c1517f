"""NVRTC, its cache, and what is read from a cubin."""

import re
import sys

import pytest

import tilewright as tw
from tilewright.backends.cuda.program import CudaKernel
from tilewright.backends.cuda.runtime import nvrtc, resources
from tilewright.errors import InternalError
from tilewright.target import load_target

SOURCE = """
extern "C" __global__ void small(float *y) { y[threadIdx.x] = y[0] / 3.0f; }
extern "C" __global__ void __launch_bounds__(1024, 2) small_spills(volatile float *y) {
  float kept[48];
#pragma unroll
  for (int i = 0; i < 48; i++) kept[i] = y[i];
#pragma unroll
  for (int i = 0; i < 48; i++) y[i] = kept[47 - i];
}
"""
A100 = load_target("nvidia.a100_sxm")


def test_a_second_compile_comes_from_the_cache_unless_that_is_damaged(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    first = nvrtc.compile(SOURCE, "sm_80")
    assert first.cubin.startswith(b"\x7fELF")
    assert all(word in first.ptx for word in (".target sm_80", ".loc", "div.rn.f32"))
    with monkeypatch.context() as patch:
        patch.delattr(nvrtc, "_attempt")
        assert nvrtc.compile(SOURCE, "sm_80") == first
    (entry,) = tmp_path.rglob("*.zip")
    entry.write_bytes(entry.read_bytes()[:-9])
    assert nvrtc.compile(SOURCE, "sm_80").ptx == first.ptx
    assert ".target sm_90a" in nvrtc.compile(SOURCE, "sm_90a").ptx


def test_whose_fault_a_refusal_is():
    with pytest.raises(InternalError, match="undefined"):
        nvrtc.compile('extern "C" __global__ void f() { nothing(); }', "sm_80")
    with pytest.raises(tw.ToolchainError, match="cannot build a small kernel for sm_81"):
        nvrtc.compile(SOURCE, "sm_81")


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(nvrtc, "_library", nvrtc._library.__wrapped__)
    with pytest.raises(tw.ToolchainError, match=r"\.\[cuda\]"):
        nvrtc.compile(SOURCE, "sm_80")


def test_registers_and_spills_agree_with_the_machine_code():
    binary = nvrtc.compile(SOURCE, "sm_80")
    try:
        sass = resources.sass(binary)
    except tw.ToolchainError as error:
        pytest.skip(error.message)
    for name, code in re.findall(r"Function : (\w+)(.*?)\.{10}", sass, re.DOTALL):
        found = resources.resources(
            binary, CudaKernel(symbol=name, arguments=(), threads=1024), A100
        )
        highest = max(map(int, re.findall(r"\bR(\d+)", code)))
        assert highest < found.registers <= min(32, highest + 4)
        assert found.spill_store_bytes == 4 * code.count("STL ")
        assert (found.spill_store_bytes > 0) == (name == "small_spills")
        assert (found.blocks_per_sm, found.occupancy) == (2, 1)
    assert sass.count("Function : ") == 2
