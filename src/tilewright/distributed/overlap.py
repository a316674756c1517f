"""Turns each collective into a start and a wait, with as much work between them as is safe.

In a loop, a trip starts the collective that the next one reads, and leaves the one that writes its
own results to end during the next. The loop carries the memory that is in flight between trips: a
tensor of *slots*. Where one trip works on it while another's is in flight, they take two in turn.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import sym
from tilewright.distributed.emitter import Emitter
from tilewright.distributed.substitute import RankSubstituter
from tilewright.ir import (
    BRANCH,
    LOOP,
    READ_INDEX,
    REQUIRE,
    Function,
    Node,
    Region,
    TensorType,
    Value,
    trip_count,
)
from tilewright.ops.collectives import COLLECTIVE, START, WAIT, communicates, fills_new_tensor
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.generate import EMPTY, Generator
from tilewright.ops.slicing import INSERT
from tilewright.ops.views import PERMUTE, composed, entry, pad_rank, permute, window
from tilewright.ops.writes import inserts_to, writes_to
from tilewright.schedule.prune import prune
from tilewright.sym import Int


def write_in_place(function: Function) -> Function:
    """A collective whose result is only inserted somewhere delivers it there."""
    return prune(_InPlace().run(function))


def overlap(function: Function, *, hides: bool = True) -> Function:
    """Unless it `hides`, each wait follows its start at once."""
    if hides:
        function = prune(_Pipeliner().run(function))
    return _Starter(hides).run(function)


class _InPlace(Emitter):
    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        if node.op is not INSERT or node.result.type.varies or node.attrs.get("shared"):
            return super().rewrite(node, operands)
        update = node.operands[1]
        dims: list[int | None] = [*range(update.type.rank)]
        while self.old_region.is_private(update) and update.node and update.node.op is PERMUTE:
            dims = composed(update.node.attrs["dims"], dims)
            update = update.node.operands[0]
        source = update.node
        keeps_all = set(range(update.type.rank)) <= set(dims)
        is_alone = self.old_region.is_private(update) and keeps_all
        if not (source and is_alone and fills_new_tensor(source)):
            return super().rewrite(node, operands)
        attrs = {**source.attrs, "offsets": node.attrs["offsets"]}
        for key, unit in (("held", 0), ("wanted", 0), ("size", 1)):
            attrs[key] = tuple(unit if dim is None else attrs[key][dim] for dim in dims)
        self.b.span = source.span
        (sent,) = self.lookup(source.operands[1:])
        return [self.emit(COLLECTIVE, operands[0], permute(self.b, sent, dims), **attrs)]


def _drained(body: Region) -> dict[Node, int]:
    """The collectives that write a carry which nothing else in the body touches."""
    return {
        result.node: at
        for at, (param, result) in enumerate(zip(body.params, body.results, strict=True))
        if result.node
        and result.node.op is COLLECTIVE
        and result.node.operands[0] is param
        and body.use_counts[param] == body.use_counts[result] == 1
    }


def _is_stacked(value: Value, body: Region) -> bool:
    """Whether an inner loop makes it by one insert a trip, for one reader."""
    loop = value.node
    if not loop or loop not in body.nodes or loop.op is not LOOP or body.use_counts[value] > 1:
        return False
    last = loop.regions[0].results[at := loop.results.index(value)].node
    is_plain = last is not None and not last.attrs.get("shared") and not communicates(loop)
    return is_plain and writes_to(loop, at) == inserts_to(loop, at) == [last]


def _prefetched(body: Region) -> dict[Node, list[Node]]:
    """The collectives that can start a trip early, each with the cheap nodes that it needs."""
    needs: dict[Value, dict[Node, None]] = {}
    checks: list[Node] = []
    found = {}
    for node in body.nodes:
        if node.op is READ_INDEX:
            break
        checks += [node] * (node.op is REQUIRE)
        inner = [value for value in node.operands if value in body.defined]
        if not all(value in needs for value in inner):
            continue
        before = {each: None for value in inner for each in needs[value]}
        if node.op.is_view or isinstance(node.op, Generator | Elementwise):
            needs[node.result] = before | {node: None}
        elif fills_new_tensor(node):
            found[node] = [each for each in body.nodes if each in before or each in checks]
    return found


class _Pipeliner(Emitter):
    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        if node.op is not LOOP or not communicates(node) or "until" in node.attrs:
            return super().rewrite(node, operands)
        (body,), var, step = node.regions, node.attrs["var"], node.attrs["step"]
        drained, early = _drained(body), _prefetched(body)
        turn = sym.mod(trip_count(node.attrs["start"], var, step), 2)
        inits = [*operands]
        places = {}
        """The position of each collective's first carry."""
        for inner in (each for each in body.nodes if each in early or each in drained):
            self.b.span, places[inner] = inner.span, len(inits)
            if inner in early:
                blanks = self.slots(inner.result, 2), self.slots(inner.operands[1], 1)
                inits += self.fetch(node, inner, early[inner], node.attrs["start"], 0, *blanks)
            else:
                inits.append(self.slots(inner.operands[1], 2))
        stacked = {x.operands[1].node: x for x in drained if _is_stacked(x.operands[1], body)}
        params = [Value(x.type, x.name) for x in (*body.params, *inits[len(operands) :])]
        with self.b.region(params) as scope:
            self.new.update(zip(body.params, params, strict=False))
            carries: list[Value] = []
            for inner in body.nodes:
                self.b.span = inner.span
                if inner in early:
                    inbox, outbox = params[places[inner] :][:2]
                    ready = self.emit(WAIT, inbox, outbox), outbox
                    carries += self.fetch(node, inner, early[inner], var + step, 1 - turn, *ready)
                    self.bind(inner, [entry(self.b, carries[-2], turn, inner.result.type)])
                elif reader := stacked.get(inner):
                    self.stack_in_slot(reader.operands[1], params[places[reader]], turn)
                elif inner in drained:
                    target, outbox = self.lookup(inner.operands)
                    if inner not in stacked.values():
                        outbox = self.put(params[places[inner]], turn, outbox)
                    carries.append(outbox)
                    target = self.emit(WAIT, target, outbox)
                    source = entry(self.b, outbox, turn, inner.operands[1].type)
                    self.bind(inner, [self.emit(START, target, source, **inner.attrs)])
                else:
                    self.visit(inner)
            region = scope.close([*self.lookup(body.results), *carries])
        self.b.span = node.span
        loop = self.b.append(LOOP, inits, node.attrs, [param.type for param in params], [region])
        results = [*loop.results[: len(operands)]]
        for inner, at in places.items():
            self.b.span = inner.span
            if inner in early:  # the last trip starts none, and this shows it to the verifier
                self.emit(WAIT, *loop.results[at:][:2])
            else:
                results[drained[inner]] = self.emit(WAIT, results[drained[inner]], loop.results[at])
        return results

    def slots(self, like: Value, count: int) -> Value:
        blank = self.empty(TensorType.whole(like.type.dtype, (count, *like.type.stored_shape)))
        blank.name = like.name
        return blank

    def put(self, slots: Value, at: Int, x: Value, offsets: Sequence[Int] = ()) -> Value:
        one = pad_rank(self.b, x, slots.type.rank)
        return self.emit(INSERT, slots, one, offsets=(at, *(offsets or [0] * x.type.rank)))

    def stack_in_slot(self, stack: Value, slots: Value, turn: Int) -> None:
        """Copies the loop that makes `stack`, so that it writes a slot and gives all the slots."""
        loop = stack.node
        assert loop is not None
        (body,), at, inits = loop.regions, loop.results.index(stack), self.lookup(loop.operands)
        is_empty = (blank := inits[at].node) and blank.op is EMPTY
        inits[at] = slots if is_empty else self.put(slots, turn, inits[at])
        types = [x.type for x in (*loop.results[:at], slots, *loop.results[at + 1 :])]
        with self.b.region([*map(Value, types)]) as scope:
            self.new.update(zip(body.params, scope.params, strict=True))
            for node in body.nodes:
                if node is body.results[at].node:
                    target, update = self.lookup(node.operands)
                    self.bind(node, [self.put(target, turn, update, node.attrs["offsets"])])
                else:
                    self.visit(node)
            region = scope.close(self.lookup(body.results))
        self.bind(loop, self.b.append(LOOP, inits, loop.attrs, types, [region]).results)

    def fetch(
        self, loop: Node, node: Node, needs: Sequence[Node], index: Int, turn: Int, *boxes: Value
    ) -> Sequence[Value]:
        """Starts the collective of the trip `index`, if there is one, from the second of `boxes`
        into a slot of the first. Gives both back."""
        var, stop, step = (loop.attrs[key] for key in ("var", "stop", "step"))

        def start(inbox: Value, outbox: Value) -> Sequence[Value]:
            copier = RankSubstituter(self.b, {var: index})
            copier.new = {x: self.new[x] for x in loop.captures if x in self.new}
            for needed in needs:
                copier.visit(needed)
            self.b.span = node.span
            attrs = copier.attrs_of(node)
            for key, first in (("held", 0), ("wanted", 0), ("size", 1), ("offsets", turn)):
                attrs[key] = (first, *attrs[key])
            (source,) = copier.lookup(node.operands[1:])
            outbox = self.put(outbox, 0, source)
            sent = window(self.b, outbox, source.type.padded(outbox.type.rank))
            return self.emit(START, inbox, sent, **attrs), outbox

        exists = sym.less(index, stop) if sym.lower_bound(step) > 0 else sym.less(stop, index)
        if exists == 1:
            return start(*boxes)
        arms, types = [], [x.type for x in boxes]
        for arm in (start, lambda *same: same):
            with self.b.region([*map(Value, types)]) as scope:
                arms.append(scope.close(arm(*scope.params)))
        return self.b.append(BRANCH, boxes, {"condition": exists}, types, arms).results


class _Starter(Emitter):
    """A wait goes just before the first reader. A start goes as early as its operands allow, but
    not before the wait of the collective before it, which bounds the memory in flight."""

    def __init__(self, hides: bool) -> None:
        super().__init__()
        self.hides = hides

    def nodes(self, region: Region) -> None:
        pending: dict[Value, Node] = {}

        def finish(values: Sequence[Value]) -> None:
            for value in filter(pending.__contains__, dict.fromkeys(values)):
                started = pending.pop(value)
                self.b.span = started.span
                self.bind(started, [self.emit(WAIT, *self.lookup([value, started.operands[1]]))])

        for node in region.nodes:
            finish(node.inputs)
            if node.op is not COLLECTIVE:
                self.visit(node)
                continue
            self.b.span = node.span
            self.bind(node, [self.emit(START, *self.lookup(node.operands), **node.attrs)])
            pending[node.result] = node
            if self.hides:
                _hoist(self.b.scope.nodes)
            else:
                finish(node.results)
        finish([*pending])


def _hoist(nodes: list[Node]) -> None:
    """Moves the last node up, and with it the views and constants that it reads."""
    moving = [nodes.pop()]
    needed = set(moving[0].operands)
    passed: list[Node] = []
    while nodes and not nodes[-1].op.has_effect and not communicates(nodes[-1]):
        node = nodes[-1]
        if needed.isdisjoint(node.results):
            passed.append(nodes.pop())
        elif node.op.is_view or isinstance(node.op, Generator):
            needed.update(node.operands)
            moving.append(nodes.pop())
        else:
            break
    nodes += [*reversed(moving), *reversed(passed)]
