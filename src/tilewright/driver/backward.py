"""Makes the gradient of a compiled or interpreted function, when autograd first asks for it."""

from __future__ import annotations

import functools
from collections.abc import Container, Mapping
from typing import Any

from tilewright.driver.recipe import Recipe
from tilewright.ir import Function
from tilewright.lazy import Array
from tilewright.runtime.gradients import Differentiate, without_gradient
from tilewright.runtime.memory import dense_copy
from tilewright.runtime.nested import flattened

_MOST_DOUBLED = 1 << 20
"""Bytes of weights that are kept as they came, beside their packed form."""


def differentiator(
    recipe: Recipe, function: Function, weights: Mapping[int, Array], unread: Container[int] = ()
) -> Differentiate:
    """The function holds the `unread` weights only packed; `weights` has views of them."""
    packed = [at for at in weights if at in unread]
    if sum(weights[at].nbytes for at in packed) > _MOST_DOUBLED:
        name = function.params[min(packed)].name
        return without_gradient(
            function, f"its weight `{name}` is only held packed", "pass the weights as arguments"
        )
    names = [param.name for at, param in enumerate(function.params) if at not in weights]
    named = {
        function.params[at].name: dense_copy(array) if at in packed else array
        for at, array in weights.items()
    }
    options = {key: x for key, x in recipe.options.items() if key not in ("donate", "schedule")}

    @functools.cache
    def differentiate(wrt: tuple[int, ...], seeded: tuple[int, ...]) -> Any:
        from tilewright.autodiff.program import grad

        program = grad(recipe.program, [names[at] for at in wrt], cotangents=seeded)
        return flattened(recipe.make(program, weights=named, **options))

    return differentiate
