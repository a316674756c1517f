"""Collectives as messages between pairs of ranks, which go straight to their places.

Terms are merged by compiled code, in the order of the ranks, and floats in f32. With NCCL the
messages of one step form a batch, and a sum over the whole group is NCCL's own all-reduce.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import torch
import torch.distributed as dist

from tilewright import sym
from tilewright.distributed.mesh import coordinates, group_of
from tilewright.ir import DType
from tilewright.lower import host
from tilewright.lower.buffers import View
from tilewright.ops import reduce
from tilewright.ops.collectives import Collective, CollectiveKind
from tilewright.ranks import tensors as memory
from tilewright.ranks.group import Group, Message, Works
from tilewright.ranks.tensors import Index
from tilewright.sym import Int, Var

Merge = Callable[[str, DType, Sequence[torch.Tensor], torch.Tensor], None]
"""Reduces dense tensors of one size, element by element, into another."""

_NCCL_SUMS = (DType.f32, DType.f16, DType.bf16, DType.i32, DType.i64)


class Route(NamedTuple):
    """One collective as one rank sees it."""

    ranks: list[int]
    source: memory.Elements
    window: memory.Elements
    """The wanted box."""
    sends: dict[int, Index]
    receives: dict[int, Index]
    """By rank, this one included: a part of the source, or of the window."""


def route(start: host.Start, values: Mapping[Var, int], rank: int) -> Route:
    own = start.collective
    sizes = {
        var: sym.evaluate(n, values) for var, n in zip(own.variables, start.values, strict=True)
    }

    def numbers(given: Sequence[Int], on: int) -> list[int]:
        known = {**sizes, **coordinates(sym.free_vars(given), on)}
        return [sym.evaluate(value, known) for value in given]  # type: ignore[arg-type]

    def strided(view: View, shape: Sequence[Int]) -> memory.Elements:
        offset, *strides = (sym.evaluate(n, values) for n in (view.offset, *view.strides))
        return memory.Elements(numbers(shape, rank), strides, offset)

    def common(sender: int, receiver: int) -> tuple[Index, Index] | None:
        held, wanted = numbers(own.held, sender), numbers(own.wanted, receiver)
        boxes = (
            memory.box(held, numbers(own.extents, sender)),
            memory.box(wanted, numbers(own.size, receiver)),
        )
        starts = [*map(max, held, wanted)]
        size = [min(a.stop, b.stop) - first for a, b, first in zip(*boxes, starts, strict=True)]
        if min(size, default=1) <= 0:
            return None
        ours, theirs = ([a - b for a, b in zip(starts, x, strict=True)] for x in (held, wanted))
        return memory.box(ours, size), memory.box(theirs, size)

    ranks = group_of(own.axes, rank)
    return Route(
        ranks,
        strided(start.source, own.extents),
        strided(start.target, own.size),
        {peer: both[0] for peer in ranks if (both := common(rank, peer))},
        {peer: both[1] for peer in ranks if (both := common(peer, rank))},
    )


class InFlight:
    """A collective under way. It keeps its buffers alive until it has ended."""

    def __init__(self, group: Group, merge: Merge, is_batched: bool, owner: object) -> None:
        self.group, self.merge, self.is_batched = group, merge, is_batched
        self.sent_bytes = 0
        self._buffers = [owner]
        self._future: Future[None] | None = None

    def start(
        self,
        collective: Collective,
        dtype: DType,
        route: Route,
        source: torch.Tensor,
        window: torch.Tensor,
    ) -> None:
        self.tags = {r: self.group.next_tag(r) for r in route.ranks if r != self.group.rank}
        combine, is_all = collective.combine, collective.kind is CollectiveKind.ALL_REDUCE
        is_native = self.is_batched and len(route.ranks) == self.group.size and is_all
        is_long = is_all and len(route.ranks) > 2
        if combine is None:
            self._steps = self._move(route, source, window)
        elif is_native and combine == reduce.SUM.name and dtype in _NCCL_SUMS:
            self._steps = self._native_sum(dtype, source, window)
        elif is_long:
            self._steps = self._reduce_then_gather(route.ranks, combine, dtype, source, window)
        else:
            sends = {peer: source[index] for peer, index in route.sends.items()}
            self._steps = self._merge_into(window, sends, [*route.receives], combine, dtype)
        self._works: Works | None = next(self._steps)
        if is_long and not self.is_batched:  # its second step must not wait for the caller
            self._future = self.group.helper.submit(self._run)

    def finish(self) -> None:
        if self._future:
            self._future.result()
        else:
            self._run()

    def _run(self) -> None:
        while self._works is not None:
            self.group.wait(self._works)
            self._works = next(self._steps, None)
        self._buffers.clear()

    def _post(
        self, sends: Mapping[int, torch.Tensor], receives: Mapping[int, torch.Tensor], step: int = 0
    ) -> Works:
        """Leaves out what is empty, and what stays on this rank."""
        outgoing, incoming = (
            [
                Message(peer, tensor.contiguous(), self.tags[peer] + step)
                for peer, tensor in tensors.items()
                if peer != self.group.rank and tensor.numel()
            ]
            for tensors in (sends, receives)
        )
        self._buffers += [outgoing, incoming]
        self.sent_bytes += sum(message.tensor.nbytes for message in outgoing)
        if not self.is_batched:
            return self.group.post(outgoing, incoming)
        users = self.group.users
        batch = [
            dist.P2POp(
                op, tensor.view(-1).view(torch.uint8), dist.get_global_rank(users, peer), users
            )
            for op, messages in ((dist.irecv, incoming), (dist.isend, outgoing))
            for peer, tensor, _ in messages
        ]
        return [(work, None) for work in dist.batch_isend_irecv(batch)] if batch else []

    def _move(self, route: Route, source: torch.Tensor, window: torch.Tensor) -> Iterator[Works]:
        rank = self.group.rank
        places = {peer: window[index] for peer, index in route.receives.items() if peer != rank}
        landings = {p: x if x.is_contiguous() else x.new_empty(x.shape) for p, x in places.items()}
        parts = {str(index): source[index] for index in route.sends.values()}
        if len(parts) == 1 and len(route.sends) > 2:  # one dense copy serves all
            parts = {key: part.contiguous() for key, part in parts.items()}
        sends = {peer: parts[str(index)] for peer, index in route.sends.items()}
        works = self._post(sends, landings)
        if rank in sends:
            window[route.receives[rank]].copy_(sends[rank])
        yield works
        for peer, place in places.items():
            place.copy_(landings[peer])  # a tensor's copy to itself is nothing

    def _merge_into(
        self,
        place: torch.Tensor,
        sends: Mapping[int, torch.Tensor],
        ranks: Sequence[int],
        op: str,
        dtype: DType,
    ) -> Iterator[Works]:
        own = self.group.rank
        terms = {
            r: memory.dense(sends[r]) if r == own else place.new_empty(place.shape) for r in ranks
        }
        yield self._post(sends, terms)
        if place.numel():
            total = place if memory.is_ready(place) else place.new_empty(place.shape)
            self.merge(op, dtype, [*terms.values()], total)
            place.copy_(total)

    def _reduce_then_gather(
        self,
        ranks: Sequence[int],
        op: str,
        dtype: DType,
        source: torch.Tensor,
        window: torch.Tensor,
    ) -> Iterator[Works]:
        length = math.ceil(source.numel() / len(ranks))
        total = window if window.is_contiguous() else window.new_empty(window.shape)
        terms, sums = (
            {rank: flat[at * length : (at + 1) * length] for at, rank in enumerate(ranks)}
            for flat in (source.reshape(-1), total.view(-1))
        )
        own = sums[self.group.rank]
        yield from self._merge_into(own, terms, ranks, op, dtype)
        yield self._post(dict.fromkeys(ranks, own), sums, step=1)
        window.copy_(total)

    def _native_sum(
        self, dtype: DType, source: torch.Tensor, window: torch.Tensor
    ) -> Iterator[Works]:
        total = window if window.is_contiguous() else window.new_empty(window.shape)
        total.copy_(source)
        rank, size = self.group.rank, self.group.size
        everyone = 2 * (size - 1) * total.nbytes  # as round a ring
        self.sent_bytes += everyone * (rank + 1) // size - everyone * rank // size
        work = dist.all_reduce(memory.as_torch(total, dtype), group=self.group.users, async_op=True)
        yield [(work, None)]
        window.copy_(total)
