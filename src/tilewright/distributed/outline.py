"""Gathers the work between collectives into functions, which the host program calls.

Views and constants belong to no function: each that reads one makes it again. So does a value that
differs between the blocks of a device, which cannot leave a launch.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from tilewright import sym
from tilewright.distributed.host import START, communicates
from tilewright.errors import ProgramError
from tilewright.ir import (
    CALL,
    LOOP,
    READ_INDEX,
    REQUIRE,
    Function,
    Node,
    Param,
    Region,
    Value,
)
from tilewright.ir.rewrite import Rewriter
from tilewright.ops.generate import EMPTY, Generator
from tilewright.ops.views import PERMUTE, WINDOW
from tilewright.sym import Var


def outline(function: Function) -> Function:
    return _Outliner(function.name).run(function)


def walk_all(nodes: Iterable[Node]) -> list[Node]:
    return [each for node in nodes for each in Region((), (node,), ()).walk()]


def variables_of(nodes: Iterable[Node]) -> set[Var]:
    """Those that the nodes mention, and those in the ranges of the ones that they bind."""
    found: set[Var] = set()
    for node in walk_all(nodes):
        found |= node.variables
        if node.op in (LOOP, READ_INDEX):
            found |= sym.free_vars((node.attrs["var"].lo, node.attrs["var"].hi))
    return found


def _floats(node: Node) -> bool:
    if node.op is READ_INDEX:
        return bool(node.operands[0].type.varies)
    is_own = any(result.type.varies for result in node.results)
    return node.op.is_view or isinstance(node.op, Generator) or is_own


def _is_host_view(node: Node) -> bool:
    return node.op is PERMUTE or (node.op is WINDOW and set(node.attrs["steps"]) <= {1})


class _Outliner(Rewriter):
    """`new` holds the values that the host has."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.names = (f"{name}_{number}" for number in itertools.count(1))
        self.floating: dict[object, Node] = {}
        self.order: dict[Node, int] = {}

    def splice(self, region: Region, args: Sequence[Value]) -> list[Value]:
        outer = self.new
        self.new = outer | dict(zip(region.params, args, strict=True))
        pending: list[Node] = []
        for at, node in enumerate(region.nodes):
            self.order[node] = len(self.order)
            if communicates(node) or self.host_reads(node, region.nodes[at + 1 :]):
                self.on_host(node, pending, region, at)
                pending = []
            elif _floats(node):
                keys = (node.attrs["var"],) if node.op is READ_INDEX else node.results
                self.floating.update(dict.fromkeys(keys, node))
            else:
                pending.append(node)
        is_entry = len(self.b.scopes) == 2
        viewed, dense = (region.results, ()) if is_entry else ((), region.results)
        self.launch(pending, [*self.roots(viewed), *dense], region, len(region.nodes))
        results = [*map(self.hosted, region.results)]
        self.new = outer
        return results

    def host_reads(self, node: Node, rest: Sequence[Node]) -> bool:
        """Whether it binds a variable that is still needed at or after the next collective, or at a
        later read, which may end the call too."""
        if node.op is not READ_INDEX or _floats(node):
            return False
        boundary = next((at for at, later in enumerate(rest) if communicates(later)), None)
        if boundary is None:
            return False
        views = filter(_floats, rest[:boundary])
        reads = (later for later in rest[:boundary] if later.op is READ_INDEX)
        return node.attrs["var"] in variables_of([*views, *reads, *rest[boundary:]]) or any(reads)

    def on_host(self, node: Node, pending: list[Node], region: Region, at: int) -> None:
        if any(value.type.varies for value in node.operands):
            raise ProgramError(
                "this loop or `if` holds a collective, and carries a value that differs between "
                "the blocks or threads of a device",
                span=node.span,
                help="reshard what it carries to `gmem`, with no split along those",
            )
        dense, viewed = (
            (node.operands[:1], node.operands[1:]) if node.op is START else (node.operands, ())
        )
        self.launch(pending, [*dense, *self.roots(viewed)], region, at)
        self.b.span = node.span
        operands = [*map(self.hosted, node.operands)]
        self.bind(node, self.rewrite(node, operands))

    def roots(self, values: Iterable[Value]) -> list[Value]:
        """What the host needs in order to make these values as views."""
        roots = []
        for value in values:
            while value not in self.new and value.node and _is_host_view(value.node):
                value = value.node.operands[0]
            roots.append(value)
        return roots

    def hosted(self, value: Value) -> Value:
        if value in self.new:
            return self.new[value]
        node = self.floating[value]
        operands = [*map(self.hosted, node.operands)]
        result = self.b.append(node.op, operands, node.attrs, [value.type]).result
        result.name = value.name
        return result

    def launch(self, pending: list[Node], wanted: Sequence[Value], region: Region, at: int) -> None:
        """Calls the pending nodes, for what the host wants now and what later nodes read."""
        made = {result for node in pending for result in node.results}
        rest = region.nodes[at:] if pending else ()
        later = [value for node in rest for value in node.inputs] + [*region.results]
        kept = [x for x in self.closure(later, rest)[1] if x in made]
        computed = (x for x in wanted if x not in self.new and not (x.node and x.node.op is EMPTY))
        results = [*dict.fromkeys([*computed, *kept])]
        if not results and not any(node.op is REQUIRE for node in walk_all(pending)):
            return
        copied, read = self.closure([*results, *(x for n in pending for x in n.inputs)], pending)
        nodes = sorted({*pending, *copied}, key=self.order.__getitem__)
        inputs = [value for value in read if value not in made]
        params = [Value(value.type, value.name) for value in inputs]
        copier = Rewriter()
        with copier.b.region(params) as scope:
            body = scope.close(
                copier.splice(Region(tuple(inputs), tuple(nodes), tuple(results)), params)
            )
        span = next((node.span for node in nodes if not _floats(node)), nodes[0].span)
        names = tuple(Param(f"{value.name or 'in'}_{at}") for at, value in enumerate(inputs))
        callee = Function(next(self.names), names, body, span)
        self.b.span = span
        call = self.b.append(
            CALL, self.lookup(inputs), {"callee": callee}, [x.type for x in results]
        )
        for old, new in zip(results, call.results, strict=True):
            new.name = old.name
            self.new[old] = new

    def closure(
        self, values: Iterable[Value], readers: Iterable[Node]
    ) -> tuple[set[Node], list[Value]]:
        """The floating nodes behind these values and nodes, and the other values behind them."""
        nodes: set[Node] = set()
        found: dict[Value, None] = {}
        stack: list[object] = [*reversed([*values]), *variables_of(readers)]
        while stack:
            item = stack.pop()
            node = self.floating.get(item)
            if node is None or item in self.new:
                found.update({item: None} if isinstance(item, Value) else {})
            elif node not in nodes:
                nodes.add(node)
                stack += [*reversed(node.inputs), *variables_of([node])]
        return nodes, [*found]
