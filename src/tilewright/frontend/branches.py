"""Run-time `if`: both arms are traced, and what they assign becomes the results of one node."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.frontend import operators
from tilewright.frontend.context import Context
from tilewright.frontend.flow import written_into
from tilewright.frontend.slots import Carry, Key, Unbound, is_data, is_same, leaves_of, unpacked
from tilewright.frontend.values import Condition, Known, Operators, Tracer, computed, lift, unwrap
from tilewright.ir import BRANCH, Builder, Value, trees
from tilewright.ir.builder import Scope
from tilewright.layout import MeshAxis, varying_axes
from tilewright.ops.generate import EMPTY
from tilewright.ops.specs import describe
from tilewright.sym import Int

Arm: TypeAlias = Callable[[dict[str, Any]], dict[str, Any]]
"""Traces one arm: from the variables that enter it to those that leave."""

RESULT = ""
"""The variable that stands for the value of an expression or of a `return`."""
_MOST_TERMS = 32


def as_computed(tree: Any) -> Any:
    """Makes the integers of an arm that was picked at trace time act as a branch's results do."""
    return trees.map_leaves(lambda leaf: Known(leaf) if type(leaf) is int else leaf, tree)


def select(
    context: Context, site: Hashable, test: Any, holds: Int, arms: Sequence[Callable[[], Any]]
) -> Any:
    """The value of the first arm if `holds`, the truth of `test`, is 1; else of the second."""
    if isinstance(holds, int):
        value = arms[0 if holds else 1]()
        return as_computed(value) if isinstance(test, Operators) else value
    first, second = arms
    both: list[Arm] = [lambda _: {RESULT: first()}, lambda _: {RESULT: second()}]
    return branch(context, site, holds, both, {})[RESULT]


@dataclass
class _Side:
    scope: Scope
    params: dict[Key, Value]
    leaving: dict[str, Any]


def branch(
    context: Context, site: Hashable, holds: Int, arms: Sequence[Arm], entering: Mapping[str, Any]
) -> dict[str, Any]:
    """`entering` has the earlier values of the variables that the arms may assign."""
    b, memo, control = context.builder, context.memo.child(site), varying_axes([holds])
    olds = {key: unwrap(x) for key, x in leaves_of(entering).items() if isinstance(x, Tracer)}
    first = {key: Carry.of(old) for key, old in olds.items()}
    passed = {
        key: slot
        for key in first
        if (slot := memo.slots.get((key, first[key]), first[key])) is not None
    }
    while True:
        with context.remembering(memo):
            sides = [_trace(b, arm, entering, passed, control) for arm in arms]
        leaving, pairs = _merge(b, holds, sides)
        slots, packed = {}, {}
        for key, pair in pairs.items():
            slots[key], packed[key] = _fit(b, key, pair, sides, control)
        revised = {
            key: slot.carrying(b, slots[key], lambda _: False)
            for key, slot in passed.items()
            if key in slots and slots[key].type.same_elements(slot.type) and not slots[key].dynamic
        }
        if revised == passed:
            break
        passed = {key: slot for key, slot in revised.items() if slot is not None}
    memo.slots = {(key, slot): passed.get(key) for key, slot in first.items()}
    slots |= passed

    operands: list[Value] = []
    for key, slot in slots.items():
        empties = (b.emit(EMPTY, type=type) for type in slot.types)
        operands += slot.pack(b, olds[key]) if key in passed else empties
    regions = []
    for at, side in enumerate(sides):
        side.scope.params = tuple(
            side.params.get(key) or Value(type, key[0])
            for key, slot in slots.items()
            for type in slot.types
        )
        with b.resume(side.scope):
            results = [
                x
                for key, slot in slots.items()
                for x in (slot.pack(b, packed[key][at][0]) if key in passed else packed[key][at])
            ]
        regions.append(side.scope.close(results))
    if not slots and not any(region.nodes for region in regions):
        return leaving
    types = [type for slot in slots.values() for type in slot.types]
    node = b.append(BRANCH, operands, {"condition": holds}, types, regions)
    return unpacked(b, leaving, slots, node.results)


def _trace(
    b: Builder,
    arm: Arm,
    entering: Mapping[str, Any],
    passed: Mapping[Key, Carry],
    control: frozenset[MeshAxis],
) -> _Side:
    params = {key: Value(slot.types[0], key[0]) for key, slot in passed.items()}
    with b.region(control=control) as scope:
        scope.is_conditional = True
        return _Side(scope, params, arm(unpacked(b, entering, passed, params.values())))


def _merge(
    b: Builder, holds: Int, sides: Sequence[_Side]
) -> tuple[dict[str, Any], dict[Key, tuple[Any, Any]]]:
    """The variables after the branch, and the leaves among them that need a result of the node."""
    leaving: dict[str, Any] = {}
    pairs = {}
    for name in sides[0].leaving:
        one, two = (side.leaving[name] for side in sides)
        if isinstance(one, Unbound) or isinstance(two, Unbound):
            leaving[name] = one if isinstance(one, Unbound) else two
            continue
        if trees.structure(one) != trees.structure(two):
            raise _mismatch(name, describe(one), describe(two))
        leaves = []
        for at, pair in enumerate(zip(trees.leaves(one), trees.leaves(two), strict=True)):
            left, right = map(lift, pair)
            leaves.append(left)
            if is_same(left, right):
                continue
            if not (is_data(left) and is_data(right)):
                raise _mismatch(name, describe(left), describe(right))
            if _is_short_index(b, left) and _is_short_index(b, right):
                leaves[-1] = _either(holds, left, right)
            else:
                pairs[name, at] = left, right
        leaving[name] = trees.rebuild(one, leaves)
    return leaving, pairs


def _is_short_index(b: Builder, value: Any) -> bool:
    """Each branch doubles the terms of an index that it picks, so a long one becomes a scalar."""
    if not operators.is_integer(value):
        return False
    index = operators.integer_of(value)
    return b.knows(index) and len(sym.terms_of(index)) <= _MOST_TERMS


def _either(holds: Int, left: Any, right: Any) -> Any:
    one, two = operators.integer_of(left), operators.integer_of(right)
    if isinstance(left, bool | Condition) and isinstance(right, bool | Condition):
        taken = sym.minimum(holds, one)
        other = two if one == 1 else sym.minimum(1 - holds, two)
        return Condition(sym.maximum(taken, other))
    return computed(two + holds * (one - two))


def _fit(
    b: Builder,
    key: Key,
    pair: tuple[Any, Any],
    sides: Sequence[_Side],
    control: frozenset[MeshAxis],
) -> tuple[Carry, list[list[Value]]]:
    """The slot of one result, and what each arm yields for it."""
    operands = []
    for side, leaf in zip(sides, pair, strict=True):
        with b.resume(side.scope):
            operands.append(unwrap(leaf))
    one, two = map(Carry.of, operands)
    slot = one.joining(b, two)
    if slot is None:
        raise _mismatch(key[0], str(one), str(two))
    packed = []
    for side, operand in zip(sides, operands, strict=True):
        with b.resume(side.scope):
            packed.append(slot.pack(b, operand))
        is_shared = written_into(packed[-1][0]) is side.params.get(key)
        slot = slot.varying(packed[-1][0].type.varies.union(() if is_shared else control))
    return slot, packed


def _mismatch(name: str, one: str, two: str) -> ProgramError:
    return ProgramError(
        f"{f'`{name}`' if name else 'the result'} is {one} if this condition holds, "
        f"and {two} if it does not",
        help="the condition is only known at run time, so give both the same dtype and shape",
    )
