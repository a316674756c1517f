"""One call on arrays that are on a GPU, from the caller's arrays to dense buffers, and back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tilewright.backends.cuda.runtime.api import LEGACY_STREAM
from tilewright.backends.cuda.runtime.arrays import DeviceKind, DeviceView, kind_of, view_of
from tilewright.backends.cuda.runtime.device import device
from tilewright.backends.cuda.runtime.loaded import DeviceQueue, Loader
from tilewright.backends.cuda.runtime.runner import Runner
from tilewright.backends.cuda.runtime.shortcut import Shortcut
from tilewright.errors import ArgumentError
from tilewright.runtime import destinations, memory
from tilewright.runtime.destinations import Destination, check_writable
from tilewright.runtime.signature import Signature, Sizes


class _Argument(NamedTuple):
    """A value of the caller's. It has no kind if it is not on a GPU."""

    value: Any
    label: str
    kind: DeviceKind | None


class DeviceCall:
    def __init__(self, signature: Signature, runner: Runner, loader: Loader) -> None:
        self._signature, self._runner, self._loader = signature, runner, loader
        self._donated, self._aliases = signature.donated, signature.aliases
        self._shortcut = Shortcut(runner, loader)

    def __call__(self, args: Sequence[Any], outs: tuple[Any, ...] | None) -> Sequence[Any]:
        """Takes a value for each parameter. One of them, or of `outs`, is on a GPU."""
        if outs != () and (done := self._shortcut.run(args, outs or ())) is not None:
            return done
        parameters = self._signature.parameters
        given = [_Argument(x, p.label, kind_of(x)) for x, p in zip(args, parameters, strict=True)]
        named = () if outs is None else self._signature.outs(outs)
        wanted = {at: _Argument(x, label, kind_of(x)) for at, x, label in named}
        queue, streams = self._queue_for([*given, *wanted.values()])
        with queue:
            _join(queue, streams)
            views = [self._view(slot, each, queue.handle) for slot, each in enumerate(given)]
            sizes = self._signature.sizes(views)
            donors = {
                slot: _destination(given[slot], f"donated {given[slot].label}", queue.handle)
                for slot in self._donated
            }
            targets = {at: _destination(x, x.label, queue.handle) for at, x in wanted.items()}
            targets = destinations.of_results(self._signature, sizes, targets, donors, _overlap)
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

    def _queue_for(self, given: Sequence[_Argument]) -> tuple[DeviceQueue, set[int | None]]:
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

    def _view(self, slot: int, given: _Argument, stream: int) -> Any:
        """A `DeviceView`, or a NumPy array for a value on the host."""
        parameter = self._signature.parameters[slot]
        if given.kind is None:
            return parameter.view(given.value)[0]
        try:
            return view_of(given.kind, given.value, stream, given.label)
        except ArgumentError as error:
            error.span = parameter.span
            raise

    def _buffer(
        self,
        slot: int,
        view: Any,
        donors: Mapping[int, Destination[DeviceView]],
        queue: DeviceQueue,
    ) -> DeviceView:
        if not isinstance(view, DeviceView):
            dense = view if memory.is_dense(view) else memory.dense_copy(view)
            address = queue.upload(dense, self._signature.parameters[slot].label)
            return DeviceView.dense(address, dense.shape, dense.dtype)
        is_overwritten = slot not in donors and any(_overlap(view, d.view) for d in donors.values())
        return view if view.is_dense and not is_overwritten else queue.dense_copy(view)

    def _result(
        self,
        at: int,
        sizes: Sizes,
        target: Destination[DeviceView] | None,
        buffers: Sequence[DeviceView],
        queue: DeviceQueue,
    ) -> DeviceView:
        shape, dtype = sizes.results[at]
        if at in self._aliases:
            return DeviceView.dense(buffers[self._aliases[at]].address, shape, dtype)
        if target is None:
            return queue.new_array(shape, dtype)
        if target.view.is_dense and not any(_overlap(target.view, other) for other in buffers):
            return target.view
        return queue.temporary(shape, dtype)

    def _deliver(
        self,
        at: int,
        result: DeviceView,
        target: Destination[DeviceView] | None,
        donors: Mapping[int, Destination[DeviceView]],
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


def _destination(given: _Argument, label: str, stream: int) -> Destination[DeviceView]:
    if given.kind is None:
        raise ArgumentError(
            f"{label} is not on the GPU, as other arrays of this call are",
            help="move it to the GPU, or pass only arrays in the CPU's memory",
        )
    view = view_of(given.kind, given.value, stream, label)
    repeats = not view.is_dense and memory.may_repeat_elements(view.outline())
    check_writable(label, is_writable=view.is_writable, repeats_elements=repeats)
    given.kind.before_write(given.value, label)
    return Destination(given.value, view, label)


def _overlap(first: DeviceView, second: DeviceView) -> bool:
    if not first.nbytes or not second.nbytes:
        return False
    if first.is_dense and second.is_dense:
        return -first.nbytes < first.address - second.address < second.nbytes
    return memory.overlap(first.outline(), second.outline())
