"""`check` names the line at which a NaN appears, or at which compiled code goes wrong."""

from pathlib import Path

import numpy as np
import pytest
from commands import tilewright, write_program

from tilewright.backends.cpu import spelling as cpu
from tilewright.backends.cuda import spelling as cuda
from tilewright.ops import elementwise as ew

pytestmark = pytest.mark.usefixtures("scratch")

PROGRAM = """\
from tilewright import Mesh, Tensor, func, tf, tile

@func
def step(x):
    return tf.round(x) * 2

@func
def main(x: Tensor[(3, 10), "f32"]):
    x = tf.tanh(x) * 4
    with Mesh(("cta",), layout=(3,), names=("b",)) as m:
        carry = tf.zeros(())
        for t in tile(10, 4):
            part = x[m.b, t] + carry
            tf.print("part", t)
            if m.b == 1 and t > 0:
                part = step(part)
            carry = tf.sum(part) / 8
            x[m.b, t] = part
    return tf.exp(x / 9)
"""


@pytest.mark.parametrize("options", [[], ["--simulate", "--target", "nvidia.h200_sxm"]])
def test_the_first_wrong_line_is_named_with_its_trip_and_unit(options, monkeypatch, request):
    if options:
        request.getfixturevalue("nvrtc")
    Path("prog.py").write_text(PROGRAM)
    monkeypatch.setitem(cpu._ON_FLOATS, ew.ROUND, "tw_ceil({0})")
    monkeypatch.setitem(cuda._FORMS, ew.ROUND, "ceilf({})")
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", "spoiled")
    status, out, _ = tilewright("check", "prog.py:main", *options)
    assert status == 1 and out.endswith("FAILED\n")
    assert "prog.py:5:12: note: the compiled program first parts" in out
    assert "in trip 1 of line 12, in the unit b=1, `part` at [" in out


def test_a_loop_with_no_bound_leaves_the_tolerance_tight():
    source = write_program("""
    def main(x: Tensor[(8,), "f32"]):
        while tf.amax(x) > 0.1:
            x = x / 3
        return x
    """)
    (run,) = tilewright("check", source, "--json").json()["runs"]
    assert run["passed"] and run["outputs"][0]["tests"][0]["figures"]["rtol"] < 1e-4


def test_the_first_nan_is_named():
    Path("prog.py").write_text(PROGRAM.replace("tf.round(x) * 2", "tf.sqrt(x - 9)"))
    (run,) = tilewright("check", "prog.py:main", "--json").json()["runs"]
    assert run["findings"] == [
        {"at": "prog.py:5:12", "message": "the first NaN appears here, in `sqrt`"}
    ]
    Path("prog.py").write_text(PROGRAM)
    assert "note" not in tilewright("check", "prog.py:main").out
    np.save("x.npy", np.full((3, 10), [*range(9), np.nan], "f4"))
    assert "the argument `x` holds a NaN" in tilewright("check", "prog.py:main", "-i", "x.npy").out


GAPS = """\
from tilewright import Mesh, Tensor, func, tf

@func
def plain(x: Tensor[(4,), "f32"]):
    y = tf.empty((9,), zeroed=False)
    y[::2][:4] = x
    return y

@func
def placed(x: Tensor[(4,), "i32"]):
    y = tf.empty((9,), dtype="i32", zeroed=False)
    with Mesh(("cta",), layout=(4,), names=("b",)) as m:
        y[m.b] = x[m.b]
    return tf.maximum(y, 0)
"""


@pytest.mark.parametrize("options", [[], ["--simulate", "--target", "nvidia.a100_sxm"]])
@pytest.mark.parametrize(("name", "line"), [("plain", 5), ("placed", 11)])
def test_a_gap_in_a_tensor_that_is_not_zeroed_is_the_programs(name, line, options, request):
    if options:
        request.getfixturevalue("nvrtc")
    Path("prog.py").write_text(GAPS)
    status, out, err = tilewright("check", f"prog.py:{name}", *options)
    assert status != 0 and f"prog.py:{line}:9: " in out + err
    assert "is never written" in err if options else "may be unwritten" in out
    assert "suspect fusion" not in out and "generated code is at fault" not in err
