"""A program whose types depend on the values of some inputs, made again for each set of those."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from typing import Any

from tilewright.errors import ArgumentError
from tilewright.frontend.imported import NeedsValues
from tilewright.runtime.conversion import view_of

_MOST_KEPT = 64


def _contents(name: str, value: Any) -> Hashable:
    if type(value) in (bool, int, float):
        return repr(value)
    array, _ = view_of(value, f"argument `{name}`")
    return array.dtype, array.shape, array.tobytes()


class Specializing:
    """`make(values)` gives the function of the other inputs."""

    def __init__(self, need: NeedsValues, make: Callable[..., Any], bound: Any) -> None:
        self._names, self._bound = need.names, dict(bound or {})
        self._inputs = [name for name in need.inputs if name not in self._bound]
        self._make, self._made = make, dict[Hashable, Any]()

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        named = dict(zip(self._inputs, args, strict=False))
        given = named | keywords
        if len(given) < len(args) + len(keywords) or not given.keys() >= {*self._names}:
            raise ArgumentError(
                "an argument is missing, or given twice, or one too many",
                help=f"the arguments are {', '.join(self._inputs)}",
            )
        values = {name: given.pop(name) for name in self._names}
        key = tuple(itertools.starmap(_contents, values.items()))
        if (function := self._made.get(key)) is None:
            if len(self._made) >= _MOST_KEPT:
                self._made.clear()
            function = self._made[key] = self._make(weights=self._bound | values)
        return function(**given)

    def __repr__(self) -> str:
        return f"<function that is made for each value of {', '.join(self._names)}>"
