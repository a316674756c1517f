"""Small pieces of C."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

from tilewright import sym
from tilewright.errors import Span
from tilewright.sym import Int, Var

_LONGEST_QUOTE = 120
"""A line is quoted at each kernel that it makes, and a long one may make thousands."""
_LONGEST_SYMBOL = 60


def block(header: str, lines: Iterable[str]) -> list[str]:
    return [f"{header} {{".lstrip(), *(f"  {line}" for line in lines), "}"]


def break_if(condition: Int, spell: Callable[[Int], str]) -> list[str]:
    return [] if condition == 0 else [f"if ({spell(condition)}) break;"]


def task_header(name: str) -> str:
    return (
        f"static int {name}(tw_context *cx, const void *raw, int64_t begin, int64_t end, "
        "char *scratch)"
    )


def integer(value: int) -> str:
    if -(1 << 31) < value < 1 << 31:
        return str(value)
    if -(1 << 63) < value < 1 << 63:
        return f"{value}LL"
    high, low = divmod(value, 1 << 62)
    return f"((tw_wide){integer(high)} * {1 << 62}LL + {low}LL)"


def expression(value: Int, name: Callable[[Var], str], type: str, helper: str) -> str:
    """Its integers have this `type`. `helper` names each function, with `{}` for `min` or `mod`."""

    def call(function: str, args: Sequence[str]) -> str:
        if function == "positive":
            return f"({type})({args[0]} > 0)"
        return functools.reduce(lambda a, b: f"{helper.format(function)}({a}, {b})", args)

    return sym.render(value, name, call)


def product(factors: Iterable[str]) -> str:
    return " * ".join(factor for factor in factors if factor != "1") or "1"


def identifier(name: str, reserved: str = "tw") -> str:
    """The user's name, reduced to what any C compiler takes as the stem of an identifier."""
    stem = "".join(c if c.isascii() and c.isalnum() else "_" for c in name).strip("_")
    return (
        stem if stem[:1].isalpha() and not f"{stem}_".lower().startswith(reserved) else f"v{stem}"
    )


def symbol(name: str, number: int) -> str:
    """A kernel's, as a profiler shows it. No other in the file has this number."""
    return f"{identifier(name[-_LONGEST_SYMBOL:], reserved='tw_')}_k{number}"


def remark(text: str) -> str:
    """A comment, which the user's text cannot end."""
    text = "".join(c if c.isprintable() else " " for c in text)
    return f"/* {text.replace('*/', '* /').replace('/*', '/ *')} */"


def comment(span: Span | None, name: str = "") -> list[str]:
    """The user's line and a launch's name."""
    if span is None:
        return []
    line = span.text.strip()
    line = line if len(line) <= _LONGEST_QUOTE else f"{line[:_LONGEST_QUOTE]}..."
    return [remark(f"line {span.line}: {line}" + f"  ({name})" * bool(name))]
