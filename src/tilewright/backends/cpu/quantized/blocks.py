"""Blocks: all that a vector of columns needs for some length of the depth, side by side.

A block has a vector for each word of codes, and then one for each value of each factor, in that
factor's own dtype. A bound weight is held as blocks, in the order in which they are read. An
argument's blocks are gathered into scratch as they are needed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright import sym
from tilewright.backends.cpu import spelling
from tilewright.backends.cpu.body import FULL, Body
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.matmul.dots import Dot, code_dot
from tilewright.backends.cpu.matmul.product import Product
from tilewright.backends.cpu.quantized.codes import LEAST_GROUP, Coded, CodeFinder, Scaled, grain
from tilewright.backends.cpu.quantized.fields import Fields, packed_fields, traced_fields
from tilewright.ir import DType
from tilewright.lower.intervals import bounds, fits
from tilewright.lower.nest import LOAD, Term

_SHORTEST, _LONGEST = 32, 256
_LARGEST_GROUP = 64
"""The code for a group is unrolled."""


class Factor(NamedTuple):
    """It has a value for each `grain` of a block. They start at byte `start`."""

    dtype: DType
    grain: int
    start: int

    def place(self, position: int, lanes: int) -> int:
        return self.start + position // self.grain * lanes * self.dtype.itemsize


class Layout(NamedTuple):
    length: int
    bits: int
    slots: int
    """The codes that one word of a dot holds."""
    factors: tuple[Factor, ...]
    bytes: int


class Plan(NamedTuple):
    """How one sum of a product is computed."""

    left: Scaled
    right: Coded
    dot: Dot | None
    """Without one, the left operand is taken as floats."""
    group: int
    """The scales of both operands are constant over this much of the depth."""
    layout: Layout
    varying: Sequence[Term]
    """The factors that blocks hold."""
    fixed: Sequence[Term]
    """Those that are the same all along the depth."""
    traced: Fields | None

    @property
    def fields(self) -> Fields:
        length, bits, slots, _, _ = self.layout
        return self.traced or packed_fields(bits, length, slots)


def find_plans(product: Product, isa: Isa, is_packed: bool) -> list[Plan] | None:
    """One for each sum, if they all gain by it."""
    plans = []
    if product.nest.slides or len(product.nest.reduced) > 1:
        return None
    for pair in product.operands.values():
        if not (plan := _plan(product, *pair, isa, is_packed)):
            return None
        plans.append(plan)
    return plans


def _plan(product: Product, left: Term, right: Term, isa: Isa, is_packed: bool) -> Plan | None:
    depth, total = product.depth, product.total
    finder, extent = CodeFinder(depth, total), product.nest.extents[depth]
    coded = finder.coded(right) if sym.is_multiple(extent, _SHORTEST) else None
    if not coded or product.column not in product.nest.axes[coded.code]:
        return None
    scaled = None if coded.table or coded.rounds else finder.scaled(left)
    dot = scaled and code_dot(isa, coded.most, fits(scaled.code, DType.i8))
    scaled = scaled if scaled and dot else Scaled(left)
    grains = {factor: grain(factor, depth) for factor in coded.factors}
    varying = {x: n if n <= _LONGEST else math.gcd(n, _LONGEST) for x, n in grains.items() if n}
    if not (dot or total.is_float) or not _gains(coded, dot, bool(varying), is_packed, total):
        return None
    length, traced = math.lcm(_SHORTEST, *varying.values()), None
    if not is_packed:
        jumps = (jump for x in coded.code.walk() if x.access for jump in x.access.jumps)
        length = math.lcm(length, *(jump.size for jump in jumps if jump.size <= _LONGEST))
    wanted = _LARGEST_GROUP * (not varying) if is_packed else 32 * isa.lanes // coded.bits
    while length < min(wanted, _LONGEST) and sym.is_multiple(extent, 2 * length):
        length *= 2
    if length > 2 * _LONGEST or not sym.is_multiple(extent, length):
        return None
    if not is_packed and not (traced := traced_fields(coded, length, depth, product.column)):
        return None
    factors, size = [], 4 * isa.lanes * (len(traced.flips) if traced else coded.bits * length // 32)
    for term, run in varying.items():
        factors.append(Factor(_stored(term, total), run, size))
        size = factors[-1].place(length, isa.lanes)
    scales = (grain(scale, depth) for scale in scaled.scales)
    group = math.gcd(length, _LARGEST_GROUP, *varying.values(), *scales)
    assert group % LEAST_GROUP == 0
    layout = Layout(length, coded.bits, dot.group if dot else 4, tuple(factors), size)
    fixed = [factor for factor in grains if factor not in varying]
    return Plan(scaled, coded, dot, group, layout, [*varying], fixed, traced)


def _gains(coded: Coded, dot: Dot | None, has_groups: bool, is_packed: bool, total: DType) -> bool:
    """The other kernels are as fast on a plain matrix of bytes, but for dots and packed scales."""
    access = coded.code.access if coded.code.op is LOAD else None
    if coded.bits < 8 or coded.table or access is None or access.jumps:
        return True
    return (is_packed or total.is_float or dot.group == 4) if dot else is_packed and has_groups


def _stored(term: Term, total: DType) -> DType:
    narrow = (DType.u8, DType.i8, DType.u16, DType.i16) if bounds(term) else ()
    own = term.dtype if term.dtype.is_float else total
    return next((dtype for dtype in narrow if fits(term, dtype)), own)


def store_factors(body: Body, layout: Layout, terms: Sequence[Term], depth: int) -> None:
    """Into the block at the C variable `to`, which starts at `at` along the depth."""
    for term, (dtype, run, start) in zip(terms, layout.factors, strict=True):
        header = f"for (int part = 0; part < {layout.length // run}; part++)"
        with body.block(header, {depth: f"(at + part * {run})"}):
            value = body.value(term)
            value = value if term.dtype is dtype else spelling.cast(term.dtype, dtype, value)
            place = f"to + {start} + part * {body.isa.lanes * dtype.itemsize}"
            raw = spelling.encode(dtype, value)
            body.add(f"tw_store{spelling.stored_bits(dtype)}({place}, {raw}, {FULL});")


def store_words(body: Body, fields: Fields, depth: int, column: int) -> None:
    """Likewise, an argument's words. Each column's lie in runs, which are transposed."""
    word, lanes = 0, body.isa.lanes
    for load, position, skip, words in fields.runs:
        access, size = load.access, load.dtype.itemsize
        assert access is not None
        start = f"(const char *)({body.address(load, {depth: f'(at + {position})'})})"
        pitch = body.number(access.step(column) * size)
        for first in range(0, words, lanes):
            to, count = f"to + {4 * lanes * (word + first)}", min(lanes, words - first)
            source = f"{start} + {skip + 4 * first}"
            if (pitch, count) == ("4", 1):
                body.add(f"tw_store32({to}, tw_load32({source}, {body.lanes}), {FULL});")
            else:
                body.add(f"tw_turn_words({to}, {source}, {pitch}, {count}, {body.lanes});")
        word += words
