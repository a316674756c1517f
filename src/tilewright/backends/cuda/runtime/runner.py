"""Walks a host program, and gives its launches to a device, real or simulated."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias, cast

import numpy as np

from tilewright import sym
from tilewright.backends.base import Communicate
from tilewright.backends.cuda.program import CudaCode
from tilewright.backends.cuda.runtime.packing import PackedLaunch, resolve
from tilewright.ir.control import failure, write_line
from tilewright.lazy import Array
from tilewright.lower import host
from tilewright.lower.host import Check, Read, Start, Wait
from tilewright.sym import Var

_MOST_REMEMBERED = 512


class Queue(Protocol):
    """One call's access to a device. Work is done in order, and memory lasts until the call ends.
    Names are for error messages."""

    stops_at_once: bool
    """Whether to look for a failed check after every launch, not only where the host waits."""

    def allocate(self, sizes: Sequence[int], names: Sequence[str]) -> list[int]:
        """The addresses of uninitialized buffers."""

    def lasting(self, sizes: Sequence[int], fill: Callable[[list[int]], None]) -> list[int]:
        """The addresses of the program's own buffers on this device. Its first call fills them."""

    def upload(self, array: Array, name: str, writable: bool) -> int:
        """The address of a copy of a dense array."""

    def download(self, address: int, array: Array) -> None:
        """Waits for the device, and fills a dense array."""

    def clear(self, address: int, size: int) -> None: ...

    def received(self, address: int) -> None:
        """Another device has written into this buffer."""
        return

    def launch(self, dispatch: PackedLaunch, addresses: Sequence[int]) -> None: ...

    def replay(
        self, dispatches: Sequence[PackedLaunch], addresses: Sequence[int], dims: tuple[int, ...]
    ) -> None:
        """Unless it `stops_at_once`: a call's launches, which are the same for the same `dims`."""
        return

    def defer_check(self, status: int) -> bool:
        """If the host cannot wait for the status, has the device watch it, and says so."""
        return False


class _OnHost(NamedTuple):
    statement: Read | Start | Wait
    values: Mapping[Var, int]


_Step: TypeAlias = PackedLaunch | _OnHost


class Runner:
    """Any number of threads may run it at once."""

    def __init__(self, code: CudaCode, parameters: Sequence[str], donated: frozenset[int]) -> None:
        """`parameters` are the user's names, and `donated` are positions among them."""
        self.code, self.program = code, code.program
        self.parameters = parameters
        self._donated = donated
        self._temporaries = code.temporaries
        self._prepared = [sym.upper_bound(buffer.bytes) for buffer in code.prepared]
        buffers = [*self.program.arguments, *code.prepared, *self._temporaries]
        self._slots = {buffer: slot for slot, buffer in enumerate(buffers)}
        self._names = [buffer.name for buffer in self._temporaries]
        self._reads = any(isinstance(x, Read | host.Print) for x in host.walk(self.program.body))
        self._communicates = bool(host.communication(self.program.body))
        self._uses_status = code.uses_status
        self._can_fail = self._uses_status and bool(self.program.checks)
        self._sized = functools.lru_cache(_MOST_REMEMBERED)(self._size)

    def run(
        self,
        queue: Queue,
        arguments: Sequence[int],
        dims: tuple[int, ...],
        communicate: Communicate | None = None,
    ) -> None:
        """Takes the device's address for each argument and each result."""
        workspace, steps = self._sized(dims)
        if self._prepared:
            fill = functools.partial(self._prepare, queue, arguments)
            arguments = [*arguments, *queue.lasting(self._prepared, fill)]
        addresses = [*arguments, *queue.allocate(workspace, self._names)]
        if self._uses_status:
            queue.clear(addresses[-1], workspace[-1])
        if steps is None or queue.stops_at_once or self._communicates:
            values = dict(zip(self.program.dims, dims, strict=True))
            each = self._walk(self.program.body, values) if steps is None else steps
            self._step_through(queue, each, addresses, values, communicate)
        else:
            queue.replay(cast("list[PackedLaunch]", steps), addresses, dims)
        if self._can_fail and not queue.defer_check(addresses[-1]):
            self._raise_if_failed(queue, addresses[-1])

    def run_on_host_arrays(
        self,
        queue: Queue,
        buffers: Sequence[Array],
        dims: tuple[int, ...],
        weights: Mapping[int, int],
        communicate: Communicate | None = None,
    ) -> None:
        """Copies in a dense array for each parameter that has no weight on the device, and copies
        out one for each result. A result that has a donated parameter's memory comes with it."""
        aliases = self.program.aliases
        rest = iter(buffers)
        addresses = [
            weights[at] if at in weights else queue.upload(next(rest), name, at in self._donated)
            for at, name in enumerate(self.parameters)
        ]
        results = [*rest]
        for at, result in enumerate(results):
            if at in aliases:
                addresses.append(addresses[aliases[at]])
            else:
                addresses += queue.allocate([result.nbytes], [f"result {at}"])
        self.run(queue, addresses, dims, communicate)
        for address, result in zip(addresses[len(self.parameters) :], results, strict=True):
            queue.download(address, result)

    def _prepare(self, queue: Queue, arguments: Sequence[int], prepared: list[int]) -> None:
        for launch in host.launches(self.program.preparation):
            queue.launch(resolve(launch, {}, self._slots), [*arguments, *prepared])

    def _size(self, dims: tuple[int, ...]) -> tuple[list[int], list[_Step] | None]:
        """The bytes of each temporary, and the steps, unless those depend on data."""
        values = dict(zip(self.program.dims, dims, strict=True))
        workspace = [max(0, sym.evaluate(size, values)) for size in self._temporaries.values()]
        return workspace, None if self._reads else [*self._walk(self.program.body, values)]

    def _step_through(
        self,
        queue: Queue,
        steps: Iterable[_Step],
        addresses: Sequence[int],
        values: dict[Var, int],
        communicate: Communicate | None,
    ) -> None:
        for step in steps:
            if isinstance(step, PackedLaunch):
                queue.launch(step, addresses)
                if queue.stops_at_once:
                    self._raise_if_failed(queue, addresses[-1])
                continue
            statement = step.statement
            own = [addresses[self._slots[buffer]] for buffer in host.buffers_of(statement)]
            if not isinstance(statement, Wait):  # after a failed check, it would read garbage
                self._raise_if_failed(queue, addresses[-1])
            if isinstance(statement, Read):
                _, dtype, offset, _ = statement.source
                scalar = np.empty((), dtype.numpy)
                queue.download(own[0] + sym.evaluate(offset, values) * dtype.itemsize, scalar)
                values[statement.var] = int(scalar)
            else:
                assert communicate is not None
                communicate(statement, step.values, own, queue)
                queue.received(own[1])

    def _walk(self, body: Sequence[host.Statement], values: dict[Var, int]) -> Iterator[_Step]:
        """The caller binds the variable of each `Read` before it asks for more."""
        for step in body:
            if isinstance(step, host.Launch):
                if sym.evaluate(step.blocks, values) > 0:
                    yield resolve(step, values, self._slots)
            elif isinstance(step, host.For):
                bounds = [sym.evaluate(n, values) for n in (step.start, step.stop, step.step)]
                for index in range(*bounds):
                    values[step.var] = index
                    yield from self._walk(step.body, values)
                    if sym.evaluate(step.until, values):
                        break
            elif isinstance(step, host.If):
                taken = step.then if sym.evaluate(step.condition, values) else step.otherwise
                yield from self._walk(taken, values)
            elif isinstance(step, Check):
                attrs = step.require.attrs
                if not sym.evaluate(attrs["condition"], values):
                    raise failure(step.require, [sym.evaluate(n, values) for n in attrs["values"]])
            elif isinstance(step, host.Print):
                write_line(step.node, [sym.evaluate(n, values) for n in step.node.attrs["values"]])
            else:
                assert isinstance(step, Read | Start | Wait)
                yield _OnHost(step, {} if isinstance(step, Read) else dict(values))

    def _raise_if_failed(self, queue: Queue, status: int) -> None:
        if self._can_fail:
            words = np.empty(sym.upper_bound(self.code.status.bytes) // 8, np.int64)
            queue.download(status, words)
            number, *values = words.tolist()
            if number:
                raise failure(self.program.checks[number - 1], values)
