"""Finds the maxima on which the results do not depend, such as the one that steadies a softmax.

Raise a row statistic by a small `t`. A value then stays, or gains a multiple of `t` (a *shift*), or
is multiplied by the exponential of one (a *factor*). `exp` turns a shift into a factor, `log` does
the opposite, and a quotient cancels a factor. If every result stays, the statistic's gradient is 0.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from tilewright.autodiff.algebra import literal
from tilewright.ir import Node, Region, Value
from tilewright.ir.indexing import AxisKind
from tilewright.ops import elementwise as ew
from tilewright.ops.norms import LOG_SOFTMAX, SOFTMAX
from tilewright.ops.reduce import MAX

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


def idle_maxima(body: Region, active: Collection[Value], results: Sequence[Value]) -> set[Value]:
    """`results` are those of `body` that are differentiated."""
    found: set[Value] = set()
    statistics: set[Value] = set()

    def is_active(x: Value) -> bool:
        return x in active and x not in found

    for at, node in enumerate(body.nodes):
        for region in node.regions:
            found |= idle_maxima(region, active, region.results)
        if len(node.results) != 1 or (value := node.result) not in active:
            continue
        is_pointwise = node.op.is_view or isinstance(node.op, ew.Elementwise)
        sizes = (x.type.elements for x in node.operands if x in statistics)
        if node.op is MAX or (is_pointwise and value.type.elements in sizes):
            (found if _is_idle(body, at, is_active, results) else statistics).add(value)
    return found


def _is_idle(
    body: Region, start: int, is_active: Callable[[Value], bool], results: Sequence[Value]
) -> bool:
    value = body.nodes[start].result
    axes = tuple(dim for dim, size in enumerate(value.type.shape) if size != 1)
    changes, at, end = {value: _Change(False, 1.0, axes)}, start, body.last_uses.get(value, start)
    while (at := at + 1) <= end and at < len(body.nodes):
        node = body.nodes[at]
        if any(x in changes for x in node.inputs) and any(map(is_active, node.results)):
            try:
                change = _through(node, [changes.get(x) for x in node.operands])
            except _Depends:
                return False
            if change:
                changes[node.result] = change
                end = max(end, body.last_uses.get(node.result, at))
    return changes.keys().isdisjoint(results)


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
