"""The parts of TileFoundry that a file may mention, and that are refused when they are used."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from tilewright.errors import ProgramError, Span
from tilewright.frontend.context import is_tracing
from tilewright.frontend.locate import line_span

_SEE_THE_DOCS = "docs/tilefoundry.md lists what is left out, and what to write instead"


class Placeholder:
    """With `is_inert`, calling it outside a @func only gives another such object."""

    def __init__(
        self,
        name: str,
        remedy: str = _SEE_THE_DOCS,
        *,
        is_inert: bool = False,
        is_program: bool = False,
        span: Span | None = None,
    ) -> None:
        self._name, self._remedy, self._span = name, remedy, span
        self._is_inert, self.is_program = is_inert, is_program

    def refuse(self) -> NoReturn:
        raise ProgramError(
            f"TileFoundry's `{self._name}` is not supported",
            span=None if is_tracing() else self._span,
            help=self._remedy,
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Placeholder:
        if is_tracing() or not self._is_inert:
            self.refuse()
        return self

    def __getattr__(self, attribute: str) -> Placeholder:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return Placeholder(f"{self._name}.{attribute}", self._remedy, is_inert=self._is_inert)

    def __repr__(self) -> str:
        return self._name


def prim_func(function: Any = None, /, **options: Any) -> Any:
    if function is None:
        return prim_func
    code = function.__code__
    return Placeholder(
        "@prim_func",
        "write it as a @func: Tilewright chooses buffers, barriers and instructions itself",
        is_program=True,
        span=line_span(code.co_filename, code.co_firstlineno),
    )


def runtime_module(module: Any) -> Callable[[type], Placeholder]:
    remedy = (
        f"select the module `{getattr(module, 'name', module)}` itself; to compare it with this "
        "twin, save the twin's results and pass them to `check --expected`"
    )
    return lambda cls: Placeholder("@runtime_module", remedy, is_program=True)


def runtime_func(function: Any) -> Any:
    return function


class RuntimeModule:
    """The base of a twin that is written by hand. It is plain Python, and never a program."""
