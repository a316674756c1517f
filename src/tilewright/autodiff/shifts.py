"""Finds the maxima on which the results do not depend, such as the one that steadies a softmax.

Raise a row statistic by a small `t`. A value then stays, or gains a multiple of `t` (a *shift*), or
is multiplied by the exponential of one (a *factor*). `exp` turns a shift into a factor, `log` does
the opposite, and a quotient cancels a factor. If every result stays, the statistic's gradient is 0.
That holds for the running maximum of an online softmax too, whose change the next trip undoes.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from tilewright.autodiff.algebra import literal
from tilewright.ir import LOOP, Node, Region, Value
from tilewright.ir.graph import reachable
from tilewright.ir.indexing import AxisKind
from tilewright.ops import elementwise as ew
from tilewright.ops.norms import LOG_SOFTMAX, SOFTMAX
from tilewright.ops.reduce import MAX

_MOST_PATHS = 64
_EXPONENTIALS = {ew.EXP: 1.0, ew.EXP2: math.log(2)}
_LOGARITHMS = {ew.LOG: 1.0, ew.LOG2: 1 / math.log(2)}


class _Change(NamedTuple):
    is_factor: bool
    rate: float
    axes: tuple[int, ...]
    """The value's axes along which `t` differs."""
    scalars: frozenset[tuple[Value, int]] = frozenset()
    """The powers of run-time scalars that the rate is multiplied by."""


class _Depends(Exception):
    """A value changes in some other way."""


_Changes: TypeAlias = tuple[_Change | None, ...]
_Place: TypeAlias = tuple[Region, int]


def idle_maxima(body: Region, active: Collection[Value], results: Sequence[Value]) -> set[Value]:
    """`results` are those of `body` that are differentiated. The last statistic is tried first,
    since a change need not be followed through one that has no gradient."""
    live, outermost = {*active}, replace(body, results=tuple(results))
    for value, places in reversed([*_statistics(outermost, (), live, set())]):
        live.remove(value)
        axes = tuple(dim for dim, size in enumerate(value.type.shape) if size != 1)
        try:
            _Follower(live).leave(places, {value: _Change(False, 1.0, axes)})
        except _Depends:
            live.add(value)
    return {*active} - live


def _statistics(
    region: Region, outer: tuple[_Place, ...], active: Collection[Value], found: set[Value]
) -> Iterator[tuple[Value, tuple[_Place, ...]]]:
    """Each maximum, and what is made from it element by element, with the nodes that it is in."""
    for at, node in enumerate(region.nodes):
        for inner in node.regions:
            yield from _statistics(inner, (*outer, (region, at)), active, found)
        if len(node.results) == 1 and (value := node.result) in active:
            is_pointwise = node.op.is_view or isinstance(node.op, ew.Elementwise)
            sizes = (x.type.elements for x in node.operands if x in found)
            if node.op is MAX or (is_pointwise and value.type.elements in sizes):
                found.add(value)
                yield value, (*outer, (region, at))


class _Follower:
    """Follows one change along every path through the loops and branches after it."""

    def __init__(self, live: Collection[Value]) -> None:
        self.live, self.paths = live, 0

    def leave(self, places: Sequence[_Place], changes: dict[Value, _Change]) -> None:
        """Goes on after the last of `places`, to the end of the function."""
        *outer, (region, at) = places
        for ends in self.follow(region, at + 1, changes):
            if any(ends) and not outer:
                raise _Depends
            if any(ends):
                node = outer[-1][0].nodes[outer[-1][1]]
                for final in self.trips(node, ends, {}) if node.op is LOOP else [ends]:
                    self.leave(outer, _by_value(node.results, final))

    def trips(self, loop: Node, first: _Changes, captured: dict[Value, _Change]) -> set[_Changes]:
        """Of the carries, after any number of trips."""
        (body,) = loop.regions
        return reachable(
            [first], lambda x: self.follow(body, 0, captured | _by_value(body.params, x))
        )

    def follow(self, region: Region, start: int, changes: dict[Value, _Change]) -> set[_Changes]:
        """Of the region's results."""
        self.paths += 1
        if self.paths > _MOST_PATHS:
            raise _Depends
        at, end = start, max((region.last_uses.get(x, 0) for x in changes), default=0)
        while at <= end and at < len(region.nodes):
            node, at = region.nodes[at], at + 1
            if changes.keys().isdisjoint(node.inputs) or not any(
                x in self.live for x in node.results
            ):
                continue
            given = tuple(map(changes.get, node.operands))
            if node.regions:
                rests = (
                    changes | _by_value(node.results, x) for x in self.inside(node, given, changes)
                )
                return {ends for rest in rests for ends in self.follow(region, at, rest)}
            if change := _through(node, [*given]):
                changes[node.result] = change
                end = max(end, region.last_uses.get(node.result, 0))
        return {tuple(map(changes.get, region.results))}

    def inside(self, node: Node, given: _Changes, changes: dict[Value, _Change]) -> set[_Changes]:
        captured = {x: changes[x] for x in node.captures if x in changes}
        if node.op is LOOP:
            return self.trips(node, given, captured)
        arms = (self.follow(x, 0, captured | _by_value(x.params, given)) for x in node.regions)
        return set[_Changes]().union(*arms)


def _by_value(values: Sequence[Value], changes: _Changes) -> dict[Value, _Change]:
    return {value: change for value, change in zip(values, changes, strict=True) if change}


def _through(node: Node, given: list[_Change | None]) -> _Change | None:
    op = node.op
    shift = given[0] if op in (SOFTMAX, LOG_SOFTMAX) else None
    if shift and not shift.is_factor and set(shift.axes).isdisjoint(node.attrs["dims"]):
        return None
    given = _aligned(node, given)
    at, first = next((at, change) for at, change in enumerate(given) if change)
    if op in _EXPONENTIALS and not first.is_factor:
        return first._replace(is_factor=True, rate=first.rate * _EXPONENTIALS[op])
    if op in _LOGARITHMS and first.is_factor:
        return first._replace(is_factor=False, rate=first.rate * _LOGARITHMS[op])
    if op in ((ew.MUL, ew.DIV) if first.is_factor else (ew.ADD, ew.SUB)):
        return _combined(given, -1 if op in (ew.DIV, ew.SUB) else 1)
    if op is ew.WHERE or (first.is_factor and op in (ew.ADD, ew.SUB)):
        unmoved = (0,) if first.is_factor else (-math.inf, math.inf)
        pairs = zip(node.operands[-2:], given[-2:], strict=True)
        if all(literal(x) in unmoved or not _combined([first, own], -1) for x, own in pairs):
            return first
    elif sum(change is not None for change in given) == 1:
        if op.linear_with(at, node.attrs) != (at,):
            raise _Depends
        if first.is_factor or op.is_view or op is ew.CAST:
            return first
        if op is ew.NEG:
            return first._replace(rate=-first.rate)
        if op in (ew.MUL, ew.DIV):
            return _scaled(first, node.operands[1 - at], 1 if op is ew.MUL else -1)
    raise _Depends


def _aligned(node: Node, given: list[_Change | None]) -> list[_Change | None]:
    """The changes, by the axes of the result."""
    maps = len(node.results) == 1 and not node.op.merges(node.attrs) and node.op.indexing(node)
    if not maps:
        raise _Depends
    moved: list[_Change | None] = []
    for change, axes in zip(given, maps.operands, strict=True):
        own = [axes[dim] for dim in change.axes] if change else []
        if any(axis.kind is not AxisKind.PARALLEL for axis in own):
            raise _Depends
        moved.append(change and change._replace(axes=tuple(axis.loop or 0 for axis in own)))
    return moved


def _combined(pair: Sequence[_Change | None], sign: int) -> _Change | None:
    """The first change, plus or minus the second."""
    one, two = pair
    if one is None or two is None:
        return one or (two and two._replace(rate=sign * two.rate))
    if one._replace(rate=0) != two._replace(rate=0):
        raise _Depends
    cancels = math.isclose(one.rate, -sign * two.rate, rel_tol=1e-7)
    return None if cancels else one._replace(rate=one.rate + sign * two.rate)


def _scaled(change: _Change, by: Value, power: int) -> _Change:
    if (number := literal(by)) and math.isfinite(number):
        return change._replace(rate=change.rate * number**power)
    if by.type.elements != 1:
        raise _Depends
    powers = Counter(dict(change.scalars))
    powers[by] += power
    return change._replace(scalars=frozenset(item for item in powers.items() if item[1]))
