"""The user's text, and symbolic sizes, as C that is also C++."""

from __future__ import annotations

import os
import re
import string
from collections.abc import Callable, Mapping, Sequence

from tilewright.backends.c_text import expression
from tilewright.ir import Node
from tilewright.ir.control import fields
from tilewright.sym import Int, Var

_SAFE = frozenset(string.ascii_letters + string.digits + " !#$%&'()*+,-./:;<=>@[]^_`{|}~")


def literal(text: str) -> str:
    data = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(b) if chr(b) in _SAFE else f"\\{b:03o}" for b in data) + '"'


def number(value: Int, names: Mapping[Var, str]) -> str:
    """Each of the `names` is an `abi_int`."""

    def widened(digits: re.Match[str]) -> str:
        high, low = divmod(int(digits[0]), 1 << 62)
        return f"(((abi_int){high} << 62) + {low})"

    text = expression(value, names.__getitem__, "abi_int", "abi_{}")
    return re.sub(r"\b\d{19,}\b", widened, text)


def failure(check: Node, values: Sequence[str]) -> str:
    """The statement that reports a failed check, whose message shows these values."""
    span = check.span
    place = f"{os.path.basename(span.file)}:{span.line}: " if span else ""
    pattern, shown = _formatting(check, values, "abi_real")
    arguments = ["TILEWRIGHT_BAD_DATA", literal(place.replace("%", "%%") + pattern), *shown]
    return f"return abi_fail({', '.join(arguments)});"


def printing(node: Node, spell: Callable[[Int], str], printf: str, real: str = "tw_real") -> str:
    """The statement of a `PRINT`. What searches C for our own names finds none in its text."""
    pattern, shown = _formatting(node, [*map(spell, node.attrs["values"])], real)
    text = literal(pattern + "\n").replace("_", r"\137")
    return f"{printf}({', '.join([text, *shown])});"


def _formatting(node: Node, values: Sequence[str], real: str) -> tuple[str, list[str]]:
    """A message as a format and its arguments. The function `real` makes a float of its bits."""
    pattern, shown = "", []
    for text, at, spec in fields(node.attrs["message"]):
        pattern += text.replace("%", "%%").replace("\0", "\\0")
        if at is not None and spec[-1] in "efg":
            pattern += f"%{spec}"
            shown.append(f"{real}({values[at]})")
        elif at is not None:
            pattern += f"%{spec[:-1]}ll{spec[-1]}"
            shown.append(f"(long long)({values[at]})")
    return pattern, shown
