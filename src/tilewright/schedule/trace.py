"""A schedule as text: a version, then one named choice to a line.

    tilewright schedule 1
    matmul0.rows = 64        # a comment
    matmul0.columns = 3 x 48 # three tiles of 48, which must be what the extent needs

It is only ever parsed, never run. A choice that it leaves out takes its default.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, TypeAlias

from tilewright.errors import ArgumentError, Span
from tilewright.files import decoded

VERSION = 1
HEADER = "tilewright schedule"
_STRICT = "# strict: a choice that cannot be honoured is refused"

Option: TypeAlias = int | str

_STEP = re.compile(r"(\w+)\.(\w+)\s*=\s*(\S.*)")
_NUMBER = r"[+-]?[0-9]{1,18}"
_TIMES = r"\s*[x×*]\s*"


class Step(NamedTuple):
    site: str
    name: str
    value: Option | tuple[int, ...]
    """A tuple holds the factors of a loop, outermost first."""
    span: Span | None = None
    heading: str = ""
    """A comment to print above it."""
    comment: str = ""
    """The one that was read above it: for a site's first step, the site's title."""

    @property
    def label(self) -> str:
        return f"{self.site}.{self.name}"

    def __str__(self) -> str:
        parts = self.value if isinstance(self.value, tuple) else (self.value,)
        return f"{self.label} = {' x '.join(map(str, parts))}"


class Trace:
    """Two traces are equal if they make the same choices in the same order."""

    def __init__(self, steps: Iterable[Step] = (), is_strict: bool = False) -> None:
        self.steps = tuple(steps)
        self.is_strict = is_strict
        """Without this mark, a site whose every choice is listed may leave some unmet."""

    def __str__(self) -> str:
        lines = [f"{HEADER} {VERSION}", *[_STRICT] * self.is_strict]
        for step in self.steps:
            lines += ["", f"# {' '.join(step.heading.split())}"] * bool(step.heading)
            lines.append(str(step))
        return "\n".join(lines) + "\n"

    def __repr__(self) -> str:
        return f"<schedule {'; '.join(map(str, self.steps))}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trace) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))


def parse(text: str, file: str = "<schedule>") -> Trace:
    rows = text.removeprefix("\ufeff").splitlines()
    lines = [
        (code.strip(), Span(file, number, len(code) - len(code.lstrip()), len(code), line))
        for number, line in enumerate(rows, 1)
        if (code := line.partition("#")[0]).strip()
    ]
    _check_header(*(lines[0] if lines else ("", Span(file, 1))))
    steps: dict[str, Step] = {}
    for code, span in lines[1:]:
        before, _, comment = rows[span.line - 2].partition("#")
        step = _step(code, span)._replace(comment="" if before.strip() else comment.strip())
        if (first := steps.setdefault(step.label, step)) is not step:
            raise ArgumentError(
                f"`{step.label}` is chosen twice",
                span=span,
                notes=[f"the first is at {first.span}"],
                help="remove one of the two lines",
            )
    return Trace(steps.values(), bool(re.search(r"^#\s*strict\b", text, re.MULTILINE)))


def _check_header(code: str, span: Span) -> None:
    found = re.fullmatch(rf"{HEADER} ([0-9]{{1,9}})", " ".join(code.split()))
    if not found:
        raise ArgumentError(
            "this is not a schedule", span=span, help=f"start it with the line `{HEADER} {VERSION}`"
        )
    if int(found[1]) != VERSION:
        raise ArgumentError(
            f"this schedule has version {found[1]}, and this Tilewright reads version {VERSION}",
            span=span,
            help="upgrade Tilewright, or tune the program again",
        )


def _step(code: str, span: Span) -> Step:
    if found := _STEP.fullmatch(code):
        site, name, value = found.groups()
        if re.fullmatch(_NUMBER, value):
            return Step(site, name, int(value), span)
        if re.fullmatch(rf"{_NUMBER}({_TIMES}{_NUMBER})+", value):
            return Step(site, name, tuple(map(int, re.split(_TIMES, value))), span)
        if value.isidentifier():
            return Step(site, name, value, span)
    raise ArgumentError(
        "expected SITE.NAME = VALUE",
        span=span,
        help="a value is a whole number, a word, or factors such as `4 x 32`",
    )


def load(source: object) -> Trace:
    """A trace, its text, or the path of a file that holds it."""
    if isinstance(source, Trace):
        return source
    if isinstance(source, str) and ("\n" in source or source.startswith(f"{HEADER} ")):
        return parse(source)
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(
            f"a schedule is text or a path, not a {type(source).__name__}",
            help="pass the `schedule` of what `tune` gave, or a file that holds one",
        )
    try:
        content = Path(source).read_bytes()
    except (OSError, ValueError) as error:
        raise ArgumentError(
            f"cannot read the schedule {source}: {getattr(error, 'strerror', error)}",
            help="`tilewright emit SOURCE --format schedule` prints one to start from",
        ) from None
    return parse(decoded(content, "replace"), str(source))
