"""Writing or adding slices at positions that index tensors give, or a constant step apart."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tilewright import sym
from tilewright.errors import ExecutionError, ProgramError
from tilewright.ir import Attrs, Builder, Count, DType, Evaluate, Node, TensorType, Value, Work
from tilewright.ir.numerics import convert
from tilewright.ir.types import show_shape
from tilewright.layout import MeshAxis
from tilewright.lazy import Array, np
from tilewright.ops import blocks, gather, shapes, specs, views
from tilewright.ops import elementwise as ew
from tilewright.ops.composite import Composite
from tilewright.ops.reshape import stretch
from tilewright.ops.slicing import insert_clipped, shared_axes
from tilewright.ops.subscripts import as_index
from tilewright.sym import Int


class Scatter(NamedTuple):
    """The operands and attributes of a `SCATTER`: `target`, with `update` written into it.

    Slice `i` of the update along `dims[0]` goes to element `i` of each of the `indices`, which are
    vectors, along the axis that `dims` pairs with it. The update has one element along the other
    `dims`. Along any other axis it starts at its offset, and its elements are a step apart.
    """

    target: Value
    update: Value
    indices: tuple[Value, ...]
    dims: tuple[int, ...]
    offsets: tuple[Int, ...]
    steps: tuple[int, ...]
    combine: ew.Elementwise | None = None
    """Merges each slice with what is there. A narrow float may take an update in f32, and is
    rounded once. Without it, the last slice for a position stays."""
    unique: bool = False
    """No position is named twice, by one unit or by several."""
    atomic: bool = False
    """The slices may be combined in any order."""
    checked: bool = True
    """An index out of range is an error. Otherwise its slice is dropped."""
    shared: frozenset[MeshAxis] = frozenset()
    """As for an insert."""
    copies: tuple[tuple[MeshAxis, int], ...] = ()
    """Along each of these axes, only units that are a multiple of this number apart can meet."""

    @staticmethod
    def of(node: Node, operands: Sequence[Value] = ()) -> Scatter:
        target, update, *indices = operands or node.operands
        return Scatter(target, update, tuple(indices), **node.attrs)

    @staticmethod
    def along(dim: int, target: Value, index: Value, update: Value, **attrs: Any) -> Scatter:
        rank = target.type.rank
        return Scatter(target, update, (index,), (dim,), (0,) * rank, (1,) * rank, **attrs)

    @property
    def attrs(self) -> dict[str, Any]:
        return dict(zip(self._fields[3:], self[3:], strict=True))

    @property
    def limits(self) -> tuple[Int, ...]:
        """The size that each index stays below."""
        return tuple(self.target.type.extents[dim] for dim in self.dims)

    def emit(self, b: Builder) -> Value:
        return b.emit(SCATTER, self.target, self.update, *self.indices, **self.attrs)

    def with_checks(self, b: Builder) -> Scatter:
        """Whichever kernel computes its indices then checks them."""
        if not self.checked:
            return self
        pairs = zip(self.indices, self.limits, strict=True)
        indices = tuple(b.emit(gather.CHECK_WRITE, index, extent=limit) for index, limit in pairs)
        return self._replace(indices=indices, checked=False)

    def by(self, b: Builder, indices: Mapping[int, Value]) -> Scatter:
        """With these indices, by axis. They broadcast to the leading axes of the update, whose
        other axes are those of the target that have no index."""
        dims, rank = sorted(indices), self.target.type.rank
        lead = self.update.type.rank - rank + len(dims)
        like = self.update.type.taking(range(lead))

        def flat(x: Value) -> Value:
            return views.regroup(b, x, 0, lead, [like.elements])

        rest = iter(range(1, rank))
        order = [
            0 if dim == dims[0] else None if dim in dims else next(rest) for dim in range(rank)
        ]
        vectors = tuple(flat(stretch(b, indices[dim], like)) for dim in dims)
        update = views.permute(b, flat(self.update), order)
        return self._replace(update=update, indices=vectors, dims=tuple(dims))


def places(attrs: Attrs, shape: Sequence[int], indices: Sequence[Array], number: Evaluate) -> Any:
    """NumPy's index of the elements that an update of this shape goes to."""
    dims, ramps = attrs["dims"], np.indices(shape, sparse=True)
    walks = zip(attrs["offsets"], attrs["steps"], ramps, strict=True)
    found = [number(offset) + step * ramp for offset, step, ramp in walks]
    for dim, index in zip(dims, indices, strict=True):
        found[dim] = index.astype(np.int64).reshape(ramps[dims[0]].shape)
    return (*found, ...)


def _scattered(scatter: Scatter, operands: Sequence[Array], number: Evaluate) -> Array:
    target, update, *indices = operands
    result = target if target.flags.writeable else target.copy()
    dtype, combine, dims = scatter.target.type.dtype, scatter.combine, scatter.dims
    new, slots = update, ()
    if dims:
        limits, inside = [target.shape[dim] for dim in dims], np.ones(len(indices[0]), bool)
        for index, limit in zip(indices, limits, strict=True):
            if scatter.checked:
                gather.check_index_array(index, limit)
            inside &= (index >= 0) & (index < limit)
        if not inside.any():
            return result
        update, indices = update.compress(inside, dims[0]), [x[inside] for x in indices]
        keys = np.ravel_multi_index([x.astype(np.int64) for x in indices], limits)[::-1]
        _, from_end, backwards = np.unique(keys, return_index=True, return_inverse=True)
        if scatter.unique and len(from_end) < len(keys):
            raise ExecutionError("an index repeats a position", help="leave out `unique=True`")
        indices, new = [x[-1 - from_end] for x in indices], update.take(-1 - from_end, dims[0])
        slots = (*[slice(None)] * dims[0], backwards[::-1])  # type: ignore[assignment]
    where = places(scatter.attrs, new.shape, indices, number)
    if combine:  # narrow floats are summed in f32: in bf16, 256 + 1 is 256
        wide = np.float32 if dtype.is_float else dtype.numpy
        new = np.array(result[where], wide)
        if dims:
            combine.function.at(new, slots, update.astype(wide))
        else:
            new = combine.function(new, update.astype(wide))
    result[where] = new if new.dtype == result.dtype else convert(new, dtype)
    return result


def _work(scatter: Scatter) -> Work:
    update = scatter.update.type
    touched = replace(update, storage=scatter.target.type.storage)
    reads = (*(index.type for index in scatter.indices), update)
    if not scatter.combine:
        return Work(reads=reads, writes=(touched,))
    return Work((Count.arithmetic(update),), (touched, *reads), (touched,))


class _ScatterOp(gather.Indexed):
    is_update = True

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        return (operands[0],)

    def index_bounds(self, types: Sequence[TensorType], attrs: Attrs) -> dict[int, Int]:
        return {at: types[0].extents[dim] for at, dim in enumerate(attrs["dims"], 2)}

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        return _scattered(Scatter.of(node), operands, number)

    def work(self, node: Node) -> Work:
        return _work(Scatter.of(node))

    def merges(self, attrs: Attrs) -> frozenset[MeshAxis]:
        return frozenset(attrs["shared"])


class _AlongAxis(Composite, gather.Indexed):
    """A scatter along `dim` alone, with the operands target, index and update."""

    def __init__(self, name: str, combine: ew.Elementwise | None) -> None:
        super().__init__(name)
        self.combine = combine

    def general(self, operands: Sequence[Value], attrs: Attrs) -> Scatter:
        return Scatter.along(attrs["dim"], *operands, combine=self.combine)

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        return (operands[0],)

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        target, index, update = operands
        return _scattered(self.general(node.operands, node.attrs), [target, update, index], number)

    def work(self, node: Node) -> Work:
        return _work(self.general(node.operands, node.attrs))

    def expand(self, b: Builder, operands: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        return [self.general(operands, attrs).emit(b)]


SCATTER = _ScatterOp("scatter")
INDEX_ADD = _AlongAxis("index_add", ew.ADD)
INDEX_COPY = _AlongAxis("index_copy", None)


def summed_in(dtype: DType) -> DType:
    return dtype if dtype.bits >= 32 else DType.f32 if dtype.is_float else DType.i32


def zero(dtype: DType) -> float:
    """What adds nothing, even to -0.0."""
    return -0.0 if dtype.is_float else 0


def added(b: Builder, x: Value, sums: Value) -> Value:
    """`x` plus sums that may be of a wider dtype, rounded once."""
    total = b.emit(ew.ADD, b.emit(ew.CAST, x, dtype=sums.type.dtype), sums)
    return views.window(b, b.emit(ew.CAST, total, dtype=x.type.dtype), x.type)


def check_summable(op: str, dtype: DType) -> None:
    shapes.check_kind(op, dtype, shapes.NUMBERS)
    if dtype.is_float and dtype.bits < 16:
        raise ProgramError(
            f"`{op}` does not take {dtype}", help='convert first, as in `tf.cast(x, "f32")`'
        )


def index_add(
    b: Builder, dst: Value, index: Value, src: Value, dim: int = 0, atomic: bool = False
) -> Value:
    """`dst` with slice `i` of `src` added to slice `index[i]`. With `atomic`, it is `add_at`."""
    check_summable("index_add", specs.tensor(dst, "index_add").type.dtype)
    operands, axis = _fitted(b, "index_add", [dst, index, src], dim)
    if not specs.flag(atomic, "`atomic`"):
        return b.emit(INDEX_ADD, *operands, dim=axis)
    shared = shared_axes(b, operands[0], operands[1].type.varies | operands[2].type.varies)
    return Scatter.along(axis, *operands, combine=ew.ADD, atomic=True, shared=shared).emit(b)


def index_copy(b: Builder, dst: Value, index: Value, src: Value, dim: int = 0) -> Value:
    """`dst` with slice `index[i]` replaced by slice `i` of `src`. The last write stays."""
    operands, axis = _fitted(b, "index_copy", [dst, index, src], dim)
    return b.emit(INDEX_COPY, *operands, dim=axis)


def _fitted(b: Builder, op: str, operands: Sequence[Value], axis: int) -> tuple[list[Value], int]:
    dst, index, src = (blocks.settle(b, specs.tensor(x, op)) for x in operands)
    dim = specs.dimension(axis, dst.type.rank)
    gather.check_index_vector(index, op)
    part = _common(op, dst.type.resized(dim, *shapes.axis_of(index.type, 0)), src.type)
    return [dst, views.narrow(b, index, [part[dim]]), views.narrow(b, src, part)], dim


def _common(op: str, wanted: TensorType, given: TensorType) -> list[Int]:
    """The extents that two tensors of one dtype and shape share."""
    shapes.same_dtype(op, [wanted.dtype, given.dtype])
    axes = [
        shapes.intersect(shapes.axis_of(wanted, dim), shapes.axis_of(given, dim))
        for dim in range(min(wanted.rank, given.rank))
    ]
    if wanted.rank != given.rank or None in axes:
        raise ProgramError(
            f"`{op}` needs new data of shape {show_shape(wanted.shape)}, "
            f"not {show_shape(given.shape)}",
            help="it must match the destination on every axis but the one that is indexed",
        )
    return [axis[1] for axis in axes if axis]


def cache_update(b: Builder, cache: Value, cur_pos: Any, s: Any, new: Value) -> Value:
    """`cache` with `new[:, :s]` written from row `cur_pos` of axis 1. The rows must fit."""
    cache, new = (blocks.settle(b, specs.tensor(x, "cache_update")) for x in (cache, new))
    for x in (cache, new):
        specs.dimension(1, x.type.rank)
    part = _common("cache_update", cache.type.resized(1, *shapes.axis_of(new.type, 1)), new.type)
    start, rows = as_index(b, cur_pos, "`cur_pos`"), as_index(b, s, "`s`")
    room, given = cache.type.extents[1], part[1]
    bounds = ((0, start), (0, rows), (rows, given), (start + rows, room))
    b.require(
        sym.minimum(*(sym.less_equal(low, high) for low, high in bounds)),
        "`cache_update` cannot write {} of {} new rows at row {} of {}",
        *(rows, given, start, room),
        help="keep `s` within the new rows, and `cur_pos + s` within the cache",
    )
    part[1] = sym.maximum(0, sym.minimum(rows, given))
    offsets = [start if dim == 1 else 0 for dim in range(cache.type.rank)]
    return insert_clipped(b, cache, views.narrow(b, new, part), offsets, is_checked=True)
