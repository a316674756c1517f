"""The user's text, and symbolic sizes, as C that is also C++."""

from __future__ import annotations

import os
import re
import string
from collections.abc import Mapping, Sequence

from tilewright.backends.c_text import expression
from tilewright.ir import Node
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
    pattern = place.replace("%", "%%")
    shown: list[str] = []
    for text, field, _, _ in string.Formatter().parse(check.attrs["message"]):
        pattern += text.replace("%", "%%")
        if field is not None:
            pattern += "%lld"
            shown.append(f"(long long)({values[int(field) if field else len(shown)]})")
    return f"return abi_fail({', '.join(['TILEWRIGHT_BAD_DATA', literal(pattern), *shown])});"
