"""Which axes of an op's operands and results are indexed together.

Work can be cut along any label: between devices, or into chunks. An axis labelled None is needed
whole, and a label that no result has is reduced.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tilewright.ir import Node, TensorType
from tilewright.ops import norms, ranking
from tilewright.ops.blocks import ASSEMBLE
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.gather import GATHER, GATHER_OR_FILL, TAKE_ALONG
from tilewright.ops.join import CONCAT, REPEAT
from tilewright.ops.matmul import MATMUL
from tilewright.ops.reduce import Reduction
from tilewright.ops.scan import CUMSUM
from tilewright.ops.unfold import FOLD, UNFOLD
from tilewright.ops.views import EXPAND, PERMUTE, RESHAPE, WINDOW

Labels = tuple[int | None, ...]
NORMALIZATIONS = (norms.SOFTMAX, norms.LOG_SOFTMAX, norms.RMS_NORM, norms.LAYER_NORM)
_ALONG_ONE_AXIS = (ranking.ARGMAX, ranking.ARGMIN, ranking.TOPK, CUMSUM, CONCAT, REPEAT, TAKE_ALONG)


class Signature(NamedTuple):
    """A label is the number of an axis of the results, or a larger one for an axis they lack."""

    operands: tuple[Labels, ...]
    results: Labels


def signature(node: Node) -> Signature | None:
    """None for an op that needs all of each operand."""
    op, attrs = node.op, node.attrs
    if not node.operands or not node.results or node.regions:
        return None
    first, type = node.operands[0].type, node.results[0].type
    if isinstance(op, Elementwise):
        return _broadcasting(node, ())
    if op in NORMALIZATIONS:
        return _broadcasting(node, attrs["dims"])
    if op in _ALONG_ONE_AXIS:
        return _broadcasting(node, (attrs["dim"],))
    if op is ASSEMBLE:
        return _broadcasting(node, (attrs["block"].dim,))
    if op is MATMUL:
        return _product(first, node.operands[1].type, type)
    if isinstance(op, Reduction):
        own = tuple(dim + type.rank * (dim in attrs["dims"]) for dim in range(type.rank))
        return Signature((own,), _all_but(type, attrs["dims"]))
    if op in (GATHER, GATHER_OR_FILL):
        return Signature((_all_but(first, (attrs["dim"],)), (attrs["dim"],)), _all_but(type, ()))
    if op.name == "conv2d":
        others = ((None,) * x.type.rank for x in node.operands[1:])
        batch = _all_but(type, (1, 2, 3))
        return Signature((batch, *others), batch)
    kept = _kept_axes(node)
    if kept is None:
        return None
    lost = set(range(type.rank)).difference(kept.values())
    return Signature((tuple(map(kept.get, range(first.rank))),), _all_but(type, lost))


def _all_but(type: TensorType, whole: Iterable[int]) -> Labels:
    left_out = set(whole)
    return tuple(None if dim in left_out else dim for dim in range(type.rank))


def _aligned(operand: TensorType, result: TensorType, labels: Labels) -> Labels:
    """The labels of an operand that broadcasts to `result`."""
    skip = result.rank - operand.rank
    return tuple(
        None if size == 1 != result.shape[skip + dim] else labels[skip + dim]
        for dim, size in enumerate(operand.shape)
    )


def _broadcasting(node: Node, whole: Iterable[int]) -> Signature:
    type = node.results[0].type
    labels = _all_but(type, whole)
    return Signature(tuple(_aligned(x.type, type, labels) for x in node.operands), labels)


def _product(left: TensorType, right: TensorType, type: TensorType) -> Signature:
    labels, depth = _all_but(type, ()), type.rank
    rows = (*_aligned(left, type, labels)[:-2], type.rank - 2, depth)
    columns = (*_aligned(right, type, labels)[:-2], depth, type.rank - 1)
    return Signature((rows, columns), labels)


def _kept_axes(node: Node) -> dict[int, int] | None:
    """Where each axis ends up whose elements a rearranging op leaves in their places."""
    attrs, source, type = node.attrs, node.operands[0].type, node.results[0].type
    if node.op is PERMUTE:
        return {dim: at for at, dim in enumerate(attrs["dims"]) if dim is not None}
    if node.op is RESHAPE:
        return {old[0]: new[0] for old, new in attrs["groups"] if len(old) == len(new) == 1}
    if node.op is EXPAND:
        return {dim: dim for dim in range(type.rank) if type.shape[dim] == source.shape[dim]}
    if node.op is WINDOW:
        still = enumerate(zip(attrs["starts"], attrs["steps"], strict=True))
        return {dim: dim for dim, moves in still if moves == (0, 1)}
    if node.op not in (UNFOLD, FOLD):
        return None
    plain, unfolded = (source, type) if node.op is UNFOLD else (type, source)
    walked = [walk.dim for walk in attrs["walks"]]
    pairs = [
        (dim, at)
        for at, (dim, step) in enumerate(attrs["walks"])
        if (walked.count(dim), step, attrs["starts"][dim]) == (1, 1, 0)
        and plain.extents[dim] == unfolded.extents[at]
    ]
    return dict(pairs) if node.op is UNFOLD else {at: dim for dim, at in pairs}
