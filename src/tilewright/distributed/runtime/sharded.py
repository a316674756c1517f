"""`compile(..., devices=)`: one rank's part of a program, as a function of arrays."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from tilewright.backends.base import Backend
from tilewright.distributed.options import chunking
from tilewright.distributed.runtime import dtensors
from tilewright.distributed.runtime import tensors as memory
from tilewright.distributed.runtime.agreement import Claim, preparing
from tilewright.distributed.runtime.arguments import Argument, index_of, read
from tilewright.distributed.runtime.group import Group, connect
from tilewright.distributed.runtime.machine import Held, Machine, Piece
from tilewright.distributed.runtime.pieces import Compiler
from tilewright.distributed.runtime.variants import Variant, Variants, named, traced
from tilewright.errors import ArgumentError
from tilewright.ir import DType, Function, print_function
from tilewright.pipeline.workload import check_named, warn_about
from tilewright.runtime import arrays, gradients, signature
from tilewright.runtime.nested import nested
from tilewright.runtime.tensors import TENSORS
from tilewright.sym import Var

_MOST_REMEMBERED = 1024
_CALLING = threading.Lock()
"""Ranks must make their calls in one order, so a process makes one at a time."""


class Part(NamedTuple):
    """This rank's shard of a result: `array` is `whole[index]`, and `whole` has `shape`."""

    array: Any
    index: tuple[slice, ...]  # type: ignore[assignment]
    shape: tuple[int, ...]


class _Result(NamedTuple):
    dtype: DType
    place: memory.Index
    shape: tuple[int, ...]
    placements: list[Any]


class _Call(NamedTuple):
    """All that follows from the kinds, shapes and placements of one call's arguments."""

    variant: Variant
    claim: Claim
    sizes: dict[Var, int]
    indices: list[memory.Index]
    results: list[_Result]
    mesh: Any
    kind: arrays.Kind


def compile_sharded(
    program: Any,
    devices: Any,
    own: Backend,
    threads: int | None,
    dims: Mapping[str, int] | None,
    weights: Mapping[str, Any] | None,
    donate: Iterable[str],
    overlap: bool | int,
    matmul_strategy: str | None,
    schedule: Any,
) -> Sharded:
    on_gpu = not own.is_on_host
    users = dtensors.process_group(devices, on_gpu)
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE") or users.size())
    backend = Compiler(own if threads else own.shared_by(neighbours), is_batched=on_gpu)
    with _CALLING:
        group = connect(users)
        with preparing(group):
            check_named(dims, weights)
            if schedule not in (None, "default"):
                raise ArgumentError(
                    "a schedule is for a program on one device", help="leave out one or the other"
                )
            function, bound = traced(program, dims, weights or {}, group.size)
            chunks = chunking(overlap, own.target.is_gpu)
            variants = Variants(function, bound, group, backend, chunks, matmul_strategy)
            mesh = devices if dtensors.is_mesh(devices) else None
            flat = Sharded(function, variants, bound, donate, mesh, group, backend)
            claim = Claim({"the program": named(variants.plain)})
        with group.together():
            claim.announce(group)()
        if on_gpu:  # NCCL needs all ranks in a group's first operation
            torch.distributed.all_reduce(torch.zeros(1, device=backend.device), group=users)
    warn_about(function, 3)
    return nested(flat, function)


class Sharded:
    """A program on the ranks of a process group. Every rank makes the same calls."""

    def __init__(
        self,
        function: Function,
        variants: Variants,
        weights: Sequence[Argument],
        donate: Iterable[str],
        mesh: Any,
        group: Group,
        backend: Compiler,
    ) -> None:
        self._function, self._variants = function, variants
        self._group, self._backend = group, backend
        outlines = {weight.parameter.position: weight.outline for weight in weights}
        self._signature = signature.Signature(function, outlines)
        names = [donate] if isinstance(donate, str) else donate
        self._donated = {p.position for p in signature.named(function, names, "to donate")}
        self._kind = next((weight.kind for weight in weights if weight.kind), arrays.NUMPY)
        self._mesh = next((weight.mesh for weight in weights if weight.mesh), mesh)
        self._calls: dict[tuple[Any, ...], _Call] = {}
        self.sent_bytes = 0
        """What this rank sent to the others in the last call."""

    @property
    def host(self) -> str:
        """The host program, as text."""
        return print_function(self._variants.plain.host)

    @property
    def kernels(self) -> tuple[Any, ...]:
        return tuple(kernel for piece in self._pieces() for kernel in piece.kernels)

    @property
    def source(self) -> str:
        return "\n".join(piece.source for piece in self._pieces())

    def _pieces(self) -> Iterable[Piece]:
        return self._variants.variant((), None, is_whole=False).rank.pieces.values()

    def __reduce__(self) -> NoReturn:
        raise ArgumentError(
            f"`{self._function.name}` is compiled for one rank of a process group, "
            "and cannot be pickled",
            help="send the program, and compile it on each rank",
        )

    def __deepcopy__(self, memo: object = None) -> Sharded:
        return self

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        return f"<rank {self._group.rank} of {self._group.size}: {self._signature}>"

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        """DTensors if there is a DeviceMesh, from an argument or from `compile`. Otherwise every
        rank gets the whole results."""
        results = [part.array for part in self._run(args, keywords, in_parts=False)]
        return tuple(results) if self._function.returns_tuple else results[0]

    def parts(self, /, *args: Any, **keywords: Any) -> list[Part]:
        """This rank's shard of each result, where the program leaves it."""
        return self._run(args, keywords, in_parts=True)

    def _run(self, args: Sequence[Any], keywords: Mapping[str, Any], in_parts: bool) -> list[Part]:
        group, parameters = self._group, self._signature.parameters
        with _CALLING:
            with preparing(group) as facts:
                if keywords or len(args) != len(parameters):
                    args = self._signature.in_order(args, keywords)
                arguments = [*map(read, parameters, args)]
                key = (in_parts, *(argument.key for argument in arguments))
                if key not in self._calls:
                    if len(self._calls) >= _MOST_REMEMBERED:
                        self._calls.clear()
                    self._calls[key] = self._plan(arguments, in_parts, facts)
                call = self._calls[key]
                shards = self._shards(arguments, call)
            with group.together():
                confirm = functools.cache(call.claim.announce(group))
                machine = Machine(call.variant.rank, call.sizes, confirm)
                results = machine.run(call.variant.program.host.body, shards)
                confirm()
        self.sent_bytes = machine.sent_bytes
        parts = [*map(functools.partial(_handed_over, call), results, call.results)]
        gradients.guard(self._function, args, [part.array for part in parts])
        return parts

    def _plan(self, arguments: Sequence[Argument], in_parts: bool, facts: dict[str, str]) -> _Call:
        facts.update((argument.parameter.label, str(argument)) for argument in arguments)
        found = self._signature.sizes([argument.outline for argument in arguments])
        sizes, rank = dict(zip(self._function.dims, found.dims, strict=True)), self._group.rank
        mesh = None if in_parts else next((x.mesh for x in arguments if x.mesh), self._mesh)
        variant = self._variants.variant(arguments, mesh, is_whole=not in_parts)
        program, axes = variant.program, self._variants.axes_of(mesh) if mesh else []
        indices = [
            x.shard_index(program.params[x.parameter.position], sizes, rank) for x in arguments
        ]
        results = []
        for at, sharding in enumerate(program.results):
            type, (shape, _) = self._function.body.results[at].type, found.results[at]
            placements = dtensors.placements_of(sharding.cuts, axes) if mesh else []
            results.append(
                _Result(type.dtype, index_of(type, sharding, sizes, rank), shape, placements)
            )
        kind = next((argument.kind for argument in arguments if argument.kind), self._kind)
        claim = Claim(facts | {"the program": variant.name})
        return _Call(variant, claim, sizes, indices, results, mesh, kind)

    def _shards(self, arguments: Sequence[Argument], call: _Call) -> list[Held]:
        tensors = dict(self._variants.weights)
        for argument, index in zip(arguments, call.indices, strict=True):
            shard = memory.from_caller(argument.array, index, self._backend.device)
            tensors[argument.parameter.position] = shard
        free = set()
        for argument in arguments if self._donated else ():
            at = argument.parameter.position
            others = (tensor for other, tensor in tensors.items() if other != at)
            if at in self._donated and not any(memory.overlap(tensors[at], x) for x in others):
                argument.before_write()
                free.add(at)
        return [Held(tensors[at], at in free, at not in free) for at in sorted(tensors)]


def _handed_over(call: _Call, tensor: torch.Tensor, result: _Result) -> Part:
    dtype, place, shape, placements = result
    if call.mesh:
        array = dtensors.wrap(memory.as_torch(tensor, dtype), call.mesh, placements, shape)
    elif call.kind is TENSORS or (tensor.is_cuda and call.kind is not arrays.NUMPY):
        array = memory.as_torch(tensor, dtype)
    else:
        array = call.kind.wrap(tensor.cpu().numpy().view(dtype.numpy))
    return Part(array, place, shape)
