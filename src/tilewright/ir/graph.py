"""Walks over any directed graph."""

from collections.abc import Callable, Iterable
from typing import TypeVar

_T = TypeVar("_T")


def reachable(roots: Iterable[_T], successors: Callable[[_T], Iterable[_T]]) -> set[_T]:
    """The roots, and all that a path leads to from them."""
    found: set[_T] = set()
    pending = [*roots]
    while pending:
        if (item := pending.pop()) not in found:
            found.add(item)
            pending += successors(item)
    return found
