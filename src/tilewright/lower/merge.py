"""Makes one kernel of several, which then has more than one result.

`schedule/fuse.py` stops at a value with several readers, at a reshape and at a slice. Here those
are loads and stores with strides. A nest without a matmul is joined with its readers and with its
siblings, and a temporary that is still left is recomputed, wherever that lowers the back end's
price. Likewise, matmuls that share an operand read it once.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeGuard

from tilewright.lower import host
from tilewright.lower.buffers import Buffer, Frame
from tilewright.lower.contraction import find_contraction, find_matmul
from tilewright.lower.join import Joined, Joiner, commute, is_movable, refusal
from tilewright.lower.multiples import whole_multiples, with_sizes
from tilewright.lower.nest import Access, Nest, Term
from tilewright.lower.ordered import OrderedNest
from tilewright.lower.pairs import in_words
from tilewright.lower.recompute import computing, hoisted, without_store
from tilewright.lower.split import MERGE
from tilewright.ops.scan import SCAN
from tilewright.sym import Int

_MOST_SIBLING_TERMS, _MOST_SIBLINGS = 96, 3
_FARTHEST_SIBLING, _FARTHEST_JOIN, _FARTHEST_READER = 4, 12, 64
"""The most statements that work is moved past."""


class Policy(NamedTuple):
    """What a back end says of a nest without a matmul."""

    price: Callable[[Nest], float]
    """Its cost, with its launch. It is infinite for one that the back end would run badly."""
    parts: Callable[[Nest], Int]
    """See `Joiner.parts`."""


def merge_kernels(program: host.HostProgram, policy: Policy) -> host.HostProgram:
    frame, body = _Merger(program.body, policy).frame(program.frame, program.body)
    return program._replace(frame=frame, body=body)


def _is_sweep(statement: host.Statement) -> TypeGuard[host.Compute]:
    if not isinstance(statement, host.Compute) or "matmul" in statement.summary.split(", "):
        return False
    nest = statement.nest
    if isinstance(nest, OrderedNest):
        return nest.ordered[0].op is SCAN
    found = find_contraction(nest)
    is_product = nest.slides or (found and found.rows and found.columns)
    return not (is_product or nest.scatter or nest.out.guards)


def _may_meet(first: Nest, second: Nest) -> bool:
    """A scan takes in no other, and no gather."""
    pairs = ((first, second), (second, first))
    others = (other for nest, other in pairs if isinstance(nest, OrderedNest))
    return all(_suits_a_scan(nest) for nest in others)


def _suits_a_scan(nest: Nest) -> bool:
    is_special = isinstance(nest, OrderedNest) or nest.parts != 0 or nest.gathers
    return not is_special and is_movable(nest)


def _loaded(statement: host.Statement) -> Collection[Buffer]:
    if isinstance(statement, host.Compute) and not statement.nest.scatter:
        return statement.nest.loaded
    return {*host.buffers_of(statement)}


class _Merger:
    def __init__(self, body: Sequence[host.Statement], policy: Policy) -> None:
        self.policy = policy
        self.price = functools.cache(lambda nest: policy.price(self.finished(nest)))
        self.coalesced = functools.cache(Nest.coalesced)
        self.readers: Counter[Buffer | None] = Counter()
        self.writers: Counter[Buffer | None] = Counter()
        """How many statements read and write each buffer."""
        self.temporaries: set[Buffer | None] = set()
        self.count((), [*host.walk(body)])
        checks = (x for x in host.walk(body) if isinstance(x, host.Check))
        self.multiples = [
            (x, own) for x in checks if (own := whole_multiples(x.require.attrs["condition"]))
        ]

    def finished(self, nest: Nest) -> Nest:
        paired = nest if isinstance(nest, OrderedNest) else in_words(nest)
        is_gain = paired is not nest and self.policy.price(paired) < self.policy.price(nest)
        return paired if is_gain and not refusal(paired) else nest

    def count(self, gone: Sequence[host.Statement], new: Sequence[host.Statement]) -> None:
        for counter, buffers in ((self.readers, _loaded), (self.writers, host.written_by)):
            counter.subtract(buffer for statement in gone for buffer in buffers(statement))
            counter.update(buffer for statement in new for buffer in buffers(statement))

    def frame(
        self, frame: Frame, body: Sequence[host.Statement], is_inner: bool = False
    ) -> tuple[Frame, list[host.Statement]]:
        self.temporaries.update(frame.slots)
        frame = replace(frame, slots=[*frame.slots])
        body = self.block(body, frame, is_inner)
        frame.slots = [slot for slot in frame.slots if self.readers[slot] or self.writers[slot]]
        return frame, body

    def block(
        self, body: Sequence[host.Statement], frame: Frame, is_inner: bool
    ) -> list[host.Statement]:
        new: list[host.Statement] = []
        for statement in body:
            if isinstance(statement, host.For) and statement.frame:
                own, inside = self.frame(statement.frame, statement.body, True)
                new.append(statement._replace(frame=own, body=inside))
            else:
                new.append(host.with_blocks(statement, lambda x: self.block(x, frame, is_inner)))
        joiner = Joiner(frame, self.policy.parts, lambda _: True, is_inner)
        new = self.joined(new, joiner)
        while not is_inner and self.recompute(new, frame):
            new = self.joined(new, joiner)
        if not is_inner:
            new = [part for x in new for part in self.hoist(x, frame)]
        return [x._replace(nest=self.finished(x.nest)) if _is_sweep(x) else x for x in new]

    def joined(self, body: Sequence[host.Statement], joiner: Joiner) -> list[host.Statement]:
        done: list[host.Statement] = []
        pending = [*reversed(body)]
        while pending:
            statement = pending.pop()
            if again := _is_sweep(statement) and self.absorb(statement, done, joiner):
                pending += reversed(again)
            else:
                done.append(statement)
        return done

    def absorb(
        self, later: host.Compute, done: list[host.Statement], joiner: Joiner
    ) -> list[host.Statement]:
        """Joins it with one of the last statements. Those from there on are then taken off `done`
        and returned, since the new nest may join yet another."""
        for at in reversed(range(max(0, len(done) - _FARTHEST_JOIN - 1), len(done))):
            earlier, between = done[at], done[at + 1 :]
            if not isinstance(earlier, host.Compute | host.Check | host.Read):
                break
            if not _is_sweep(earlier):
                continue
            are_small = all(x.summary.startswith(MERGE) for x in (earlier, later))
            out = later.nest.out
            are_pairs = out.buffer is earlier.nest.out.buffer and 2 in out.strides
            if not (are_small or are_pairs) and later.nest.loaded.isdisjoint(earlier.nest.buffers):
                continue
            sinks = all(_may_sink(earlier.nest, x) for x in between)
            rises = all(
                isinstance(x, host.Compute) and commute(later.nest, x.nest) for x in between
            )
            made: list[host.Statement] | str = "other work must run between it and its reader"
            if sinks or rises:
                made = self.join(earlier, later, done, joiner, are_small)
            if not isinstance(made, str):
                del done[at:]
                return [*between, *made] if sinks else [*made, *between]
            passed = later.nest.loaded & earlier.nest.written & self.temporaries
            if passed and (sinks or rises or all(self.readers[x] == 1 for x in passed)):
                done[at] = earlier._replace(boundary=made)
        return []

    def join(
        self,
        earlier: host.Compute,
        later: host.Compute,
        done: Sequence[host.Statement],
        joiner: Joiner,
        are_small: bool,
    ) -> list[host.Statement] | str:
        sizes = {
            var: size
            for check, own in self.multiples
            if any(check is x for x in done)
            for var, size in own.items()
        }
        first, second = (self.coalesced(with_sizes(x.nest, sizes)) for x in (earlier, later))
        if not _may_meet(first, second):
            return "a scan's kernel takes no second scan, and no gather"

        def is_needed(buffer: Buffer | None) -> bool:
            own = sum(buffer in nest.loaded for nest in (first, second))
            return buffer not in self.temporaries or self.readers[buffer] > own

        reasons = []
        for found in joiner._replace(is_needed=is_needed).joins(first, second, are_small):
            if isinstance(found, Joined):
                nests = [self.coalesced(nest) for nest in found if nest]
                if sum(map(self.price, nests)) < self.price(first) + self.price(second):
                    return self.replacement(earlier, later, found)
                found = "one kernel would be slower than two"
            reasons.append(found)
        return reasons[0] if reasons else "its reader gathers from it, or repeats its elements"

    def replacement(
        self, earlier: host.Compute, later: host.Compute, joined: Joined
    ) -> list[host.Statement]:
        made: list[host.Statement] = [
            later._replace(nest=joined.nest, summary=host.joined_summary(earlier, later))
        ]
        if joined.merge:
            is_later = not joined.merge.written.isdisjoint(later.nest.written)
            rows, columns = (earlier, later) if is_later else (later, earlier)
            made = [
                rows._replace(nest=joined.nest, summary=host.joined_summary(earlier, later)),
                columns._replace(nest=joined.merge, summary=MERGE),
            ]
        self.count((earlier, later), made)
        return made

    def hoist(self, statement: host.Statement, frame: Frame) -> list[host.Statement]:
        """A gather of rows leaves the arithmetic of its indices and weights to a kernel before it,
        whose vectors run from row to row."""
        if not _is_sweep(statement) or not statement.nest.gathers:
            return [statement]
        nest = self.coalesced(statement.nest)
        for axis in nest.kept:
            found = hoisted(nest, axis, frame)
            if found and sum(self.price(self.coalesced(x)) for x in found) < self.price(nest):
                why = "its reader would compute it for one row at a time"
                first = statement._replace(nest=found[0], summary="index", result="", boundary=why)
                made: list[host.Statement] = [first, statement._replace(nest=found[1])]
                self.count([statement], made)
                return made
        return [statement]

    def recompute(self, body: list[host.Statement], frame: Frame) -> bool:
        """Whether it changed the list. A later writer goes first, so that a chain unravels."""
        changed = False
        for at in reversed(range(len(body))):
            writer = body[at]
            if _is_sweep(writer):
                outs = [] if isinstance(writer.nest, OrderedNest) else writer.nest.stores
                for buffer in (out.buffer for _, out in outs):
                    if buffer in self.temporaries and self.writers[buffer] == 1:
                        changed |= self.drop(buffer, body, at, frame)
        return changed

    def drop(
        self, buffer: Buffer | None, body: list[host.Statement], at: int, frame: Frame
    ) -> bool:
        writer = body[at]
        assert isinstance(writer, host.Compute)
        readers: dict[int, host.Compute] = {}
        written: set[Buffer] = set()
        for place, statement in enumerate(body[at + 1 : at + 1 + _FARTHEST_READER], at + 1):
            if host.communication([statement]):  # the writer may be what a collective overlaps
                return False
            if buffer in _loaded(statement):
                if not _is_sweep(statement):
                    return False
                readers[place] = statement
            if len(readers) == self.readers[buffer]:
                break
            written.update(x for each in host.walk([statement]) for x in host.written_by(each))
        nest = self.coalesced(writer.nest)
        outs: list[Access] = [out for _, out in nest.stores if out.buffer is buffer]
        if not 0 < len(readers) == self.readers[buffer] or len(outs) > 1:
            return False
        old = [writer, *readers.values()]
        best, least = None, sum(self.price(self.coalesced(x.nest)) for x in old)
        for rest, recipe in without_store(nest, outs[0], frame):
            able = (x.nest for x in readers.values() if _may_meet(recipe, x.nest))
            new = [made for reader in able if (made := computing(reader, recipe))]
            if len(new) == len(readers) and recipe.loaded.isdisjoint(written):
                price = sum(self.price(self.coalesced(x)) for x in (*new, rest) if x)
                best, least = ((rest, new), price) if price < least else (best, least)
        if best is None:
            return False
        rest, new = best
        for (place, reader), nest in zip(readers.items(), new, strict=True):
            body[place] = reader._replace(
                nest=nest, summary=reader.summary if rest else host.joined_summary(writer, reader)
            )
        left = [writer._replace(nest=rest)] if rest else []
        self.count(old, [*left, *map(body.__getitem__, readers)])
        body[at : at + 1] = left
        return True


def _may_sink(nest: Nest, past: host.Statement) -> bool:
    if isinstance(past, host.Compute):
        return commute(nest, past.nest)
    # The first failure is the one reported.
    return not nest.has_checks and nest.written.isdisjoint(host.buffers_of(past))


def merge_siblings(program: host.HostProgram, accepts: Callable[[Nest], bool]) -> host.HostProgram:
    """`accepts` says whether a matmul would gain by it."""

    def merged(body: Sequence[host.Statement]) -> list[host.Statement]:
        new: list[host.Statement] = []
        for statement in body:
            if isinstance(statement, host.Compute):
                statement = _absorb_sibling(statement, new, accepts)
            new.append(host.with_blocks(statement, merged))
        return new

    return program._replace(body=merged(program.body))


def _absorb_sibling(
    later: host.Compute, earlier: list[host.Statement], accepts: Callable[[Nest], bool]
) -> host.Compute:
    """Takes a kernel out of `earlier`, if one can move here."""
    passed: list[Nest] = []
    for back, other in enumerate(earlier[: -_FARTHEST_SIBLING - 2 : -1], 1):
        if not isinstance(other, host.Compute):
            break
        nest = _side_by_side(other.nest, later.nest)
        if nest and accepts(later.nest) and all(commute(other.nest, x) for x in passed):
            del earlier[-back]
            return later._replace(nest=nest, summary=host.joined_summary(other, later))
        passed.append(other.nest)
    return later


def _side_by_side(first: Nest, second: Nest) -> Nest | None:
    """For two matmuls that are alike but for where one operand and the result lie."""
    if (first.extents, first.reduced) != (second.extents, second.reduced):
        return None
    if not (one := find_matmul(first)) or not (other := find_matmul(second)):
        return None
    sums = one.factors | other.factors
    if len(first.terms) + len(second.terms) > _MOST_SIBLING_TERMS or len(sums) > _MOST_SIBLINGS:
        return None
    if len({_form(term, False) for term in sums}) > 1 or not commute(first, second):
        return None
    if first.out.strides != second.out.strides or first.out.guards or second.out.guards:
        return None
    for side in zip(*sums.values(), strict=True):
        if len({_form(operand, True) for operand in side}) == 1:
            both = second.storing([*first.stores, *second.stores])
            return both.replacing(dict.fromkeys(side, side[0]))
    return None


def _form(root: Term, with_places: bool) -> Hashable:
    """Equal for terms that do the same work; `with_places`, on the same memory too."""
    numbers = {term: at for at, term in enumerate(root.walk())}

    def access(term: Term) -> Hashable:
        own = term.access
        if own is None or with_places:
            return own
        return own._replace(buffer=None, offset=0), own.buffer and own.buffer.is_constant

    # As text, 0.0 is not -0.0, and a NaN equals itself.
    return tuple(
        (t.op, t.dtype, repr(t.value), access(t), *map(numbers.get, t.args)) for t in numbers
    )
