"""Files that are whole, damaged or beyond us, through `load` and the commands."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from commands import tilewright
from onnx_cases import write_model

import tilewright as tw

pytestmark = pytest.mark.usefixtures("scratch")
W = np.arange(12, dtype=np.float32).reshape(3, 4)
LAYER = """g (float[n, 3] x) => (float y) {
    ["/blocks/blocks.0/proj/MatMul"] h = MatMul(x, w)
    ["/blocks/blocks.0/proj/Relu"] y = Relu(h)
}"""


def refusal(path, *options):
    status, out, err = tilewright("analyze", path, "--dim", "n=2", *options)
    assert (status, out) == (1, "")
    return err


def with_external_data(folder="hub", **fields):
    os.makedirs(folder, exist_ok=True)
    path, model = Path(folder, "model.onnx"), onnx.load(write_model(LAYER, w=W))
    onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
    for entry in model.graph.initializer[0].external_data:
        entry.value = fields.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())
    return path


def test_each_command_takes_it():
    path = write_model(LAYER, w=W)
    np.save("x.npy", x := np.float32([[1, -2, 0], [0, 1, 1]]))
    assert tilewright("run", path, "--inputs", "x.npy", "-o", "y.npy").status == 0
    assert np.array_equal(np.load("y.npy"), np.maximum(x @ W, 0))
    assert tilewright("check", path, "--dim", "n=2").out.endswith("passed\n")
    assert "blocks.0.proj." in tilewright("emit", path, "--dim", "n=2", "--dispatches").out
    report = tilewright("analyze", path, "--dim", "n=2", "--json", "--html", "page.html").json()
    assert report["totals"]["flops"] == 2 * 2 * 3 * 4 + 2 * 4
    assert "h = MatMul(x, w)" in Path("page.html").read_text("utf-8")
    np.save("w.npy", W)
    assert (
        "`w` is a constant"
        in tilewright("run", path, "--inputs", "x.npy", "--weights", "w=w.npy").err
    )


def test_a_command_measures_the_sizes_that_depend_on_data():
    path = write_model("g (float[n] x) => (int64 y) { y = NonZero(x) }")
    np.save("x.npy", np.float32([0, 2, 0, 0, 5]))
    report = tilewright("run", path, "--inputs", "x.npy", "-o", "y.npy", "--interpret", "--json")
    assert report.json()["dims"] == {"n": 5, "size_1": 2}
    assert np.load("y.npy").tolist() == [[1, 4]]
    other = tilewright("run", path, "--inputs", "x.npy", "--interpret", "--dim", "size_1=3")
    assert "the data gives the size 2, which `size_1` cannot have" in other.err


def test_a_plain_file_needs_no_slow_import():
    code = "import sys, tilewright as t; t.interpret(t.load('model.onnx')); print(*sys.modules)"
    write_model(LAYER, w=W)
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "onnx", "ml_dtypes"} & {*imported}


def test_a_cached_graph_gets_the_weights_of_its_own_file(monkeypatch):
    text = "g (float[2048] x) => (float y) { a = Add(x, first) b = Mul(a, same) y = Sub(b, last) }"
    x = np.arange(2048, dtype=np.float32)
    for last in (x * (x > 99), x * (x > 999)):  # it starts as `first` does
        path = write_model(text, first=x * (x > 20), same=x * (x > 20), last=last)
        time.sleep(0.06)  # a file that was just written is not cached
        tw.load(path)
        with monkeypatch.context() as patch:
            patch.delattr("tilewright.onnx.reader.read_model")
            result = tw.interpret(tw.load(path))(x)
        assert np.array_equal(result, (x + x * (x > 20)) * x * (x > 20) - last)


def test_the_ops_that_we_lack_are_named_at_once():
    path = write_model(
        """g (float[n] x, bool c) => (float y) {
            a = Det(x) b = Det(a) d = own.Magic(b)
            y = If<then_branch = t () => (float p) { p = Unique(d) },
                   else_branch = e () => (float q) { q = Identity(d) }>(c)
        }"""
    )
    message = refusal(path)
    assert "3 ops that Tilewright lacks: Det, Unique, own.Magic" in message
    assert "Det × 2, first at node 1: a = Det(x)" in message


def test_a_file_that_is_cut_anywhere_or_is_not_onnx():
    whole = Path(write_model(LAYER, w=W)).read_bytes()
    others = [b"version https://git-lfs.github.com/spec/v1\n", b"PK\3\4" + whole, b"<html>"]
    for content in (*(whole[:size] for size in range(whole.rindex(b"B\4\n\0") + 1)), *others):
        Path("bad.onnx").write_bytes(content)
        with pytest.raises(tw.ProgramError, match="cut short or damaged, or is not an ONNX file"):
            tw.load("bad.onnx")
    assert "cannot read gone.onnx" in refusal("gone.onnx")
    assert "leave out `:main`" in refusal("model.onnx:main")


@pytest.mark.parametrize(
    ("nodes", "problem"),
    [
        ("y = Add(x, nothing)", "no earlier node gives `nothing`"),
        ("y = Relu<slope = 1.0>(x)", "`Relu` does not take these inputs and attributes"),
        ("y = Transpose<perm = [0, 0]>(x)", "does not list each axis"),
        ("y = Cast<to = 8>(x)", "no dtype for ONNX's STRING"),
        ("y = LSTM(x, x, x)", "`LSTM` does not take"),
        (
            "d = Size(x) v = ReduceMax<keepdims = 0>(x) w = Flatten(v) y = OneHot(x, d, w)",
            "needs 2",
        ),
        ("y = MatMul(x, x)", "have the sizes 40 and 2"),
        ("a = ArgMax(x) b = ReduceMax(a) y = CumSum(x, b)", "axis of `CumSum` depends on data"),
    ],
)
def test_a_bad_node_is_shown(nodes, problem):
    message = refusal(write_model(f"g (float[n, 40] x) => (float y) {{ {nodes} }}"))
    assert problem in message and "| y = " in message


def test_external_data_is_read_through_the_links_of_a_cache():
    with_external_data("blobs")
    os.mkdir("snapshot")
    for name in ("model.onnx", "data"):
        os.symlink(f"../blobs/{name}", f"snapshot/{name}")
    x = np.ones((1, 3), np.float32)
    assert np.array_equal(tw.interpret(tw.load("snapshot/model.onnx"))(x), x @ W)
    assert "refusing to overwrite" in refusal("blobs/model.onnx", "--html", "blobs/data")


def test_external_data_that_is_missing_short_or_elsewhere():
    Path("elsewhere").write_bytes(W.tobytes())
    os.mkdir("hub")
    os.symlink("../elsewhere", "hub/link")
    for location in ("../elsewhere", os.path.abspath("elsewhere"), "link"):
        assert "outside the model's folder" in refusal(with_external_data(location=location))
    assert "gone, which is missing" in refusal(with_external_data(location="gone"))
    path = with_external_data("short")
    program = tw.load(path)
    Path("short/data").write_bytes(W.tobytes()[:-1])
    with pytest.raises(tw.ProgramError, match="has changed since it was loaded"):
        tw.interpret(program)
    assert "does not have its 48 bytes" in refusal(path)
