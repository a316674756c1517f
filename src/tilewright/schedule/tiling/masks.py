"""Finds the keys whose terms add nothing to a sweep, from the masks that select its scores."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright import sym
from tilewright.ir import DType, Op
from tilewright.ops import elementwise as ew
from tilewright.ops import reduce
from tilewright.ops.gather import CHECK_READ
from tilewright.ops.generate import FILL, IOTA
from tilewright.ops.matmul import MATMUL
from tilewright.schedule.tiling.labels import Space, start_of
from tilewright.schedule.tiling.online import Online
from tilewright.schedule.tiling.windows import Slice
from tilewright.sym import Int, Var, VarKind

_ORDERS: dict[Op, tuple[int, int]] = {
    ew.CMP_GE: (1, 0),
    ew.CMP_GT: (1, -1),
    ew.CMP_LE: (-1, 0),
    ew.CMP_LT: (-1, -1),
}
"""The sign and the offset that turn `a - b` into a number that is not negative where it holds."""
_KEEP_ZERO = (ew.NEG, ew.ABS, ew.SQUARE, ew.RELU, ew.SQRT)


class Mask(NamedTuple):
    """A key counts only where `window` is `keeps`. If that is None, only where it is not -inf."""

    window: Slice
    keeps: bool | None


def _masks(window: Slice, value: float) -> set[Mask]:
    """Those outside each of which the window is `value`: 0 or -inf. As a NaN or an infinity in a
    block that is skipped is never seen, other operands are taken to be finite."""
    op, operands, dtype = window.op, window.operands, window.value.type.dtype

    def of(at: int, wanted: float = value) -> set[Mask]:
        return _masks(operands[at], wanted)

    if dtype is DType.bool:
        return {Mask(window, True)}
    if op is ew.WHERE:
        for keeps, kept, dropped in ((True, 1, 2), (False, 2, 1)):
            if operands[dropped].constant == value:
                return {Mask(operands[0], keeps)} | of(kept)
    if op and (op.is_view or (op is ew.CAST and dtype.bits >= 16)):
        is_same = not value or operands[0].value.type.dtype.is_float
        return of(0) if is_same else set()
    if value:
        scale = operands[1].constant if op in (ew.MUL, ew.DIV) else None
        if op is ew.SUB or (isinstance(scale, float) and scale > 0):
            return of(0)
        return of(0) | of(1) if op is ew.ADD else set() if op else {Mask(window, None)}
    if op in (ew.EXP, ew.EXP2):
        return of(0, -math.inf)
    if op in (ew.ADD, ew.SUB):
        return of(0) & of(1)
    return of(0) | of(1) if op is ew.MUL else of(0) if op in (ew.DIV, *_KEEP_ZERO) else set()


def common_masks(order: Sequence[Slice], online: Online) -> list[Mask]:
    """Those that hold for every reduction, and are known before any product is."""
    each = []
    for total in (*online.totals, *online.across):
        value = -math.inf if total in online.peaks else 0
        is_neutral = value or total.op in (reduce.SUM, reduce.MEAN, reduce.ABS_MAX, MATMUL)
        terms = (x for x in total.operands if is_neutral)
        each.append(set[Mask]().union(*(_masks(x, value) for x in terms)))
    shared = set.intersection(*each) if each else set()
    known = (x for x in shared if all(source.op is not MATMUL for source in x.window.sources))
    return sorted(known, key=lambda mask: order.index(mask.window))


class Formulas:
    """Integer windows as expressions of the loops' positions."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.data: dict[Var, Slice] = {}
        """The window that each further variable stands for."""

    def unknown(self, window: Slice, lo: Int, hi: Int) -> Var:
        var = Var(window.value.name or "bound", lo, hi, VarKind.DATA)
        self.data[var] = window
        return var

    def number(self, window: Slice, *, checked: bool = False) -> Int | None:
        """If `checked`, an index whose range has been checked is a variable."""
        op, dtype = window.op, window.value.type.dtype
        if window.node is None or op is None or dtype not in (DType.i32, DType.i64):
            return None
        attrs, args = window.node.attrs, [self.number(x, checked=checked) for x in window.operands]
        known = [arg for arg in args if arg is not None]
        value: Int | None = None
        if op is IOTA and not window.whole_sizes():
            value = attrs["start"] + attrs["step"] * start_of(window.labels[0])
        elif op is FILL:
            value = attrs["value"]
        elif op is CHECK_READ and checked:
            value = self.unknown(window, 0, attrs["extent"] - 1)
        elif len(known) < len(args):
            return None
        elif op.is_view or op is ew.CAST:
            value = known[0]
        elif op in (ew.ADD, ew.SUB, ew.MUL):
            a, b = known
            value = a + b if op is ew.ADD else a - b if op is ew.SUB else a * b
        fits = (
            value is not None
            and dtype.lowest <= sym.lower_bound(value) <= sym.upper_bound(value) <= dtype.highest
        )
        return value if fits else None

    def needs(self, condition: Slice, wanted: bool) -> list[Int | None]:
        """Numbers that are all at least 0 just where the condition is `wanted`. None stands for
        a part that is not understood."""
        op, operands = condition.op, condition.operands
        if op is ew.NOT or (op and op.is_view):
            return self.needs(operands[0], wanted ^ (op is ew.NOT))
        if op is (ew.AND if wanted else ew.OR):
            return [number for operand in operands for number in self.needs(operand, wanted)]
        if op in _ORDERS:
            a, b = map(self.number, operands)
            a, b = self._against(operands[0], a, b), self._against(operands[1], b, a)
            if a is not None and b is not None:
                number = (a - b) * _ORDERS[op][0] + _ORDERS[op][1]
                return [number if wanted else -number - 1]
        return [None]

    def _against(self, window: Slice, own: Int | None, other: Int | None) -> Int | None:
        """Data that is the same for all keys, such as a length. Clamped to one past what it is
        compared with, it compares the same."""
        if own is not None or other is None or self.space.keys in window.loops:
            return own
        lo, hi, dtype = (
            sym.lower_bound(other) - 1,
            sym.upper_bound(other) + 1,
            window.value.type.dtype,
        )
        fits = dtype.lowest // 2 <= lo <= hi <= dtype.highest // 2
        return self.unknown(window, lo, hi) if fits and not window.whole_sizes() else None


class Sight(NamedTuple):
    """Some row sees a key only within `some`. Every row sees those within `every`, where each of
    the `clear` selections takes the operand that is given."""

    some: tuple[Int, Int]
    every: tuple[Int, Int]
    clear: dict[Slice, Slice]


class Limits:
    """The masks of a sweep. Those that compare positions bound its loop. The rest are `opaque`."""

    def __init__(self, order: Sequence[Slice], online: Online, space: Space) -> None:
        self.order, self.space, self.formulas = order, space, Formulas(space)
        self.numbers: list[Int] = []
        self.exact: list[Mask] = []
        self.opaque: list[Mask] = []
        for mask in common_masks(order, online) if space.keys and not space.columns else ():
            needs = [None] if mask.keeps is None else self.formulas.needs(mask.window, mask.keeps)
            linear = [x for x in needs if x is not None and self._slopes(x)]
            self.numbers += linear
            if len(linear) == len(needs):
                self.exact.append(mask)
            elif space.keys in mask.window.loops:
                self.opaque.append(mask)

    def _slopes(self, number: Int) -> tuple[int, int] | None:
        """Along the keys and along the rows."""
        terms, loops = sym.terms_of(number), [x for x in (self.space.keys, self.space.rows) if x]
        slopes = [terms.get((var,), 0) for var in loops]
        rest = number - sum(slope * var for slope, var in zip(slopes, loops, strict=True))
        return None if sym.free_vars([rest]) & {*loops} else (slopes[0], sum(slopes[1:]))

    @property
    def has_data(self) -> bool:
        return not sym.free_vars(self.numbers).isdisjoint(self.formulas.data)

    @property
    def last_rows_see_most(self) -> bool:
        """Of an opaque mask it is a guess, since most are causal."""
        climbs = ((self._slopes(number) or (0, 0))[1] for number in self.numbers)
        return max(climbs, default=len(self.opaque)) > 0

    def sight(
        self, at: dict[Var, Int], height: int, extreme: Callable[[Slice, Var, bool], Int]
    ) -> Sight:
        """For `height` rows from their position in `at`. `extreme` gives the least or the greatest
        of a window's elements."""
        keys, rows = self.space.keys, self.space.rows
        assert keys is not None
        some: list[list[Int]] = [[0], [keys.length]]
        every: list[list[Int]] = [[0], [keys.length]]
        for number in self.numbers:
            slope, climb = self._slopes(number) or (0, 0)
            data = [var for var in self.formulas.data if var in sym.free_vars([number])]
            for ends, is_most in ((some, True), (every, False)):
                bindings = {**at, keys: 0}
                for var in data:
                    is_rising = sym.terms_of(number)[(var,)] > 0
                    bindings[var] = extreme(self.formulas.data[var], var, is_most == is_rising)
                if rows and is_most == (climb > 0):
                    bindings[rows] = at[rows] + height - 1
                reach = sym.substitute(number, bindings)
                if slope:
                    edge = sym.floordiv(reach, abs(slope))
                    ends[slope < 0].append(edge + 1 if slope < 0 else -edge)
                else:
                    ends[1].append((keys.length) * sym.less_equal(0, reach))
        (low, high), (start, stop) = ((sym.maximum(*a), sym.minimum(*b)) for a, b in (some, every))
        clear = {
            window: window.operands[1 if keeps else 2]
            for window in self.order
            for keeps in (True, False)
            if window.op is ew.WHERE and Mask(window.operands[0], keeps) in self.exact
        }
        return Sight((low, high), (start, stop), clear)
