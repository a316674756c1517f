"""Usage, exit statuses, and output files: what all commands share."""

import argparse
import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
from commands import LINEAR, tilewright, write_program

import tilewright as tw
from tilewright.cli import COMMANDS, common, main
from tilewright.errors import ArgumentError

pytestmark = pytest.mark.usefixtures("scratch")


def test_version_and_help():
    assert tilewright("--version") == (0, f"tilewright {tw.__version__}\n", "")
    overview = tilewright("--help")
    for command in COMMANDS:
        assert f"\n  {command} " in overview.out
        assert tilewright(command, "--help").out.startswith(f"usage: tilewright {command}")
    assert tilewright() == (2, "", overview.out)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("chek prog.py", "did you mean `check`"),
        ("check", "required: SOURCE"),
        ("check prog.py --fast", "unrecognized arguments: --fast"),
        ("check prog.py --dims n=3", "did you mean --dim?"),
        ("check prog.py --dim n 3", "with no space"),
        ("check prog.py --dim m=2 n=3", "with no space"),
        ("check prog.py --dim n", "NAME=SIZE"),
        ("check prog.py --dim n=1.5", "whole number"),
        ("check prog.py --dim n=1 --dim n=2", "`n` twice"),
        ("check prog.py --threads 0", "1 or more"),
        ("check prog.py --seed -1", "whole number"),
        ("check prog.py --fn cosine", "needs --min"),
        ("check prog.py --fn equal --max 1", "--max must follow"),
        ("check prog.py --atol nan", "expected a number"),
        ("check prog.py --out result", "output[0]"),
        ("run prog.py --dim n=1,2", "one size"),
        ("run prog.py -o result.csv", ".safetensors"),
        ("emit prog.py --after nothing", "no pass `nothing`"),
    ],
)
def test_bad_usage_exits_2(words, message):
    write_program(LINEAR)
    status, out, err = tilewright(*words.split())
    assert (status, out) == (2, "")
    assert message in err
    assert "help:" in err


@pytest.mark.parametrize("command", ["check", "bench"])
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("prog.py", "--dim n=SIZE"),
        ("prog.py --dim n=4097", "4096"),
        ("prog.py --dim m=3", "`m`"),
        ("prog.py:liner --dim n=3", "linear"),
        ("absent.py", "absent.py"),
        ("prog.py --dim n=3 --target apple.m2_pro", "cannot generate code"),
        ("prog.py --dim n=3 --json no/report.json", "no directory"),
    ],
)
def test_a_refusal_exits_1(command, words, message):
    write_program(LINEAR)
    status, out, err = tilewright(command, *words.split())
    assert (status, out) == (1, "")
    assert message in err
    assert "help:" in err


def test_a_missing_compiler(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CC", "no-such-cc")
    words = (write_program(LINEAR), "--dim", "n=3")
    status, _, err = tilewright("check", *words)
    assert status == 1
    assert "no-such-cc" in err
    assert tilewright("emit", *words).status == 0
    assert tilewright("run", *words, "-i", "random", "-w", "random", "--interpret").status == 0


def test_a_bad_program_shows_its_line_and_keeps_the_old_report():
    Path("report.json").write_text("old")
    source = write_program(LINEAR.replace("x @ w", "tf.matmull(x, w)"))
    status, _, err = tilewright("check", source, "--dim", "n=3", "--json", "report.json")
    assert status == 1
    assert "prog.py:5:" in err
    assert Path("report.json").read_text() == "old"


def test_what_a_program_prints_stays_out_of_the_json():
    source = write_program(LINEAR + 'print("loading")\n')
    outcome = tilewright("check", "--json", source, "--dim", "n=3")
    assert outcome.json()["version"] == 1
    assert outcome.err == "loading\n"


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (KeyError("x"), 70, "a bug in Tilewright"),
        (RecursionError(), 70, "a bug in Tilewright"),
        (KeyboardInterrupt(), 130, "interrupted"),
        (MemoryError(), 1, "out of memory"),
    ],
)
def test_no_traceback(monkeypatch, error, status, message):
    def fail(args):
        raise error

    monkeypatch.delenv("TILEWRIGHT_TRACEBACK", raising=False)
    monkeypatch.setattr("tilewright.cli.emit.run", fail)
    outcome = tilewright("emit", "prog.py")
    assert outcome.status == status
    assert message in outcome.err


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "tilewright", "emit", write_program(LINEAR)]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_help_imports_no_numpy():
    script = "import sys, tilewright.cli as c; c.main(['--help']); sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


@pytest.mark.parametrize("command", ["analyze", "check", "bench", "run", "tune", "emit", "export"])
def test_a_thousands_separator_is_named(command):
    words = ["-o", "out"] * (command == "export")
    status, out, err = tilewright(command, write_program(LINEAR), "--dim", "n=1,024", *words)
    assert (status, out) == (2, "")
    assert "thousands separator in `1,024`" in err and "write 1024 or 1_024" in err


@pytest.mark.parametrize(
    "sizes",
    ["1,000", "8,192", "16,384", "14,336", "1,048,576", "512,1,024", "4096,8,192", "2,k=1,536"],
)
def test_a_separator_is_found_anywhere_in_a_list(sizes):
    with pytest.raises(common.UsageError, match="thousands separator"):
        common.parse_dims(argparse.Namespace(dim=[f"m={sizes}"]))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "sizes", ["1,128", "0,37", "128,256", "64,512", "16, 384", "0,100", "1,100,333", "7,1000"]
)
def test_a_sweep_is_no_separator(sizes):
    dims = common.parse_dims(argparse.Namespace(dim=[f"m={sizes}"]))
    assert dims == {"m": [*map(int, sizes.split(","))]}


def test_what_may_be_a_sweep_is_one_and_says_so():
    status, out, err = tilewright("analyze", write_program(LINEAR), "--dim", "n=3,257", "--json")
    assert status == 0 and out.count('"dims"') == 2
    assert "thousands separator in `3,257`" in err and "gives 3 and 257" in err
    assert "write 1000" in tilewright("tune", "prog.py", "--trials", "1,000").err


def test_dims_in_either_spelling():
    args = argparse.Namespace(dim=["m=1,2", "n=8_192, k = 4,5"])
    assert common.parse_dims(args) == {"m": [1, 2], "n": [8192], "k": [4, 5]}
    assert [(dims["m"], dims["k"]) for dims in common.each_dims(args)] == [
        (1, 4),
        (1, 5),
        (2, 4),
        (2, 5),
    ]


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_the_source_is_never_overwritten(link):
    source = Path(write_program(LINEAR))
    before = source.read_bytes()
    link(source, "other.txt")
    for path in (source, "./prog.py", "other.txt"):
        status, _, err = tilewright("emit", source, "-o", path)
        assert status == 1
        assert "refusing to overwrite" in err
    assert source.read_bytes() == before


def test_output_is_whole_or_absent():
    Path("report").write_text("old")
    output = common.open_output("report", protect=[])
    with pytest.raises(ArgumentError, match="No space left"), output as file:
        file.write(b"half")
        raise OSError(28, "No space left on device")
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"report": "old"}


def test_output_keeps_links_and_permissions():
    Path("report").touch(0o600)
    Path("link").symlink_to("report")
    common.write_output("link", "é", protect=[])
    assert Path("link").is_symlink()
    assert Path("report").read_bytes() == b"\xc3\xa9"
    assert Path("report").stat().st_mode & 0o777 == 0o600


def test_output_to_a_pipe_does_not_replace_it():
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    common.write_output("pipe", "text", protect=[])
    assert os.read(reader, 99) == b"text"
    os.close(reader)


@pytest.mark.parametrize("errors", ["strict", "surrogateescape"])
def test_an_ascii_terminal_gets_escapes(monkeypatch, errors):
    Path("chip.toml").write_text('version = 1\nextends = "nvidia.l40s"\nname = "café"\n', "utf-8")
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii", errors))
    assert main(["targets", "chip.toml"]) == 0
    assert b"caf\\xe9" in out.buffer.getvalue()
