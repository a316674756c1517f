"""Functions that PyTorch and ONNX have and the language lacks, in the language's ops. Those of
floats take f32."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright import sym
from tilewright.ir import Builder, DType, TensorType, Value
from tilewright.ops import elementwise as ew
from tilewright.ops import views
from tilewright.ops.bits import retyped
from tilewright.ops.reshape import reshape
from tilewright.ops.shapes import FLOATS
from tilewright.sym import Int

_ATAN = (
    *(0.0029114386, -0.0163366668, 0.0431725031, -0.0755009308),
    *(0.106657345, -0.142112275, 0.19993834, -0.333331578),
)
"""A least-squares fit of `(atan(t) / t - 1) / t²` from 0 to 1, in falling powers of `t²`."""
_HUGE = 2.0**28
"""Beside its square, 1 is nothing."""

FMOD = ew.Elementwise(
    "fmod",
    "fmod",
    FLOATS,
    unit="special",
    spellings={"c": "tw_fmod({0}, {1})", "cuda": "fmodf({0}, {1})"},
)
"""The exact remainder, with the sign of the dividend."""


def tan(b: Builder, x: Value) -> Value:
    return ew.DIV(b, ew.SIN(b, x), ew.COS(b, x))


def cosh(b: Builder, x: Value) -> Value:
    half = ew.EXP(b, ew.MUL(b, ew.ABS(b, x), 0.5))  # exp(x) overflows before the result does
    rising = ew.MUL(b, ew.MUL(b, half, 0.5), half)
    return ew.ADD(b, rising, ew.DIV(b, 0.25, rising))


def sinh(b: Builder, x: Value) -> Value:
    return ew.MUL(b, cosh(b, x), ew.TANH(b, x))


def atanh(b: Builder, x: Value) -> Value:
    return ew.MUL(b, ew.SUB(b, ew.LOG1P(b, x), ew.LOG1P(b, ew.NEG(b, x))), 0.5)


def atan(b: Builder, x: Value) -> Value:
    size = ew.ABS(b, x)
    t = ew.MINIMUM(b, size, ew.DIV(b, 1, size))
    square = ew.SQUARE(b, t)
    series = ew.MUL(b, square, _ATAN[0])
    for term in _ATAN[1:]:
        series = ew.MUL(b, ew.ADD(b, series, term), square)
    near = ew.ADD(b, t, ew.MUL(b, t, series))
    return _odd(b, x, ew.where(b, ew.CMP_GT(b, size, 1), ew.SUB(b, math.pi / 2, near), near))


def atan2(b: Builder, y: Value, x: Value) -> Value:
    rise, run = ew.ABS(b, y), ew.ABS(b, x)
    even = ew.SIGN(b, rise)  # in place of 0 / 0, and of a quotient of infinities
    angle = atan(b, ew.where(b, ew.CMP_EQ(b, rise, run), even, ew.DIV(b, rise, run)))
    angle = ew.where(b, _has_sign(b, x), ew.SUB(b, math.pi, angle), angle)
    return ew.where(b, _has_sign(b, y), ew.NEG(b, angle), angle)


def _has_sign(b: Builder, x: Value) -> Value:
    return ew.CMP_LT(b, retyped(b, x, DType.i32), 0)


def asin(b: Builder, x: Value) -> Value:
    return atan(b, ew.DIV(b, x, ew.SQRT(b, ew.MUL(b, ew.SUB(b, 1, x), ew.ADD(b, 1, x)))))


def acos(b: Builder, x: Value) -> Value:
    return ew.MUL(b, atan(b, ew.SQRT(b, ew.DIV(b, ew.SUB(b, 1, x), ew.ADD(b, 1, x)))), 2)


def asinh(b: Builder, x: Value) -> Value:
    size, square = ew.ABS(b, x), ew.SQUARE(b, x)
    excess = ew.DIV(b, square, ew.ADD(b, ew.SQRT(b, ew.ADD(b, square, 1)), 1))
    return _odd(b, x, _log_of_twice(b, size, ew.ADD(b, size, excess)))


def acosh(b: Builder, x: Value) -> Value:
    above = ew.SUB(b, x, 1)
    root = ew.MUL(b, ew.SQRT(b, above), ew.SQRT(b, ew.ADD(b, x, 1)))
    return _log_of_twice(b, x, ew.ADD(b, above, root))


def _log_of_twice(b: Builder, x: Value, less_one: Value) -> Value:
    """`log1p(less_one)`, which for a huge `x` is `log(2 x)` and would overflow."""
    far = ew.ADD(b, ew.LOG(b, x), math.log(2))
    return ew.where(b, ew.CMP_GT(b, x, _HUGE), far, ew.LOG1P(b, less_one))


def _odd(b: Builder, x: Value, of_size: Value) -> Value:
    return ew.where(b, ew.CMP_LT(b, x, 0), ew.NEG(b, of_size), of_size)


def truncating(b: Builder, x: Value, divisor: Value, *, rest: bool) -> Value:
    """The quotient of integers as C rounds it, or with `rest` the remainder."""
    result = (ew.MOD if rest else ew.FLOOR_DIV)(b, x, divisor)
    signs_differ = ew.CMP_NE(b, ew.CMP_LT(b, x, 0), ew.CMP_LT(b, divisor, 0))
    was_lowered = ew.AND(b, signs_differ, ew.CMP_NE(b, ew.MOD(b, x, divisor), 0))
    raised = ew.SUB(b, result, divisor) if rest else ew.ADD(b, result, 1)
    return ew.where(b, was_lowered, raised, result)


def floored(b: Builder, x: Value, divisor: Value, *, rest: bool) -> Value:
    """Python's `//` of floats, or with `rest` its `%`, but for the sign of a zero."""
    left = FMOD(b, x, divisor)
    signs_differ = ew.CMP_NE(b, ew.CMP_LT(b, left, 0), ew.CMP_LT(b, divisor, 0))
    is_high = ew.AND(b, signs_differ, ew.CMP_NE(b, left, 0))
    if rest:
        return ew.where(b, is_high, ew.ADD(b, left, divisor), left)
    whole = ew.ROUND(b, ew.DIV(b, ew.SUB(b, x, left), divisor))
    whole = ew.where(b, is_high, ew.SUB(b, whole, 1), whole)
    return ew.where(b, ew.CMP_EQ(b, divisor, 0), ew.DIV(b, x, divisor), whole)


def tiled(b: Builder, x: Value, repeats: Sequence[Int]) -> Value:
    """As NumPy's `tile`."""
    x = views.pad_rank(b, x, len(repeats))
    spaced = views.permute(b, x, [dim for at in range(x.type.rank) for dim in (None, at)])
    pairs = [*zip(repeats, x.type.shape, strict=True)]
    like = TensorType.whole(x.type.dtype, [size for pair in pairs for size in pair])
    return reshape(b, views.expand(b, spaced, like), [count * size for count, size in pairs])


def from_either_end(index: Int, extent: Int) -> Int:
    return index + extent * sym.less(index, 0)


def part(b: Builder, x: Value, dim: int, start: Int, size: Int, step: int = 1) -> Value:
    """`size` elements along one axis, which the caller knows to exist."""
    axes = range(x.type.rank)
    starts, steps = [start * (at == dim) for at in axes], [step ** (at == dim) for at in axes]
    return views.window(b, x, x.type.resized(dim, size, size), starts, steps)
