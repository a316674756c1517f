"""The caller's arrays that a call writes, on the CPU or on a GPU: `out`, and donated arguments."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from tilewright.errors import ArgumentError
from tilewright.runtime.memory import native_dtype
from tilewright.runtime.signature import Signature, Sizes

_View = TypeVar("_View")


class Destination(NamedTuple, Generic[_View]):
    value: Any
    view: _View
    label: str


def check_writable(label: str, *, is_writable: bool, repeats_elements: bool) -> None:
    if not is_writable:
        raise ArgumentError(f"{label} is read-only", help="pass a copy that can be written")
    if repeats_elements:
        raise ArgumentError(
            f"{label} cannot be written: some of its elements share memory, as in a broadcast",
            help="pass a contiguous copy",
        )


def of_results(
    signature: Signature,
    sizes: Sizes,
    outs: Mapping[int, Destination[Any]],
    donors: Mapping[int, Destination[Any]],
    overlap: Callable[[Any, Any], bool],
) -> dict[int, Destination[Any]]:
    """The caller's array in which each result must end up, if there is one."""
    for at, out in outs.items():
        signature.check_out(at, out.view, out.label, sizes)
    targets = dict(outs)
    for at, slot in signature.aliases.items():
        if (donors[slot].view.shape, native_dtype(donors[slot].view.dtype)) == sizes.results[at]:
            targets.setdefault(at, donors[slot])
    pairs = [*itertools.combinations(donors.values(), 2)]
    for at, slot in signature.aliases.items():
        pairs += [(target, donors[slot]) for other, target in targets.items() if other != at]
    for first, second in (*pairs, *itertools.combinations(targets.values(), 2)):
        if overlap(first.view, second.view):
            raise ArgumentError(
                f"{first.label} and {second.label} share memory, and the call writes both",
                help="pass separate arrays",
            )
    return targets
