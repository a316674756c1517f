"""Trials: candidates are built side by side, then checked and timed one at a time."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from tilewright.analysis.figures import Figures
from tilewright.backends.base import Code
from tilewright.checking.reference import Reference
from tilewright.checking.room import MOST_INTERPRETED, require_room
from tilewright.cost.rates import NS
from tilewright.errors import ArgumentError
from tilewright.lazy import Array
from tilewright.pipeline.workload import Workload
from tilewright.runtime import cache
from tilewright.runtime.memory import dense_copy, is_dense
from tilewright.schedule.decisions import trace_of, unmet_wishes
from tilewright.tuning.harness import Data
from tilewright.tuning.space import Candidate
from tilewright.tuning.worker import Failure, Worker, describe

_SAMPLED = 1 << 16
_JUDGING_SECONDS = 1.5e-7
"""For each element of a result."""
_BUILD_SECONDS = 120.0
_FIRST_RUN_SECONDS = 1800.0
"""For the default schedule, and for any run under the simulator."""
_TRIAL_SECONDS, _TRIAL_ROUNDS = 0.04, 2
_PATIENCE, _LEAST_LIMIT = 30, 5.0
"""A run may take this many times as long as the default's, and at least this many seconds."""


@dataclass(eq=False)
class Entry:
    """A candidate on its way through a trial."""

    candidate: Candidate
    key: str
    code: Code | None = None
    failure: Failure | None = None
    unmet: Collection[str] = ()
    """The labels of the wishes that its code does not honour."""

    @property
    def schedule(self) -> str:
        return str(trace_of(self.candidate.sites, is_strict=not self.unmet))


def _plain_bounds(reference: Reference) -> list[tuple[float, float]] | None:
    """The absolute and relative tolerance of each result, from a sample of it. None if agreeing
    with the sample would show nothing."""
    samples = (x.reshape(-1)[:: x.size // _SAMPLED | 1] for x in reference.results)
    verdicts = [reference.judge(at, sample, sample) for at, sample in enumerate(samples)]
    if any(verdict.note for verdict in verdicts):
        return None
    return [(float(v.figures["atol"]), float(v.figures["rtol"])) for v in verdicts]


class Bench:
    def __init__(
        self,
        workload: Workload,
        is_predicted: bool,
        given: Mapping[str, Array],
        workers: int,
        limit: float | None,
    ) -> None:
        """`given` are arrays for some parameters, and `limit` is the seconds for one run."""
        if not is_predicted:
            require_room(workload.function, 2, MOST_INTERPRETED)
        self._workload, self._given, self._limit = workload, given, limit
        self._backend, self.is_predicted = workload.backend, is_predicted
        self._workers = [Worker() for _ in range(workers)]
        self._runner = self._workers[0]
        self._reference: Reference | None = None
        self._bounds: list[tuple[float, float]] | None = None
        self._checked: set[str] | None = None
        """What the runner has loaded, or None if it has no data yet."""
        self._most_spilled: int | None = None
        self.check_seconds = 0.0
        """How long the first check took, with the runner's start."""

    @property
    def closing_seconds(self) -> float:
        """About what the winner's check will take."""
        results = self._reference.results if self._reference else []
        return self.check_seconds + _JUDGING_SECONDS * sum(result.size for result in results)

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()

    def entry(self, candidate: Candidate) -> Entry:
        """Lowers it. Any exception is the candidate's failure, not the search's."""
        try:
            program, sites = self._workload.replay(candidate.trace)
            code = self._backend.generate(program)
        except Exception as error:
            failure = Failure("failed", describe(error))
            return Entry(candidate, cache.key_of(str(candidate.trace)), failure=failure)
        shapes = [
            (launch.threads, launch.shared_bytes) for launch in code.launches if launch.threads
        ]
        return Entry(
            candidate, cache.key_of(code.source, shapes or 0), code, unmet=unmet_wishes(sites)
        )

    def build(self, entries: Sequence[Entry]) -> None:
        idle: SimpleQueue[Worker] = SimpleQueue()
        for worker in self._workers:
            idle.put(worker)

        def build(entry: Entry) -> Any:
            worker = idle.get()
            try:
                return worker.call("build", self._backend, entry.code, limit=_BUILD_SECONDS)
            except Failure:
                if worker is self._runner and not worker.is_running:
                    self._checked = None
                raise
            finally:
                idle.put(worker)

        waiting = [entry for entry in entries if not entry.failure]
        with ThreadPoolExecutor(len(self._workers)) as pool:
            builds = [pool.submit(build, entry) for entry in waiting]
            try:
                for entry, built in zip(waiting, builds, strict=True):
                    self._take(entry, built.result)
            except BaseException:
                pool.shutdown(wait=False, cancel_futures=True)
                for worker in self._workers:
                    worker.kill()
                raise

    def _take(self, entry: Entry, built: Any) -> None:
        """The model prices no spill, so a predicted trial may spill no more than the default."""
        try:
            spilled = self._backend.spilled_bytes(entry.code, built())
            self._most_spilled = spilled if self._most_spilled is None else self._most_spilled
            if self.is_predicted and spilled > self._most_spilled:
                raise Failure("failed", f"each thread spills {spilled:,} bytes of its registers")
        except ArgumentError as error:
            entry.failure = Failure("failed", error.message)
        except Failure as failure:
            entry.failure = failure

    def predict(self, entry: Entry) -> float:
        """The seconds that the scheduled analysis gives."""
        assert entry.code is not None
        work = self._backend.work(self._workload.function, entry.code.program)
        return max(1, Figures(work, self._backend.target).predicted_ns) / NS

    def start_afresh(self) -> None:
        """Gives the next run a new process, in which no earlier candidate has left anything."""
        self._runner.stop()
        self._checked = None

    def check(self, entry: Entry, *, closely: bool = False) -> None:
        """Runs it against the interpreter, and raises a `Failure` unless it agrees. Results that
        are within the plain tolerances need no closer look, unless that is asked for."""
        if entry.failure:
            raise entry.failure
        reference, start = self._data(), time.monotonic()
        try:
            self._set_up(reference)
            assert self._checked is not None
            bounds = None if closely else self._bounds
            results = self._runner.call(
                "check", entry.key, entry.code, bounds, limit=self._patience
            )
            if results is not None:
                self._judge(reference, results)
            self._checked.add(entry.key)
        except Failure:
            self.start_afresh()
            raise
        self.check_seconds = self.check_seconds or time.monotonic() - start

    def race(self, entries: Sequence[Entry], seconds: float, rounds: int) -> list[float]:
        """The seconds of each, taken in turns. Each is checked first."""
        for entry in entries:
            if entry.key not in (self._checked or ()):
                self.check(entry)
        limit = seconds + self._patience * len(entries) * (1 if self._limit else rounds / 10 + 1)
        keys = [entry.key for entry in entries]
        try:
            times: list[float] = self._runner.call("race", keys, seconds, rounds, limit=limit)
        except Failure:
            self.start_afresh()
            raise
        return times

    def against(self, default: Entry, entry: Entry, best: float) -> float:
        """Its time as a share of the default's. One that beats the `best` share may have been
        lucky, and would mislead the search, so a longer race gives its time."""
        theirs, own = self.race([default, entry], _TRIAL_SECONDS, _TRIAL_ROUNDS)
        if own / theirs < best:
            theirs, own = self.race([default, entry], 3 * _TRIAL_SECONDS, 3 * _TRIAL_ROUNDS)
        assert self._checked is not None
        self._checked.discard(entry.key)
        self._runner.call("drop", entry.key, limit=_BUILD_SECONDS)
        return own / theirs

    @property
    def _patience(self) -> float:
        """The seconds that one run may take. A process's first also loads the runtime."""
        if self.is_predicted or not self.check_seconds:
            return _FIRST_RUN_SECONDS
        limit = self._limit or max(_LEAST_LIMIT, _PATIENCE * self.check_seconds)
        return limit if self._checked else limit + _LEAST_LIMIT + self.check_seconds

    def _data(self) -> Reference:
        if self._reference is None:
            self._reference = Reference(self._workload.function, self._given)
            self._bounds = _plain_bounds(self._reference)
        return self._reference

    def _set_up(self, reference: Reference) -> None:
        if self._checked is None:
            arguments, expected = (
                [x if is_dense(x) else dense_copy(x) for x in arrays]
                for arrays in (reference.arguments.values(), reference.results)
            )
            names, workload = [*reference.arguments], self._workload
            data = Data(names, arguments, expected, workload.options)
            self._runner.call("set_up", data, limit=_FIRST_RUN_SECONDS)
            self._checked = set()

    def _judge(self, reference: Reference, results: Sequence[Array]) -> None:
        for at, (actual, expected) in enumerate(zip(results, reference.results, strict=True)):
            verdict = reference.judge(at, actual, expected)
            if not verdict.passed:
                count = verdict.figures["mismatched"]
                note = verdict.note or f"{count:,} of {actual.size:,} elements are off"
                raise Failure("wrong", f"result {at}: {note}")

    def unusable(self, failure: Failure) -> ArgumentError:
        """The error for a default schedule that fails its trial."""
        function = self._workload.function
        return ArgumentError(
            f"`{function.name}` cannot be tuned, since its default schedule fails: {failure}",
            span=function.span,
            help="`tilewright check` shows why; if random inputs do not suit it, give real ones",
        )
