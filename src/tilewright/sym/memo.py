"""Memos whose keys are expressions, and the lock on making expressions.

Each trace makes variables of its own, so such an entry never serves another program, and would only
keep the expressions of a dropped one alive.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])
_MEMOS: list[Any] = []
_OBJECTS_PER_COLLECTION = 100_000


class _Building(contextlib.ContextDecorator):
    """A lock, since symbolic integers are interned in one table that two threads must not extend at
    once. It also spaces out garbage collections, which would take a third of a large build."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._thresholds: list[int] = []

    def __enter__(self) -> None:
        self._lock.acquire()
        self._thresholds.append(usual := gc.get_threshold()[0])
        gc.set_threshold(usual and max(usual, _OBJECTS_PER_COLLECTION))

    def __exit__(self, *_: object) -> None:
        gc.set_threshold(self._thresholds.pop())
        self._lock.release()


BUILDING = _Building()


def memoized(most: int) -> Callable[[_Function], _Function]:
    def decorate(function: _Function) -> _Function:
        _MEMOS.append(memo := functools.lru_cache(most)(function))
        return cast("_Function", memo)

    return decorate


def clear_memos() -> None:
    """For the start of another program. It changes no answer."""
    for memo in _MEMOS:
        memo.cache_clear()
