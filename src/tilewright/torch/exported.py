"""`from_torch`: a whole PyTorch model as one program."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from tilewright.errors import ArgumentError, ProgramError
from tilewright.frontend.dims import DimVar, EntryDims
from tilewright.frontend.imported import Imported
from tilewright.ir import Count, DType, Function, TensorType, Work
from tilewright.ir.work import Precision
from tilewright.sym import Int
from tilewright.torch import collectives
from tilewright.torch.flops import is_ragged, product_flops
from tilewright.torch.functional import functional
from tilewright.torch.opaque import Opaque
from tilewright.torch.rules.table import overloads
from tilewright.torch.small_sizes import first_failure
from tilewright.torch.strides import is_view
from tilewright.torch.translate import Translator, example, tensors_in, tensors_of
from tilewright.torch.types import DTYPES, Declined, SymSizes, dtype_of, span_of

_BYTE_FLOATS = {
    torch.float8_e4m3fn: DType.fp8e4m3,
    torch.float8_e4m3fnuz: DType.fp8e4m3,
    torch.float8_e5m2: DType.fp8e5m2,
    torch.float8_e5m2fnuz: DType.fp8e5m2,
    torch.float8_e8m0fnu: DType.f8e8m0,
}
_MULTIPLIED_AS = DTYPES | _BYTE_FLOATS | {torch.float4_e2m1fn_x2: DType.f4e2m1}
_COPIES = frozenset(overloads("_to_copy clone copy"))
_UNKNOWN_CLASS = (
    "wrap the model in a module that takes and returns tensors, or register the class with "
    "`torch.utils._pytree.register_pytree_node`; a `transformers` model returns no cache if it is "
    "given `use_cache=False`"
)


def export(module: Any, example_inputs: Any, dynamic_shapes: Any) -> TorchProgram:
    if isinstance(module, torch.export.ExportedProgram):
        return TorchProgram("exported", module)
    if not isinstance(module, torch.nn.Module):
        raise ArgumentError(
            f"`from_torch` takes a torch.nn.Module, not a {type(module).__name__}",
            help="wrap a function in a module's `forward`",
        )
    if isinstance(example_inputs, torch.Tensor):
        example_inputs = (example_inputs,)
    is_named = isinstance(example_inputs, Mapping)
    args, keywords = ((), example_inputs) if is_named else (tuple(example_inputs), {})
    name, remedy = type(module).__name__, "make `torch.export.export` accept it with these inputs"
    with torch.no_grad(), _explained(f"PyTorch cannot export `{name}`", remedy):
        exported = torch.export.export(module, args, keywords, dynamic_shapes=dynamic_shapes)
    return TorchProgram(name, exported)


@contextlib.contextmanager
def _explained(problem: str, remedy: str) -> Iterator[None]:
    """Turns PyTorch's errors into the user's."""
    try:
        yield
    except ProgramError:
        raise
    except Exception as error:
        help = _UNKNOWN_CLASS if "pytree" in str(error) else remedy
        raise ProgramError(problem, notes=str(error).strip().splitlines()[:6], help=help) from error


class TorchProgram(Imported):
    """Its parameters are the model's weights, by their names in it, and then its tensor inputs.
    Its results are the tensors of the model's output, and then the new value of each input or
    buffer that the model writes."""

    def __init__(self, name: str, exported: Any) -> None:
        problem = f"PyTorch cannot rewrite `{name}` as a function with no writes in place"
        with _explained(problem, "write only registered buffers, and pass no tensor twice"):
            self.name, self._model = name, functional(exported)
        nodes = filter(collectives.is_collective, self._model.graph.nodes)
        self._groups = {node: collectives.group_of(node) for node in nodes}
        self._names = self._dimension_names()
        self._lowest: dict[str, int] = {}
        self._warnings: list[tuple[str, Any]] = []
        self._find_lowest_sizes(exported.range_constraints)

    @property
    def weights(self) -> dict[str, Any]:
        """The model's own, for `compile` and `interpret`."""
        return dict(self._model.weights)

    def build(self, dims: EntryDims) -> Function:
        def lookup(dim: DimVar) -> Int:
            return dims.lookup(DimVar(dim.name, self._lowest.get(dim.name, dim.lo), dim.hi))

        model = self._model
        translator = _Whole(_AnySizes(lookup, self._names), self._groups)
        for at, (node, name) in enumerate(model.names.items()):
            type, is_weight = translator.sizes.type(example(node)), at < len(model.weights)
            translator.values[node] = translator.parameter(name, type, is_const=is_weight)
        for node in model.graph.nodes:
            if node.op == "call_function" and tensors_in(example(node)):
                translator.translate(node)
        results = [translator.values[x] for x in model.results if x in translator.values]
        return translator.function(
            self.name,
            results,
            returns_tuple=len(results) != 1,
            dims=dims.open,
            warnings=(*self._warnings, *translator.b.warnings),
        )

    def _find_lowest_sizes(self, ranges: Mapping[Any, Any]) -> None:
        """Each dimension goes as low as it was declared to, while the graph holds there."""
        graph = self._model.graph
        lowest: dict[Any, int] = {}
        for symbol, declared in ranges.items():
            name = self._names.get(str(symbol))
            for size in range(1, int(declared.lower) - 1, -1) if name else ():
                low = {other: max(1, n) for other, n in lowest.items()} | {symbol: size}
                node = first_failure(graph, {symbol: size}) or (
                    lowest and first_failure(graph, low)
                )
                if node and size:
                    message = f"`{name}` must be at least 2: PyTorch's trace of this holds no lower"
                    self._warnings.append((message, span_of(node)))
                if node:
                    break
                lowest[symbol] = size
        self._lowest = {self._names[str(symbol)]: size for symbol, size in lowest.items()}

    def _dimension_names(self) -> dict[str, str]:
        """A symbol is called as its `torch.export.Dim` is, or else after an axis that has it."""
        names: dict[str, str] = {}
        for node, name in self._model.names.items():
            for dim, size in enumerate(example(node).shape):
                if isinstance(size, torch.SymInt):
                    env = size.node.shape_env
                    for symbol in size.node.expr.free_symbols:
                        sources = (source.name for source in env.var_to_sources.get(symbol, ()))
                        given = filter(None, map(env.source_name_to_debug_name.get, sources))
                        own = next(filter(str.isidentifier, given), f"{name}_{dim}")
                        names.setdefault(symbol.name, own)
        return names

    def __repr__(self) -> str:
        return f"<program {self.name}, from PyTorch>"


class _AnySizes(SymSizes):
    def type(self, tensor: Any) -> TensorType:
        """A dtype that we lack stands as the unsigned one of its width."""
        if tensor.dtype in DTYPES:
            return super().type(tensor)
        dtype = _BYTE_FLOATS.get(tensor.dtype) or DType[f"u{min(64, tensor.element_size() * 8)}"]
        return TensorType.whole(dtype, [*map(self.size, tensor.shape)])


class _Whole(Translator):
    """Writes an op that it lacks as an opaque one."""

    def __init__(self, sizes: SymSizes, groups: Mapping[Any, collectives.RankGroup]) -> None:
        super().__init__(sizes)
        self.groups = groups
        self.lacking: set[str] = set()

    def take(self, node: Any) -> Any:
        raise Declined("one of its arguments is a number that depends on the data")

    def translate(self, node: Any) -> None:
        if collectives.is_wait(node):
            self.values[node] = self.values[node.args[0]]
            return
        try:
            self.b.span = span_of(node)
            if node.target is not operator.getitem and not is_view(node):
                for tensor in tensors_of(node):
                    dtype_of(tensor.dtype)
            super().translate(node)
        except Declined as reason:
            self._opaque(node, str(reason))

    def _opaque(self, node: Any, reason: str) -> None:
        name, results = str(node.target), example(node)
        try:
            types = tuple(map(self.sizes.type, tensors_in(results)))
            cost, pricing = self._cost(node, types[0])
        except Declined as error:
            raise ProgramError(
                f"`{name}` cannot be analyzed: {error}",
                span=self.b.span,
                help="export the model with fixed sizes and dense tensors",
            ) from None
        if name not in self.lacking:
            self.lacking.add(name)
            self.b.warn(f"`{name}` is priced as {pricing}, and cannot run: {reason}")
        inputs = (self.values[x] for x in node.all_input_nodes if x in self.values)
        made = iter(self.b.emit_all(Opaque(name), *inputs, types=types, cost=cost, reason=reason))
        if isinstance(results, torch.Tensor):
            self.values[node] = next(made)
        else:
            self.values[node] = [next(made) if tensors_in([x]) else None for x in results]

    def _cost(self, node: Any, result: TensorType) -> tuple[Work, str]:
        """What it does beside reading and writing its tensors, and that in words."""
        if group := self.groups.get(node):
            transfer = collectives.transfer(node, group, self.sizes)
            precision = Precision.exact if group.is_known else Precision.estimate
            pricing = f"a collective of {group.size} devices"
            return Work(transfer=transfer, precision=precision), pricing
        if (flops := product_flops(node)) is not None:
            operands = tensors_in([*map(example, node.all_input_nodes)])
            dtype = _MULTIPLIED_AS.get(operands[0].dtype, DType.f32)
            count = Count("matmul", TensorType.whole(dtype, (self.sizes.size(flops),)))
            precision = Precision.upper_bound if is_ragged(node) else Precision.exact
            return Work((count,), precision=precision), f"{dtype} products"
        count = Count("flop", result if result.dtype.is_float else replace(result, dtype=DType.f32))
        if node.target in _COPIES:
            return Work((count,)), "a cast"
        pricing = "one pass over its tensors, as its FLOPs are unknown"
        return Work((count,), precision=Precision.estimate), pricing
