"""The search: rounds of trials until the budget is spent, then the finals."""

from __future__ import annotations

import itertools
import math
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tilewright.errors import TilewrightError
from tilewright.schedule import trace
from tilewright.tuning.bench import Bench, Entry
from tilewright.tuning.database import Database
from tilewright.tuning.lookup import filed_task
from tilewright.tuning.outcome import Progress, SiteOutcome, Tuned
from tilewright.tuning.proposals import METHODS
from tilewright.tuning.records import OK, Record, Trial
from tilewright.tuning.space import Candidate, Space, wishes_of
from tilewright.tuning.worker import Failure

_FINALISTS = 5
_WARM_STARTS = 4
_MARGIN = 0.98
"""A winner takes less than this share of the default's time, in two races."""
_FINAL_SECONDS, _FINAL_ROUNDS = 0.25, 9
"""For each that runs in a race."""
_BARREN_ROUNDS = 4
"""After this many without new code, the space counts as exhausted."""


class Budget(NamedTuple):
    trials: float
    seconds: float
    start: float
    batch: int
    """The trials between two fits of the model."""


class _Past(NamedTuple):
    trial: Trial
    candidate: Candidate | None
    """None if its schedule no longer fits."""

    @property
    def seconds(self) -> float:
        return self.trial.seconds or math.inf


class Search:
    def __init__(
        self,
        space: Space,
        bench: Bench,
        database: Database,
        budget: Budget,
        report: Callable[[Progress], None],
    ) -> None:
        self.space, self.bench, self.database, self.budget = space, bench, database, budget
        self.is_predicted, self.report = bench.is_predicted, report
        self.task = filed_task(space.workload, database)
        database.add_task(self.task)
        earlier = (t for t in database.trials(self.task.key) if t.is_predicted == self.is_predicted)
        self.past = {trial.code: _Past(trial, self._refit(trial.schedule)) for trial in earlier}
        self.resumed = len(self.past)
        self.default = bench.entry(space.default)
        self.lowered = {space.default.identity}
        self.call_seconds = 0.0

    def run(self, method: str, seed: int) -> Tuned:
        """Raises a `Failure` only if the default schedule fails its trial."""
        self._try_default()
        rng = random.Random(f"{seed} {self.resumed}")
        near = (self._refit(record.schedule) for record in self.database.near(self.task))
        self._round(itertools.islice(filter(None, near), _WARM_STARTS))
        barren = 0
        while barren < _BARREN_ROUNDS and self._has_room():
            tried = [
                (past.candidate, past.seconds) for past in self.past.values() if past.candidate
            ]
            barren = 0 if self._round(METHODS[method](self.space, tried, rng)) else barren + 1
        winner, seconds, default_seconds = self._prove() if self.is_predicted else self._finals()
        record = Record(winner.schedule, seconds, default_seconds, self.is_predicted)
        self.database.set_record(self.task.key, record)
        return Tuned(
            self.task.name,
            self.task.target,
            *record,
            tuple(past.trial for past in self.past.values()),
            self.resumed,
            tuple(self._dispatches(winner.candidate)),
            self._elapsed,
            str(self.database.path),
        )

    def _refit(self, schedule: str) -> Candidate | None:
        try:
            return self.space.fitted(wishes_of(trace.parse(schedule)))
        except TilewrightError:
            return None

    def _entry(self, candidate: Candidate) -> Entry:
        """Without the wishes that its code cannot honour, so that they cost no trial."""
        entry = self.bench.entry(candidate)
        kept = {label: x for label, x in candidate.wishes.items() if label not in entry.unmet}
        plainer = self.space.fitted(kept) if len(kept) < len(candidate.wishes) else None
        return self._entry(plainer) if plainer else entry

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self.budget.start

    def _has_room(self) -> bool:
        """It keeps time for the finals, but never more than half of the budget."""
        races = (_FINALISTS + 3) * max(_FINAL_SECONDS, (_FINAL_ROUNDS + 2) * self.call_seconds)
        kept = min(races + self.bench.closing_seconds + 1, self.budget.seconds / 2)
        return len(self.past) < self.budget.trials and self._elapsed < self.budget.seconds - kept

    def _try_default(self) -> None:
        default = self.default
        self.bench.build([default])
        if not self.is_predicted:
            (self.call_seconds,) = self.bench.race([default], 0.05, 3)
        known = self.past[default.key].trial.seconds if default.key in self.past else None
        self.default_seconds = (
            self._time(default) if self.is_predicted else known or self.call_seconds
        )
        if self.default_seconds != known and self.is_predicted:  # the model or the target changed
            for key, (trial, candidate) in self.past.items():
                if trial.seconds and candidate and (entry := self._entry(candidate)).code:
                    self.past[key] = _Past(trial._replace(seconds=self._time(entry)), candidate)
        self._note(default, self.default_seconds)

    def _round(self, proposals: Iterable[Candidate]) -> int:
        """Tries the first few whose code is new, and counts them."""
        wanted = min(self.budget.batch, self.budget.trials - len(self.past))
        entries: dict[str, Entry] = {}
        for candidate in proposals:
            if len(entries) >= wanted or not self._has_room():
                break
            if candidate.identity not in self.lowered:
                self.lowered.add(candidate.identity)
                if (entry := self._entry(candidate)).key not in self.past:
                    entries.setdefault(entry.key, entry)
        self.bench.build([*entries.values()])
        for entry in entries.values():
            try:
                self._note(entry, self._time(entry))
            except Failure as failure:
                self._note(entry, failure)
        return len(entries)

    def _time(self, entry: Entry) -> float:
        if entry.failure:
            raise entry.failure
        if self.is_predicted:
            return self.bench.predict(entry)
        best = min(past.seconds for past in self.past.values()) / self.default_seconds
        return self.default_seconds * self.bench.against(self.default, entry, best)

    def _note(self, entry: Entry, outcome: float | Failure) -> None:
        """Commits a trial before anything else happens."""
        trial = Trial(entry.schedule, entry.key, OK, None, self.is_predicted)
        if isinstance(outcome, Failure):
            trial = trial._replace(status=outcome.status, note=outcome.note)
        else:
            trial = trial._replace(seconds=outcome)
        self.database.add_trials(self.task.key, [trial])
        self.past[entry.key] = _Past(trial, entry.candidate)
        times = [past.seconds for past in self.past.values()]
        share = max(len(times) / self.budget.trials, self._elapsed / self.budget.seconds)
        failures = times.count(math.inf)
        self.report(Progress(len(times), min(1, share), min(times), self.default_seconds, failures))

    def _contenders(self) -> Iterator[Entry]:
        """The standing record, then the trials that beat the default, fastest first."""
        fast = sorted(self.past.values(), key=lambda past: past.seconds)
        candidates = [past.candidate for past in fast if past.seconds < self.default_seconds]
        if not self.is_predicted and (record := self.database.record(self.task.key)):
            candidates.insert(0, self._refit(record.schedule))
        seen = {
            self.default.key,
            *(key for key, past in self.past.items() if not past.trial.seconds),
        }
        for entry in map(self._entry, filter(None, candidates)):
            if entry.key not in seen:
                seen.add(entry.key)
                self.bench.build([entry])
                yield entry

    def _passes(self, entry: Entry, *, closely: bool) -> bool:
        try:
            self.bench.check(entry, closely=closely)
        except Failure as failure:
            self._note(entry, failure)
            return False
        return True

    def _prove(self) -> tuple[Entry, float, float]:
        """Without a GPU, the winner is the best that is right under the simulator."""
        default, usual = self.default, self.default_seconds
        for entry in (entry for entry in self._contenders() if not entry.failure):
            if (seconds := self.bench.predict(entry)) >= _MARGIN * usual:
                break
            if self._passes(entry, closely=True):
                return entry, seconds, usual
        self.bench.check(default, closely=True)
        return default, usual, usual

    def _finals(self) -> tuple[Entry, float, float]:
        """One race picks a winner. That flatters it, so a second, in a new process and after the
        closest check, must confirm it, and gives the figures."""
        checked = (entry for entry in self._contenders() if self._passes(entry, closely=False))
        finalists = [*itertools.islice(checked, _FINALISTS)]
        default, *times = self._race(finalists)
        for seconds, entry in sorted(zip(times, finalists, strict=True), key=lambda pair: pair[0]):
            if seconds >= _MARGIN * default:
                break
            self.bench.start_afresh()
            if self._passes(entry, closely=True):
                default, seconds = self._race([entry])
                if seconds < _MARGIN * default:
                    return entry, seconds, default
                break
        return self.default, default, default

    def _race(self, entries: Sequence[Entry]) -> list[float]:
        """The default's seconds, then theirs. If one fails now, each runs alone."""
        if not entries:
            return [self.call_seconds]
        seconds = min(_FINAL_SECONDS, len(self.past) * 0.005) * (len(entries) + 1)
        try:
            return self.bench.race([self.default, *entries], seconds, _FINAL_ROUNDS)
        except Failure as failure:
            if len(entries) == 1:
                self._note(entries[0], failure)
                return [self.call_seconds, math.inf]
        pairs = (self._race([entry]) for entry in entries)
        return [self.call_seconds, *(self.call_seconds * own / theirs for theirs, own in pairs)]

    def _dispatches(self, winner: Candidate) -> Iterator[SiteOutcome]:
        tried = [past.candidate for past in self.past.values() if past.candidate]
        sites = [site for candidate in tried for site in candidate.sites]
        defaults = self.space.default.values
        for site, cost in zip(winner.sites, winner.costs, strict=True):
            settings = {
                frozenset((q.name, value) for q, value in other.picks if value != q.default)
                for other in sites
                if other.name == site.name
            }
            changes = {
                question.name: (defaults.get(question.label, question.default), value)
                for question, value in site.picks
                if value != defaults.get(question.label, question.default)
            }
            if site.subject is not None or changes:
                yield SiteOutcome(
                    site.name, site.title, cost / winner.estimate, len(settings), changes
                )
