"""The usual call, with less Python: dense PyTorch tensors, in shapes that were accepted before."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.backends.cuda.runtime.arrays import TorchKind, kind_of
from tilewright.backends.cuda.runtime.device import device
from tilewright.backends.cuda.runtime.loaded import DeviceQueue, Loader
from tilewright.backends.cuda.runtime.runner import Runner
from tilewright.errors import ArgumentError
from tilewright.runtime.signature import MOST_CACHED_SHAPES, Sizes


class Shortcut:
    """For a program that takes no donation. It refuses nothing: the general call does that."""

    def __init__(self, runner: Runner, loader: Loader) -> None:
        self._runner, self._loader = runner, loader
        self._accepted: dict[tuple[Any, ...], Sizes] = {}

    def accept(self, values: Sequence[Any], sizes: Sizes) -> None:
        """`values` are the arguments of a call that was right, then any arrays of its `out`."""
        if isinstance(kind := kind_of(values[0]), TorchKind) and (found := kind.plain(values)):
            if len(self._accepted) >= MOST_CACHED_SHAPES:
                self._accepted.clear()
            self._accepted[found[0]] = sizes

    def run(self, args: Sequence[Any], outs: Sequence[Any]) -> Sequence[Any] | None:
        """The results, or None if the call is not a usual one."""
        values = (*args, *outs)
        kind = kind_of(values[0])
        if not isinstance(kind, TorchKind) or not (found := kind.plain(values)):
            return None
        key, addresses = found
        sizes = self._accepted.get(key)
        if sizes is None or (outs and not _can_write(kind, values, addresses, len(args))):
            return None
        on = device(kind.ordinal(values[0]))
        with DeviceQueue(self._loader, on, kind.stream(values[0]), kind) as queue:
            if not outs:
                outs = [kind.tensor(on, shape, dtype) for shape, dtype in sizes.results]
                addresses += [result.data_ptr() for result in outs]
            self._runner.run(queue, queue.with_weights(addresses), sizes.dims)
        return outs


def _can_write(kind: TorchKind, values: Sequence[Any], addresses: list[int], first: int) -> bool:
    """Whether each value from `first` on may be written, and is clear of all the others."""
    for at in range(first, len(values)):
        start, size = addresses[at], values[at].nbytes
        for other in range(at):
            if -size < start - addresses[other] < values[other].nbytes:
                return False
        try:
            kind.before_write(values[at], "")
        except ArgumentError:
            return False
    return True
