"""Loops that end early, random numbers and messages, in code that has no Python."""

import shutil

import pytest
from commands import tilewright
from exported import run

from tilewright.runtime.toolchain import find_compiler

PROGRAM = """
from tilewright import Mesh, Tensor, func, tf

@func
def halve(x: Tensor[(2,), "f32"]):
    assert x[0] > 0, f"{x[0]} is not above 0%"
    tf.print('bits "%s"', f"{tf.random_bits((), 0):x}")
    with Mesh(("cta",), layout=(1,), names=("b",)):
        while x[0] > 1:
            x = x / 2
        tf.print("done", x)
    return x
"""
CALLER = """
#include <stdio.h>
#include "halve.h"

int main(void) {
  float x[] = {6, 1}, y[2];
  int64_t shape[] = {2};
  tilewright_tensor in = {.data = x, .dtype = TILEWRIGHT_F32, .rank = 1, .shape = shape}, out = in;
  halve_handle *handle;
  out.data = y;
  if (halve_create(&handle, 1) || halve_run(handle, &in, &out)) return 1;
  x[0] = -2.5;
  if (halve_run(handle, &in, &out) == TILEWRIGHT_BAD_DATA) puts(halve_error());
}
"""


def exported(folder, *options):
    (folder / "halve.py").write_text(PROGRAM)
    return tilewright(
        "export", folder / "halve.py", "-o", folder, "--no-library", "--json", *options
    )


def test_a_c_program_prints_and_reports_values(tmp_path):
    command = exported(tmp_path).json()["build"]
    run(*command)
    (tmp_path / "main.c").write_text(CALLER)
    run(*find_compiler(), tmp_path / "main.c", tmp_path / "libhalve.so", "-o", tmp_path / "main")
    assert run(tmp_path / "main", env={"LD_LIBRARY_PATH": str(tmp_path)}).splitlines() == [
        'bits "%s" 6627e8d5',
        "[b=0] done [0]=0.75",
        "[b=0] done [1]=0.125",
        "halve.py:6: assertion failed: -2.5 is not above 0%",
    ]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_accepts_it(tmp_path):
    assert exported(tmp_path, "--target", "nvidia.a100_sxm").status == 0
    run("nvcc", "-std=c++17", "-w", "-arch=compute_80", "--cuda", "halve.cu", cwd=tmp_path)
    assert "break;" in (tmp_path / "halve.cu").read_text()
