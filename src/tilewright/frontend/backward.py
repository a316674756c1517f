"""Traces the backward that a function names, for the types that the function was traced for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.frontend.alignment import check_alignment
from tilewright.frontend.context import Context, TracingBuilder
from tilewright.frontend.counters import drop_counter_checks
from tilewright.frontend.locate import locating
from tilewright.frontend.mesh import hardware_units
from tilewright.frontend.programs import Func
from tilewright.frontend.values import Tracer, unwrap
from tilewright.ir import Function, Param, Value, trees
from tilewright.ir.builder import Scope
from tilewright.ir.nodes import Backward
from tilewright.ir.types import show_shape
from tilewright.layout import Topology
from tilewright.ops import blocks, views
from tilewright.ops.specs import describe


def with_checks(function: Function) -> Function:
    """Settles the checks that only a whole function can."""
    return check_alignment(drop_counter_checks(function))


def backward_of(context: Context, owner: Func) -> Func | None:
    """A backward may call its own function, which there has none."""
    own, running = owner.own_backward, context.tracing.stack
    return None if own and any(x.definition is own.definition for x in running) else own


def with_backward(
    context: Context, owner: Func, arguments: Mapping[str, Any], function: Function
) -> Function:
    """`function` is the trace of `owner` on `arguments`, in which tensors are `Tracer`s."""
    if (backward := backward_of(context, owner)) is None:
        return function
    tracing, outer, definition = context.tracing, context.builder.scope, backward.definition
    span = definition.span(definition.tree)
    b = TracingBuilder(tracing, context.builder.depth + 1)
    b.scopes, b.span = [Scope((), outer.mesh, outer.control, bound={*outer.bound})], span
    inner = Context(tracing, b, context.dims)
    results = [Value(x.type, "result") for x in function.body.results]
    cotangents = [Value(x.type, "cotangent") for x in results if x.type.dtype.is_float]
    with inner.active():
        own = trees.map_leaves(_fresh, [*arguments.values()])
    tensors = [x.value for x in trees.leaves(own) if isinstance(x, Tracer)]
    count = len(definition.signature.parameters) - len(cotangents) - len(own)
    if count not in (0, len(results)):
        raise ProgramError(
            f"`{backward.name}` cannot be the backward of `{owner.name}`, which has "
            f"{len(cotangents)} float results, {len(own)} arguments and {len(results)} results",
            span=span,
            help="take a cotangent for each float result, then the arguments, and then either all "
            "of the results or none",
        )
    b.scope.params = (*cotangents, *tensors, *results[:count])
    used, tracing.used = tracing.used, {**tracing.used}
    with inner.active(), locating(span):
        made = backward(*map(Tracer, cotangents), *own, *map(Tracer, results[:count]))
        gradients = _gradients(b, backward.name, made, tensors)
        if inner.weights:
            raise ProgramError(
                f"the backward `{backward.name}` uses the weights of a child",
                help=f"pass them as arguments of `{owner.name}`",
            )
    units, tracing.used = hardware_units(tracing.declared, tracing.used), used
    given = [x for x in gradients if x is not None]
    traced = Function(
        backward.name,
        tuple(Param(x.name) for x in b.scope.params),
        b.scope.close(given),
        span,
        topologies=tuple(Topology(level, sym.maximum(1, size)) for level, size in units.items()),
    )
    positions = iter(range(len(given)))
    gives = tuple(None if x is None else next(positions) for x in gradients)
    return replace(function, backward=Backward(with_checks(traced), gives))


def _fresh(leaf: Any) -> Any:
    return Tracer(Value(leaf.value.type, leaf.value.name)) if isinstance(leaf, Tracer) else leaf


def _gradients(b: TracingBuilder, name: str, made: Any, tensors: list[Value]) -> list[Value | None]:
    """One for each tensor among the arguments."""
    floats = [x for x in tensors if x.type.dtype.is_float]
    if len(items := trees.leaves(made)) != len(floats):
        raise ProgramError(
            f"the backward `{name}` gives {len(items)} gradients, "
            f"for {len(floats)} float arguments",
            help="give one for each, in order, with None for one that has no gradient",
        )
    found: dict[Value, Value] = {}
    for x, item in zip(floats, items, strict=True):
        if item is None:
            continue
        own = unwrap(item)
        if isinstance(own, Value) and own.type.extents != x.type.extents:
            own = blocks.settle(b, own)
        is_float = isinstance(own, Value) and own.type.dtype.is_float
        if not is_float or own.type.extents != x.type.extents:
            raise ProgramError(
                f"the backward `{name}` gives {describe(own)} for `{x.name}`",
                help=f"give a float tensor of shape {show_shape(x.type.extents)}",
            )
        found[x] = views.window(b, b.finished(own), x.type)
    return [*map(found.get, tensors)]
