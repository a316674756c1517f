"""Builds the nests that stand for a scan or a sort whose axis is longer than a tile."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright import sym
from tilewright.ir import DType, Op
from tilewright.lower import host
from tilewright.lower.buffers import Frame
from tilewright.lower.nest import CONSTANT, LOAD, Access, Nest, Term
from tilewright.lower.ordered import OrderedNest
from tilewright.sym import Int

Arm = Callable[[], list[host.Statement]]


def either(condition: Int, then: Arm, otherwise: Arm) -> list[host.Statement]:
    if isinstance(condition, int):
        return then() if condition else otherwise()
    return [host.If(condition, then(), otherwise())]


def term_of(op: Op, *args: Term | float) -> Term:
    """A number takes the dtype of the last term."""
    dtype = [x for x in args if isinstance(x, Term)][-1].dtype
    terms = tuple(x if isinstance(x, Term) else Term(CONSTANT, dtype, value=x) for x in args)
    return Term(op, DType.bool if getattr(op, "unit", "") == "predicate" else dtype, terms)


def load_of(access: Access) -> Term:
    return Term(LOAD, access.dtype, access=access)


class LongAxis:
    def __init__(self, compute: host.Compute, nest: OrderedNest, frame: Frame) -> None:
        self.compute, self.nest, self.frame = compute, nest, frame
        self.axis, self.length = nest.axis, nest.extents[nest.axis]

    def step(self, nest: Nest, name: str = "") -> list[host.Statement]:
        compute = self.compute._replace(nest=nest)
        return [compute._replace(summary=name, result=name) if name else compute]

    def resized(self, *sizes: Int) -> tuple[Int, ...]:
        """The extents, with these loops in the place of the ordered one."""
        return (*self.nest.extents[: self.axis], *sizes, *self.nest.extents[self.axis + 1 :])

    def temporary(self, dtype: DType, extents: Sequence[Int], order: Sequence[int]) -> Access:
        """Dense, with its loops in `order`, innermost last."""
        room = [sym.static_bound(extents[axis]) for axis in order]
        strides = {axis: sym.product(room[at + 1 :]) for at, axis in enumerate(order)}
        buffer = self.frame.reserve(sym.product(room) * dtype.itemsize)
        return Access(buffer, dtype, 0, tuple(map(strides.get, range(len(extents)))))

    def cut(self, access: Access, *pitches: Int | None) -> Access:
        """With a loop for each pitch in the place of the ordered one."""
        step, axis = access.strides[self.axis], self.axis
        steps = (None if step is None or pitch is None else step * pitch for pitch in pitches)
        strides = (*access.strides[:axis], *steps, *access.strides[axis + 1 :])
        return access._replace(strides=strides, guards=())

    def position(self, *pitches: Int | None, start: Int = 0) -> Access:
        position = self.nest.ordered[0].access
        assert position is not None
        return self.cut(position, *pitches)._replace(offset=start)

    def taken(self, access: Access | None, at: Term, loops: int = 1) -> Term:
        """The element of a row at a computed position, in a nest with these `loops` for the row."""
        assert access is not None
        return Term(
            LOAD, access.dtype, (at,), self.cut(access, *[None] * loops), access.step(self.axis)
        )
