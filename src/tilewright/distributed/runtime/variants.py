"""A program with its weights on one rank, compiled for each way that its arguments are sharded."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tilewright import frontend
from tilewright.distributed.chunks import Chunking
from tilewright.distributed.digest import digest
from tilewright.distributed.options import sized_for
from tilewright.distributed.partition import Deliver, as_placed
from tilewright.distributed.program import DeviceProgram, build
from tilewright.distributed.runtime import dtensors, tensors
from tilewright.distributed.runtime.arguments import Argument, read
from tilewright.distributed.runtime.group import Group
from tilewright.distributed.runtime.machine import Rank
from tilewright.distributed.runtime.pieces import Compiler
from tilewright.distributed.shards import Sharding
from tilewright.ir import Function
from tilewright.layout import MeshAxis
from tilewright.pipeline.workload import BUILDING
from tilewright.runtime import signature
from tilewright.schedule.strategy import apply_strategy


class Variant(NamedTuple):
    program: DeviceProgram
    rank: Rank
    name: str
    """With its digest."""


def traced(
    program: Any, dims: Mapping[str, int] | None, weights: Mapping[str, Any], count: int
) -> tuple[Function, list[Argument]]:
    """The function with the dimensions fixed that the weights and the ranks determine."""

    def bound(function: Function) -> list[Argument]:
        parameters = signature.named(function, weights, "to bind a weight to")
        return [read(parameter, weights[parameter.name]) for parameter in parameters]

    with BUILDING:
        sizes = sized_for(program, dims, count)
        function = frontend.trace(program, sizes)
        if found := signature.dims_from((x.parameter, x.outline) for x in bound(function)):
            function = frontend.trace(program, sizes | {v.name: n for v, n in found.items()})
    return function, bound(function)


def named(program: DeviceProgram) -> str:
    return f"`{program.function.name}` ({digest(program)})"


class Variants:
    def __init__(
        self,
        function: Function,
        weights: Sequence[Argument],
        group: Group,
        backend: Compiler,
        chunking: Chunking | None,
        strategy: str | None,
    ) -> None:
        self._group, self._backend, self._chunking = group, backend, chunking
        self._function = apply_strategy(function, strategy)
        self.plain = self._build({}, as_placed)
        """For whole arguments, with results left where they are."""
        self._fixed = self._shardings(weights)
        if self._fixed:
            self.plain = self._build(self._fixed, as_placed)
        self.weights = {}
        for weight in weights:
            at = weight.parameter.position
            index = weight.shard_index(self.plain.params[at], {}, group.rank)
            self.weights[at] = tensors.from_caller(weight.array, index, backend.device).clone()
        self._compiled: dict[tuple[object, ...], Variant] = {}

    def axes_of(self, mesh: Any) -> list[MeshAxis]:
        return dtensors.axes_of(mesh, self._group.users, self.plain.axes, "the mesh")

    def variant(self, arguments: Iterable[Argument], mesh: Any, is_whole: bool) -> Variant:
        """Its results suit DTensors on `mesh`; with none, they are whole or left as they are."""
        deliver: Deliver = (lambda cuts, type: ()) if is_whole else as_placed
        if mesh:
            deliver = functools.partial(dtensors.expressible, self.axes_of(mesh))
        given = self._fixed | self._shardings(arguments)
        params = tuple(given.get(at, own) for at, own in enumerate(self.plain.params))
        results = zip(self.plain.results, self._function.body.results, strict=True)
        key = (params, *(deliver(own.cuts, value.type) for own, value in results))
        if key not in self._compiled:
            program, backend = self._build(given, deliver), self._backend
            pieces = backend.pieces(program, self._group.rank, self.weights)
            rank = Rank(self._group, backend.device, pieces, backend.merge, backend.is_batched, {})
            self._compiled[key] = Variant(program, rank, named(program))
        return self._compiled[key]

    def _build(self, given: Mapping[int, Sharding], deliver: Deliver) -> DeviceProgram:
        with BUILDING:
            return build(self._function, self._group.size, self._chunking, given, deliver)

    def _shardings(self, arguments: Iterable[Argument]) -> dict[int, Sharding]:
        users, axes = self._group.users, self.plain.axes
        return {x.parameter.position: x.sharding(users, axes) for x in arguments if not x.is_whole}
