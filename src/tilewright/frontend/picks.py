"""`items[i]`, for a Python sequence and an index that is only known at run time.

A short loop with constant bounds is unrolled. Any other index picks its item through branches.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.frontend import branches
from tilewright.frontend.context import Context, current
from tilewright.frontend.instances import Instance
from tilewright.frontend.values import unwrap
from tilewright.ops.subscripts import as_index
from tilewright.sym import Int, Var


class Unroll(BaseException):
    """Asks the loop over one of these variables to start again, unrolled."""

    def __init__(self, variables: frozenset[Var]) -> None:
        self.variables = variables


def choose(context: Context, site: Hashable, items: Sequence[Any], position: Any) -> Any:
    b = context.builder
    index = as_index(b, unwrap(position))
    if isinstance(index, sym.Sym):
        trips = [context.constant_loops.get(var, math.inf) for var in index.vars]
        if math.prod(trips) <= len(items):
            raise Unroll(index.vars)
    b.require(
        sym.minimum(sym.less_equal(0, index), sym.less(index, len(items))),
        "index {} is out of range for a list of {} items",
        index,
        len(items),
        help="keep the index inside the list; a computed index never counts from the end",
    )
    if not items:
        raise ProgramError("this list is empty", help="give it an item for each index")
    if isinstance(index, int):
        return items[index % len(items)]
    choice = _Selected(site, index, items)
    return choice if isinstance(items[0], Instance) else choice._pick(lambda item: item)


class _Selected:
    """One of several modules, or of their members. The branches are made when it is called."""

    def __init__(self, site: Hashable, index: Int, items: Sequence[Any]) -> None:
        self._site, self._index, self._items = site, index, items

    def __getattr__(self, name: str) -> _Selected:
        return _Selected(self._site, self._index, [getattr(item, name) for item in self._items])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._pick(lambda item: item(*args, **kwargs))

    def _pick(self, use: Callable[[Any], Any]) -> Any:
        def between(first: int, end: int) -> Any:
            if first + 1 == end:
                return use(self._items[first])
            middle = (first + end) // 2
            arms = (lambda: between(first, middle), lambda: between(middle, end))
            return branches.select(current(), self._site, None, sym.less(self._index, middle), arms)

        return between(0, len(self._items))
