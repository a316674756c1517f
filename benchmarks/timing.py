"""Times rivals in turn within one process, so that each meets the same noise.

Importing it hides the user's tuning database, so that a benchmark times the default schedules.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence

from tilewright.target.host import host_cpu

_DATA = tempfile.TemporaryDirectory()
os.environ.setdefault("TILEWRIGHT_DB", os.path.join(_DATA.name, "tuning.sqlite"))

_REST_S = 0.15
"""Long enough for OpenBLAS, OpenMP and our own workers to stop spinning."""
_TURN_S = 0.08
_SLOW_S = 1.0


def race(rivals: Mapping[str, Callable[[], object]], rounds: int = 9) -> dict[str, float]:
    """Seconds per call: the median over the rounds of each turn's median.

    Before a turn the other pools fall asleep, and the rival warms up for as long as the turn. One
    that has lost two rounds by a factor of three takes no more turns, nor does one whose first
    call takes over a second where another needs a tenth of that.
    """
    turns: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, call in rivals.items():
            if len(turns[name]) > 1 and min(turns[name]) > 3 * min(
                max(t) for t in turns.values() if t
            ):
                continue
            time.sleep(_REST_S)
            warming = _repeat(call, _TURN_S, 1)
            if warming[0] > _SLOW_S > 10 * min((min(t) for t in turns.values() if t), default=1):
                turns[name] += warming * 2
            else:
                turns[name].append(statistics.median(_repeat(call, _TURN_S, 3)))
    return {name: statistics.median(times) for name, times in turns.items()}


def _repeat(call: Callable[[], object], seconds: float, least: int) -> list[float]:
    times: list[float] = []
    while len(times) < least or sum(times) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def machine(threads: int) -> str:
    cpu = host_cpu()
    return f"{cpu.name}, {cpu.isa}, {threads} threads"


def print_row(cells: Sequence[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(cells: Sequence[str]) -> None:
    print_row(cells)
    print_row(["---"] * len(cells))


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} µs"
