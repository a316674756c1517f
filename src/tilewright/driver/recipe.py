"""How a compiled or interpreted function is pickled: as its program, options and weights.

The program travels as the IR that was traced, so it means the same after its file or its globals
change. A weight that was packed has no other copy, so it travels packed, with its code.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.errors import ArgumentError
from tilewright.frontend.dims import EntryDims
from tilewright.frontend.imported import Imported
from tilewright.frontend.pickling import Packed
from tilewright.ir import Function
from tilewright.lazy import Array
from tilewright.runtime import arrays
from tilewright.runtime.memory import dense_copy
from tilewright.runtime.nested import flattened

if TYPE_CHECKING:
    from tilewright.backends.cpu.backend import Build


class _Traced(Imported):
    def __init__(self, function: Function) -> None:
        self.name, self._function = function.name, function

    def build(self, dims: EntryDims) -> Function:
        return self._function

    def __reduce__(self) -> tuple[Any, ...]:
        return _Traced, (self._function,)


@dataclass
class Recipe:
    """`make(program, weights=..., **options)` gives the function again."""

    make: Callable[..., Any]
    program: Any
    options: dict[str, Any]

    @staticmethod
    def of(
        make: Callable[..., Any], function: Function, source: tuple[Any, Any], **options: Any
    ) -> Recipe:
        """`source` is the program and its `dims`, which a schedule's choices must trace again."""
        program, dims = source if function.choices else (_Traced(function), None)
        return Recipe(make, program, {**options, "dims": dims and dict(dims)})

    def __call__(
        self, function: Function, weights: Mapping[int, Array], kind: arrays.Kind
    ) -> tuple[Any, ...]:
        named = {function.params[at].name: array for at, array in weights.items()}
        return _remake, (Packed(self), named, kind)


def _remake(recipe: Recipe, weights: Mapping[str, Array], kind: arrays.Kind) -> Any:
    flat = flattened(recipe.make(recipe.program, weights=weights, **recipe.options))
    flat.kind = kind
    return flat


@dataclass
class PackedRecipe:
    """For code that reads some of its weights only from `packed`."""

    build: Build
    donated: frozenset[int]
    threads: int | None
    packed: Array

    def __call__(
        self, function: Function, weights: Mapping[int, Array], kind: arrays.Kind
    ) -> tuple[Any, ...]:
        unread = self.build.code.unread
        kept = {at: (x.shape, x.dtype) if at in unread else x for at, x in weights.items()}
        code = Packed((function, self.build, self.donated, self.threads))
        return _reload, (code, kept, kind, self.packed)


def _reload(code: Any, kept: Mapping[int, Any], kind: arrays.Kind, packed: Array) -> Any:
    from tilewright.backends.cpu.isa import find_isa
    from tilewright.driver.compile import Bound, Compiled

    function, build, donated, threads = code
    if lacking := set(build.isa.dots) - set(find_isa(build.isa.name).dots):
        raise ArgumentError(
            f"the weights of `{function.name}` are packed for {', '.join(sorted(lacking))}, "
            "which this processor lacks",
            help="compile the program here, from its weights",
        )
    weights = {
        at: np.broadcast_to(np.zeros((), x[1]), x[0]) if isinstance(x, tuple) else dense_copy(x)
        for at, x in kept.items()
    }
    return Compiled(Bound(function, weights, kind, {}), build, donated, threads, packed)
