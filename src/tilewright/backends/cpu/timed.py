"""A program with a clock around each launch. Its kernels are those that it has without one."""

from __future__ import annotations

from typing import Any

from tilewright.backends.base import Recorder
from tilewright.backends.cpu.compiled import Compiled
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.program import ProgramWriter
from tilewright.lazy import Array
from tilewright.lower import host
from tilewright.lower.buffers import Buffer

_ENTRY_BYTES = 16


class TimedWriter(ProgramWriter):
    """The totals lie before the packed weights. A parallel loop is timed as a whole."""

    def __init__(self, isa: Isa, program: host.HostProgram) -> None:
        super().__init__(isa)
        self._numbers = {x.name: at for at, x in enumerate(host.launches(program.body))}
        self._totals = Buffer("totals", [_ENTRY_BYTES * len(self._numbers)])
        self.lasting[self._totals] = _ENTRY_BYTES * len(self._numbers)

    def launch(self, launch: host.Launch) -> list[str]:
        *comments, line = super().launch(launch)
        if (number := self._numbers.get(launch.name)) is not None:
            start, stop = (f"tw_clock({self.name(self._totals)}, {number}, {x});" for x in (0, 1))
            line = f"{start} {line} {stop}"
        return [*comments, line]


class TimedCompiled(Compiled):
    def __init__(self, record: Recorder, *args: Any) -> None:
        super().__init__(*args)
        totals = self._packed[: _ENTRY_BYTES * len(self.kernels)].view("int64").reshape(-1, 2)
        untimed = self._engine

        def run(buffers: list[Array], dims: tuple[int, ...]) -> None:
            totals[...] = 0
            untimed(buffers, dims)
            record(dims, totals.tolist())

        self._engine = run

    def _call_directly(self, *_: Any) -> None:
        """Each call must go through the engine."""
