"""Reading slices or elements at the positions that an index tensor gives."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.errors import ExecutionError, ProgramError, Span
from tilewright.ir import (
    REQUIRE,
    Attrs,
    Builder,
    DType,
    Evaluate,
    Node,
    Op,
    TensorType,
    Value,
    Work,
)
from tilewright.ir.indexing import AxisKind, IndexingMaps, keeping
from tilewright.ir.numerics import convert
from tilewright.ir.types import show_shape
from tilewright.lazy import Array, np
from tilewright.ops import blocks, shapes, specs, views
from tilewright.ops import elementwise as ew
from tilewright.ops.composite import Composite, repeat
from tilewright.ops.generate import fill, literal, positions
from tilewright.ops.reduce import reduce
from tilewright.ops.reshape import reshape
from tilewright.sym import Int

_OUT_OF_RANGE = "index {} is out of range for an axis of {} elements"
_REMEDY = "keep each index from 0 to the size less one; `index_select` also takes a `fill_value`"


class Indexed(Op):
    """An op with an operand of indices, each of which must be in range."""

    def index_bounds(self, types: Sequence[TensorType], attrs: Attrs) -> dict[int, Int]:
        """By the position of each such operand, the size that its elements stay below."""
        return {1: types[0].extents[attrs["dim"]]}

    def work(self, node: Node) -> Work:
        result = node.result.type
        return Work(reads=(result, node.operands[1].type), writes=(result,))


class Gather(Indexed):
    """Slice `i` along `dim` is slice `index[i]` of the first operand. With `in_range`, the
    indices are known to be so, and compiled code does not check them. Only just before fusion does
    an index have several axes, which then all take the place of `dim`."""

    linear: Sequence[Container[int]] = ((0,),)

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        table, index = operands
        dim = attrs["dim"]
        if index.rank != 1:
            pairs = (table.shape, index.shape), (table.extents, index.extents)
            shape, extents = ((*own[:dim], *new, *own[dim + 1 :]) for own, new in pairs)
            return (TensorType(table.dtype, shape, extents),)
        kept = table.layout.moved(lambda at: None if at == dim else at)
        layout = kept.join([kept, index.layout.moved(lambda _: dim)])
        return (replace(table.resized(dim, *shapes.axis_of(index, 0)), layout=layout),)

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        table, index = operands
        dim = node.attrs["dim"]
        check_index_array(index, table.shape[dim])
        return np.take(table, index.astype(np.int64), axis=dim)

    def indexing(self, node: Node) -> IndexingMaps:
        (table, index), dim = (x.type for x in node.operands), node.attrs["dim"]
        kept = {at: at + (at > dim) * (index.rank - 1) for at in range(table.rank) if at != dim}
        along = {at: dim + at for at in range(index.rank)}
        return IndexingMaps([keeping(table, kept), keeping(index, along)])


class IndexCheck(ew.Elementwise):
    """Its operand, each element of which must be from 0 to below `extent`. The kernel that computes
    it fails otherwise. A GPU's goes on after that: with an index in range if this `clamps`, which
    suits a read, and else with the bad one, which a guarded write leaves out."""

    def __init__(self, name: str, *, clamps: bool) -> None:
        super().__init__(name, "asarray", shapes.INTEGERS)
        self.clamps = clamps

    def evaluate(
        self, node: Node, operands: Sequence[Array], number: Evaluate
    ) -> tuple[Array, ...]:
        check_index_array(operands[0], number(node.attrs["extent"]))
        return (operands[0],)

    def work(self, node: Node) -> Work:
        return Work()

    @staticmethod
    def failure(span: Span | None) -> Node:
        """The check as a program lists it. Its values are the index and the extent."""
        attrs = {"condition": 0, "message": _OUT_OF_RANGE, "values": (0, 0), "help": _REMEDY}
        return Node(REQUIRE, (), attrs, (), (), span)


class _GatherOrFill(Gather, Composite):
    """An index out of range gives a slice of `fill`."""

    linear = ()

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        (table, index), dim, type = operands, node.attrs["dim"], node.result.type
        result = np.full([*map(number, type.extents)], convert(node.attrs["fill"], type.dtype))
        inside = (index >= 0) & (index < table.shape[dim])
        np.moveaxis(result, dim, 0)[inside] = np.moveaxis(table, dim, 0)[index[inside]]
        return result

    def expand(self, b: Builder, operands: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        (table, index), dim = operands, attrs["dim"]
        extent = table.type.extents[dim]

        def rows() -> Value:
            wide = ew.as_dtype(b, index, DType.i64)
            inside = ew.AND(b, ew.CMP_GE(b, wide, 0), ew.CMP_LT(b, wide, extent))
            found = lookup(b, table, ew.where(b, inside, wide, 0), dim)
            return ew.where(b, views.along(b, inside, dim, table.type.rank), found, attrs["fill"])

        if sym.lower_bound(extent) > 0:
            return [rows()]
        nothing = fill(b, self.infer([table.type, index.type], attrs)[0], attrs["fill"])
        return repeat(b, sym.minimum(extent, 1), [nothing], lambda *_: [rows()])


class _TakeAlong(Indexed, Composite):
    """An element is the first operand's at the same place, but at `index` along `dim`."""

    along = AxisKind.GATHERED

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        table, index = operands
        return (shapes.broadcast(self.name, [table.collapsed([attrs["dim"]]), index]),)

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        (table, index), dim = operands, node.attrs["dim"]
        check_index_array(index, table.shape[dim])
        shape = [*map(number, node.result.type.extents)]
        table = ew.clip_to(table, [*shape[:dim], table.shape[dim], *shape[dim + 1 :]])
        return np.take_along_axis(table, ew.clip_to(index, shape).astype(np.int64), dim)

    def expand(self, b: Builder, operands: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        (table, index), dim = operands, attrs["dim"]
        index = checked(b, index, table.type.extents[dim])
        (type,) = self.infer([table.type, index.type], attrs)
        return [views.window(b, lookup_along(b, table, index, dim), type)]


GATHER = Gather("gather")
CHECK_READ = IndexCheck("check_index", clamps=True)
CHECK_WRITE = IndexCheck("check_written_index", clamps=False)
GATHER_OR_FILL = _GatherOrFill("gather_or_fill")
TAKE_ALONG = _TakeAlong("take_along_axis")


def index_dtype(count: Int) -> DType:
    """The narrower dtype that holds the positions of this many elements, with room to spare."""
    return DType.i32 if sym.upper_bound(count) < 1 << 30 else DType.i64


def lookup(b: Builder, table: Value, index: Value, dim: int) -> Value:
    """A gather by indices that are known to be in range."""
    return b.emit(GATHER, table, index, dim=dim, in_range=True)


def lookup_along(b: Builder, table: Value, index: Value, dim: int) -> Value:
    """`take_along_axis`, likewise."""
    type, dtype = table.type, index_dtype(table.type.elements)
    strides = sym.row_major(type.extents)
    places = ew.as_dtype(b, index, dtype)
    places = places if strides[dim] == 1 else ew.MUL(b, places, strides[dim])
    for at, stride in enumerate(strides):
        if at != dim and not type.is_unit(at):
            places = ew.ADD(b, places, ew.MUL(b, positions(b, type, at, dtype), stride))
    table, flat = (views.regroup(b, x, 0, type.rank, [x.type.elements]) for x in (table, places))
    return views.regroup(b, lookup(b, table, flat, 0), 0, 1, places.type.extents)


def check_index_vector(index: Value, op: str) -> None:
    if specs.tensor(index, op).type.rank != 1:
        raise ProgramError(
            f"the index of `{op}` must have one axis, not {index.type.rank}",
            help="reshape it; to read by an index of any shape, write `x[index]`",
        )
    shapes.check_kind("an index", index.type.dtype, shapes.INTEGERS)


def check_index_array(index: Array, extent: int) -> None:
    if index.size:
        worst = index.view(f"u{index.itemsize}").max().astype(index.dtype)
        if not 0 <= worst < extent:
            raise ExecutionError(_OUT_OF_RANGE.format(worst, extent), help=_REMEDY)


def checked(b: Builder, index: Value, extent: Int) -> Value:
    """The index for a read, checked by whichever kernel computes it."""
    if sym.lower_bound(extent) < 1:  # there may be no element to read in place of a bad one
        require_in_range(b, index, extent)
        return index
    return b.emit(CHECK_READ, index, extent=extent)


def require_in_range(b: Builder, index: Value, extent: Int) -> None:
    """Checks all of the indices before anything uses one. Read as unsigned, a negative index is
    larger than any other, so one maximum tests both ends."""
    dtype = index.type.dtype
    unsigned = ew.as_dtype(b, index, DType.from_name(f"u{dtype.bits}"))
    worst = b.read_index(ew.as_dtype(b, reduce(b, unsigned, keepdim=False, kind="max"), dtype))
    inside = sym.minimum(sym.less_equal(0, worst), sym.less(worst, extent))
    is_empty = sym.equal(index.type.elements, 0)
    message = f"gather {_OUT_OF_RANGE}"  # it is part of the keys of stored tuning records
    b.require(sym.maximum(inside, is_empty), message, worst, extent, help=_REMEDY)


def index_select(
    b: Builder, x: Value, index: Value, dim: int = 0, fill_value: float | None = None
) -> Value:
    """An index out of range is an error, or gives `fill_value`."""
    axis = specs.dimension(dim, specs.tensor(x, "index_select").type.rank)
    check_index_vector(index, "index_select")
    x, index = blocks.settle(b, x, [axis]), blocks.settle(b, index)
    if fill_value is None:
        return b.emit(GATHER, x, index, dim=axis)
    return b.emit(GATHER_OR_FILL, x, index, dim=axis, fill=literal(fill_value, x.type.dtype))


def take_along_axis(b: Builder, x: Value, index: Value, axis: int = -1) -> Value:
    """As NumPy's: the other axes of `x` and `index` broadcast."""
    x, index = (blocks.settle(b, specs.tensor(v, "take_along_axis")) for v in (x, index))
    shapes.check_kind("an index", index.type.dtype, shapes.INTEGERS)
    if x.type.rank != index.type.rank:
        raise ProgramError(
            f"an index of shape {show_shape(index.type.shape)} does not have the rank of a tensor "
            f"of shape {show_shape(x.type.shape)}",
            help="add axes of size 1 to the index, as in `index[:, None]`",
        )
    return b.emit(TAKE_ALONG, x, index, dim=specs.dimension(axis, x.type.rank))


def gather_axis(b: Builder, x: Value, index: Value, dim: int) -> Value:
    """`x` with axis `dim` replaced by the axes of `index`."""
    if index.type.rank == 1:
        return index_select(b, x, index, dim)
    rows = blocks.settle(b, index_select(b, x, reshape(b, index, (-1,)), dim))
    shape = rows.type.shape
    return reshape(
        b, rows, (*shape[:dim], *blocks.global_type(index.type).shape, *shape[dim + 1 :])
    )
