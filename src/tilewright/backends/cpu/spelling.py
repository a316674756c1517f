"""How each dtype and each elementwise op is written in C, on vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.ir import DType, Op
from tilewright.ops import elementwise as ew
from tilewright.ops.bits import NIBBLE


def vector_type(dtype: DType) -> str:
    if dtype.is_float:
        return "tw_vf"
    if dtype.bits == 64:
        return "tw_vl" if dtype.kind == "signed" else "tw_v64"
    return "tw_v32" if dtype is DType.u32 else "tw_vi"


def stored_bits(dtype: DType) -> int:
    return dtype.itemsize * 8


def stored_type(dtype: DType) -> str:
    """The C type of one element in memory. Arithmetic is never done in it."""
    return f"uint{stored_bits(dtype)}_t"


def scalar_type(dtype: DType) -> str | None:
    """None for a dtype that C lacks."""
    if dtype.is_integer and dtype.bits >= 8:
        return f"{'u' * (dtype.kind == 'unsigned')}int{dtype.bits}_t"
    return {DType.f32: "float", DType.bool: "_Bool"}.get(dtype)


def scalar(dtype: DType, address: str) -> str:
    """An integer or bool element as a C integer."""
    if dtype is DType.bool:
        return f"(*({address}) != 0)"
    return f"({'u' * (dtype.kind == 'unsigned')}int{dtype.bits}_t)*({address})"


def decode(dtype: DType, raw: str) -> str:
    """From a vector of stored bits."""
    bits = stored_bits(dtype)
    if bits >= 32:
        return f"({vector_type(dtype)}){raw}"
    if dtype.is_float:
        return f"tw_from_{dtype}({raw})"
    if dtype is DType.i8:
        return f"tw_extend8({raw})"
    wide = f"(tw_vi)tw_widen{bits}({raw})"
    if dtype is DType.bool:
        return f"({wide} != 0)"
    return narrowed(dtype, wide) if dtype.kind == "signed" else wide


def encode(dtype: DType, value: str) -> str:
    bits = stored_bits(dtype)
    if bits >= 32:
        return f"(tw_v{bits}){value}"
    if dtype.is_float:
        return f"tw_to_{dtype}({value})"
    return f"tw_narrow{bits}((tw_v32){value}{' & 1' * (dtype is DType.bool)})"


def narrowed(dtype: DType, value: str) -> str:
    """Rounds or wraps the contents of a register to a dtype that is narrower than it."""
    if dtype.bits >= 32 or dtype is DType.bool:
        return value
    if dtype.is_float:
        return f"tw_round_{dtype}({value})"
    if dtype.kind == "signed":
        return f"(({value}) << {32 - dtype.bits} >> {32 - dtype.bits})"
    return f"(({value}) & {dtype.highest})"


def _integer_literal(dtype: DType, value: float) -> str:
    bits = max(32, dtype.bits)
    sign = "u" * (vector_type(dtype) in ("tw_v32", "tw_v64"))
    number = -int(value) if dtype is DType.bool else int(value)
    text = str(number) if abs(number) < 1 << 31 else f"{number % (1 << 64):#x}ULL"
    return f"({sign}int{bits}_t){text}"


def constant(dtype: DType, value: float) -> str:
    if not dtype.is_float:
        return f"tw_splat({vector_type(dtype)}, {_integer_literal(dtype, value)})"
    if math.isfinite(value):
        return narrowed(dtype, f"tw_float({float(value)!r})")
    special = '__builtin_nanf("")' if math.isnan(value) else f"{'-' * (value < 0)}__builtin_inff()"
    return narrowed(dtype, f"tw_float({special})")


def select(dtype: DType, mask: str, chosen: str, other: str) -> str:
    return f"{_selector(dtype)}({mask}, {chosen}, {other})"


def _selector(dtype: DType) -> str:
    return "tw_select64" if dtype.bits == 64 else "tw_select"


def _less(dtype: DType, a: str, b: str) -> str:
    if dtype.bits == 64:
        return f"tw_less_{vector_type(dtype).removeprefix('tw_')}({a}, {b})"
    return f"({a} < {b})"


def _differ(dtype: DType, a: str, b: str) -> str:
    return f"tw_nonzero64((tw_v64)({a} ^ {b}))" if dtype.bits == 64 else f"({a} != {b})"


def cast(source: DType, dtype: DType, value: str) -> str:
    if dtype is DType.bool:
        return _differ(source, value, constant(source, 0))
    type = vector_type(dtype)
    if source is DType.bool:
        return f"tw_convert(-{value}, {type})"
    if source.is_float and not dtype.is_float:
        if dtype.bits <= 16:
            return f"tw_saturate_narrow({value}, {dtype.lowest}, {dtype.highest})"
        highest = _integer_literal(dtype, dtype.highest)
        limits = f"{float(dtype.lowest)}, {dtype.highest + 1.0}, {highest}"
        saturated = f"tw_saturate({type}, {_selector(dtype)}, {value}, {limits})"
        if dtype is not DType.i64:
            return saturated
        is_large = f"tw_lane_bits(~(tw_abs({value}) < tw_float({2.0**31})))"
        return f"({is_large} ? {saturated} : tw_convert(tw_convert({value}, tw_vi), tw_vl))"
    return narrowed(dtype, exact_cast(source, dtype, value))


def exact_cast(source: DType, dtype: DType, value: str) -> str:
    """Of a number that both dtypes hold."""
    type = vector_type(dtype)
    return value if type == vector_type(source) else f"tw_convert({value}, {type})"


_EVERYWHERE: dict[Op, str] = {
    ew.ADD: "{0} + {1}",
    ew.SUB: "{0} - {1}",
    ew.MUL: "{0} * {1}",
    ew.DIV: "{0} / {1}",
    ew.NEG: "-{0}",
    ew.SQUARE: "{0} * {0}",
    ew.BIT_AND: "{0} & {1}",
    ew.BIT_OR: "{0} | {1}",
    ew.BIT_XOR: "{0} ^ {1}",
    ew.BIT_NOT: "~{0}",
    ew.AND: "{0} & {1}",
    ew.OR: "{0} | {1}",
    ew.NOT: "~{0}",
}
_HELPERS = (
    *(ew.ABS, ew.RELU, ew.CEIL, ew.FLOOR, ew.ROUND, ew.EXP, ew.EXP2, ew.LOG, ew.LOG2),
    *(ew.SQRT, ew.RSQRT, ew.SIGMOID, ew.SILU, ew.TANH, ew.ERF, ew.SOFTPLUS),
    *(ew.GELU_TANH, ew.GELU_ERF, ew.SIGN, ew.TRUNC, ew.EXPM1, ew.LOG1P, ew.SIN, ew.COS),
)
_ON_FLOATS: dict[Op, str] = {
    ew.CMP_LE: "{0} <= {1}",
    ew.CMP_GE: "{0} >= {1}",
    ew.MAXIMUM: "tw_maximum({0}, {1})",
    ew.MINIMUM: "tw_minimum({0}, {1})",
    ew.POW: "tw_pow({0}, {1})",
    **{op: f"tw_{op.name}({{0}})" for op in _HELPERS},
}
_ON_BOOLS: dict[Op, str] = {ew.MAXIMUM: "{0} | {1}", ew.MINIMUM: "{0} & {1}"}
ON_SCALARS: dict[Op, str] = {
    **_EVERYWHERE,
    ew.NOT: "!{0}",
    ew.WHERE: "{0} ? {1} : {2}",
    ew.MAXIMUM: "{0} != {0} || {0} > {1} ? {0} : {1}",
    ew.MINIMUM: "{0} != {0} || {0} < {1} ? {0} : {1}",
    ew.CMP_EQ: "{0} == {1}",
    ew.CMP_NE: "{0} != {1}",
    ew.CMP_LT: "{0} < {1}",
    ew.CMP_LE: "{0} <= {1}",
    ew.CMP_GT: "{0} > {1}",
    ew.CMP_GE: "{0} >= {1}",
}
"""The ops that plain C has, on values of a `scalar_type`."""


def apply(op: Op, dtype: DType, operand_dtype: DType, args: Sequence[str]) -> str:
    """An elementwise op on named vectors, rounded to `dtype`."""
    if op is ew.CAST:
        return cast(operand_dtype, dtype, args[0])
    if op is ew.REINTERPRET:
        return decode(dtype, args[0] if dtype.bits >= 32 else encode(operand_dtype, args[0]))
    if op is NIBBLE:
        above = f"(~({args[0]} & {operand_dtype.bits // 4 - 1}) & 7) << 2"
        return f"tw_nibble_{dtype}((tw_v32){args[1]} << (tw_v32)({above}))"
    value = compute(op, operand_dtype, args)
    return value if op in ew.EXACT else narrowed(dtype, value)


def compute(op: Op, dtype: DType, args: Sequence[str]) -> str:
    """The op at the full width of its registers."""
    own = _ON_FLOATS if dtype.is_float else _ON_BOOLS if dtype is DType.bool else {}
    if form := own.get(op) or _EVERYWHERE.get(op):
        return form.format(*args)
    a, b = args[0], args[1] if len(args) > 1 else constant(dtype, 0)
    if op is ew.WHERE:
        return select(dtype, *args)
    if op is ew.CLAMP:
        return compute(ew.MINIMUM, dtype, [compute(ew.MAXIMUM, dtype, [a, b]), args[2]])
    if op in (ew.FLOOR_DIV, ew.MOD):
        function = "tw_floordiv" if op is ew.FLOOR_DIV else "tw_mod"
        return f"tw_by_lane({function}{'_unsigned' * (dtype is DType.u64)}, {a}, {b})"
    if op in (ew.MAXIMUM, ew.MINIMUM) and dtype.bits == 64:
        type = vector_type(dtype)
        flip = "0" if dtype.kind == "signed" else "INT64_MIN"
        return f"({type})tw_{op.name}64((tw_vl){a}, (tw_vl){b}, {flip})"
    if op in (ew.SHIFT_LEFT, ew.SHIFT_RIGHT):
        return _shift(op, dtype, a, b)
    below, above, differ = _less(dtype, a, b), _less(dtype, b, a), _differ(dtype, a, b)
    forms: dict[Op, str] = {
        ew.CMP_EQ: f"~{differ}",
        ew.CMP_NE: differ,
        ew.CMP_LT: below,
        ew.CMP_GT: above,
        ew.CMP_LE: f"~{above}",
        ew.CMP_GE: f"~{below}",
        ew.MAXIMUM: select(dtype, below, b, a),
        ew.MINIMUM: select(dtype, below, a, b),
        ew.RELU: select(dtype, below, b, a),
        ew.ABS: select(dtype, below, f"-{a}", a),
        ew.SIGN: f"tw_convert({below} - {above}, {vector_type(dtype)})",
    }
    assert isinstance(op, ew.Elementwise)
    return forms[op] if op in forms else op.spell("c", args)


def by_constant(op: Op, dtype: DType, value: str, divisor: int) -> str:
    """`//` or `%` by a positive number, in 32 bits. The C compiler multiplies in its place."""
    sign = f"({value} >> 31)" if dtype.kind == "signed" else "0"
    quotient = f"(({vector_type(dtype)})((tw_v32)({value} ^ {sign}) / {divisor}u) ^ {sign})"
    return quotient if op is ew.FLOOR_DIV else f"{value} - {quotient} * {constant(dtype, divisor)}"


def _shift(op: Op, dtype: DType, value: str, count: str) -> str:
    """A count that is negative, or not below the width, shifts every bit out."""
    top, zero = max(32, dtype.bits) - 1, constant(dtype, 0)
    too_far = _differ(dtype, f"({count} & ~{top})", zero)
    shifted = f"{value} {'<<' if op is ew.SHIFT_LEFT else '>>'} ({count} & {top})"
    keeps_sign = op is ew.SHIFT_RIGHT and dtype.kind == "signed"
    return select(dtype, too_far, f"{value} >> {top}" if keeps_sign else zero, shifted)
