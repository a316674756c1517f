"""Carries out the `Start` and `Wait` statements of one rank's host program."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from tilewright import pipeline
from tilewright.backends.base import Backend, Options, RankProgram
from tilewright.ir import Builder, DType, Function, Param, TensorType, Value
from tilewright.lower import host
from tilewright.lower.buffers import Buffer
from tilewright.ops import reduce
from tilewright.ops.elementwise import as_dtype, widened
from tilewright.ranks import tensors as memory
from tilewright.ranks.collectives import InFlight, Route, route
from tilewright.ranks.group import Group
from tilewright.sym import Var, VarKind
from tilewright.sym.memo import BUILDING

_MOST_REMEMBERED = 4096


@dataclass
class Rank:
    """What every call of a program on this rank shares."""

    group: Group
    backend: Backend
    is_batched: bool
    """Collectives go through the user's process group, in the form that NCCL needs."""
    _merges: dict[tuple[str, DType, int], RankProgram] = field(default_factory=dict)
    _routes: dict[tuple[int, ...], tuple[Route, host.Start]] = field(default_factory=dict)

    @functools.cached_property
    def device(self) -> torch.device:
        if self.backend.is_on_host:
            return memory.CPU
        return torch.device("cuda", torch.cuda.current_device())

    def route(self, start: host.Start, values: Mapping[Var, int]) -> Route:
        if (key := (id(start), *values.values())) not in self._routes:
            if len(self._routes) >= _MOST_REMEMBERED:
                self._routes.clear()
            self._routes[key] = route(start, values, self.group.rank), start
        return self._routes[key][0]

    def merge(
        self, op: str, dtype: DType, terms: Sequence[torch.Tensor], total: torch.Tensor
    ) -> None:
        if (key := (op, dtype, len(terms))) not in self._merges:
            with BUILDING:
                function = merging(*key)
                code = self.backend.generate(pipeline.run(function, Options(self.backend)))
            self._merges[key] = self.backend.on_tensors(code, function, {}, frozenset())
        self._merges[key]([*terms, total], (total.numel(),), lambda *_: None)


class Exchange:
    """One call's `Communicate`. `before_talking` runs ahead of each collective, and `tensors` are
    the call's arguments and results."""

    def __init__(self, rank: Rank, before_talking: Callable[[], None], tensors: object) -> None:
        self._rank, self._before_talking, self._tensors = rank, before_talking, tensors
        self._under_way: dict[Buffer, InFlight] = {}
        self.sent_bytes = 0

    def __call__(
        self,
        statement: host.Start | host.Wait,
        values: Mapping[Var, int],
        addresses: Sequence[int],
        owner: object,
    ) -> None:
        rank = self._rank
        if isinstance(statement, host.Start):
            self._before_talking()
            way, dtype = rank.route(statement, values), statement.source.dtype
            source = memory.at_address(addresses[0], way.source, dtype, rank.device)
            window = memory.at_address(addresses[1], way.window, dtype, rank.device)
            transfer = InFlight(rank.group, rank.merge, rank.is_batched, (owner, self._tensors))
            self._under_way[statement.target.buffer] = transfer
            transfer.start(statement.collective, dtype, way, source, window)
        elif ending := self._under_way.pop(statement.target, None):
            ending.finish()
            self.sent_bytes += ending.sent_bytes


def merging(name: str, dtype: DType, count: int) -> Function:
    """Reduces `count` vectors element by element. Floats are rounded once."""
    op = next(
        op for op in vars(reduce).values() if isinstance(op, reduce.Reduction) and op.name == name
    )
    length = Var("length", 1, 1 << 40, VarKind.DIM)
    terms = [Value(TensorType.whole(dtype, (length,)), f"term_{at}") for at in range(count)]
    b = Builder()
    with b.region(terms) as scope:
        wide = (widened(b, term) for term in terms)
        total = functools.reduce(functools.partial(op.combine, b), wide)
        body = scope.close([as_dtype(b, total, dtype)])
    return Function("merge", tuple(Param(term.name) for term in terms), body, dims=(length,))
