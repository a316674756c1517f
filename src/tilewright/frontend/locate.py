"""Gives whatever goes wrong in a user's code a place in it."""

from __future__ import annotations

import contextlib
import functools
import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from types import CodeType

from tilewright.errors import ArgumentError, InternalError, ProgramError, Span, TilewrightError

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class MissingAttribute(ProgramError, AttributeError):
    """An attribute error too, so that `hasattr` works."""


@functools.cache
def _is_users(file: str) -> bool:
    libraries = (sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
    return not file.startswith((_PACKAGE, "<frozen", "<string>", *libraries))


def user_spans(error: BaseException) -> list[Span]:
    """The lines of an error's traceback that are neither ours nor a library's, outermost first."""
    return [
        line_span(frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if _is_users(frame.f_code.co_filename)
    ]


def running_span(caller: CodeType) -> Span | None:
    """The innermost line of the user's that is running under a frame of `caller`."""
    found = None
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_code is caller:
            return found
        if found is None and not frame.f_code.co_filename.startswith(_PACKAGE):
            found = line_span(frame.f_code.co_filename, line)
    return None


def line_span(file: str, line: int) -> Span:
    text = linecache.getline(file, line).rstrip("\r\n")
    return Span(file, line, len(text) - len(text.lstrip()), len(text), text)


def located(error: Exception, span: Span) -> Exception:
    """The error to raise for one that came up while the code at `span` was traced."""
    if isinstance(error, InternalError) or (isinstance(error, TilewrightError) and error.span):
        return error
    if isinstance(error, TilewrightError):
        result = error
    elif isinstance(error, RecursionError):
        result = ProgramError(
            "calls, blocks or expressions are nested too deeply here",
            help="flatten the nest, or turn repeated calls into a loop",
        )
    else:
        result = ProgramError(
            f"{type(error).__name__}: {error}",
            help="Python raised this while the function was traced; correct the expression",
        )
        result.__cause__ = error
    result.span = span
    if not isinstance(error, ArgumentError) and (inside := user_spans(error)):
        result.span = inside[-1]
        result.notes += [called_from(span)] * (not span.text.lstrip().startswith("def "))
    return result


@contextlib.contextmanager
def locating(span: Span) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise located(error, span)  # noqa: B904


def called_from(span: Span) -> str:
    return f"called from {span.file}:{span.line}: {span.text.strip()}"
