"""Generated code is reused for the same program under the same options, and for nothing else."""

import gc
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from lowering import code_of, generated, workload_of

import tilewright as tw
from tilewright import Mesh, Tensor, frontend, func, pipeline, tf
from tilewright.ir import DType, Op
from tilewright.ir.fingerprint import Fingerprint
from tilewright.ops.elementwise import Elementwise
from tilewright.pipeline.cache import cached
from tilewright.schedule.trace import Trace
from tilewright.tuning.database import Database
from tilewright.tuning.lookup import task_of, under_schedule
from tilewright.tuning.records import Record

PROGRAM = """from tilewright import *
N = DimVar("n", 1, 64)
@func
def f(x: Tensor[(N, 8), "f32"], y: Tensor[(N, 8), "f32"], w: Tensor[(8, 8), "f32"], i: Tensor[(), "i32"]):
    assert i != 3, "three"
    z = tf.sum(x @ w, 1, keepdim=True) * 0.0 - y
    return z + 2, tf.cast(z, "f16")
"""  # noqa: E501
H200 = "nvidia.h200_sxm"


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """An entry for each time that the passes run, from an empty cache."""
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    found, run = [], pipeline.run
    monkeypatch.setattr(pipeline, "run", lambda *args: found.append(1) or run(*args))
    return found


@pytest.fixture
def build(tmp_path):
    def code(text=PROGRAM, schedule="default", **options):
        (path := tmp_path / "prog.py").write_text(text)
        workload = workload_of(tw.load(path), **options)
        return under_schedule(workload, schedule, workload.code)

    return code


@pytest.mark.parametrize("target", ["cpu", H200])
def test_the_same_program_runs_no_pass(build, runs, target):
    first, second = build(target=target), build(target=target)
    assert len(runs) == 1
    assert first.source == second.source


def test_programs_that_differ_in_one_thing_share_nothing(build, runs):
    build()
    for count, change in enumerate(
        [
            ("z + 2", "z + 3"),
            ("* 0.0", "* -0.0"),
            ("- y", "- x"),
            ("- y", "+ y"),
            ("1, 64", "1, 65"),
            ("1, 64", "0, 64"),
            ('"n"', '"m"'),
            ('"f16"', '"bf16"'),
            ('"i32"', '"i64"'),
            ("x @ w", 'tf.matmul(x, w, b_layout="NK")'),
            ("i != 3", "i != 4"),
            ("three", "3"),
            ("    assert", "\n    assert"),
        ],
        2,
    ):
        build(PROGRAM.replace(*change))
        assert len(runs) == count, change


def test_a_value_that_no_line_shows_is_in_the_key(runs):
    def program(factor, dtype="f32", most=8, dim=0):
        @func
        def scaled(x: Tensor[(tw.DimVar("n", 1, most), 2), "f32"]):
            return tf.cast(tf.cumsum(x * factor, dim), dtype)

        return scaled

    factors = (0.0, -0.0, 1.0, 1 + 2**-23, math.nan, -math.nan)
    programs = [*map(program, factors), program(0.0, "f16"), program(0.0, most=9)]
    for each in 2 * [*programs, program(0.0, dim=1)]:
        workload_of(each).code(Trace())
    assert len(runs) == len(programs) + 1


def test_each_option_is_in_the_key(build, runs, tmp_path):
    small = tmp_path / "small.toml"
    small.write_text(f'version = 1\nextends = "{H200}"\n[chip]\nunits = 100\n')
    cases = [
        {},
        {"dims": {"n": 5}},
        {"donate": ["y"]},
        {"bound": ["w"]},
        {"matmul_strategy": "pad"},
        {"schedule": "tilewright schedule 1\nedges.strategy = pack"},
        {"target": H200},
        {"target": "nvidia.a100_sxm"},
        {"target": small},
    ]
    for options in 2 * cases:
        build(**options)
    assert len(runs) == len(cases)
    small.write_text(small.read_text().replace("100\n", "101\n"))
    build(target=small)
    assert len(runs) == len(cases) + 1


def test_a_record_takes_effect_after_the_default_was_cached(runs, tmp_path, monkeypatch):
    @func
    def total(x: Tensor[(2, 16384), "f32"]):
        return tf.sum(x, 1)

    monkeypatch.setenv("TILEWRIGHT_DB", str(path := tmp_path / "tuning.sqlite"))
    workload, sources = workload_of(total, H200), set()
    sources.add(under_schedule(workload, None, workload.code).source)
    for parts in (2, 4):
        schedule = f"tilewright schedule 1\nsplit0.parts = {parts}\n"
        with Database(path) as database:
            database.set_record(task_of(workload).key, Record(schedule, 1.0, 2.0, True))
        sources.add(source := under_schedule(workload, None, workload.code).source)
        assert source == code_of(workload, schedule).source
    assert len(sources) == 3


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (1, True),
        (1, 1.0),
        (1, "1"),
        (None, ()),
        ("f32", DType.f32),
        (((1, 2), 3), (1, (2, 3))),
        ({"a": 1}, {"a": 2}),
        (frozenset((1, 2)), frozenset((1, 3))),
        (range(3), range(4)),
        (Elementwise("new", "add"), Elementwise("new", "multiply")),
        (np.float32(0.0), np.float32(-0.0)),
        (np.zeros(5000), np.eye(1, 5000, 2500)[0]),
    ],
    ids=lambda thing: type(thing).__name__,
)
def test_fingerprints_tell_apart_what_equality_or_repr_would_not(first, second):
    assert Fingerprint([first]).tokens != Fingerprint([second]).tokens


def test_code_that_depends_on_foreign_code_is_never_stored(runs, tmp_path):
    class Own(Op):
        pass

    for inputs in (Own("own"), Elementwise("own", lambda x: x), object(), np.zeros(3)):
        assert [cached(inputs, lambda at=at: at) for at in range(2)] == [0, 1]
    assert not (tmp_path / "cache").exists()


def test_no_op_of_ours_keeps_a_program_out_of_the_cache():
    assert tf.add
    modules = [module for name, module in sys.modules.items() if name.startswith("tilewright.ops")]
    ops = {op for module in modules for op in vars(module).values() if isinstance(op, Op)}
    assert len(ops) > 60
    assert not Fingerprint(*ops).opaque


def test_another_process_runs_no_pass_and_would_write_the_same_source(runs):
    example = Path(__file__).parents[2] / "examples" / "gemm_tiled.py"
    script = f"""
import sys, tilewright as tw
from lowering import generated, workload_of
from tilewright import pipeline
from tilewright.schedule.trace import Trace
program, run, pipeline.run = tw.load(r"{example}:GemmSplit"), pipeline.run, None
sources = [workload_of(program, target).code(Trace()).source for target in ("cpu", "{H200}")]
pipeline.run = run
assert sources == [generated(program, target).source for target in ("cpu", "{H200}")]
"""
    program = tw.load(f"{example}:GemmSplit")
    for target in ("cpu", H200):
        workload_of(program, target).code(Trace())
    path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    env = os.environ | {"PYTHONPATH": path, "PYTHONHASHSEED": "123"}
    subprocess.run([sys.executable, "-c", script], check=True, env=env)


@pytest.mark.parametrize("target", ["cpu", H200])
def test_source_does_not_depend_on_what_was_traced_before(target):
    def program(rows):
        @func
        def doubled(x: Tensor[(rows * 4, 8), "f32"]):
            with Mesh(("cta",), (rows, 4), ("row", "column")) as m:
                x[m.row * 4 + m.column] = x[m.row * 4 + m.column] * 2
            return x

        return doubled

    alone = generated(program(3), target).source
    gc.collect()
    earlier = frontend.trace(program(5))  # its `column` is the same axis, and its `row` is not
    assert generated(program(3), target).source == alone
    assert earlier.name == "doubled"


@pytest.mark.parametrize("damage", [lambda x: x[: len(x) // 2], lambda x: b"", lambda x: x[::-1]])
def test_a_damaged_entry_is_a_miss(build, runs, tmp_path, damage):
    source = build().source
    (entry,) = (tmp_path / "cache").rglob("*.pickle")
    entry.write_bytes(damage(entry.read_bytes()))
    assert [build().source, build().source, len(runs)] == [source, source, 2]


def test_a_cache_that_cannot_be_written_still_serves_this_process(build, runs, tmp_path):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    assert build().source == build().source
    assert len(runs) == 1


def test_a_build_leaves_the_collector_as_it_was(build):
    before = gc.get_threshold()
    with pytest.raises(tw.ProgramError):
        build(PROGRAM.replace("x @ w", "w @ x"))
    build()
    assert gc.get_threshold() == before


def test_torch_compile_hits_and_reads_its_own_constants(runs, torch):
    def compiled(table, factor):
        def f(x):
            return (x + torch.tensor(table)) * factor

        torch._dynamo.reset()
        return torch.compile(f, backend="tilewright")(torch.ones(2000))

    table = [0.0] * 2000
    assert compiled(table, 2.0).sum() == 4000
    assert compiled(table, 2.0).sum() == 4000
    assert len(runs) == 1
    table[1000] = 5.0
    assert compiled(table, 2.0).sum() == 4010
    assert compiled(table, 3.0).sum() == 6015
