"""Tensors made from nothing: constants and index ramps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright import sym
from tilewright.errors import ProgramError, Span
from tilewright.ir import (
    Attrs,
    Builder,
    DType,
    Evaluate,
    Function,
    Node,
    Op,
    Storage,
    TensorType,
    Value,
    Work,
)
from tilewright.ir.numerics import convert
from tilewright.lazy import Array, np
from tilewright.ops import specs, views
from tilewright.ops.specs import Placement, Predicate, TensorSpec
from tilewright.sym import Sym


class Generator(Op):
    """Every element is `value`, or else 0. That is a number or an index expression."""

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        return (attrs["type"],)

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        type, value = node.result.type, node.attrs.get("value", 0)
        element = convert(number(value) if isinstance(value, Sym) else value, type.dtype)
        return np.broadcast_to(element, [*map(number, type.extents)])


class Empty(Generator):
    """Storage whose elements are all written before any is read."""

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        type = node.result.type
        poison = np.nan if type.dtype.is_float else type.dtype.highest  # so that a stray read shows
        return np.full([*map(number, type.extents)], poison, type.dtype.numpy)


class Fill(Generator):
    def work(self, node: Node) -> Work:
        return Work(writes=(node.result.type,))


class Iota(Generator):
    """Element `i` is `start + i * step`."""

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        ramp = np.arange(number(node.result.type.extents[0]), dtype=np.int64)
        return ramp * number(node.attrs["step"]) + number(node.attrs["start"])


EMPTY = Empty("empty")
UNWRITTEN = Generator("empty")
"""`tf.empty`: zeros, which cost nothing wherever the program provably replaces them."""
FILL = Fill("fill")
IOTA = Iota("iota")


def filled_with(x: Value) -> Any:
    """The number or the index expression of a fill, and None for any other tensor."""
    return x.node.attrs["value"] if x.node and x.node.op is FILL else None


def fill(b: Builder, type: TensorType, value: object) -> Value:
    return b.emit(FILL, type=type, value=_element(value, type.dtype))


def _element(value: object, dtype: DType) -> float | Sym:
    if isinstance(value, Predicate):
        return value.holds
    if isinstance(value, Sym):
        return sym.positive(sym.maximum(value, -value)) if dtype is DType.bool else value
    if not isinstance(value, int | float):
        raise ProgramError(
            f"{specs.describe(value)} is not a number or a tensor",
            help="pass arrays as parameters of the function; constants must be Python numbers",
        )
    if dtype.is_float:
        return specs.real(value, "this number")
    if isinstance(value, float) and not value.is_integer():
        raise ProgramError(
            f"{value} is not a value of {dtype}",
            help='convert the tensor first, as in `tf.cast(x, "f32")`',
        )
    if not dtype.lowest <= value <= dtype.highest:
        raise ProgramError(
            f"{value} does not fit {dtype}, which holds {dtype.lowest} to {dtype.highest}",
            help="convert the tensor to a wider dtype first",
        )
    return int(value)


def literal(value: object, dtype: DType) -> float:
    """A constant number that `dtype` can hold."""
    specs.real(value, "a fill value")
    number = _element(value, dtype)
    assert not isinstance(number, Sym)
    return number


def default_dtype(value: object) -> DType:
    if isinstance(value, bool | Predicate):
        return DType.bool
    return DType.f32 if isinstance(value, float) else DType.i64


def constant(b: Builder, value: object, dtype: DType | None = None) -> Value:
    """A scalar as a tensor. A tensor stays as it is."""
    if isinstance(value, Value):
        return value
    return fill(b, TensorType.whole(dtype or default_dtype(value), (), Storage.umat), value)


def type_of(type: Any, dtype: object, default: DType) -> TensorType:
    if not isinstance(type, TensorSpec):
        placement = Placement.parse(specs.listed(type))
        type = TensorSpec(
            placement.shape, default, splits=placement.splits, partial=placement.partial
        )
    result: TensorType = type.type
    return result if dtype is None else replace(result, dtype=DType.from_name(dtype))


def full(b: Builder, type: object, value: object, dtype: object = None) -> Value:
    """A tensor of one value. `type` is `Tensor[...]`, or a shape."""
    return fill(b, type_of(type, dtype, DType.f32), value)


def empty(
    b: Builder, type: object, buffers: int = 1, dtype: object = None, *, zeroed: bool = True
) -> Value:
    """A tensor to write into. What is never written is 0, or if it is not `zeroed`, whatever the
    memory held. `buffers` has no effect."""
    made = type_of(type, dtype, DType.f32)
    if specs.flag(zeroed, "`zeroed`"):
        return b.emit(UNWRITTEN, type=made)
    return b.emit(EMPTY, type=made, promised=True)


def promises(function: Function) -> tuple[Span | None, ...]:
    """The line of each `tf.empty` that the program promises to fill."""
    return tuple(dict.fromkeys(node.span for node in function.walk() if "promised" in node.attrs))


def zeros(b: Builder, type: object, dtype: object = None) -> Value:
    return full(b, type, 0, dtype)


def ones(b: Builder, type: object, dtype: object = None) -> Value:
    return full(b, type, 1, dtype)


def full_like(b: Builder, x: Value, value: object) -> Value:
    type = specs.tensor(x, "full_like").type
    type = replace(type, layout=replace(type.layout, partial=frozenset()))
    return b.emit(FILL, type=type, value=_element(value, type.dtype), inherits=True)


def zeros_like(b: Builder, x: Value) -> Value:
    return full_like(b, x, 0)


def arange(b: Builder, type: object, start: Any = 0, step: Any = 1, dtype: object = None) -> Value:
    """`start, start + step, ...`. `type` is `Tensor[(n,), dtype]`, or a length."""
    result = type_of(type, dtype, DType.i64)
    start, step = (b.read_index(v) if _is_index_tensor(v) else v for v in (start, step))
    if (
        result.rank != 1
        or not (result.dtype.is_float or result.dtype.is_integer)
        or not all(map(specs.is_index, (start, step)))
    ):
        raise ProgramError(
            "`arange` makes a vector of numbers from an integer start and step",
            help='write `tf.arange(Tensor[(n,), "i64"], start=0, step=1)`',
        )
    return b.emit(IOTA, type=replace(result, storage=Storage.umat), start=start, step=step)


def positions(b: Builder, like: TensorType, dim: int, dtype: DType, step: sym.Int = 1) -> Value:
    """Each element's index along `dim`, times `step`, to broadcast against a tensor like this."""
    type = TensorType(dtype, (like.shape[dim],), (like.extents[dim],), Storage.umat)
    ramp = b.emit(IOTA, type=type, start=0, step=step)
    return views.along(b, ramp, dim, like.rank)


def _is_index_tensor(value: object) -> bool:
    return isinstance(value, Value) and value.type.rank == 0 and value.type.dtype.is_integer
