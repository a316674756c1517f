"""A program with its weights on one rank, compiled for each way that its arguments are sharded."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewright.backends.base import Code, RankProgram
from tilewright.distributed.digest import digest
from tilewright.distributed.mesh import mesh_axes
from tilewright.distributed.options import Devices
from tilewright.distributed.partition import held_params
from tilewright.distributed.program import partitioned
from tilewright.distributed.shards import Sharding, declared
from tilewright.ir import Function
from tilewright.layout import MeshAxis
from tilewright.pipeline.workload import Workload
from tilewright.ranks import dtensors, tensors
from tilewright.ranks.arguments import Argument, read
from tilewright.ranks.exchange import Rank
from tilewright.runtime import signature
from tilewright.schedule.inline import inline
from tilewright.schedule.strategy import apply_strategy
from tilewright.schedule.trace import Trace
from tilewright.sym.memo import BUILDING


@dataclass
class RankVariant:
    workload: Workload
    devices: Devices
    schedule: Trace
    weights: Mapping[int, Any]

    @functools.cached_property
    def facts(self) -> dict[str, str]:
        """What all ranks must agree on. A program that devices cannot run is refused here."""
        function, strategy = self.workload.function, self.workload.options.matmul_strategy
        with BUILDING:
            hashed = digest(function, partitioned(apply_strategy(function, strategy), self.devices))
        steps = "; ".join(map(str, self.schedule.steps)) or "the default"
        return {"the program": f"`{function.name}` ({hashed})", "the schedule": steps}

    @functools.cached_property
    def code(self) -> Code:
        return self.workload.code(self.schedule)

    @functools.cached_property
    def run(self) -> RankProgram:
        function, options = self.workload.function, self.workload.options
        return options.backend.on_tensors(self.code, function, self.weights, options.donated)


def read_weights(function: Function, weights: Mapping[str, Any]) -> list[Argument]:
    parameters = signature.named(function, weights, "to bind a weight to")
    return [read(parameter, weights[parameter.name]) for parameter in parameters]


class Variants:
    def __init__(
        self, workload: Workload, schedule: Trace, weights: Sequence[Argument], rank: Rank
    ) -> None:
        self._workload, self._schedule, self._group = workload, schedule, rank.group
        with BUILDING:
            flat = inline(workload.function)
            self._axes, self._params = mesh_axes(flat, rank.group.size), held_params(flat)
        self._params = self._shardings(weights)
        cut = (axis for own in self._params for axis in (*(x.axis for x in own.cuts), *own.partial))
        self._axes = tuple(dict.fromkeys((*self._axes, *cut)))
        self.weights = {}
        for weight in weights:
            at = weight.parameter.position
            index = weight.shard_index(self._params[at], {}, rank.group.rank)
            self.weights[at] = tensors.from_caller(weight.array, index, rank.device).clone()
        self._made: dict[Devices, RankVariant] = {}
        self.plain = self.variant((), None, is_whole=False)
        """For whole arguments, with results left where they are."""

    def axes_of(self, mesh: Any) -> list[MeshAxis]:
        return dtensors.axes_of(mesh, self._group.users, self._axes, "the mesh")

    def variant(self, arguments: Iterable[Argument], mesh: Any, is_whole: bool) -> RankVariant:
        """Its results suit DTensors on `mesh`; with none, they are whole or left as they are."""
        options, results = self._workload.options, []
        for value in self._workload.function.body.results:
            cuts = declared(value.type).cuts
            if mesh:
                cuts = dtensors.expressible(self.axes_of(mesh), cuts, value.type)
            results.append(() if is_whole and not mesh else cuts)
        assert options.devices is not None
        devices = options.devices._replace(
            rank=self._group.rank, params=tuple(self._shardings(arguments)), results=tuple(results)
        )
        if devices not in self._made:
            workload = replace(self._workload, options=replace(options, devices=devices))
            self._made[devices] = RankVariant(workload, devices, self._schedule, self.weights)
        return self._made[devices]

    def _shardings(self, arguments: Iterable[Argument]) -> list[Sharding]:
        params = [*self._params]
        for x in (argument for argument in arguments if not argument.is_whole):
            params[x.parameter.position] = x.sharding(self._group.users, self._axes)
        return params
