"""The errors that involve several ranks. This module needs no torch."""

from __future__ import annotations

from tilewright.errors import ArgumentError, ExecutionError, TilewrightError


class RankFailure(ExecutionError):
    """Another rank has stopped."""


class Disagreement(ArgumentError):
    """The ranks were not given the same thing. All of them know it, so they can go on."""


def describe(error: BaseException) -> str:
    if isinstance(error, TilewrightError):
        return f"{error.span}: {error.message}" if error.span else error.message
    return f"{type(error).__name__}: {error}".removesuffix(": ")
