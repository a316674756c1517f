"""The arguments of a plain method, whose types are learnt from what the method does with them.

An argument that is passed to a @func is a tensor of the annotated type. One that is indexed,
iterated or unpacked is a sequence of further arguments. A length is settled by running the method:

- An iteration yields items for as long as they are drawn. If the method then fails, with the last
  item unused, the sequence is one shorter: `k, v = pair` draws three.
- Where Python needs the length at once, as `len(xs)` and `f(*xs)` do, lengths are tried in turn.

Siblings in a sequence have one length, so the search does not grow with the number of layers. Those
that are sliced have one length for each slice, as layers of two kinds that splice in a cache do.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

from tilewright.errors import ProgramError
from tilewright.frontend.context import current
from tilewright.frontend.values import Tracer, unwrap
from tilewright.ir import Value
from tilewright.ops.specs import TensorSpec, describe

Path: TypeAlias = tuple[str | int, ...]
"""A parameter's name, then indices."""

SLICED: Path = (":",)
"""Ends the pattern of the sequences that are sliced alike."""

_MAX_DRAWN = 4096


class Untyped(ProgramError):
    """Use alone does not tell what an argument is."""


def _pattern(path: Path) -> Path:
    """The same for the siblings in a sequence."""
    return tuple("*" if isinstance(step, int) else step for step in path)


class LengthNeeded(BaseException):
    """Ends a run of the method. `refusal` is the error to give if no length will do."""

    def __init__(self, pattern: Path, refusal: Untyped) -> None:
        self.pattern, self.refusal = pattern, refusal


@dataclass
class Lengths:
    """What one run of a method assumes, and what it shows."""

    known: Mapping[Path, int]
    takes_slices: bool = False
    """An argument that is sliced before any other use is a sequence, and not a tensor."""
    latest: Inferred | None = None
    """The last argument that gave an item without knowing its own length."""
    progress: int = 0
    """How many tensors have been given a type."""

    def overdrawn(self) -> dict[Path, int]:
        """After a failure: the length of a sequence whose iteration may have gone too far."""
        latest = self.latest
        if latest is None or latest.items[latest.drawn - 1].is_used:
            return {}
        return {_pattern(latest.path): latest.drawn - 1}


class Inferred(Tracer):
    """An argument, or a part of one, that has no annotation."""

    def __init__(self, path: Path, lengths: Lengths) -> None:
        self.path, self.lengths = path, lengths
        self.scope = current().builder.scopes[0]
        self.tensor: Value | None = None
        self.items: dict[int, Inferred] = {}
        self.drawn = 0
        self.is_sliced = False
        self.length = lengths.known.get(_pattern(path))

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))

    @property
    def is_used(self) -> bool:
        return self.tensor is not None or any(item.is_used for item in self.items.values())

    @property
    def value(self) -> Value:  # type: ignore[override]
        if self.tensor is None:
            self.refuse("is used as a tensor before any @func has taken it")
        return self.tensor

    def becomes(self, spec: TensorSpec) -> None:
        if self.items:
            self.refuse("is used as a sequence, and then as a tensor")
        self.lengths.progress += 1
        self.tensor = Value(unwrap(spec).type, self.name)

    def refuse(self, problem: str) -> NoReturn:
        raise self._refusal(problem)

    def _refusal(self, problem: str) -> Untyped:
        return Untyped(
            f"the type of `{self.name}` is unknown: it {problem}",
            span=current().builder.span,
            help=f'annotate `{self.path[0]}` with `Tensor[(M, N), "f32"]` or a tuple of such '
            f"types, or give that from outside with `Module.method.typed({self.path[0]}=...)`",
        )

    def _item(self, index: int) -> Inferred:
        if index not in self.items:
            self.items[index] = Inferred((*self.path, index), self.lengths)
        return self.items[index]

    def __len__(self) -> int:
        if self.tensor is not None:
            return int(self.shape[0])
        if self.length is None:
            refusal = self._refusal("is a sequence, and its use does not settle its length")
            raise LengthNeeded(_pattern(self.path), refusal)
        return self.length

    def __bool__(self) -> NoReturn:
        if self.tensor is None:
            self.refuse("is tested before any @func has taken it")
        super().__bool__()

    def __getitem__(self, index: Any) -> Any:
        if self.tensor is not None:
            return super().__getitem__(index)
        if isinstance(index, slice) and self.lengths.takes_slices:
            return self._slice(index)
        if not isinstance(index, int):
            self.refuse(f"is indexed with {describe(index)} before any @func has taken it")
        if index >= 0 and self.length is None:
            return self._item(int(index))
        return self._item(range(len(self))[index])

    def _slice(self, index: slice) -> tuple[Inferred, ...]:
        pattern = (*_pattern(self.path), repr(index), *SLICED)
        if self.length is None:
            if pattern not in self.lengths.known:
                raise LengthNeeded(pattern, self._refusal("is sliced, and has no settled length"))
            self.length = self.lengths.known[pattern]
        self.is_sliced = True
        return tuple(map(self._item, range(self.length)[index]))

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise ProgramError(
            f"a method cannot change its argument `{self.name}`",
            help="collect the new values in a list of your own, and return that",
        )

    def __iter__(self) -> Iterator[Inferred]:  # type: ignore[override]
        if self.tensor is not None:
            super().__iter__()
        return self._draw()

    def _draw(self) -> Iterator[Inferred]:
        for index in itertools.count():
            if self.length is None:
                if index == _MAX_DRAWN:
                    self.refuse("is iterated with nothing to bound its length")
                self.drawn = index + 1
                self.lengths.latest = self
            elif index >= self.length:
                return
            yield self._item(index)

    def parts(self) -> Any:
        """What it turned out to be: a tensor, a tuple of parts, or None if it was not used."""
        if self.tensor is not None or not self.is_used:
            return self.tensor
        used = [index for index, item in self.items.items() if item.is_used or item.is_sliced]
        count = max(used) + 1 if self.length is None else self.length
        return tuple(self._item(index).parts() for index in range(count))

    def __repr__(self) -> str:
        return f"argument `{self.name}`" if self.tensor is None else super().__repr__()
