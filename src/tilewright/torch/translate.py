"""Writes the nodes of an ATen graph into an IR function."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tilewright import sym
from tilewright.errors import InternalError, ProgramError
from tilewright.ir import Builder, DType, Function, Param, TensorType, Value
from tilewright.ops import derived, views
from tilewright.ops import elementwise as ew
from tilewright.ops.reshape import reshape
from tilewright.schedule.reshapes import move_reshapes
from tilewright.torch.rules import OpCall, Rule, rule_of
from tilewright.torch.types import Declined, SymSizes, span_of

_DESCRIPTIONS = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_SCALARS = {torch.SymInt: DType.i64, torch.SymFloat: DType.f32, torch.SymBool: DType.bool}
_SAME_SIZES = "pass sizes for which the model runs in PyTorch"


def example(node: Any) -> Any:
    """What a node gives: fake tensors, or a number that may be symbolic."""
    return node.meta.get("val")


def tensors_in(value: Any) -> list[Any]:
    values = value if isinstance(value, tuple | list) else [value]
    return [each for each in values if isinstance(each, torch.Tensor)]


def tensors_of(node: Any) -> list[Any]:
    """Those that it gives, and then those that it takes."""
    return [x for each in (node, *node.all_input_nodes) for x in tensors_in(example(each))]


def arguments(node: Any) -> dict[str, Any]:
    """By name, in the order of its op's schema and with the schema's defaults."""
    named = {each.name: each.default_value for each in node.target._schema.arguments}
    return {**named, **dict(zip(named, node.args, strict=False)), **node.kwargs}


def _one_spelling(node: Any) -> dict[Any, list[Any]]:
    """The shapes of its operands, with one expression for sizes that only PyTorch's guards make
    equal, as those of an image before it is halved and after it is doubled."""
    sizes = [n for x in tensors_of(node) for n in x.shape if isinstance(n, torch.SymInt)]
    return {
        x: [next((n for n in sizes if statically_known_true(n == own)), own) for own in value.shape]
        for x in node.all_input_nodes
        if sizes and isinstance(value := example(x), torch.Tensor)
    }


class Translator:
    """A node that it reads and has not been given becomes a parameter."""

    def __init__(self, sizes: SymSizes) -> None:
        self.b, self.sizes = Builder(), sizes
        self.values: dict[Any, Any] = {}
        self.params: list[tuple[Param, Value]] = []
        self.sources: list[Any] = []
        """The node behind each parameter that it added by itself."""

    def parameter(self, name: str, type: TensorType, *, is_const: bool = False) -> Value:
        value = Value(type, name)
        self.params.append((Param(name, is_const), value))
        return value

    def translate(self, node: Any) -> None:
        """Raises `Declined` if it cannot."""
        self.b.span = span_of(node)
        if node.target is operator.getitem:
            self.values[node] = self.values[node.args[0]][node.args[1]]
            return
        rule, results = rule_of(node.target), example(node)
        if rule is None:
            raise Declined("Tilewright has no such op")
        types = tuple(map(self.sizes.type, tensors_in(results)))
        try:
            built = self._build(node, rule, types, {})
        except Declined:
            if not (spellings := _one_spelling(node)):
                raise
            built = self._build(node, rule, types, spellings)
        if isinstance(results, torch.Tensor):
            self.values[node] = self._fit(node, built, types[0])
        else:
            fitted = (x and self._fit(node, x, type) for x, type in zip(built, types, strict=True))
            self.values[node] = [next(fitted) if tensors_in(x) else None for x in results]

    def _build(
        self, node: Any, rule: Rule, types: tuple[TensorType, ...], shapes: Mapping[Any, Any]
    ) -> Any:
        def operand(x: Any) -> Any:
            value = self.operand(x, rule.takes_scalars)
            for dim, size in enumerate(map(self.sizes.size, shapes.get(x, ()))):
                if (own := value.type.shape[dim]) != size:
                    message = f"the sizes {{}} and {{}} must be equal for `{node.target}`"
                    self.b.require(sym.equal(own, size), message, own, size, help=_SAME_SIZES)
                    value = derived.part(self.b, value, dim, 0, size)
            return value

        given = torch.fx.node.map_arg(arguments(node), operand)
        keywords = {each.name for each in node.target._schema.arguments if each.kwarg_only}
        args = [value for name, value in given.items() if name not in keywords]
        options = {name: given[name] for name in keywords - _DESCRIPTIONS}
        try:
            return rule.build(OpCall(self.b, node, types, given), *args, **options)
        except ProgramError as error:
            raise Declined(error.message) from None

    def operand(self, node: Any, may_be_tensor: bool = False) -> Any:
        value = example(node)
        if isinstance(value, float):
            return value
        if not isinstance(value, torch.Tensor):
            try:
                return self.sizes.size(value)
            except Declined:
                if not may_be_tensor or type(value) not in _SCALARS:
                    raise
        if node not in self.values:
            self.values[node] = self.take(node)
            self.sources.append(node)
        return self.values[node]

    def take(self, node: Any) -> Any:
        value = example(node)
        if type(value) in _SCALARS:
            return self.parameter(node.name, TensorType.whole(_SCALARS[type(value)], ()))
        return self.parameter(node.name, self.sizes.type(value))

    def _fit(self, node: Any, x: Value, type: TensorType) -> Value:
        """A result with the type that PyTorch gives it, which may spell a size otherwise."""
        x = ew.as_dtype(self.b, x, type.dtype)
        if x.type.rank != type.rank:
            x = reshape(self.b, x, type.shape)
        for ours, theirs in zip(x.type.extents, type.shape, strict=True):
            if ours != theirs and isinstance(ours, int) and isinstance(theirs, int):
                raise InternalError(f"`{node.target}` gave {x.type} and not {type}")
        x = views.window(self.b, x, type)
        x.name = x.name or node.name
        return x

    def function(self, name: str, results: Sequence[Value], **fields: Any) -> Function:
        self.b.scope.params = tuple(value for _, value in self.params)
        body = self.b.scope.close(results)
        return move_reshapes(Function(name, tuple(p for p, _ in self.params), body, **fields))
