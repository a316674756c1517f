"""Evaluates small tensors as the IR is built, since ONNX computes its shapes with tensor ops.

What is known of a value is an array. If it depends on a dimension, its dtype is `object`, and its
elements are symbolic integers, or for floats `Ratio`s of those. Rules emit the same IR whether or
not it folds, and what nothing reads is pruned.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from tilewright import sym
from tilewright.errors import ExecutionError
from tilewright.ir import Builder, DType, Node, Op, TensorType, Value
from tilewright.ir.printer import Namer
from tilewright.lazy import Array
from tilewright.ops import elementwise as ew
from tilewright.ops import gather, generate, join, reduce, views
from tilewright.ops.indices import ON_INDICES, index_of
from tilewright.sym import Int, Var

SMALL = 64
"""The most elements that are folded."""
_SIZES = (DType.i32, DType.i64, DType.bool)


class Ratio:
    """A symbolic integer over a positive constant."""

    def __init__(self, top: Int, bottom: int = 1) -> None:
        self.top, self.bottom = top, bottom

    @staticmethod
    def of(number: Any) -> Ratio:
        """A float is taken for the simple fraction that rounds to it, as 0.7 is for 7 / 10."""
        if not isinstance(number, float):
            return number if isinstance(number, Ratio) else Ratio(number)
        simple = Fraction(number).limit_denominator(1 << 12)
        is_meant = np.float32(float(simple)) == np.float32(number)
        return Ratio(*(simple if is_meant else Fraction(number)).as_integer_ratio())

    def __add__(self, other: Ratio) -> Ratio:
        return Ratio(self.top * other.bottom + other.top * self.bottom, self.bottom * other.bottom)

    def __neg__(self) -> Ratio:
        return Ratio(-self.top, self.bottom)

    def __mul__(self, other: Ratio) -> Ratio:
        return Ratio(self.top * other.top, self.bottom * other.bottom)

    def __truediv__(self, other: Ratio) -> Ratio:
        if not isinstance(other.top, int) or other.top <= 0:
            raise ArithmeticError
        return self * Ratio(other.bottom, other.top)

    def floor(self) -> Int:
        return sym.floordiv(self.top, self.bottom)

    def truncated(self) -> Int:
        return Ratio(sym.maximum(self.top, 0), self.bottom).floor() - (
            Ratio(sym.maximum(-self.top, 0), self.bottom).floor()
        )


_ON_SIZES: dict[Op, Callable[..., Any]] = {
    **ON_INDICES,
    ew.CMP_EQ: sym.equal,
    ew.CMP_NE: lambda x, y: 1 - sym.equal(x, y),
    ew.CMP_LT: sym.less,
    ew.CMP_LE: sym.less_equal,
    ew.CMP_GT: lambda x, y: sym.less(y, x),
    ew.CMP_GE: lambda x, y: sym.less_equal(y, x),
    ew.AND: sym.minimum,
    ew.OR: sym.maximum,
    ew.NOT: lambda x: 1 - x,
    ew.ABS: lambda x: sym.maximum(x, -x),
    ew.SQUARE: lambda x: x * x,
    ew.CLAMP: lambda x, low, high: sym.minimum(sym.maximum(x, low), high),
    ew.WHERE: lambda holds, x, y: holds * x + (1 - holds) * y,
}
_ON_RATIOS: dict[Op, Callable[..., Any]] = {
    ew.ADD: operator.add,
    ew.SUB: lambda x, y: x + -y,
    ew.MUL: operator.mul,
    ew.DIV: operator.truediv,
    ew.NEG: operator.neg,
    ew.FLOOR: lambda x: Ratio(x.floor()),
    ew.CEIL: lambda x: Ratio(-(-x).floor()),
}


def _fixed_shape(type: TensorType) -> tuple[int, ...] | None:
    sizes = tuple(size for size in type.extents if isinstance(size, int))
    return sizes if len(sizes) == type.rank else None


def is_small(type: TensorType) -> bool:
    return (shape := _fixed_shape(type)) is not None and math.prod(shape) <= SMALL


class FoldingBuilder(Builder):
    """A result whose elements are known to be all alike becomes a fill, whatever its size."""

    def __init__(self, new_dim: Callable[[str], Int]) -> None:
        super().__init__()
        self._new_dim, self._namer = new_dim, Namer()
        self.known: dict[Value, Array] = {}

    def emit_all(self, op: Op, *operands: Value, **attrs: Any) -> tuple[Value, ...]:
        results = super().emit_all(op, *operands, **attrs)
        node = self.scope.nodes[-1]
        if len(results) != 1:
            return results
        type, array = node.result.type, None
        if op is generate.FILL:
            if (shape := _fixed_shape(type)) is not None:
                self.known[node.result] = np.broadcast_to(_filled_with(node), shape)
            return results
        sources = [x.node for x in operands if x.node and x.node.op is generate.FILL]
        is_pointwise = op.is_view or isinstance(op, ew.Elementwise)
        if is_pointwise and len(sources) == len(operands):
            array = _filled_with(sources[0])
            if not op.is_view:
                scalars = [Value(TensorType.whole(x.type.dtype, ())) for x in operands]
                one = Node(op, scalars, attrs, [TensorType.whole(type.dtype, ())])
                array = _evaluate(one, [*map(_filled_with, sources)])
        elif is_small(type) and all(x in self.known for x in operands):
            array = _evaluate(node, [self.known[x] for x in operands])
        if array is None:
            return results
        if (element := uniform_element(array)) is not None and not type.dtype.is_packed:
            return (generate.fill(self, type, element),)
        if (shape := _fixed_shape(type)) is not None:
            self.known[node.result] = np.broadcast_to(array, shape)
        return results

    def read_index(self, scalar: Value, lo: Int | None = None, hi: Int | None = None) -> Var:
        if scalar in self.known:
            return self.known[scalar].item() + 0  # type: ignore[no-any-return]
        return super().read_index(scalar, lo, hi)

    def read(self, x: Value) -> Array:
        """A small tensor of integers as symbolic ones, in terms of what is read as it runs."""
        if x in self.known:
            return self.known[x]
        node = x.node
        is_linear = node and (node.op.is_view or node.op in (join.CONCAT, ew.ADD, ew.SUB, ew.CAST))
        if (
            node
            and is_linear
            and all(is_small(y.type) and y.type.dtype in _SIZES for y in node.operands)
        ):
            made = _evaluate(node, [*map(self.read, node.operands)])
            if made is not None:
                return made
        array: Array = np.empty([*map(sym.upper_bound, x.type.extents)], object)
        one = TensorType.whole(x.type.dtype, [1] * x.type.rank)
        for place in np.ndindex(array.shape):
            array[place] = index_of(self, views.window(self, x, one, place))
        return array

    @property
    def may_measure(self) -> bool:
        return len(self.scopes) == 1

    def measure(self, x: Value) -> Array:
        """As `read`, with a new dimension for each element that depends on data. See
        `driver/stages.py`."""
        array = self.read(x).astype(object)
        for place in np.ndindex(array.shape):
            if not sym.is_static(value := array[place]):
                if self.known_index(key := ("measured", value)) is None:
                    name = self._namer(key, f"size_{self.span.line if self.span else 0}")
                    size = self.scope.indices[key] = self._new_dim(name)
                    attrs = {"measures": size} if isinstance(size, Var) else {}
                    message = f"the data gives the size {{}}, which `{name}` cannot have"
                    help = "a size from data cannot be negative, or differ from one in `dims`"
                    self.require(sym.equal(value, size), message, value, help=help, **attrs)
                array[place] = self.known_index(key)
        is_plain = all(isinstance(size, int) for size in array.flat)
        self.known[x] = array.astype(x.type.dtype.numpy) if is_plain else array
        return self.known[x]

    def sources(self, x: Value) -> list[Value]:
        """The parameters whose values would let `x` fold, if there are any."""
        found, pending = dict[Value, None](), [x]
        while pending:
            if (value := pending.pop()) not in found and value not in self.known:
                if not is_small(value.type) or (value.node and len(value.node.results) > 1):
                    return []
                found[value] = None
                pending += value.node.inputs if value.node else ()
        return [value for value in found if not value.node]


def uniform_element(array: Array) -> Any:
    """The number or the symbolic integer that each element is, if there is one."""
    if not array.size:
        return 0
    first = array.flat[0]
    if array.dtype != object:
        is_uniform = array.tobytes() == np.asarray(first, array.dtype).tobytes() * array.size
        return first.item() if is_uniform else None
    if not all(x == first for x in array.flat):
        return None
    return (first.top if first.bottom == 1 else None) if isinstance(first, Ratio) else first


def _filled_with(fill: Node) -> Array:
    value = fill.attrs["value"]
    if isinstance(value, sym.Sym):
        return np.array(value, object)
    with np.errstate(all="ignore"):
        return np.array(value, fill.result.type.dtype.numpy)


def _evaluate(node: Node, operands: Sequence[Array]) -> Array | None:
    """None if it has no closed form, or if it fails, which is left to the run."""
    if node.variables and node.op is not generate.IOTA:
        return None
    with (
        np.errstate(all="ignore"),
        contextlib.suppress(ExecutionError, ArithmeticError, ValueError),
    ):
        if not node.variables and all(x.dtype != object for x in operands):
            frozen = [np.broadcast_to(x, x.shape) for x in operands]  # an update writes in place
            return np.asarray(node.op.evaluate(node, frozen, sym.upper_bound)[0])
        if (made := _symbolic(node, operands)) is not None:
            array = np.asarray(made, object)
            is_plain = all(isinstance(x, int | float) for x in array.flat)
            return array.astype(node.result.type.dtype.numpy) if is_plain else array
    return None


def _symbolic(node: Node, operands: Sequence[Array]) -> Any:
    op, dtypes = node.op, [x.type.dtype for x in (node.result, *node.operands)]
    if op is generate.IOTA:
        ramp = range(sym.upper_bound(node.result.type.elements))
        return [node.attrs["start"] + at * node.attrs["step"] for at in ramp]
    if op.is_view or op is join.CONCAT or (op is gather.GATHER and operands[1].dtype != object):
        return op.compute(node, operands, sym.upper_bound)
    if not all(dtype in (*_SIZES, DType.f32) for dtype in dtypes):
        return None
    function: Any
    if DType.f32 in dtypes:
        operands = [np.frompyfunc(Ratio.of, 1, 1)(x) for x in operands]
        casts = {DType.f32: lambda x: x, DType.i32: Ratio.truncated, DType.i64: Ratio.truncated}
        function = casts.get(dtypes[0]) if op is ew.CAST else _ON_RATIOS.get(op)
    elif isinstance(op, reduce.Reduction):
        if op.combine not in _ON_SIZES or operands[0].ndim != 1:
            return None
        return [functools.reduce(_ON_SIZES[op.combine], operands[0].tolist())]
    elif op is ew.CAST and dtypes[0] is DType.bool:
        function = functools.partial(_ON_SIZES[ew.CMP_NE], 0)
    else:
        function = _ON_SIZES.get(op)

    def on_elements(*elements: Any) -> Any:
        return function(*(int(x) if isinstance(x, bool) else x for x in elements))

    return function and np.frompyfunc(on_elements, len(operands), 1)(*operands)
