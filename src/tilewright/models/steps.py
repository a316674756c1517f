"""A model's step, compiled, with one copy of its weights."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.backends.base import Backend
from tilewright.driver.compile import compile
from tilewright.kernels.sampling import sample
from tilewright.lazy import Array

_LOOKED_UP = "embed_tokens."


class Steps:
    """For the CPU, one program of open sizes packs the weights. Only the embedding is an argument,
    so that the rows which no token needs stay in their file. On a GPU all weights are arguments,
    and programs for one token or one sequence share them with the general one."""

    def __init__(
        self,
        program: Any,
        weights: Mapping[str, Array],
        donate: Sequence[str],
        backend: Backend,
        options: Mapping[str, Any],
    ) -> None:
        self._is_gpu, self._outs = backend.target.is_gpu, dict[tuple[int, int], Any]()
        given = {n: x for n, x in weights.items() if self._is_gpu or n.startswith(_LOOKED_UP)}
        distinct = {_identity(array): array for array in given.values()}
        placed = {key: backend.to_device(array) for key, array in distinct.items()}
        self.arguments = {name: placed[_identity(array)] for name, array in given.items()}

        build = functools.partial(compile, program, donate=donate, **options)
        if self._is_gpu:
            self.compiled = functools.cache(lambda *ones: build(dims=dict.fromkeys(ones, 1)))
        else:
            only = build(weights={n: x for n, x in weights.items() if n not in given})
            self.compiled = functools.cache(lambda *ones: only)
        self.sampler = functools.cache(lambda *sizes: compile(sample(*sizes), **options))

    def __call__(self, **arguments: Array) -> Sequence[Any]:
        """The logits and the likeliest ids are overwritten by the next step that has as many."""
        (batch, tokens), kept = arguments["ids"].shape, len(arguments["kept"])
        sizes = {"batch": batch, "tokens": tokens, "kept": kept}
        step = self.compiled(*(name for name, size in sizes.items() if size == 1))
        results: Sequence[Any] = step(
            **arguments, **self.arguments, out=self._outs.get((batch, kept))
        )
        self._outs = {(batch, kept): (*results[:2], *[None] * len(results[2:]))}
        return results


def _identity(array: Array) -> tuple[Any, ...]:
    """A tied head is the embedding's own memory."""
    return array.ctypes.data, array.shape, array.dtype
