"""What a worker does: it builds a candidate, runs it on copies of the inputs, and times it."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.backends.base import Backend, Code, Loaded, Options
from tilewright.checking.compare import chunks
from tilewright.errors import ExecutionError
from tilewright.lazy import Array
from tilewright.runtime.memory import allocate, as_bytes

_SAMPLE_SECONDS = 1e-3
_WARM_SECONDS = 0.01
"""A call that takes longer needs no warming up."""
_HOPELESS = 1.6
"""One round settles the time of a candidate that is this many times slower than its rival."""
_POISON = 0xFF
"""Every byte of a result starts as this, which is a NaN in the usual floats."""


class Data(NamedTuple):
    names: list[str]
    arguments: list[Array]
    expected: list[Array]
    options: Options


def _race(calls: Sequence[Callable[[], object]], seconds: float, rounds: int) -> list[float]:
    """Each is timed as a ratio to the first within a round, which cancels a drift in speed."""
    once = [_timed(call, 1) for call in calls]
    counts = [max(1, int(_SAMPLE_SECONDS / each)) for each in once]
    timings = [once] if min(once) > _WARM_SECONDS else []
    end = time.perf_counter() + seconds
    while (len(timings) < rounds or time.perf_counter() < end) and not _is_settled(timings):
        order = [(at + len(timings)) % len(calls) for at in range(len(calls))]
        times = {at: _timed(calls[at], counts[at]) for at in order}
        timings.append([times[at] for at in range(len(calls))])
    times_of = [*zip(*timings, strict=True)]
    return [statistics.median(times_of[0]) * _ratio(own, times_of[0]) for own in times_of]


def _ratio(own: Sequence[float], first: Sequence[float]) -> float:
    """The greater of the median ratio and the ratio of minima: noise seldom lowers both."""
    paired = statistics.median(a / b for a, b in zip(own, first, strict=True))
    return max(paired, min(own) / min(first))


def _is_settled(timings: Sequence[Sequence[float]]) -> bool:
    return bool(timings) and all(len(x) == 2 and x[1] > _HOPELESS * x[0] for x in timings)


def _timed(call: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return max(time.perf_counter() - start, 1e-9) / count


class Harness:
    """Holds the loaded candidates, by key. All share one set of buffers."""

    def __init__(self) -> None:
        self._loaded: dict[str, Loaded] = {}

    def build(self, backend: Backend, code: Code) -> Any:
        return backend.build(code)

    def set_up(self, data: Data) -> None:
        self._data = data
        self._inputs = [allocate(x.shape, x.dtype) for x in data.arguments]
        self._outputs = [allocate(x.shape, x.dtype) for x in data.expected]
        for copy, original in zip(self._inputs, data.arguments, strict=True):
            copy[...] = original

    def check(
        self, key: str, code: Code, bounds: Sequence[tuple[float, float]] | None
    ) -> list[Array] | None:
        """Runs it once. Gives None if each result is within its absolute and relative `bounds`,
        and otherwise the results, for a closer look."""
        data = self._data
        self._restore_donated()
        for output in self._outputs:
            as_bytes(output)[...] = _POISON
        results = [
            np.ndarray(x.shape, x.dtype, self._inputs[code.program.aliases[at]])
            if at in code.program.aliases
            else x
            for at, x in enumerate(self._outputs)
        ]
        loaded = data.options.backend.bind(
            code, data.options, data.names, [*self._inputs, *results]
        )
        self._loaded[key] = loaded
        loaded.run()
        for at, (name, copy) in enumerate(zip(data.names, self._inputs, strict=True)):
            if at not in data.options.donated and not _is_same(copy, data.arguments[at]):
                raise ExecutionError(f"it wrote to the argument `{name}`")
        is_near = bounds is not None and all(map(_is_near, results, data.expected, bounds))
        return None if is_near else results

    def race(self, keys: Sequence[str], seconds: float, rounds: int) -> list[float]:
        """Times candidates that were checked."""
        self._restore_donated()
        calls = [self._loaded[key].repeat for key in keys]
        return self._data.options.backend.race(calls, seconds) or _race(calls, seconds, rounds)

    def drop(self, key: str) -> None:
        self._loaded.pop(key, None)

    def _restore_donated(self) -> None:
        for at in self._data.options.donated:
            self._inputs[at][...] = self._data.arguments[at]


def _is_same(first: Array, second: Array) -> bool:
    word = np.uint8 if first.nbytes % 8 else np.uint64
    return np.array_equal(as_bytes(first).view(word), as_bytes(second).view(word))


def _is_near(actual: Array, expected: Array, bounds: tuple[float, float]) -> bool:
    atol, rtol = bounds
    if not atol and not rtol:
        return _is_same(actual, expected)
    with np.errstate(all="ignore"):
        for _, *pair in chunks(actual, expected):
            got, right = (x.astype(np.float32, copy=False) for x in pair)
            if not (np.abs(got - right) - rtol * np.abs(right) <= atol).all() and (
                not np.allclose(got, right, rtol, atol, equal_nan=True)
            ):
                return False
    return True
