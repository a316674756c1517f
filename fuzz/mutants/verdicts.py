"""Runs the command on one mutant, in the current directory, and judges what comes of it."""

import contextlib
import io
import json
import os
import re
import shlex
import sys
import traceback
from pathlib import Path
from typing import NamedTuple

import tilewright
from tilewright.cli import main

PASSES = ("success", "located", "endless")
OUTPUT = "out.json"
"""If a case has a file of this name, its command writes a report there."""
_OUR_BUG = 70
_PACKAGE = os.path.dirname(tilewright.__file__)
_EVALUATORS = tuple(
    f"frontend/{name}.py"
    for name in (
        "choices",
        "expressions",
        "limits",
        "namespace",
        "operators",
        "source",
        "statements",
    )
)
"""These do what the user's Python says, so their exceptions are the user's."""
_FRAME = re.compile(r'File ".*/tilewright/(.*)", line \d+, in (.*)')


class Case(NamedTuple):
    words: list[str]
    files: dict[str, bytes]
    culprits: tuple[str, ...]
    """Patterns, one of which an error must hold: a file's name, with a line if it has lines."""
    environment: tuple[tuple[str, str], ...] = ()
    """Variables, each with a path inside the case's folder."""
    changes: tuple[str, ...] = ()
    """The files and folders that a command which succeeds may write."""

    def write(self, folder):
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)

    def script(self):
        settings = "".join(f'{name}="$PWD/{path}" ' for name, path in self.environment)
        settings += "HF_HUB_OFFLINE=1 TILEWRIGHT_TRACEBACK=1"
        return f"{settings} tilewright {shlex.join(self.words)}\n"


class Verdict(NamedTuple):
    outcome: str
    """One of `PASSES`, or the sort of fault."""
    signature: str = ""
    """Alike for faults of one kind."""
    detail: str = ""


class _Complaints(io.StringIO):
    """Standard error. It notes the exception that is being reported."""

    error = None

    def write(self, text):
        self.error = sys.exception() or self.error
        return super().write(text)


def judge(case):
    case.write(Path())
    out, err = io.StringIO(), _Complaints()
    with _variables(case), contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(case.words)
    said = err.getvalue()
    if status == _OUR_BUG or "Traceback (most" in said:
        error = re.findall(r"internal error: (\w+)", said)
        return Verdict("internal error", " ".join([*error, innermost_frame(said)]), said)
    if damage := _damage(case, status):
        return Verdict("damage", damage, said)
    if status == 0:
        return Verdict("success")
    if stack := _leak(err.error):
        return Verdict("leak", innermost_frame(stack), said + stack)
    error = said[max(0, said.rfind("\n", 0, said.find("error: "))) :]
    if not any(re.search(pattern, error) for pattern in case.culprits):
        return Verdict("unlocated", _gist(error), said)
    return Verdict("located", _gist(error), said)


def _leak(error):
    """The traceback, if the error blames the user's Python for an exception that ours raised."""
    cause = error and error.__cause__
    if cause is None or not error.message.startswith(f"{type(cause).__name__}: "):
        return ""
    file = traceback.extract_tb(cause.__traceback__)[-1].filename
    is_ours = file.startswith(_PACKAGE) and not file.endswith(_EVALUATORS)
    return "".join(traceback.format_exception(cause)) if is_ours else ""


def innermost_frame(stack):
    return ":".join(["", *_FRAME.findall(stack)][-1])


@contextlib.contextmanager
def _variables(case):
    before = {name: os.environ.get(name) for name, _ in case.environment}
    os.environ.update({name: os.path.abspath(path) for name, path in case.environment})
    try:
        yield
    finally:
        for name, value in before.items():
            del os.environ[name]
            os.environ.update({} if value is None else {name: value})


def _damage(case, status):
    found = {str(path): path for path in Path().rglob("*") if path.is_file()}
    for name in sorted({*found, *case.files}):
        content = found[name].read_bytes() if name in found else None
        if status == 0 and name == OUTPUT:
            try:
                json.loads(content, parse_constant=int)
            except ValueError:
                return "the report is not JSON"
        elif content != case.files.get(name) and (status or not name.startswith(case.changes)):
            return f"{name} was {'changed' if name in case.files else 'left behind'}"
    return ""


def _gist(error):
    """The message without its names and numbers."""
    message = error.partition("error: ")[2].partition("\n")[0]
    return re.sub(r"`.*?`|'.*?'|\(.*\)|\[.*\]|-?\d[\d,.]*", "_", message)[:80]
