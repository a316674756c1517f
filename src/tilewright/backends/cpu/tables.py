"""Writes a very long run of statements as a loop over a table.

A C compiler takes milliseconds for each call in a long function, and more as it grows, but reads a
table at once. Statements that are equal but for their integers are one case of a switch.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from tilewright.backends import c_text

_LONGEST_RUN = 256
_INTEGER = re.compile(r"\b(\d+)(?:LL)?\b")
_DECLARATION = re.compile(r"(int64_t|tw_wide) (\w+)(?= = )")


def tabulated(statements: Sequence[list[str]], addresses: Mapping[str, str]) -> list[str]:
    """Each statement is its comments and then one line. `addresses` has the value of each name of
    a buffer, in which buffers differ only by integers."""
    if len(statements) <= _LONGEST_RUN:
        return [line for statement in statements for line in statement]
    declared: dict[str, list[str]] = defaultdict(list)
    for statement in statements:
        if match := _DECLARATION.match(statement[-1]):
            declared[match[1]].append(match[2])
    spellings, before = dict(addresses), []
    after: list[str] = []
    for type, names in declared.items():  # the variables of the run are elements of an array
        before.append(f"{type} {names[0]}all[{len(names)}];")
        spellings |= {name: f"{names[0]}all[{at}]" for at, name in enumerate(names)}
        after += (f"{type} {name} = {spellings[name]};" for name in names)
    lines = (_DECLARATION.sub(r"\2", statement[-1]) for statement in statements)
    spelled = [re.sub(r"\w+", lambda name: spellings.get(name[0], name[0]), x) for x in lines]
    return [*before, *_loop(spelled, [statement[:-1] for statement in statements]), *after]


def _loop(lines: Sequence[str], comments: Sequence[list[str]]) -> list[str]:
    pieces = [*map(_INTEGER.split, lines)]
    alike: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for at, own in enumerate(pieces):
        alike[tuple(own[::2])].append(at)
    cases, rows = [], [""] * len(pieces)
    for case, members in enumerate(alike.values()):
        first = pieces[members[0]]
        varying = [
            n for n, word in enumerate(first) if any(pieces[at][n] != word for at in members)
        ]
        for at in members:
            rows[at] = "".join(f"{word}, " for word in (case, *(pieces[at][n] for n in varying)))
        words = (f"row[{varying.index(n)}]" if n in varying else x for n, x in enumerate(first))
        body = [*comments[members[0]], "".join(words), f"row += {len(varying)};", "break;"]
        cases += c_text.block(f"case {case}:", body)
    loop = "for (const int64_t *row = table; row < table + sizeof table / sizeof *table;)"
    table = c_text.block("static const int64_t table[] =", map(str.rstrip, rows))
    table[-1] += ";"
    return c_text.block("", [*table, *c_text.block(loop, c_text.block("switch (*row++)", cases))])
