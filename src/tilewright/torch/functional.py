"""An exported model as a functional graph of the ops that have rules.

PyTorch decomposes a model by tracing it again, with its attributes and the classes of its inputs
and outputs. That fails on much that it exports, such as a tensor with two names. So it is given the
graph alone, as a function of a flat list of tensors.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import ExportGraphSignature, InputKind, InputSpec, OutputKind
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_structure

from tilewright.errors import ProgramError
from tilewright.torch.decompose import decompositions
from tilewright.torch.rules import RULES
from tilewright.torch.translate import example

_aten = torch.ops.aten
_STATE = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


class Functional(NamedTuple):
    graph: Any
    names: dict[Any, str]
    """Of the placeholders of tensors: the weights that are read, and then the inputs."""
    weights: dict[str, Any]
    results: list[Any]
    """The model's, and then the new value of each tensor that it writes."""
    written: dict[str, Any]
    """The weights among those."""


class _Alias(NamedTuple):
    """A weight as a view of another."""

    owner: str
    steps: list[tuple[Any, ...]]
    """Each is a view op, and its arguments after the first."""


def functional(exported: Any) -> Functional:
    result = _decomposed(exported, {})
    aliases = _aliases(result)
    return _decomposed(exported, aliases) if aliases else result


def _aliases(model: Functional) -> dict[str, _Alias]:
    """Of the weights that share elements with a written one, one must hold the others."""
    aliases: dict[str, _Alias] = {}
    weights = model.weights | model.written
    for name, written in model.written.items():
        sharing = {other: x for other, x in weights.items() if _overlap(x, written)}
        if len(sharing) < 2:
            continue
        owner = max(sharing, key=lambda other: sharing[other].numel())
        for other in sharing.keys() - {owner}:
            steps = _view_steps(sharing[owner], sharing[other])
            if steps is None:
                raise ProgramError(
                    f"the model writes `{name}`, and `{other}` shares memory with `{owner}` "
                    "without being a plain slice of it",
                    help="register the whole tensor as one buffer, and take its views in `forward`",
                )
            aliases[other] = _Alias(owner, steps)
    return aliases


def _overlap(first: Any, second: Any) -> bool:
    if first.untyped_storage()._cdata != second.untyped_storage()._cdata:
        return False
    return bool(torch._C._dynamo.guards.compute_overlapping_tensors([first, second], False))


def _view_steps(whole: Any, part: Any) -> list[tuple[Any, ...]] | None:
    """Cuts each axis of `part`, from the outermost, out of a row of the one before."""
    if len({(x.dtype, x.shape, x.stride(), x.storage_offset()) for x in (whole, part)}) == 1:
        return []
    dims = sorted((d for d in range(part.ndim) if part.size(d) > 1), key=part.stride, reverse=True)
    start, row = part.storage_offset() - whole.storage_offset(), whole.numel()
    steps: list[tuple[Any, ...]] = [(_aten.view.default, [row])]
    for dim in dims:
        size, stride = part.size(dim), part.stride(dim)
        begin = min(start, row - size * stride)
        if begin < 0:
            return None
        steps.append((_aten.slice.Tensor, -1, begin, begin + size * stride))
        steps.append((_aten.unflatten.int, -1, [size, stride]))
        start, row = start - begin, stride
    if not (0 <= start < row and whole.is_contiguous() and whole.dtype is part.dtype):
        return None
    steps += [
        (_aten.select.int, -1, start),
        (_aten.permute.default, [*map(dims.index, sorted(dims))]),
    ]
    return [*steps, (_aten.view.default, [*part.shape])]


def _decomposed(exported: Any, aliases: Mapping[str, _Alias]) -> Functional:
    flat = _flattened(exported, aliases)
    table = {**torch.export.default_decompositions(), **decompositions()}
    with torch.no_grad():
        done = flat.run_decompositions({op: table[op] for op in table if op not in RULES})
    stored = {**exported.state_dict, **exported.constants, **done.state_dict, **done.constants}
    outputs = zip(done.graph.output_node().args[0], done.graph_signature.output_specs, strict=True)
    ordered = sorted(outputs, key=lambda pair: pair[1].kind is not OutputKind.USER_OUTPUT)
    targets = {spec.target for _, spec in ordered}
    given, lifted, final = (x.graph_signature.input_specs for x in (exported, flat, done))
    pairs = zip(given, lifted, strict=True)
    originals = (old for old, new in pairs if new.kind is InputKind.USER_INPUT)
    model = Functional(done.graph, {}, {}, [node for node, _ in ordered], {})
    for node, new in zip(done.graph.find_nodes(op="placeholder"), final, strict=True):
        spec = next(originals) if new.kind is InputKind.USER_INPUT else new
        if spec.kind in _STATE and node.name in targets:
            model.written[spec.target] = stored[spec.target]
        if spec.kind in _STATE and node.users:
            model.names[node], model.weights[spec.target] = spec.target, stored[spec.target]
        elif spec.kind is InputKind.USER_INPUT and isinstance(example(node), torch.Tensor):
            model.names[node] = spec.arg.name
    return model


def _flattened(exported: Any, aliases: Mapping[str, _Alias]) -> Any:
    """Its weights become inputs that share no memory, but for those that PyTorch unwraps."""
    graph, inputs = copy.deepcopy(exported.graph), [*exported.graph_signature.input_specs]
    for node, original in zip(graph.nodes, exported.graph.nodes, strict=True):
        node.name = original.name  # a copy renames `input`, which the signature mentions
    nodes = graph.find_nodes(op="placeholder")
    lifted = {}
    for at, (node, spec) in enumerate(zip(nodes, inputs, strict=True)):
        if spec.kind in _STATE and not is_traceable_wrapper_subclass(value := example(node)):
            node.meta["val"] = value.new_empty_strided(value.shape, value.stride())
            inputs[at], lifted[spec.target] = InputSpec(InputKind.USER_INPUT, spec.arg, None), node
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for name, (owner, steps) in aliases.items():
            view = lifted[owner]
            for op, *args in steps:
                value, view = op(example(view), *args), graph.call_function(op, (view, *args))
                view.meta["val"] = value
            lifted[name].replace_all_uses_with(view)
    outputs = [
        replace(spec, kind=OutputKind.USER_INPUT_MUTATION, target=lifted[spec.target].name)
        if spec.target in lifted
        else spec
        for spec in exported.graph_signature.output_specs
    ]
    signature = ExportGraphSignature(inputs, outputs)
    takes, gives = ((0,) * len(x) for x in (signature.user_inputs, signature.user_outputs))
    call = ModuleCallSignature([], [], tree_structure((takes, {})), tree_structure(gives))
    state, constants = (
        {name: x for name, x in tensors.items() if name not in lifted}
        for tensors in (exported.state_dict, exported.constants)
    )
    calls = [ModuleCallEntry("", call)]
    root, ranges = exported.graph_module, exported.range_constraints
    return ExportedProgram(
        root,
        graph,
        signature,
        state,
        ranges,
        calls,
        constants=constants,
        verifiers=exported.verifiers,
    )
