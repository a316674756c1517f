"""Python's operators on traced values. Integers that come from indices stay symbolic."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.frontend.context import current
from tilewright.frontend.layouts import Broadcast, Partial
from tilewright.frontend.mesh import as_axes
from tilewright.frontend.values import (
    Condition,
    Coordinate,
    Index,
    Integer,
    Known,
    Operators,
    TileIndex,
    Tracer,
    apply,
    computed,
    lift,
    position,
    unwrap,
)
from tilewright.ir import DType
from tilewright.ops import blocks, specs
from tilewright.ops import elementwise as ew
from tilewright.ops.catalog import CATALOG
from tilewright.ops.indices import index_of
from tilewright.ops.subscripts import TileWindow
from tilewright.sym import Int

_Rule = Callable[[Any, Any], Int]

_ARITHMETIC: dict[str, _Rule] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": sym.floordiv,
    "mod": sym.mod,
    "min": sym.minimum,
    "max": sym.maximum,
}
_COMPARISONS: dict[str, _Rule] = {
    "eq": sym.equal,
    "ne": lambda a, b: 1 - sym.equal(a, b),
    "lt": sym.less,
    "le": sym.less_equal,
    "gt": lambda a, b: sym.less(b, a),
    "ge": lambda a, b: sym.less_equal(b, a),
}
_LOGIC: dict[str, _Rule] = {"and": sym.minimum, "or": sym.maximum, "xor": _COMPARISONS["ne"]}
_BY_CONSTANT: dict[str, _Rule] = {
    "pow": lambda a, n: sym.product([a] * n),
    "lshift": lambda a, n: a * (1 << n),
    "rshift": lambda a, n: sym.floordiv(a, 1 << n),
}
_TENSOR_OPS = {
    "truediv": "div",
    "floordiv": "floor_div",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    **{name: f"cmp_{name}" for name in _COMPARISONS},
    **{name: f"bitwise_{name}" for name in _LOGIC},
}
_BOOL_OPS = {"and": "logical_and", "or": "logical_or", "xor": "cmp_ne"}
_PYTHON: dict[str, Callable[..., Any]] = {"min": min, "max": max}


def is_integer(value: object) -> bool:
    return isinstance(value, int | Index)


def integer_of(value: Any) -> Int:
    result: Int = value.value if isinstance(value, Index) else int(value)
    return result


def _is_bool(value: object) -> bool:
    return isinstance(value, bool | Condition) or (
        isinstance(value, Tracer) and value.dtype is DType.bool
    )


def binary(name: str, left: Any, right: Any) -> Any:
    """`name` is that of the operator's method, or `min` or `max`."""
    left, right = lift(left), lift(right)
    if not isinstance(left, Tracer) and not isinstance(right, Tracer):
        if name == "matmul":
            return place(left, right)
        if not all(isinstance(x, int | float | Index) for x in (left, right)):
            return NotImplemented
        result = _on_scalars(name, left, right)
        if result is not None:
            return result
    elif name in ("eq", "ne") and (left is None or right is None):
        return NotImplemented
    if name in _BOOL_OPS and _is_bool(left) and _is_bool(right):
        return apply(CATALOG[_BOOL_OPS[name]], left, right)
    return apply(CATALOG[_TENSOR_OPS.get(name, name)], left, right)


def contains(item: Any, items: Any) -> Any:
    """`item in items`. An index is compared with each integer, when the program runs."""
    is_listed = isinstance(items, tuple | list | set | frozenset | dict)
    if not (isinstance(item, Index) and is_listed and all(map(is_integer, items))):
        return item in items
    found: Int = 0
    for other in items:
        found = sym.maximum(found, sym.equal(item.value, integer_of(other)))
    return Condition(found)


def lacks(item: Any, items: Any) -> Any:
    found = contains(item, items)
    return unary("invert", found) if isinstance(found, Condition) else not found


def _on_scalars(name: str, left: Any, right: Any) -> Any:
    """The result, or None where it takes a tensor op to compute it."""
    a, b = (x if isinstance(x, float) else integer_of(x) for x in (left, right))
    if not isinstance(a, float) and not isinstance(b, float):
        if name in _COMPARISONS:
            return Condition(_COMPARISONS[name](a, b))
        if name in _LOGIC and _is_bool(left) and _is_bool(right):
            return Condition(_LOGIC[name](a, b))
        if name in _ARITHMETIC:
            moved = _moved(name, left, right)
            return _derived(_ARITHMETIC[name], left, right) if moved is None else moved
        if name in _BY_CONSTANT and isinstance(b, int) and 0 <= b < 64:
            return _derived(lambda x: _BY_CONSTANT[name](x, b), left)
    if isinstance(a, sym.Sym) or isinstance(b, sym.Sym):
        return None
    try:
        result = (_PYTHON.get(name) or getattr(operator, f"__{name}__"))(a, b)
    except ZeroDivisionError:
        return None
    return Known(result) if type(result) is int else result


def _derived(rule: Callable[..., Int], *operands: Any) -> Any:
    """Applies a rule to integers and their forms. A result from a loop's index is a `position`."""
    values = [*map(integer_of, operands)]
    bounds = [x.bound if isinstance(x, Integer) else None for x in operands]
    forms = [bound.form if bound else value for bound, value in zip(bounds, values, strict=True)]
    value = rule(*values)
    if not all(map(sym.is_static, forms)):
        form = value if forms == values else rule(*forms)
        return position(value) if sym.is_static(form) else computed(value, form)
    added = bounds if rule is operator.add else bounds[:1] if rule is operator.sub else []
    sizes = (x.value if x.minuend is None else x.minuend for x in added if x)
    return computed(value, value, next(sizes, None))


def _moved(name: str, left: Any, right: Any) -> TileIndex | None:
    """A tile shifted or scaled. The sum of two tiles is the inner loop's, clipped to the outer."""
    depths = [x.depth if isinstance(x, TileIndex) else -1 for x in (left, right)]
    if name in ("add", "mul") and depths[0] < depths[1]:
        left, right = right, left
    if not isinstance(left, TileIndex):
        return None
    start, size, limit = left.window.start, left.window.size, left.window.limit
    by, step = integer_of(right), left.step
    if name == "add" and isinstance(right, TileIndex):
        limit = sym.minimum(limit + by, by + right.window.size, right.window.limit)
        moved = TileWindow(start + by, size, limit)
    elif name == "add" or (name == "sub" and not isinstance(right, TileIndex)):
        moved = TileWindow(_ARITHMETIC[name](start, by), size, _ARITHMETIC[name](limit, by))
    elif name == "mul" and sym.is_static(by) and sym.lower_bound(by) >= 0:
        moved, step = TileWindow(start * by, size * by, limit * by), step * by
    else:
        return None
    return TileIndex(moved, left.depth, step=step, is_moved=True)


def place(size: Any, axes: Any) -> Any:
    """`size @ axis`, `size @ (axis, ...)`, or `axis @ Partial()`."""
    axes = as_axes(axes)
    if isinstance(axes, Partial | Broadcast):
        return axes.__rmatmul__(size)
    listed = [lift(axis) for axis in (axes if isinstance(axes, tuple) else (axes,))]
    if not all(isinstance(axis, Coordinate) for axis in listed):
        raise ProgramError(
            f"a size can only be split along mesh axes, not along {specs.describe(axes)}",
            help="write `N @ mesh.axis`, or `N @ (mesh.a, mesh.b)`",
        )
    if isinstance(size, specs.Placed):
        return specs.Placed(size.size, (*size.axes, *(axis.value for axis in listed)))
    return specs.Placed(specs.size(unwrap(size)), tuple(map(unwrap, listed)))


def unary(name: str, x: Any) -> Any:
    if isinstance(x, Tracer):
        if name == "invert":
            name = "logical_not" if _is_bool(x) else "bitwise_not"
        return x if name == "pos" else apply(CATALOG[name], x)
    value = integer_of(x)
    if name == "invert":
        return Condition(1 - value) if _is_bool(x) else _derived(lambda n: -n - 1, x)
    if name == "abs":
        return _derived(lambda n: sym.maximum(n, -n), x)
    return _derived(operator.neg if name == "neg" else operator.pos, x)


def truth(value: Any) -> Int:
    """1 or 0, or an expression that is one of them at run time."""
    value = lift(value)
    if isinstance(value, Tracer):
        b = current().builder
        scalar = blocks.settle(b, unwrap(value))
        if not all(map(scalar.type.is_unit, range(scalar.type.rank))):
            raise ProgramError(
                f"a condition must be one value, not {value!r}",
                help="select per element with `tf.where`, and combine masks with `&`, `|` and `~`",
            )
        return index_of(b, scalar if _is_bool(value) else ew.CMP_NE(b, scalar, 0))
    if isinstance(value, Index):
        unwrap(value)
        return value.value if isinstance(value, Condition) else _COMPARISONS["ne"](value.value, 0)
    return int(bool(value))


def _install(name: str, *, reflects: bool) -> None:
    setattr(Operators, f"__{name}__", lambda self, other: binary(name, self, other))
    if reflects:
        setattr(Operators, f"__r{name}__", lambda self, other: binary(name, other, self))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "matmul", *_LOGIC, *_BY_CONSTANT):
    _install(_name, reflects=True)
for _name in _COMPARISONS:
    _install(_name, reflects=False)
for _name in ("neg", "pos", "abs", "invert"):
    setattr(Operators, f"__{_name}__", lambda self, name=_name: unary(name, self))
