"""Times calls of compiled programs on a machine that may be doing other things."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright.target.host import host_cpu

_LEAST_NS = 14_000_000_000
"""Longer than most bursts of a neighbour on the same host, which no clock here shows."""
_PATIENCE_NS = 25_000_000_000
_TURN_NS = 12_000_000
_FEWEST_CALLS = 5
_PARALLEL_NS = 50_000
"""A compiled call that takes this long for each core would use them all."""
_LEAST_SHARE_OF_CORES = 0.8


class Settled(NamedTuple):
    ns: float
    """The time of one call in its best round."""
    is_disturbed: bool
    """Other work held some of the cores in every round."""


def settle(
    calls: Sequence[Callable[[], object]],
    clock: Callable[[], int] = time.perf_counter_ns,
    cpu_clock: Callable[[], int] = time.process_time_ns,
) -> list[Settled]:
    """The calls take turns, so that a disturbance spoils one round of each and not all of one.
    Rounds are added, for a while, until each call has had the cores to itself."""
    start = clock()
    best = [Settled(float("inf"), True)] * len(calls)
    while True:
        for at, call in enumerate(calls):
            ns, is_disturbed = _turn(call, clock, cpu_clock)
            best[at] = Settled(min(ns, best[at].ns), is_disturbed and best[at].is_disturbed)
        if clock() - start >= (_PATIENCE_NS if any(b.is_disturbed for b in best) else _LEAST_NS):
            return best


def _turn(
    call: Callable[[], object], clock: Callable[[], int], cpu_clock: Callable[[], int]
) -> Settled:
    """The median call, apart from the first third, which wakes the threads and fills the caches."""
    times: list[int] = []
    used, cores = cpu_clock(), host_cpu().cores
    start = now = clock()
    while len(times) < _FEWEST_CALLS or now - start < _TURN_NS:
        call()
        before, now = now, clock()
        times.append(now - before)
    share = (cpu_clock() - used) / (now - start) / cores
    ns = max(1.0, statistics.median(times[len(times) // 3 :]))
    return Settled(ns, ns > _PARALLEL_NS * cores and share < _LEAST_SHARE_OF_CORES)
