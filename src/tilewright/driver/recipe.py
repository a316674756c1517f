"""How a compiled or interpreted function is pickled: as its program, options and weights.

The program travels as the IR that was traced, so it means the same after its file or its globals
change.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tilewright.frontend.dims import EntryDims
from tilewright.frontend.imported import Imported
from tilewright.frontend.pickling import Packed
from tilewright.ir import Function
from tilewright.lazy import Array
from tilewright.pipeline.workload import Traced
from tilewright.runtime import arrays
from tilewright.runtime.nested import flattened


class _Fixed(Imported):
    def __init__(self, function: Function) -> None:
        self.name, self._function = function.name, function

    def build(self, dims: EntryDims) -> Function:
        return self._function

    def __reduce__(self) -> tuple[Any, ...]:
        return _Fixed, (self._function,)


@dataclass
class Recipe:
    """`make(program, weights=..., **options)` gives the function again."""

    make: Callable[..., Any]
    program: Any
    options: dict[str, Any]

    @staticmethod
    def of(make: Callable[..., Any], traced: Traced, **options: Any) -> Recipe:
        """A program with choices travels as it is, since a schedule must trace it again."""
        program, dims = traced[:2] if traced.function.choices else (_Fixed(traced.function), None)
        return Recipe(make, program, {**options, "dims": dims and dict(dims)})

    def __call__(
        self, function: Function, weights: Mapping[int, Array], kind: arrays.ArrayKind
    ) -> tuple[Any, ...]:
        named = {function.params[at].name: array for at, array in weights.items()}
        return _remake, (Packed(self), named, kind)


def _remake(recipe: Recipe, weights: Mapping[str, Array], kind: arrays.ArrayKind) -> Any:
    flat = flattened(recipe.make(recipe.program, weights=weights, **recipe.options))
    flat.kind = kind
    return flat
