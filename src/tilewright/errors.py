"""Source spans, and the user's errors apart from ours."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple


class Span(NamedTuple):
    """A place in the user's source. Columns count characters from 0; `text` is the whole line."""

    file: str
    line: int
    column: int = 0
    end_column: int = 0
    text: str = ""
    scope: str = ""
    """The modules and functions that it runs in, as in `layers.3.mlp`, once calls are inlined."""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column + 1}" if self.line else self.file

    def excerpt(self) -> list[str]:
        """The line, and a row of carets under the span."""
        if not self.text.strip():
            return []
        rows = [f"{self.line:5} | {self.text.expandtabs(4).rstrip()}"]
        start = len(self.text[: self.column].expandtabs(4))
        end = len(self.text[: self.end_column].expandtabs(4).rstrip())
        if end > start:
            rows.append(f"{'':5} | {' ' * start}{'^' * (end - start)}")
        return rows


class TilewrightError(Exception):
    """The base of every error that a user can cause: a cause, a place and a remedy."""

    def __init__(
        self,
        message: str,
        *,
        span: Span | None = None,
        help: str | None = None,
        notes: Iterable[str] = (),
    ) -> None:
        super().__init__(message)
        self.message = message
        self.span = span
        self.help = help
        self.notes = list(notes)

    def __str__(self) -> str:
        return render("error", self.message, self.span, self.notes, self.help)


class ProgramError(TilewrightError):
    """The program cannot be loaded, or has no meaning."""


class ArgumentError(TilewrightError):
    """An array, a size or an option does not fit the program."""


class ExecutionError(TilewrightError):
    """The program met bad data as it ran, such as an index out of range."""


class ToolchainError(TilewrightError):
    """A tool that compilation needs is missing or does not work."""


class TilewrightWarning(UserWarning):
    """Something legal that is probably a mistake."""


class InternalError(Exception):
    """A fault in Tilewright, never the user's."""


def render(
    severity: str,
    message: str,
    span: Span | None = None,
    notes: Iterable[str] = (),
    help: str | None = None,
) -> str:
    """A diagnostic as compilers print it."""
    rows = (
        [f"{span}: {severity}: {message}", *span.excerpt()] if span else [f"{severity}: {message}"]
    )
    rows += [f"  note: {note}" for note in notes]
    if help:
        rows.append(f"  help: {help}")
    return "\n".join(rows)


def nearest(name: str, choices: Iterable[str]) -> str | None:
    """The choice that `name` most likely misspells, or else the first of which it is a word."""
    known, word = list(choices), name.lower()
    matches = difflib.get_close_matches(name, known, n=1, cutoff=0.6) or [
        choice for choice in known if word in re.findall(r"[^\W_]+", choice.lower())
    ]
    return matches[0] if matches else None


def choose_from(name: object, choices: Iterable[str]) -> str:
    """A remedy for a name that is not among `choices`."""
    known = list(choices)
    near = nearest(str(name), known)
    listing = f"choose from {', '.join(known)}" if known else "there are none"
    return f"did you mean `{near}`? Otherwise {listing}" if near else listing


def one_of(
    choices: Collection[str], name: object, what: str, error: type[TilewrightError] = ProgramError
) -> str:
    """`name`, if it is among `choices`."""
    if not isinstance(name, str) or name not in choices:
        raise error(f"unknown {what} {name!r}", help=choose_from(name, choices))
    return name


def plural(count: float, noun: str) -> str:
    number = f"{count:,.0f}" if count == round(count) else f"{count:,.1f}"
    return f"{number} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"
