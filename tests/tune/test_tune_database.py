"""The database: what `compile` takes from it, and what it does with bad files."""

import contextlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from commands import tilewright
from lowering import code_of, workload_of
from sampling import matmul, space_of

import tilewright as tw
from tilewright import backends
from tilewright.pipeline.workload import prepare
from tilewright.tuning.database import Database
from tilewright.tuning.exchange import entries_of
from tilewright.tuning.location import default_path
from tilewright.tuning.lookup import task_of, under_schedule
from tilewright.tuning.records import Record, Trial

PROGRAM = matmul(24, 16, 16)
SCHEDULE = "tilewright schedule 1\nmatmul0.unroll = 7\n"


@pytest.fixture
def path(scratch, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_DB", str(path := scratch / "tuned? 100%.sqlite"))
    return path


def file_record(path, program=PROGRAM, schedule=SCHEDULE, seconds=1.0, is_predicted=False):
    task = task_of(space_of(program).workload)
    with Database(path) as database:
        database.add_task(task)
        database.add_trials(task.key, [Trial(schedule, schedule, "ok", seconds, is_predicted)])
        database.set_record(task.key, Record(schedule, seconds, 2.0, is_predicted))
    return task.key


def unroll(workload, schedule=None):
    return code_of(workload, schedule).launches[0].choices.unroll


def test_compile_finds_a_record_by_itself(path):
    file_record(path)
    assert tw.compile(matmul(24, 16, 16)).kernels[0].choices.unroll == 7
    assert unroll(space_of(PROGRAM).workload, "default") != 7


@pytest.fixture
def places(scratch, monkeypatch):
    """The database's place in the cache directory, and with the user's data."""
    monkeypatch.delenv("TILEWRIGHT_DB", raising=False)
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(scratch / "cache"))
    monkeypatch.setenv("XDG_DATA_HOME", str(scratch / "data"))
    return scratch / "cache/tuning.sqlite", scratch / "data/tilewright/tuning.sqlite"


def test_a_database_in_the_cache_is_carried_over_whole(places):
    cached, kept = places
    other = matmul(25, 16, 16)
    file_record(cached)
    file_record(cached, other, is_predicted=True)
    before = cached.read_bytes()
    assert unroll(space_of(PROGRAM).workload) == 7 and cached.read_bytes() == before
    with Database(cached) as old, Database(kept) as new:
        assert len(entries := [*entries_of(old)]) == 6 and [*entries_of(new)] == entries
    shutil.rmtree(cached.parent)
    assert unroll(space_of(other).workload) == 7 and default_path() == kept


def test_it_is_merged_once_and_again_if_it_changes(places):
    cached, kept = places
    file_record(cached)
    file_record(kept, schedule=SCHEDULE.replace("7", "5"), seconds=0.5)
    assert unroll(space_of(PROGRAM).workload) == 5
    kept.unlink()
    assert not under_schedule(space_of(PROGRAM).workload, None, lambda trace: trace.steps)
    file_record(cached, matmul(25, 16, 16))
    os.utime(cached, (1, 1))
    assert unroll(space_of(matmul(25, 16, 16)).workload) == 7


def test_one_that_cannot_be_carried_over_is_not_lost(places, scratch):
    cached, kept = places
    file_record(cached)
    (scratch / "data").write_text("a file, where the directory should be")
    assert unroll(space_of(PROGRAM).workload) == 7
    (scratch / "data").unlink()
    file_record(kept)
    cached.write_bytes(damaged := cached.read_bytes()[:5000])
    with pytest.warns(tw.TilewrightWarning, match="was not merged"):
        assert unroll(space_of(PROGRAM).workload) == 7
    assert cached.read_bytes() == damaged


def test_a_record_is_for_one_shape_dtype_and_target(path):
    file_record(path)
    workloads = [
        *map(workload_of, (matmul(25, 16, 16), matmul(24, 16, 16, "f16"))),
        prepare(PROGRAM, backends.find(threads=97)),
        workload_of(PROGRAM, isa="generic"),
        workload_of(PROGRAM, bound=["b"]),
    ]
    assert 7 not in map(unroll, workloads)
    assert not under_schedule(
        space_of(PROGRAM, "nvidia.a100_sxm").workload, None, lambda trace: trace.steps
    )


def test_near_shapes_come_first_and_other_dtypes_never(path):
    for rows in (400, 30, 100):
        file_record(path, matmul(rows, 16, 16), seconds=rows)
    file_record(path, matmul(24, 16, 16, "f16"))
    with Database(path) as database:
        near = database.near(task_of(space_of(PROGRAM).workload))
    assert [record.seconds for record in near] == [30, 100, 400]


def test_a_record_that_no_longer_fits_is_a_warning(path):
    file_record(path, schedule="tilewright schedule 1\nmatmul0.tile_rows = 99\n")
    with pytest.warns(tw.TilewrightWarning, match="so the default schedule is: step 1"):
        assert unroll(space_of(PROGRAM).workload) != 7


def test_a_prediction_never_replaces_a_measurement(path):
    key = file_record(path)
    file_record(path, seconds=0.1, is_predicted=True)
    with Database(path) as database:
        assert database.record(key).seconds == 1.0


def run_sql(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(statement)


DAMAGE = {
    "text": (lambda path: path.write_text("my notes\n" * 100), "is damaged"),
    "one byte": (lambda path: path.write_text("x"), "is damaged"),
    "cut short": (lambda path: path.write_bytes(path.read_bytes()[:9000]), "is damaged"),
    "overwritten": (
        lambda path: path.write_bytes(path.read_bytes()[:4096].ljust(path.stat().st_size, b"?")),
        "is damaged",
    ),
    "newer": (lambda path: run_sql(path, "PRAGMA user_version = 2"), "has version 2"),
    "foreign": (lambda path: run_sql(path, "PRAGMA application_id = 5"), "another program's"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_bad_database_is_an_error_and_is_left_untouched(path, kind):
    spoil, message = DAMAGE[kind]
    file_record(path)
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(tw.ArgumentError, match=message):
        tw.tune(PROGRAM, trials=2)
    with pytest.warns(tw.TilewrightWarning, match=message):
        assert unroll(space_of(PROGRAM).workload) != 7
    assert path.read_bytes() == before
    assert os.listdir() == [path.name]


def test_export_and_merge_keep_the_better_record(path):
    key = file_record(path)
    file_record(Path("other"), schedule=SCHEDULE.replace("7", "5"), seconds=0.5)
    file_record(Path("other"), matmul(8, 8, 8))
    assert tilewright("tune", "--export", "slow.jsonl").status == 0
    assert tilewright("tune", "--db", "other", "--export", "fast.jsonl").status == 0
    for name in ("fast.jsonl", "slow.jsonl", "fast.jsonl"):
        assert tilewright("tune", "--merge", name).status == 0
    with Database(path) as database:
        assert (len(database.tasks()), len(database.trials(key))) == (2, 2)
    assert unroll(space_of(PROGRAM).workload) == 5
    assert tilewright("tune", "--export", path).status == 2
    assert tilewright("tune", "--db", "missing", "--export", "none.jsonl").status == 1


@pytest.mark.parametrize(
    "change",
    [
        {"seconds": "fast"},
        {"seconds": float("nan")},
        {"seconds": None},
        {"schedule": "import os"},
        {"kind": "script"},
        {"key": "unknown"},
        {"is_predicted": "no"},
    ],
)
def test_a_bad_line_is_located_and_nothing_is_merged(path, change):
    file_record(Path("other"))
    *lines, record = tilewright("tune", "--db", "other", "--export", "-").out.splitlines()
    Path("bad.jsonl").write_text("\n".join([*lines, json.dumps(json.loads(record) | change)]))
    status, _, err = tilewright("tune", "--merge", "bad.jsonl")
    assert status == 1 and err.startswith("bad.jsonl:4:1: error: this is not a line")
    assert not path.exists()


WRITER = """
import sys
from pathlib import Path
from tilewright.tuning.database import Database
from tilewright.tuning.records import Trial
with Database(Path(sys.argv[1])) as database:
    for at in range(20):
        database.add_trials("key", [Trial("", f"{sys.argv[2]} {at}", "ok", 1.0, False)])
"""


def test_several_processes_make_and_fill_one_database(path):
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, path, name]) for name in "abc"]
    assert [writer.wait(60) for writer in writers] == [0, 0, 0]
    with Database(path) as database:
        assert len(database.trials("key")) == 60
