"""A program that another library describes, and that has no source in the language."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, Self

from tilewright.errors import ArgumentError
from tilewright.frontend.dims import EntryDims
from tilewright.ir import Function


class Imported(ABC):
    name: str

    @abstractmethod
    def build(self, dims: EntryDims) -> Function:
        """Its IR. It looks up each of its dimensions in `dims`."""

    def __deepcopy__(self, memo: object = None) -> Self:
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> tuple[Any, ...]:
        raise ArgumentError(
            f"`{self.name}` holds a graph of another library, which cannot be pickled",
            help="pickle the model, or the function that `compile` or `interpret` makes of this",
        )


class Given(Imported):
    """A function that is IR already, with no open dimension."""

    def __init__(self, function: Function) -> None:
        self.name, self._function = function.name, replace(function, choices=(), warnings=())

    def build(self, dims: EntryDims) -> Function:
        return self._function
