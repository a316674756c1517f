"""Finds, from a mask that is computed from positions, which keys a block of rows can see."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from tilewright import sym
from tilewright.ir import DType, Op
from tilewright.ops import elementwise as ew
from tilewright.ops.generate import FILL, IOTA
from tilewright.schedule.streaming.windows import Axis, Slice
from tilewright.sym import Int, Var, VarKind

_ORDERS: dict[Op, tuple[int, int]] = {
    ew.CMP_GE: (1, 0),
    ew.CMP_GT: (1, -1),
    ew.CMP_LE: (-1, 0),
    ew.CMP_LT: (-1, -1),
}
"""The sign and the offset that turn `a - b` into a number that is not negative where it holds."""


class Sight(NamedTuple):
    """Some row sees a key only within `some`. Every row sees those within `every`, where each of
    the `clear` selections takes the operand that is given."""

    some: tuple[Int, Int]
    every: tuple[Int, Int]
    clear: dict[Slice, Slice]


def _masks(score: Slice) -> Iterator[tuple[Slice, bool]]:
    """Each selection that makes the score -inf, and the value of its condition that does not."""
    op, operands = score.op, score.operands
    if op is ew.WHERE:
        for keeps, kept, dropped in ((True, 1, 2), (False, 2, 1)):
            if operands[dropped].constant == -math.inf:
                yield score, keeps
                yield from _masks(operands[kept])
    elif (
        op is ew.ADD or (op and op.is_view) or (op is ew.CAST and score.value.type.dtype.bits >= 16)
    ):
        for operand in operands:
            yield from _masks(operand) if operand.value.type.dtype.is_float else ()
    elif op in (ew.MUL, ew.DIV) and isinstance(scale := operands[1].constant, float) and scale > 0:
        yield from _masks(operands[0])


class _Positions:
    def __init__(self, rows: Int, keys: Int) -> None:
        self.row = Var("row", 0, rows - 1, VarKind.LOOP)
        self.key = Var("key", 0, keys - 1, VarKind.LOOP)

    def number(self, window: Slice) -> Int | None:
        op, dtype = window.op, window.value.type.dtype
        if window.node is None or op is None or dtype not in (DType.i32, DType.i64):
            return None
        attrs, args = window.node.attrs, [*map(self.number, window.operands)]
        known = [arg for arg in args if arg is not None]
        value: Int | None = None
        if op is IOTA:
            (label,) = window.labels
            at = {Axis.ROWS: self.row, Axis.KEYS: self.key, Axis.WHOLE: 0}.get(label, label)  # type: ignore[arg-type]
            is_one = label is not Axis.WHOLE or window.value.type.shape == (1,)
            value = attrs["start"] + attrs["step"] * at if is_one else None
        elif op is FILL:
            value = attrs["value"]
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
            if a is not None and b is not None:
                number = (a - b) * _ORDERS[op][0] + _ORDERS[op][1]
                return [number if wanted else -number - 1]
        return [None]


def sight(score: Slice, rows: Int, keys: Int, first: Int, last: Int) -> Sight:
    """For the rows from `first` to `last`, both included."""
    at = _Positions(rows, keys)
    some: list[list[Int]] = [[0], [keys]]
    every: list[list[Int]] = [[0], [keys]]
    clear = {}
    for mask, keeps in _masks(score):
        is_known = True
        for number in at.needs(mask.operands[0], keeps):
            terms = {} if number is None else sym.terms_of(number)
            slope, climb = terms.get((at.key,), 0), terms.get((at.row,), 0)
            rest = 0 if number is None else number - slope * at.key - climb * at.row
            if slope == 0 or sym.free_vars([rest]) & {at.row, at.key}:
                is_known = False
                continue
            least, most = (
                rest + climb * row for row in ((first, last) if climb > 0 else (last, first))
            )
            for ends, reach in ((some, most), (every, least)):
                edge = sym.floordiv(reach, abs(slope))
                ends[slope < 0].append(edge + 1 if slope < 0 else -edge)
        if is_known:
            clear[mask] = mask.operands[1 if keeps else 2]
    (low, high), (start, stop) = ((sym.maximum(*a), sym.minimum(*b)) for a, b in (some, every))
    return Sight((low, high), (start, stop), clear)
