"""Memos whose keys are expressions.

Each trace makes variables of its own, so such an entry never serves another program, and would only
keep the expressions of a dropped one alive.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])
_MEMOS: list[Any] = []


def memoized(most: int) -> Callable[[_Function], _Function]:
    def decorate(function: _Function) -> _Function:
        _MEMOS.append(memo := functools.lru_cache(most)(function))
        return cast("_Function", memo)

    return decorate


def clear_memos() -> None:
    """For the start of another program. It changes no answer."""
    for memo in _MEMOS:
        memo.cache_clear()
