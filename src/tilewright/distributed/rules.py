"""Which shardings an op can work on as they are."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import sym
from tilewright.distributed.mesh import Axes, meets
from tilewright.distributed.shards import Sharding, joined
from tilewright.ir import Node, TensorType
from tilewright.ir.indexing import IndexingMaps
from tilewright.layout import Split
from tilewright.ops.elementwise import CAST
from tilewright.schedule.cuts import Cuts, along, even_cuts, moved
from tilewright.sym import Int
from tilewright.sym.bounds import exact_quotient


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


def regrouped(node: Node, held: Cuts) -> tuple[Cuts, Cuts]:
    """The cuts that a reshape's operand needs, and those of its result. A cut survives on the
    outermost axis of a group, and moves to the nearest whole row if it falls inside one."""
    source, type = node.operands[0].type, node.result.type
    before: Cuts = ()
    after: Cuts = ()
    for sources, targets in node.attrs["groups"]:
        old, new = _outermost(source, sources), _outermost(type, targets)
        if old is None or new is None:
            continue
        cuts = along(held, old[0])
        scaled = _scaled(cuts, old[1], *new)
        if scaled is None:
            scaled = even_cuts(type.shape, (Split(cut.axis, new[0]) for cut in cuts))
            cuts = _scaled(scaled, new[1], *old) or ()
        if cuts:
            before, after = before + cuts, after + scaled
    return before, after


def _outermost(type: TensorType, dims: Sequence[int]) -> tuple[int, Int] | None:
    """The first of these axes that is no unit, and the elements in one step along it."""
    wide = [dim for dim in dims if not type.is_unit(dim)]
    if not wide or any(type.shape[dim] != type.extents[dim] for dim in wide[1:]):
        return None
    step = sym.product(type.shape[dim] for dim in wide[1:])
    return (wide[0], step) if sym.lower_bound(step) > 0 else None


def _scaled(cuts: Cuts, step: Int, dim: int, new_step: Int) -> Cuts | None:
    result: Cuts = ()
    for cut in cuts:
        length = exact_quotient(cut.length * step, new_step)
        if length is None:
            return None
        result += (cut._replace(dim=dim, length=length),)
    return result
