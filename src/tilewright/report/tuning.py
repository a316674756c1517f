"""A search as text: the bar while it runs, and the table at its end."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TextIO

from tilewright.analysis.units import show_time
from tilewright.errors import plural
from tilewright.report.table import percent, table
from tilewright.tuning.outcome import Progress, Tuned
from tilewright.tuning.records import Trial

_BAR, _SPARKS = 24, 48
_LEVELS = "▁▂▃▄▅▆▇█"
_MOST_ROWS = 20


def duration(seconds: float) -> str:
    return show_time(seconds * 1e9)


def best_so_far(trials: Sequence[Trial]) -> list[float]:
    return [*itertools.accumulate((trial.seconds or math.inf for trial in trials), min)]


class Bar:
    """One line that is drawn again after each trial. Off a terminal, a line for each tenth."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._is_live = stream, stream.isatty()
        self._tenth = 0

    def __enter__(self) -> Bar:
        return self

    def __exit__(self, *_: object) -> None:
        self._draw("")

    def _draw(self, text: str) -> None:
        if self._is_live:
            print(f"\r\x1b[K{text}", end="", file=self._stream, flush=True)

    def say(self, text: str) -> None:
        self._draw("")
        print(text, file=self._stream, flush=True)

    def show(self, progress: Progress) -> None:
        text = (
            f"[{'#' * round(progress.share * _BAR):.<{_BAR}}] {plural(progress.trials, 'trial')}, "
            f"best {duration(progress.best_seconds)}, "
            f"{progress.default_seconds / progress.best_seconds:.2f}×"
        ) + f", {progress.failures} failed" * bool(progress.failures)
        self._draw(text)
        if not self._is_live and int(progress.share * 10) > self._tenth:
            self._tenth = int(progress.share * 10)
            self.say(text)


def _sparkline(trials: Sequence[Trial]) -> str:
    best = [seconds for seconds in best_so_far(trials) if math.isfinite(seconds)]
    count, spread = min(_SPARKS, len(best)), best[0] - best[-1] or 1
    shown = (best[at * (len(best) - 1) // max(1, count - 1)] for at in range(count))
    return "".join(_LEVELS[round((x - best[-1]) / spread * (len(_LEVELS) - 1))] for x in shown)


def closing_text(title: str, tuned: Tuned) -> str:
    how = "predicted; the winner is right under the simulator" if tuned.is_predicted else "measured"
    counts = [f"{len(tuned.trials)} in {tuned.elapsed_seconds:.1f} s"]
    counts += [f"{tuned.resumed} of them from earlier runs"] * bool(tuned.resumed)
    counts += [f"{count} {status}" for status, count in tuned.failures.items()]
    outcome = f"{duration(tuned.seconds)}, {tuned.speedup:.2f}× as fast"
    facts = [
        ("default", duration(tuned.default_seconds)),
        ("tuned", f"{outcome if tuned.speedup > 1 else 'nothing beat the default'} ({how})"),
        ("trials", ", ".join(counts)),
        ("best so far", _sparkline(tuned.trials)),
        ("database", tuned.database),
    ]
    dispatches = sorted(tuned.dispatches, key=lambda each: (not each.changes, -each.share))
    rows = [
        (
            each.name,
            percent(each.share) if each.share else "",
            each.variants,
            each.title,
            ", ".join(f"{name} {old} -> {new}" for name, (old, new) in each.changes.items()),
        )
        for each in dispatches[:_MOST_ROWS]
    ]
    lines = [f"tune {title} on {tuned.target}", *table(["", ""], facts), ""]
    lines += table(["site", ">share", ">variants", "work", "changes"], rows)
    if len(dispatches) > _MOST_ROWS:
        lines.append(f"  and {len(dispatches) - _MOST_ROWS} more, which --json lists")
    return "\n".join(lines)
