"""A program on the PTX simulator, which stands where a real device's queue would."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright import ptxsim
from tilewright.backends.base import Communicate
from tilewright.backends.cuda.program import ALIGNMENT, CudaCode
from tilewright.backends.cuda.runtime.packing import PackedLaunch
from tilewright.backends.cuda.runtime.runner import Queue, Runner
from tilewright.errors import ExecutionError, Span
from tilewright.lazy import Array
from tilewright.lower.host import Launch
from tilewright.ops.writes import OWN_WINDOWS
from tilewright.ptxsim.address_space import MappedRange
from tilewright.runtime import memory
from tilewright.runtime.simulator import simulator

_GRAIN = 256
"""A device's allocator aligns to this, and the count of sectors depends on it."""
_TOO_LARGE_TO_COPY = 1 << 30
_FIGURES = [field.name for field in dataclasses.fields(ptxsim.Counts) if field.repr]
_OUR_FAULT = (
    "the generated code is at fault, not your program: please report it, "
    "with the output of `tilewright emit`"
)


class LaunchCounts(NamedTuple):
    kernel: Launch
    blocks: int
    counts: ptxsim.Counts


@dataclasses.dataclass(frozen=True)
class CallCounts(ptxsim.Counts):
    """The sums over one call, and each of its launches."""

    launches: tuple[LaunchCounts, ...] = dataclasses.field(default=(), repr=False)

    @staticmethod
    def over(launches: Sequence[LaunchCounts]) -> CallCounts:
        total = sum((launch.counts for launch in launches), ptxsim.Counts())
        return CallCounts(**vars(total), launches=tuple(launches))

    def to_dict(self) -> dict[str, Any]:
        launches = [
            {"kernel": kernel.name, "blocks": blocks, **_figures(counts)}
            for kernel, blocks, counts in self.launches
        ]
        return {"total": _figures(self), "launches": launches}


def _figures(counts: ptxsim.Counts) -> dict[str, int]:
    return {name: getattr(counts, name) for name in _FIGURES}


class Simulation:
    """`options` go to each launch of the simulator, such as `copies` and `schedule_seed`."""

    def __init__(self, runner: Runner, ptx: str, weights: Mapping[int, Array]) -> None:
        self.options: dict[str, Any] = {}
        self.counts: CallCounts | None = None
        self._runner, self._weights = runner, weights
        self._prepared: list[tuple[MappedRange, Array]] = []
        try:
            self._module = simulator().load(ptx)
        except ptxsim.Fault as fault:
            raise _our_fault(fault, runner.code.origins, None) from fault

    def run(
        self, buffers: list[Array], dims: tuple[int, ...], communicate: Communicate | None = None
    ) -> None:
        self.counts = None
        runner = self._runner
        launch = functools.partial(self._module.launch, **self.options)
        queue = _Queue(launch, runner.code, self._prepared)
        weights = {
            at: queue.upload(x, runner.parameters[at], False) for at, x in self._weights.items()
        }
        runner.run_on_host_arrays(queue, buffers, dims, weights, communicate)
        self.counts = CallCounts.over(queue.launches)


class _Queue(Queue):
    """Each buffer has memory of its own, with a gap after it in which stray accesses land."""

    stops_at_once = True

    def __init__(
        self,
        run: Callable[..., ptxsim.Counts],
        code: CudaCode,
        prepared: list[tuple[MappedRange, Array]],
    ) -> None:
        self._prepared = prepared
        self.launches: list[LaunchCounts] = []
        self._run, self._code = run, code
        self._memory = ptxsim.Memory()
        self._kept: list[Array] = []
        self._empties: dict[str, Span | None] = {}
        """By name, the buffers that hold a `tf.empty` for a grid to write, and its line."""

    def allocate(self, sizes: Sequence[int], names: Sequence[str]) -> list[int]:
        return [self._map(size, name, True, False) for size, name in zip(sizes, names, strict=True)]

    def lasting(self, sizes: Sequence[int], fill: Callable[[list[int]], None]) -> list[int]:
        """Their launches are not among those of the call."""
        if self._prepared:
            self._memory.buffers += (each for each, _ in self._prepared)
        else:
            fill(self.allocate(sizes, ["prepared"] * len(sizes)))
            made = (each[-len(sizes) :] for each in (self._memory.buffers, self._kept))
            self._prepared[:], self.launches = zip(*made, strict=True), []
        for each, _ in self._prepared:
            each.writable = False
        return [each.start for each, _ in self._prepared]

    def upload(self, array: Array, name: str, writable: bool) -> int:
        address = memory.address(array)
        if array.nbytes >= _TOO_LARGE_TO_COPY and not writable and address % ALIGNMENT == 0:
            self._memory.map(address, array.nbytes, name, writable=False)
            return address
        address = self._map(array.nbytes, name, writable, True)
        ctypes.memmove(address, memory.address(array), array.nbytes)
        return address

    def download(self, address: int, array: Array) -> None:
        for buffer in self._memory.buffers:
            if buffer.initialized is not None and buffer.start <= address < buffer.end:
                written = buffer.initialized[address - buffer.start :][: array.nbytes]
                if not written.all():
                    element = f"element {written.argmin() // array.itemsize:,} of `{buffer.name}`"
                    raise self._gap(buffer.name, f"nothing wrote {element}") or ExecutionError(
                        f"the simulator found that no kernel wrote {element}",
                        span=self.launches[-1].kernel.span if self.launches else None,
                        help=_OUR_FAULT,
                    )
        ctypes.memmove(memory.address(array), address, array.nbytes)

    def clear(self, address: int, size: int) -> None:
        ctypes.memset(address, 0, size)
        self.received(address)

    def received(self, address: int) -> None:
        next(each for each in self._memory.buffers if each.start == address).initialized = None

    def launch(self, dispatch: PackedLaunch, addresses: Sequence[int]) -> None:
        launch, kernel, blocks = dispatch[:3]
        params = bytes(dispatch.pack(addresses, ptxsim.tensor_map))
        sizes = ((blocks, 1, 1), (kernel.threads, 1, 1), kernel.shared_bytes)
        try:
            counts = self._run(
                kernel.symbol, *sizes, params, self._memory, dependent=kernel.is_dependent
            )
        except ptxsim.Fault as fault:
            error = self._mistake(fault, launch) or _our_fault(fault, self._code.origins, launch)
            raise error from fault
        self.launches.append(LaunchCounts(launch, blocks, counts))
        if launch.span in self._code.program.doubts.gaps:
            self._forget_zeros(launch, {addresses[slot] for _, slot in dispatch.pointers})

    def _forget_zeros(self, kernel: Launch, addresses: set[int]) -> None:
        """The zeros of a `tf.empty` do not count as written, so that a grid's gaps show."""
        for buffer in self._memory.buffers:
            if buffer.start in addresses and buffer.writable:
                self._memory.forget(buffer.start, buffer.end - buffer.start)
                self._empties[buffer.name] = kernel.span

    def _gap(self, buffer: str, finding: str) -> ExecutionError | None:
        if buffer not in self._empties:
            return self._broken_promise(finding) if buffer else None
        made = self._empties[buffer]
        return ExecutionError(
            "the units of this mesh leave part of a `tf.empty` unwritten, and that part is used",
            span=self._code.program.doubts.gaps[made],
            notes=[f"the tensor is made at {made}", f"the simulator found: {finding}"],
            help="cover the tensor, with `ceildiv(size, tile)` units along each axis; or start "
            "from `tf.zeros` if the rest is meant to be 0",
        )

    def _broken_promise(self, finding: str) -> ExecutionError | None:
        if not (lines := self._code.program.doubts.promises):
            return None
        return ExecutionError(
            "part of a `tf.empty` that is not zeroed is never written, and that part is used",
            span=lines[0],
            notes=[
                *(f"or the one at {x}" for x in lines[1:]),
                f"the simulator found: {finding}",
            ],
            help="write all of it, or leave out `zeroed=False`",
        )

    def _mistake(self, fault: ptxsim.Fault, kernel: Launch) -> ExecutionError | None:
        """The fault as the program's own, if it is."""
        buffer = next((x.name for x in self._memory.buffers if f"`{x.name}`" in fault.message), "")
        if fault.kind == "uninitialized":
            return self._gap(buffer, fault.message)
        overlaps = self._code.program.doubts.overlaps
        if fault.kind != "race" or not buffer or kernel.span not in overlaps:
            return None
        return ExecutionError(
            "the windows that two units write here overlap",
            span=overlaps[kernel.span],
            notes=[f"the simulator found: {fault.message}"],
            help=OWN_WINDOWS,
        )

    def _map(self, size: int, name: str, writable: bool, initialized: bool) -> int:
        self._kept.append(raw := memory.allocate((size + 2 * _GRAIN,), np.dtype(np.uint8)))
        address = memory.address(raw) + -memory.address(raw) % _GRAIN
        taken = sum(each.name.split(" #")[0] == name for each in self._memory.buffers)
        self._memory.map(
            address, size, f"{name} #{taken + 1}" if taken else name, writable, initialized
        )
        return address


def _where(site: ptxsim.Location) -> str:
    in_source = f"line {site.line} of the CUDA source, " if site.line else ""
    return f"{in_source}line {site.ptx_line} of the PTX"


def _our_fault(
    fault: ptxsim.Fault, origins: Mapping[int, Span], kernel: Launch | None
) -> ExecutionError:
    """The fault as an error at the user's line."""
    span, other = (site and origins.get(site.line or 0) for site in (fault.site, fault.other))
    span, other = kernel.own((span, other)) if kernel else (span, other)
    notes = [f"in the kernel `{kernel.name}`"] if kernel else []
    notes += [f"at {_where(fault.site)}"] if fault.site else []
    if at := fault.other:
        notes.append(f"the other access is at {_where(at)}" + f", from {other}" * bool(other))
    message = f"the simulator stopped: {fault.kind}: {fault.message}"
    span = span or (kernel.span if kernel else None)
    return ExecutionError(message, span=span, notes=notes, help=_OUR_FAULT)
