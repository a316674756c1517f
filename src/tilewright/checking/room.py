"""Refuses sizes that this machine cannot run, before any time or memory is spent on them."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path

from tilewright.analysis.units import show_bytes
from tilewright.checking.blockwise import stored_bytes
from tilewright.checking.dataflow import typical
from tilewright.errors import ArgumentError, Span
from tilewright.ir import Function, Value

MOST_COMPILED, MOST_INTERPRETED = 1 << 50, 1 << 40
"""The elements of one value. More would take hours, even if they were never stored."""
_SMALLER = "give smaller sizes; `tilewright analyze` predicts the cost of any size"


def memory_bytes() -> int:
    """This machine's, or its container's."""
    size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):
        size = min(size, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return size


def require_room(function: Function, result_copies: int, most_elements: int) -> None:
    """For the arguments, and that many copies of the results. Every dimension is fixed."""
    body = function.body
    needed = sum(map(stored_bytes, (*body.params, *body.results * result_copies)))
    places = {x: param.span for x, param in zip(body.params, function.params, strict=True)}
    if needed > (size := memory_bytes()):
        largest = max((*body.params, *body.results), key=stored_bytes)
        raise ArgumentError(
            f"the arguments and results of `{function.name}` need {show_bytes(needed)} of memory, "
            f"and this machine has {show_bytes(size)}",
            span=_place(largest, places) or function.span,
            notes=[f"the largest is {_describe(largest)}"],
            help=_SMALLER,
        )
    for value in (*body.params, *(x for node in function.walk() for x in node.results)):
        if math.prod(max(1, typical(n)) for n in value.type.extents) > most_elements:
            raise ArgumentError(
                f"a tensor is too large to run: {_describe(value)}",
                notes=[f"its axes multiply to more than 2^{most_elements.bit_length() - 1}"],
                span=_place(value, places) or function.span,
                help=_SMALLER,
            )


def _place(value: Value, places: dict[Value, Span | None]) -> Span | None:
    return value.node.span if value.node else places.get(value)


def _describe(value: Value) -> str:
    return f"`{value.name}`, {value.type}" if value.name else str(value.type)
