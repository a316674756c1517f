"""Which sums over the keys can run before the reductions that they depend on are finished.

A term `exp(x - max(x)) * a(k) / c`, where `c` is the same for all keys, is summed as
`exp(x - peak) * a(k)` with the greatest `x` so far for `peak`. When the peak rises, the sum so far
is rescaled by `exp(old - new)`; the division by `c` waits until the end.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.ir import Op
from tilewright.ops import elementwise as ew
from tilewright.ops import reduce
from tilewright.ops.matmul import MATMUL
from tilewright.ops.ranking import Sort
from tilewright.schedule.tiling.labels import Refused, Space
from tilewright.schedule.tiling.windows import Slice


class Dependence(NamedTuple):
    """How a window along the keys depends on reductions over them."""

    peak: Slice | None = None
    """The maximum that was subtracted from it, or from its exponent."""
    exponential: Op | None = None
    factors: tuple[tuple[Op, Slice], ...] = ()
    """What it is yet to be multiplied or divided by."""
    is_bounded: bool = False
    """It is at most 1 as it stands, so it may be narrowed before its factors are applied."""

    @property
    def is_linear(self) -> bool:
        return self.peak is None or self.exponential is not None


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
            if window.over and window.over is space.keys:
                self._reduction(window)
            elif window.over and window.over is space.rows:
                is_known = not any(x in self.late or x in self.forms for x in window.operands)
                if not is_known or window.op not in (reduce.SUM, MATMUL):
                    raise Refused("only a sum of known terms can run across the sweep")
                self.across.append(window)
            elif space.keys not in window.loops:
                is_late = isinstance(window.op, Sort) or not self.late.isdisjoint(window.operands)
                self.late.update([window] * is_late)
            elif any(x in self.late or x in self.forms for x in window.operands):
                self.forms[window] = self._form(window)

    @property
    def subtracted(self) -> set[Slice | None]:
        """The peaks that some sum is relative to."""
        return {form.peak for form in self.totals.values()}

    def mass(self, peak: Slice) -> Slice | None:
        """The sum of the bare exponentials, to which the peak itself adds 1."""
        sums = (x for x, form in self.totals.items() if form.peak is peak and form.is_bounded)
        return next((x for x in sums if x.op is reduce.SUM), None)

    def _reduction(self, window: Slice) -> None:
        assert window.node is not None
        op, is_float = window.node.op, window.value.type.dtype.is_float
        form, *others = [self.forms[x] for x in window.operands if x in self.forms] or [
            Dependence()
        ]
        is_sum = op in (reduce.SUM, reduce.MEAN, MATMUL) and is_float
        if others or not (form == Dependence() or (is_sum and form.is_linear)):
            raise Refused(f"`{op.name}` cannot be kept up to date as the keys go by")
        self.late.add(window)
        self.totals[window] = form
        self.peaks += [window] * (op is reduce.MAX and is_float)

    def peak_behind(self, window: Slice) -> Slice | None:
        while window.node and (window.node.op.is_view or window.node.op is ew.CAST):
            if window.value.type.dtype.bits < window.operands[0].value.type.dtype.bits:
                return None
            window = window.operands[0]
        return window if window in self.peaks else None

    def _form(self, window: Slice) -> Dependence:
        assert window.node is not None
        op, operands = window.node.op, window.operands
        if op is ew.MUL and (operands[1] in self.forms or operands[0] in self.late):
            operands = operands[::-1]
        first, other = operands[0], operands[-1]
        form = self.forms.get(first, Dependence())
        if first not in self.late and (len(operands) == 1 or other not in self.forms):
            if op.is_view:
                return form
            if op is ew.SUB and (peak := self.peak_behind(other)) and peak.operands == [first]:
                return Dependence(peak)
            if op in (ew.EXP, ew.EXP2) and not form.is_linear:
                return Dependence(form.peak, op, is_bounded=True)
            dtype = window.value.type.dtype
            widens = dtype.bits >= first.value.type.dtype.bits
            if (
                op is ew.CAST
                and dtype.is_float
                and (widens or (form.is_bounded and dtype.bits == 16))
            ):
                return form
            if op in (ew.MUL, ew.DIV) and form.is_linear and self.keys in first.loops:
                if other in self.late:
                    return form._replace(factors=(*form.factors, (op, other)))
                return form._replace(is_bounded=False)
        raise Refused(f"`{op.name}` needs a reduction over all the keys first")
