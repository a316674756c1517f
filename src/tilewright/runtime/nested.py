"""Calls a program with its arguments and results nested as its source has them."""

from __future__ import annotations

from typing import Any, TypeVar, cast

from tilewright.frontend.pickling import Packed
from tilewright.ir import Function, Interface, trees

_Callable = TypeVar("_Callable")


class Nested:
    """Wraps `flat`, which takes and gives flat lists of arrays, and forwards attributes to it."""

    def __init__(self, flat: Any, interface: Interface, out: str) -> None:
        self.flat, self._interface, self._out = flat, interface, out

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        options = {}
        if (out := keywords.pop(self._out, None)) is not None:
            options[self._out] = self._interface.flatten_results(out)
        arrays, named = self._interface.flatten(args, keywords)
        return self._interface.nest(trees.leaves(self.flat(*arrays, **named, **options)))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "flat"), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Nested, (self.flat, Packed(self._interface), self._out)

    def __deepcopy__(self, memo: object = None) -> Nested:
        return self

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        return repr(self.flat)


def nested(flat: _Callable, function: Function) -> _Callable:
    if function.interface is None:
        return flat
    out = "out_" if any(param.name == "out" for param in function.params) else "out"
    return cast("_Callable", Nested(flat, function.interface, out))


def flattened(program: _Callable) -> _Callable:
    return program.flat if isinstance(program, Nested) else program
