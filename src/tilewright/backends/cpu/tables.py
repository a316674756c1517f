"""Writes a very long run of launches as a loop over a table.

A C compiler takes milliseconds for each call in a long function, and more as it grows, but reads a
table at once. Calls that are equal but for their integers are one case of a switch.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from tilewright.backends.cpu import text

_LONGEST_RUN = 256
_INTEGER = re.compile(r"\b(\d+)(?:LL)?\b")


def tabulated(launches: Sequence[list[str]], addresses: Mapping[str, str]) -> list[str]:
    """Each launch is its comments and then its call. `addresses` has the value of each name of a
    buffer, in which buffers differ only by integers."""
    if len(launches) <= _LONGEST_RUN:
        return [line for launch in launches for line in launch]
    calls = [
        _INTEGER.split(re.sub(r"\w+", lambda name: addresses.get(name[0], name[0]), launch[-1]))
        for launch in launches
    ]
    alike: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for at, call in enumerate(calls):
        alike[tuple(call[::2])].append(at)
    cases, rows = [], [""] * len(calls)
    for case, members in enumerate(alike.values()):
        first = calls[members[0]]
        varying = [n for n, word in enumerate(first) if any(calls[at][n] != word for at in members)]
        for at in members:
            rows[at] = "".join(f"{word}, " for word in (case, *(calls[at][n] for n in varying)))
        words = (f"row[{varying.index(n)}]" if n in varying else x for n, x in enumerate(first))
        body = [*launches[members[0]][:-1], "".join(words), f"row += {len(varying)};", "break;"]
        cases += text.block(f"case {case}:", body)
    loop = "for (const int64_t *row = table; row < table + sizeof table / sizeof *table;)"
    return text.block(
        "",
        [
            "static const int64_t table[] = {",
            *(f"  {row}".rstrip() for row in rows),
            "};",
            *text.block(loop, text.block("switch (*row++)", cases)),
        ],
    )
