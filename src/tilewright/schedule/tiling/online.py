"""Which sums over the keys can run before the reductions that they depend on are finished.

A term `exp(x - max(x)) * a(k) / c`, where `c` is the same for all keys, is summed as
`exp(x - peak) * a(k)` with the greatest `x` so far for `peak`. When the peak rises, the sum so far
is rescaled by `exp(old - new)`; the division by `c` waits until the end. Whatever else is
subtracted from `x`, such as a log-sum-exp, is one more such factor. A reduction of the terms where
`x` is at its extreme, as in `argmax`, starts again when that moves.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.ir import DType, Op
from tilewright.ops import elementwise as ew
from tilewright.ops import reduce
from tilewright.ops.matmul import MATMUL
from tilewright.ops.ranking import Sort
from tilewright.schedule.tiling.labels import Refused, Space
from tilewright.schedule.tiling.windows import Slice

_MOST_NARROWED = 256


class Dependence(NamedTuple):
    """How a window along the keys depends on reductions over them."""

    peak: Slice | None = None
    """The maximum that was subtracted from it, or from its exponent."""
    exponential: Op | None = None
    factors: tuple[tuple[Op, Slice], ...] = ()
    """What it is yet to be multiplied or divided by, in order. With `where` stands the selection
    itself: what that sets to 0 stays 0, whatever came before."""
    shifts: tuple[Slice, ...] = ()
    """What was in truth subtracted, if that is not just the peak."""
    rate: float = 1
    """The constant that multiplies the difference, before the exponential."""
    most: float = math.inf
    """Of its size as it stands. If that is small, it may be narrowed before its factors apply."""
    is_bare: bool = False
    """It is the exponential itself."""
    tie: Slice | None = None
    """It holds, or is selected, only where the keys equal this extreme."""

    @property
    def is_linear(self) -> bool:
        return not self.tie and (self.peak is None or self.exponential is not None)


class Online:
    def __init__(self, order: Sequence[Slice], space: Space) -> None:
        self.keys = space.keys
        self.forms: dict[Slice, Dependence] = {}
        self.late: set[Slice] = set()
        """The windows that exist only once all keys are seen."""
        self.totals: dict[Slice, Dependence] = {}
        """The reductions over the keys, and the form of their terms."""
        self.peaks: list[Slice] = []
        self.across: list[Slice] = []
        """The sums over the rows, which have an element for each key."""
        for window in order:
            if any(x in self.across for x in window.operands):
                raise Refused("it needs a sum over all the rows first")
            if window.over and window.over is space.keys:
                self._reduction(window)
            elif window.over and window.over is space.rows:
                if not self._is_known(*window.operands) or window.op not in (reduce.SUM, MATMUL):
                    raise Refused("only a sum of known terms can run across the sweep")
                self.across.append(window)
            elif space.keys not in window.loops:
                is_late = isinstance(window.op, Sort) or not self.late.isdisjoint(window.operands)
                self.late.update([window] * is_late)
            elif not self._is_known(*window.operands):
                self.forms[window] = self._tie(window) or self._form(window)
        if any(form.tie in self.subtracted for form in self.totals.values() if form.tie):
            raise Refused("a softmax and a position need the same maximum")

    @property
    def subtracted(self) -> set[Slice | None]:
        """The peaks that some sum is relative to."""
        return {form.peak for form in self.totals.values()}

    def mass(self, peak: Slice) -> Slice | None:
        """The sum of the bare exponentials, to which the peak itself adds 1."""
        sums = (x for x, form in self.totals.items() if form.peak is peak and form.is_bare)
        return next((x for x in sums if x.op is reduce.SUM), None)

    def _reduction(self, window: Slice) -> None:
        assert window.node is not None
        op, dtype = window.node.op, window.value.type.dtype
        form, *others = [self.forms[x] for x in window.operands if x in self.forms] or [_PLAIN]
        is_sum = op in (reduce.SUM, reduce.MEAN, MATMUL) and dtype.is_float
        is_kept = form == _PLAIN or (is_sum and form.is_linear)
        if form.tie and op in (reduce.MIN, reduce.MAX) and window.operands[0].op is ew.WHERE:
            assert isinstance(op, reduce.Reduction)
            is_kept = window.operands[0].operands[2].constant == op.identity(dtype)
        if others or not is_kept:
            raise Refused(f"`{op.name}` cannot be kept up to date as the keys go by")
        self.late.add(window)
        self.totals[window] = form
        self.peaks += [window] * (op is reduce.MAX and dtype.is_float and form == _PLAIN)

    def _is_known(self, *windows: Slice) -> bool:
        return not any(x in self.late or x in self.forms for x in windows)

    def _tie(self, window: Slice) -> Dependence | None:
        op, (first, *others) = window.op, window.operands
        if op is ew.CMP_EQ and self.totals.get(extreme := others[0].shown) == _PLAIN:
            is_own = extreme.op in (reduce.MAX, reduce.MIN) and extreme.operands == [first]
            return Dependence(tie=extreme) if is_own else None
        form = self.forms.get(first, _PLAIN)
        if not form.tie or first.op is ew.WHERE or not self._is_known(*others):
            return None
        is_nan = (
            others and others[0].op is ew.CMP_NE and {*others[0].operands} == {*form.tie.operands}
        )
        return form if op is ew.WHERE or (op is ew.OR and is_nan) else None

    def _form(self, window: Slice) -> Dependence:
        assert window.node is not None
        op, operands, dtype = window.node.op, window.operands, window.value.type.dtype
        if op is ew.MUL and (operands[1] in self.forms or operands[0] in self.late):
            operands = operands[::-1]
        if op is ew.WHERE and self._is_known(operands[0]):
            operands = sorted(operands[1:], key=lambda x: x.constant == 0)
        first, other = operands[0], operands[-1]
        form = self.forms.get(first, _PLAIN)
        if first not in self.late and not form.tie and (first is other or other not in self.forms):
            is_shifted = form.peak and not form.exponential
            if op.is_view:
                return form
            if op is ew.SUB and other in self.late:
                if form == _PLAIN or (is_shifted and form.rate == 1):
                    return self._shifted(first, other)
            elif is_shifted and (rate := constant_factor(window, other)):
                return form._replace(rate=form.rate * rate)
            if op in (ew.EXP, ew.EXP2) and is_shifted:
                return form._replace(exponential=op, most=1, is_bare=True)
            widens = dtype.bits > first.value.type.dtype.bits
            is_small = form.most <= _MOST_NARROWED
            if op is ew.CAST and dtype.is_float and (widens or (is_small and dtype.bits == 16)):
                return form
            if op is ew.WHERE and form.is_linear and other.constant == 0 and len(operands) == 2:
                return form._replace(factors=(*form.factors, (op, window)), is_bare=False)
            is_scaled = op in (ew.MUL, ew.DIV) and first is not other and dtype.is_float
            if is_scaled and form.is_linear and self.keys in first.loops:
                if other not in self.late:
                    return form._replace(most=form.most * _size(other, op), is_bare=False)
                if not other.whole_sizes():
                    return form._replace(factors=(*form.factors, (op, other)))
        raise Refused(f"`{op.name}` needs a reduction over all the keys first")

    def _shifted(self, first: Slice, by: Slice) -> Dependence:
        if form := self.forms.get(first):
            assert form.peak is not None
            return form._replace(shifts=(*(form.shifts or [form.peak]), by))
        peak = next((x for x in self.peaks if x.operands == [first]), None)
        if peak not in by.sources:  # any other shift may lie too far below it
            raise Refused("`sub` needs a reduction over all the keys first")
        behind = by.shown
        while behind.op is ew.CAST and behind.value.type.dtype is DType.f32:
            behind = behind.operands[0].shown
        return Dependence(peak, shifts=() if behind is peak else (by,))


_PLAIN = Dependence()


def constant_factor(window: Slice, other: Slice) -> float | None:
    """The positive number by which `other`, one of its operands, scales a window in `f32`."""
    number = other.constant if other.shown.op is not ew.CAST else None
    if not isinstance(number, float) or number <= 0 or window.value.type.dtype is not DType.f32:
        return None
    if window.op is ew.DIV and other is window.operands[1]:
        return 1 / number
    return number if window.op is ew.MUL else None


def _size(factor: Slice, op: Op) -> float:
    """The most by which it scales, where that is known: by a constant, or by a mask."""
    if isinstance(number := factor.constant, float) and number:
        return abs(number) if op is ew.MUL else 1 / abs(number)
    source = factor.shown
    is_mask = source.op is ew.CAST and source.operands[0].value.type.dtype is DType.bool
    return 1 if is_mask and op is ew.MUL else math.inf
