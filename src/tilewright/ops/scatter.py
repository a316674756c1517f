"""Writing whole slices at positions that are known only at run time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.ir import Attrs, Builder, Count, DType, Evaluate, Node, TensorType, Value, Work
from tilewright.ir.numerics import convert
from tilewright.ir.types import show_shape
from tilewright.lazy import Array, np
from tilewright.ops import blocks, gather, generate, shapes, specs, views
from tilewright.ops import elementwise as ew
from tilewright.ops.composite import Composite, repeat
from tilewright.ops.slicing import INSERT, insert_clipped
from tilewright.ops.subscripts import as_index
from tilewright.sym import Int


class _Scatter(Composite, gather.Indexed):
    """For each `i` in turn, slice `i` of the third operand along `dim` replaces slice `index[i]`
    of the first, or is added to it."""

    def __init__(self, name: str, *, adds: bool) -> None:
        super().__init__(name)
        self.adds = adds

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        return (operands[0],)

    def _sums_wide(self, type: TensorType) -> bool:
        """Narrow floats are summed in f32 and rounded once: in bf16, 256 + 1 is 256."""
        return self.adds and type.dtype.is_float and type.dtype.bits < 32

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        dst, index, src = operands
        dim, result = node.attrs["dim"], dst.copy()
        gather.check_index_array(index, dst.shape[dim])
        slices, updates = np.moveaxis(result, dim, 0), np.moveaxis(src, dim, 0)
        if self._sums_wide(node.result.type):
            places, slots = np.unique(index, return_inverse=True)
            sums = slices[places].astype(np.float32)
            np.add.at(sums, slots, updates.astype(np.float32))
            slices[places] = convert(sums, node.result.type.dtype)
        elif self.adds:
            np.add.at(slices, index.astype(np.int64), updates)
        else:
            places, last = np.unique(index[::-1], return_index=True)
            slices[places] = updates[::-1][last]
        return result

    def work(self, node: Node) -> Work:
        dst, index, src = (operand.type for operand in node.operands)
        touched = replace(src, storage=dst.storage)
        if not self.adds:
            return Work(reads=(index, src), writes=(touched,))
        return Work((Count.arithmetic(src),), (touched, index, src), (touched,))

    def expand(self, b: Builder, operands: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        (dst, index, src), dim = operands, attrs["dim"]
        if self._sums_wide(dst.type):
            return [_add_wide(b, dst, index, src, dim)]
        extent, one = dst.type.extents[dim], src.type.resized(dim, 1, 1)
        gather.require_in_range(b, index, extent)

        def corner(at: Int) -> tuple[Int, ...]:
            return tuple(at if other == dim else 0 for other in range(one.rank))

        def step(at: Int, result: Value) -> Sequence[Value]:
            entry = views.window(b, index, index.type.resized(0, 1, 1), [at])
            place = b.read_index(views.permute(b, entry, ()), 0, sym.maximum(0, extent - 1))
            update = views.window(b, src, one, corner(at))
            if self.adds:
                update = ew.ADD(b, views.window(b, result, one, corner(place)), update)
            return [b.emit(INSERT, result, update, offsets=corner(place))]

        return repeat(b, index.type.extents[0], [dst], step)


INDEX_ADD = _Scatter("index_add", adds=True)
INDEX_COPY = _Scatter("index_copy", adds=False)


def _add_wide(b: Builder, dst: Value, index: Value, src: Value, dim: int) -> Value:
    """Unless there are more indices than slices, only the slices that they name are widened: each
    is summed at the position of its last index, which is also the write that stays."""
    dtype, extent, src = dst.type.dtype, dst.type.extents[dim], ew.as_dtype(b, src, DType.f32)
    if sym.proves_le(extent, index.type.extents[0]):
        sums = b.emit(INDEX_ADD, ew.as_dtype(b, dst, DType.f32), index, src, dim=dim)
        return ew.as_dtype(b, sums, dtype)
    positions = generate.positions(b, index.type, 0, gather.index_dtype(index.type.shape[0]))
    last = generate.fill(b, replace(dst.type.taking([dim]), dtype=positions.type.dtype), 0)
    last = b.emit(INDEX_COPY, last, index, positions, dim=0)
    sums = ew.as_dtype(b, gather.lookup(b, dst, index, dim), DType.f32)
    sums = b.emit(INDEX_ADD, sums, gather.lookup(b, last, index, 0), src, dim=dim)
    return b.emit(INDEX_COPY, dst, index, ew.as_dtype(b, sums, dtype), dim=dim)


def index_add(b: Builder, dst: Value, index: Value, src: Value, dim: int = 0) -> Value:
    """`dst` with slice `i` of `src` added to slice `index[i]`."""
    dtype = specs.tensor(dst, "index_add").type.dtype
    shapes.check_kind("index_add", dtype, shapes.NUMBERS)
    if dtype.is_float and dtype.bits < 16:
        raise ProgramError(
            f"`index_add` does not take {dtype}", help='convert first, as in `tf.cast(x, "f32")`'
        )
    return _scatter(b, INDEX_ADD, [dst, index, src], dim)


def index_copy(b: Builder, dst: Value, index: Value, src: Value, dim: int = 0) -> Value:
    """`dst` with slice `index[i]` replaced by slice `i` of `src`. The last write stays."""
    return _scatter(b, INDEX_COPY, [dst, index, src], dim)


def _scatter(b: Builder, op: _Scatter, operands: Sequence[Value], axis: int) -> Value:
    dst, index, src = (blocks.settle(b, specs.tensor(x, op.name)) for x in operands)
    dim = specs.dimension(axis, dst.type.rank)
    gather.check_index_vector(index, op.name)
    part = _common(op.name, dst.type.resized(dim, *shapes.axis_of(index.type, 0)), src.type)
    index = views.narrow(b, index, [part[dim]])
    return b.emit(op, dst, index, views.narrow(b, src, part), dim=dim)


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
