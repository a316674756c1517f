"""`tilewright analyze`: its options, its reports, and what it refuses."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from commands import LINEAR, tilewright, write_program
from pricing import EXAMPLES, H200

GEMM = f"{EXAMPLES}/gemm_tiled.py:GemmSplit"
THREADS = f"{EXAMPLES}/rmsnorm_threads.py"
HEADINGS = {
    "compute-cost": "Compute cost",
    "memory": "Memory",
    "roofline": "Roofline",
    "performance": "Performance (predicted)",
}


def linear_flops(n):
    return 2 * n * 24 * 40 + n * 40


@pytest.mark.parametrize("asked", [[], ["memory"], ["roofline", "compute-cost"], ["performance"]])
def test_flags_choose_the_analyses(asked):
    flags = [f"--{name}" for name in asked]
    expected = [name for name in HEADINGS if name in asked or not asked]
    lines = tilewright("analyze", GEMM, *flags).out.splitlines()
    assert [name for name, heading in HEADINGS.items() if heading in lines] == expected
    report = tilewright("analyze", GEMM, *flags, "--json").json()
    assert report["executed"] == expected == [name for name in HEADINGS if name in report]


def test_the_text_gives_totals_and_costs_beside_the_source():
    out = tilewright("analyze", GEMM).out
    assert "2,166,358,016" in out and "33,554,432" in out
    (line, *_) = (line for line in out.splitlines() if "left = tf.reshard" in line)
    assert line.split()[:2] == ["16", "MiB"]


def test_json_keeps_tilefoundrys_keys(scratch):
    assert tilewright("analyze", THREADS, "out.json", "--json") == (0, "", "")
    report = json.loads(Path("out.json").read_text())
    assert (report["version"], report["module"], report["topology"]) == (1, "PerThread", "cta")
    assert report["wave"] == {"counted": 132, "declared": 512}
    (function,) = report["functions"]
    records = function["function_records"]
    assert function["function"] == "PerThread.norm"
    assert function["totals"]["traffic"]["gmem"] == {"read": 512 * 8192, "write": 512 * 4096}
    assert records["compute-cost"]["flops"]["bf16"] == {"total": 512 * 2048, "per_unit": [2048, 8]}
    assert records["memory"]["traffic"]["storage"]["gmem"]["per_unit"][0]["read"] == 8192
    assert records["memory"]["peaks"][0]["persistent_bytes"] == 513 * 4096
    assert records["roofline"].keys() >= {"compute_ns", "memory_ns", "ideal_ns", "bound_by"}
    assert (records["performance"]["waves"], records["memory"]["errors"]) == (4, [])


def test_each_op_has_its_interval_and_its_loops_trips():
    calls = tilewright("analyze", GEMM, "--json").json()["functions"][0]["calls"]
    times = {call["op"]: call["performance"]["timeline"] for call in calls if "performance" in call}
    assert (times["matmul"]["trips"], times["cast"]["trips"]) == (8, 1)
    last_add = times["add"]["end_ns"] + 7 * times["add"]["stride_ns"]
    assert times["cast"]["start_ns"] == pytest.approx(last_add, abs=0.01)


def test_topology_picks_the_unit():
    report = tilewright("analyze", THREADS, "--json", "--topology", "thread").json()
    assert report["memory"]["traffic_per_unit"]["gmem"] == {"read": 32, "write": 16}


def test_operands_get_their_own_bytes(scratch):
    words = ("analyze", write_program(LINEAR), "--dim", "n=10", "--operands")
    matmul = tilewright(*words, "--json").json()["functions"][0]["calls"][0]
    assert [(x["name"], x["access"], x["bytes"]) for x in matmul["operands"]] == [
        ("x", "read", 10 * 24 * 4),
        ("w", "read", 24 * 40 * 4),
        ("(matmul)", "write", 10 * 40 * 4),
    ]
    assert "Operands" in tilewright(*words).out


def test_an_open_dimension_gives_formulas(scratch):
    words = ("analyze", write_program(LINEAR), "--compute-cost")
    report = tilewright(*words, "--json").json()
    assert report["formulas"]["flops"] == f"{linear_flops(1)} * n"
    assert report["totals"]["flops"] is None
    assert f"{linear_flops(1)} * n" in tilewright(*words).out


def test_sizes_and_targets_are_swept(scratch):
    words = ("analyze", write_program(LINEAR), "--dim", "n=1,4096", "--target", f"cpu,{H200}")
    reports = tilewright(*words, "--json").json()["analyses"]
    expected = [(target, linear_flops(n)) for n in (1, 4096) for target in ("cpu", H200)]
    assert [(r["target"], r["totals"]["flops"]) for r in reports] == expected
    rows = [line.split() for line in tilewright(*words).out.splitlines()[2:]]
    assert [(row[0], row[2]) for row in rows] == [(name, f"{n:,}") for name, n in expected]


def test_source_as_windows_saves_it(scratch):
    text = Path(write_program(LINEAR.replace("1.0", "1.0  # été"))).read_text("utf-8")
    Path("é b.py").write_bytes(text.replace("    ", "\t").replace("\n", "\r\n").encode("utf-8-sig"))
    assert tilewright("analyze", "é b.py", "é.txt", "--dim", "n=2").status == 0
    assert "5      return x @ w + 1.0  # été\n" in Path("é.txt").read_text("utf-8")


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("prog.py report", 1, ["no size is given for `n`", "--dim n=SIZE"]),
        ("prog.py report --dim n=0", 1, ["prog.py:4:", "n=0 is out of range", "from 1 to 4096"]),
        ("prog.py report --dim n=1,5000", 1, ["n=5000 is out of range"]),
        ("prog.py report --dim m=1", 1, ["no dimension `m`", "choose from n"]),
        ("prog.py report --dim n=1.5", 2, ["whole number"]),
        ("prog.py:liner report --dim n=1", 1, ["no program `liner`", "did you mean `linear`"]),
        ("gone.py report", 1, ["gone.py"]),
        ("shape.py report --dim n=1", 1, ["shape.py:5:", "40", "24", "help:"]),
        ("dtype.py report --dim n=1", 1, ["dtype.py:5:", "f16", "f32", "cast"]),
        ("op.py report --dim n=1", 1, ["op.py:5:", "did you mean `tf.matmul`"]),
        ("python.py report --dim n=1", 1, ["python.py:5:", "while", "help:"]),
        (
            "prog.py report --dim n=1 --target h200",
            1,
            ["`h200`", f"mean `{H200}`", "`cuda`"],
        ),
        ("prog.py report --dim n=1 --target cpu,", 2, ["empty name"]),
        ("prog.py report --dim n=1 --topology cta", 1, ["no level `cta`"]),
        ("prog.py report --dim n=1 --stage x", 1, ["unknown stage", "written"]),
        ("prog.py no/report --dim n=1", 1, ["no directory"]),
        ("prog.py . --dim n=1", 1, ["is a directory"]),
        ("prog.py prog.py --dim n=1", 1, ["refusing to overwrite"]),
        ("prog.py link --dim n=1", 1, ["refusing to overwrite link", "as prog.py"]),
        ("prog.py shape.py --dim n=1", 2, ["`shape.py` names a program"]),
        ("prog.py chip.toml --dim n=1 --target chip.toml", 1, ["refusing to overwrite"]),
    ],
)
def test_a_refusal_says_why_and_changes_no_file(scratch, words, status, said):
    write_program(LINEAR)
    write_program(LINEAR.replace("x @ w", "w @ x"), "shape.py")
    write_program(LINEAR.replace('40), "f32"', '40), "f16"'), "dtype.py")
    write_program(LINEAR.replace("x @ w", "tf.matmull(x, w)"), "op.py")
    write_program(LINEAR.replace("return", "while True: return"), "python.py")
    Path("report").write_text("an earlier report")
    Path("chip.toml").write_text(f'version = 1\nextends = "{H200}"\n')
    os.symlink("prog.py", "link")
    before = {path: path.read_bytes() for path in scratch.iterdir()}
    outcome = tilewright("analyze", *shlex.split(words))
    assert (outcome.status, outcome.out) == (status, "")
    assert [text for text in said if text not in outcome.err] == []
    assert {path: path.read_bytes() for path in scratch.iterdir() if path.is_file()} == before


def test_an_overflow_is_not_lost_in_a_file(scratch):
    shutil.copy(EXAMPLES / "gemm_tiled.py", "wide.py")
    Path("wide.py").write_text(Path("wide.py").read_text().replace("128, 128, 64", "128, 128, 512"))
    status, _, err = tilewright("analyze", "wide.py:GemmSplit", "report")
    assert status == 0 and "DOES NOT FIT" in Path("report").read_text()
    assert f"a block needs 262,144 bytes of smem here; {H200} has 232,448" in err
    assert "`left`, line 22: 131,072 bytes" in err and "`right`, line 23: 131,072 bytes" in err


def test_the_command_imports_neither_numpy_nor_the_compiler():
    found = "{'numpy', 'tilewright.schedule', 'tilewright.lower'} & {*sys.modules}"
    code = f"import sys, tilewright.cli as c; c.main(sys.argv[1:]); sys.exit({found} or 0)"
    done = subprocess.run([sys.executable, "-c", code, "analyze", GEMM], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
