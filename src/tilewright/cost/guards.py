"""The part of a tile that meets its guards, as a box that can be counted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright import sym
from tilewright.lower.buffers import Guard
from tilewright.sym import Int, Var, VarKind
from tilewright.sym.sums import Range


class Part(NamedTuple):
    """For each trip of `loops` where `exists`, the elements from `firsts` on."""

    loops: list[Range]
    exists: Int
    firsts: list[Int]
    lengths: list[Int]


def guarded_part(extents: Sequence[Int], guards: Sequence[Guard]) -> Part:
    walked = sorted({dim for guard in guards for dim in _walked(guard, extents)})
    indices = {dim: Var("index", 0, extents[dim] - 1, VarKind.LOOP) for dim in walked}
    firsts: list[Int] = [indices.get(dim, 0) for dim in range(len(extents))]
    stops = [indices[dim] + 1 if dim in indices else n for dim, n in enumerate(extents)]
    exists: Int = 1
    for start, steps, limit in guards:
        start = sum((index * steps[dim] for dim, index in indices.items()), start)
        dim = next((d for d, step in enumerate(steps) if step != 0 and d not in indices), None)
        if dim is None:
            exists *= sym.less_equal(0, start) * sym.less(start, limit)
        else:
            first, stop = _inside(start, steps[dim], limit)
            firsts[dim], stops[dim] = sym.maximum(firsts[dim], first), sym.minimum(stops[dim], stop)
    loops = [Range(index, 0, extents[dim]) for dim, index in indices.items()]
    lengths = [sym.maximum(0, stop - first) for first, stop in zip(firsts, stops, strict=True)]
    return Part(loops, exists, firsts, lengths)


def _walked(guard: Guard, extents: Sequence[Int]) -> list[int]:
    """The axes of a guard that become loops: all but the longest with a constant step."""
    dims = [dim for dim, step in enumerate(guard.steps) if step != 0]
    steady = (dim for dim in dims if isinstance(guard.steps[dim], int))
    kept = max(steady, key=lambda dim: sym.upper_bound(extents[dim]), default=None)
    return [dim for dim in dims if dim != kept]


def _inside(start: Int, step: Int, limit: Int) -> tuple[Int, Int]:
    """The range of `i` for which `start + i * step` is at least 0 and below `limit`."""
    if sym.upper_bound(step) < 0:
        start, step = limit - 1 - start, -step
    return sym.ceildiv(-start, step), sym.ceildiv(limit - start, step)
