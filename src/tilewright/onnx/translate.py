"""Writes the nodes of an ONNX graph into an IR function."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.errors import ProgramError
from tilewright.ir import DType, TensorType, Value
from tilewright.onnx.folding import SMALL, FoldingBuilder, uniform_element
from tilewright.onnx.model import Constant, Graph, Input, Node, Reference
from tilewright.onnx.rules import RULES, Call
from tilewright.onnx.storage import definition_of
from tilewright.ops import bits, derived, generate, join
from tilewright.ops.reshape import reshape

_MOST_NESTED_CALLS = 64
_MALFORMED = "run `onnx.checker.check_model` on the file, and export it again"


class Translator:
    def __init__(self, functions: Mapping[str, Graph], b: FoldingBuilder) -> None:
        self.b, self._functions = b, functions
        self.weights: dict[str, tuple[Value, Any]] = {}
        """By name, each parameter that stands for a constant, and its array."""
        self._names: ChainMap[str, Any] = ChainMap()
        self._attrs: Mapping[str, Any] = {}
        """Those of the present call of a function."""
        self._callers: list[Node] = []

    def graph(self, graph: Graph, inputs: Sequence[Any]) -> list[Any]:
        """Its outputs. It sees the names of the graphs around it."""
        outer, span = self._names, self.b.span
        if len(inputs) > len(graph.inputs):
            raise ProgramError(
                f"a graph takes {len(graph.inputs)} inputs, and gets {len(inputs)}", help=_MALFORMED
            )
        given = dict.fromkeys(graph.inputs) | dict(zip(graph.inputs, inputs, strict=False))
        self._names = outer.new_child({**graph.constants, **given, "": None})
        try:
            for node in graph.nodes:
                self._visit(node, graph.opset)
            self.b.span = span
            return [*map(self._lookup, graph.outputs)]
        finally:
            self._names, self.b.span = outer, span

    def _visit(self, node: Node, opset: int) -> None:
        # A function's nodes are at the place of its call.
        place = self._callers[0] if self._callers else node
        self.b.span = place.span
        attrs = {
            name: self._attrs[value.name] if isinstance(value, Reference) else value
            for name, value in node.attrs.items()
            if not isinstance(value, Reference) or value.name in self._attrs
        }
        try:
            if node.op == "Constant" and isinstance(attrs.get("value"), Constant):
                made: Sequence[Any] = [attrs["value"]]
            else:
                inputs = [*map(self._lookup, node.inputs)]
                made = self._apply(node._replace(attrs=attrs), inputs, opset)
            if any(node.outputs[len(made) :]):
                raise ValueError(f"it has only {len(made)} outputs")
        except ProgramError as error:
            error.span = error.span or place.span
            raise
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise ProgramError(
                f"Tilewright's `{node.op}` does not take these inputs and attributes",
                span=place.span,
                notes=[str(error)],
                help=_MALFORMED,
            ) from error
        for name, value in zip(node.outputs, made, strict=False):
            if isinstance(value, Value) and value.node:
                value.name = value.name or place.label
            if name:
                self._names[name] = value

    def _apply(self, node: Node, inputs: Sequence[Any], opset: int) -> Sequence[Any]:
        if node.op in self._functions:
            return self._call(self._functions[node.op], node, inputs)
        if node.op not in RULES:
            types, wanted = [x and _described(x) for x in inputs], [*map(bool, node.outputs)]
            return self._call(
                definition_of(node.op, opset, node.attrs, types, wanted), node, inputs
            )

        def apply(op: str, *operands: Any, results: int = 1, **attrs: Any) -> Any:
            other = node._replace(op=op, outputs=("y",) * results, attrs=attrs)
            made = self._apply(other, operands, opset)
            return made[0] if results == 1 else made

        cx = Call(self.b, node.op, opset, node.outputs, self.graph, apply)
        made = RULES[node.op](cx, *inputs, **node.attrs)
        results = made if type(made) is tuple else (made,)
        return [self.constant(x) if isinstance(x, Constant) else x for x in results]

    def _call(self, function: Graph, node: Node, inputs: Sequence[Any]) -> list[Any]:
        if len(self._callers) > _MOST_NESTED_CALLS:
            raise ProgramError(f"the function `{node.op}` calls itself", help=_MALFORMED)
        outer = self._names, self._attrs
        self._names, self._attrs = ChainMap(), {**function.defaults, **node.attrs}
        self._callers.append(node)
        try:
            pairs = zip(function.outputs, node.outputs, strict=False)
            wanted = tuple(own if name else "" for own, name in pairs)
            return self.graph(function._replace(outputs=wanted), inputs)
        finally:
            self._names, self._attrs = outer
            self._callers.pop()

    def _lookup(self, name: str) -> Any:
        if name not in self._names:
            raise ProgramError(f"no earlier node gives `{name}`", span=self.b.span, help=_MALFORMED)
        found = self._names[name]
        return self.constant(found) if isinstance(found, Constant) else found

    def constant(self, constant: Constant) -> Value:
        """A fill if it can be one, and else a weight."""
        name, dtype, array = constant
        type = TensorType.whole(dtype, array.shape)
        if dtype.is_packed or (dtype.bits == 4 and name):
            return self._nibbles(constant)
        may_be_fill = array.size <= 1 or dtype is DType.bool or dtype.bits == 64 or not name
        may_be_fill |= dtype.is_integer and array.ndim == 1  # as zero points often are
        if may_be_fill and (element := uniform_element(array)) is not None:
            return generate.fill(self.b, type, element)
        if not name and array.size <= SMALL:
            parts = [generate.full(self.b, (1,), x.item(), dtype) for x in array.flat]
            return reshape(self.b, join.concat(self.b, parts), array.shape)
        if name not in self.weights:
            self.weights[name] = Value(type, name), array
            self.b.known[self.weights[name][0]] = array
        return self.weights[name][0]

    def _nibbles(self, constant: Constant) -> Value:
        """A weight of 4 bits is bound two to a byte, with its rows of even length."""
        name, dtype, array = constant
        rows = np.atleast_1d(array).view(np.uint8) & 15
        even = np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, rows.shape[-1] % 2)])
        packed = self.constant(Constant(name, DType.u8, even[..., ::2] | even[..., 1::2] << 4))
        x = derived.part(
            self.b, bits.retyped(self.b, packed, dtype), rows.ndim - 1, 0, rows.shape[-1]
        )
        return x if array.ndim else reshape(self.b, x, ())


def _described(x: Value) -> Input:
    return Input(x.type.dtype, tuple(n if isinstance(n, int) else str(n) for n in x.type.shape))
