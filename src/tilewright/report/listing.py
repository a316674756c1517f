"""The lines of a user's files that a report may show: the program's functions, and no others."""

from __future__ import annotations

import bisect
import linecache
from collections.abc import Sequence

from tilewright.frontend.source import function_lines
from tilewright.report.labels import Record


def own_lines(reports: Sequence[Record]) -> dict[str, dict[int, str]]:
    """For each file, their text by number, in order. Of a file that is gone, the lines that the
    reports quote."""
    quoted: dict[str, dict[int, str]] = {}
    for report in reports:
        for place in (*report["functions"], *report["lines"]):
            if place["file"]:
                quoted.setdefault(place["file"], {})[place["line"]] = place.get("text", "")
    entries = {(f["file"], f["line"]) for report in reports for f in report["functions"]}
    return {
        file: _whole_functions(file, lines, {line for own, line in entries if own == file})
        for file, lines in quoted.items()
    }


def _whole_functions(file: str, quoted: dict[int, str], traced: set[int]) -> dict[int, str]:
    """A line stands for the innermost function around it. One that defines others may be any
    Python, such as the factory of a module, so it is shown only if it is known to be `traced`."""
    text, left = linecache.getlines(file), sorted(quoted)
    functions = sorted(function_lines(text), key=len)
    starts = sorted(lines.start for lines in functions)
    shown = {number: line for number, line in quoted.items() if line}
    for lines in functions:
        inside = _within(left, lines)
        is_innermost = len(starts[_within(starts, lines)]) == 1
        if left[inside] and (is_innermost or traced.intersection(left[inside])):
            del left[inside]
            shown |= {number: text[number - 1].rstrip("\r\n") for number in lines}
    return dict(sorted(shown.items()))


def _within(numbers: list[int], lines: range) -> slice:
    return slice(bisect.bisect_left(numbers, lines.start), bisect.bisect_left(numbers, lines.stop))
