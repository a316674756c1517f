"""One call on arrays that are on a GPU, from the caller's arrays to dense buffers, and back."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tilewright.backends.cuda.runtime.api import LEGACY_STREAM
from tilewright.backends.cuda.runtime.arrays import Kind, View, kind_of, view_of
from tilewright.backends.cuda.runtime.device import device
from tilewright.backends.cuda.runtime.loaded import DeviceQueue, Loader
from tilewright.backends.cuda.runtime.runner import Runner
from tilewright.backends.cuda.runtime.shortcut import Shortcut
from tilewright.errors import ArgumentError
from tilewright.runtime import memory
from tilewright.runtime.signature import Signature, Sizes

_MOST_REMEMBERED = 4096


class _Given(NamedTuple):
    """A value of the caller's. It has no kind if it is not on a GPU."""

    value: Any
    label: str
    kind: Kind | None


class _Destination(NamedTuple):
    value: Any
    label: str
    view: View


class DeviceCall:
    """Parameters go by slot: their place among those that have no weight."""

    def __init__(
        self, signature: Signature, runner: Runner, loader: Loader, donated: frozenset[int]
    ) -> None:
        self._signature, self._runner, self._loader = signature, runner, loader
        slots = {parameter.position: at for at, parameter in enumerate(signature.parameters)}
        self._donated = sorted(slots[position] for position in donated)
        self._aliases = {at: slots[position] for at, position in runner.program.aliases.items()}
        self._shortcut = Shortcut(runner, loader)
        self._sizes: dict[tuple[Any, ...], Sizes] = {}

    def __call__(self, args: Sequence[Any], outs: tuple[Any, ...] | None) -> Sequence[Any]:
        """Takes a value for each parameter. One of them, or of `outs`, is on a GPU."""
        if outs != () and (done := self._shortcut.run(args, outs or ())) is not None:
            return done
        parameters = self._signature.parameters
        given = [_Given(x, p.label, kind_of(x)) for x, p in zip(args, parameters, strict=True)]
        wanted = {} if outs is None else self._wanted(outs)
        queue, streams = self._queue_for([*given, *wanted.values()])
        with queue:
            _join(queue, streams)
            views = [self._view(slot, each, queue.handle) for slot, each in enumerate(given)]
            sizes = self._sizes_of(views)
            donors = {
                slot: _destination(given[slot], f"donated {given[slot].label}", queue.handle)
                for slot in self._donated
            }
            targets = self._targets(wanted, donors, sizes, queue.handle)
            buffers = [self._buffer(slot, view, donors, queue) for slot, view in enumerate(views)]
            results = [
                self._result(at, sizes, targets.get(at), buffers, queue)
                for at in range(len(sizes.results))
            ]
            addresses = [view.address for view in (*buffers, *results)]
            self._runner.run(queue, queue.with_weights(addresses), sizes.dims)
            if not self._donated:
                self._shortcut.accept((*args, *(outs or ())), sizes)

            for slot in self._aliases.values():
                if buffers[slot] is not views[slot]:
                    queue.copy(views[slot], buffers[slot])
            return [
                self._deliver(at, result, targets.get(at), donors, queue)
                for at, result in enumerate(results)
            ]

    def _wanted(self, outs: Sequence[Any]) -> dict[int, _Given]:
        return {at: _Given(x, label, kind_of(x)) for at, x, label in self._signature.outs(outs)}

    def _queue_for(self, given: Sequence[_Given]) -> tuple[DeviceQueue, set[int | None]]:
        """A queue on the first array's device and stream, and the streams of all the arrays."""
        found = [(each, each.kind) for each in given if each.kind]
        first, kind = found[0]
        ordinal = kind.ordinal(first.value)
        for each, own in found[1:]:
            if (other := own.ordinal(each.value)) != ordinal:
                raise ArgumentError(
                    f"{first.label} is on GPU {ordinal}, but {each.label} is on GPU {other}",
                    span=self._signature.function.span,
                    help="move them all to one device",
                )
        stream = kind.stream(first.value)
        rest = (own.stream(each.value) for each, own in found[1:])
        queue = DeviceQueue(self._loader, device(ordinal), stream or LEGACY_STREAM, kind)
        return queue, {stream, *rest}

    def _view(self, slot: int, given: _Given, stream: int) -> Any:
        """A `View`, or a NumPy array for a value on the host."""
        parameter = self._signature.parameters[slot]
        if given.kind is None:
            return parameter.view(given.value)[0]
        try:
            return view_of(given.kind, given.value, stream, given.label)
        except ArgumentError as error:
            error.span = parameter.span
            raise

    def _sizes_of(self, views: Sequence[Any]) -> Sizes:
        key = tuple([(view.shape, view.dtype) for view in views])
        if (sizes := self._sizes.get(key)) is None:
            if len(self._sizes) >= _MOST_REMEMBERED:
                self._sizes.clear()
            sizes = self._sizes[key] = self._signature.sizes(views)
        return sizes

    def _targets(
        self,
        wanted: Mapping[int, _Given],
        donors: Mapping[int, _Destination],
        sizes: Sizes,
        stream: int,
    ) -> dict[int, _Destination]:
        """The caller's array in which each result must end up, if there is one."""
        targets = {at: _destination(each, each.label, stream) for at, each in wanted.items()}
        for at, (_, label, view) in targets.items():
            self._signature.check_out(at, view, label, sizes)
        for at, slot in self._aliases.items():
            if (donors[slot].view.shape, donors[slot].view.dtype) == sizes.results[at]:
                targets.setdefault(at, donors[slot])
        pairs = [*itertools.combinations(donors.values(), 2)]
        pairs += itertools.combinations(targets.values(), 2)
        for at, slot in self._aliases.items():
            pairs += [(target, donors[slot]) for other, target in targets.items() if other != at]
        for first, second in pairs:
            if _overlap(first.view, second.view):
                raise ArgumentError(
                    f"{first.label} and {second.label} share memory, and the call writes both",
                    help="pass separate arrays",
                )
        return targets

    def _buffer(
        self, slot: int, view: Any, donors: Mapping[int, _Destination], queue: DeviceQueue
    ) -> View:
        if not isinstance(view, View):
            dense = view if memory.is_dense(view) else memory.dense_copy(view)
            address = queue.upload(dense, self._signature.parameters[slot].label)
            return View.dense(address, dense.shape, dense.dtype)
        is_overwritten = slot not in donors and any(_overlap(view, d.view) for d in donors.values())
        return view if view.is_dense and not is_overwritten else queue.dense_copy(view)

    def _result(
        self,
        at: int,
        sizes: Sizes,
        target: _Destination | None,
        buffers: Sequence[View],
        queue: DeviceQueue,
    ) -> View:
        shape, dtype = sizes.results[at]
        if at in self._aliases:
            return View.dense(buffers[self._aliases[at]].address, shape, dtype)
        if target is None:
            return queue.new_array(shape, dtype)
        if target.view.is_dense and not any(_overlap(target.view, other) for other in buffers):
            return target.view
        return queue.temporary(shape, dtype)

    def _deliver(
        self,
        at: int,
        result: View,
        target: _Destination | None,
        donors: Mapping[int, _Destination],
        queue: DeviceQueue,
    ) -> Any:
        if target is None:
            if at in self._aliases:
                result, shared = queue.new_array(result.shape, result.dtype), result
                queue.copy(result, shared)
            return queue.kind.wrap(result)
        is_donor = at in self._aliases and target is donors[self._aliases[at]]
        if target.view is not result and not is_donor:
            queue.copy(target.view, result)
        return target.value


def _join(queue: DeviceQueue, streams: set[int | None]) -> None:
    """A library that works on another stream, or does not say, may reuse an array's memory as
    soon as the call returns. Then the call waits."""
    if streams != {queue.handle}:
        queue.refuse_capture(
            "its arrays do not all name the stream that is capturing",
            "pass arrays of one library, such as PyTorch's",
        )
        queue.waits_at_end = True
        for stream in streams - {None, queue.handle}:
            queue.cu.cuStreamSynchronize(stream)


def _destination(given: _Given, label: str, stream: int) -> _Destination:
    if given.kind is None:
        raise ArgumentError(
            f"{label} is not on the GPU, as other arrays of this call are",
            help="move it to the GPU, or pass only arrays in the CPU's memory",
        )
    view = view_of(given.kind, given.value, stream, label)
    if not view.is_writable:
        raise ArgumentError(f"{label} is read-only", help="pass a copy that can be written")
    if not view.is_dense and memory.may_repeat_elements(view.outline()):
        raise ArgumentError(
            f"{label} cannot be written: some of its elements share memory, as in a broadcast",
            help="pass a contiguous copy",
        )
    given.kind.before_write(given.value, label)
    return _Destination(given.value, label, view)


def _overlap(first: View, second: View) -> bool:
    if not first.nbytes or not second.nbytes:
        return False
    if first.is_dense and second.is_dense:
        return -first.nbytes < first.address - second.address < second.nbytes
    return memory.overlap(first.outline(), second.outline())
