"""What the tuning database holds."""

from __future__ import annotations

from typing import NamedTuple

OK = "ok"


class Task(NamedTuple):
    """A program with its shapes and dtypes, on one target."""

    key: str
    family: str
    """The same for the same program at other shapes."""
    name: str
    shapes: list[list[int]]
    dtypes: list[str]
    target: str


class Trial(NamedTuple):
    schedule: str
    code: str
    """A digest of the generated source."""
    status: str
    """`ok`, `wrong`, `crashed`, `timeout` or `failed`, which is for a build."""
    seconds: float | None
    is_predicted: bool
    note: str = ""


class Record(NamedTuple):
    """A schedule that won, and was checked."""

    schedule: str
    seconds: float
    default_seconds: float
    is_predicted: bool

    @property
    def merit(self) -> tuple[bool, float]:
        """A measurement outranks a prediction. Speed-ups compare across machines; times do not."""
        return not self.is_predicted, self.default_seconds / self.seconds
