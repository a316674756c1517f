"""`tf`: the ops by name, and the Python builtins that understand traced values."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

from tilewright import sym
from tilewright.errors import ProgramError, nearest
from tilewright.frontend import layouts, operators, placements, ranges
from tilewright.frontend.context import current, is_tracing
from tilewright.frontend.locate import MissingAttribute
from tilewright.frontend.mesh import axes_of
from tilewright.frontend.texts import print_values
from tilewright.frontend.values import (
    Condition,
    Coordinate,
    Index,
    Known,
    Operators,
    Tracer,
    apply,
    computed,
    lift,
    resolved_axis,
    unwrap,
    unwrap_index,
    unwrap_offset,
    wrap,
)
from tilewright.ir import Builder, Value, trees
from tilewright.ops import blocks, specs
from tilewright.ops.catalog import CATALOG


def expose(name: str, op: Callable[..., Any]) -> Callable[..., Any]:
    """`op`, which takes a builder first, as a function that a program can call."""

    def call(*args: Any, **kwargs: Any) -> Any:
        current(f"`tf.{name}`")
        try:
            return apply(op, *args, **kwargs)
        except TypeError:
            _check_signature(name, op, args, kwargs)
            raise

    call.__name__ = call.__qualname__ = name
    call.__doc__ = op.__doc__
    return call


def _check_signature(name: str, op: Callable[..., Any], args: Any, kwargs: Any) -> None:
    params = list(inspect.signature(op).parameters.values())[1:]
    signature = inspect.Signature([p.replace(annotation=p.empty) for p in params])
    try:
        signature.bind_partial(*args, **kwargs)  # names a stray keyword before a missing one
        signature.bind(*args, **kwargs)
    except TypeError as error:
        remedy = f"call it as `tf.{name}{signature}`"
        if name in ("max", "min"):
            remedy += f", or reduce along an axis with `tf.a{name}`"
        raise ProgramError(f"wrong arguments for `tf.{name}`: {error}", help=remedy) from None


def ceildiv(value: Any, by: Any) -> Any:
    """`value / by`, rounded up, on integers, sizes and integer tensors."""
    if is_tracing():
        value, by = lift(value), lift(by)
    if isinstance(value, Tracer) or isinstance(by, Tracer):
        return -(-value // by)
    if not all(isinstance(x, int | sym.Sym | Index) for x in (value, by)) or (
        type(by) is int and by == 0
    ):
        raise ProgramError(
            f"`ceildiv` cannot divide {specs.describe(value)} by {specs.describe(by)}",
            help="give two integers, the second not 0",
        )
    if isinstance(value, Operators) or isinstance(by, Operators):
        return computed(sym.ceildiv(operators.integer_of(value), operators.integer_of(by)))
    return sym.ceildiv(value, by)


def _with_windows(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def windowed(*args: Any, **kwargs: Any) -> Any:
        current("`tf.insert_slice`")
        if "offsets" in kwargs:
            kwargs["offsets"] = trees.map_leaves(unwrap_offset, kwargs["offsets"])
        return call(*args[:2], *trees.map_leaves(unwrap_offset, args[2:]), **kwargs)

    return windowed


def _with_subscript(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def subscripted(*args: Any, **kwargs: Any) -> Any:
        current(f"`tf.{call.__name__}`")
        if "index" in kwargs:
            kwargs["index"] = unwrap_index(kwargs["index"])
        return call(*args[:1], *map(unwrap_index, args[1:2]), *args[2:], **kwargs)

    return subscripted


def _reshard(b: Builder, x: Value, layout: Any = None, storage: Any = None) -> Value:
    """The same value, cut as `layout` says and held in `storage`."""
    if layouts.is_layout(layout):
        shape = blocks.global_type(x.type).shape if isinstance(x, Value) else ()
        layout = placements.placement(layout, shape)
    result: Value = CATALOG["reshard"](b, x, layout, storage)
    return result


def _scan(b: Builder, combine: Any, xs: Any, axis: int = -1, reverse: bool = False) -> Any:
    """Each element of `xs`, a tensor or a tuple of them, combined with all those before it.
    `combine(so_far, next)` must be associative."""

    def traced(earlier: Any, later: Any) -> Any:
        return unwrap(combine(wrap(earlier), wrap(later)))

    return CATALOG["scan"](b, traced if callable(combine) else combine, xs, axis, reverse)


def _mesh_coordinate(mesh: Any, axis: Any) -> Any:
    """This unit's index along an axis of a mesh, by number or by name."""
    if isinstance(axis, str):
        return lift(getattr(mesh, axis))
    axes = axes_of(mesh)
    return Coordinate(resolved_axis(axes[specs.dimension(unwrap(axis), len(axes))]))


def _schedule(*args: Any, **kwargs: Any) -> NoReturn:
    raise ProgramError(
        "TileFoundry's `tf.schedule` is not supported",
        help="write the op itself, such as `tf.matmul`: the compiler chooses the instructions",
    )


_ADAPTED: dict[str, Callable[..., Any]] = {"scan": _scan, "reshard": _reshard}
OPS = {name: expose(name, op) for name, op in (CATALOG | _ADAPTED).items()}
OPS.update({name: _with_subscript(OPS[name]) for name in ("set_at", "add_at")})
OPS.update(insert_slice=_with_windows(OPS["insert_slice"]), tile=ranges.tile, ceildiv=ceildiv)
OPS.update(meshcoord=_mesh_coordinate, schedule=_schedule, print=print_values)


class _Namespace:
    """The ops of the language: `tf.matmul`, `tf.reduce` and the rest."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in OPS:
            near = nearest(name, OPS)
            remedy = f"did you mean `tf.{near}`?" if near else f"the ops are {', '.join(dir(self))}"
            raise MissingAttribute(f"unknown op `tf.{name}`", help=remedy)
        return OPS[name]

    def __dir__(self) -> list[str]:
        return sorted(OPS)

    def __repr__(self) -> str:
        return "tf"


tf = _Namespace()


def _extreme(python: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **options: Any) -> Any:
        items = [*map(lift, args[0] if len(args) == 1 else args)]
        if options or not any(isinstance(item, Operators) for item in items):
            return python(items, **options)
        return functools.reduce(functools.partial(operators.binary, python.__name__), items)

    return call


def _length(value: Any) -> Any:
    return value.shape[0] if isinstance(value, Tracer) and value.ndim else len(value)


def _int(value: Any = 0, *base: Any) -> Any:
    if isinstance(value, Tracer):
        return OPS["cast"](value, "i64")
    if isinstance(value, Index | Known):
        return computed(value.value)
    return Known(value) if isinstance(value, float) else int(value, *base)


def _float(value: Any = 0.0) -> Any:
    is_open = isinstance(value, Operators) and not isinstance(unwrap(value), int)
    return OPS["cast"](value, "f32") if is_open else float(value)


def _bool(value: Any = False) -> Any:
    return Condition(operators.truth(value)) if isinstance(value, Operators) else bool(value)


def _divmod(value: Any, by: Any) -> Any:
    return value // by, value % by


def _is_instance(value: Any, kinds: Any) -> bool:
    """An index is an `int`, whether or not this trace knows its value."""
    example = False if isinstance(value, Condition) else 0
    return isinstance(example if isinstance(value, Index) else value, kinds)


_BUILTINS: dict[int, Callable[..., Any]] = {
    id(range): ranges.make_range,
    id(reversed): ranges.reverse,
    id(min): _extreme(min),
    id(max): _extreme(max),
    id(len): _length,
    id(int): _int,
    id(float): _float,
    id(bool): _bool,
    id(divmod): _divmod,
    id(isinstance): _is_instance,
}


def traced_form(function: Any) -> Any:
    """What a @func calls where it names `function`."""
    return _BUILTINS.get(id(function), function)
