"""The reverse pass: applies the nodes' rules, last first, and reverses loops and branches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.autodiff import checkpoints
from tilewright.autodiff.algebra import (
    cast,
    cotangent_type,
    on_devices,
    typical,
    typical_elements,
    zeros,
)
from tilewright.autodiff.cotangents import Cotangents
from tilewright.autodiff.rules import rule_of
from tilewright.autodiff.tapes import Tapes
from tilewright.errors import ProgramError
from tilewright.ir import LOOP, READ_INDEX, Function, Node, Region, Value
from tilewright.ir.control import control_axes
from tilewright.ir.rewrite import Rewriter
from tilewright.schedule.prune import prune


def sweep(ct: Cotangents, changing: frozenset[Value] = frozenset()) -> list[Node]:
    """Emits the reverse of a region whose results have their cotangents. Gives the region's nodes
    as they must now run, with loops that record. `changing` are the values that depend on what an
    enclosing loop carries, which the reverse pass cannot read for free."""
    b, parts = ct.b, list[Sequence[Node]]()
    for node in reversed(ct.region.nodes):
        parts.append([node])
        if not any(map(ct.has, node.results)):
            continue
        b.span = node.span and node.span._replace(scope=f"{node.span.scope}.backward")
        try:
            if node.regions:
                parts[-1] = _Control(ct, node, changing).reverse()
            elif rule := rule_of(node.op):
                rule(ct, node)
            else:
                raise ProgramError(
                    f"`{node.op.name}` has no gradient",
                    help="give the function a backward of its own, or use `tf.stop_gradient`",
                )
        except ProgramError as error:
            error.span = error.span or node.span
            raise
    return [node for part in reversed(parts) for node in part]


class _Slot(NamedTuple):
    """A cotangent that the reversed node carries."""

    value: Value
    """The operand, or the captured tensor, whose cotangent it ends as."""
    init: Value
    at: int | None = None
    """The position of the forward carry, if it is one's."""
    continues: bool = False
    """It starts as the sum of the value's terms so far."""


class _Arm(NamedTuple):
    forward: list[Node]
    backward: Region
    changing: frozenset[Value]


class _Control:
    def __init__(self, ct: Cotangents, node: Node, changing: frozenset[Value]) -> None:
        self.ct, self.b, self.node, self.changing = ct, ct.b, node, changing
        self.control = control_axes(node)
        self.tapes = Tapes(ct.b, node)

    def reverse(self) -> list[Node]:
        ct, b, node = self.ct, self.b, self.node
        earlier = {x: [*ct.terms[x]] for x in node.captures if ct.wants(x)}
        slots = [*map(self.accumulator, earlier)]
        for at, (operand, result) in enumerate(zip(node.operands, node.results, strict=True)):
            if ct.wants(result) or any(ct.wants(region.params[at]) for region in node.regions):
                slots.append(_Slot(operand, cast(b, ct.total(result)), at))
        arms = [self.arm(region, slots) for region in node.regions]
        carried = [at for at in range(len(slots)) if self.is_carried(slots[at], at, arms)]
        plans, kept = [], []
        for at, (region, arm) in enumerate(zip(node.regions, arms, strict=True)):
            arms[at] = arm = arm._replace(backward=_carrying(arm.backward, slots, carried))
            plans.append(plan := self.plan(region, arm))
            own = [*(region.params if node.op is LOOP else ())]
            kept += [x for x in own + [x for n in arm.forward for x in n.results] if x in plan.kept]
        forward = self.tapes.record([arm.forward for arm in arms], kept)
        regions = [*map(self.replayed, node.regions, arms, plans)]
        inits, types = [slots[at].init for at in carried], [x.type for x in regions[0].params]
        results = b.append(node.op, inits, self.tapes.reversed_attrs, types, regions).results
        ends = dict(zip(carried, results, strict=True))
        for at, slot in enumerate(slots):
            if slot.at is None:
                ct.terms[slot.value] = [] if slot.continues and at in ends else earlier[slot.value]
            if at in ends or slot.at is not None:
                ct.add(slot.value, ends.get(at, slot.init))
        return forward

    def accumulator(self, x: Value) -> _Slot:
        """Devices that take different paths cannot add into one tensor, so each has its own."""
        own = self.ct.axes_of(x)
        if apart := on_devices(self.control) - own:
            return _Slot(x, zeros(self.b, x.type.varying(own | apart)))
        return _Slot(x, cast(self.b, self.ct.total(x)), continues=True)

    def arm(self, region: Region, slots: Sequence[_Slot]) -> _Arm:
        b, node = self.b, self.node
        pairs = zip(region.params, node.operands, strict=True)
        changing = {*self.changing, *(x for x, y in pairs if node.op is LOOP or y in self.changing)}
        for inner in region.nodes:
            changing.update(() if changing.isdisjoint(inner.inputs) else inner.results)
        ends = [slot.value if slot.at is None else region.params[slot.at] for slot in slots]
        params = [
            Value(cotangent_type(x.type).varying(slot.init.type.varies), slot.init.name)
            for x, slot in zip(ends, slots, strict=True)
        ]
        with b.region(params, control=self.control) as scope:
            ct = Cotangents(b, region, self.ct.activity)
            for slot, param in zip(slots, params, strict=True):
                if slot.at is None:
                    ct.private[slot.value] = param.type.varies
                ct.add(slot.value if slot.at is None else region.results[slot.at], param)
            forward = sweep(ct, frozenset(changing))
            results = [cast(b, ct.total(x)) for x in ends]
            return _Arm(forward, scope.close(results), frozenset(changing))

    def is_carried(self, slot: _Slot, at: int, arms: Sequence[_Arm]) -> bool:
        """Otherwise it is only read."""
        if self.node.op is not LOOP and not self.ct.wants(slot.value):
            return False
        return any(arm.backward.results[at] is not arm.backward.params[at] for arm in arms)

    def plan(self, region: Region, arm: _Arm) -> checkpoints.Plan:
        trips, captures = max(1, typical(self.tapes.trips)), frozenset(region.captures)

        def cost(x: Value) -> int:
            size = max(1, typical_elements(x.type)) * x.type.dtype.itemsize
            return size if x in captures else size * trips

        sources = dict.fromkeys(x for x in (*region.params, *region.captures) if x in arm.changing)
        return checkpoints.plan(arm.forward, arm.backward, sources, cost)

    def replayed(self, region: Region, arm: _Arm, plan: checkpoints.Plan) -> Region:
        """The reverse of one trip, after what it needs of the forward one."""
        b, copier = self.b, _Replayer()
        copier.b = b

        def read(values: Sequence[Value]) -> None:
            copier.new.update({x: self.tapes.read(x) for x in values if x in self.tapes.tapes})

        with b.region(arm.backward.params, control=self.control) as scope:
            if self.node.op is not LOOP:
                copier.new.update(zip(region.params, self.node.operands, strict=True))
            read(region.params)
            for node in arm.forward:
                if node in plan.recomputed:
                    copier.visit(node)
                read(node.results)
            return scope.close(copier.splice(arm.backward, arm.backward.params))


def _carrying(region: Region, slots: Sequence[_Slot], carried: Sequence[int]) -> Region:
    """The region with only these slots, and without what they do not need."""
    copier = Rewriter()
    copier.new.update({x: slot.init for x, slot in zip(region.params, slots, strict=True)})
    params, results = (tuple(xs[at] for at in carried) for xs in (region.params, region.results))
    return prune(copier.run(Function("", (), Region(params, region.nodes, results)))).body


class _Replayer(Rewriter):
    """The forward pass has made the checks, and printed the lines."""

    def visit(self, node: Node) -> None:
        if node.op is READ_INDEX or not node.op.has_effect:
            super().visit(node)
