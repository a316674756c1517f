"""Where a value's elements lie, so that indexing touches only those that it names.

A gather or a scatter takes one axis and one vector of indices. Merging several axes into that one
copies the whole tensor unless their strides allow it. The way around is to index the memory
itself, as a table of rows: `x[i, :, j]` of a dense (B, H, S, D) is the rows `(i H + h) S + j` of
(B H S, D).
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tilewright import sym
from tilewright.ir import Builder, DType, TensorType, Value
from tilewright.lower.buffers import Buffer, View, apply_view
from tilewright.ops import elementwise as ew
from tilewright.ops import gather, generate, scatter, views
from tilewright.ops.reshape import reshape
from tilewright.ops.slicing import INSERT
from tilewright.sym import Int
from tilewright.torch.strides import inverse

UPDATES = (INSERT, scatter.SCATTER, scatter.INDEX_ADD, scatter.INDEX_COPY)
"""Their result takes over the memory of their first operand."""


class Addresses(NamedTuple):
    """Of elements, in memory: `offset`, plus their position times `strides`, plus each index
    times its stride. The indices are i64 in range, and broadcast to `shape`."""

    shape: Sequence[Int]
    offset: Int
    strides: Sequence[Int]
    indices: Sequence[tuple[Value, Int]] = ()


def locate(x: Value) -> tuple[Value, View]:
    """The value that has the memory of `x`, and where `x` lies in it."""
    if x.node and x.node.op.is_view:
        base, view = locate(x.node.operands[0])
        if moved := apply_view(x.node, view):
            return base, moved
    return x, own_view(x)


def own_view(x: Value) -> View:
    """Where the elements of `x` lie in the memory that `read` and `write` take it for."""
    order = _memory_order(x)
    view = View.dense(Buffer(""), x.type.dtype, x.type.taking(order).extents)
    return view._replace(strides=tuple(view.strides[at] for at in inverse(order)))


def _memory_order(x: Value) -> list[int]:
    """The axes from outermost to innermost."""
    while x.node and x.node.op in UPDATES:
        x = x.node.operands[0]
    if x.node is None or x.node.op is not views.PERMUTE:
        return [*range(x.type.rank)]
    dims, order = x.node.attrs["dims"], _memory_order(x.node.operands[0])
    units = [at for at, dim in enumerate(dims) if dim is None]
    return units + [dims.index(dim) for dim in order if dim in dims]


def read(b: Builder, base: Value, addresses: Addresses) -> Value:
    table, rows = _as_rows(b, base, addresses)
    return reshape(b, gather.lookup(b, table, rows, 0), addresses.shape)


def write(
    b: Builder,
    base: Value,
    addresses: Addresses,
    values: Value,
    combine: ew.Elementwise | None = None,
) -> Value:
    """`base` with `values` stored or combined at these addresses."""
    table, rows = _as_rows(b, base, addresses)
    values = reshape(b, values, (*rows.type.shape, *table.type.shape[1:]))
    if combine is ew.MAXIMUM:
        table = scatter.Scatter.along(0, table, rows, values, combine=combine).emit(b)
    else:
        table = (scatter.index_add if combine else scatter.index_copy)(b, table, rows, values)
    order = _memory_order(base)
    return views.permute(b, reshape(b, table, base.type.taking(order).extents), inverse(order))


def _as_rows(b: Builder, base: Value, addresses: Addresses) -> tuple[Value, Value]:
    """`base` as a table with the longest rows that are addressed whole, and those rows."""
    shape, offset, strides, indices = addresses
    indices = [(views.pad_rank(b, index, len(shape)), stride) for index, stride in indices]
    rank, total = len(shape), base.type.elements
    width: Int = 1
    while rank and all(index.type.is_unit(rank - 1) for index, _ in indices):
        size = shape[rank - 1]
        outer = [stride for stride, n in zip(strides[: rank - 1], shape, strict=False) if n != 1]
        steps = [total, offset, *outer, *(stride for _, stride in indices)]
        if size != 1 and (strides[rank - 1] != width or not _divides(width * size, steps)):
            break
        rank, width = rank - 1, width * size

    like = TensorType.whole(DType.i64, shape[:rank])
    terms = [(views.permute(b, index, range(rank)), stride) for index, stride in indices]
    long = [dim for dim in range(rank) if shape[dim] != 1 and strides[dim] != 0]
    terms += [(generate.positions(b, like, dim, DType.i64), strides[dim]) for dim in long]
    first = sym.floordiv(offset, width)
    parts = [generate.constant(b, first, DType.i64)] if first != 0 or not terms else []
    for index, stride in terms:
        step = sym.floordiv(stride, width)
        parts.append(index if step == 1 else ew.MUL(b, index, step))
    rows = functools.reduce(functools.partial(ew.ADD, b), parts)
    table = views.permute(b, base, _memory_order(base))
    table = reshape(b, table, [sym.floordiv(total, width), width] if width != 1 else [total])
    return table, reshape(b, views.expand(b, rows, like), [like.elements])


def _divides(size: Int, numbers: Sequence[Int]) -> bool:
    return sym.lower_bound(size) > 0 and all(sym.floordiv(n, size) * size == n for n in numbers)
