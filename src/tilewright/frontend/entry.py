"""`trace`: a program as one IR function."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright import sym
from tilewright.errors import ArgumentError, ProgramError, Span, choose_from
from tilewright.frontend import calls, limits, methods
from tilewright.frontend.backward import with_backward, with_checks
from tilewright.frontend.context import Context, Tracing, TracingBuilder
from tilewright.frontend.declarations import entry_of
from tilewright.frontend.derived import Derived
from tilewright.frontend.dims import EntryDims
from tilewright.frontend.flow import after_last_trips
from tilewright.frontend.imported import Imported
from tilewright.frontend.inputs import Lengths
from tilewright.frontend.locate import locating, running_span
from tilewright.frontend.mesh import hardware_units
from tilewright.frontend.programs import Func, Method, Program, topologies_of
from tilewright.frontend.scratch import shared_scratch
from tilewright.frontend.values import Tracer, unwrap
from tilewright.ir import Function, Interface, Param, Value, trees
from tilewright.layout import LEVELS, Topology
from tilewright.layout.mesh import Axes
from tilewright.ops import blocks, views
from tilewright.ops.specs import TensorSpec, describe


def trace(
    program: Program, dims: Mapping[str, int] | None = None, axes: Axes | None = None
) -> Function:
    """The IR of a program's entry function. Dimensions that `dims` leaves out stay symbolic.
    Traces that are given the same `axes` share their mesh axes."""
    if isinstance(program, Derived):
        return program.derive(trace(program.original, dims, axes))
    function = program if isinstance(program, Imported) else entry_of(program)
    if dims is not None and not isinstance(dims, Mapping):
        raise ArgumentError(
            f"`dims` must map names to sizes, and is {describe(dims)}", help='write `{"n": 512}`'
        )
    given = {getattr(name, "name", name): size for name, size in (dims or {}).items()}
    result, met = _trace(function, given, {} if axes is None else axes)
    result = with_checks(result)
    for value in (x for x in (*result.body.params, *result.body.results) if x.type.dtype.is_packed):
        raise ProgramError(
            f"`{function.name}` cannot take or return {value.type.dtype}, which no array holds",
            span=value.node.span if value.node else result.span,
            help='pass it two to a byte: `tf.bitcast` goes to and from "u8"',
        )
    if unknown := [name for name in given if name not in met.values]:
        try:  # a size may have folded away the only use of another dimension
            _, every = _trace(function, {}, {})
        except ProgramError:
            every = met
        for name in unknown:
            if name not in every.values:
                raise ArgumentError(
                    f"`{function.name}` has no dimension `{name}`",
                    span=result.span,
                    help=choose_from(name, every.values) if every.values else "its sizes are fixed",
                )
    return result


def _trace(
    function: Func | Imported, given: Mapping[str, int], axes: Axes
) -> tuple[Function, EntryDims]:
    if isinstance(function, Imported):
        dims = EntryDims(given)
        return function.build(dims), dims
    if isinstance(function, Method):
        return methods.inferring(function, functools.partial(_of_method, given, axes))
    return _of_func(function, given, axes)


def _of_func(function: Func, given: Mapping[str, int], axes: Axes) -> tuple[Function, EntryDims]:
    definition = function.definition
    span = definition.span(definition.tree)
    tracing = Tracing(EntryDims(given), calls.call, axes)
    context = Context(tracing, b := TracingBuilder(tracing))
    specs = {name: _spec(function, name) for name in definition.signature.parameters}
    b.span = span
    with context.active(), locating(span):
        for name, spec in specs.items():  # so that dimensions are listed as the signature has them
            with locating(definition.span_of(name)):
                for size in spec.shape:
                    context.resolve(size)
        _declare_units(context, function)
        values = [Value(unwrap(spec).type, name) for name, spec in specs.items()]
        variables = {value.name: Tracer(value) for value in values}
        outcome, declared = calls.run_body(context, function, {**variables})
        params = list(zip(function.params, values, strict=True))
        with locating(definition.span(outcome.statement)):
            traced = _finish(context, function, params, outcome.value, declared)
    traced = with_backward(context, function, variables, traced)
    return replace(traced, dims=tracing.dims.open, choices=tracing.dims.choices), tracing.dims


class _FollowingBuilder(TracingBuilder):
    """Gives each node the line of the user's code that Python is running."""

    _last: Span | None = None

    @property
    def span(self) -> Span | None:
        return running_span(methods.run.__code__) or self._last

    @span.setter
    def span(self, span: Span | None) -> None:
        self._last = span


def _of_method(
    given: Mapping[str, int], axes: Axes, method: Method, lengths: Lengths
) -> tuple[Function, EntryDims]:
    definition = method.definition
    span = definition.span(definition.tree)
    tracing = Tracing(EntryDims(given), calls.call, axes, stack=[method])
    context = Context(tracing, b := _FollowingBuilder(tracing))
    b.span = span
    with context.active(), locating(span):
        _declare_units(context, method)
        run = methods.run(method, lengths)
        params = [
            (Param(value.name, value in run.weights, definition.span_of(name)), value)
            for name, tree in run.arguments.items()
            for value in trees.leaves(tree)
            if value is not None
        ]
        names = trees.map_leaves(lambda value: value and value.name, run.arguments)
        declared = [None] * len(trees.leaves(run.returned))
        return _finish(context, method, params, run.returned, declared, names), tracing.dims


def _declare_units(context: Context, function: Func) -> None:
    context.tracing.declared = {t.level: context.resolve(t.size) for t in topologies_of(function)}


def _finish(
    context: Context,
    function: Func,
    params: Sequence[tuple[Param, Value]],
    returned: Any,
    declared: Sequence[TensorSpec | None],
    names: Mapping[str, Any] | None = None,
) -> Function:
    """`names` has the parameters' names, nested as the caller passes them."""
    b, tracing, definition = context.builder, context.tracing, function.definition
    for param, _ in params:
        if param.name in context.weights:
            raise ProgramError(
                f"`{param.name}` names both an argument of `{function.name}` and a weight",
                span=param.span,
                help="rename the argument",
            )
    params = [*params, *context.weights.values()]
    for param, value in params:
        try:
            limits.check_shape(value.type.shape)
        except ProgramError as error:
            error.span = param.span
            raise
    b.scope.params = tuple(value for _, value in params)
    leaves = zip(trees.leaves(returned), declared, strict=True)
    results = [_result(b, function.name, leaf, spec) for leaf, spec in leaves if leaf is not None]
    if not results:
        raise ProgramError(
            f"`{function.name}` returns {describe(returned)}", help="return at least one tensor"
        )
    units = hardware_units(tracing.declared, tracing.used)
    plain = {param.name: param.name for param, _ in params if param.name not in context.weights}
    body = b.scope.close(results)
    return Function(
        function.name,
        tuple(param for param, _ in params),
        body,
        definition.span(definition.tree),
        returns_tuple=trees.structure(returned) is not None,
        dims=tracing.dims.open,
        choices=tracing.dims.choices,
        topologies=tuple(
            Topology(level, sym.maximum(1, units[level])) for level in LEVELS if level in units
        ),
        warnings=tuple(b.warnings | shared_scratch(body) if units else b.warnings),
        interface=_interface(names or plain, returned),
    )


def _interface(names: Mapping[str, Any], returned: Any) -> Interface | None:
    """None where the caller sees the flat lists of the IR."""
    positions = itertools.count()
    results = trees.map_leaves(lambda leaf: None if leaf is None else next(positions), returned)
    items = results if type(results) in (tuple, list) else [results]
    is_flat = all(type(x) is int for x in items) and all(type(x) is str for x in names.values())
    return None if is_flat else Interface(names, results)


def _spec(function: Func, name: str) -> TensorSpec:
    definition = function.definition
    spec = definition.parameter_types[name]
    param = definition.signature.parameters[name]
    if isinstance(spec, TensorSpec) and param.kind not in (param.VAR_POSITIONAL, param.VAR_KEYWORD):
        return spec
    raise ProgramError(
        f"parameter `{name}` of the entry function `{function.name}` has no tensor type",
        span=definition.span_of(name),
        help="a @func takes no `self`: remove it"
        if name == "self"
        else f'annotate it, as in `{name}: Tensor[(M, N), "f32"]`; a scalar is `Tensor[(), "f32"]`',
    )


def _result(b: TracingBuilder, name: str, item: Any, spec: TensorSpec | None) -> Value:
    if isinstance(item, Tracer) and (axes := blocks.global_type(item.value.type).varies):
        listed = ", ".join(sorted(f"`{axis}`" for axis in axes))
        raise ProgramError(
            f"the result of `{name}` differs from unit to unit along {listed}",
            help="write each unit's part into one gmem tensor with `tf.insert_slice`, or combine "
            "it with a value that is split along that axis; to sum the parts, add them to a gmem "
            "tensor with `tf.add_at`",
        )
    x = blocks.settle(b, unwrap(calls.as_tensor(item, spec, f"the result of `{name}`")))
    x = x if spec and spec.partial else b.finished(x)
    if spec is None:
        extents = [after_last_trips(b.scope.nodes, extent) for extent in x.type.extents]
        if not all(map(sym.is_static, extents)):
            raise ProgramError(
                f"the size of the result of `{name}` depends on data",
                help="write it into a tensor of fixed size, or annotate the size that it must have",
            )
        return views.narrow(b, x, extents)
    wanted = spec.type
    for dim, (size, extent) in enumerate(zip(wanted.extents, x.type.extents, strict=True)):
        b.require(
            sym.equal(size, extent),
            f"axis {dim} of the result of `{name}` has {{}} elements, and its annotation says {{}}",
            extent,
            size,
            help="a slice clips to its tensor: change the annotation, or the slice",
        )
    if wanted.extents == x.type.extents:
        return x
    return views.window(b, x, replace(x.type, shape=wanted.shape, extents=wanted.extents))
