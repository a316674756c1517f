"""What a search has found."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.tuning.records import OK, Trial


class Progress(NamedTuple):
    trials: int
    share: float
    """Of the budget that is spent."""
    best_seconds: float
    default_seconds: float
    failures: int


class SiteOutcome(NamedTuple):
    """A site of the winning schedule."""

    name: str
    title: str
    share: float
    """Of the analytic time."""
    variants: int
    """The different settings of it that were tried."""
    changes: dict[str, tuple[Any, Any]]
    """The default and the winning value of each choice that differs."""


@dataclass(frozen=True)
class Tuned:
    name: str
    target: str
    schedule: str
    seconds: float
    default_seconds: float
    is_predicted: bool
    """The times are a model's, and the schedule was checked under the simulator."""
    trials: tuple[Trial, ...]
    """In order, with those of earlier runs."""
    resumed: int
    dispatches: tuple[SiteOutcome, ...]
    elapsed_seconds: float
    database: str

    @property
    def speedup(self) -> float:
        return self.default_seconds / self.seconds

    @property
    def failures(self) -> dict[str, int]:
        return dict(Counter(trial.status for trial in self.trials if trial.status != OK))

    def to_dict(self) -> dict[str, Any]:
        rows = {
            name: [row._asdict() for row in getattr(self, name)]
            for name in ("trials", "dispatches")
        }
        return {**vars(self), "speedup": self.speedup, **rows}

    def __str__(self) -> str:
        how = "predicted" if self.is_predicted else "measured"
        return f"{self.name}: {self.speedup:.2f}× the default, {how}, in {len(self.trials)} trials"
