"""What a program's variables hold while it is traced, and conversions to and from IR values.

These objects have Python's operators, so a plain function that a @func calls is traced too.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from tilewright import sym
from tilewright.errors import ProgramError, nearest
from tilewright.frontend.context import current
from tilewright.frontend.locate import MissingAttribute
from tilewright.ir import DType, Value, trees
from tilewright.layout import MeshAxis, Split
from tilewright.ops import assignment, blocks, slicing, specs
from tilewright.ops.catalog import CATALOG
from tilewright.ops.specs import Computed, Placed, Predicate, TensorSpec
from tilewright.ops.subscripts import Bound, TileWindow
from tilewright.sym import Int, Sym, Var, VarKind


class Operators:
    """A value that has Python's operators, which `operators.py` installs."""

    __array_ufunc__ = None  # so that a NumPy scalar on the left gives way


class Tracer(Operators):
    """Stands for a tensor during a trace: its IR value, and the scope in which it may be used."""

    def __init__(self, value: Value) -> None:
        self.value = value
        self.scope = current().builder.scope

    @property
    def shape(self) -> tuple[Any, ...]:
        """The valid extents."""
        return tuple(map(computed, blocks.global_type(self.value.type).extents))

    @property
    def dtype(self) -> DType:
        return self.value.type.dtype

    @property
    def ndim(self) -> int:
        return self.value.type.rank

    @property
    def T(self) -> Any:
        return apply(CATALOG["transpose"], self)

    def __getattr__(self, name: str) -> NoReturn:
        raise no_attribute(name)

    def __getitem__(self, index: Any) -> Any:
        return wrap(slicing.subscript(current().builder, unwrap(self), unwrap_index(index)))

    def assigned(self, index: Any, value: Any) -> Any:
        """The tensor after `self[index] = value`."""
        b = current().builder
        return wrap(assignment.write(b, unwrap(self), unwrap_index(index), unwrap(value)))

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise ProgramError(
            "a plain Python function cannot assign to part of a tensor",
            help="make it a @func, or return `tf.insert_slice(x, update, offsets)`",
        )

    def __bool__(self) -> NoReturn:
        raise ProgramError(
            "a tensor is only known at run time, so Python cannot branch on it here",
            help="test it with an `if` statement in a @func, or select with `tf.where`",
        )

    def __iter__(self) -> NoReturn:
        raise ProgramError(
            "a tensor cannot be iterated or unpacked",
            help="write `for i in range(x.shape[0]):` and read `x[i]`",
        )

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ProgramError(
            f"{self!r} is only known at run time, so Python cannot compute with it",
            help="use the operators and the `tf` ops, such as `tf.exp(x)`",
        )

    __array__ = __float__ = __index__ = _refuse

    def __repr__(self) -> str:
        return specs.describe(self.value)


def no_attribute(name: str) -> MissingAttribute:
    op = nearest("cast" if name in ("to", "astype", "float") else name, CATALOG)
    return MissingAttribute(
        f"a tensor has no attribute `{name}`",
        help=f"write `tf.{op}(x, ...)`" if op else "it has `shape`, `dtype`, `ndim` and `T`",
    )


class Integer(Operators):
    """A computed integer. `bound` keeps its symbolic form, which tells how a subscript reads it."""

    value: Int
    _bound: Bound | None = None

    @property
    def bound(self) -> Bound:
        return self._bound or Bound(self.value, self.value)


class Index(Integer):
    """An integer that comes from dimensions, loop variables or coordinates."""

    def __init__(self, value: Int) -> None:
        self.value = value

    def __bool__(self) -> bool:
        return bool(self.value)

    def __index__(self) -> int:
        if isinstance(self.value, Sym):
            raise ProgramError(
                f"`{self.value}` is only known at run time, and Python needs a constant here",
                help="to unroll a loop, run it over a list or a tuple; to compute with a size, "
                "use the operators and the `tf` ops",
            )
        return self.value

    def __hash__(self) -> int:
        if isinstance(self.value, Sym):
            raise ProgramError(
                f"`{self.value}` is only known at run time, so it cannot be looked up as a key",
                help="index a list or a tuple, or unroll the loop by running it over the keys",
            )
        return hash(self.value)

    def __repr__(self) -> str:
        return str(self.value)


class Known(Integer, Computed):
    """An index that is constant at these sizes. It acts as an `Index`, so sizes change no rule."""

    __hash__ = int.__hash__

    @property
    def value(self) -> int:  # type: ignore[override]
        return int(self)


class Condition(Index):
    """A comparison of indices: 1 or 0."""


class Coordinate(Index):
    """A mesh axis: a unit's index along it, or the right side of `size @ axis`."""

    value: MeshAxis

    def __hash__(self) -> int:
        """Layouts keep mesh axes in sets."""
        return hash(self.value)


class TileIndex(Index):
    """The variable of a `tile` loop: a window as a subscript, and its start anywhere else."""

    def __init__(
        self, window: TileWindow, depth: int, *, step: Int = 1, is_moved: bool = False
    ) -> None:
        super().__init__(window.start)
        self._bound = position(window.start).bound
        self.window = window
        self.depth = depth
        self.step = step
        """How far apart its elements are, once it has been multiplied."""
        self.is_moved = is_moved
        """It comes from arithmetic, and becomes a plain index once it is given a name."""


@dataclass(frozen=True)
class AxisName:
    """An axis of a mesh that is not open, as an annotation at file level names it."""

    resolve: Callable[[], MeshAxis]

    def __rmatmul__(self, size: Any) -> Placed:
        return Placed(size, (self,))  # type: ignore[arg-type]


def computed(value: Int, form: Int | None = None, minuend: Int | None = None) -> Any:
    """An `Index`, or a `Known` for a constant. `form` and `minuend` fill its `Bound`."""
    result = Index(value) if isinstance(value, Sym) else Known(value)
    if form is not None:
        result._bound = Bound(value, form, minuend)
    return result


def position(value: Int) -> Any:
    """An index that comes from a loop or a coordinate, even if this trace knows its value."""
    if not sym.is_static(value):
        return computed(value)
    return computed(value, Var("position", value, value, VarKind.LOOP))


def lift(value: Any) -> Any:
    """A Python value as a trace sees it: DimVars resolved, NumPy's scalars as Python's."""
    if isinstance(value, Operators | int) or type(value) is float:
        return value
    if isinstance(value, Sym):
        size, terms = current().resolve(value), sym.terms_of(value).items()
        added = sum(sym.product(atoms) * n for atoms, n in terms if atoms and n > 0)
        return computed(size, size, None if added in (0, value) else current().resolve(added))
    if isinstance(value, AxisName):
        return Coordinate(value.resolve())
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return value


def wrap(result: Any) -> Any:
    """What an op gives, as a program sees it."""
    if isinstance(result, Value):
        return Tracer(result)
    if isinstance(result, tuple | list):
        return trees.map_leaves(wrap, result)
    return computed(result) if specs.is_index(result) else result


def unwrap(value: Any) -> Any:
    """A program's value as ops take it. One that has left its scope is refused."""
    value = lift(value)
    if isinstance(value, Tracer):
        return _in_scope(value)
    if isinstance(value, Known):
        return Computed(value)
    if isinstance(value, Index):
        return _index_in_scope(value)
    if isinstance(value, tuple | list):
        return trees.map_leaves(unwrap, value if isinstance(value, tuple) else list(value))
    if isinstance(value, Placed):
        return Placed(unwrap(value.size), tuple(map(resolved_axis, value.axes)))
    if isinstance(value, TensorSpec):
        shape = tuple(map(current().resolve, value.shape))
        splits = tuple(Split(resolved_axis(axis), dim) for axis, dim in value.splits)
        partial = frozenset(map(resolved_axis, value.partial))
        return replace(value, shape=shape, splits=splits, partial=partial)
    return value


def unwrap_index(index: Any) -> Any:
    """As `unwrap`, for a subscript, in which a tile is a window."""
    if isinstance(index, tuple | list):
        return trees.map_leaves(unwrap_index, index)
    if isinstance(index, slice):
        return slice(_unwrap_bound(index.start), _unwrap_bound(index.stop), unwrap(index.step))
    if not isinstance(index, TileIndex):
        return _unwrap_bound(index)
    plain = unwrap(index)
    if index.step == 1:
        return index.window
    window = index.window
    stop = sym.minimum(window.start + window.size, window.limit)
    return slice(plain, Computed(stop) if isinstance(stop, int) else stop, index.step)


def _unwrap_bound(index: Any) -> Any:
    index = lift(index)
    plain = unwrap(index)
    return index.bound if isinstance(index, Integer) and specs.is_index(plain) else plain


def unwrap_offset(offset: Any) -> Any:
    """As `unwrap`, for where a window is written, which the end of a tile's loop clips."""
    is_window = isinstance(offset, TileIndex) and offset.step == 1
    return unwrap_index(offset) if is_window else unwrap(offset)


def apply(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls an op on a program's values."""
    options = {name: unwrap(value) for name, value in kwargs.items()}
    return wrap(op(current().builder, *map(unwrap, args), **options))


def resolved_axis(axis: MeshAxis | AxisName) -> MeshAxis:
    return axis.resolve() if isinstance(axis, AxisName) else axis


def _in_scope(traced: Tracer) -> Value:
    b = current().builder
    name = f"`{traced.value.name}`" if traced.value.name else "this tensor"
    if not any(scope is traced.scope for scope in b.scopes):
        raise ProgramError(
            f"{name} is used outside the loop, branch, mesh or function that made it",
            help="pass it out through a variable or a `return`, not through a Python object",
        )
    for axis in traced.value.type.varies:
        if not b.knows(axis):
            raise ProgramError(
                f"{name} differs from unit to unit along `{axis}`, and is used outside that mesh",
                help="inside the mesh, write each unit's part into one gmem tensor with "
                "`insert_slice`, or add it to one with `add_at`",
            )
    return traced.value


def _index_in_scope(index: Index) -> Any:
    value = index.value
    if not current().builder.knows(value):
        raise ProgramError(
            f"`{value}` is used outside the loop, branch or mesh that gives it a value",
            help="move this use inside",
        )
    if isinstance(index, Condition):
        return Predicate(value) if isinstance(value, Sym) else bool(value)
    return value if isinstance(value, sym.Sym) else Computed(value)
