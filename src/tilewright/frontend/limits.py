"""How large a program may be. Past these sizes it is refused at once, not after a long wait."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.sym import Int
from tilewright.sym.memo import memoized

MAX_OPS = 100_000
"""The ops of one trace. The trips of a loop and further calls of a function add none."""
MAX_DEPTH = 48
"""Calls, loops, branches and meshes, one inside the other."""
MAX_TRACES, _MULTIPLYING_LEVELS = 256, 6
"""The traces of one function, once they have multiplied at that many levels of calls."""
MAX_SIZE, MAX_ELEMENTS = (1 << 63) - 1, 1 << 256
"""Of an axis, and of a tensor. The analyzer's figures then stay within the range of a float."""

_USE_A_LOOP = "a `for` statement over `range` or `tile` is not unrolled, so it may have any length"


def check_unrolled(count: int, what: str) -> None:
    if count > MAX_OPS:
        raise ProgramError(f"{what} unrolls to more than {MAX_OPS:,} items", help=_USE_A_LOOP)


def unrolled(items: Iterable[Any]) -> Iterator[Any]:
    if isinstance(items, range | tuple | list):
        check_unrolled(len(items[: MAX_OPS + 1]), "this loop")
    for count, item in enumerate(items, 1):
        check_unrolled(count, "this loop")
        yield item


def check_ops(count: int) -> None:
    if count > MAX_OPS:
        raise ProgramError(f"the program has more than {MAX_OPS:,} ops", help=_USE_A_LOOP)


@memoized(1024)
def check_shape(shape: tuple[Int, ...]) -> None:
    least = [max(1, sym.lower_bound(size)) for size in shape]
    if max(least, default=1) > MAX_SIZE or math.prod(least) > MAX_ELEMENTS:
        raise ProgramError(
            "this tensor would be too large: an axis holds at most 2^63 - 1 elements, and a tensor "
            "2^256",
            help="check the sizes, widths and repeats that make it",
        )


def check_bounds(*bounds: Int) -> None:
    if any(sym.lower_bound(x) > MAX_SIZE or sym.upper_bound(x) < -MAX_SIZE for x in bounds):
        raise ProgramError(
            "this loop counts past 2^63 - 1, which is the largest index",
            help="check its start, stop and step",
        )


def check_traces(name: str, counts: Sequence[int]) -> None:
    """`counts` says how often each function on the stack has been traced; `name` is the last."""
    if counts[-1] > MAX_TRACES and len(set(counts)) > _MULTIPLYING_LEVELS:
        raise ProgramError(
            f"`{name}` is traced more than {MAX_TRACES:,} times, since its calls multiply from "
            "level to level",
            help="a call is traced anew for each index, constant or type that it passes, and if it "
            "reads an index from a tensor; turn the repeated calls into a loop",
        )


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ProgramError(
            f"calls, loops, branches and meshes are nested more than {MAX_DEPTH} deep here",
            help="flatten the nest, or turn repeated calls into a loop",
        )
