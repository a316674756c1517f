"""A C program links exported kernels, gets the right answers, and gets a code for each mistake."""

import argparse
import importlib
import os
import re
import shutil
from pathlib import Path

import pytest
from commands import LINEAR, tilewright, write_program
from exported import HERE, build_and_run, export, run

from tilewright.backends.prelude import read_header
from tilewright.ir import DType

MESSAGES = [
    "axis 0 of argument `b` must have size 99, but it has 100",
    "axis 0 of argument `x` has size 101, which no `n` from 1 to 100 gives",
    f"axis 0 of argument `x` has size {-(2**63)}, which no `n` from 1 to 100 gives",
    "axis 1 of result must have size 40, but it has 39",
    "argument `x` must have rank 2, but it has rank 1",
    "argument `x` must be f32",
    "argument `x` or its shape is a null pointer",
    "result is written, and overlaps argument `x`",
]


def check_messages(printed):
    *lines, assertion, index = printed.splitlines()
    assert lines[: len(MESSAGES)] == MESSAGES
    assert re.fullmatch(r'programs\.py:15: .*no "%s" at \*/ 7, café \{\}', assertion)
    assert re.match(r"programs\.py:12: .*\b8\b", index)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my modèles")
    export(folder, "layer")
    report = export(folder, "store", "--donate", "table", "--no-library")
    assert [Path(path).name for path in report["files"]] == ["store.h", "store.c"]
    run(*report["build"])
    return folder


def test_a_c_program_links_two_libraries(folder):
    check_messages(build_and_run(folder, "caller.c", "-L", folder, "-llayer", "-lstore"))


@pytest.mark.skipif(not shutil.which("nm") or os.uname().sysname != "Linux", reason="needs GNU nm")
def test_a_library_shows_only_its_own_names_and_needs_no_python(folder):
    rows = [line.split() for line in run("nm", "-D", folder / "liblayer.so").splitlines()]
    own = {row[2] for row in rows if len(row) == 3 and not row[2].startswith("_")}
    assert own == {
        f"layer_{s}" for s in ("abi_version", "create", "shapes", "run", "destroy", "error")
    }
    assert not [row for row in rows if "Py" in row[-1]]


def test_every_dtype_has_a_number_of_its_own():
    numbers = dict(
        re.findall(r"TILEWRIGHT_(\w+) = (\d+)", read_header("tilewright.backends.abi", "types.h"))
    )
    passed = [dtype for dtype in DType if not dtype.is_packed]
    assert len({numbers[dtype.name.upper()] for dtype in passed}) == len(passed)


def test_names_that_c_has_other_uses_for(scratch):
    source = write_program("""
    def größe(int: Tensor[(N,), "f32"], handle: Tensor[(), "f32"], x: Tensor[(0,), "f32"],
              result: Tensor[(N,), "f32"], é: ConstTensor[(N,), "f32"]):
        return int * handle + result + é, x, int
    """)
    assert tilewright("export", source, "--isa", "generic").status == 0
    assert "int gr__e_run(" in Path("gr__e.h").read_text("utf-8") and Path("gr__e.c").exists()


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--name", "2x"], 2, "cannot start the name of a C function"),
        (["--name", "../x"], 2, "cannot start the name of a C function"),
        (["--dim", "n=1,2"], 2, "one size"),
        (["--donate", "w"], 1, "is a weight"),
        (["--donate", "y"], 1, "no parameter `y`"),
        (["-o", "prog.py"], 1, "cannot make the folder"),
        (["--name", "mine", "--no-library"], 1, "`export` did not write it"),
    ],
)
def test_a_refusal_writes_nothing(scratch, options, status, message):
    source = write_program(LINEAR)
    Path("mine.c").write_text("int main;")
    outcome = tilewright("export", source, "--no-library", *options)
    assert outcome.status == status and message in outcome.err
    assert {path.name for path in scratch.iterdir()} - {"__pycache__"} == {"prog.py", "mine.c"}
    assert Path("mine.c").read_text() == "int main;"


def test_exporting_again_replaces_the_files(scratch):
    source = write_program(LINEAR)
    for size in (5, 6):
        assert tilewright("export", source, "--dim", f"n={size}", "--no-library").status == 0
        assert f"f32 [{size}, 40]" in Path("linear.h").read_text()


def test_a_dimension_that_no_shape_gives_must_be_fixed(scratch):
    source = write_program('def halve(x: Tensor[(N // 2,), "f32"]):\n    return x + x')
    outcome = tilewright("export", source)
    assert outcome.status == 1 and "--dim n=SIZE" in outcome.err


def test_the_page_names_each_option_and_code():
    page = (HERE.parents[1] / "docs" / "export.md").read_text("utf-8")
    parser = argparse.ArgumentParser(add_help=False)
    importlib.import_module("tilewright.cli.export").add_arguments(parser)
    names = re.findall(r"--[a-z-]+", parser.format_help())
    names += re.findall(
        r"TILEWRIGHT_(?:BAD|NO)_\w+", read_header("tilewright.backends.abi", "types.h")
    )
    assert not [name for name in names if name not in page and name != "--device"]


def build_for_gpu(folder, target):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    options = {"layer": (), "store": ("--donate", "table"), "product": ()}
    reports = [export(folder, name, "--target", target, *own) for name, own in options.items()]
    command = reports[0]["build"]
    sources = [HERE / "caller.c", *(report["files"][1] for report in reports)]
    flags = command[: command.index("-shared")]
    run(*flags, "-x", "cu", "-I", folder, *sources, "-o", folder / "caller")
    return folder / "caller"


def test_nvcc_builds_the_launchers_into_one_program(tmp_path):
    assert build_for_gpu(tmp_path, "nvidia.h200_sxm").is_file()
    assert "abi_map(&" in (tmp_path / "product.cu").read_text()


def test_the_launchers_run(tmp_path, gpu):
    check_messages(run(build_for_gpu(tmp_path, "cuda")))
