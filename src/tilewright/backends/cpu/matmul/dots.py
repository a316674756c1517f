"""The multiply-add at the heart of a matmul.

It works on 32-bit words. With narrow operands a word holds several neighbours along the depth, and
one instruction adds all their products to a 32-bit total. `include/dots.h` spells each.
"""

from __future__ import annotations

from typing import NamedTuple

from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.matmul.product import Product
from tilewright.ir import DType
from tilewright.lower.intervals import fits
from tilewright.lower.nest import Term


class Dot(NamedTuple):
    name: str
    element: DType
    total: DType

    def takes(self, operand: Term) -> bool:
        """Whether `element` holds it exactly."""
        if self.element.is_float:
            return operand.dtype is self.element
        return operand.dtype.bits <= 32 and fits(operand, self.element)

    @property
    def group(self) -> int:
        return 32 // self.element.bits

    @property
    def word(self) -> str:
        return "float" if self.element is DType.f32 else "int32_t"

    @property
    def vector(self) -> str:
        return "tw_vf" if self.element is DType.f32 else "tw_vi"

    def add(self, total: str, left: str, right: str) -> str:
        if self.group == 1:
            return f"{total} += {left} * {right};"
        return f"{total} = tw_{self.name}({total}, {left}, {right});"


_GROUPED = (
    Dot("sdot", DType.i8, DType.i32),
    Dot("bfdot", DType.bf16, DType.f32),
    Dot("vdpbf16ps", DType.bf16, DType.f32),
    Dot("vpdpwssd", DType.i16, DType.i32),
    Dot("vpmaddwd", DType.i16, DType.i32),
)
_IN_PAIRS = Dot("vpmaddubsw", DType.i8, DType.i32)
_UNSIGNED = (Dot("vpdpbusd", DType.i8, DType.i32), _IN_PAIRS)
"""The bytes of their right operand are unsigned."""


def plain_dot(product: Product) -> Dot:
    return Dot(product.total.name, product.total, product.total)


def best_dot(product: Product, isa: Isa) -> Dot:
    operands = (*product.lefts, *product.rights)
    usable = (dot for dot in _GROUPED if dot.name in isa.dots and dot.total is product.total)
    return next((dot for dot in usable if all(map(dot.takes, operands))), plain_dot(product))


def code_dot(isa: Isa, most: int, is_left_narrow: bool) -> Dot | None:
    """For codes from 0 to `most`, and a left operand of `i8`, or else of `i16`."""
    dots = (*_UNSIGNED, *(dot for dot in _GROUPED if dot.total is DType.i32))
    for dot in (dot for dot in dots if dot.name in isa.dots):
        saturates = dot is _IN_PAIRS and not pairs_in_16_bits(dot, most)
        if not saturates and (is_left_narrow or dot.group == 2):
            return dot
    return None


def pairs_in_16_bits(dot: Dot, most: int) -> int:
    """How many steps a dot that leaves 16-bit sums can add up with no overflow. 0 for another."""
    return (1 << 15) // (2 * 128 * most) if dot is _IN_PAIRS else 0
