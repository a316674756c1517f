"""`run` reads and writes each format, and says what is wrong with a bad file."""

import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from commands import LINEAR, tilewright, write_program
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save_file

X = np.arange(72, dtype="f4").reshape(3, 24) % 7
W = np.arange(960, dtype="f4").reshape(24, 40) % 5


@pytest.fixture(autouse=True)
def files(scratch):
    write_program(LINEAR)
    np.save("x.npy", X)
    np.save("w.npy", W)


def run(*words):
    return tilewright("run", "prog.py", *words)


@pytest.mark.parametrize(
    "inputs",
    [
        ["-i", "x.npy,w.npy"],
        ["-i", "w=w.npy", "-i", "x.npy"],
        ["-i", "x.npy", "-w", "w.npy", "--interpret"],
        ["-i", "named.npz"],
        ["-i", "numbered.npz"],
        ["-i", "both.safetensors"],
        ["-i", "x=named.npz", "-w", "w=model.safetensors:layers.0.weight"],
        ["-i", "."],
        ["-i", "odd, name=1.NPY", "-w", "w.npy"],
        ["-i", "x=wide.npy", "-w", "w.npy", "--cast"],
    ],
    ids=" ".join,
)
def test_each_way_to_give_arrays(inputs):
    if inputs[1] != ".":
        np.savez_compressed("named.npz", w=W, x=X, other=np.ones(2))
        np.savez("numbered.npz", X, W)
        save_file({"x": X, "w": W}, "both.safetensors")
        save_file({"layers.0.weight": W, "layers.1.weight": -W}, "model.safetensors")
        np.save("wide.npy", X.astype("f8"))
        with open("odd, name=1.NPY", "wb") as file:
            np.save(file, np.asfortranarray(X.astype(">f4")))
    assert run(*inputs, "-o", "y.npy").status == 0
    assert_array_equal(np.load("y.npy"), X @ W + 1, strict=True)


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors"])
def test_bf16_makes_the_round_trip(suffix):
    write_program('def twice(output: Tensor[(N, 24), "bf16"]):\n    return output + output')
    save_file({"output": X.astype(ml_dtypes.bfloat16)}, "first.safetensors")
    assert run("-i", "first.safetensors", "-o", f"second{suffix}").status == 0
    assert run("-i", f"second{suffix}", "-o", "third.safetensors").status == 0
    result = load_file("third.safetensors")["output"]
    assert_array_equal(result, (4 * X).astype(ml_dtypes.bfloat16), strict=True)


@pytest.mark.parametrize("suffix", [".npy", ".safetensors"])
@pytest.mark.parametrize("dtype", ["fp8e4m3", "fp8e5m2", "f8e8m0"])
def test_narrow_floats_serve_as_inputs_and_as_expected_results(dtype, suffix):
    np.save("x.npy", 2 ** (X % 3))
    write_program(f'def narrow(x: Tensor[(3, 24), "f32"]):\n    return tf.cast(x, "{dtype}")')
    assert run("-i", "x.npy", "-o", f"y{suffix}", "--interpret").status == 0
    check = ("check", "prog.py", "-i", "x.npy", "--expected", f"y{suffix}")
    assert tilewright(*check, "--fn", "equal").status == 0
    write_program(f'def widen(y: Tensor[(3, 24), "{dtype}"]):\n    return tf.cast(y, "f32")')
    assert run("-i", f"y=y{suffix}", "-o", "z.npy", "--interpret").status == 0
    assert_array_equal(np.load("z.npy"), 2 ** (X % 3))


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_training_checkpoint(torch, is_zip):
    content = {"epoch": 3, "state_dict": {"w": torch.tensor(W)}}
    torch.save(content, "last.ckpt", _use_new_zipfile_serialization=is_zip)
    assert run("-i", "x.npy", "-w", "w=last.ckpt:state_dict.w", "-o", "y.npy").status == 0
    assert_array_equal(np.load("y.npy"), X @ W + 1)


def test_with_no_compiler_the_interpreter_is_offered(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CC", "no-such-compiler")
    assert "--interpret" in run("-i", "x.npy,w.npy").err


def test_several_results():
    write_program('def pair(x: Tensor[(N, 24), "f32"]):\n    return tf.sum(x), x > 2.0')
    assert "has 2 results" in run("-i", "x.npy", "-o", "y.npy").err
    report = run("-i", "x.npy", "-o", "y.npz", "--json").json()
    assert (report["dims"], report["outputs"][0]["max"]) == ({"n": 3}, X.sum())
    with np.load("y.npz") as saved:
        assert_array_equal(saved["output_0"], X.sum(), strict=True)
        assert_array_equal(saved["output_1"], X > 2, strict=True)
    assert tilewright("check", "prog.py", "-i", "x.npy", "--expected", "y.npz").status == 0


def test_with_no_output_file_the_result_is_printed():
    assert str(X @ W + 1) in run("-i", "x.npy,w.npy").out


def cut(name, size):
    Path(name).write_bytes(Path(name).read_bytes()[:size])


@pytest.mark.parametrize(
    ("make", "name", "message"),
    [
        (lambda: None, "absent.npy", "No such file"),
        (lambda: cut("x.npy", 0), "x.npy", "is empty"),
        (lambda: cut("x.npy", 200), "x.npy", "damaged"),
        (lambda: (np.savez("x.npz", x=X), cut("x.npz", 300)), "x.npz", "damaged"),
        (lambda: (save_file({"x": X}, "x.st"), cut("x.st", 200)), "x.st", "damaged"),
        (lambda: os.mkfifo("pipe"), "pipe", "is a pipe"),
        (lambda: np.savetxt("x.csv", X), "x.csv", "is not a .npy"),
        (lambda: Path("x.st").write_text("version https://git-lfs.github.com"), "x.st", "LFS"),
        (lambda: np.save("x.npy", np.array([{}])), "x.npy", "other than arrays of numbers"),
        (lambda: np.save("x.npy", X.astype("f8")), "x.npy", "pass --cast"),
        (lambda: np.save("x.npy", X.T), "x.npy", "axis 1 of argument `x` must have size 24"),
        (lambda: np.savez("x.npz", input=X), "x.npz", "the file has: input"),
        (lambda: None, "x.npy,x.npy", "no parameter left"),
        (lambda: None, "y=x.npy", "no parameter `y`"),
    ],
)
def test_a_bad_file_leaves_the_old_output(make, name, message):
    make()
    Path("y.npy").write_text("old")
    status, _, err = run("-i", name, "-w", "w.npy", "-o", "y.npy")
    assert status == 1
    assert message in err
    assert "help:" in err
    assert Path("y.npy").read_text() == "old"


def test_cast_refuses_to_lose_a_value():
    np.save("x.npy", X.astype("f8") * 1e60)
    assert "cannot hold" in run("-i", "x.npy,w.npy", "--cast").err


def test_nothing_is_random_unless_asked():
    assert "--weights w=PATH" in run("-i", "x.npy").err
    assert run("-i", "x.npy", "-w", "random").status == 0


def test_a_dim_must_agree_with_the_files():
    assert "must have size 4, but it has 3" in run("-i", "x.npy,w.npy", "--dim", "n=4").err


def test_an_input_is_never_overwritten():
    Path("y.npy").symlink_to("w.npy")
    assert "refusing to overwrite" in run("-i", "x.npy,w.npy", "-o", "y.npy").err
    assert_array_equal(np.load("w.npy"), W)


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(
    ("version", "is_safe"),
    [("2.9.1+cpu", False), ("2.4.0", False), ("2.10.0a0+git1", False), ("2.10.0+cu128", True)],
)
def test_an_old_pytorch_is_never_given_a_file(torch, monkeypatch, version, is_safe, is_zip):
    torch.save(torch.ones(3, 24), "x.pt", _use_new_zipfile_serialization=is_zip)
    torch.save(torch.ones(3, 40), "y.pt", _use_new_zipfile_serialization=is_zip)
    monkeypatch.setattr(torch, "__version__", version)
    source = write_program(LINEAR)
    if is_safe:
        assert tilewright("run", source, "-i", "x.pt", "-w", "random").status == 0
        return
    monkeypatch.delattr(torch, "load")
    for words in (("run", "-i", "x.pt"), ("check", "--expected", "y.pt", "--dim", "n=3")):
        status, _, err = tilewright(words[0], source, *words[1:])
        assert status == 1 and f"PyTorch {version} would" in err and "torch>=2.10" in err


@pytest.mark.parametrize("option", ["--schedule default", "--threads 2", "--matmul-strategy pad"])
def test_the_interpreter_refuses_options_of_generated_code(option):
    status, _, err = run("-i", "x.npy,w.npy", "--interpret", *option.split())
    assert status == 2 and f"takes no {option.split()[0]}" in err
