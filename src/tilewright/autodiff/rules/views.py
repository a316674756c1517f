"""The transposes of ops that move elements by index arithmetic."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import sym
from tilewright.autodiff.algebra import Expr, varying
from tilewright.autodiff.cotangents import Cotangents, is_whole, varying_along, window_term
from tilewright.autodiff.rules.table import rule
from tilewright.ir import DType, Node, Storage, TensorType, Value
from tilewright.ops import views
from tilewright.ops.bits import SPREAD
from tilewright.ops.blocks import ASSEMBLE
from tilewright.ops.generate import fill, positions
from tilewright.ops.join import CONCAT
from tilewright.ops.packing import PACK, PAD
from tilewright.ops.reshard import RESHARD
from tilewright.ops.scatter import Scatter
from tilewright.ops.slicing import INSERT
from tilewright.ops.unfold import FOLD, UNFOLD, Walk
from tilewright.sym import Int


def _terms(ct: Cotangents, y: Value, can_pass: bool) -> list[Scatter]:
    """Those of a view's cotangent, which stay apart if each is smaller than the view."""
    if not can_pass or any(map(is_whole, ct.terms[y])):
        ct.total(y)
    return ct.terms[y]


@rule(views.WINDOW)
def window(ct: Cotangents, node: Node) -> None:
    b, (x,), y = ct.b, node.operands, node.result
    starts, steps, block = node.attrs["starts"], node.attrs["steps"], node.attrs.get("block")
    if block and block.axis not in x.type.varies | b.scope.control:
        ct.add(x, b.emit(ASSEMBLE, ct.total(y), block=block))
        return
    is_flip = y.type.extents == x.type.extents and set(steps) <= {1, -1} and -1 in steps
    if is_flip and any(map(is_whole, ct.terms[y])):
        ct.add(x, views.window(b, ct.total(y), x.type, starts, steps))
        return
    sides = [*zip(starts, steps, y.type.extents, strict=True)]
    indexed = (dim for term in ct.terms[y] for dim in term.dims)
    for term in _terms(ct, y, all(sides[dim] == (0, 1, x.type.extents[dim]) for dim in indexed)):
        walks = zip(starts, steps, term.offsets, strict=True)
        offsets = tuple(start + step * at for start, step, at in walks)
        strides = tuple(step * own for step, own in zip(steps, term.steps, strict=True))
        ct.add_term(term._replace(target=x, offsets=offsets, steps=strides))


@rule(views.PERMUTE)
def permute(ct: Cotangents, node: Node) -> None:
    b, (x,), y, dims = ct.b, node.operands, node.result, node.attrs["dims"]
    back = [dims.index(dim) if dim in dims else None for dim in range(x.type.rank)]
    new = [at for at, dim in enumerate(dims) if dim is None]
    can_pass = all(
        len(term.dims) <= 1
        and all(at not in term.dims and term.update.type.is_unit(at) for at in new)
        for term in ct.terms[y]
    )
    for term in _terms(ct, y, can_pass):
        moved = term._replace(
            target=x,
            update=views.permute(b, term.update, back),
            dims=tuple(dims[at] for at in term.dims),
            offsets=tuple(0 if at is None else term.offsets[at] for at in back),
            steps=tuple(1 if at is None else term.steps[at] for at in back),
        )
        ct.add_term(moved)


@rule(views.RESHAPE)
def reshape(ct: Cotangents, node: Node) -> None:
    """Small terms are added to the operand's sum where it lies, as a loop must do it."""
    b, (x,), y = ct.b, node.operands, node.result
    is_small = not any(is_whole(term) or varying_along(term) for term in ct.terms[y])
    if is_small and ct.has(x) and not (b.scope.control or ct.axes_of(x)):
        ct.add(y, b.emit(views.RESHAPE, ct.total(x), **node.attrs))
        ct.terms[x].clear()
    ct.add(x, views.unreshape(b, ct.total(y), node, x.type))


@rule(views.EXPAND)
def expand(ct: Cotangents, node: Node) -> None:
    ct.add_broadcast(node.operands[0], ct[node.result], node.result.type)


@rule(RESHARD)
def reshard(ct: Cotangents, node: Node) -> None:
    """The gradient of an argument that does not say how it is split is left as it is used."""
    (x,), y = node.operands, node.result
    splits = x.type.layout.splits or (() if x.node else y.type.layout.splits)
    attrs = {"shape": x.type.shape, "splits": splits, "storage": Storage.gmem}
    ct.add(x, ct.b.emit(RESHARD, ct.total(y), **attrs))


@rule(ASSEMBLE)
def assemble(ct: Cotangents, node: Node) -> None:
    b, (x,), block = ct.b, node.operands, node.attrs["block"]
    length = sym.ceildiv(block.capacity, block.axis.size)
    starts = [block.axis * length if dim == block.dim else 0 for dim in range(x.type.rank)]
    own = views.window(b, ct.total(node.result), x.type, starts, block=block)
    ct.add(x, varying(b, own, frozenset([block.axis])))


@rule(INSERT)
def insert(ct: Cotangents, node: Node) -> None:
    b, (target, update), attrs = ct.b, node.operands, node.attrs
    g, shared = ct.total(node.result), node.op.merges(attrs)
    if ct.wants(update):
        ct.add(update, varying(b, views.window(b, g, update.type, attrs["offsets"]), shared))
    if node in ct.activity.first_writes:
        ct.add(target, g)
    elif ct.wants(target):
        ct.add(
            target, b.emit(INSERT, g, blank(ct, update, g), offsets=attrs["offsets"], shared=shared)
        )


def blank(ct: Cotangents, update: Value, g: Value) -> Value:
    """Zeros to write into `g`, in the place of an update."""
    type = TensorType(g.type.dtype, update.type.shape, update.type.extents)
    return fill(ct.b, type, 0)


@rule(CONCAT)
def concat(ct: Cotangents, node: Node) -> None:
    dim, type = node.attrs["dim"], node.result.type
    starts: list[Int] = [0] * type.rank
    for x in node.operands:
        part = type.resized(dim, x.type.shape[dim], x.type.extents[dim])
        ct.add(x, views.window(ct.b, ct.total(node.result), part, starts))
        starts[dim] += part.extents[dim]


@rule(PAD)
def pad(ct: Cotangents, node: Node) -> None:
    (x,) = node.operands
    ct.add(x, views.window(ct.b, ct.total(node.result), x.type, node.attrs["before"]))


@rule(PACK)
def pack(ct: Cotangents, node: Node) -> None:
    (x,) = node.operands
    ct.add(x, FOLD(ct.b, ct.total(node.result), x.type, node.attrs["tiling"].walks))


@rule(FOLD)
def fold(ct: Cotangents, node: Node) -> None:
    (x,) = node.operands
    ct.add(x, UNFOLD(ct.b, ct.total(node.result), x.type, node.attrs["walks"]))


@rule(UNFOLD)
def unfold(ct: Cotangents, node: Node) -> None:
    _add_along(ct, node, node.attrs["walks"], node.attrs["starts"])


@rule(views.STRIDED)
def strided(ct: Cotangents, node: Node) -> None:
    _add_along(ct, node, [Walk(0, stride) for stride in node.attrs["strides"]], [0])


def _add_along(ct: Cotangents, node: Node, walks: Sequence[Walk], starts: Sequence[Int]) -> None:
    """Adds each element of the cotangent where it was read, if that is inside the operand."""
    b, (x,), g = ct.b, node.operands, ct.total(node.result)
    places = [Expr(b, fill(b, TensorType.whole(DType.i64, ()), start)) for start in starts]
    for at, (dim, step) in enumerate(walks):
        places[dim] += Expr(b, positions(b, g.type, at, DType.i64, step))
    term = window_term(x, g)._replace(checked=False)
    ct.add_term(term.by(b, {dim: place.value for dim, place in enumerate(places)}))


@rule(SPREAD)
def spread(ct: Cotangents, node: Node) -> None:
    b, (x,), g = ct.b, node.operands, ct.total(node.result)
    dim, count, rank = node.attrs["dim"], node.attrs["count"], x.type.rank
    like = x.type.taking([*range(rank), None]).resized(rank, count, count)
    walks = [*(Walk(at, count if at == dim else 1) for at in range(rank)), Walk(dim)]
    total = Expr(b, UNFOLD(b, g, like, walks)).reduce([rank])
    ct.add(x, views.permute(b, total.value, range(rank)))
