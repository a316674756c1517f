"""Which shardings an op can work on as they are."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import sym
from tilewright.distributed.mesh import Axes, meets
from tilewright.distributed.shards import Sharding, joined
from tilewright.ir import Builder, Node, Region, TensorType, Value
from tilewright.ir.indexing import IndexingMaps
from tilewright.layout import Split
from tilewright.ops.elementwise import ADD, CAST
from tilewright.ops.gather import GATHER, TAKE_ALONG
from tilewright.ops.matmul import MATMUL
from tilewright.ops.scatter import Scatter
from tilewright.ops.shapes import axis_of
from tilewright.ops.views import RESHAPE, WINDOW, expand, permute, window
from tilewright.schedule.cuts import Cuts, along, even_cuts, moved
from tilewright.sym import Int
from tilewright.sym.bounds import exact_quotient

Steps = dict[int, Int]
"""The axes of a group that are no units, outermost first, and the elements in a step along each."""


def chosen_cuts(node: Node, maps: IndexingMaps, held: Sequence[Sharding], apart: Axes) -> Cuts:
    """The cuts of an op's loops. Where operands differ the first wins, but even cuts win over
    those that a reshape left, because a weight is cut evenly and should stay where it is."""

    def is_uneven(at: int) -> bool:
        splits = (Split(cut.axis, cut.dim) for cut in held[at].cuts)
        return held[at].cuts != even_cuts(node.operands[at].type.shape, splits)

    order = sorted(range(len(held)), key=is_uneven)
    return joined((moved(held[at].cuts, maps.cut_by[at].__getitem__) for at in order), apart)


def kept_terms(node: Node, held: Sequence[Sharding], taken: Axes) -> list[Axes]:
    """For each operand, the axes along which the op takes it as a term of a sum."""
    terms = [own.without(taken).partial for own in held]
    first = next((at for at, axes in enumerate(terms) if axes), None)
    wraps = node.op is CAST and not node.operands[0].type.dtype.is_float
    if first is None or wraps:
        return [Axes()] * len(held)
    group, kept = node.op.linear_with(first, node.attrs), terms[first]
    if len(held) == 2 and 1 in group:
        kept = kept.union(axis for axis in terms[1] if not meets(axis, kept))
    return [kept if at in group else Axes() for at in range(len(held))]


def regroups(node: Node) -> bool:
    """Whether runs of its operand's elements become runs of its result's, in order."""
    return node.op is RESHAPE or node.op.ratio(node) is not None


def regrouped(node: Node, held: Cuts) -> tuple[Cuts, Cuts]:
    """The cuts that such an op's operand needs, and those of its result. A cut survives on the
    outermost axis of a group, and moves to the nearest whole row if it falls inside one. Where
    that leaves each device one row, the next axis is the outermost."""
    before: Cuts = ()
    after: Cuts = ()
    for old, new in _groups(node):
        cuts: Cuts = ()
        for dim in old:
            cuts += (own := along(held, dim))
            if not own or own[-1].length != 1:
                break
        scaled = _scaled(cuts, old, new)
        if scaled is None:
            splits = (Split(cut.axis, next(iter(new))) for cut in cuts)
            scaled = even_cuts(node.result.type.shape, splits)
            cuts = _scaled(scaled, new, old) or ()
        if cuts:
            before, after = before + cuts, after + scaled
    return before, after


def _groups(node: Node) -> list[tuple[Steps, Steps]]:
    source, type = node.operands[0].type, node.result.type
    if ratio := node.op.ratio(node):
        steps = {dim: ratio if dim == node.attrs["dim"] else (1, 1) for dim in source.long_dims()}
        return [({dim: n}, {dim: m}) for dim, (m, n) in steps.items()]
    pairs = ((_steps(source, old), _steps(type, new)) for old, new in node.attrs["groups"])
    return [(old, new) for old, new in pairs if old and new]


def _steps(type: TensorType, dims: Sequence[int]) -> Steps:
    wide = type.long_dims(dims)
    steps = dict(zip(wide, sym.row_major([type.shape[dim] for dim in wide]), strict=True))
    is_dense = all(type.shape[dim] == type.extents[dim] for dim in wide[1:])
    return steps if is_dense and all(sym.lower_bound(n) > 0 for n in steps.values()) else {}


def _scaled(cuts: Cuts, old: Steps, new: Steps) -> Cuts | None:
    result: Cuts = ()
    dims = [*new]
    for cut in cuts:
        length = exact_quotient(cut.length * old[cut.dim], new[dims[0]])
        if length is None and result and result[-1].length == 1 and dims[1:]:
            del dims[0]
            length = exact_quotient(cut.length * old[cut.dim], new[dims[0]])
        if length is None:
            return None
        result += (cut._replace(dim=dims[0], length=length),)
    return result


def picked_products(body: Region) -> dict[Node, TensorType]:
    """The gathers of whole matrices that only a matmul reads, as in `x @ w[chosen]`, and the type
    of its result."""
    found = {}
    for node in body.walk():
        if node.op is GATHER and node.attrs["dim"] < node.result.type.rank - 2:
            reader, *others = body.inner_users[node.result] or [None]
            while reader and reader.op.is_view and not others:
                reader, *others = body.inner_users[reader.result] or [None]
            if reader and reader.op is MATMUL and not others:
                found[node] = reader.result.type
    return found


def searches_shards(node: Node, cuts: Cuts, product: TensorType | None) -> bool:
    """Whether each device looks the indices up in its own rows of a table with these cuts, and
    the results are summed, or else the `product` that is made of them. Otherwise the table is
    gathered, which is less to send if it is the smaller."""
    if node.op not in (GATHER, TAKE_ALONG) or not cuts:
        return False
    table, type, dim = node.operands[0].type, node.result.type, node.attrs["dim"]
    last = sum((cut.axis.size - 1) * cut.length for cut in cuts)
    is_smaller = sym.proves_le(table.extents[dim], 2 * type.extents[dim])
    if product:
        is_smaller &= sym.proves_le(table.elements, 2 * product.elements)
    return is_summable(type) and sym.proves_le(last + 1, table.extents[dim]) and not is_smaller


def mask_after(b: Builder, node: Node, at: int, mask: Value) -> Value | None:
    """A mask that broadcasts to an operand, as one of the result. None if the op mixes elements
    that it tells apart."""
    if node.axes or len(node.results) != 1 or not (maps := node.op.indexing(node)):
        return None
    source, result = node.operands[at].type.unplaced(), node.result.type.unplaced()
    wide = {*mask.type.long_dims()}
    if node.op is RESHAPE:
        level = [pair for pair in node.attrs["groups"] if wide.isdisjoint(pair[0])]
        olds, news = ([dim for pair in level for dim in pair[side]] for side in (0, 1))
        whole = expand(b, mask, source.collapsed(olds))
        return b.emit(RESHAPE, whole, **node.attrs_for(result.collapsed(news)))
    if node.op is WINDOW:
        starts = [start * (dim in wide) for dim, start in enumerate(node.attrs["starts"])]
        like = result.collapsed({*range(result.rank)} - wide)
        return window(b, mask, like, starts, node.attrs["steps"])
    behind = {maps.cut_by[at][dim]: dim for dim in wide}
    dims = [*map(behind.get, range(result.rank))]
    pairs = [(axis_of(source, x), axis_of(result, n)) for n, x in enumerate(dims) if x is not None]
    return permute(b, mask, dims) if sum(x == y for x, y in pairs) == len(wide) else None


def adds_terms(node: Node) -> bool:
    """Whether each device adds its own slices of a scatter's update to a term of the result.
    Otherwise the update is gathered, which is less to send if it is the smaller."""
    own = Scatter.of(node)
    is_smaller = sym.proves_le(own.update.type.elements, own.target.type.elements)
    return own.combine is ADD and bool(own.dims) and not is_smaller


def spanned(node: Node) -> list[int]:
    """The axes of an insert or a scatter along which the update starts where the target does."""
    steps = node.attrs.get("steps") or [1] * node.result.type.rank
    moves = enumerate(zip(node.attrs["offsets"], steps, strict=True))
    return [dim for dim, move in moves if move == (0, 1) and dim not in node.attrs.get("dims", ())]


def is_summable(type: TensorType) -> bool:
    """Whether the devices may each hold a term of it."""
    return type.dtype.bits >= 16
