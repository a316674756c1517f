"""A long chain of `elif`, as a tree of branches whose depth is the logarithm of its length."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tilewright import sym
from tilewright.frontend import branches, limits
from tilewright.frontend.context import Context
from tilewright.frontend.values import Tracer, unwrap
from tilewright.ir import DType
from tilewright.ops.generate import constant
from tilewright.ops.subscripts import as_index
from tilewright.sym import Int

_GROUP = 3
"""How many tests nest in each other. Each group runs only if no earlier test has held."""


class Cases(NamedTuple):
    """A statement that runs the arm at position `which`, of those from `first` on."""

    chain: Any
    which: Int
    arms: Sequence[Sequence[Any]]
    first: int = 0

    def halves(self) -> tuple[Int, list[Sequence[Any]]]:
        """A condition, and what runs if it holds and if it does not."""
        half = len(self.arms) // 2
        parts = (
            self._replace(arms=self.arms[:half]),
            self._replace(arms=self.arms[half:], first=self.first + half),
        )
        blocks = [part.arms[0] if len(part.arms) == 1 else [part] for part in parts]
        return sym.less(self.which, self.first + half), blocks


def links(node: ast.If, following: Iterable[Any]) -> tuple[list[ast.If], int]:
    """The `if` and its `elif`s. Where all of them return, an `if` that follows is one more `elif`;
    the number says how many of those were taken."""
    found, taken, rest, returns = [node], 0, iter(following), True
    while True:
        last = found[-1]
        returns &= isinstance(last.body[-1], ast.Return)
        after = last.orelse or [*itertools.islice(rest, int(returns))]
        if len(after) != 1 or not isinstance(after[0], ast.If):
            return found, taken
        found.append(after[0])
        taken += not last.orelse


def is_long(context: Context, length: int) -> bool:
    """Whether one branch inside the other would use too much of the depth that a program has."""
    return length > 3 and context.builder.depth + length > limits.MAX_DEPTH // 2


def first_to_hold(
    context: Context, tests: Sequence[ast.expr], truth: Callable[[ast.expr], Int]
) -> tuple[Int, list[int]]:
    """The tests that may be the first to hold, and which of those it is. The position past the last
    test stands for none. A test is evaluated only if those before it fail."""
    b, possible = context.builder, dict[int, None]()
    end = len(tests)

    def number(at: int) -> Tracer:
        possible[at] = None
        return Tracer(constant(b, [*possible].index(at), DType.i64))

    def among(first: int, stop: int) -> Any:
        nonlocal end
        if first >= min(stop, end):
            return Tracer(constant(b, -1, DType.i64))
        holds = truth(tests[first])
        if holds == 1:
            end = first
        arms = (lambda: number(first), lambda: among(first + 1, stop))
        return branches.select(context, tests[first], None, holds, arms)

    found = among(0, 1)
    for first in range(1, len(tests), _GROUP):
        arms = (lambda: among(first, first + _GROUP), lambda: found)  # noqa: B023
        is_open = sym.less(as_index(b, unwrap(found)), 0)
        found = branches.select(context, tests[first], None, is_open, arms)
    possible[end] = None
    return sym.mod(as_index(b, unwrap(found)), len(possible)), [*possible]
