"""Elementwise ops, with PyTorch's promotion. Narrow floats compute in f32 and round once."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch._inductor.inductor_prims  # defines prims.fma, which Dynamo emits for `addcmul_`

from tilewright import sym
from tilewright.ir import Builder, DType, Value
from tilewright.ops import derived
from tilewright.ops import elementwise as ew
from tilewright.ops.generate import FILL
from tilewright.ops.reduce import reduce
from tilewright.torch.rules.table import OpCall, rule
from tilewright.torch.types import Declined, dtype_of

_Build = Callable[..., Value]


def _promoted(cx: OpCall, x: Any) -> Value:
    dtype = cx.out.dtype
    is_tensor = isinstance(x, Value) and x.type.rank
    return cx.cast(cx.cast(x, dtype) if is_tensor else x, dtype.wide)


def _arithmetic(names: str, op: _Build, on_bools: _Build | None = None) -> None:
    @rule(names, takes_scalars=True)
    def build(cx: OpCall, *operands: Any) -> Value:
        chosen = on_bools if on_bools and cx.out.dtype is DType.bool else op
        return chosen(cx.b, *(_promoted(cx, x) for x in operands))


def _both(name: str) -> str:
    return f"{name}.Tensor {name}.Scalar"


def _rounding(op: _Build) -> _Build:
    return lambda b, x: op(b, x) if x.type.dtype.is_float else x


def _sign(b: Builder, x: Value) -> Value:
    """It is 0 for NaN."""
    above, below = (ew.cast(b, op(b, x, 0), x.type.dtype) for op in (ew.CMP_GT, ew.CMP_LT))
    return ew.SUB(b, above, below)


_SAME_NAME = (
    *(ew.ABS, ew.NEG, ew.RELU, ew.EXP, ew.EXP2, ew.EXPM1, ew.LOG, ew.LOG2, ew.LOG1P, ew.SIN),
    *(ew.COS, ew.SQRT, ew.RSQRT, ew.SIGMOID, ew.SILU, ew.TANH, ew.ERF, ew.MAXIMUM, ew.MINIMUM),
)
for _op in _SAME_NAME:
    _arithmetic(_op.name, _op)
for _op in (ew.CEIL, ew.FLOOR, ew.ROUND, ew.TRUNC):
    _arithmetic(_op.name, _rounding(_op))
_arithmetic(_both("mul"), ew.MUL, ew.AND)
_arithmetic(_both("bitwise_and"), ew.BIT_AND, ew.AND)
_arithmetic(_both("bitwise_or"), ew.BIT_OR, ew.OR)
_arithmetic(_both("bitwise_xor"), ew.BIT_XOR, ew.CMP_NE)
_arithmetic("bitwise_not", ew.BIT_NOT, ew.NOT)
for _op, _method in ((ew.SHIFT_LEFT, "__lshift__"), (ew.SHIFT_RIGHT, "__rshift__")):
    _arithmetic(f"{_op.name}.Tensor {_op.name}.Tensor_Scalar {_both(_method)}", _op)
_arithmetic("reciprocal", ew.reciprocal)
_arithmetic("pow.Tensor_Tensor pow.Scalar", ew.POW)
_arithmetic("sign", _sign, lambda b, x: x)
_arithmetic("log10", lambda b, x: ew.MUL(b, ew.LOG(b, x), 1 / math.log(10)))
for _name in ("tan", "sinh", "cosh", "asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh"):
    _arithmetic(_name, getattr(derived, _name))
_arithmetic("prims.fma", lambda b, x, y, z: ew.ADD(b, ew.MUL(b, x, y), z))


def scaled(cx: OpCall, x: Value, factor: Any) -> Value:
    if isinstance(factor, int | float) and factor == 1:
        return x
    times = ew.AND if x.type.dtype is DType.bool else ew.MUL
    return times(cx.b, x, cx.cast(factor, x.type.dtype))


@rule(_both("add"), takes_scalars=True)
def _add(cx: OpCall, x: Any, other: Any, alpha: Any) -> Value:
    plus = ew.OR if cx.out.dtype is DType.bool else ew.ADD
    return plus(cx.b, _promoted(cx, x), scaled(cx, _promoted(cx, other), alpha))


@rule(_both("sub"), takes_scalars=True)
def _sub(cx: OpCall, x: Any, other: Any, alpha: Any) -> Value:
    return ew.SUB(cx.b, _promoted(cx, x), scaled(cx, _promoted(cx, other), alpha))


@rule("pow.Tensor_Scalar", takes_scalars=True)
def _power(cx: OpCall, x: Value, exponent: Any) -> Value:
    is_constant = isinstance(exponent, int | float)
    return ew.power(cx.b, _promoted(cx, x), exponent if is_constant else _promoted(cx, exponent))


def _whole_division(cx: OpCall, x: Any, other: Any, *, truncates: bool, rest: bool) -> Value:
    """The quotient, or with `rest` the remainder."""
    b, x, divisor = cx.b, _promoted(cx, x), _promoted(cx, other)
    if cx.out.dtype.is_float:
        if not (rest or cx.out.dtype is DType.f32):
            raise Declined("PyTorch rounds the steps of a narrow quotient")
        divisor = cx.wide(cx.cast(divisor, cx.out.dtype))
        return (
            derived.FMOD(b, x, divisor) if truncates else derived.floored(b, x, divisor, rest=rest)
        )
    if divisor.node and divisor.node.op is FILL:
        value = divisor.node.attrs["value"]
        is_nonzero = 1 - sym.equal(value, 0)
    else:
        is_nonzero = b.read_index(reduce(b, ew.CMP_NE(b, divisor, 0), None, False, "min"))
    is_safe = sym.maximum(is_nonzero, sym.equal(cx.out.elements, 0))
    b.require(is_safe, "an integer is divided by zero", help="keep zeros out of the divisor")
    if truncates:
        return derived.truncating(b, x, divisor, rest=rest)
    return (ew.MOD if rest else ew.FLOOR_DIV)(b, x, divisor)


for _names, _truncates, _rest in (
    ("floor_divide", False, False),
    (_both("remainder"), False, True),
    (_both("fmod"), True, True),
):
    rule(_names, takes_scalars=True)(partial(_whole_division, truncates=_truncates, rest=_rest))


@rule(f"{_both('div')} div.Tensor_mode div.Scalar_mode", takes_scalars=True)
def _divide(cx: OpCall, x: Any, other: Any, rounding_mode: str | None = None) -> Value:
    truncates = rounding_mode == "trunc"
    if rounding_mode and not (truncates and cx.out.dtype is DType.f32):
        return _whole_division(cx, x, other, truncates=truncates, rest=False)
    quotient = ew.DIV(cx.b, _promoted(cx, x), _promoted(cx, other))
    return ew.TRUNC(cx.b, quotient) if truncates else quotient


def _example(argument: Any) -> Any:
    """What stands for an argument when PyTorch is asked how it promotes."""
    value = argument.meta["val"] if isinstance(argument, torch.fx.Node) else argument
    return {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(value), value)


def _comparison(op: ew.Elementwise) -> None:
    @rule(_both(op.name.removeprefix("cmp_")), takes_scalars=True)
    def build(cx: OpCall, *operands: Any) -> Value:
        dtype = dtype_of(torch.result_type(*map(_example, cx.node.args)))
        if dtype is DType.bool and DType.bool.kind not in op.accepts:
            dtype = DType.u8
        return op(cx.b, *(cx.cast(x, dtype) for x in operands))


def _logical(name: str, op: _Build) -> None:
    rule(name)(lambda cx, *operands: op(cx.b, *(cx.cast(x, DType.bool) for x in operands)))


for _op in (ew.CMP_EQ, ew.CMP_NE, ew.CMP_LT, ew.CMP_LE, ew.CMP_GT, ew.CMP_GE):
    _comparison(_op)
for _op in (ew.AND, ew.OR, ew.NOT):
    _logical(_op.name, _op)
_logical("logical_xor", ew.CMP_NE)
rule("isnan")(lambda cx, x: ew.isnan(cx.b, x))
rule("isinf")(lambda cx, x: ew.isinf(cx.b, x))


@rule("where.self")
def _where(cx: OpCall, condition: Value, x: Any, other: Any) -> Value:
    arms = (cx.cast(arm, cx.out.dtype) for arm in (x, other))
    return ew.where(cx.b, cx.cast(condition, DType.bool), *arms)


@rule(_both("masked_fill"), takes_scalars=True)
def _masked_fill(cx: OpCall, x: Value, mask: Value, value: Any) -> Value:
    return _where(cx, mask, value, x)


@rule("hardtanh")
@rule("clamp clamp.Tensor", takes_scalars=True)
def _clamp(cx: OpCall, x: Value, min: Any, max: Any) -> Value:
    bounds = (None if bound is None else _promoted(cx, bound) for bound in (min, max))
    return ew.clamp(cx.b, _promoted(cx, x), *bounds)


@rule("gelu")
def _gelu(cx: OpCall, x: Value, approximate: str) -> Value:
    return ew.gelu(cx.b, cx.wide(x), approximate)
