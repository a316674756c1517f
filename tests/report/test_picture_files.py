"""Where `--html` and `--perfetto` may write, and what they leave when they fail."""

import os
import re
from pathlib import Path

import pytest
from commands import LINEAR, tilewright, write_program
from drawn import draw

pytestmark = pytest.mark.usefixtures("scratch")
each_option = pytest.mark.parametrize("option", ["--html", "--perfetto"])


@each_option
@pytest.mark.parametrize("path", ["prog.py", "./prog.py", "soft.html", "hard.html", "chip.toml"])
def test_it_never_overwrites_what_it_reads(option, path):
    write_program(LINEAR)
    Path("chip.toml").write_text('version = 1\nextends = "nvidia.l40s"\n')
    os.symlink("prog.py", "soft.html")
    os.link("prog.py", "hard.html")
    before = Path(path).read_bytes()
    status, _, err = tilewright(
        "analyze", "prog.py", "--dim=n=8", "--target=chip.toml", option, path
    )
    assert status == 1 and "refusing to overwrite" in err
    assert Path(path).read_bytes() == before


@each_option
def test_it_never_overwrites_an_imported_program(option):
    before = Path(write_program(LINEAR, "picture_layers.py")).read_bytes()
    os.symlink("picture_layers.py", "page")
    Path("prog.py").write_text("from picture_layers import linear\n")
    status, _, err = tilewright("analyze", "prog.py:linear", "--dim=n=8", option, "page")
    assert status == 1 and "refusing to overwrite" in err
    assert Path("picture_layers.py").read_bytes() == before


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("--dim n=8 --html old --perfetto ./old", 2, "both write"),
        ("old --dim n=8 --html old", 2, "both write"),
        ("--dim n=8 --html old --perfetto absent/trace", 1, "no directory"),
        ("--dim n=8 --html .", 1, "is a directory"),
        ("--dim n=8 --html other.py", 2, "names a program"),
        ("--dim n=8 --html -", 2, "needs a file"),
        ("--compute-cost --html old", 1, "--dim n=SIZE"),
        ("--dim n=8,99999 --html old", 1, "99"),
    ],
)
def test_a_failure_leaves_the_old_file(words, status, message):
    Path("old").write_text("kept")
    outcome = tilewright("analyze", write_program(LINEAR), *words.split())
    assert outcome.status == status and message in outcome.err
    assert Path("old").read_text() == "kept"
    assert {path.name for path in Path().iterdir()} - {"__pycache__"} == {"old", "prog.py"}


def test_pictures_are_whole_whatever_the_report_holds():
    words = (write_program(LINEAR), "--dim=n=8", "--memory", "--json")
    assert tilewright("analyze", *words, "--html", "part.html") == tilewright("analyze", *words)
    whole = draw("html", "whole.html", "prog.py", "--dim=n=8")
    assert Path("part.html").read_bytes() == whole.read_bytes()


def test_the_page_refers_to_nothing_outside_itself():
    page = draw("html", "page.html", write_program(LINEAR), "--dim=n=8").read_text("utf-8")
    namespaces = ["http://www.w3.org/1999/xhtml", "http://www.w3.org/2000/svg"]
    assert re.findall(r"https?://[^\"]*", page) == namespaces
    assert not re.search(r"\b(src|href)=|url\(|@import", page)


AMONG_OTHERS = '''\
"""private docstring"""
from tilewright import Tensor, func, module, tf
TOKEN = "private constant"
def make():
    key = "private local"
    @func
    def inner(x):
        return tf.tanh(x @ x)
    return inner  # private ending
inner = make()
# private comment
@module(entry="outer")
class Model:
    @func
    def unused(x: Tensor[(8,), "f32"]):
        return x  # private method
    @func
    def outer(x: Tensor[(8,), "f32"]):
        # its own comment
        return inner(x) + x
def main():
    print("private function")
'''


@pytest.mark.parametrize("stage", ["written", "scheduled"])
@pytest.mark.parametrize("form", [[], ["--json"]])
def test_no_report_holds_the_files_other_code(stage, form):
    Path("mixed.py").write_text(AMONG_OTHERS)
    words = ("--stage", stage, "--html", "page.html", "--perfetto", "trace.json", *form)
    status, out, err = tilewright("analyze", "mixed.py:Model", *words)
    assert status == 0
    page = Path("page.html").read_text("utf-8")
    assert "private" not in out + err + page + Path("trace.json").read_text()
    assert "# its own comment" in page and "def inner(x):" in page
    assert "return tf.tanh(x @ x)" in out
