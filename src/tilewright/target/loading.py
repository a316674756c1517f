"""Finds a target by name or path, and reads its TOML."""

from __future__ import annotations

import functools
import math
import os
import re
import reprlib
import tomllib
import zlib
from pathlib import Path
from typing import Any

from tilewright.errors import ArgumentError, Span, choose_from
from tilewright.files import decoded, user_directory
from tilewright.target.cpu import estimated_target
from tilewright.target.host import host_cpu
from tilewright.target.spec import DTYPES, FIELDS, KINDS, RATES, VERSION, Figure, Target, field_of

_DATA = Path(__file__).parent / "data"
_HEADER = ("version", "name", "description", "kind", "extends", "sources")
_SECTIONS = tuple(dict.fromkeys(key.partition(".")[0] for key in FIELDS))
_FORMS = {
    "count": "a whole number of at least 1",
    "amount": "a number above 0",
    "delay": "a number of at least 0",
    "share": "a number above 0 and at most 1",
    "shape": "three whole numbers, as in [16, 8, 16]",
}


def target_names() -> list[str]:
    return ["cpu", *sorted(path.stem for path in _DATA.glob("*.toml"))]


def load_target(name_or_path: str | os.PathLike[str] | Target) -> Target:
    """A built-in target, or the one that a TOML file describes."""
    if isinstance(name_or_path, Target):
        return name_or_path
    if not isinstance(name_or_path, str | os.PathLike):
        raise ArgumentError(
            f"a target is a name or a path, not {reprlib.repr(name_or_path)}",
            help=f"choose from {', '.join(target_names())}",
        )
    name = os.fspath(name_or_path)
    if name == "cpu" and os.path.isfile(calibrated := calibration_path()):
        return _File(calibrated).target()._replace(name="cpu")
    return _find(name, Path(), ())


def calibration_path() -> Path:
    """The file that, if it exists, stands for `cpu`. Each kind of machine has its own."""
    cpu = host_cpu()
    base = user_directory("XDG_CONFIG_HOME", "~/.config", "~/Library/Application Support")
    identity = zlib.crc32(repr((cpu.name, cpu.l2_bytes, cpu.l3_bytes)).encode())
    return Path(base or "~/.config/tilewright", f"cpu-{cpu.isa}-{cpu.cores}-{identity:08x}.toml")


def _find(name: str, folder: Path, pending: tuple[Path, ...]) -> Target:
    if name == "cpu":
        return estimated_target(host_cpu())
    if name in target_names():
        return _built_in(name)
    path = folder / os.path.expanduser(name)
    if not os.path.isfile(path) and not name.endswith(".toml") and os.sep not in name:
        others = "" if pending else " `cuda` for the GPU that is present,"
        raise ArgumentError(
            f"unknown target `{name}`",
            help=f"{choose_from(name, target_names())},{others} or give the path of a TOML file",
        )
    return _File(path, pending).target()._replace(file=str(path))


@functools.cache
def _built_in(name: str) -> Target:
    return _File(_DATA / f"{name}.toml").target()


class _File:
    def __init__(self, path: Path, pending: tuple[Path, ...] = ()) -> None:
        self.path = path
        self.pending = (*pending, Path(os.path.realpath(path)))
        try:
            self.text = re.sub(r"\r\n?", "\n", decoded(path.read_bytes()))
        except OSError as error:
            raise ArgumentError(
                f"cannot read the target file {path}: {error.strerror}",
                help="check the path; `tilewright targets` lists the built-in names",
            ) from None
        except UnicodeError:
            raise ArgumentError(f"{path} is not UTF-8 text", help="save it as UTF-8") from None

    def error(self, key: str, message: str, help: str, line: int = 0) -> ArgumentError:
        lines = self.text.split("\n")
        for part in key.split(".") if key else ():
            pattern = re.compile(rf"""\s*(\[\s*|\w+\.)?["']?{re.escape(part)}["']?\s*[=\].]""")
            start = max(0, line - 1)
            line = next((n + 1 for n in range(start, len(lines)) if pattern.match(lines[n])), line)
        text = lines[line - 1] if 0 < line <= len(lines) else ""
        span = Span(str(self.path), max(1, line), 0, len(text), text)
        return ArgumentError(message, span=span, help=help)

    def parse(self) -> dict[str, Any]:
        try:
            table = tomllib.loads(self.text)
        except (ValueError, RecursionError) as error:
            found = re.search(r"at line (\d+)", str(error))
            help = "write `key = value` lines under `[section]` headings, and quote any text"
            line = int(found[1]) if found else 0
            raise self.error("", f"this is not TOML: {error}", help, line) from None
        version = table.get("version")
        if type(version) is not int or version != VERSION:
            problem = "states no version" if version is None else f"has version {version!r}"
            raise self.error(
                "version",
                f"this target file {problem}; this Tilewright reads version {VERSION}",
                f"start the file with `version = {VERSION}`, or upgrade Tilewright",
            )
        for key, value in table.items():
            if key not in _HEADER + _SECTIONS:
                raise self.error(key, f"unknown key `{key}`", choose_from(key, _HEADER + _SECTIONS))
            if key in (*_SECTIONS, "sources"):
                if not isinstance(value, dict):
                    raise self.error(key, f"`{key}` is a section", f"write `[{key}]`")
            elif key != "version" and not isinstance(value, str):
                raise self.error(key, f"`{key}` must be text, not {value!r}", "put it in quotes")
        return table

    def target(self) -> Target:
        table = self.parse()
        base = self.base(table["extends"]) if "extends" in table else Target("", "", "gpu", {})
        kind = table.get("kind", base.kind)
        if kind not in KINDS:
            raise self.error("kind", f"unknown kind of chip {kind!r}", choose_from(kind, KINDS))
        figures = dict(base.figures)
        for section in _SECTIONS:
            for name, entry in table.get(section, {}).items():
                key = f"{section}.{name}"
                figures[key] = self.figure(key, entry, table.get("sources", {}))
        missing = [key for key, field in FIELDS.items() if field.required and key not in figures]
        if missing and self.path.parent.resolve() != (_DATA / "parts").resolve():
            raise self.error(
                "",
                f"this target lacks {', '.join(missing)}",
                'add them, or start from a built-in target, as in `extends = "nvidia.h100_sxm"`',
            )
        description = table.get("description", base.description)
        return Target(table.get("name", self.path.stem), description, kind, figures)

    def base(self, name: str) -> Target:
        if "\0" in name:
            raise self.error("extends", "`extends` holds a NUL character", "remove it")
        if Path(os.path.realpath(self.path.parent / name)) in self.pending:
            raise self.error("extends", "this target extends itself", "remove one `extends`")
        try:
            return _find(name, self.path.parent, self.pending)
        except ArgumentError as error:
            error.span = error.span or self.error("extends", "", "").span
            raise

    def figure(self, key: str, entry: Any, sources: dict[str, Any]) -> Figure:
        section, _, name = key.partition(".")
        field = field_of(key)
        if field is None:
            known = [other.partition(".")[2] for other in FIELDS if other.startswith(f"{section}.")]
            choices = dict.fromkeys([*known, *(DTYPES if section in RATES else ())])
            raise self.error(key, f"unknown figure `{key}`", choose_from(name, choices))
        source = self.path.name
        if isinstance(entry, dict) and "value" in entry and entry.keys() <= {"value", "source"}:
            entry, source = entry["value"], str(entry.get("source", source))
        if not _has_form(entry, field.form):
            raise self.error(
                key,
                f"`{key}` ({field.meaning}) must be {_FORMS[field.form]}, not {entry!r}",
                'write a number with no unit or quotes, or `{ value = ..., source = "..." }`',
            )
        value = int(entry) if field.form == "count" else entry
        return Figure(value, str(sources.get(source, source)))


def _has_form(value: Any, form: str) -> bool:
    if form == "shape":
        return isinstance(value, list) and [_has_form(n, "count") for n in value] == [True] * 3
    if type(value) not in (int, float) or not 0 <= value < 1e30:
        return False
    if form == "count":
        return bool(value >= 1 and value == math.floor(value))
    return bool(form == "delay" or (value > 1e-6 and (form == "amount" or value <= 1)))
