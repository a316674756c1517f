"""What the rules are written in: a builder, arithmetic in f32, and the shapes of cotangents."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from tilewright import sym
from tilewright.ir import Builder, DType, Op, Storage, TensorType, Value
from tilewright.layout import Layout, MeshAxis
from tilewright.ops import elementwise as ew
from tilewright.ops import shapes, views
from tilewright.ops.generate import FILL, constant, fill
from tilewright.ops.reduce import SUM, Reduction
from tilewright.ops.reshape import stretch
from tilewright.sym import Int

_TYPICAL_SIZE = 4096
"""What an open size counts as, where two sizes are compared."""


def on_devices(axes: Iterable[MeshAxis]) -> frozenset[MeshAxis]:
    return frozenset(axis for axis in axes if axis.level == "gpu")


def off_chip(type: TensorType, varies: frozenset[MeshAxis]) -> TensorType:
    """The type without any placement inside a device."""
    layout = type.layout
    splits = tuple(s for s in layout.splits if s.axis.level == "gpu" and s.axis not in varies)
    storage = Storage.umat if type.storage is Storage.umat else Storage.gmem
    placed = Layout(splits, on_devices(layout.partial), varies=varies)
    return replace(type, storage=storage, layout=placed)


class GradientBuilder(Builder):
    """It emits outside any mesh. Types say what varies, and how devices split a tensor."""

    def emit_all(self, op: Op, *operands: Value, **attrs: Any) -> tuple[Value, ...]:
        if (same := self._folded(op, operands, attrs)) is not None:
            return (same,)
        node = self.append(op, operands, attrs, op.infer([x.type for x in operands], attrs))
        node.axes |= self.scope.control
        for result in node.results:
            result.type = off_chip(result.type, node.axes - op.merges(attrs))
        return node.results

    def _folded(self, op: Op, operands: Sequence[Value], attrs: Any) -> Value | None:
        """A permutation of a permutation, or a cast that undoes a widening."""
        source = operands[0].node if operands else None
        if source is None or source.op is not op:
            return None
        if source.operands[0].type.varies != operands[0].type.varies:
            return None
        if op is views.PERMUTE and source.result.type.elements == source.operands[0].type.elements:
            dims = views.composed(source.attrs["dims"], attrs["dims"])
            return views.permute(self, source.operands[0], dims)
        if ew.widens_to_f32(source) and source.operands[0].type.dtype is attrs["dtype"]:
            return source.operands[0]
        return None


class Expr:
    """A tensor with Python's operators. Floats of any width are computed in f32."""

    def __init__(self, b: Builder, value: Value) -> None:
        self.b, self.value = b, value

    def __add__(self, other: Term) -> Expr:
        return apply(ew.ADD, self, other)

    def __sub__(self, other: Term) -> Expr:
        return apply(ew.SUB, self, other)

    def __rsub__(self, other: Term) -> Expr:
        return apply(ew.SUB, other, self)

    def __mul__(self, other: Term) -> Expr:
        return apply(ew.MUL, self, other)

    def __truediv__(self, other: Term) -> Expr:
        return apply(ew.DIV, self, other)

    def __neg__(self) -> Expr:
        return apply(ew.NEG, self)

    def __lt__(self, other: Term) -> Expr:
        return apply(ew.CMP_LT, self, other)

    def __le__(self, other: Term) -> Expr:
        return apply(ew.CMP_LE, self, other)

    def __gt__(self, other: Term) -> Expr:
        return apply(ew.CMP_GT, self, other)

    def __ge__(self, other: Term) -> Expr:
        return apply(ew.CMP_GE, self, other)

    def __and__(self, other: Term) -> Expr:
        return apply(ew.AND, self, other)

    def __or__(self, other: Term) -> Expr:
        return apply(ew.OR, self, other)

    def equals(self, other: Term) -> Expr:
        return apply(ew.CMP_EQ, self, other)

    def reduce(self, dims: Iterable[int], op: Reduction = SUM) -> Expr:
        """The axes stay, with one element."""
        wide = tuple(sorted(self.value.type.long_dims(dims)))
        if not wide:
            return self
        return Expr(self.b, self.b.emit(op, cast(self.b, self.value), dims=wide))


Term: TypeAlias = "Expr | float | Int"


def apply(op: Op, *terms: Term) -> Expr:
    """An operand that is repeated is used as it was before, so that no work is repeated too."""
    tensors = [term for term in terms if isinstance(term, Expr)]
    b, dtypes = tensors[0].b, [term.value.type.dtype for term in tensors]
    dtype = next((x for x in dtypes if x.is_integer), DType.f32)

    def operand(term: Term) -> Value:
        if not isinstance(term, Expr):
            return constant(b, term, dtype)
        x = _unexpanded(term.value)
        return cast(b, x) if x.type.dtype.is_float else x

    result = b.emit(op, *map(operand, terms))
    if any(_unexpanded(x.value) is not x.value for x in tensors):
        result = stretch(b, result, shapes.broadcast(op.name, [x.value.type for x in tensors]))
    return Expr(b, result)


def _unexpanded(x: Value) -> Value:
    if x.node is None or x.node.op is not views.EXPAND:
        return x
    (source,) = x.node.operands
    is_plain = all(map(source.type.is_unit, repeated_axes(source.type, x.type)))
    return source if is_plain and source.type.varies == x.type.varies else x


def where(condition: Expr, chosen: Term, other: Term = 0) -> Expr:
    return apply(ew.WHERE, condition, chosen, other)


def cast(b: Builder, x: Value, dtype: DType = DType.f32) -> Value:
    return x if x.type.dtype is dtype else b.emit(ew.CAST, x, dtype=dtype)


def cotangent_type(type: TensorType) -> TensorType:
    layout = Layout(type.layout.splits, varies=type.varies)
    return TensorType(DType.f32, type.shape, type.extents, layout=layout)


def zeros(b: Builder, like: TensorType) -> Value:
    return fill(b, cotangent_type(like), 0)


def varying(b: Builder, x: Value, axes: frozenset[MeshAxis]) -> Value:
    """`x` as a tensor of each unit's own, so that a sum over the units counts it once for each."""
    if axes <= x.type.varies:
        return x
    origin, sizes = (0,) * x.type.rank, {"shape": x.type.shape, "extents": x.type.extents}
    with b.region(control=axes) as scope:
        own = b.emit(views.WINDOW, x, starts=origin, steps=(1,) * x.type.rank, **sizes)
    b.scope.nodes += scope.nodes
    return own


def repeated_axes(operand: TensorType, space: TensorType) -> list[int]:
    """The axes of `space` along which an operand is broadcast."""
    padded = operand.padded(space.rank)
    return [dim for dim, size in enumerate(padded.shape) if size == 1 != space.shape[dim]]


def meeting(operand: TensorType, space: TensorType) -> TensorType:
    """The sizes of what an op over `space` reads of an operand, with the rank of `space`."""
    for dim in repeated_axes(operand, space):
        space = space.resized(dim, 1, operand.padded(space.rank).extents[dim])
    return space


def part_in(b: Builder, x: Value, space: TensorType) -> Value:
    """The elements of an operand that an op over `space` reads."""
    lead = space.rank - x.type.rank
    return views.window(b, x, meeting(x.type, space).taking(range(lead, space.rank)))


def literal(value: Value) -> float | None:
    """The number that every element is, if the program says so."""
    while (node := value.node) and (node.op.is_view or node.op is ew.CAST):
        if node.op is ew.CAST and not value.type.dtype.is_float:
            return None
        value = node.operands[0]
    number = node.attrs["value"] if node and node.op is FILL else None
    return number if isinstance(number, int | float) else None


def typical(size: Int) -> int:
    """A number for a size, to choose between two ways of computing the same."""
    bound = sym.static_bound(size)
    sizes = {var: sym.clamped(_TYPICAL_SIZE, var) for var in sym.free_vars([bound])}
    return max(0, sym.evaluate(bound, sizes))


def typical_elements(type: TensorType) -> int:
    return typical(sym.product(type.stored_shape))
