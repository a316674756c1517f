"""Structural equality of programs and kernels, up to the renaming of what they mention."""

from __future__ import annotations

import dataclasses
import enum
import functools
import struct
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import FunctionType
from typing import Any, ClassVar, TypeAlias

from tilewright import sym
from tilewright.errors import Span
from tilewright.ir.nodes import Node, Value
from tilewright.ir.types import TensorType
from tilewright.sym.expr import Var, key_of

Parts: TypeAlias = Callable[[Any], Sequence[Any] | None]
"""What must agree in two objects that correspond, or None if that is not known."""


def _is_ours(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] == "tilewright"


def _attributes(thing: Any) -> Sequence[Any] | None:
    if not _is_ours(type(thing)):
        return None
    if dataclasses.is_dataclass(thing):
        return [getattr(thing, field.name) for field in dataclasses.fields(thing)]
    return [*vars(thing).items()]


def _definition(function: FunctionType) -> Sequence[Any] | None:
    place = function.__module__, function.__qualname__, function.__code__.co_firstlineno
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    return (*place, *cells) if _is_ours(function) else None


class Fingerprint:
    """Walks things, and leaves `tokens` that are equal only for walks over equal structures.

    Each object that has an identity, such as a value or a variable, is numbered when it is first
    met. So `seen` of two equal walks lists corresponding objects in the same order.

    An object whose meaning lies in code from outside the package is `opaque`, and equals only
    itself. If there is one, the tokens hold only in this process, and only while it lives.
    """

    PARTS: ClassVar[Mapping[Any, Parts]] = {
        tuple | list: lambda items: items,
        Mapping: lambda table: [part for item in table.items() for part in item],
        frozenset: lambda items: sorted(items, key=key_of),
        range: lambda numbers: (numbers.start, numbers.stop, numbers.step),
        enum.Enum: lambda member: (member.name,),
        bool: lambda flag: (int(flag),),
        float: lambda number: (struct.pack("d", number).hex(),),  # -0.0 is not 0.0
        FunctionType: _definition,
        Value: lambda value: (value.name, value.type),
        Node: lambda n: (n.op, n.operands, n.attrs, n.regions, n.results, n.span),
        Var: lambda var: [x for name, x in vars(var).items() if name not in ("key", "vars")],
        sym.Apply: lambda applied: (applied.function, *applied.args),
        sym.Sym: lambda polynomial: (sym.terms_of(polynomial),),
        object: _attributes,
    }
    """The first class that fits gives the rule."""

    def __init__(self, *things: object) -> None:
        self.tokens: list[Hashable] = []
        self.seen: dict[Any, int] = {}
        self.opaque: list[object] = []
        self._add(things)

    def _add(self, things: Sequence[Any]) -> None:
        append, seen, rule_of = self.tokens.append, self.seen, self._rule
        for thing in things:
            kind: Any = type(thing)
            if kind is int or kind is str or thing is None:
                append(thing)
                continue
            name, is_numbered, parts_of = rule_of(kind)
            if is_numbered:
                count = len(seen)
                if (number := seen.setdefault(thing, count)) < count:
                    append((number,))
                    continue
            if (parts := parts_of(thing)) is None:
                self.opaque.append(thing)
                parts = (id(thing),)
            append((name, len(parts)))
            self._add(parts)

    @classmethod
    @functools.lru_cache(maxsize=1024)
    def _rule(cls, kind: Any) -> tuple[str, bool, Parts]:
        """Spans and types are numbered too, which saves walking each many times."""
        has_identity = kind.__eq__ is object.__eq__ and not issubclass(kind, enum.Enum)
        parts = next(parts for base, parts in cls.PARTS.items() if issubclass(kind, base))
        return kind.__qualname__, has_identity or kind in (Span, TensorType), parts
