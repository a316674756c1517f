"""The transposes of ops that move elements by tensors of indices."""

from __future__ import annotations

import functools
import operator

from tilewright import sym
from tilewright.autodiff.algebra import Expr, cast, part_in, varying, where
from tilewright.autodiff.cotangents import Cotangents, window_term
from tilewright.autodiff.rules.table import rule
from tilewright.autodiff.rules.views import blank
from tilewright.errors import ProgramError
from tilewright.ir import Builder, DType, Node, TensorType, Value
from tilewright.ops import elementwise as ew
from tilewright.ops import gather, views
from tilewright.ops.advanced_indexing import take
from tilewright.ops.generate import EMPTY, positions
from tilewright.ops.ranking import SORT, TOPK
from tilewright.ops.scatter import SCATTER, Scatter
from tilewright.ops.subscripts import AxisSlice


@rule(gather.GATHER, gather.GATHER_OR_FILL)
def rows(ct: Cotangents, node: Node) -> None:
    checked = node.op is gather.GATHER and not node.attrs.get("in_range")
    (table, index), g = node.operands, ct.total(node.result)
    ct.add_term(Scatter.along(node.attrs["dim"], table, index, g, checked=checked))


@rule(gather.TAKE_ALONG)
def elements(ct: Cotangents, node: Node) -> None:
    (x, index), dim = node.operands, node.attrs["dim"]
    _put_along(ct, x, gather.checked(ct.b, index, x.type.extents[dim]), node.result, dim)


@rule(SORT, TOPK)
def ranked(ct: Cotangents, node: Node) -> None:
    values, places = node.results
    _put_along(ct, node.operands[0], places, values, node.attrs["dim"], unique=True)


def _put_along(
    ct: Cotangents, x: Value, index: Value, y: Value, dim: int, *, unique: bool = False
) -> None:
    """One element from each row is put back by a comparison, which fuses with its readers."""
    b, index = ct.b, part_in(ct.b, index, y.type)
    if y.type.is_unit(dim):
        dtype = gather.index_dtype(x.type.extents[dim])
        hits = Expr(b, positions(b, x.type, dim, dtype)).equals(Expr(b, cast(b, index, dtype)))
        space = y.type.resized(dim, x.type.shape[dim], x.type.extents[dim])
        ct.add_broadcast(x, where(hits, ct[y]), space)
        return
    indices = {
        at: index if at == dim else positions(b, y.type, at, DType.i64, int(size != 1))
        for at, size in enumerate(x.type.shape)
    }
    ct.add_term(window_term(x, ct.total(y))._replace(unique=unique, checked=False).by(b, indices))


@rule(SCATTER)
def scattered(ct: Cotangents, node: Node) -> None:
    b, scatter, g = ct.b, Scatter.of(node), ct.total(node.result)
    if scatter.combine not in (None, ew.ADD):
        raise ProgramError(
            f"a scatter that combines by `{scatter.combine}` has no gradient",
            help="give the function a backward of its own, or use `tf.stop_gradient`",
        )
    if ct.wants(scatter.update):
        found = _read(b, scatter._replace(target=g))
        if scatter.dims and not (scatter.combine or scatter.unique):
            found = _of_last_writes(b, scatter, found)
        ct.add(scatter.update, varying(b, found, scatter.shared))
    if ct.wants(scatter.target):
        cleared = scatter._replace(target=g, update=blank(ct, scatter.update, g))
        ct.add(scatter.target, g if scatter.combine else cleared.emit(b))


def _read(b: Builder, scatter: Scatter) -> Value:
    """The elements of the target that the update goes to, and 0 for a slice that is dropped."""
    target, like, dims = scatter.target, scatter.update.type, scatter.dims
    for dim in dims:
        like = like.resized(dim, target.type.shape[dim], target.type.extents[dim])
    starts = [0 if dim in dims else at for dim, at in enumerate(scatter.offsets)]
    if len(dims) <= 1:
        found = views.window(b, target, like, starts, scatter.steps)
        if dims and scatter.checked:
            found = b.emit(gather.GATHER, found, *scatter.indices, dim=dims[0])
        elif dims:
            found = b.emit(gather.GATHER_OR_FILL, found, *scatter.indices, dim=dims[0], fill=0)
        return views.window(b, found, scatter.update.type)
    indices = [Expr(b, cast(b, index, DType.i64)) for index in scatter.indices]
    pairs = [*zip(indices, scatter.limits, strict=True)]
    inside = functools.reduce(operator.and_, ((x >= 0) & (x < limit) for x, limit in pairs))
    safe = [
        gather.checked(b, x.value, limit) if scatter.checked else where(inside, x).value
        for x, limit in pairs
    ]
    sides = zip(starts, like.shape, like.extents, scatter.steps, strict=True)
    found = take(
        b, target, [AxisSlice(*side) for side in sides], dict(zip(dims, safe, strict=True))
    )
    rest = iter(range(1, like.rank))
    order = [0 if at == dims[0] else None if at in dims else next(rest) for at in range(like.rank)]
    found = views.window(b, views.permute(b, found, order), scatter.update.type)
    return found if scatter.checked else _masked(b, found, inside, dims[0])


def _of_last_writes(b: Builder, scatter: Scatter, found: Value) -> Value:
    """Where a position repeats, only the last slice stays, and so has a gradient."""
    index, count = scatter.indices[0], len(scatter.dims)
    if sym.proves_le(index.type.extents[0], 1):
        return found
    numbers = positions(b, index.type, 0, gather.index_dtype(index.type.extents[0]))
    sizes = scatter.target.type.taking(scatter.dims)
    axes = frozenset().union(*(x.type.varies for x in scatter.indices))
    table = TensorType(numbers.type.dtype, sizes.shape, sizes.extents).varying(axes)
    update = views.permute(b, numbers, [0, *[None] * (count - 1)])
    writers = window_term(b.emit(EMPTY, type=table), update)
    writers = writers._replace(
        indices=scatter.indices, dims=(*range(count),), checked=scatter.checked
    )
    last = views.permute(b, _read(b, writers._replace(target=writers.emit(b))), [0])
    return _masked(b, found, Expr(b, last).equals(Expr(b, numbers)), scatter.dims[0])


def _masked(b: Builder, x: Value, kept: Expr, dim: int) -> Value:
    along = views.along(b, kept.value, dim, x.type.rank)
    return views.window(b, where(Expr(b, along), Expr(b, x)).value, x.type)
