"""The tuning database as JSON lines: a header, then each task with its trials and its record."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from tilewright.errors import ArgumentError, Span
from tilewright.files import decoded
from tilewright.schedule import trace
from tilewright.tuning.database import Database, checked
from tilewright.tuning.records import Record, Task, Trial

VERSION = 1
_FORMAT = "tilewright tuning"
_KINDS: dict[str, Any] = {"task": Task, "trial": Trial, "record": Record}
_REMEDY = "write it again with `tilewright tune --export`"

Entry: TypeAlias = tuple[str, Task | Trial | Record]
"""A row, and the key of its task."""


def entries_of(database: Database) -> Iterator[Entry]:
    for task in database.tasks():
        for row in filter(None, (task, *database.trials(task.key), database.record(task.key))):
            yield task.key, row


def export(database: Database) -> Iterator[str]:
    yield json.dumps({"format": _FORMAT, "version": VERSION}) + "\n"
    for key, row in entries_of(database):
        yield json.dumps({"kind": type(row).__name__.lower(), "key": key, **row._asdict()}) + "\n"


def read(path: Path) -> list[Entry]:
    """Checks every line of an export."""
    try:
        text = decoded(path.read_bytes(), "replace")
    except OSError as error:
        raise ArgumentError(
            f"cannot read {path}: {error.strerror}", help="check the path"
        ) from None
    lines = [(at, line) for at, line in enumerate(text.split("\n"), 1) if line.strip()]
    entries: list[Entry] = []
    keys: set[str] = set()
    for at, line in lines or [(1, "")]:
        span = Span(str(path), at)
        try:
            fields = json.loads(line)
            if at == lines[0][0] or "format" in fields:  # exports may be joined end to end
                _check_header(fields, span)
            else:
                entries.append(_entry(fields, keys))
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
            message = f"this is not a line of a tuning export: {cause}"
            raise ArgumentError(message, span=span, help=_REMEDY) from None
    return entries


def _check_header(fields: Any, span: Span) -> None:
    if fields["format"] != _FORMAT:
        raise KeyError("format")
    if fields["version"] != VERSION:
        raise ArgumentError(
            f"this export has version {fields['version']}, and this Tilewright reads {VERSION}",
            span=span,
            help="upgrade Tilewright",
        )


def _entry(fields: Any, keys: set[str]) -> Entry:
    kind = _KINDS[fields["kind"]]
    row = checked(kind, [fields[name] for name in kind._fields])
    if kind is Task:
        keys.add(row.key)
    elif fields["key"] not in keys:
        raise ValueError("no earlier line has its task")
    else:
        try:
            trace.parse(row.schedule)
        except ArgumentError as error:
            raise ValueError(error.message) from None
    return fields["key"], row


def merge(database: Database, entries: list[Entry]) -> None:
    """All of them, or none. Of two records for one task, the better stays."""
    with database.transaction():
        for key, row in entries:
            if isinstance(row, Task):
                database.add_task(row)
            elif isinstance(row, Trial):
                database.add_trials(key, [row])
            else:
                database.set_record(key, row, only_if_better=True)
