"""The tuning database: one SQLite file that any number of processes may share.

Each write is a transaction of its own, so a process that is killed loses only the trial that it
was running. All that it holds is text and numbers.
"""

from __future__ import annotations

import contextlib
import json
import math
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_origin, get_type_hints

from tilewright.errors import ArgumentError
from tilewright.tuning.records import OK, Record, Task, Trial

VERSION = 1
_APPLICATION = int.from_bytes(b"TWdb", "big")
_WAIT_SECONDS = 60
_TABLES = (
    "tasks (key TEXT PRIMARY KEY, family TEXT, name TEXT, shapes TEXT, dtypes TEXT, target TEXT)",
    "trials (task TEXT, schedule TEXT, code TEXT, status TEXT, seconds REAL, is_predicted INTEGER,"
    " note TEXT, UNIQUE (task, code, is_predicted))",
    "records (task TEXT PRIMARY KEY, schedule TEXT, seconds REAL, default_seconds REAL,"
    " is_predicted INTEGER)",
)
_Row = TypeVar("_Row", Task, Trial, Record)


def checked(kind: type[_Row], values: Sequence[Any]) -> _Row:
    """A row from outside. Raises ValueError if a field is not what its type says."""
    fields: list[Any] = []
    for (name, hint), value in zip(get_type_hints(kind).items(), values, strict=True):
        if hint is bool and value in (0, 1):
            value = bool(value)
        elif name.endswith("seconds"):
            is_time = type(value) in (int, float) and 1e-12 < value < 1e12
            if not (is_time or (value is None and kind is Trial and OK not in fields[2:])):
                raise ValueError(f"`{name}` is not a time")
        elif not isinstance(value, get_origin(hint) or hint):
            raise ValueError(f"`{name}` has the wrong type")
        elif name == "shapes" and not all(map(_is_shape, value)):
            raise ValueError("`shapes` are not lists of sizes")
        elif isinstance(value, str):
            value.encode()
        fields.append(value)
    return kind(*fields)


def _with_lists(task: Sequence[Any]) -> tuple[Any, ...]:
    return (*task[:3], json.loads(task[3]), json.loads(task[4]), task[5])


def _is_shape(shape: object) -> bool:
    return isinstance(shape, list) and all(type(n) is int and 0 <= n < 1 << 63 for n in shape)


class Database:
    def __init__(self, path: Path, *, writes: bool = True) -> None:
        """Makes the file if it `writes`. A file that it cannot use is left as it is."""
        self.path = path
        with self._guarded():
            if writes:
                path.parent.mkdir(parents=True, exist_ok=True)
            address = f"{path.absolute().as_uri()}?mode={'rwc' if writes else 'rw'}"
            self._sql = sqlite3.connect(address, _WAIT_SECONDS, isolation_level=None, uri=True)
            try:
                self._is_blank = self._examine(thoroughly=writes)
                if self._is_blank and writes:
                    self._create()
            except BaseException:
                self._sql.close()
                raise

    def __enter__(self) -> Database:
        return self

    def __exit__(self, *_: object) -> None:
        self._sql.close()

    def _examine(self, *, thoroughly: bool) -> bool:
        """Whether it is still blank."""
        self._sql.execute("PRAGMA trusted_schema = OFF")
        application, version, tables = self._sql.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if (application, version, tables) == (0, 0, 0):
            if self.path.stat().st_size == 1:  # SQLite takes one byte for an empty database
                raise ValueError("file is not a database")
            return True
        if application != _APPLICATION:
            raise ArgumentError(
                f"{self.path} is another program's database", help="choose another path"
            )
        if version != VERSION:
            raise ArgumentError(
                f"the tuning database {self.path} has version {version}, "
                f"and this Tilewright reads version {VERSION}",
                help="upgrade Tilewright, or choose another path",
            )
        if thoroughly and (fault := self._sql.execute("PRAGMA quick_check(1)").fetchone()[0]) != OK:
            raise ValueError(" ".join(fault.split()))
        return False

    def _create(self) -> None:
        with self.transaction():
            for table in _TABLES:
                self._sql.execute(f"CREATE TABLE IF NOT EXISTS {table}")
            self._sql.execute(f"PRAGMA application_id = {_APPLICATION}")
            self._sql.execute(f"PRAGMA user_version = {VERSION}")
        self._is_blank = False

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, ValueError, TypeError, RecursionError) as error:
            name = getattr(error, "sqlite_errorname", "SQLITE_ERROR")
            if isinstance(error, OSError) or not name.startswith(
                ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")
            ):
                raise ArgumentError(
                    f"cannot use the tuning database {self.path}: {error}",
                    help="check the path, its permissions and the free space",
                ) from None
            raise ArgumentError(
                f"the tuning database {self.path} is damaged: {error}",
                notes=["it was left as it is"],
                help="move it away to start afresh, then merge an export if you have one",
            ) from None

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        if self._sql.in_transaction:
            yield
            return
        with self._guarded(), self._sql:
            self._sql.execute("BEGIN IMMEDIATE")
            yield

    def _rows(self, kind: type[_Row], query: str, *values: object) -> list[_Row]:
        if self._is_blank:
            return []
        with self._guarded():
            columns = ", ".join(kind._fields)
            rows: list[Any] = self._sql.execute(f"SELECT {columns} {query}", values).fetchall()
            if kind is Task:
                rows = [*map(_with_lists, rows)]
            return [checked(kind, row) for row in rows]

    def tasks(self) -> list[Task]:
        return self._rows(Task, "FROM tasks ORDER BY rowid")

    def trials(self, key: str) -> list[Trial]:
        return self._rows(Trial, "FROM trials WHERE task = ? ORDER BY rowid", key)

    def record(self, key: str) -> Record | None:
        return next(iter(self._rows(Record, "FROM records WHERE task = ?", key)), None)

    def near(self, task: Task) -> list[Record]:
        """The records of the same program at other shapes, nearest first."""

        def distance(other: Task) -> float:
            sizes = ([size for shape in t.shapes for size in shape] for t in (task, other))
            return sum(abs(math.log((a + 1) / (b + 1))) for a, b in zip(*sizes, strict=False))

        others = self._rows(Task, "FROM tasks WHERE family = ? AND key != ?", task.family, task.key)
        return [*filter(None, (self.record(other.key) for other in sorted(others, key=distance)))]

    def add_task(self, task: Task) -> None:
        row = (*task[:3], json.dumps(task.shapes), json.dumps(task.dtypes), task.target)
        with self.transaction():
            self._sql.execute("INSERT OR IGNORE INTO tasks VALUES (?, ?, ?, ?, ?, ?)", row)

    def add_trials(self, key: str, trials: Iterable[Trial]) -> None:
        """Of two trials of the same code, the first stays, unless the second found a fault."""
        with self.transaction():
            self._sql.executemany(
                "INSERT INTO trials VALUES (?, ?, ?, ?, ?, ?, ?)"
                " ON CONFLICT (task, code, is_predicted) DO UPDATE"
                " SET status = excluded.status, seconds = excluded.seconds, note = excluded.note"
                " WHERE status = 'ok' AND excluded.status != 'ok'",
                [(key, *trial) for trial in trials],
            )

    def set_record(self, key: str, record: Record, *, only_if_better: bool = False) -> None:
        """A prediction never replaces a measurement."""
        with self.transaction():
            old, compared = self.record(key), 2 if only_if_better else 1
            if old is None or record.merit[:compared] >= old.merit[:compared]:
                self._sql.execute("REPLACE INTO records VALUES (?, ?, ?, ?, ?)", (key, *record))
