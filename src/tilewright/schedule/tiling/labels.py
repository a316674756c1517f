"""Which part of each axis a tile is, and how that passes through an op's indexing maps."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from tilewright import sym
from tilewright.ir import Node, TensorType
from tilewright.ir.indexing import AxisKind
from tilewright.ops.views import RESHAPE
from tilewright.sym import Int, Var, VarKind
from tilewright.sym.bounds import exact_quotient


class Refused(Exception):
    """Why a value cannot be computed tile by tile."""


class LoopIndex(Var):
    """Along a loop or an axis of this `length`. A kernel puts its own variables in its place."""

    def __init__(self, length: Int, name: str = "at") -> None:
        super().__init__(name, 0, length - 1, VarKind.LOOP)
        self.length = length

    def __bool__(self) -> bool:
        return True


class Block(NamedTuple):
    """As many elements as one step of `loop` takes."""

    loop: LoopIndex
    start: Int
    period: int = 0
    """If not 0, the step must divide this, as the positions in a page must not cross its end."""
    per: int = 1
    """Each element stands for this many positions, as a short page does for its rows."""


Label: TypeAlias = "Block | Int | None"
"""A number stands for the one element at that index, and None for the whole axis."""
Labels: TypeAlias = "tuple[Label, ...]"


class Space(NamedTuple):
    """The loops of a kernel. Each variable is a position along its loop."""

    items: tuple[LoopIndex, ...] = ()
    """Parallel, one element at a time."""
    rows: LoopIndex | None = None
    columns: LoopIndex | None = None
    """These two are parallel, a block at a time."""
    keys: LoopIndex | None = None
    """The loop that is reduced, in a sweep that each tile of the result makes."""

    @property
    def loops(self) -> frozenset[LoopIndex]:
        return frozenset(filter(None, (*self.items, self.rows, self.columns, self.keys)))

    @property
    def turned(self) -> Space:
        return self._replace(rows=self.keys, keys=self.rows)

    @property
    def blocks(self) -> list[LoopIndex]:
        return [var for var in (self.rows, self.columns) if var]


def fitted(type: TensorType, labels: Sequence[Label]) -> Labels:
    """An axis of one element is always whole."""
    return tuple(None if n == 1 else x for n, x in zip(type.shape, labels, strict=True))


def start_of(label: Label) -> Int:
    return label.start if isinstance(label, Block) else 0 if label is None else label


def axis_along(loop: LoopIndex | None, labels: Labels) -> int | None:
    blocks = (dim for dim, x in enumerate(labels) if isinstance(x, Block) and x.loop is loop)
    return next(blocks, None)


def pulled(node: Node, labels: Labels, summed: Label = None, least: int = 1) -> list[Labels] | None:
    """Those of each operand, from those of the result and of the loop that it reduces. A reshape
    leaves the step a multiple of `least`."""
    if node.op is RESHAPE:
        groups = [pair[::-1] for pair in node.attrs["groups"]]
        before = _regrouped(labels, node.result.type, node.operands[0].type, groups, least)
        return None if before is None else [before]
    if not (maps := node.op.indexing(node)):
        return None
    found = maps.pull((*labels, *[summed] * maps.reduced), None)
    return [fitted(x.type, own) for x, own in zip(node.operands, found, strict=True)]


def pushed(node: Node, at: int, labels: Labels) -> tuple[Labels, list[Label]] | None:
    """Those of the result and of the loops that it reduces, from those of one operand."""
    if node.op is RESHAPE:
        after = _regrouped(labels, node.operands[0].type, node.result.type, node.attrs["groups"])
        return None if after is None else (after, [])
    if not (maps := node.op.indexing(node)):
        return None
    rank = node.results[0].type.rank
    loops: list[Label] = [None] * (rank + maps.reduced)
    for (kind, loop), label in zip(maps.operands[at], labels, strict=True):
        if loop is None and label is not None:
            return None
        if loop is not None and kind is not AxisKind.BROADCAST:
            loops[loop] = label
    return tuple(loops[:rank]), loops[rank:]


def _regrouped(
    labels: Labels,
    old: TensorType,
    new: TensorType,
    groups: Iterable[tuple[Sequence[int], Sequence[int]]],
    least: int = 1,
) -> Labels | None:
    """Of the same elements in another shape, if they are a box in that too."""
    after: list[Label] = [None] * new.rank
    for olds, news in groups:
        olds, news = (
            [d for d in dims if t.shape[d] != 1] for t, dims in ((old, olds), (new, news))
        )
        own = [labels[dim] for dim in olds]
        if all(label is None for label in own):
            continue
        if not news or None in own or any(isinstance(label, Block) for label in own[:-1]):
            return None
        index: Int = 0
        for dim in olds:
            index = index * old.shape[dim] + start_of(labels[dim])
        whole = index
        for dim in news[:0:-1]:
            index, after[dim] = _divided(index, new.shape[dim])
        after[news[0]] = index
        if isinstance(block := own[-1], Block):
            outer, size = _divided(whole, new.shape[news[-1]])[0], new.shape[news[-1]]
            if len(news) > 1 and block.loop in sym.free_vars([outer]):
                is_aligned = isinstance(size, int) and sym.is_multiple(whole - block.loop, size)
                if not (isinstance(size, int) and is_aligned) or block.per > 1:
                    return None
                if size % least:
                    if least % size or len(news) > 2:
                        return None
                    after[news[0]], after[news[1]] = Block(block.loop, outer, per=size), None
                    continue
                block = block._replace(period=size)
            after[news[-1]] = block._replace(start=start_of(after[news[-1]]))
    return tuple(after)


def _divided(index: Int, size: Int) -> tuple[Int, Int]:
    """The quotient and the remainder. It sees `item * size + row` for an open size too."""
    terms = sym.summands(index)
    quotients = (exact_quotient(term, size) for term in terms if isinstance(size, sym.Sym))
    whole = sum(each for each in quotients if each is not None)
    rest = index - whole * size
    if sym.proves_le(0, rest) and sym.proves_le(rest, size - 1):
        return whole, rest
    return whole + sym.floordiv(rest, size), sym.mod(rest, size)
