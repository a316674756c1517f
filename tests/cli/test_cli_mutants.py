"""A seeded share of fuzz/mutate.py, proof that it sees faults, and the faults that it has found."""

import os
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import LINEAR, tilewright, write_program

FUZZ = Path(__file__).parents[2] / "fuzz"
sys.path.append(str(FUZZ))

from mutants import sources, verdicts, workers  # noqa: E402
from mutants.kinds import KINDS  # noqa: E402

pytestmark = pytest.mark.usefixtures("scratch")


def test_mutants_end_in_success_or_a_located_error():
    slow_to_start = ("torch", "cache", "nodes", "gguf", "config")
    kinds = [kind for kind in KINDS if kind not in slow_to_start]
    command = [sys.executable, FUZZ / "mutate.py", "run", "--count", "400", "--kinds", *kinds]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    total = next(line for line in done.stdout.splitlines() if line.startswith("total"))
    mutants, successes, errors = map(int, total.split()[1:4])
    assert mutants == successes + errors > 350 and min(successes, errors) > 50


def _spin():
    while True:
        pass


PLANTED = {
    "success": lambda: 0,
    "hang": _spin,
    "endless": lambda: exec(compile("while True: pass", "in", "exec")),
    "crash": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "internal error": lambda: 70,
    "damage": lambda: Path("in").write_text("x"),
    "unlocated": lambda: print("error: bad", file=sys.stderr) or 1,
    "located": lambda: print("in:3: error: bad", file=sys.stderr) or 1,
}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_each_sort_of_fault_is_seen(monkeypatch):
    monkeypatch.setattr(verdicts, "main", lambda words: PLANTED[words[0]]())
    found = workers.verdicts(
        lambda name: verdicts.Case([name], {"in": b""}, ("in:",)), PLANTED, 0.5
    )
    assert [verdict.outcome for _, verdict, _ in found] == [*PLANTED]


@pytest.mark.parametrize(
    "text",
    ["open(x)", "import io", "from shutil import x", "x.__class__", "from tilewright import *"],
)
def test_a_mutant_that_could_reach_beyond_the_language_is_not_run(text):
    assert not sources.is_harmless(text.encode())


@pytest.mark.parametrize(
    "words",
    [
        "analyze prog.py",
        "emit prog.py --dim m=3",
        "analyze prog.py --dim n=3 --target slow.toml --perfetto trace.json",
    ],
)
def test_an_error_about_sizes_points_at_the_function(words):
    write_program(LINEAR)
    Path("slow.toml").write_text('version = 1\nextends = "cpu"\nmodel.launch_ns = 1e20\n')
    status, _, err = tilewright(*words.split())
    assert status == 1 and err.startswith("prog.py:4:")


def test_an_unknown_target_points_at_the_function_that_declares_it():
    path = Path(write_program(LINEAR))
    path.write_text(path.read_text().replace("@func", '@func(target="h300")'))
    status, _, err = tilewright("analyze", path, "--dim", "n=3")
    assert status == 1 and err.startswith("prog.py:4:") and "unknown target `h300`" in err


@pytest.mark.parametrize("command", ["emit", "analyze --stage scheduled"])
@pytest.mark.parametrize("line", ["chip.capability = 70", 'kind = "cpu"\nchip.capability = 1'])
def test_a_target_that_takes_no_code_is_named_by_its_file(command, line):
    Path("mine.toml").write_text(f'version = 1\nname = "a"\nextends = "nvidia.l40s"\n{line}\n')
    words = [*command.split(), write_program(LINEAR), "--dim", "n=3", "--target", "mine.toml"]
    status, _, err = tilewright(*words)
    is_priced_as_a_cpu = "cpu" in line and command != "emit"
    assert status == 0 if is_priced_as_a_cpu else "`a` in mine.toml" in err


@pytest.mark.parametrize("shape", [(24,), (3, 25), (0, 24)])
def test_an_array_of_the_wrong_shape_is_named_by_its_file(shape):
    np.save("a.npy", np.zeros(shape, "f4"))
    np.save("b.npy", np.zeros((24, 40), "f4"))
    status, _, err = tilewright("run", write_program(LINEAR), "-i", "a.npy", "-w", "b.npy")
    assert status == 1 and "`x` is read from a.npy" in err and "b.npy" not in err


def test_an_array_that_claims_more_than_any_memory_is_named():
    with open("a.npy", "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (2**54, 24)}
        np.lib.format.write_array_header_1_0(file, header)
    status, _, err = tilewright("run", write_program(LINEAR), "-i", "a.npy", "-w", "random")
    assert status == 1 and "cannot read a.npy: it is damaged" in err


def test_expected_results_that_are_no_numbers_are_named():
    np.save("a.npy", np.array(["text"]))
    status, _, err = tilewright("check", write_program(LINEAR), "--expected", "a.npy")
    assert status == 1 and "--expected a.npy holds" in err


def test_a_database_with_lists_nested_too_deeply_is_damaged():
    from tilewright.tuning.database import Database

    with Database(Path("a.db")), sqlite3.connect("a.db") as sql:
        sql.execute("INSERT INTO tasks VALUES ('', '', '', ?, '[]', '')", ["[" * 100_000])
    sql.close()
    status, _, err = tilewright("tune", "--db", "a.db", "--export", "-")
    assert status == 1 and "a.db is damaged" in err


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("tf.pad(x, ((10**400, 2), (0, 3)))", "too large"),
        ("tf.repeat_interleave(tf.repeat_interleave(x, 2**62, 0), 2**62, 0)", "too large"),
        ("tf.zeros(Tensor[(2**60,) * 20, 'f32'])", "too large"),
        ("Mesh(('cta',), (4,), names=('row',)).T", "this mesh has no axis `T`"),
        ("x + 10**400", "too large for any float"),
        ("tf.full_like(x, value=-(10**400))", "too large for any float"),
        ("tf.rms_norm(x, x[0], eps=10**400)", "too large for any float"),
        ("ModuleList(Parts, 2)[..., :0]", "has no element at"),
        ("ModuleList(Parts, 2)[2]", "has no element at"),
        ("Parts.halve(x)", "no member `halve`"),
    ],
)
def test_what_python_would_stumble_on_is_refused_at_its_line(expression, cause):
    Path("prog.py").write_text(
        "from tilewright import Mesh, ModuleList, Tensor, func, module, tf\n"
        "@module\nclass Parts:\n    @func\n    def half(x: Tensor[(4, 4), 'f32']): return x / 2\n"
        f"@func\ndef main(x: Tensor[(4, 4), 'f32']):\n    return {expression}\n"
    )
    status, _, err = tilewright("analyze", "prog.py:main", "--stage", "scheduled")
    assert status == 1 and err.startswith("prog.py:8:") and cause in err
    assert "Python raised" not in err


def refusal_of(*lines, rows="4", selector=":main"):
    Path("prog.py").write_text(
        "from tilewright import Mesh, Tensor, func, module, tf, tile\n"
        "from tilefoundry.dsl import Layout, ShardLayout, Split\n"
        f"@func\ndef main(x: Tensor[({rows}, 4), 'f32']):\n" + "\n".join(lines) + "\n"
    )
    status, _, err = tilewright("analyze", f"prog.py{selector}", "--target", "nvidia.h200_sxm")
    assert status == 1 and "Python raised" not in err
    return err


@pytest.mark.parametrize("over", ["range(2**63)", "range(-(10**400), 3)", "tile(10**400, 2)"])
def test_a_loop_counts_within_64_bits(over):
    err = refusal_of(f" for i in {over}:", "  x = x * x", " return x")
    assert err.startswith("prog.py:5:") and "counts past 2^63" in err


def test_a_nest_that_runs_too_often_to_price_is_refused():
    nest = [f"{' ' * depth}for i{depth} in range(2**62):" for depth in range(1, 18)]
    err = refusal_of(*nest, f"{' ' * 18}x = x * x", " return x")
    assert err.startswith("prog.py:13:") and "2^512" in err


def test_an_oversized_parameter_is_refused_at_its_line():
    err = refusal_of(" return x[0]", rows="2**63")
    assert err.startswith("prog.py:4:") and "too large" in err


@pytest.mark.parametrize("parts", ["True, (Split(0),)", "Layout((4, 4)), m", "(4, 4), ..."])
def test_a_shard_layout_of_the_wrong_parts_is_refused(parts):
    mesh = " with Mesh(('cta',), (4,), names=('row',)) as m:"
    err = refusal_of(mesh, f"  return tf.reshard(x, ShardLayout({parts}, m))")
    assert err.startswith("prog.py:6:") and "a layout and a tuple of attrs" in err


def test_a_module_with_no_entry_is_located():
    members = (f" @func\n def {name}(x: Tensor[(4,), 'f32']): return x" for name in "ab")
    err = refusal_of(" return x", "@module", "class Parts:", *members, selector=":Parts")
    assert err.startswith("prog.py:9:") and "no entry function" in err


def test_a_target_that_extends_a_name_with_a_nul_is_refused():
    Path("chip.toml").write_text('version = 1\nextends = "a\\u0000b"\n')
    status, _, err = tilewright("targets", "chip.toml")
    assert status == 1 and err.startswith("chip.toml:2:") and "NUL" in err


def test_an_empty_array_too_long_to_cast_is_refused():
    np.save("x.npy", np.empty((2**62, 0), np.uint8))
    Path("prog.py").write_text(
        "from tilewright import Tensor, func\n@func\ndef f(x: Tensor[(4, 4), 'f32']): return x\n"
    )
    status, _, err = tilewright("run", "prog.py", "--interpret", "--inputs", "x.npy", "--cast")
    assert status == 1 and "from x.npy" in err and "too large for f32" in err


def test_an_empty_list_under_a_computed_index_is_refused():
    err = refusal_of(" for i in range(x.shape[0] * 100):", "  x = x + [][i]", " return x")
    assert err.startswith("prog.py:6:") and "empty" in err


def test_a_mesh_times_a_size_is_refused():
    err = refusal_of(" return x", "Mesh(('cta',), (2,), ('i',)) @ 16")
    assert err.startswith("prog.py:6:") and "16 @ mesh" in err


@pytest.mark.parametrize(
    "lines", [(" with Mesh(('cta',), (2,), ('i',)):", "  pass"), (" x = same(x)",)]
)
def test_a_mesh_or_a_callee_that_does_nothing_is_analyzed(lines):
    kind = "x: Tensor[(4, 4), 'f32']"
    Path("prog.py").write_text(
        f"from tilewright import Mesh, Tensor, func\n@func\ndef same({kind}): return x\n"
        f"@func\ndef main({kind}):\n" + "\n".join(lines) + "\n return x + x\n"
    )
    status, out, _ = tilewright("analyze", "prog.py:main", "--target", "nvidia.h200_sxm")
    assert status == 0 and "16 FLOP" in out


def test_a_target_with_huge_blocks_gets_those_that_cuda_allows():
    Path("chip.toml").write_text(
        'version = 1\nextends = "nvidia.h200_sxm"\n[chip]\nblock_threads = 4096\n'
    )
    Path("prog.py").write_text(
        "from tilewright import Tensor, func\n@func\ndef f(x: Tensor[(9999,), 'f32']): return -x"
    )
    Path("wide").write_text("tilewright schedule 1\nmap0.loop0 = 4096\nmap0.warps = 64\n")
    status, _, err = tilewright("emit", "prog.py", "--target", "chip.toml", "--schedule", "wide")
    assert status == 1 and err.endswith("31, 32\n")
