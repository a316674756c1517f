"""Calls between @funcs. A callee is traced once for each set of argument types."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tilewright import sym
from tilewright.errors import ProgramError, TilewrightError
from tilewright.frontend import limits, variants
from tilewright.frontend.backward import backward_of, with_backward
from tilewright.frontend.context import Context, TracingBuilder, current
from tilewright.frontend.expressions import named
from tilewright.frontend.inputs import Inferred
from tilewright.frontend.instances import Instance
from tilewright.frontend.iteration import Executor
from tilewright.frontend.locate import called_from, locating
from tilewright.frontend.programs import Func, topologies_of
from tilewright.frontend.source import ByIdentity, spelt_out
from tilewright.frontend.statements import Returned
from tilewright.frontend.tensor_types import fits, show, solve_dims
from tilewright.frontend.texts import Text
from tilewright.frontend.values import Index, Known, TileIndex, Tracer, lift, unwrap
from tilewright.ir import CALL, DType, Function, Param, TensorType, Value, trees
from tilewright.ir.builder import Scope
from tilewright.ops import blocks
from tilewright.ops.elementwise import adapt, as_dtype
from tilewright.ops.specs import TensorSpec, describe
from tilewright.sym import Int, Var

_MAX_NOTES = 8


class _Callee(NamedTuple):
    function: Function
    returned: Any
    """What it returns, with the tensors of its own body at the leaves."""
    bound: frozenset[Var]
    """The data variables that it binds for its caller."""
    weights: list[tuple[Param, Value]]
    """Its last parameters: the weights of the children that it calls."""


def call(callee: Func, args: Sequence[Any], kwargs: Mapping[str, Any], path: str | None) -> Any:
    """With a `path`, the call goes through the module that is attached there, and leaves out
    that module's weights."""
    context = current()
    b, tracing = context.builder, context.tracing
    if any(callee.definition is active.definition for active in tracing.stack):
        raise ProgramError(
            f"`{callee.name}` calls itself, directly or through other functions",
            help="a @func cannot be recursive: use a loop",
        )
    types = callee.definition.parameter_types
    specs = {name: spec for name, spec in types.items() if isinstance(spec, TensorSpec)}
    implicit = {name for name, spec in specs.items() if spec.is_const and path is not None}
    given = _arguments(callee, args, kwargs, specs, implicit)
    dims = context.dims | _bind_dims(context, callee, given, specs)
    if path is None:
        is_foreign = callee.module and tracing.stack[-1].module is not callee.module
        path = f"{callee.module.name}." if is_foreign and callee.module else ""
    arguments = {
        name: _own_weight(replace(context, dims=dims), callee, path, name)
        if name in implicit
        else given[name]
        for name in types
    }
    leaves = [*map(lift, trees.leaves(arguments))]
    if path and any(isinstance(leaf, Instance) for leaf in leaves):
        raise ProgramError(
            f"a module is passed to `{callee.name}`, which belongs to another",
            help="attach the module to the one that calls it",
        )
    operands = [unwrap(leaf) for leaf in leaves if isinstance(leaf, Tracer)]
    identity = (trees.structure(arguments), *map(_identity, leaves), *dims.items())
    is_conditional = any(scope.is_conditional for scope in b.scopes)
    has_backward = bool(backward_of(context, callee))
    key = (callee, identity, b.scope.mesh, b.scope.control, is_conditional, has_backward)
    traced: _Callee | None = tracing.callees.get(key)
    if traced is None:
        tracing.traces[callee.definition] += 1
        counts = [tracing.traces[each.definition] for each in (*tracing.stack, callee)]
        limits.check_traces(callee.name, counts)
        inner = TracingBuilder(tracing, b.depth + 1)
        inner.warnings = b.warnings
        inner.scopes = [Scope((), b.scope.mesh, b.scope.control, is_conditional=is_conditional)]
        inner.scope.bound.update(*(scope.bound for scope in b.scopes))
        try:
            traced = _specialise(Context(tracing, inner, dims), callee, arguments, specs)
        except TilewrightError as error:
            if error.span and (span := b.span):
                del error.notes[_MAX_NOTES - 1 :]  # the innermost calls stay, and the outermost
                error.notes.append(called_from(span))
            raise
        if not traced.bound:
            tracing.callees[key] = traced
    b.scope.bound |= traced.bound
    operands += [
        context.weight(replace(param, name=path + param.name), value.type)
        for param, value in traced.weights
    ]
    gives = [result.type for result in traced.function.body.results]
    node = b.append(CALL, operands, {"callee": traced.function}, gives)
    scope = f"{path}{callee.name}".removesuffix(".forward")
    node.span, results = node.span and node.span._replace(scope=scope), iter(node.results)
    return trees.map_leaves(
        lambda leaf: Tracer(next(results)) if isinstance(leaf, Tracer) else leaf, traced.returned
    )


def _own_weight(context: Context, callee: Func, path: str, name: str) -> Tracer:
    with context.active():
        type: TensorType = unwrap(callee.definition.parameter_types[name]).type
    if not all(map(sym.is_static, type.extents)):
        raise ProgramError(
            f"the shape of the weight `{path}{name}` would change from call to call",
            help="give the weight a size that no clipped tile determines",
        )
    param = Param(path + name, True, callee.definition.span_of(name))
    return Tracer(context.weight(param, type))


def _identity(leaf: Any) -> Any:
    if isinstance(leaf, Tracer):
        return leaf.value.type
    if isinstance(leaf, Index | Known):
        unwrap(leaf)
        return type(leaf), (leaf.window, leaf.step) if isinstance(leaf, TileIndex) else leaf.bound
    return (type(leaf), repr(leaf)) if isinstance(leaf, int | float | str) else ByIdentity(leaf)


def _arguments(
    callee: Func,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    specs: Mapping[str, TensorSpec],
    implicit: Collection[str],
) -> dict[str, Any]:
    """The arguments by name, but for the weights that are `implicit`."""
    signature = callee.definition.signature
    if implicit:
        kept = [param for name, param in signature.parameters.items() if name not in implicit]
        signature = signature.replace(parameters=kept)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ProgramError(
            f"wrong arguments for `{callee.name}`: {error}",
            notes=["a call through a child or `self` leaves out the weights"] * bool(implicit),
            help=f"call it as `{callee.name}({', '.join(signature.parameters)})`",
        ) from None
    bound.apply_defaults()
    return {
        name: as_tensor(value, specs[name], f"argument `{name}` of `{callee.name}`")
        if name in specs
        else value
        for name, value in bound.arguments.items()
    }


def as_tensor(value: Any, spec: TensorSpec | None, what: str) -> Tracer:
    """A tensor as it is, and a number as a scalar of the annotated dtype."""
    value = lift(value)
    if spec and isinstance(value, Inferred) and value.tensor is None:
        value.becomes(spec)
    if not isinstance(value, Tracer | Index | int | float):
        raise ProgramError(
            f"{what} must be a tensor, not {describe(value)}",
            help="pass arrays in as parameters of the entry function",
        )
    return Tracer(adapt(current().builder, unwrap(value), spec.dtype if spec else None))


def _bind_dims(
    context: Context, callee: Func, arguments: Mapping[str, Any], specs: Mapping[str, TensorSpec]
) -> dict[str, Int]:
    """Binds the callee's DimVars to the extents of its arguments, and checks those."""
    specs = {name: spec for name, spec in specs.items() if name in arguments}
    types = {name: blocks.global_type(arguments[name].value.type) for name in specs}
    found = solve_dims([(specs[name], types[name]) for name in specs])
    dims = {name: size for name, (_, size) in found.items()}
    inside = replace(context, dims=context.dims | dims)
    for name, spec in specs.items():
        wanted = replace(spec, shape=tuple(map(inside.resolve, spec.shape)))
        if not fits(wanted, types[name]):
            raise ProgramError(
                f"argument `{name}` of `{callee.name}` must be {wanted}, not {show(types[name])}",
                help="cast, slice or reshape it, or change the annotation",
            )
    for dim, size in found.values():
        label = dim.name.replace("{", "{{").replace("}", "}}")
        context.builder.require(
            sym.minimum(sym.less_equal(dim.lo, size), sym.less_equal(size, dim.hi)),
            f"`{callee.name}` is called with {label}={{}}, outside {dim.lo} to {dim.hi}",
            size,
            help="widen the DimVar",
        )
    return dims


def _specialise(
    context: Context, callee: Func, arguments: Mapping[str, Any], specs: Mapping[str, TensorSpec]
) -> _Callee:
    definition, scope = callee.definition, context.builder.scope
    known = frozenset(scope.bound)
    params: list[Param] = []

    def inside(name: str, leaf: Any) -> Any:
        if not isinstance(leaf, Tracer):
            return str(leaf) if isinstance(leaf, Text) else named(leaf, name)
        is_const = name in specs and specs[name].is_const
        params.append(Param(name, is_const, definition.span_of(name)))
        scope.params += (Value(leaf.value.type, name),)
        return Tracer(scope.params[-1])

    with context.active():
        context.units = {t.level: t.size for t in topologies_of(callee)}
        variables = {
            name: trees.rebuild(tree, [inside(name, leaf) for leaf in trees.leaves(tree)])
            for name, tree in arguments.items()
        }
        given = {**variables}
        outcome, _ = run_body(context, callee, variables)
        results = [unwrap(leaf) for leaf in trees.leaves(outcome.value) if isinstance(leaf, Tracer)]
    weights = list(context.weights.values())
    scope.params += tuple(value for _, value in weights)
    function = Function(
        callee.name,
        (*params, *(param for param, _ in weights)),
        scope.close(results),
        definition.span(definition.tree),
        returns_tuple=isinstance(outcome.value, tuple | list),
    )
    function = with_backward(context, callee, given, function)
    return _Callee(function, outcome.value, frozenset(scope.bound) - known, weights)


def run_body(
    context: Context, function: Func, variables: dict[str, Any]
) -> tuple[Returned, list[TensorSpec | None]]:
    """What a function returns, checked against its annotation; and that annotation by leaf."""
    definition = function.definition
    declared = spelt_out(definition.return_type)
    context.tracing.stack.append(function)
    try:
        span = context.builder.span = definition.span(definition.tree)
        if function.variants:
            with locating(span):
                value = variants.dispatch(
                    context, function, lambda each: run_body(context, each, {**variables})[0].value
                )
            outcome = Returned(value, definition.tree)
        else:
            outcome = Executor(context, function, variables).run()
    finally:
        context.tracing.stack.pop()
    span = context.builder.span = definition.span(outcome.statement)
    specs: list[TensorSpec | None] = []
    with locating(span):
        value = _checked(function.name, outcome.value, declared, specs)
    return outcome._replace(value=value), specs


def _checked(name: str, value: Any, declared: Any, specs: list[TensorSpec | None]) -> Any:
    count = len(value) if isinstance(value, tuple | list) else None
    expected = len(declared) if isinstance(declared, tuple) else None
    if not isinstance(declared, TensorSpec | tuple):
        specs += [None] * len(trees.leaves(value))
        return value
    if count != expected:
        got, wanted = ("one value" if n is None else f"a tuple of {n}" for n in (count, expected))
        raise ProgramError(
            f"`{name}` returns {got}, and its annotation says {wanted}",
            help="make the two agree, or leave the annotation out",
        )
    if isinstance(declared, tuple):
        items = [_checked(name, *pair, specs) for pair in zip(value, declared, strict=True)]
        return getattr(value, "_make", type(value))(items)
    spec = unwrap(declared)
    tensor = as_tensor(value, spec, f"the result of `{name}`")
    if spec.dtype is DType.f32 and tensor.dtype.is_float and tensor.dtype.bits < 32:  # it is exact
        tensor = Tracer(as_dtype(current().builder, unwrap(tensor), spec.dtype))
    whole = blocks.global_type(tensor.value.type)
    if not fits(spec, whole):
        raise ProgramError(
            f"`{name}` returns {show(whole)}, and its annotation says {spec}",
            help="cast or reshape the result, or change the annotation",
        )
    specs.append(spec)
    return tensor
