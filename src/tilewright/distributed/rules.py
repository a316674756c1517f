"""Which shardings an op can work on as they are."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import sym
from tilewright.distributed.mesh import Axes, meets
from tilewright.distributed.shards import Sharding, joined
from tilewright.distributed.signatures import Labels, Signature
from tilewright.ir import Node, TensorType
from tilewright.layout import Split
from tilewright.ops import elementwise as ew
from tilewright.ops import reduce
from tilewright.ops.blocks import ASSEMBLE
from tilewright.ops.gather import GATHER
from tilewright.ops.join import CONCAT, REPEAT
from tilewright.ops.matmul import MATMUL
from tilewright.schedule.cuts import Cuts, along, even_cuts, moved
from tilewright.sym import Int
from tilewright.sym.bounds import exact_quotient

_LINEAR = (ew.ADD, ew.SUB, ew.NEG, reduce.SUM, reduce.MEAN, ASSEMBLE, CONCAT, REPEAT)


def numbered(cuts: Cuts, labels: Labels) -> Cuts:
    """Cuts of labels as cuts of the axes that have them."""
    return moved(cuts, lambda label: labels.index(label) if label in labels else None)


def chosen_cuts(node: Node, labels: Signature, held: Sequence[Sharding], apart: Axes) -> Cuts:
    """The cuts of an op's labels. Where operands differ the first wins, but even cuts win over
    those that a reshape left, because a weight is cut evenly and should stay where it is."""

    def is_uneven(at: int) -> bool:
        splits = (Split(cut.axis, cut.dim) for cut in held[at].cuts)
        return held[at].cuts != even_cuts(node.operands[at].type.shape, splits)

    order = sorted(range(len(held)), key=is_uneven)
    return joined((moved(held[at].cuts, labels.operands[at].__getitem__) for at in order), apart)


def kept_terms(node: Node, held: Sequence[Sharding], taken: Axes) -> list[Axes]:
    """For each operand, the axes along which the op takes it as a term of a sum."""
    op, none = node.op, [Axes()] * len(held)
    terms = [own.without(taken).partial for own in held]
    first = next((at for at, axes in enumerate(terms) if axes), None)
    if first is None:
        return none
    if op in _LINEAR:
        rest = (axis for axes in terms for axis in axes if not meets(axis, terms[first]))
        return [terms[first].union(rest) if len(held) == 2 else terms[first]] * len(held)
    is_float = all(x.type.dtype.is_float for x in (node.operands[0], node.results[0]))
    in_first = op.is_view or op in (ew.DIV, GATHER) or (op is ew.CAST and is_float)
    if op in (ew.MUL, MATMUL) or (first == 0 and in_first):
        none[first] = terms[first]
    return none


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
