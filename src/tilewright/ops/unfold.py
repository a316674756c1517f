"""Reading and writing through an affine map that may leave the tensor.

Each axis of the unfolded tensor walks along one axis of the plain one. With axes
`(Walk(0, 4), Walk(0, 1))` and start 0, element `[i, j]` stands for element `4 i + j`. Padding,
packing and the patches of a convolution are all such maps. An unfold that `slides` is of the last
kind: each has one reader, whose kernel takes it in.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright import sym
from tilewright.ir import Attrs, Builder, Evaluate, Node, Op, TensorType, Value, Work
from tilewright.ir.indexing import IndexingMaps, keeping
from tilewright.ir.numerics import convert
from tilewright.lazy import Array, np
from tilewright.sym import Int


class Walk(NamedTuple):
    """One step along an unfolded axis is `step` elements along `dim`. It is at least 1, unless the
    walks stay inside that axis."""

    dim: int
    step: Int = 1


class _Mapped(Op):
    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        return (replace(operands[0].unplaced(), shape=attrs["shape"], extents=attrs["extents"]),)

    def __call__(
        self,
        b: Builder,
        x: Value,
        like: TensorType,
        walks: Sequence[Walk],
        starts: Sequence[Int] = (),
        fill: float = 0,
    ) -> Value:
        """The result has the capacities and extents of `like`."""
        starts = tuple(starts or [0] * (x.type if self is UNFOLD else like).rank)
        sizes = {"shape": like.shape, "extents": like.extents}
        return b.emit(self, x, walks=tuple(walks), starts=starts, **sizes, fill=fill)

    def indexing(self, node: Node) -> IndexingMaps:
        source, result, walks = node.operands[0].type, node.result.type, node.attrs["walks"]
        walked, kept = [walk.dim for walk in walks], {}
        for at, (dim, step) in enumerate(walks):
            old, new = (dim, at) if self is UNFOLD else (at, dim)
            is_plain = (walked.count(dim), step, node.attrs["starts"][dim]) == (1, 1, 0)
            if is_plain and source.extents[old] == result.extents[new]:
                kept[old] = new
        return IndexingMaps([keeping(source, kept)])


class Unfold(_Mapped):
    """Reads the operand along `walks` from `starts`. Outside it, every element is `fill`."""

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        type = node.result.type
        shape = [*map(number, type.extents)]
        result = np.full(shape, convert(node.attrs["fill"], type.dtype))
        inside, places = _places(node.attrs, shape, operands[0].shape, number)
        result[inside] = operands[0][places]
        return result

    def work(self, node: Node) -> Work:
        return Work(reads=(node.operands[0].type,), writes=(node.result.type,))


class Fold(_Mapped):
    """Writes the operand along `walks`, which reach each element of the result once. What falls
    past the result's end is dropped. `starts` are all 0."""

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        result = np.empty([*map(number, node.result.type.extents)], operands[0].dtype)
        inside, places = _places(node.attrs, operands[0].shape, result.shape, number)
        result[places] = operands[0][inside]
        return result

    def work(self, node: Node) -> Work:
        return Work(reads=(node.result.type,), writes=(node.result.type,))


UNFOLD = Unfold("unfold")
FOLD = Fold("fold")


def _places(
    attrs: Attrs, unfolded: Sequence[int], plain: Sequence[int], number: Evaluate
) -> tuple[Array, tuple[Array, ...]]:
    """Which unfolded elements lie in the plain tensor, and where."""
    places = [np.full(unfolded, number(start)) for start in attrs["starts"]]
    for walk, index in zip(attrs["walks"], np.indices(unfolded, sparse=True), strict=True):
        places[walk.dim] += index * number(walk.step)
    inside = np.ones(unfolded, bool)
    for place, length in zip(places, plain, strict=True):
        inside &= (place >= 0) & (place < length)
    return inside, tuple(place[inside] for place in places)


def may_leave(attrs: Attrs, unfolded: TensorType, plain: TensorType, dim: int) -> bool:
    """Whether the walks may pass either end of an axis of the plain tensor."""
    start = attrs["starts"][dim]
    pairs = zip(attrs["walks"], unfolded.extents, strict=True)
    moves = [(walk.step, extent - 1) for walk, extent in pairs if walk.dim == dim]
    first = start + sum(step * count for step, count in moves if sym.upper_bound(step) < 0)
    last = start + sum(step * count for step, count in moves if sym.upper_bound(step) >= 0)
    return not (sym.proves_le(0, first) and sym.proves_le(last + 1, plain.extents[dim]))
