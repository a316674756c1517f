"""Runs a user's file, and picks a program from it."""

from __future__ import annotations

import importlib
import importlib.util
import io
import itertools
import linecache
import os
import re
import sys
import threading
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from tilewright.compat.tilefoundry import aliases, builtins_with_aliases
from tilewright.errors import (
    ArgumentError,
    InternalError,
    ProgramError,
    Span,
    TilewrightError,
    nearest,
)
from tilewright.frontend import Program
from tilewright.frontend.locate import line_span, user_spans
from tilewright.loader.imports import importing_beside
from tilewright.loader.selection import select
from tilewright.onnx import load_onnx

_LOCK = threading.RLock()  # a load changes `sys.path` and `sys.modules` while it lasts
_SERIALS = itertools.count()


def split_selector(source: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """`file.py:Module.function` as its two parts. A colon in the file's own path stays there."""
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(
            f"a source must be a path, not {type(source).__name__}",
            help='write `load("file.py")` or `load("file.py:Name")`',
        )
    text = os.fsdecode(source)
    file, colon, selector = text.rpartition(":")
    if not colon or os.path.isfile(text):
        return Path(text), None
    is_name = not selector.endswith(".py") and re.fullmatch(r"[\w.\[\]]+", selector)
    return (Path(file), selector or None) if is_name or os.path.isfile(file) else (Path(text), None)


def load(source: str | os.PathLike[str]) -> Program:
    """The program that `file.py`, `file.py:func`, `file.py:Module` or `file.py:Module.function`
    names. The file is run as Python. A `model.onnx` is read as ONNX."""
    path, selector = split_selector(source)
    if path.suffix.lower() == ".onnx":
        if selector:
            raise ArgumentError(f"{path} has one program", help=f"leave out `:{selector}`")
        return load_onnx(path)
    return select(path, run_file(path), selector)


def _read(path: Path) -> str:
    try:
        return importlib.util.decode_source(path.read_bytes())
    except OSError as error:
        near = os.path.isdir(path.parent) and nearest(
            path.name, [other.name for other in path.parent.glob("*.py")]
        )
        raise ArgumentError(
            f"cannot read {path}: {error.strerror}",
            help=f"did you mean {path.parent / near}?"
            if near and isinstance(error, FileNotFoundError)
            else "give the path of a Python file, as in `model.py` or `model.py:Name`",
        ) from None
    except (SyntaxError, ValueError, LookupError) as error:
        raise ProgramError(
            f"{path} is not text in the encoding that Python expects: {error}",
            help="save it as UTF-8, or name its encoding in a `# coding: ...` line; "
            "the name of an ONNX file must end in .onnx, and a GGUF file is for `tilewright chat`",
        ) from None


def run_file(path: Path) -> dict[str, Any]:
    """The names that a file defines."""
    file, text = str(path), _read(path)
    module = ModuleType(f"_tilewright_program_{next(_SERIALS)}")
    vars(module).update(__file__=os.path.abspath(path), __builtins__=builtins_with_aliases())
    with _LOCK, aliases(), importing_beside(path.resolve().parent):
        sys.modules[module.__name__] = module
        linecache.cache[file] = (len(text), None, io.StringIO(text).readlines(), file)
        try:
            exec(compile(text, file, "exec", dont_inherit=True), vars(module))
        except InternalError:
            raise
        except (Exception, SystemExit) as error:
            raise _located(error, file) from error
        finally:
            linecache.cache.pop(file, None)
            sys.modules.pop(module.__name__, None)
    return vars(module)


def _located(error: BaseException, file: str) -> TilewrightError:
    own = [
        at
        for frame, at in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_filename == file
    ]
    spans = user_spans(error) or [line_span(file, line) for line in own] or [Span(file, 1)]
    if isinstance(error, TilewrightError):
        result = type(error)(error.message, span=error.span, help=error.help, notes=error.notes)
    elif isinstance(error, SyntaxError):
        result = ProgramError(f"invalid Python: {error.msg}", help="correct the syntax")
        if error.filename and error.lineno:
            start, span = max((error.offset or 1) - 1, 0), line_span(error.filename, error.lineno)
            result.span = span._replace(column=start, end_column=start + 1)
    elif isinstance(error, SystemExit):
        result = ProgramError(
            "the file exits while it is loaded",
            help='put script code under `if __name__ == "__main__":`',
        )
    else:
        missing = isinstance(error, ModuleNotFoundError)
        result = ProgramError(
            f"{type(error).__name__}: {error}",
            help="install that package, or correct the import"
            if missing
            else "the file is run as Python when it is loaded; correct this line",
        )
    result.span = result.span or spans[-1]
    if own and result.span.file != file:
        result.notes.append(f"reached from {file}:{own[-1]}")
    return result
