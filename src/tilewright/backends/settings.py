"""The options of `compile` that say how a back end uses its target."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.errors import ArgumentError

CHECKS = ("immediate", "deferred")


class SettingsError(ArgumentError):
    """A setting does not apply to the target."""


class Settings(NamedTuple):
    threads: int | None = None
    isa: str | None = None
    simulate: bool = False
    checks: str = CHECKS[0]
