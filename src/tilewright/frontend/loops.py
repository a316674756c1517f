"""Run-time loops. The body is traced again until the types of its carries stop changing."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.frontend import limits
from tilewright.frontend.context import Context, TypeMemo
from tilewright.frontend.flow import keeps_axis, written_into
from tilewright.frontend.ranges import LoopRange
from tilewright.frontend.slots import Carry, Key, is_data, is_same, leaves_of, unpacked
from tilewright.frontend.values import Index, unwrap
from tilewright.ir import LOOP, Builder, Value, trees, trip_count
from tilewright.ir.builder import Scope
from tilewright.layout import MeshAxis, varying_axes
from tilewright.ops.specs import describe
from tilewright.sym import Int, Var, VarKind
from tilewright.sym.bounds import known_divisor

Trip: TypeAlias = Callable[[Index, dict[str, Any]], tuple[dict[str, Any], Int]]
"""Traces the body: from the loop's variable and its carries to their next values, and to whether
the trip is the last."""

_SAME_TYPE = "a variable that a loop carries keeps its dtype and shape"


def loop(
    context: Context,
    site: Hashable,
    name: str,
    over: LoopRange,
    trip: Trip,
    carried: dict[str, Any],
) -> dict[str, Any]:
    """The carried variables after the loop."""
    b = context.builder
    limits.check_bounds(over.start, over.stop, over.step)
    tracer = _Loop(context, context.memo.child(site), name, over, carried)
    if trip_count(over.start, over.stop, over.step) != 0:
        return tracer.run(trip)
    # The body never runs at these sizes, so it may have no meaning at them.
    mark, warnings = len(b.scope.nodes), dict(b.warnings)
    try:
        return tracer.run(trip)
    except ProgramError:
        del b.scope.nodes[mark:]
        return carried
    finally:
        b.warnings.clear()
        b.warnings.update(warnings)


def _variable(name: str, over: LoopRange) -> Var:
    start, stop, step = over.start, over.stop, over.step
    rises = sym.lower_bound(step) > 0
    last = stop - (1 if rises else -1)
    if isinstance(step, int):
        if isinstance(distance := stop - start, int):
            last = start + max(0, -(-distance // step) - 1) * step
        elif sym.is_multiple(distance, abs(step)):
            last = stop - step
    return Var(
        name,
        *((start, last) if rises else (last, start)),
        VarKind.LOOP,
        multiple_of=math.gcd(known_divisor(start), known_divisor(step)) or 1,
        follows=frozenset(varying_axes((start, stop, step))),
    )


class _Loop:
    def __init__(
        self, context: Context, memo: TypeMemo, name: str, over: LoopRange, carried: dict[str, Any]
    ) -> None:
        self.context, self.memo, self.over, self.carried = context, memo, over, carried
        self.b: Builder = context.builder
        self.var: Var = memo.slots.setdefault(over, _variable(name, over))
        self.control: frozenset[MeshAxis] = varying_axes([self.var])
        self.until: Int = 0
        self.initial = {key: unwrap(x) for key, x in leaves_of(carried).items() if is_data(x)}

    def run(self, trip: Trip) -> dict[str, Any]:
        b = self.b
        first = {key: Carry.of(operand) for key, operand in self.initial.items()}
        slots = {key: self._recalled(key, slot) for key, slot in first.items()}
        for _ in range(16 + 4 * len(slots)):
            mark = len(b.scope.nodes)
            operands = []
            for key, slot in slots.items():
                packed = slot.pack(b, self.initial[key])
                slots[key] = slot.varying(packed[0].type.varies)
                operands += packed
            scope, results, revised = self._pass(trip, slots)
            control, self.control = self.control, self.control | varying_axes([self.until])
            if revised == slots and control == self.control:
                break
            del b.scope.nodes[mark:]
            if any(revised[key].dynamic != slot.dynamic for key, slot in slots.items()):
                self.memo.children.clear()  # they were learnt for extents that are gone
            slots = revised
        else:
            raise ProgramError("the types that this loop carries never settle", help=_SAME_TYPE)
        self.memo.slots.update({(key, first[key]): slot for key, slot in slots.items()})
        over = self.over
        attrs = {"var": self.var, "start": over.start, "stop": over.stop, "step": over.step}
        attrs |= {"until": self.until} if self.until != 0 else {}
        types = [param.type for param in scope.params]
        node = b.append(LOOP, operands, attrs, types, [scope.close(results)])
        return unpacked(b, self.carried, slots, node.results)

    def _recalled(self, key: Key, slot: Carry) -> Carry:
        slots: Carry = self.memo.slots.get((key, slot), slot)
        return slots if all(map(self.b.knows, slots.type.extents)) else slot

    def _pass(
        self, trip: Trip, slots: dict[Key, Carry]
    ) -> tuple[Scope, list[Value], dict[Key, Carry]]:
        """Traces the body once. Its results hold only if the slots come back unchanged."""
        b = self.b
        params = {key: [*map(Value, slot.types)] for key, slot in slots.items()}
        flat = [param for group in params.values() for param in group]
        with b.region(flat, control=self.control) as scope, self.context.remembering(self.memo):
            scope.bound.add(self.var)
            index = self.over.window(self.var, len(b.scopes)) if self.over.is_tiled else None
            leaving, self.until = trip(
                Index(self.over.index(self.var)) if index is None else index,
                unpacked(b, self.carried, slots, flat),
            )
            yields = self._yields(leaving)
        revised = {}
        for key, slot in slots.items():
            new = Carry.of(yields[key])
            accumulates = functools.partial(keeps_axis, scope.nodes, params[key][0], yields[key])
            if (merged := slot.carrying(b, new, accumulates)) is None:
                raise _changed(key[0], str(slot), str(new))
            revised[key] = merged
        results: list[Value] = []
        if revised == slots:
            with b.resume(scope):
                for key, slot in slots.items():
                    packed = slot.pack(b, yields[key], params[key][0])
                    is_shared = not self.control or written_into(packed[0]) is params[key][0]
                    axes = packed[0].type.varies.union(() if is_shared else self.control)
                    revised[key] = slot.varying(axes)
                    results += packed
        return scope, results, revised

    def _yields(self, leaving: Mapping[str, Any]) -> dict[Key, Any]:
        yields = {}
        for name, before in self.carried.items():
            after = leaving[name]
            if trees.structure(before) != trees.structure(after):
                raise ProgramError(
                    f"`{name}` changes its length or kind from one trip of this loop to the next",
                    help="a loop over `range` or `tile` is not unrolled; to build a list, use a "
                    "comprehension or loop over a tuple",
                )
            pairs = zip(trees.leaves(before), trees.leaves(after), strict=True)
            for at, (old, new) in enumerate(pairs):
                if is_data(old) and is_data(new):
                    yields[name, at] = unwrap(new)
                elif not is_same(old, new):
                    raise _changed(name, describe(old), describe(new))
        return yields


def _changed(name: str, before: str, after: str) -> ProgramError:
    return ProgramError(
        f"`{name}` is {before} when a trip of this loop starts, and {after} when it ends",
        help=f"{_SAME_TYPE}: start it with the type that it ends with",
    )
