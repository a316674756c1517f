"""From a function to the one that gives its gradients."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from tilewright.autodiff.activity import Activity, active_values
from tilewright.autodiff.algebra import GradientBuilder, cast, cotangent_type, off_chip
from tilewright.autodiff.cotangents import Cotangents
from tilewright.autodiff.hoisting import ViewHoister
from tilewright.autodiff.meshes import MeshOpener, close_meshes
from tilewright.autodiff.overwrites import first_writes
from tilewright.autodiff.picks import pick_from_rows
from tilewright.autodiff.reverse import sweep
from tilewright.autodiff.rules import rule_of
from tilewright.autodiff.shifts import idle_maxima
from tilewright.ir import CALL, Builder, Function, Node, Region, Storage, Value
from tilewright.ir.rewrite import Rewriter
from tilewright.layout import Layout
from tilewright.ops.composite import Composite
from tilewright.ops.gather import GATHER
from tilewright.ops.generate import fill
from tilewright.ops.reshard import RESHARD
from tilewright.ops.stop_gradient import STOP_GRADIENT
from tilewright.schedule.inline import inline_except
from tilewright.schedule.prune import prune


def differentiate(
    function: Function, wrt: Sequence[int], seeded: Sequence[int] | None, *, value: bool
) -> Region:
    """The body of the gradient by the parameters at `wrt`. After the function's parameters, it
    takes a cotangent for each result at `seeded`; with None, that of the first result is 1. It
    gives the gradients, after the function's results if `value` is set."""
    opener = MeshOpener()
    flat = opener.run(inline_except(_as_call(function), lambda callee: bool(callee.backward)))

    def ends(body: Region) -> tuple[list[Value], list[Value]]:
        return [body.params[at] for at in wrt], [body.results[at] for at in seeded or (0,)]

    body = ViewHoister().run(_Expander(active_values(flat.body, *ends(flat.body))).run(flat)).body
    params, results = ends(body)
    idle = idle_maxima(body, active_values(body, params, results), results)
    active = active_values(body, params, results, idle)
    ct = Cotangents(b := GradientBuilder(), body, Activity(active, first_writes(body, active)))
    b.span = function.span
    types = [replace(cotangent_type(x.type), dtype=x.type.dtype) for x in results]
    seeds = [*map(Value, types)] if seeded else [fill(b, cotangent_type(types[0]), 1)]
    for result, seed in zip(results, seeds, strict=True):
        ct.add(result, seed)
    forward = sweep(ct)
    gradients = []
    for at, param in zip(wrt, params, strict=True):
        b.span = function.params[at].span or function.span
        gradients.append(_placed_as(b, cast(b, ct.total(param), param.type.dtype), param))
        gradients[-1].name = gradients[-1].name or f"d_{param.name}"
    whole = Region(
        (*body.params, *(seeds if seeded else ())),
        (*forward, *b.scope.nodes),
        (*(body.results if value else ()), *gradients),
    )
    return close_meshes(prune(replace(flat, body=whole)), opener.paths).body


def _as_call(function: Function) -> Function:
    """A function with a backward of its own is differentiated as a call of it is."""
    if function.backward is None:
        return function
    params = tuple(Value(x.type, x.name) for x in function.body.params)
    types = [x.type for x in function.body.results]
    call = Node(CALL, params, {"callee": function}, types, (), function.span)
    return replace(function, body=Region(params, (call,), call.results), backward=None)


def _placed_as(b: Builder, gradient: Value, param: Value) -> Value:
    """Devices hold a gradient as they hold its argument, with any partial sum finished."""
    layout, wanted = gradient.type.layout, param.type.layout.splits
    is_resharded = gradient.node is not None and gradient.node.op is RESHARD and not wanted
    if not layout.partial and (is_resharded or layout.splits == wanted):
        return gradient
    return b.emit(RESHARD, gradient, shape=param.type.shape, splits=wanted, storage=Storage.gmem)


class _Expander(Rewriter):
    """Expands the composites that have a gradient and no rule."""

    def __init__(self, active: Collection[Value]) -> None:
        super().__init__()
        self.b = GradientBuilder()
        self.active = {*active}

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        op = node.op
        if op is GATHER and not node.axes and (picked := pick_from_rows(self.b, *operands)):
            return [picked]
        has_rule = rule_of(op) or op is STOP_GRADIENT
        if not isinstance(op, Composite) or has_rule or self.active.isdisjoint(node.results):
            return super().rewrite(node, operands)
        b = GradientBuilder()
        b.span = node.span
        types = (replace(x.type, layout=Layout()) for x in operands)
        params = [Value(off_chip(type, node.axes)) for type in types]
        with b.region(params, control=node.axes) as scope:
            parts = scope.close(op.expand(b, params, node.attrs))
        self.active.update(x for part in parts.walk() for x in part.results)
        return self.splice(parts, operands)
