"""Cases in which a file that the command reads is the mutant."""

import contextlib
import functools
import io
import json
import re
import sqlite3
import tempfile
from pathlib import Path

import tilewright
from mutants import raw
from mutants.verdicts import OUTPUT, Case
from tilewright import backends
from tilewright.cli import main
from tilewright.pipeline import workload
from tilewright.target import load_target, target_names
from tilewright.target.loading import calibration_path
from tilewright.target.spec import FIELDS
from tilewright.tuning.database import Database
from tilewright.tuning.lookup import task_of
from tilewright.tuning.records import OK, Record, Trial

_PROGRAM = b"""\
from tilewright import Mesh, Tensor, Topology, func, tf
@func
def rows(x: Tensor[(40, 72), "f32"]):
    return tf.exp(x) + 1.0
@func
def product(a: Tensor[(96, 64), "f16"], b: Tensor[(64, 128), "f16"]):
    return a @ b
@func
def placed(x: Tensor[(64, 64), "f32"]):
    with Mesh(("cta",), (4,), ("i",)) as m:
        return tf.reshard(tf.sum(tf.reshard(x, (64 @ m.i, 64), "smem"), 1), (64,), "gmem")
@func(topologies=(Topology("gpu", 2),))
def shared(x: Tensor[(64, 64), "f32"]):
    with Mesh(("gpu",), (2,), ("i",)) as m:
        return tf.reshard(tf.reshard(x, (64 @ m.i, 64)) * 2.0, (64, 64))
"""
_FUNCTIONS = ("rows", "product", "placed", "shared")
_BUILDS = (("rows", "cpu"), ("product", "cpu"), ("rows", "nvidia.a100_sxm"))
_BUILDS += (("product", "nvidia.a100_sxm"), ("product", "nvidia.h100_sxm"))
_TOML_VALUES = ("true", '"1"', '""', "[]", "[1, 1, 1]", "{}", "2020-01-01", '"cpu"', '"gpu"')
_TOML_VALUES += ('"chip.toml"', '"."', '"\\u0000"', '"~nobody/a"', '"' + "a" * 300 + '"')
_SCHEDULE_VALUES = ("0", "1", "2", "3", "-1", "4", "8", "16", "24", "64", "256", "9" * 18)
_SCHEDULE_VALUES += ("yes", "no", "auto", "pack", "pad", "2 x 48", "0 x 0", "3 x 4 x 8", "1.5", "")
_COLUMNS = {
    "tasks": ("key", "family", "name", "shapes", "dtypes", "target"),
    "trials": ("task", "schedule", "code", "status", "seconds", "is_predicted", "note"),
    "records": ("task", "schedule", "seconds", "default_seconds", "is_predicted"),
}
_SQL_VALUES = ("NULL", "''", "x'ff00'", "-1", "9e999", "'[[-1]]'", "'[1]'", "'{}'", "'[null]'")
_SQL_VALUES += ("CAST(x'ff' AS TEXT)", "printf('%.*c', 9000, '[')", "'tilewright schedule 2'")


def prepare():
    for name in target_names():
        _target_text(name)
    for build in _BUILDS:
        _schedule(*build)
    _tuned()


def _case(words, name, content, *culprits, **more):
    files = {"prog.py": _PROGRAM, name: content} | ({OUTPUT: b"old"} if OUTPUT in words else {})
    return Case(words, files, culprits, **more)


@contextlib.contextmanager
def _beside_the_program():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("prog.py").write_bytes(_PROGRAM)
        yield


def _printed(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        if main(words):
            raise RuntimeError(f"cannot make a seed with {words}")
    return out.getvalue().encode()


@functools.cache
def _target_text(name):
    """A built-in target, with every figure written out."""
    target, sections = load_target(name), {}
    for key, figure in target.figures.items():
        section, _, field = key.partition(".")
        sections.setdefault(section, []).append(f"{field} = {figure.value}\n")
    body = "".join(f"[{section}]\n{''.join(lines)}" for section, lines in sections.items())
    return f'version = 1\nname = "mine"\nkind = "{target.kind}"\n{body}'.encode()


def _target(random, base):
    if random.random() < 0.5:
        content = _target_text(base)
    else:
        lines = [f'version = 1\nextends = "{base}"\n']
        for key in random.sample([*FIELDS], 3):
            lines.append(f'{key} = {{ value = 1, source = "mine" }}\n')
        content = "".join(lines).encode()
    roll = random.random()
    if roll < 0.45:
        return raw.in_numbers(random, content, rb"(?<!version = )(?<== )\d[\d.e]*")
    if roll < 0.6:
        start, end = random.choice([*re.finditer(rb"(?<== ).*", content)]).span()
        return content[:start] + random.choice(_TOML_VALUES).encode() + content[end:]
    return raw.in_text(random, content)


def target(random):
    source = f"prog.py:{random.choice(_FUNCTIONS)}"
    analyze = ["analyze", source, "--target", "chip.toml"]
    commands = [
        ["targets", "chip.toml"],
        analyze,
        [*analyze, OUTPUT, "--json"],
        [*analyze, "--stage", "scheduled"],
        ["emit", source, "--target", "chip.toml"],
    ]
    (words,) = random.choices(commands, (6, 6, 4, 1, 1))
    content = _target(random, random.choice(target_names()))
    # A target may be sound, and yet too small for the program or of the wrong kind.
    return _case(words, "chip.toml", content, r"chip\.toml", r"prog\.py:\d+")


def calibration(random):
    name = f"config/tilewright/{calibration_path().name}"
    words = ["analyze", f"prog.py:{random.choice(_FUNCTIONS)}", OUTPUT, "--json"]
    environment = (("XDG_CONFIG_HOME", "config"),)
    return _case(words, name, _target(random, "cpu"), re.escape(name), environment=environment)


@functools.cache
def _schedule(function, target):
    with _beside_the_program():
        return _printed("emit", f"prog.py:{function}", "--target", target, "--format", "schedule")


def _other_choices(random, content):
    for _ in range(random.choice((1, 1, 2, 3))):
        start, end = random.choice([*re.finditer(rb"(?<== ).*", content)]).span()
        content = content[:start] + random.choice(_SCHEDULE_VALUES).encode() + content[end:]
    return content


def schedule(random):
    function, target = random.choices(_BUILDS, (8, 3, 3, 1, 1))[0]
    content = random.choice((_other_choices, raw.in_text))(random, _schedule(function, target))
    words = ["emit", f"prog.py:{function}", "--target", target, "--schedule", "my.schedule"]
    return _case(words, "my.schedule", content, r"my\.schedule:\d+", r"prog\.py:\d+")


@functools.cache
def _tuned():
    """A database with a record of `rows`, and its export."""
    text = _schedule("rows", "cpu").decode()
    with _beside_the_program():
        program = tilewright.load("prog.py:rows")
        task = task_of(workload.prepare(program, backends.find()))
        with Database(Path("tuned.sqlite")) as database:
            database.add_task(task)
            trials = [Trial(text, "a", OK, 1e-5, False), Trial(text, "b", "wrong", None, False)]
            database.add_trials(task.key, trials)
            database.set_record(task.key, Record(text, 1e-5, 2e-5, False))
        return Path("tuned.sqlite").read_bytes(), _printed(
            "tune", "--db", "tuned.sqlite", "--export", "-"
        )


def _other_rows(random, content):
    table, columns = random.choice([*_COLUMNS.items()])
    column = random.choice(columns)
    schedule = _other_choices(random, _schedule("rows", "cpu")).decode()
    statements = [
        *[f"UPDATE OR REPLACE {table} SET {column} = {random.choice(_SQL_VALUES)}"] * 8,
        f"UPDATE records SET schedule = '{schedule}'",
        f"ALTER TABLE {table} RENAME COLUMN {column} TO other",
        f"{random.choice(('DROP TABLE', 'DELETE FROM'))} {table}",
        f"PRAGMA {random.choice(('user_version', 'application_id'))} = {random.randrange(3)}",
    ]
    with contextlib.closing(sqlite3.connect(":memory:", isolation_level=None)) as sql:
        sql.deserialize(content)
        sql.execute(random.choice(statements))
        return sql.serialize()


def _other_pages(random, content):
    """Most of a page is zeros, so the changes go near a byte that is not."""
    at = random.choice([found.start() for found in re.finditer(rb"[^\0]{1,16}", content)])
    return content[:at] + raw.in_bytes(random, content[at:], 16)


def database(random):
    content, export = _tuned()
    content = random.choice((_other_rows, _other_pages))(random, content)
    commands = ["tune --export -", "tune --merge more.jsonl", "emit prog.py:rows"]
    words = random.choices(commands, (3, 2, 1))[0].split()
    case = _case(
        words,
        "tuned.sqlite",
        content,
        r"tuned\.sqlite",
        environment=(("TILEWRIGHT_DB", "tuned.sqlite"),),
        changes=("tuned.sqlite",) * ("--merge" in words),
    )
    return case._replace(files=case.files | {"more.jsonl": export})


def export(random):
    content, lines = _tuned()
    if random.random() < 0.6:
        rows = raw.in_data(random, [*map(json.loads, lines.splitlines())])
        lines = "\n".join(map(json.dumps, rows if isinstance(rows, list) else [rows])).encode()
    else:
        lines = raw.in_text(random, lines)
    words = ["tune", "--db", "tuned.sqlite", "--merge", "more.jsonl", "--export", "-"]
    case = _case(words, "more.jsonl", lines, r"more\.jsonl:\d+", changes=("tuned.sqlite",))
    return case._replace(files=case.files | ({"tuned.sqlite": content} if len(lines) % 2 else {}))
