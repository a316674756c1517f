"""Automatic sharding: the placement of a plain program that is quickest within memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tilewright import sym
from tilewright.analysis import spans
from tilewright.distributed.auto import listing
from tilewright.distributed.auto.annotate import Annotator
from tilewright.distributed.auto.graph import Graph, flattened
from tilewright.distributed.auto.problem import Problem
from tilewright.distributed.auto.search import Search, Solution
from tilewright.distributed.auto.strategies import Mesh
from tilewright.distributed.mesh import LEVEL, declared_count
from tilewright.errors import ArgumentError, one_of
from tilewright.ir import Function, Value
from tilewright.layout import MeshAxis
from tilewright.target import Target

__all__ = ["Placement", "place"]

_SIMPLER = 1.0001
"""A mesh of two axes must be quicker than one of one by this factor."""
_NEARLY = 1.01
"""Where nothing fits, the last few bytes are not worth the collectives that save them."""


class Placement:
    def __init__(self, problem: Problem, solution: Solution, excess_bytes: int) -> None:
        self._graph, self.mesh = problem.graph, problem.mesh
        self.ns, self.peak_bytes = solution.ns, math.ceil(solution.peak_bytes)
        """The search's own estimates, for the first device."""
        self.excess_bytes = excess_bytes
        """What a device lacks for the leanest placement."""
        self.gather_ns = round(problem.gather_ns(solution.choices))
        """What it adds to make the results whole on every device."""
        self._annotator = Annotator(problem, solution.choices, solution.is_tight)
        self.function = self._annotator.function()
        """With its calls written out, a mesh of devices, and reshards."""

    @functools.cached_property
    def lines(self) -> list[listing.Line]:
        return listing.lines(self.function, self._graph, self._annotator.reshards, self.mesh)

    def to_dict(self) -> dict[str, Any]:
        return {
            "mesh": listing.mesh_line(self.mesh),
            "lines": [{"kind": x.kind, **spans.place(x.span), "text": x.text} for x in self.lines],
            "excess_bytes": self.excess_bytes,
            "gather_ns": self.gather_ns,
        }

    def __str__(self) -> str:
        rows = (f"{x.span}: {x.text.strip()}" if x.span else x.text for x in self.lines)
        return "\n".join([listing.mesh_line(self.mesh), *rows])


def place(
    function: Function,
    devices: int,
    target: Target,
    dims: Mapping[str, int] | None = None,
    *,
    mesh: Sequence[int] | None = None,
    whole: Iterable[tuple[str, int]] = (),
    donate: Iterable[str] = (),
    gathers_results: bool = False,
    capacity: float | None = None,
) -> Placement:
    """If nothing fits in `capacity`, by default the target's memory, it is nearly the leanest.

    Open dimensions are priced at `dims`. `mesh` has the sizes of the one mesh to try. `whole` names
    axes of parameters that are not split, and nor is any axis that an op ties to them. A result is
    left as the parameter that is donated for it is held; any other is left anywhere, or whole with
    `gathers_results`.
    """
    if declared_count(function) != 0:
        raise ArgumentError(
            f"`{function.name}` has a `gpu` level, so it is sharded already",
            span=function.span,
            help="leave out `shard`, or take the mesh of devices out of the program",
        )
    flat = flattened(function)
    named = {x.name: value for x, value in zip(flat.params, flat.body.params, strict=True)}

    def parameter(name: str) -> Value:
        return named[one_of(named, name, "parameter", ArgumentError)]

    graph = Graph(flat, dims or {}, [*map(parameter, donate)], gathers_results)
    kept = [(parameter(name), dim) for name, dim in whole]
    room = (target.capacity("gmem") or math.inf) if capacity is None else capacity
    found: list[tuple[Problem, Solution]] = []
    for sizes in [mesh] if mesh else _meshes(devices):
        search = Search(problem := Problem(graph, _axes(sizes), target, kept), room)
        search.best()
        found += ((problem, solution) for solution in search.seen)
    least = min(solution.peak_bytes for _, solution in found)
    fitting = [x for x in found if x[1].peak_bytes <= (room if least <= room else least * _NEARLY)]
    problem, best = min(fitting, key=lambda x: x[1].ns * _SIMPLER ** len(x[0].mesh))
    return Placement(problem, best, math.ceil(max(0, least - room)))


def _meshes(devices: int) -> list[tuple[int, ...]]:
    return [(devices,), *((n, devices // n) for n in range(2, devices) if devices % n == 0)]


def _axes(sizes: Sequence[int]) -> Mesh:
    names = ("rank",) if len(sizes) == 1 else ("row", "column")
    axes = zip(names, sizes, sym.row_major(sizes), strict=True)
    return tuple(MeshAxis.of(name, LEVEL, size, stride) for name, size, stride in axes)
