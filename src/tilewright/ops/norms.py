"""Softmax and the norms: f32 inside, rounded once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.errors import ProgramError
from tilewright.ir import Attrs, Builder, Count, DType, Evaluate, Node, TensorType, Value, Work
from tilewright.ir.indexing import AxisKind
from tilewright.ir.numerics import widen
from tilewright.ir.types import show_shape
from tilewright.lazy import Array, np
from tilewright.ops import blocks, shapes, specs, views
from tilewright.ops import elementwise as ew
from tilewright.ops.composite import Composite
from tilewright.ops.reduce import reduce


class Normalization(Composite):
    """Rescales the first operand by statistics over `dims`. Other operands broadcast against it."""

    along = AxisKind.SCANNED

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        for operand in operands:
            shapes.check_kind(self.name, operand.dtype, shapes.FLOATS)
        return (operands[0],)

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        arrays = [widen(ew.clip_to(operand, operands[0].shape)) for operand in operands]
        return self.reference(arrays, node.attrs)

    def work(self, node: Node) -> Work:
        space = node.result.type
        reads = tuple(shapes.part_read(operand.type, space) for operand in node.operands)
        return Work((self.count(space),), reads, (space,))

    def expand(self, b: Builder, operands: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        wide = [ew.as_dtype(b, operand, DType.f32) for operand in operands]
        return [ew.as_dtype(b, self.build(b, wide, attrs), operands[0].type.dtype)]

    def count(self, space: TensorType) -> Count:
        return Count("flop", replace(space, dtype=DType.f32), 8)

    def reference(self, operands: Sequence[Array], attrs: Attrs) -> Array:
        raise NotImplementedError

    def build(self, b: Builder, operands: Sequence[Value], attrs: Attrs) -> Value:
        raise NotImplementedError


def _mean(array: Array, dims: tuple[int, ...]) -> Array:
    return array.sum(axis=dims, keepdims=True) / np.prod([array.shape[dim] for dim in dims])


class _Softmax(Normalization):
    def __call__(self, b: Builder, x: Value, axis: int = -1) -> Value:
        dims = (specs.dimension(axis, specs.tensor(x, self.name).type.rank),)
        return b.emit(self, blocks.settle(b, x, dims), dims=dims)

    def count(self, space: TensorType) -> Count:
        return Count("flop", space)

    def reference(self, operands: Sequence[Array], attrs: Attrs) -> Array:
        (x,) = operands
        mass = np.exp(x - x.max(axis=attrs["dims"], keepdims=True, initial=-np.inf))
        return mass / mass.sum(axis=attrs["dims"], keepdims=True)

    def build(self, b: Builder, operands: Sequence[Value], attrs: Attrs) -> Value:
        (x,) = operands
        mass = ew.EXP(b, ew.SUB(b, x, reduce(b, x, attrs["dims"], kind="max")))
        return ew.MUL(b, mass, ew.DIV(b, 1, reduce(b, mass, attrs["dims"], kind="sum")))


class _LogSoftmax(_Softmax):
    def reference(self, operands: Sequence[Array], attrs: Attrs) -> Array:
        (x,) = operands
        below = x - x.max(axis=attrs["dims"], keepdims=True, initial=-np.inf)
        return below - np.log(np.exp(below).sum(axis=attrs["dims"], keepdims=True))

    def build(self, b: Builder, operands: Sequence[Value], attrs: Attrs) -> Value:
        (x,) = operands
        below = ew.SUB(b, x, reduce(b, x, attrs["dims"], kind="max"))
        return ew.SUB(b, below, ew.LOG(b, reduce(b, ew.EXP(b, below), attrs["dims"], kind="sum")))


class _RmsNorm(Normalization):
    def reference(self, operands: Sequence[Array], attrs: Attrs) -> Array:
        x, weight = operands
        return x / np.sqrt(_mean(x * x, attrs["dims"]) + attrs["eps"]) * weight

    def build(self, b: Builder, operands: Sequence[Value], attrs: Attrs) -> Value:
        x, weight = operands
        power = reduce(b, ew.SQUARE(b, x), attrs["dims"], kind="mean")
        return ew.MUL(b, ew.MUL(b, x, ew.RSQRT(b, ew.ADD(b, power, attrs["eps"]))), weight)


class _LayerNorm(Normalization):
    def reference(self, operands: Sequence[Array], attrs: Attrs) -> Array:
        x, weight, bias = operands
        centred = x - _mean(x, attrs["dims"])
        return centred / np.sqrt(_mean(centred**2, attrs["dims"]) + attrs["eps"]) * weight + bias

    def build(self, b: Builder, operands: Sequence[Value], attrs: Attrs) -> Value:
        x, weight, bias = operands
        centred = ew.SUB(b, x, reduce(b, x, attrs["dims"], kind="mean"))
        return ew.ADD(b, RMS_NORM.build(b, [centred, weight], attrs), bias)


SOFTMAX = _Softmax("softmax")
LOG_SOFTMAX = _LogSoftmax("log_softmax")
RMS_NORM = _RmsNorm("rms_norm")
LAYER_NORM = _LayerNorm("layer_norm")


def rms_norm(b: Builder, x: Value, weight: Value, eps: float = 1e-6) -> Value:
    return _norm(b, RMS_NORM, x, [weight], -1, eps)


def layer_norm(
    b: Builder, x: Value, weight: Value, bias: Value, axis: int = -1, eps: float = 1e-5
) -> Value:
    """Normalizes over the axes from `axis` on."""
    return _norm(b, LAYER_NORM, x, [weight, bias], axis, eps)


def _norm(b: Builder, op: Composite, x: Value, terms: list[Value], axis: int, eps: float) -> Value:
    rank = specs.tensor(x, op.name).type.rank
    dims = tuple(range(specs.dimension(axis, rank), rank))
    x = blocks.settle(b, x, dims)
    terms = [blocks.settle(b, specs.tensor(term, op.name)) for term in terms]
    common = shapes.broadcast(op.name, [operand.type for operand in (x, *terms)])
    if common.shape != x.type.shape:
        raise ProgramError(
            f"the weights of `{op.name}` do not fit a tensor of shape {show_shape(x.type.shape)}",
            help=f"give them shape {show_shape(x.type.shape[dims[0] :])}",
        )
    x = views.narrow(b, x, common.extents)
    return b.emit(op, x, *terms, dims=dims, eps=specs.real(eps, "`eps`"))
