"""Elementwise ops. Each is one line here; a back end only spells it."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.errors import ProgramError, one_of
from tilewright.ir import (
    Attrs,
    Builder,
    Count,
    DType,
    Evaluate,
    Node,
    Op,
    TensorType,
    Value,
    Work,
    numerics,
)
from tilewright.ir.indexing import AxisKind
from tilewright.ir.numerics import widen
from tilewright.lazy import Array, np
from tilewright.ops import blocks, shapes
from tilewright.ops.generate import constant, default_dtype
from tilewright.ops.shapes import ANY, BOOLS, FLOATS, INTEGERS, NUMBERS
from tilewright.ops.specs import Operand


class Elementwise(Op):
    """`unit` is the class that it is counted in; `alu` means a flop, or an integer op.
    `is_costly` marks an op that is worth storing rather than computing twice.

    An op that the back ends do not know brings `spellings`: by `Backend.language`, an expression in
    which `{0}`, `{1}` and so on stand for the operands. One that `grad` does not know brings
    `derivatives`: for each operand, its cotangent from that of the result, the result and the
    operands, with Python's operators."""

    along = AxisKind.PARALLEL

    def __init__(
        self,
        name: str,
        reference: Callable[..., Array] | str,
        accepts: Sequence[str] = NUMBERS,
        *,
        unit: str = "alu",
        is_costly: bool = False,
        linear: Sequence[Container[int]] = (),
        spellings: Mapping[str, str] = {},
        derivatives: Sequence[Callable[..., Any]] = (),
        remedy: str = "",
    ) -> None:
        super().__init__(name)
        self.reference = reference
        self.accepts = accepts
        self.unit = unit
        self.is_costly = is_costly or unit == "special"
        self.linear = linear
        self.spellings = spellings
        self.derivatives = derivatives
        self.remedy = remedy

    def __call__(self, b: Builder, *operands: Operand, **attrs: Any) -> Value:
        return b.emit(self, *blocks.meet(b, self.coerce(b, operands)), **attrs)

    @property
    def function(self) -> Any:
        """`reference`, which may be given as the name of one of NumPy's."""
        return getattr(np, self.reference) if isinstance(self.reference, str) else self.reference

    def spell(self, language: str, args: Sequence[str]) -> str:
        if language not in self.spellings:
            raise ProgramError(
                f"`{self.name}` has no spelling in the language `{language}`",
                help=f'where it is defined, add "{language}" to its `spellings`',
            )
        return f"({self.spellings[language].format(*args)})"

    def coerce(self, b: Builder, operands: Sequence[Operand]) -> list[Value]:
        return unify(b, operands, as_float=self.accepts == FLOATS)

    def result_dtype(self, dtypes: Sequence[DType], attrs: Attrs) -> DType:
        dtype = shapes.same_dtype(self.name, dtypes)
        shapes.check_kind(self.name, dtype, self.accepts, self.remedy)
        return DType.bool if self.unit == "predicate" else dtype

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        dtype = self.result_dtype([operand.dtype for operand in operands], attrs)
        type = shapes.broadcast(self.name, operands)
        return (type if type.dtype is dtype else replace(type, dtype=dtype),)

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        shape = [*map(number, node.result.type.extents)]
        return self.function(*(widen(clip_to(x, shape)) for x in operands))

    def work(self, node: Node) -> Work:
        space = node.result.type
        count = Count.arithmetic(space) if self.unit == "alu" else Count(self.unit, space)
        reads = tuple(shapes.part_read(operand.type, space) for operand in node.operands)
        return Work((count,), reads, (space,))


class _Cast(Elementwise):
    def result_dtype(self, dtypes: Sequence[DType], attrs: Attrs) -> DType:
        return DType.from_name(attrs["dtype"])

    def linear_with(self, operand: int, attrs: Attrs) -> Container[int]:
        return super().linear_with(operand, attrs) if attrs["dtype"].is_float else ()


class _Reinterpret(_Cast):
    """The same bits as another dtype: f32, i32 or u32."""

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        return operands[0].view(node.result.type.dtype.numpy)

    def work(self, node: Node) -> Work:
        return Work()


class _Select(Elementwise):
    def coerce(self, b: Builder, operands: Sequence[Operand]) -> list[Value]:
        return [constant(b, operands[0]), *unify(b, operands[1:])]

    def result_dtype(self, dtypes: Sequence[DType], attrs: Attrs) -> DType:
        shapes.check_kind("the condition of where", dtypes[0], BOOLS, "compare it, as in `x != 0`")
        return shapes.same_dtype(self.name, dtypes[1:])


def clip_to(array: Array, shape: Sequence[int]) -> Array:
    """The part of an operand that meets a result of this shape."""
    trailing = shape[len(shape) - array.ndim :]
    return array[(*(slice(length) for length in trailing), ...)]


def unify(b: Builder, operands: Sequence[Operand], *, as_float: bool = False) -> list[Value]:
    """Operands as tensors. Literals, indices and scalars computed from them alone take the dtype
    of their partner."""
    firm = [x.type.dtype for x in operands if isinstance(x, Value) and not x.type.is_weak]
    weak = [x.type.dtype if isinstance(x, Value) else default_dtype(x) for x in operands]
    if firm:
        dtype = firm[0]
    else:
        dtype = max([*weak, *[DType.f32] * as_float], key=lambda d: (d.is_float, d.is_integer))
    return [adapt(b, operand, dtype) for operand in operands]


def adapt(b: Builder, operand: Operand, dtype: DType | None) -> Value:
    """An operand as a tensor, of `dtype` if it is free to take one."""
    x = constant(b, operand, dtype)
    return (
        CAST(b, x, dtype=dtype) if dtype and x.type.is_weak and _adapts(x.type.dtype, dtype) else x
    )


def _adapts(own: DType, to: DType) -> bool:
    return own is not to and (to.is_float or (to.is_integer and not own.is_float))


def _gelu_tanh(x: Array) -> Array:
    return x * numerics.sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


_MOST_MULTIPLIED = 8
"""A higher power of a float would lose too much if it were multiplied out."""
_INTEGER_DIVISION = 'use `//` on integers, or convert first with `tf.cast(x, "f32")`'
_FLOAT_DIVISION = "on floats, use `tf.floor(a / b)`"

ADD = Elementwise("add", "add", linear=[(0, 1)])
SUB = Elementwise("sub", "subtract", linear=[(0, 1)])
MUL = Elementwise("mul", "multiply", linear=[(0,), (1,)])
DIV = Elementwise("div", "divide", FLOATS, is_costly=True, linear=[(0,)], remedy=_INTEGER_DIVISION)
FLOOR_DIV = Elementwise(
    "floor_div", "floor_divide", INTEGERS, is_costly=True, remedy=_FLOAT_DIVISION
)
MOD = Elementwise("mod", "mod", INTEGERS, is_costly=True, remedy=_FLOAT_DIVISION)
MAXIMUM = Elementwise("maximum", "maximum", ANY)
MINIMUM = Elementwise("minimum", "minimum", ANY)
BIT_AND = Elementwise("bitwise_and", "bitwise_and", INTEGERS)
BIT_OR = Elementwise("bitwise_or", "bitwise_or", INTEGERS)
BIT_XOR = Elementwise("bitwise_xor", "bitwise_xor", INTEGERS)
SHIFT_LEFT = Elementwise("bitwise_left_shift", "left_shift", INTEGERS)
SHIFT_RIGHT = Elementwise("bitwise_right_shift", "right_shift", INTEGERS)
CMP_EQ = Elementwise("cmp_eq", "equal", ANY, unit="predicate")
CMP_NE = Elementwise("cmp_ne", "not_equal", ANY, unit="predicate")
CMP_LT = Elementwise("cmp_lt", "less", unit="predicate")
CMP_LE = Elementwise("cmp_le", "less_equal", unit="predicate")
CMP_GT = Elementwise("cmp_gt", "greater", unit="predicate")
CMP_GE = Elementwise("cmp_ge", "greater_equal", unit="predicate")
AND = Elementwise("logical_and", "logical_and", BOOLS, unit="predicate")
OR = Elementwise("logical_or", "logical_or", BOOLS, unit="predicate")
BINARY = (
    *(ADD, SUB, MUL, DIV, FLOOR_DIV, MOD, MAXIMUM, MINIMUM, BIT_AND, BIT_OR, BIT_XOR),
    *(SHIFT_LEFT, SHIFT_RIGHT, CMP_EQ, CMP_NE, CMP_LT, CMP_LE, CMP_GT, CMP_GE, AND, OR),
)

NOT = Elementwise("logical_not", "logical_not", BOOLS, unit="predicate")
BIT_NOT = Elementwise("bitwise_not", "invert", INTEGERS)
NEG = Elementwise("neg", "negative", linear=[(0,)])
ABS = Elementwise("abs", "abs")
SIGN = Elementwise("sign", "sign")
SQUARE = Elementwise("square", "square")
RELU = Elementwise("relu", lambda x: np.maximum(x, x.dtype.type(0)))
CEIL = Elementwise("ceil", "ceil", FLOATS)
FLOOR = Elementwise("floor", "floor", FLOATS)
ROUND = Elementwise("round", "rint", FLOATS)
TRUNC = Elementwise("trunc", "trunc", FLOATS)
EXP = Elementwise("exp", "exp", FLOATS, unit="special")
EXP2 = Elementwise("exp2", "exp2", FLOATS, unit="special")
EXPM1 = Elementwise("expm1", "expm1", FLOATS, unit="special")
LOG = Elementwise("log", "log", FLOATS, unit="special")
LOG2 = Elementwise("log2", "log2", FLOATS, unit="special")
LOG1P = Elementwise("log1p", "log1p", FLOATS, unit="special")
SIN = Elementwise("sin", "sin", FLOATS, unit="special")
COS = Elementwise("cos", "cos", FLOATS, unit="special")
SQRT = Elementwise("sqrt", "sqrt", FLOATS, unit="special")
RSQRT = Elementwise("rsqrt", lambda x: 1 / np.sqrt(x), FLOATS, unit="special")
SIGMOID = Elementwise("sigmoid", numerics.sigmoid, FLOATS, is_costly=True)
SILU = Elementwise("silu", lambda x: x * numerics.sigmoid(x), FLOATS, is_costly=True)
TANH = Elementwise("tanh", "tanh", FLOATS, is_costly=True)
ERF = Elementwise("erf", numerics.erf, FLOATS, is_costly=True)
SOFTPLUS = Elementwise("softplus", lambda x: np.logaddexp(0, x), FLOATS, is_costly=True)
UNARY = (
    *(NOT, BIT_NOT, NEG, ABS, SIGN, SQUARE, RELU, CEIL, FLOOR, ROUND, TRUNC, EXP, EXP2, EXPM1),
    *(LOG, LOG2, LOG1P, SIN, COS, SQRT, RSQRT, SIGMOID, SILU, TANH, ERF, SOFTPLUS),
)

GELU_TANH = Elementwise("gelu_tanh", _gelu_tanh, FLOATS, is_costly=True)
GELU_ERF = Elementwise(
    "gelu_erf", lambda x: x * numerics.erfc(-x / math.sqrt(2)) / 2, FLOATS, is_costly=True
)
POW = Elementwise("pow", lambda x, y: np.float_power(x, y), FLOATS, unit="special")
CLAMP = Elementwise("clamp", lambda x, low, high: np.minimum(np.maximum(x, low), high))
CAST = _Cast("cast", lambda x: x, ANY, linear=[(0,)])
REINTERPRET = _Reinterpret("reinterpret", lambda x: x, NUMBERS)
WHERE = _Select("where", "where", ANY, unit="select")
EXACT = (MAXIMUM, MINIMUM, CLAMP, RELU, WHERE)
"""Each gives one of its operands, so a result needs no rounding."""


def cast(b: Builder, x: Operand, dtype: object) -> Value:
    return CAST(b, x, dtype=DType.from_name(dtype))


def as_dtype(b: Builder, x: Value, dtype: DType) -> Value:
    """`cast`, unless `x` has that dtype already."""
    return x if x.type.dtype is dtype else cast(b, x, dtype)


def widened(b: Builder, x: Value) -> Value:
    """A float as f32, in which it is summed. An integer stays as it is."""
    return as_dtype(b, x, DType.f32) if x.type.dtype.is_float else x


def where(b: Builder, condition: Operand, input: Operand, other: Operand) -> Value:
    return WHERE(b, condition, input, other)


def gelu(b: Builder, x: Operand, approximate: str = "tanh") -> Value:
    forms = {"tanh": GELU_TANH, "none": GELU_ERF}
    return forms[one_of(forms, approximate, "form of gelu")](b, x)


def clamp(
    b: Builder, x: Operand, min_val: Operand | None = None, max_val: Operand | None = None
) -> Value:
    """With one bound, it `clamps`: at the bound, `x` has all of the gradient, and not half."""
    if min_val is None:
        return constant(b, x) if max_val is None else MINIMUM(b, x, max_val, clamps=True)
    return MAXIMUM(b, x, min_val, clamps=True) if max_val is None else CLAMP(b, x, min_val, max_val)


def power(b: Builder, x: Operand, exponent: Operand) -> Value:
    """`x ** exponent`. An integer tensor takes only a constant exponent, whole and not negative."""
    if not isinstance(exponent, int | float):
        return POW(b, x, exponent)
    base = constant(b, x)
    dtype = base.type.dtype
    if abs(exponent) == 0.5:
        return (SQRT if exponent > 0 else RSQRT)(b, base)
    if dtype.is_integer and isinstance(exponent, int) and exponent >= 0:
        return _multiplied(b, base, exponent)
    if base.type.is_weak:
        return POW(b, base, exponent)
    shapes.check_kind(f"** {exponent}", dtype, FLOATS)
    if exponent in (0, 1, 2):
        return _multiplied(b, base, int(exponent))
    wide = as_dtype(b, base, DType.f32)
    if exponent == -1:
        wide = DIV(b, 1, wide)
    elif exponent in range(_MOST_MULTIPLIED + 1):
        wide = _multiplied(b, wide, int(exponent))
    else:
        wide = POW(b, wide, exponent)
    return as_dtype(b, wide, dtype)


def _multiplied(b: Builder, base: Value, times: int) -> Value:
    if times <= 1:
        return base if times else WHERE(b, True, 1, base)
    half = SQUARE(b, _multiplied(b, base, times // 2))
    return MUL(b, half, base) if times % 2 else half


def isnan(b: Builder, x: Operand) -> Value:
    return CMP_NE(b, x, x)


def isinf(b: Builder, x: Operand) -> Value:
    return CMP_EQ(b, _size(b, x), math.inf)


def isfinite(b: Builder, x: Operand) -> Value:
    return CMP_LT(b, _size(b, x), math.inf)


def _size(b: Builder, x: Operand) -> Value:
    return ABS(b, as_dtype(b, constant(b, x), DType.f32))


def reciprocal(b: Builder, x: Operand) -> Value:
    return DIV(b, 1, x)


def logical_xor(b: Builder, lhs: Operand, rhs: Operand) -> Value:
    operands = unify(b, [lhs, rhs])
    shapes.check_kind("logical_xor", operands[0].type.dtype, BOOLS)
    return CMP_NE(b, *operands)


def widens_to_f32(node: Node) -> bool:
    """Whether it casts a float to f32, which is exact."""
    is_to_f32 = node.op is CAST and node.result.type.dtype is DType.f32
    return is_to_f32 and node.operands[0].type.dtype.is_float
