"""Turns each mesh axis whose coordinate the program reads into loops over its units.

Nodes that vary along the axis gather into a group, which becomes one parallel loop. A group ends
where something reads a tensor that its units write together. A varying value that outlives its
group waits in a *stack*: a tensor with one more leading axis, of one entry per unit.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tilewright import sym
from tilewright.ir import LOOP, READ_INDEX, Function, Node, Region, TensorType, Value
from tilewright.ir.rewrite import Rewriter
from tilewright.layout import LEVELS, Layout, MeshAxis
from tilewright.ops import views
from tilewright.ops.blocks import ASSEMBLE
from tilewright.ops.collectives import COMMUNICATING
from tilewright.ops.generate import EMPTY, FILL, Generator
from tilewright.ops.messages import holds_print
from tilewright.ops.reshard import RESHARD
from tilewright.ops.slicing import INSERT
from tilewright.ops.writes import accumulates, writes_to
from tilewright.schedule.accumulation import IN_ORDER, Accumulation, separate_sums
from tilewright.schedule.cuts import Cut, part_starts
from tilewright.schedule.inline import open_meshes
from tilewright.schedule.overlaps import check_overlaps
from tilewright.schedule.prune import prune
from tilewright.schedule.sharing import commute, lanes, runs_alone, shared_results
from tilewright.sym import Var, VarKind

_LONGEST_REPEATED_VIEW = 16


def distribute(function: Function, accumulation: Accumulation = IN_ORDER) -> Function:
    function = separate_sums(open_meshes(function), accumulation)
    axes = {axis for node in function.body.walk() for axis in _axes(node)}
    sums = [node for node in function.body.walk() if accumulates(node)]

    def depth(axis: MeshAxis) -> tuple[object, ...]:
        """Each axis wraps the loops made before it. So one whose units take turns goes first, and
        then the finest."""
        turns = (lanes([node], axis) for node in sums if axis in node.attrs["shared"])
        apart = min(filter(None, turns), default=math.inf)
        return apart, -LEVELS.index(axis.level), sym.upper_bound(axis.stride), axis.name

    for axis in sorted(axes, key=depth):
        function = prune(_Distributor(axis).run(function))
    return check_overlaps(function)


def _axes(node: Node) -> frozenset[MeshAxis]:
    return node.axes | node.op.merges(node.attrs)


class _Shared(NamedTuple):
    """A tensor that a group's units write together, starting with result `at` of `first`."""

    first: Node
    at: int
    writes: list[Node] | None
    """None if the units also read it, so that they must run in order."""


@dataclass
class _Group:
    nodes: list[Node] = field(default_factory=list)
    shared: dict[Value, _Shared] = field(default_factory=dict)


class _Distributor(Rewriter):
    """`new` holds what is the same on all units."""

    def __init__(self, axis: MeshAxis) -> None:
        super().__init__()
        self.axis = axis
        self.stacks: dict[Value, Value] = {}
        self.repeatable: dict[Value, int] = {}
        """Views and constants, which each group makes again, and the length of their chain."""
        self.reads: list[Node] = []
        """The varying index reads in scope, which each group repeats too."""

    def retype(self, type: TensorType) -> TensorType:
        return replace(type, layout=Layout(varies=type.varies - {self.axis}))

    def varies(self, value: Value) -> bool:
        return self.axis in value.type.varies

    def involves(self, node: Node) -> bool:
        is_used = any(self.axis in _axes(each) for each in node.walk())
        return is_used or any(map(self.varies, node.captures))

    def nodes(self, region: Region) -> None:
        group = _Group()
        for node in region.nodes:
            involved = self.involves(node)
            alone = involved and runs_alone(node, self.axis)
            chains = self.chains(node, region, group) if alone else {}
            waits = any(value in group.shared and value not in chains for value in node.inputs)
            if waits or (not alone and (involved or holds_print(node))) or node.op in COMMUNICATING:
                loads = self.take_last_loads(group) if waits and alone else []
                self.close(group)
                group, chains = _Group(loads), {}
            if not involved:
                self.visit(node)
            elif not alone:
                self.lockstep(node)
            elif depth := self.repeat_depth(node):
                self.repeatable[node.result] = depth
            else:
                group.nodes.append(node)
                for at in shared_results(node, self.axis):
                    writes = [] if node.op is ASSEMBLE else writes_to(node, at)
                    group.shared[node.results[at]] = chains.get(
                        node.operands[at], _Shared(node, at, writes)
                    )
                    group.shared.pop(node.operands[at], None)
        self.close(group)

    def take_last_loads(self, group: _Group) -> list[Node]:
        """Only later groups read the tiles that a group ends by loading, so they need no stacks."""
        loads: list[Node] = []
        while (last := group.nodes[-1]).op is RESHARD and self.varies(last.result):
            if last.operands[0] not in self.repeatable:
                break
            loads.insert(0, group.nodes.pop())
        return loads

    def chains(self, node: Node, region: Region, group: _Group) -> dict[Value, _Shared]:
        """The group's shared tensors that this node can go on writing without a wait."""
        found = {}
        for at in shared_results(node, self.axis):
            target = node.operands[at]
            before, writes = group.shared.get(target), writes_to(node, at)
            if before and before.writes and writes and region.use_counts[target] == 1:
                writes = before.writes + writes
                if commute(writes, self.axis):
                    found[target] = before._replace(writes=writes)
        return found

    def repeat_depth(self, node: Node) -> int:
        if isinstance(node.op, Generator):
            return 1
        if not node.op.is_view:
            return 0
        source = node.operands[0]
        depth = self.repeatable.get(source, _LONGEST_REPEATED_VIEW) if self.varies(source) else 0
        return depth + 1 if depth < _LONGEST_REPEATED_VIEW else 0

    def stack_type(self, type: TensorType) -> TensorType:
        shape = (sym.maximum(0, self.axis.size), *type.stored_shape)
        return replace(self.retype(type), shape=shape, extents=shape)

    def close(self, group: _Group, spills: Sequence[Value] = ()) -> None:
        """Emits the group's loop. It stacks all that varies; `prune` drops what is never read."""
        if not group.nodes and not spills:
            return
        b, axis = self.b, self.axis
        if group.nodes:
            b.span = group.nodes[0].span
        spills = [*spills, *(r for node in group.nodes for r in node.results if self.varies(r))]
        shared = group.shared
        inits = [
            b.emit(EMPTY, type=self.retype(end.type))
            if first.op is ASSEMBLE
            else self.new[first.operands[at]]
            for end, (first, at, _) in shared.items()
        ]
        inits += map(self.new_stack, spills)
        # What the units write may make a tensor vary along another axis.
        types = [self.retype(end.type) for end in shared] + [x.type for x in inits[len(shared) :]]
        params = [Value(type, init.name) for type, init in zip(types, inits, strict=True)]
        unit = _Unit(self)
        with b.region(params) as scope:
            targets: dict[Node, dict[int, Value]] = {}
            for (first, at, _), param in zip(shared.values(), params, strict=False):
                targets.setdefault(first, {})[at] = param
            for read in self.reads:
                unit.copy(read)
            for node in group.nodes:
                unit.copy(node, targets.get(node))
            results = [unit.new[end] for end in shared]
            for value, stack in zip(spills, params[len(shared) :], strict=True):
                own = unit.value(value)
                if own.node and own.node.op is EMPTY:  # copies would read what nothing has written
                    own = b.emit(FILL, type=own.type, value=0)
                entry = views.pad_rank(b, own, stack.type.rank)
                offsets = (axis, *[0] * value.type.rank)
                results.append(b.emit(INSERT, stack, entry, offsets=offsets))
            body = scope.close(results)
        self.reads += [node for node in group.nodes if node.op is READ_INDEX]
        apart = math.gcd(
            *(1 if x.writes is None else lanes(x.writes, axis) for x in shared.values())
        )
        attrs = {"var": axis, "start": 0, "stop": axis.size, "step": 1, "parallel": apart == 0}
        if apart > 1:
            lane, params = Var("lane", 0, apart - 1, VarKind.LOOP), [*map(Value, types)]
            turns = Node(
                LOOP, params, attrs | {"start": lane, "step": apart}, types, [body], b.span
            )
            body = Region(tuple(params), (turns,), turns.results)
            attrs |= {"var": lane, "stop": sym.minimum(apart, axis.size), "parallel": True}
        loop = b.append(LOOP, inits, attrs, types, [body])
        for old, new in zip([*shared, *spills], loop.results, strict=True):
            new.name = old.name
        self.new.update(zip(shared, loop.results, strict=False))
        self.stacks.update(zip(spills, loop.results[len(shared) :], strict=True))

    def new_stack(self, entry: Value) -> Value:
        """A clipped entry leaves a gap, which a copy of the stack would read."""
        type = self.stack_type(entry.type)
        is_full = entry.type.extents == entry.type.stored_shape
        return self.b.emit(EMPTY, type=type) if is_full else self.b.emit(FILL, type=type, value=0)

    def stacked(self, values: Sequence[Value], like: Sequence[Value]) -> list[Value]:
        """The values that a lockstep loop or branch carries: stacks, where `like` varies."""
        wanted = [value for value, model in zip(values, like, strict=True) if self.varies(model)]
        missing = [value for value in dict.fromkeys(wanted) if value not in self.stacks]
        self.close(_Group(), missing)
        carried = [
            (self.stacks if self.varies(model) else self.new)[value]
            for value, model in zip(values, like, strict=True)
        ]
        for value in missing:  # these stacks are not in scope wherever their values are
            del self.stacks[value]
        return carried

    def lockstep(self, node: Node) -> None:
        """A loop or a branch that all units walk together, with their groups inside it."""
        self.b.span = node.span
        inits = self.stacked(node.operands, node.results)
        types = [
            self.stack_type(result.type) if self.varies(result) else self.retype(result.type)
            for result in node.results
        ]
        regions = []
        for region in node.regions:
            params = [Value(type, old.name) for type, old in zip(types, region.params, strict=True)]
            reads = len(self.reads)
            with self.b.region(params) as scope:
                self.remember(region.params, params)
                self.nodes(region)
                regions.append(scope.close(self.stacked(region.results, node.results)))
            del self.reads[reads:]
        self.b.span = node.span
        self.remember(
            node.results, self.b.append(node.op, inits, node.attrs, types, regions).results
        )

    def remember(self, olds: Sequence[Value], news: Sequence[Value]) -> None:
        for old, new in zip(olds, news, strict=True):
            new.name = old.name
            (self.stacks if self.varies(old) else self.new)[old] = new


class _Unit(Rewriter):
    """Copies nodes into the body of a group's loop, where they act for one unit."""

    def __init__(self, outer: _Distributor) -> None:
        super().__init__()
        self.outer = outer
        self.b = outer.b

    def retype(self, type: TensorType) -> TensorType:
        return self.outer.retype(type)

    def value(self, old: Value) -> Value:
        outer = self.outer
        if old in self.new:
            return self.new[old]
        if not outer.varies(old):
            self.new[old] = outer.new[old]
        elif old in outer.repeatable:
            assert old.node is not None
            self.copy(old.node)
        else:
            self.new[old] = views.entry(self.b, outer.stacks[old], outer.axis, old.type)
        return self.new[old]

    def copy(self, node: Node, targets: Mapping[int, Value] | None = None) -> None:
        """`targets` stand in for the operands that the units write together."""
        axis, targets = self.outer.axis, targets or {}
        operands = [self.value(operand) for operand in node.operands]
        for captured in node.captures:
            self.value(captured)
        self.b.span = node.span
        if node.op is ASSEMBLE and (block := node.attrs["block"]).axis is axis:
            cut = Cut(axis, block.dim, sym.ceildiv(block.capacity, axis.size))
            offsets = tuple(part_starts((cut,), node.result.type.rank))
            self.bind(node, [self.b.emit(INSERT, targets[0], *operands, offsets=offsets)])
        else:
            operands = [targets.get(at, operand) for at, operand in enumerate(operands)]
            self.bind(node, self.rewrite(node, operands))
