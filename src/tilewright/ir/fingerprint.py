"""Structural equality of programs and kernels, up to the renaming of what they mention."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Hashable, Mapping
from typing import Any

from tilewright import sym
from tilewright.errors import Span
from tilewright.ir.nodes import Node, Op, Value
from tilewright.sym.expr import Var, key_of


class Fingerprint:
    """Walks things, and leaves `tokens` that are equal for two walks over equal structures.

    Each object that has an identity, such as a value or a variable, is numbered when it is first
    met. So `seen` of two equal walks lists corresponding objects in the same order.
    """

    def __init__(self, *things: object) -> None:
        self.tokens: list[Hashable] = []
        self.seen: dict[Any, int] = {}
        self.add(things)

    def add(self, thing: Any) -> None:
        tokens, kind = self.tokens, type(thing)
        if thing is None or kind in (int, str):
            tokens.append(thing)
        elif kind in (bool, float) or isinstance(thing, enum.Enum):
            tokens.append((repr(thing),))  # which tells 0.0 from -0.0, and 1 from True
        elif isinstance(thing, Op):
            tokens.append((kind.__name__, thing.name))
        elif isinstance(thing, Mapping):
            self.add([*thing.items()])
        elif isinstance(thing, frozenset):
            self.add(sorted(thing, key=key_of))
        elif isinstance(thing, tuple | list) and kind is not Span:
            tokens.append((kind.__name__, len(thing)))
            for item in thing:
                self.add(item)
        elif kind is not Span and _is_a_value(kind):
            tokens.append((kind.__name__,))
            self.add(self.parts(thing))
        elif thing in self.seen:
            tokens.append(("seen", self.seen[thing]))
        else:
            self.seen[thing] = len(self.seen)
            tokens.append((kind.__name__,))
            self.add(self.parts(thing))

    def parts(self, thing: Any) -> object:
        """What must agree in two objects that correspond. A subclass may leave out more."""
        if isinstance(thing, Span):
            return [*thing]
        if isinstance(thing, Value):
            return thing.name, thing.type
        if isinstance(thing, Node):
            return thing.op, thing.operands, thing.attrs, thing.regions, thing.results, thing.span
        if isinstance(thing, Var):
            return [part for name, part in vars(thing).items() if name not in ("key", "vars")]
        if isinstance(thing, sym.Apply):
            return thing.function, thing.args
        if isinstance(thing, sym.Sym):
            return sym.terms_of(thing)
        if dataclasses.is_dataclass(thing):
            return [getattr(thing, field.name) for field in dataclasses.fields(thing)]
        return repr(thing)


def _is_a_value(kind: Any) -> bool:
    """Whether two objects of this class can be equal."""
    return kind.__eq__ is not object.__eq__
