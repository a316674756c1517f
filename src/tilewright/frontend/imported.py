"""A program that another library describes, and that has no source in the language."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from tilewright.errors import ArgumentError, InternalError, ProgramError
from tilewright.frontend.dims import EntryDims
from tilewright.ir import Function
from tilewright.lazy import Array


class NeedsValues(ProgramError):
    """A program's types depend on the elements of the `names` among its `inputs`."""

    def __init__(self, cause: ProgramError, names: Sequence[str], inputs: Sequence[str]) -> None:
        help = (
            f"bind {', '.join(f'`{name}`' for name in names)} in `weights`, or export the model "
            "with a constant there; `tw.compile` alone compiles it for each value"
        )
        super().__init__(cause.message, span=cause.span, help=help)
        self.names, self.inputs = names, inputs


class Imported(ABC):
    name: str
    constants: Mapping[str, Array] = {}
    """The arrays of those of its parameters that it binds itself, in the functions built so far."""
    files: Sequence[Path] = ()
    """Those that it reads beside its own."""
    original: Any = None
    """The program that it is made from, if any."""

    @abstractmethod
    def build(self, dims: EntryDims) -> Function:
        """Its IR. It looks up each of its dimensions in `dims`."""

    def given(self, values: Mapping[str, Any]) -> Imported:
        """The program without these inputs, whose values `build` has asked for."""
        raise InternalError(f"`{self.name}` needs no values")

    def __deepcopy__(self, memo: object = None) -> Self:
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> tuple[Any, ...]:
        raise ArgumentError(
            f"`{self.name}` holds a graph of another library, which cannot be pickled",
            help="pickle the model, or the function that `compile` or `interpret` makes of this",
        )


def constants_of(program: object, function: Function) -> dict[str, Array]:
    """The weights that a program brings for one of its traces."""
    own = program.constants if isinstance(program, Imported) else {}
    return {param.name: own[param.name] for param in function.params if param.name in own}


class Given(Imported):
    """A function that is IR already. Its open dimensions stay so."""

    def __init__(self, function: Function) -> None:
        self.name, self._function = function.name, replace(function, choices=(), warnings=())

    def build(self, dims: EntryDims) -> Function:
        return self._function
