"""Views: ops that rename elements and move none. The primitives here never clip."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.errors import InternalError
from tilewright.ir import Attrs, Builder, Evaluate, Node, Op, TensorType, Value, Work
from tilewright.ir.indexing import AxisKind, IndexingMaps, keeping
from tilewright.lazy import Array, np
from tilewright.sym import Int


class _View(Op):
    is_view = True
    linear = ((0,),)


class _WindowView(_View):
    """`extents` elements along each axis, from `starts`, `steps` apart. With `block`, it is a
    unit's own block of a split tensor. With `local`, it is a tensor of the unit's own."""

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        layout = operands[0].layout
        if block := attrs.get("block"):
            splits = tuple(split for split in layout.splits if split.axis is not block.axis)
            layout = replace(layout, splits=splits, blocks=(*layout.blocks, block))
        if attrs.get("local"):
            layout = replace(layout, blocks=())
        return (
            replace(operands[0], shape=attrs["shape"], extents=attrs["extents"], layout=layout),
        )

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        attrs = node.attrs
        index = window_index(operands[0], attrs["starts"], attrs["extents"], attrs["steps"], number)
        return operands[0][index]

    def indexing(self, node: Node) -> IndexingMaps:
        moves = enumerate(zip(node.attrs["starts"], node.attrs["steps"], strict=True))
        kept = {dim: dim for dim, move in moves if move == (0, 1)}
        return IndexingMaps([keeping(node.operands[0].type, kept)])


def window_index(
    array: Array,
    starts: Sequence[Int],
    extents: Sequence[Int],
    steps: Sequence[int],
    number: Evaluate,
) -> Array:
    slices = []
    for length, start, extent, step in zip(array.shape, starts, extents, steps, strict=True):
        first, count = number(start), number(extent)
        last = first + (count - 1) * step
        if count < 0 or (count and not (0 <= first < length and 0 <= last < length)):
            raise InternalError(f"a window of {count} from {first} leaves an axis of {length}")
        stop = last + step if last + step >= 0 else None
        slices.append(slice(first, stop, step) if count else slice(0, 0))
    return (*slices, ...)


class Permute(_View):
    """Result axis `i` is the operand's axis `dims[i]`, or a new unit axis for None. Axes left out
    have one element. With `copies`, the program as written moves the data."""

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        return (operands[0].taking(attrs["dims"]),)

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        kept = [dim for dim in node.attrs["dims"] if dim is not None]
        dropped = [dim for dim in range(operands[0].ndim) if dim not in kept]
        shape = [*map(number, node.result.type.extents)]
        return operands[0].transpose(kept + dropped).reshape(shape)

    def indexing(self, node: Node) -> IndexingMaps:
        kept = {dim: at for at, dim in enumerate(node.attrs["dims"]) if dim is not None}
        return IndexingMaps([keeping(node.operands[0].type, kept)])

    def work(self, node: Node) -> Work:
        moved = (node.result.type,) if node.attrs.get("copies") else ()
        return Work(reads=moved, writes=moved)


class Reshape(_View):
    """The same elements in row-major order. Each of `groups` pairs a run of the operand's axes
    with the run of the result's that holds the same elements."""

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        shape = attrs["shape"]
        to = {
            dim: next((target for target in targets if shape[target] != 1), None)
            for sources, targets in attrs["groups"]
            for dim in sources
        }
        layout = operands[0].layout.moved(to.get)
        return (replace(operands[0], shape=shape, extents=attrs["extents"], layout=layout),)

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        return operands[0].reshape([*map(number, node.attrs["extents"])])

    def indexing(self, node: Node) -> IndexingMaps:
        source, result, kept = node.operands[0].type, node.result.type, {}
        for olds, news in node.attrs["groups"]:
            if len(olds) + len(news) > 2:
                olds, news = source.long_dims(olds), result.long_dims(news)
            if len(olds) == len(news) == 1:
                kept[olds[0]] = news[0]
        return IndexingMaps([keeping(source, kept)])


class Expand(_View):
    """Repeats unit axes."""

    along = AxisKind.PARALLEL

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        return (replace(operands[0], shape=attrs["shape"], extents=attrs["extents"]),)

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        return np.broadcast_to(operands[0], [*map(number, node.attrs["extents"])])


class _StridedView(_View):
    """Element `[i, j]` is element `i * strides[0] + j * strides[1]` of a vector that has it."""

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        return (TensorType.whole(operands[0].dtype, attrs["shape"]),)

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        shape, strides = ([*map(number, node.attrs[key])] for key in ("shape", "strides"))
        return operands[0][np.tensordot(strides, np.indices(shape), 1)]


WINDOW = _WindowView("window")
PERMUTE = Permute("permute")
RESHAPE = Reshape("reshape")
EXPAND = Expand("expand")
STRIDED = _StridedView("strided")


def window(
    b: Builder,
    x: Value,
    like: TensorType,
    starts: Sequence[Int] | None = None,
    steps: Sequence[int] | None = None,
    **attrs: object,
) -> Value:
    """The part of `x` that has the capacities and extents of `like`."""
    starts = (0,) * like.rank if starts is None else tuple(starts)
    steps = (1,) * like.rank if steps is None else tuple(steps)
    unchanged = (like.shape, like.extents) == (x.type.shape, x.type.extents)
    if unchanged and not attrs and set(starts) <= {0} and set(steps) <= {1}:
        return x
    return b.emit(
        WINDOW, x, starts=starts, steps=steps, shape=like.shape, extents=like.extents, **attrs
    )


def narrow(b: Builder, x: Value, extents: Sequence[Int]) -> Value:
    return window(b, x, replace(x.type, extents=tuple(extents)))


def permute(b: Builder, x: Value, dims: Sequence[int | None], **attrs: object) -> Value:
    if list(dims) == list(range(x.type.rank)):
        return x
    return b.emit(PERMUTE, x, dims=tuple(dims), **attrs)


def swap_last(b: Builder, x: Value) -> Value:
    """Each matrix transposed."""
    *batch, rows, columns = range(x.type.rank)
    return permute(b, x, [*batch, columns, rows])


def pad_rank(b: Builder, x: Value, rank: int) -> Value:
    return permute(b, x, [*[None] * (rank - x.type.rank), *range(x.type.rank)])


def along(b: Builder, vector: Value, dim: int, rank: int) -> Value:
    """A vector that broadcasts along one of so many axes."""
    return permute(b, vector, [0 if at == dim else None for at in range(rank)])


def entry(b: Builder, stack: Value, at: Int, like: TensorType) -> Value:
    """`stack[at]`, clipped to the sizes of `like`."""
    one = window(b, stack, like.padded(like.rank + 1), (at, *[0] * like.rank))
    return permute(b, one, range(1, like.rank + 1))


def composed(inner: Sequence[int | None], outer: Sequence[int | None]) -> list[int | None]:
    """The `dims` of one permute that stands for two."""
    return [None if dim is None else inner[dim] for dim in outer]


def regroup(b: Builder, x: Value, dim: int, count: int, sizes: Sequence[Int]) -> Value:
    """`x` with the valid elements of `count` axes from `dim` on reshaped to `sizes`."""
    type, end = x.type, dim + count
    if tuple(sizes) == type.extents[dim:end]:
        return x
    added = len(sizes) - count
    return b.emit(
        RESHAPE,
        x,
        shape=(*type.shape[:dim], *map(sym.static_bound, sizes), *type.shape[end:]),
        extents=(*type.extents[:dim], *sizes, *type.extents[end:]),
        groups=(
            *(((at,), (at,)) for at in range(dim)),
            (tuple(range(dim, end)), tuple(range(dim, end + added))),
            *(((at,), (at + added,)) for at in range(end, type.rank)),
        ),
    )


def unreshape(b: Builder, x: Value, reshape: Node, like: TensorType) -> Value:
    """Undoes the grouping of a reshape, for a tensor that then has the sizes of `like`."""
    groups = tuple((news, olds) for olds, news in reshape.attrs["groups"])
    return b.emit(RESHAPE, x, shape=like.shape, extents=like.extents, groups=groups)


def expand(b: Builder, x: Value, like: TensorType) -> Value:
    x = pad_rank(b, x, like.rank)
    if (like.shape, like.extents) == (x.type.shape, x.type.extents):
        return x
    return b.emit(EXPAND, x, shape=like.shape, extents=like.extents)
