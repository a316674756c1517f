"""An ONNX model as a program."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from tilewright.errors import ProgramError, Span, plural
from tilewright.frontend.dims import DimVar, EntryDims
from tilewright.frontend.imported import Imported, NeedsValues
from tilewright.ir import Function, Param, TensorType, Value
from tilewright.lazy import Array
from tilewright.onnx.byte_products import use_signed_bytes
from tilewright.onnx.folding import FoldingBuilder
from tilewright.onnx.idioms import rewrite_idioms
from tilewright.onnx.model import Constant, Model, Node
from tilewright.onnx.rules import BY_BODY, RULES, Unknown
from tilewright.onnx.rules.attention import CACHES
from tilewright.onnx.storage import require_unchanged
from tilewright.onnx.translate import Translator
from tilewright.runtime import signature
from tilewright.schedule.reshapes import move_reshapes

_DOUBLES = "Tilewright has no f64: this model's doubles are passed, computed and returned as f32"


class OnnxProgram(Imported):
    """Its parameters are the graph's inputs, and then the weights that it reads, which are its
    `constants`. Its results are the graph's outputs, with each tensor of a sequence as one."""

    def __init__(self, model: Model, values: Mapping[str, Array] = {}) -> None:
        self.name, self.files, self.constants = model.path.stem, (*model.files,), {}
        self._model, self._values = model, values
        self._span = Span(str(model.path), 0)
        self._refuse_lacking_ops()

    def given(self, values: Mapping[str, Array]) -> OnnxProgram:
        return OnnxProgram(self._model, {**self._values, **values})

    def build(self, dims: EntryDims) -> Function:
        model, lowest = self._model, dict.fromkeys(self._cache_lengths(), 0)
        require_unchanged(model)
        b = FoldingBuilder(lambda name: dims.lookup(DimVar(name, 0)))
        translator, inputs = Translator(model.functions, b), {}
        for name, (dtype, shape) in model.inputs.items():
            sizes = [
                dims.lookup(DimVar(size, lowest.get(size, 1))) if isinstance(size, str) else size
                for size in shape
            ]
            inputs[name] = Value(TensorType.whole(dtype, sizes), name)
        free = {name: x for name, x in inputs.items() if name not in self._values}
        b.span = self._span
        arguments = [
            free.get(name) or translator.constant(self._checked(x)) for name, x in inputs.items()
        ]
        try:
            results = translator.graph(model.graph, arguments)
        except Unknown as error:
            sources = b.sources(error.value)
            if sources and all(free.get(x.name) is x for x in sources):
                names = [name for name, x in free.items() if x in sources]
                raise NeedsValues(error, names, [*free]) from None
            raise ProgramError(error.message, span=error.span, help=error.help) from None
        results = [x for each in results for x in (each if isinstance(each, list) else [each])]
        if not results or None in results:
            raise ProgramError(
                f"an output of {model.path} is no tensor", help="export the model again"
            )
        b.scope.params = (*free.values(), *(x for x, _ in translator.weights.values()))
        warnings = (*[(_DOUBLES, self._span)] * model.has_doubles, *b.warnings)
        function = Function(
            self.name,
            tuple(Param(x.name, x.name not in free) for x in b.scope.params),
            b.scope.close(results),
            self._span,
            returns_tuple=len(results) != 1,
            dims=dims.open,
            warnings=warnings,
        )
        arrays = {name: array for name, (_, array) in translator.weights.items()}
        function = use_signed_bytes(rewrite_idioms(function), arrays)
        function = _without_unread_weights(move_reshapes(function))
        bound = (param.name for param in function.params if param.is_const)
        self.constants = {**self.constants, **{x: arrays[x] for x in bound}}
        return function

    def _checked(self, x: Value) -> Constant:
        """The value that an input was given."""
        parameter = signature.Parameter(x.name, 0, x.type, False, None, f"argument `{x.name}`")
        array, _ = parameter.view(self._values[x.name])
        signature.dims_from([(parameter, array)])
        return Constant("", x.type.dtype, array.astype(x.type.dtype.numpy))

    def _nodes(self) -> Iterator[Node]:
        """Those of the graph, and of the functions that it calls."""
        graphs, left = [self._model.graph], dict(self._model.functions)
        for graph in graphs:
            for node in graph.walk():
                yield node
                graphs += [left.pop(node.op)] if node.op in left else []

    def _cache_lengths(self) -> Iterator[Any]:
        """The sizes along which an input is extended, as a decoder's cache is. They may be 0."""
        for node in self._nodes():
            axis = node.attrs.get("axis") if node.op == "Concat" else -2
            places = slice(None) if node.op == "Concat" else CACHES.get(node.op, slice(0))
            for name in node.inputs[places] if type(axis) is int else ():
                if name in self._model.inputs:
                    yield from self._model.inputs[name].shape[axis:][:1]

    def _refuse_lacking_ops(self) -> None:
        lacking: dict[str, list[Node]] = {}
        for node in self._nodes():
            if not any(node.op in known for known in (RULES, BY_BODY, self._model.functions)):
                lacking.setdefault(node.op, []).append(node)
            elif node.op == "BitCast" and self._model.has_doubles:
                lacking.setdefault("BitCast of doubles", []).append(node)
        if lacking:
            raise ProgramError(
                f"{self._model.path} has {plural(len(lacking), 'op')} that Tilewright lacks: "
                + ", ".join(sorted(lacking)),
                notes=[
                    f"{op} × {len(nodes)}, first at node {nodes[0].span.line}: {nodes[0].span.text}"
                    for op, nodes in sorted(lacking.items())
                ],
                help="export the model without them, or cut it with `onnx.utils.extract_model`",
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return OnnxProgram, (self._model, self._values)

    def __repr__(self) -> str:
        return f"<program {self.name}, from {self._model.path}>"


def _without_unread_weights(function: Function) -> Function:
    body = function.body
    pairs = zip(function.params, body.params, strict=True)
    kept = {value: param for param, value in pairs if body.use_counts[value] or not param.is_const}
    return replace(function, params=tuple(kept.values()), body=replace(body, params=tuple(kept)))
