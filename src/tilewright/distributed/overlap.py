"""Turns each collective into a start and a wait, with as much work between them as is safe.

In a loop, a trip starts the collective that the next one reads, and leaves the one that writes its
own results to end during the next.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.distributed.emitter import Emitter
from tilewright.distributed.host import COLLECTIVE, START, WAIT, communicates, fills_new_tensor
from tilewright.distributed.substitute import Substituter
from tilewright.ir import BRANCH, LOOP, READ_INDEX, REQUIRE, Function, Node, Region, Value
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.generate import Generator
from tilewright.ops.slicing import INSERT
from tilewright.ops.views import PERMUTE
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
    def __init__(self) -> None:
        super().__init__()
        self.only_read_once: set[Value] = set()

    def nodes(self, region: Region) -> None:
        results = (result for node in region.nodes for result in node.results)
        own = {result for result in results if region.use_counts.get(result) == 1}
        outer, self.only_read_once = self.only_read_once, own
        super().nodes(region)
        self.only_read_once = outer

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        if node.op is not INSERT or node.result.type.varies or node.attrs.get("shared"):
            return super().rewrite(node, operands)
        update = node.operands[1]
        dims: list[int | None] = [*range(update.type.rank)]
        while update in self.only_read_once and update.node and update.node.op is PERMUTE:
            dims = [None if dim is None else update.node.attrs["dims"][dim] for dim in dims]
            update = update.node.operands[0]
        source = update.node
        keeps_all = set(range(update.type.rank)) <= set(dims)
        if not (
            source and update in self.only_read_once and fills_new_tensor(source) and keeps_all
        ):
            return super().rewrite(node, operands)
        attrs = {**source.attrs, "offsets": node.attrs["offsets"]}
        for key, unit in (("held", 0), ("wanted", 0), ("size", 1)):
            attrs[key] = tuple(unit if dim is None else attrs[key][dim] for dim in dims)
        self.b.span = source.span
        (sent,) = self.lookup(source.operands[1:])
        if dims != [*range(update.type.rank)]:
            sent = self.emit(PERMUTE, sent, dims=tuple(dims))
        return [self.emit(COLLECTIVE, operands[0], sent, **attrs)]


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
        if node.op is not LOOP or not communicates(node):
            return super().rewrite(node, operands)
        (body,), var, step = node.regions, node.attrs["var"], node.attrs["step"]
        drained, early = _drained(body), _prefetched(body)
        first = [self.fetch(node, *each, node.attrs["start"]) for each in early.items()]
        params = [Value(x.type, x.name) for x in (*body.params, *first)]
        arrived = dict(zip(early, params[len(operands) :], strict=True))
        with self.b.region(params) as scope:
            self.new.update(zip(body.params, params, strict=False))
            following = []
            for inner in body.nodes:
                self.b.span = inner.span
                if inner in early:
                    following.append(self.fetch(node, inner, early[inner], var + step))
                    chunk = self.emit(WAIT, arrived[inner])
                    self.bind(inner, [self.window(chunk, inner.result.type)])
                elif inner in drained:
                    target, source = self.lookup(inner.operands)
                    target = self.emit(WAIT, target)
                    self.bind(inner, [self.emit(START, target, source, **inner.attrs)])
                else:
                    self.visit(inner)
            region = scope.close([*self.lookup(body.results), *following])
        types = [param.type for param in params]
        loop = self.b.append(LOOP, [*operands, *first], node.attrs, types, [region])
        results = [*loop.results[: len(operands)]]
        for inner, at in drained.items():
            self.b.span = inner.span
            results[at] = self.emit(WAIT, results[at])
        return results

    def fetch(self, loop: Node, collective: Node, needs: Sequence[Node], index: Int) -> Value:
        """Starts the collective of the trip `index`, if there is one."""
        var, stop, step = (loop.attrs[key] for key in ("var", "stop", "step"))
        type = collective.result.type
        pairs = zip(type.shape, type.extents, strict=True)
        room = tuple(size if var in sym.free_vars([valid]) else valid for size, valid in pairs)
        self.b.span = collective.span
        blank = self.empty(replace(type, extents=room))
        blank.name = collective.result.name

        def start(target: Value) -> Value:
            copier = Substituter(self.b, {var: index})
            copier.new = {x: self.new[x] for x in loop.captures if x in self.new}
            for node in needs:
                copier.visit(node)
            self.b.span = collective.span
            attrs = {key: copier.changed(item) for key, item in collective.attrs.items()}
            return self.emit(START, target, *copier.lookup(collective.operands[1:]), **attrs)

        exists = sym.less(index, stop) if sym.lower_bound(step) > 0 else sym.less(stop, index)
        if exists == 1:
            return start(blank)
        arms = []
        for arm in (start, lambda target: target):
            with self.b.region([Value(blank.type)]) as scope:
                arms.append(scope.close([arm(scope.params[0])]))
        return self.b.append(BRANCH, [blank], {"condition": exists}, [blank.type], arms).result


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
                self.b.span = pending[value].span
                self.bind(pending.pop(value), [self.emit(WAIT, self.new[value])])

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
