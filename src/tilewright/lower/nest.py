"""A kernel as loops around one expression. This is all that a back end needs to know of it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeAlias

from tilewright import sym
from tilewright.ir import DType, Node, Op
from tilewright.ir.indexing import AxisKind
from tilewright.lower.buffers import Buffer
from tilewright.ops.elementwise import CAST, Elementwise
from tilewright.ops.reduce import Reduction
from tilewright.sym import Int

Strides: TypeAlias = "tuple[Int | None, ...]"


class Jump(NamedTuple):
    """A move of `stride` elements for each whole `period` in the number that `counter` gives."""

    counter: Access
    period: Int
    """It is open only in the merged loops of a convolution on the CPU."""
    stride: Int

    @property
    def size(self) -> int:
        """The period, or the most that an open one can be."""
        return sym.upper_bound(self.period)

    @staticmethod
    def along(axis: int, loops: int, period: Int, stride: Int) -> Jump:
        return Jump(counter(axis, loops), period, stride)

    def counts(self, axis: int) -> bool:
        """Whether its counter is that loop's index, and its period is fixed."""
        counter = self.counter
        is_index = counter.axes == {axis} and (counter.offset, counter.step(axis)) == (0, 1)
        return is_index and isinstance(self.period, int)


def counter(axis: int, loops: int) -> Access:
    """The index of one of so many loops."""
    return Access(None, DType.i64, 0, tuple(1 if at == axis else None for at in range(loops)))


def mixed_radix(step: Int, jumps: Iterable[tuple[int, Int]]) -> list[tuple[int, Int]]:
    """The place and the stride of each digit, from the size and the stride of each jump."""
    digits = [(1, step)]
    for size, further in sorted(jumps, key=lambda jump: jump[0]):
        place, stride = digits[-1]
        digits.append((size, further + stride * (size // place)))
    return digits


class Access(NamedTuple):
    """`offset` plus each loop's index times its stride: an element of `buffer`, or, without one,
    that number itself. A stride of None marks a loop that it may be hoisted out of."""

    buffer: Buffer | None
    dtype: DType
    offset: Int
    strides: Strides
    guards: tuple[tuple[Access, Int], ...] = ()
    """The element exists only where each of these numbers is at least 0 and below its limit.
    Elsewhere a load gives its term's `value`, and a store does nothing."""
    jumps: tuple[Jump, ...] = ()
    """Further moves, such as those of an operand whose elements repeat."""

    def step(self, axis: int) -> Int:
        stride = self.strides[axis]
        return 0 if stride is None else stride

    def digits(self, axis: int) -> list[tuple[int, Int]]:
        """A loop's index in a mixed radix: the place of each digit, and its stride."""
        own = (jump for jump in self.jumps if jump.counter.step(axis) == 1)
        return mixed_radix(self.step(axis), ((jump.size, jump.stride) for jump in own))

    def repeats(self, axis: int) -> int:
        """How many trips of a loop read one element."""
        pairs = itertools.pairwise(self.digits(axis))
        return math.prod(above // place for (place, stride), (above, _) in pairs if stride == 0)

    def pitch(self, axis: int) -> Int:
        """From one element to the next that differs, along a loop that may repeat each."""
        return next((stride for _, stride in self.digits(axis) if stride != 0), 0)

    @property
    def is_constant(self) -> bool:
        return self.buffer is not None and self.buffer.is_constant

    @property
    def moving(self) -> list[int]:
        """The loops along which it has a stride that is not 0."""
        return [axis for axis in range(len(self.strides)) if self.step(axis) != 0]

    @property
    def axes(self) -> frozenset[int]:
        return frozenset(axis for axis, stride in enumerate(self.strides) if stride is not None)


LOAD = Op("load")
"""Reads `access`. An argument is an index, which moves the read by `value` elements each."""
INDEX = Op("index")
"""The number that `access` gives."""
CONSTANT = Op("constant")
STORE = Op("store")
"""Leaves its argument at `access`: see `Nest.stores`. On a GPU it may have an index too, as a load
may, and leaves nothing where that is negative. Such a store as the root stands for `out`."""
AFTER = Op("after")
"""Its second argument. The first is a store that nothing reads."""
ROUNDED = 1
"""As the `value` of a product: it may not be fused into a sum."""


class Partial(Op):
    """Reduces its argument along the kept loops that its store does not run along, within each of
    the nest's `parts`. Only a store takes it. Each part's results lie `value` further on."""

    def __init__(self, reduction: Reduction) -> None:
        super().__init__(f"partial_{reduction.name}")
        self.reduction = reduction


partial = functools.cache(Partial)


@dataclass(frozen=True, eq=False)
class Term:
    """`op` is one of those above, an elementwise op or a reduction."""

    op: Op
    dtype: DType
    args: tuple[Term, ...] = ()
    access: Access | None = None
    value: float | Int = 0
    check: Node | None = None
    """For the check of an index, what it reports. `value` is the extent."""

    @property
    def reduces(self) -> bool:
        return isinstance(self.op, Reduction)

    def cast(self, dtype: DType) -> Term:
        return self if self.dtype is dtype else Term(CAST, dtype, (self,))

    def over(self, new: Mapping[Term, Term]) -> Term:
        """A copy that takes the `new` term for each of its arguments."""
        return replace(self, args=tuple(map(new.__getitem__, self.args)))

    def walk(self) -> list[Term]:
        """It and all that it needs, each after its arguments."""
        seen: dict[Term, None] = {}

        def visit(term: Term) -> None:
            if term not in seen:
                for arg in term.args:
                    visit(arg)
                seen[term] = None

        visit(self)
        return list(seen)


Store: TypeAlias = tuple[Term, Access]


class Scattering(NamedTuple):
    """How a nest stores a root that is a `SCATTER` of a value and some indices."""

    strides: tuple[Int, ...]
    """Each index moves the store by this many elements."""
    limits: tuple[Int, ...]
    """Nothing is stored unless each index is at least 0, and below its limit."""
    combine: Elementwise | None
    order: str
    """`unique`, `atomic`, or `kept`: the loops along which `out` does not move run in order."""


@dataclass(frozen=True, eq=False)
class Nest:
    """Stores `root` to `out` at each point of the loops that `out` runs along."""

    extents: tuple[Int, ...]
    reduced: tuple[int, ...]
    root: Term
    out: Access
    from_matrices: bool = False
    """The program multiplies two matrices here. The loops cannot tell that from a batch of
    matrix-vector products, which the CPU splits and merges by other rules."""
    scatter: Scattering | None = None
    slides: bool = False
    """It reads the windows of a convolution or of a pool."""
    parts: Int = 0
    """With `Partial` terms, how many parts share their loops. The back end deals the trips out,
    by the sizes alone, and a part that gets none stores the identity."""

    @functools.cached_property
    def terms(self) -> list[Term]:
        return self.root.walk()

    @functools.cached_property
    def axes(self) -> dict[Term, frozenset[int]]:
        """The loops that each term depends on."""
        axes: dict[Term, frozenset[int]] = {}
        for term in self.terms:
            own = term.access.axes if term.access else frozenset()
            own = own.union(*(axes[arg] for arg in term.args))
            is_whole = term.reduces or term.op.along is AxisKind.SCANNED
            axes[term] = frozenset(self.kept) if term.reduces else own | {*self.kept * is_whole}
        return axes

    @property
    def kept(self) -> list[int]:
        return [axis for axis in range(len(self.extents)) if axis not in self.reduced]

    @property
    def accesses(self) -> list[Access]:
        direct = [term.access for term in self.terms if term.access] + [self.out]
        counters = [jump.counter for access in direct for jump in access.jumps]
        return [index for access in direct for index, _ in access.guards] + counters + direct

    @functools.cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(access.buffer for access in self.accesses if access.buffer))

    @functools.cached_property
    def loaded(self) -> frozenset[Buffer]:
        loads = (term.access for term in self.terms if term.op is LOAD)
        return frozenset(x.buffer for x in loads if x and x.buffer)

    @property
    def stores(self) -> list[Store]:
        if self.root.op is not AFTER:
            return [(self.root, self.out)]
        others = ((x.args[0], x.access) for x in self.terms if x.op is STORE and x.access)
        return [*others, (self.root.args[-1], self.out)]

    def storing(self, stores: Sequence[Store]) -> Self:
        (*others, (last, out)), earlier = stores, None
        for term, access in others:
            stored = Term(STORE, term.dtype, (term,), access)
            earlier = Term(AFTER, term.dtype, (earlier, stored)) if earlier else stored
        return replace(
            self, root=Term(AFTER, last.dtype, (earlier, last)) if earlier else last, out=out
        )

    @property
    def dealt(self) -> list[int]:
        """The loops whose trips are dealt among the `parts`."""
        outs = [out for term, out in self.stores if isinstance(term.op, Partial)]
        return [axis for axis in self.kept if outs and axis not in outs[0].axes]

    @functools.cached_property
    def written(self) -> frozenset[Buffer]:
        stores = (term.access for term in self.terms if term.op is STORE)
        return frozenset(x.buffer for x in (self.out, *stores) if x and x.buffer)

    @property
    def reductions(self) -> list[Term]:
        return [term for term in self.terms if term.reduces]

    @property
    def gathers(self) -> bool:
        return any(term.op is LOAD and term.args for term in self.terms)

    @property
    def has_checks(self) -> bool:
        return any(term.check for term in self.terms)

    @property
    def results(self) -> Int:
        """The points of the kept loops."""
        return sym.product(self.extents[axis] for axis in self.kept)

    @property
    def most_points(self) -> int:
        """Of all its loops."""
        return sym.upper_bound(sym.product(self.extents))

    def reads(self, buffer: Buffer | None) -> list[Term]:
        return [term for term in self.terms if term.access and term.access.buffer is buffer]

    def reads_ahead(self) -> bool:
        """Whether it reads its output's buffer anywhere but at the element it then writes."""
        return any(term.access != self.out or term.args for term in self.reads(self.out.buffer))

    def replacing(self, changes: Mapping[Term, Term]) -> Self:
        new: dict[Term, Term] = {}
        for term in self.terms:
            new[term] = changes.get(term) or term.over(new)
        return replace(self, root=new[self.root])

    def with_accesses(self, change: Callable[[Access], Access]) -> Self:
        """`change` also sees the numbers in guards and jumps, before the access that has them."""

        def moved(access: Access) -> Access:
            guards = tuple((moved(index), limit) for index, limit in access.guards)
            jumps = tuple(jump._replace(counter=moved(jump.counter)) for jump in access.jumps)
            return change(access._replace(guards=guards, jumps=jumps))

        new: dict[Term, Term] = {}
        for term in self.terms:
            args = tuple(new[arg] for arg in term.args)
            new[term] = replace(term, args=args, access=term.access and moved(term.access))
        return replace(self, root=new[self.root], out=moved(self.out))

    def with_strides(self, change: Callable[[Strides], Strides]) -> Self:
        return self.with_accesses(lambda access: access._replace(strides=change(access.strides)))

    def with_loops(self, order: Sequence[int]) -> Self:
        """Only these loops, in this order. Nothing may run along the others."""
        return replace(
            self.with_strides(lambda strides: tuple(strides[axis] for axis in order)),
            extents=tuple(self.extents[axis] for axis in order),
            reduced=tuple(at for at, axis in enumerate(order) if axis in self.reduced),
        )

    def without_kept_jumps(self) -> Nest:
        """Splits each outer loop that a jump counts in two, so that its repeats are a loop."""
        for jump in (jump for access in self.accesses for jump in access.jumps):
            axis = min(jump.counter.axes)
            is_outer = axis not in self.reduced and self.out.strides[axis] != 1
            if is_outer and jump.counts(axis) and sym.is_multiple(self.extents[axis], jump.size):
                return self._split(axis, jump.size).without_kept_jumps()
        return self

    def _split(self, axis: int, size: int) -> Nest:
        """The new loop, of `size` trips, comes last."""

        def change(access: Access) -> Access:
            step = access.strides[axis]
            own = [j for j in access.jumps if j.size == size and j.counter.strides[-1] == 1]
            outer = None if step is None else step * size + sum(jump.stride for jump in own)
            strides = (*access.strides[:axis], outer, *access.strides[axis + 1 :])
            jumps = tuple(jump for jump in access.jumps if jump not in own)
            inner = None if step == 0 and all(axis not in j.counter.axes for j in jumps) else step
            return access._replace(strides=(*strides, inner), jumps=jumps)

        extents = [*self.extents, size]
        extents[axis] = sym.floordiv(extents[axis], size)
        return replace(self.with_accesses(change), extents=tuple(extents))

    def coalesced(self) -> Nest:
        """The same work in as few loops as the strides allow, and in at least one."""
        if not self.extents:
            lone = replace(self.with_strides(lambda _: (None,)), extents=(1,))
            return replace(lone, out=lone.out._replace(strides=(1,)))
        nest = self
        for inner in reversed(range(1, len(self.extents))):
            if nest._merges(inner - 1, inner):
                nest = nest._merged(inner - 1)
        return nest

    def _merges(self, outer: int, inner: int) -> bool:
        def continues(strides: Sequence[Int | None]) -> bool:
            step = strides[inner]
            return strides[outer] == (None if step is None else step * self.extents[inner])

        alike = (outer in self.reduced) == (inner in self.reduced)
        return alike and all(continues(access.strides) for access in self.accesses)

    def _merged(self, outer: int) -> Nest:
        both = self.extents[outer] * self.extents[outer + 1]
        return replace(
            self.with_strides(lambda strides: strides[:outer] + strides[outer + 1 :]),
            extents=(*self.extents[:outer], both, *self.extents[outer + 2 :]),
            reduced=tuple(axis - (axis > outer) for axis in self.reduced if axis != outer),
        )
