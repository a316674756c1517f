"""Finding the open dimensions from the sizes of arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright import sym
from tilewright.errors import ArgumentError, Span
from tilewright.sym import Int, Var
from tilewright.sym.expr import as_line

_SEARCH_STEPS = 1500


class SizedAxis(NamedTuple):
    """An axis that is declared as `extent` and came with `size` elements."""

    extent: Int
    size: int
    label: str
    position: int
    span: Span | None

    def __str__(self) -> str:
        return f"axis {self.position} of {self.label}"


def solve(axes: Sequence[SizedAxis]) -> dict[Var, int]:
    """The dimensions that these axes determine. It raises if no values in range fit them all."""
    values: dict[Var, int] = {}
    origins: dict[Var, SizedAxis] = {}
    pending = sorted(axes, key=lambda axis: not isinstance(axis.extent, Var))
    while True:
        left = [axis for axis in pending if not _settle(axis, values, origins)]
        if len(left) == len(pending):
            found = _search(left, values) if left else {}
            if not found:
                return values
            values |= found
            origins |= {var: next(a for a in left if var in _vars(a)) for var in found}
        pending = left


def limits(var: Var) -> tuple[int, int]:
    return sym.lower_bound(var), sym.upper_bound(var)


def _vars(axis: SizedAxis) -> list[Var]:
    return sorted(sym.free_vars([axis.extent]), key=lambda var: var.key)


def _settle(axis: SizedAxis, values: dict[Var, int], origins: dict[Var, SizedAxis]) -> bool:
    """Checks the axis, or solves it if it is linear in its one unknown."""
    unknown = [var for var in _vars(axis) if var not in values]
    if not unknown:
        expected = sym.evaluate(axis.extent, values)
        if expected != axis.size:
            declared = f"{axis.extent} = {expected}" if _vars(axis) else expected
            raise ArgumentError(
                f"{axis} must have size {declared}, but it has {axis.size}",
                span=axis.span,
                notes=[f"`{var}` is {values[var]}, from {origins[var]}" for var in _vars(axis)],
                help="pass arrays whose sizes agree with the declaration and with each other",
            )
        return True
    var = unknown[0]
    slope, offset = as_line(sym.substitute(axis.extent, values), var) or (0, 0)
    if not (isinstance(slope, int) and isinstance(offset, int) and slope):
        return False
    value, remainder = divmod(axis.size - offset, slope)
    if remainder:
        raise _impossible([axis])
    lo, hi = limits(var)
    if not lo <= value <= hi:
        raise ArgumentError(
            f"{axis} has size {axis.size}, so `{var}` is {value}, but it must be from {lo} to {hi}",
            span=axis.span,
            help=f"pass a size in that range, or widen the DimVar `{var}`",
        )
    values[var], origins[var] = value, axis
    return True


def _search(axes: Sequence[SizedAxis], values: dict[Var, int]) -> dict[Var, int]:
    """The only solution, by halving ranges; nothing if there are several, or it cannot tell."""
    extents = [sym.substitute(axis.extent, values) for axis in axes]
    unknown = sorted(sym.free_vars(extents), key=lambda var: var.key)
    boxes = [{var: limits(var) for var in unknown}]
    solutions: list[dict[Var, int]] = []
    for _ in range(_SEARCH_STEPS):
        if not boxes or len(solutions) > 1:
            break
        box = boxes.pop()
        narrowed: dict[Var, Int] = {
            var: lo if lo == hi else Var(var.name, lo, hi, var.kind)
            for var, (lo, hi) in box.items()
        }
        ranges = (sym.substitute(extent, narrowed) for extent in extents)
        if all(
            sym.lower_bound(extent) <= axis.size <= sym.upper_bound(extent)
            for axis, extent in zip(axes, ranges, strict=True)
        ):
            if all(lo == hi for lo, hi in box.values()):
                solutions.append({var: lo for var, (lo, _) in box.items()})
                continue
            widest = max(box, key=lambda var: box[var][1] - box[var][0])
            lo, hi = box[widest]
            boxes += [
                box | {widest: ((lo + hi) // 2 + 1, hi)},
                box | {widest: (lo, (lo + hi) // 2)},
            ]
    if not boxes and not solutions:
        raise _impossible(axes)
    return solutions[0] if len(solutions) == 1 and not boxes else {}


def _impossible(axes: Sequence[SizedAxis]) -> ArgumentError:
    first, *others = axes
    return ArgumentError(
        f"{first} has size {first.size}, but it must be {first.extent}, "
        "and no dimensions in range give that",
        span=first.span,
        notes=[f"{axis} is {axis.extent}, and has size {axis.size}" for axis in others],
        help="pass an array of a size that the declaration can have",
    )
