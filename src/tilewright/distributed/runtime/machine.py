"""Runs a host program on one rank."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tilewright import sym
from tilewright.distributed.host import START, WAIT
from tilewright.distributed.mesh import coordinates
from tilewright.distributed.runtime import tensors
from tilewright.distributed.runtime.collectives import Merge, Transfer, route
from tilewright.distributed.runtime.group import Group
from tilewright.errors import InternalError
from tilewright.ir import BRANCH, CALL, LOOP, READ_INDEX, Node, Region, Value
from tilewright.ops.generate import EMPTY
from tilewright.ops.views import PERMUTE, WINDOW
from tilewright.sym import Int, Var

_MOST_REMEMBERED = 4096


class Piece(NamedTuple):
    """A call's function, compiled for this rank."""

    run: Callable[[Sequence[torch.Tensor], tuple[int, ...]], None]
    """Takes a dense tensor for each parameter and each result, and the dimensions."""
    dims: Sequence[Var]
    aliases: Mapping[int, int]
    """Each result that is left in the memory of a parameter, and that parameter."""
    donated: frozenset[int]
    source: str
    kernels: Sequence[Any]


@dataclass(slots=True)
class Held:
    tensor: torch.Tensor
    is_own: bool = True
    """Nothing else can see its memory, so its last reader may overwrite it."""
    is_callers: bool = False
    transfer: Transfer | None = None


class Rank(NamedTuple):
    """What every call of a program on this rank shares."""

    group: Group
    device: torch.device
    pieces: Mapping[Node, Piece]
    merge: Merge
    is_batched: bool
    remembered: dict[tuple[Any, ...], Any]


class Machine:
    """One call. `before_talking` runs ahead of its first collective."""

    def __init__(
        self, rank: Rank, sizes: Mapping[Var, int], before_talking: Callable[[], None]
    ) -> None:
        self.rank = rank
        self.sizes = dict(sizes)
        self.before_talking = before_talking
        self.values: dict[Value, Held] = {}
        self.sent_bytes = 0

    def numbers(self, values: Sequence[Int]) -> tuple[int, ...]:
        known = self.sizes | coordinates(sym.free_vars(values), self.rank.group.rank)
        return tuple(sym.evaluate(value, known) for value in values)  # type: ignore[arg-type]

    def recalled(self, node: Node, make: Callable[[], Any]) -> Any:
        """What follows from a node and the present sizes, worked out once."""
        key, remembered = (node, *self.sizes.values()), self.rank.remembered
        if key not in remembered:
            if len(remembered) >= _MOST_REMEMBERED:
                remembered.clear()
            remembered[key] = make()
        return remembered[key]

    def run(self, body: Region, arguments: list[Held]) -> list[torch.Tensor]:
        """The results: dense, and clear of each other and of what the caller keeps."""
        results: list[torch.Tensor] = []
        for held in self.region(body, arguments):
            tensor = held.tensor.contiguous()
            is_shared = held.is_callers or any(tensors.overlap(tensor, x) for x in results)
            results.append(tensor.clone() if is_shared else tensor)
        return results

    def region(self, region: Region, arguments: list[Held]) -> list[Held]:
        values, known = self.values, len(self.sizes)
        values.update(zip(region.params, arguments, strict=True))
        arguments.clear()
        for at, node in enumerate(region.nodes):
            inputs = node.inputs
            dying = [x for x in inputs if region.last_uses[x] == at and x in region.defined]
            last = [x for x in dying if inputs.count(x) == 1]
            values.update(zip(node.results, self.node(node, last), strict=True))
            for value in dying:
                values.pop(value, None)
        last = [x for x in region.results if x in region.defined and region.results.count(x) == 1]
        results = [self.passed(value, last) for value in region.results]
        for value in last:
            del values[value]
        while len(self.sizes) > known:
            self.sizes.popitem()
        return results

    def passed(self, value: Value, last: Sequence[Value]) -> Held:
        """A value under a new name."""
        held = self.values[value]
        held.is_own &= value in last
        return held

    def writable(self, value: Value, last: Sequence[Value]) -> Held:
        held = self.values[value]
        return held if held.is_own and value in last else Held(held.tensor.clone())

    def node(self, node: Node, last: Sequence[Value]) -> Sequence[Held]:
        """`last` are the operands that nothing reads afterwards."""
        op, attrs = node.op, node.attrs
        if op is CALL:
            return self.call(node, last)
        if op is START:
            return [self.start(node, last)]
        if op is WAIT:
            return [self.wait(self.passed(node.operands[0], last))]
        if op is EMPTY:
            shape = self.recalled(node, lambda: self.numbers(node.result.type.extents))
            return [Held(tensors.empty(shape, node.result.type.dtype, self.rank.device))]
        if op in (WINDOW, PERMUTE):
            held = self.passed(node.operands[0], ())
            return [Held(self.view(node, held.tensor), False, held.is_callers)]
        if op is READ_INDEX:
            (scalar,) = node.operands
            self.sizes[attrs["var"]] = int(
                tensors.as_numpy(self.values[scalar].tensor, scalar.type.dtype).item()
            )
            return []
        carries = [self.passed(value, last) for value in node.operands]
        if op is BRANCH:
            (holds,) = self.recalled(node, lambda: self.numbers([attrs["condition"]]))
            return self.region(node.regions[0 if holds else 1], carries)
        if op is not LOOP:
            raise InternalError(f"{node!r} is no op of a host program")
        for index in range(*self.numbers([attrs[key] for key in ("start", "stop", "step")])):
            self.sizes[attrs["var"]] = index
            carries = self.region(node.regions[0], carries)
        self.sizes.pop(attrs["var"], None)
        return carries

    def view(self, node: Node, tensor: torch.Tensor) -> torch.Tensor:
        extents = node.result.type.extents
        if node.op is WINDOW:
            starts = node.attrs["starts"]
            return tensor[
                self.recalled(
                    node, lambda: tensors.box(self.numbers(starts), self.numbers(extents))
                )
            ]
        strides = [1 if dim is None else tensor.stride(dim) for dim in node.attrs["dims"]]
        return tensor.as_strided(self.recalled(node, lambda: self.numbers(extents)), strides)

    def call(self, node: Node, last: Sequence[Value]) -> list[Held]:
        piece = self.rank.pieces[node]
        dims, *shapes = self.recalled(
            node,
            lambda: [*map(self.numbers, (piece.dims, *(x.type.extents for x in node.results)))],
        )
        given = [
            self.writable(value, last) if at in piece.donated else self.values[value]
            for at, value in enumerate(node.operands)
        ]
        results = [
            given[piece.aliases[at]]
            if at in piece.aliases
            else Held(tensors.empty(shape, result.type.dtype, self.rank.device))
            for at, (result, shape) in enumerate(zip(node.results, shapes, strict=True))
        ]
        piece.run([held.tensor for held in given + results], dims)
        return results

    def start(self, node: Node, last: Sequence[Value]) -> Held:
        self.before_talking()
        group = self.rank.group
        source = self.passed(node.operands[1], ()).tensor
        target = self.writable(node.operands[0], last)
        target.transfer = Transfer(group, self.rank.merge, self.rank.is_batched)
        way = self.recalled(node, lambda: route(node, self.sizes, group.rank))
        target.transfer.start(node, way, source, target.tensor)
        return target

    def wait(self, held: Held) -> Held:
        if held.transfer:
            held.transfer.finish()
            self.sent_bytes += held.transfer.sent_bytes
            held.transfer = None
        return held
