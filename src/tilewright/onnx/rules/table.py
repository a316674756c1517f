"""The table of rules, and what rules share.

A rule takes a `Call`, then the node's inputs in order, with None for one that is left out, and then
its attributes by name. So one signature serves an op whose attribute became an input in a later
opset. A sequence is a list of values.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.ir import DType, TensorType, Value
from tilewright.ir.types import show_shape
from tilewright.lazy import Array
from tilewright.onnx.folding import FoldingBuilder, is_small
from tilewright.onnx.model import Graph
from tilewright.ops import derived, generate, specs, views
from tilewright.ops import elementwise as ew
from tilewright.ops.catalog import CATALOG
from tilewright.ops.reshape import reshape
from tilewright.sym import Int

_Function = TypeVar("_Function", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
_BY_BODY = """
    AffineGrid BlackmanWindow CausalConvWithState Celu CenterCropPad DynamicQuantizeLinear
    Elu GeGLU GroupNormalization GroupedMatMul HammingWindow HannWindow HardSigmoid HardSwish
    LeakyRelu LinearAttention LogCumSumExp MeanVarianceNormalization Mish NegativeLogLikelihoodLoss
    Pack PRelu RMSNormalization RotaryEmbedding Selu Shrink SoftmaxCrossEntropyLoss Softsign SwiGLU
    Swish ThresholdedRelu Unpack
"""
BY_BODY = frozenset(_BY_BODY.split())
"""The ops that we take from their definitions as functions, in the `onnx` package."""


def rule(names: str = "", contrib: str = "") -> Callable[[_Function], _Function]:
    """`contrib` names ops in the domain of ONNX Runtime's own."""

    def register(build: _Function) -> _Function:
        own = (f"com.microsoft.{name}" for name in contrib.split())
        RULES.update(dict.fromkeys((*names.split(), *own), build))
        return build

    return register


def first(operands: Sequence[Any], count: int) -> tuple[Any, ...]:
    """With None for those that are left out."""
    return (*operands, *[None] * count)[:count]


class Unknown(ProgramError):
    """The types of a node's results depend on the elements of `value`."""

    def __init__(self, value: Value, message: str) -> None:
        help = "compute it from constants and the inputs' shapes, or make it an input of the model"
        super().__init__(message, help=help)
        self.value = value


class _Ops:
    """The language's ops, on one builder."""

    def __init__(self, b: FoldingBuilder) -> None:
        self._b = b

    def __getattr__(self, name: str) -> Callable[..., Value]:
        return functools.partial(CATALOG[name], self._b)


@dataclass(frozen=True)
class Call:
    b: FoldingBuilder
    op: str
    opset: int
    outputs: tuple[str, ...]
    run: Callable[[Graph, Sequence[Any]], list[Any]]
    """Translates a body of the node for these inputs, and gives its outputs."""
    apply: Callable[..., Any]
    """Translates another op: its name, its inputs, any number of `results` and its attributes."""

    @property
    def tf(self) -> _Ops:
        return _Ops(self.b)

    def wants(self, output: int) -> bool:
        return any(self.outputs[output : output + 1])

    def refuse(self, **features: Any) -> None:
        for name in (name for name, is_used in features.items() if is_used):
            raise ProgramError(
                f"Tilewright's `{self.op}` takes no {name.replace('_', ' ')}",
                help="use the file from before ONNX Runtime's tools rewrote it",
            )

    def total(self, *terms: Value | None) -> Value:
        """The sum of those that are given."""
        total: Value = self.apply("Sum", *filter(None, terms))
        return total

    def known(self, x: Any, what: str) -> Array:
        """The elements of an input or an attribute, on which a type depends."""
        if not isinstance(x, Value):
            return np.asarray(x, object)
        if x not in self.b.known:
            raise Unknown(x, f"the {what} of `{self.op}` depends on data")
        return self.b.known[x]

    def sizes(self, x: Any, what: str) -> list[Int]:
        """As `known`, for integers that hold for a whole call."""
        b = self.b
        if isinstance(x, Value) and b.may_measure and is_small(x.type) and not b.sources(x):
            b.measure(x)
        sizes = self.known(x, what).ravel().tolist()
        if not all(map(sym.is_static, sizes)):
            raise Unknown(x, f"the {what} of `{self.op}` changes from one trip to the next")
        return [size + 0 for size in sizes]

    def numbers(self, x: Any, what: str) -> list[Any]:
        """As `known`, for numbers that no dimension changes."""
        numbers: list[Any] = self.known(x, what).ravel().tolist()
        if not all(isinstance(number, int | float) for number in numbers):
            raise ProgramError(
                f"the {what} of `{self.op}` depends on a size that is left open",
                help="fix the sizes, with `dims` or --dim",
            )
        return numbers

    def axis(self, axis: Any, rank: int) -> int:
        (number,) = self.numbers(axis, "axis")
        return specs.dimension(number, rank)

    def axes(self, axes: Any, rank: int) -> list[int]:
        """All, for None."""
        listed = range(rank) if axes is None else self.numbers(axes, "list of axes")
        return [specs.dimension(axis, rank) for axis in listed]

    def full(self, shape: Sequence[Int], value: Any, dtype: DType) -> Value:
        return generate.fill(self.b, TensorType.whole(dtype, shape), value)

    def cast(self, x: Any, dtype: DType) -> Value:
        """A tensor, a number or a size."""
        return ew.as_dtype(self.b, x, dtype) if isinstance(x, Value) else self.full((), x, dtype)

    def wide(self, x: Value) -> Value:
        return ew.widened(self.b, x)

    def reshape(self, x: Value, shape: Sequence[Int]) -> Value:
        return x if x.type.shape == tuple(shape) else reshape(self.b, x, shape)

    def expand(self, x: Value, shape: Sequence[Int]) -> Value:
        return views.expand(self.b, x, TensorType.whole(x.type.dtype, shape))

    def part(self, x: Value, dim: int, start: Int, size: Int, step: int = 1) -> Value:
        """The caller proves a symbolic window inside. A constant one is checked here, since it may
        rest on what the op's definition says of an operand."""
        if isinstance(start, int) and isinstance(size, int) and size:
            last, extent = max(start, start + (size - 1) * step), x.type.shape[dim]
            message = f"`{self.op}` needs {last + 1} elements along an axis that has {{}}"
            self.b.require(sym.less(last, extent), message, extent, help="check its operands")
        return derived.part(self.b, x, dim, start, size, step)

    def item(self, x: Value, dim: int, at: Int) -> Value:
        """One slice, without its axis."""
        others = [own for own in range(x.type.rank) if own != dim]
        return views.permute(self.b, self.part(x, dim, at, 1), others)

    def moved(self, x: Value, source: int, to: int) -> Value:
        dims = [dim for dim in range(x.type.rank) if dim != source]
        return views.permute(self.b, x, [*dims[:to], source, *dims[to:]])

    def along(self, x: Value, dim: int, rank: int) -> Value:
        """A vector that broadcasts along one axis of a tensor. A single number stays one."""
        if x.type.elements == 1:
            return views.permute(self.b, x, ())
        if x.type.rank != 1:
            raise ValueError(f"a tensor of shape {show_shape(x.type.shape)} is not a vector")
        return views.permute(self.b, x, [0 if at == dim else None for at in range(rank)])

    def ramp(self, size: Int, dim: int = 0, rank: int = 1, dtype: DType = DType.i64) -> Value:
        like = TensorType.whole(dtype, [size if at == dim else 1 for at in range(rank)])
        return generate.positions(self.b, like, dim, dtype)

    def same_size(self, first: Int, second: Int) -> Int:
        """The simpler of two sizes that must agree. A file may call one size by two names, so
        each call checks what cannot be proved."""
        message = f"the operands of `{self.op}` have the sizes {{}} and {{}} along one axis"
        help = "check the shapes of the inputs; a size that is left open does not broadcast"
        self.b.require(sym.equal(first, second), message, first, second, help=help)
        return min(first, second, key=lambda size: (isinstance(size, sym.Sym), len(str(size))))

    def resized(self, x: Value, dim: int, size: Int) -> Value:
        """`x`, with another name for the size of an axis."""
        if x.type.shape[dim] == size:
            return x
        self.same_size(x.type.shape[dim], size)
        return self.part(x, dim % x.type.rank, 0, size)

    def meet(self, *operands: Value, skip: Sequence[int] = ()) -> list[Value]:
        """The operands, with sizes that broadcast but for the axes in `skip`, from the end."""
        met = [*operands]
        for dim in range(-max(x.type.rank for x in met), 0):
            long = [
                at for at, x in enumerate(met) if -dim <= x.type.rank and x.type.shape[dim] != 1
            ]
            sizes = dict.fromkeys(met[at].type.shape[dim] for at in long)
            if len(sizes) > 1 and dim not in skip:
                size = functools.reduce(self.same_size, sizes)
                for at in long:
                    met[at] = self.part(met[at], dim % met[at].type.rank, 0, size)
        return met
