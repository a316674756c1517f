"""Drops the checks that the ranges of integer tensors prove, as in `x[i % 64]` of 64 rows.

An `assert` that compares scalars bounds them for what follows. A scalar that is read as an index
takes its range along, so what is computed from it needs fewer bits and less clipping too.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from tilewright import sym
from tilewright.ir import (
    BRANCH,
    READ_INDEX,
    REQUIRE,
    Builder,
    DType,
    Function,
    Node,
    Op,
    Region,
    Value,
)
from tilewright.ir.rewrite import Substituter
from tilewright.ops import elementwise as ew
from tilewright.ops import reduce
from tilewright.ops.gather import CHECK_READ, GATHER, IndexCheck
from tilewright.ops.generate import EMPTY, FILL, IOTA
from tilewright.sym import Int, Var
from tilewright.sym.bounds import known_divisor

Interval: TypeAlias = tuple[Int, Int]
"""Both ends are included, and are fixed for a whole call."""

_DEEPEST = 32
"""How many ops back a range is followed."""


def prove_ranges(function: Function) -> Function:
    nodes = function.body.walk()
    has_indices = any(node.op is READ_INDEX or isinstance(node.op, IndexCheck) for node in nodes)
    return _Prover().run(function) if has_indices else function


class Narrower(Substituter):
    """Carries a variable's narrower range into all that follows, and drops the checks it proves."""

    def rebind(self, var: Var, lo: Int, hi: Int, divisor: int = 1) -> Var:
        """A variable in place of this one, which is also from `lo` to `hi` and has this divisor."""
        lo, hi = sym.maximum(self.changed(var.lo), lo), sym.minimum(self.changed(var.hi), hi)
        divisor = math.lcm(var.multiple_of, divisor)
        new = Var(var.name, lo, hi, var.kind, multiple_of=divisor, follows=var.follows)
        self.bindings[var] = new
        return new

    def visit(self, node: Node) -> None:
        var = node.attrs.get("var")
        if var is not None and any(x in self.bindings for x in sym.free_vars([var.lo, var.hi])):
            steps = (self.changed(node.attrs.get(key, 1)) for key in ("start", "step"))
            lo, hi = self.changed((var.lo, var.hi))
            self.rebind(var, lo, hi, math.gcd(*map(known_divisor, steps)))
        super().visit(node)

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        if node.op is REQUIRE and self.changed(node.attrs["condition"]) == 1:
            return ()
        return super().rewrite(node, operands)


class _Prover(Narrower):
    def __init__(self) -> None:
        super().__init__(Builder(), {})
        self.known: ChainMap[Value, Interval] = ChainMap()
        self.scalars: dict[Int, Value] = {}
        """What each variable was read from."""

    def region(self, region: Region) -> Region:
        self.known = self.known.new_child()
        new, self.known = super().region(region), self.known.parents
        return new

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        test = self.scalars.get(self.changed(node.attrs.get("condition", 0)))
        if test and node.op is REQUIRE:
            for x, bounds in self.facts(test, True, _DEEPEST):
                self.known[x] = _common([self.range(x), bounds])
        if test and node.op is BRANCH and _is_logic(node):
            arms = [self.splice(arm, operands) for arm in node.regions]
            return [self.select(test, *pair) for pair in zip(*arms, strict=True)]
        if node.op is READ_INDEX:
            var, (lo, hi) = node.attrs["var"], self.range(operands[0])
            divisor = _divisor(operands[0], _DEEPEST)
            if divisor > 1 or not (sym.proves_le(lo, var.lo) and sym.proves_le(var.hi, hi)):
                self.rebind(var, lo, hi, divisor)
            self.scalars[self.changed(var)] = operands[0]
        if isinstance(node.op, IndexCheck):
            last = self.changed(node.attrs["extent"]) - 1
            if "holds" in node.attrs:
                self.known[operands[0]] = _fixed(0, last)
                return operands
            lo, hi = self.range(operands[0])
            if sym.proves_le(0, lo) and sym.proves_le(hi, last):
                return operands
        return super().rewrite(node, operands)

    def select(self, test: Value, then: Value, otherwise: Value) -> Value:
        if otherwise is test or then is test:
            return self.b.emit(ew.AND if otherwise is test else ew.OR, then, otherwise)
        return self.b.emit(ew.WHERE, test, then, otherwise)

    def range(self, value: Value, depth: int = _DEEPEST) -> Interval:
        """Of an integer or bool tensor. An op that may wrap round can give anything."""
        if value not in self.known:
            least, most = int(value.type.dtype.lowest), int(value.type.dtype.highest)
            found = self.exact(value.node, depth - 1) if value.node and depth else None
            fits = found and sym.proves_le(least, found[0]) and sym.proves_le(found[1], most)
            self.known[value] = found if found and fits else (least, most)
        return self.known[value]

    def exact(self, node: Node, depth: int) -> Interval | None:
        op, attrs, operands = node.op, node.attrs, node.operands
        if op is FILL:
            return _fixed(attrs["value"], attrs["value"])
        if op is IOTA:
            ends = attrs["start"], attrs["start"] + attrs["step"] * (node.result.type.shape[0] - 1)
            return _fixed(sym.minimum(*ends), sym.maximum(*ends))
        if op is CHECK_READ:
            return _fixed(0, attrs["extent"] - 1)
        if op is ew.WHERE:
            return _hull([self.chosen(operands[0], operands[at], at == 1, depth) for at in (1, 2)])
        if not operands or operands[0].type.dtype.is_float:
            return None
        if op.is_view or op in (GATHER, ew.CAST):
            return self.range(operands[0], depth)
        if op in (reduce.MAX, reduce.MIN):
            start, count = op.identity(node.result.type.dtype), operands[0].type.elements
            empty = [(int(start), int(start))] * (sym.lower_bound(count) < 1)
            return _hull([self.range(operands[0], depth), *empty])
        return (
            INTERVAL_RULES[op](*(self.range(x, depth) for x in operands))
            if op in INTERVAL_RULES
            else None
        )

    def chosen(self, test: Value, x: Value, holds: bool, depth: int) -> Interval:
        """The range of `x` wherever `test` is as `holds` says."""
        found = (bounds for y, bounds in self.facts(test, holds, depth) if y is x)
        return _common([self.range(x, depth), *found])

    def facts(self, test: Value, holds: bool, depth: int) -> Iterator[tuple[Value, Interval]]:
        """The bounds on integer tensors wherever `test` is as `holds` says."""
        if not (node := test.node) or not depth:
            return
        if node.op is ew.NOT or node.op is (ew.AND if holds else ew.OR):
            for part in node.operands:
                yield from self.facts(part, holds != (node.op is ew.NOT), depth // 2)
        elif node.op in _ORDERS and node.operands[0].type.dtype.is_integer:
            is_rising, is_strict = (flag == holds for flag in _ORDERS[node.op])
            small, large = node.operands if is_rising else reversed(node.operands)
            lo, hi = self.range(small, depth)[0], self.range(large, depth)[1]
            yield small, (lo, hi - is_strict)
            yield large, (lo + is_strict, hi)


def _divisor(value: Value, depth: int) -> int:
    """A power of two that divides it, even if it has wrapped round."""
    node, most = value.node, 1 << min(16, value.type.dtype.bits - 1)
    if node is None or not depth or not value.type.dtype.is_integer:
        return 1
    if node.op is FILL:
        return math.gcd(known_divisor(node.attrs["value"]), most)
    parts = (_divisor(x, depth // 2) for x in node.operands)
    if node.op is ew.MUL:
        return min(math.prod(parts), most)
    return min(parts) if node.op in (ew.ADD, ew.SUB, ew.MINIMUM, ew.MAXIMUM) else 1


def _is_logic(branch: Node) -> bool:
    """Whether it only stands for `and` or `or`, and both of its arms may as well be computed."""
    values = [x for node in branch.walk() for x in node.results]
    return (
        all(x.type.dtype is DType.bool for x in branch.results)
        and all(x.type.rank == 0 for x in values)
        and all(node.op in _LOGIC or node.op in INTERVAL_RULES for node in branch.walk())
    )


def _common(ranges: Sequence[Interval]) -> Interval:
    """Or the first, if they have nothing in common."""
    lo, hi = sym.maximum(*(lo for lo, _ in ranges)), sym.minimum(*(hi for _, hi in ranges))
    return (lo, hi) if sym.lower_bound(lo) <= sym.upper_bound(hi) else ranges[0]


def _fixed(lo: Int, hi: Int) -> Interval:
    return lo if sym.is_static(lo) else sym.lower_bound(lo), sym.static_bound(hi)


def _hull(ranges: Sequence[Interval]) -> Interval:
    return sym.minimum(*(lo for lo, _ in ranges)), sym.maximum(*(hi for _, hi in ranges))


def _at_corners(function: Callable[..., Int]) -> Callable[..., Interval]:
    """For a function that only rises or only falls with each operand."""
    return lambda *ranges: _hull([(function(*x),) * 2 for x in itertools.product(*ranges)])


def _quotient(x: Interval, by: Interval) -> Interval | None:
    return _at_corners(sym.floordiv)(x, by) if sym.proves_le(1, by[0]) else None


def _remainder(x: Interval, by: Interval) -> Interval:
    most = sym.maximum(0, by[1] - 1)
    return sym.minimum(0, by[0] + 1), sym.minimum(most, x[1]) if sym.proves_le(0, x[0]) else most


def _shifted(x: Interval, by: Interval) -> Interval | None:
    least, most = sym.lower_bound(by[0]), sym.upper_bound(by[1])
    return _quotient(x, (1 << min(least, 64), 1 << min(most, 64))) if least >= 0 else None


def _raised(x: Interval, by: Interval) -> Interval | None:
    least, most = sym.lower_bound(by[0]), sym.upper_bound(by[1])
    is_inside = least >= 0 and most < 64
    return _at_corners(operator.mul)(x, (1 << least, 1 << most)) if is_inside else None


def _masked(*ranges: Interval) -> Interval | None:
    masks = [hi for lo, hi in ranges if sym.proves_le(0, lo)]
    return (0, sym.minimum(*masks)) if masks else None


def _any_bits(*ranges: Interval) -> Interval | None:
    lo, hi = _hull(ranges)
    return (0, (1 << sym.upper_bound(hi).bit_length()) - 1) if sym.proves_le(0, lo) else None


INTERVAL_RULES: dict[Op, Callable[..., Interval | None]] = {
    ew.ADD: _at_corners(operator.add),
    ew.SUB: _at_corners(operator.sub),
    ew.MUL: _at_corners(operator.mul),
    ew.NEG: _at_corners(operator.neg),
    ew.MAXIMUM: _at_corners(sym.maximum),
    ew.MINIMUM: _at_corners(sym.minimum),
    ew.CLAMP: _at_corners(lambda x, low, high: sym.minimum(sym.maximum(x, low), high)),
    ew.ABS: lambda x: (0, sym.maximum(-x[0], x[1])),
    ew.FLOOR_DIV: _quotient,
    ew.MOD: _remainder,
    ew.SHIFT_LEFT: _raised,
    ew.SHIFT_RIGHT: _shifted,
    ew.BIT_AND: _masked,
    ew.BIT_OR: _any_bits,
    ew.BIT_XOR: _any_bits,
}
_ORDERS: dict[Op, tuple[bool, bool]] = {
    ew.CMP_LT: (True, True),
    ew.CMP_LE: (True, False),
    ew.CMP_GT: (False, True),
    ew.CMP_GE: (False, False),
}
"""Whether the first operand is the smaller, and whether strictly."""
_LOGIC = {FILL, EMPTY, READ_INDEX, BRANCH, ew.NOT, ew.AND, ew.OR, ew.CMP_EQ, ew.CMP_NE, *_ORDERS}
