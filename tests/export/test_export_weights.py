"""An exported model runs from its file of weights, and refuses any other file."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from commands import LINEAR, tilewright, write_program
from exported import HERE, run
from onnx_cases import write_model

from tilewright.runtime.toolchain import find_compiler

pytestmark = pytest.mark.usefixtures("scratch")
X = np.arange(48.0).reshape(2, 24) % 5
W = np.random.default_rng(0).integers(-9, 9, (24, 40)).astype(np.float32)
BIAS = np.arange(40, dtype=np.float32)


def export_model(folder, w, *options, op="Add"):
    text = f"g (float[n, 24] x) => (float y) {{ h = MatMul(x, w) y = {op}(h, bias) }}"
    path = write_model(text, w=w, bias=BIAS)
    return tilewright("export", path, "-o", folder, "--json", *options).json()


def call(library, *paths):
    strict = ("-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic", "-I", "built")
    run(*find_compiler(), *strict, HERE / "weights_caller.c", library, "-o", "caller")
    places = dict.fromkeys(("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH"), "built")
    return run("./caller", *paths, env=places).splitlines()


def numbers(line):
    return np.array(line.split(), float).reshape(2, 40)


def test_a_model_runs_from_its_file_and_from_no_other():
    *_, weights, library = export_model("built", W)["files"]
    export_model("retrained", -W)
    export_model("other", W, op="Sub")
    whole = Path(weights).read_bytes()
    assert W.nbytes < len(whole) < 2 * W.nbytes and W.tobytes() not in whole  # only packed
    assert "model_create" not in Path("built/model.h").read_text()
    damaged = {
        "short": whole[:-1],
        "flipped": whole[:999] + bytes([whole[999] ^ 1]) + whole[1000:],
        "swapped": whole[:512] + whole[520:528] + whole[512:520] + whole[528:],
        "newer": whole[:8] + b"\2" + whole[9:],
        "empty": b"",
    }
    for name, content in damaged.items():
        Path(name).write_bytes(content)
    paths = [weights, "retrained/model.weights", "other/model.weights", *damaged, "gone", "built"]
    first, second, *failures = call(library, *paths)
    assert np.array_equal(numbers(first), X @ W + BIAS)
    assert np.array_equal(numbers(second), X @ -W + BIAS)
    assert failures == [
        "4 other/model.weights was exported with another program, or with other options",
        f"4 short has {len(whole) - 1} bytes and not {len(whole)}: copy it again",
        "4 flipped is damaged: its checksum is wrong",
        "4 swapped is damaged: its checksum is wrong",
        "4 newer has version 2 of the format, and the library 1",
        "4 empty is not a file of weights from `export`",
        "3 cannot open gone: No such file or directory",
        "4 built is not a file of weights from `export`",
    ]


def test_weights_that_are_not_packed_here_are_packed_as_they_load():
    np.savez("weights.npz", w=W)
    options = ("--weights", "weights.npz", "--name", "model", "-o", "built", "--no-library")
    for _ in range(2):  # it replaces its own files
        report = tilewright("export", write_program(LINEAR), *options, "--json").json()
    assert W.tobytes() in Path("built/model.weights").read_bytes()
    assert "model_create" in Path("built/model.h").read_text()
    run(*report["build"])
    (line,) = call(report["build"][report["build"].index("-o") + 1], "built/model.weights")
    assert np.array_equal(numbers(line), X @ W + 1)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_builds_the_loader_for_a_gpu():
    run(*export_model("built", W, "--target", "nvidia.a100_sxm")["build"])
    assert W.tobytes() in Path("built/model.weights").read_bytes()
    assert b"model_load" in Path("built/libmodel.so").read_bytes()
