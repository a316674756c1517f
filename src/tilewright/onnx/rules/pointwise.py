"""Elementwise ops, casts and random numbers."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Callable
from typing import Any

from tilewright.errors import ProgramError, one_of
from tilewright.ir import DType, Value
from tilewright.onnx.folding import uniform_element
from tilewright.onnx.model import dtype_of
from tilewright.onnx.rules.table import RULES, Call, rule
from tilewright.ops import bits, derived
from tilewright.ops import elementwise as ew

_Build = Callable[..., Value]
_DIRECT: dict[str, _Build] = {
    **{"Add": ew.ADD, "Sub": ew.SUB, "Mul": ew.MUL, "Neg": ew.NEG, "Abs": ew.ABS, "Sign": ew.SIGN},
    **{"Ceil": ew.CEIL, "Floor": ew.FLOOR, "Round": ew.ROUND, "Reciprocal": ew.reciprocal},
    **{"Exp": ew.EXP, "Expm1": ew.EXPM1, "Log": ew.LOG, "Log1p": ew.LOG1P, "Sqrt": ew.SQRT},
    **{"Sin": ew.SIN, "Cos": ew.COS, "Tanh": ew.TANH, "Erf": ew.ERF, "Where": ew.WHERE},
    **{"Relu": ew.RELU, "Sigmoid": ew.SIGMOID, "Softplus": ew.SOFTPLUS, "IsNaN": ew.isnan},
    **{"Equal": ew.CMP_EQ, "Less": ew.CMP_LT, "LessOrEqual": ew.CMP_LE, "Greater": ew.CMP_GT},
    **{"GreaterOrEqual": ew.CMP_GE, "And": ew.AND, "Or": ew.OR, "Xor": ew.CMP_NE, "Not": ew.NOT},
    **{"BitwiseAnd": ew.BIT_AND, "BitwiseOr": ew.BIT_OR, "BitwiseXor": ew.BIT_XOR},
    **{"BitwiseNot": ew.BIT_NOT},
}
_DERIVED = "Tan Sinh Cosh Asin Acos Atan Asinh Acosh Atanh"
_VARIADIC = {"Sum": ew.ADD, "Mean": ew.ADD, "Max": ew.MAXIMUM, "Min": ew.MINIMUM}
_LARGEST_E5M2 = 57344.0


@rule(" ".join(_DIRECT))
def _direct(cx: Call, *operands: Value) -> Value:
    return _DIRECT[cx.op](cx.b, *cx.meet(*operands))


@rule(_DERIVED)
def _derived(cx: Call, x: Value) -> Value:
    return cx.cast(getattr(derived, cx.op.lower())(cx.b, cx.wide(x)), x.type.dtype)


@rule(" ".join(_VARIADIC))
def _variadic(cx: Call, *operands: Value) -> Value:
    total = functools.reduce(functools.partial(_VARIADIC[cx.op], cx.b), cx.meet(*operands))
    return cx.tf.div(total, len(operands)) if cx.op == "Mean" else total


@rule("Div")
def _divide(cx: Call, x: Value, y: Value) -> Value:
    x, y = cx.meet(x, y)
    return cx.tf.div(x, y) if x.type.dtype.is_float else derived.truncating(cx.b, x, y, rest=False)


@rule("Mod")
def _remainder(cx: Call, x: Value, y: Value, fmod: int = 0) -> Value:
    (x, y), tf, dtype = cx.meet(x, y), cx.tf, x.type.dtype
    if not dtype.is_float:
        return derived.truncating(cx.b, x, y, rest=True) if fmod else tf.mod(x, y)
    y = cx.wide(y)
    rest = derived.FMOD(cx.b, cx.wide(x), y)
    if not fmod:
        floored = derived.floored(cx.b, cx.wide(x), y, rest=True)
        rest = tf.where(tf.cmp_eq(rest, 0), tf.where(tf.cmp_lt(y, 0), -0.0, 0.0), floored)
    return cx.cast(rest, dtype)


@rule("Pow")
def _power(cx: Call, x: Value, y: Value) -> Value:
    tf, dtype = cx.tf, x.type.dtype
    exponent = uniform_element(cx.b.known[y]) if y in cx.b.known and not y.type.rank else None
    if dtype.is_float and isinstance(exponent, int | float):
        return tf.pow(x, exponent)
    x, y = cx.meet(x, y)
    if dtype.is_float or y.type.dtype.is_float:
        return cx.cast(tf.pow(cx.cast(x, DType.f32), cx.cast(y, DType.f32)), dtype)
    y, result = cx.cast(y, DType.i64), cx.cast(1, dtype)
    is_lost = tf.logical_and(tf.cmp_lt(y, 0), tf.cmp_ne(tf.abs(x), 1))
    y = tf.minimum(tf.abs(y), tf.add(tf.mod(y, 2), 64))  # beyond that, only 0 and ±1 stay in range
    for bit in range(7):
        result = tf.where(tf.cmp_ne(tf.bitwise_and(y, 1 << bit), 0), tf.mul(result, x), result)
        x = tf.square(x)
    return tf.where(is_lost, 0, result)


@rule("BitShift")
def _shift(cx: Call, x: Value, count: Value, direction: str) -> Value:
    shifts = {"LEFT": ew.SHIFT_LEFT, "RIGHT": ew.SHIFT_RIGHT}
    return shifts[one_of(shifts, direction, "direction")](cx.b, *cx.meet(x, count))


@rule("Clip")
def _clip(cx: Call, x: Value, min: Any = None, max: Any = None) -> Value:
    return cx.tf.clamp(x, min, max)


@rule("Gelu")
def _gelu(cx: Call, x: Value, approximate: str = "none") -> Value:
    return cx.tf.gelu(x, approximate)


@rule("IsInf")
def _is_infinite(cx: Call, x: Value, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    tf, x = cx.tf, cx.wide(x)
    sides = tf.where(tf.cmp_lt(x, 0), bool(detect_negative), bool(detect_positive))
    return tf.logical_and(tf.isinf(x), sides)


def converted(cx: Call, x: Value, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Value:
    """ONNX's casts to the floats of a byte differ from ours in what overflows, and in rounding."""
    tf = cx.tf
    if x.type.dtype is dtype:
        return x
    if dtype is DType.fp8e5m2 and saturate:
        x = tf.clamp(cx.cast(x, DType.f32), -_LARGEST_E5M2, _LARGEST_E5M2)
    elif dtype is DType.fp8e4m3 and not saturate:
        x = cx.cast(x, DType.f32)
        x = tf.where(tf.cmp_gt(tf.abs(x), 464), math.nan, x)
    elif dtype is DType.f8e8m0:
        x = tf.abs(cx.cast(x, DType.f32))
        added = {"down": 0, "nearest": 1 << 22, "up": (1 << 23) - 1}[round_mode]
        code = tf.bitwise_right_shift(tf.add(bits.retyped(cx.b, x, DType.u32), added), 23)
        code = tf.where(tf.isnan(x), 255, tf.minimum(code, 255 - bool(saturate)))
        return bits.retyped(cx.b, cx.cast(code, DType.u8), dtype)
    return cx.cast(x, dtype)


RULES["Cast"] = lambda cx, x, to, saturate=1, round_mode="up": converted(
    cx, x, dtype_of(to), saturate, round_mode
)
RULES["CastLike"] = lambda cx, x, like, saturate=1, round_mode="up": converted(
    cx, x, like.type.dtype, saturate, round_mode
)
RULES["BitCast"] = lambda cx, x, to: bits.retyped(cx.b, x, dtype_of(to))
RULES["Identity"] = lambda cx, x: x


@rule("Dropout")
def _dropout(
    cx: Call, x: Value, ratio: Any = None, training_mode: Any = None, seed: int = 0
) -> tuple[Value, Value]:
    is_training = training_mode is not None and any(cx.numbers(training_mode, "mode"))
    if is_training and (ratio is None or any(cx.numbers(ratio, "ratio"))):
        raise ProgramError(
            "this `Dropout` is in training mode", help="export the model after `model.eval()`"
        )
    return x, cx.full(x.type.shape, True, DType.bool)


@rule("RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
def _random(
    cx: Call,
    like: Value | None = None,
    shape: Any = (),
    dtype: int | None = None,
    seed: float | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    low: float = 0.0,
    high: float = 1.0,
) -> Value:
    cx.b.warn(f"`{cx.op}` draws the same numbers at each call; for new ones, pass them as an input")
    key = zlib.crc32(repr(cx.outputs if seed is None else seed).encode())
    draw, offset, factor = (
        ("normal", mean, scale) if "Normal" in cx.op else ("uniform", low, high - low)
    )
    x = getattr(cx.tf, draw)(like.type.shape if like else tuple(shape), key)
    own = like.type.dtype if like and dtype is None else dtype_of(dtype or 1)
    return cx.cast(cx.tf.add(cx.tf.mul(x, factor), offset), own)
