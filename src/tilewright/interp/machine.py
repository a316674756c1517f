"""Runs the IR node by node. An array holds exactly the valid elements of its value.

The units of a mesh advance in lockstep: a value that varies along a mesh axis is a `Spread` of
one array per coordinate. Where units take different paths through a loop or a branch, they run it
one after another.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tilewright import sym
from tilewright.errors import ExecutionError, InternalError
from tilewright.ir import (
    BRANCH,
    CALL,
    LOOP,
    MESH,
    READ_INDEX,
    REQUIRE,
    DType,
    Function,
    Node,
    Region,
    Value,
)
from tilewright.ir.control import ENDLESS, PRINT, control_axes, failure, is_endless, write_line
from tilewright.ir.numerics import convert
from tilewright.layout import MeshAxis
from tilewright.lazy import Array, np
from tilewright.ops.blocks import ASSEMBLE
from tilewright.ops.gather import check_index_array
from tilewright.ops.scatter import places
from tilewright.ops.slicing import INSERT
from tilewright.ops.views import window_index
from tilewright.ops.writes import OWN_WINDOWS, accumulates, is_placed_by_data, writes_to
from tilewright.sym import Int, Var


class Spread(NamedTuple):
    axis: MeshAxis
    parts: list[Any]


class _Race(NamedTuple):
    """Inserts into one tensor, which the units along `axis` make without waiting for each other."""

    axis: MeshAxis
    inserts: Sequence[Node]
    writers: dict[tuple[int, ...], Array]
    """For each copy of the tensor, which unit last wrote each element, counted from 1."""

    @property
    def is_sum(self) -> bool:
        return bool(self.inserts) and all(map(accumulates, self.inserts))


def run(
    function: Function, arguments: Sequence[Array], dims: Mapping[Var, int], patience: int = ENDLESS
) -> list[Array]:
    """The results of a function. They may be read-only, and may be views of the arguments. It
    gives up on a `while` with no counter after `patience` trips."""
    machine = Machine(dims)
    machine.patience = patience
    return machine.run(function, arguments)


def _frozen(held: Any) -> Any:
    """Only an array that nothing else can see stays writeable, so that `insert` may reuse it."""
    if isinstance(held, Spread):
        return Spread(held.axis, [_frozen(part) for part in held.parts])
    if held.flags.writeable:
        held = held.view()
        held.flags.writeable = False
    return held


def _rounded(held: Any, dtype: DType) -> Any:
    if isinstance(held, Spread):
        return Spread(held.axis, [_rounded(part, dtype) for part in held.parts])
    return convert(held, dtype)


class Machine:
    patience = ENDLESS

    def __init__(self, dims: Mapping[Var, int]) -> None:
        self.indices: dict[Var, Any] = dict(dims)
        self.values: dict[Value, Any] = {}
        self.races: list[_Race] = []

    def run(self, function: Function, arguments: Sequence[Array]) -> list[Array]:
        with np.errstate(all="ignore"):
            return self.region(function.body, [_frozen(array) for array in arguments])

    def here(self, held: Any) -> Any:
        """What the units whose coordinates are now fixed see of a value."""
        if not isinstance(held, Spread):
            return held
        if held.axis in self.indices:
            return self.here(held.parts[self.indices[held.axis]])
        return Spread(held.axis, [self.here(part) for part in held.parts])

    def number(self, value: Int) -> int:
        if isinstance(value, int):
            return value
        return sym.evaluate(value, {var: self.here(self.indices[var]) for var in value.vars})

    def region(self, region: Region, arguments: Sequence[Any]) -> list[Any]:
        self.bind(region, region.params, arguments)
        for at, node in enumerate(region.nodes):
            self.step(region, node)
            for value in node.inputs:
                if region.last_uses[value] == at and value in region.defined:
                    self.values.pop(value, None)
        return [self.here(self.values[value]) for value in region.results]

    def step(self, region: Region, node: Node) -> None:
        """Runs a node on all the units that are here."""
        for value in node.captures:
            self.values[value] = _frozen(self.values[value])
        try:
            results = self.spread(node, [self.values[value] for value in node.operands])
        except ExecutionError as error:
            error.span = error.span or node.span
            raise
        if node.op is READ_INDEX:
            self.indices[node.attrs["var"]] = results.pop()
        self.bind(region, node.results, results)

    def bind(self, region: Region, values: Sequence[Value], held: Sequence[Any]) -> None:
        for value, item in zip(values, held, strict=True):
            if uses := region.use_counts.get(value):
                self.values[value] = item if uses == 1 else _frozen(item)

    def spread(self, node: Node, operands: Sequence[Any]) -> list[Any]:
        """Runs a node once for each coordinate along the mesh axes that tell its units apart."""
        operands = [self.here(operand) for operand in operands]
        axes = control_axes(node) if node.regions or node.op is CALL else node.axes
        free = [axis for axis in axes if axis not in self.indices]
        before = len(self.races)
        if not free:
            self.races += self.races_through(node) if node.op is LOOP else ()
            results = self.node(node, operands)
            del self.races[before:]
            return results
        merged = node.op.merges(node.attrs)
        axis = min(free, key=lambda axis: (axis in merged, axis.key))
        carries = len(node.results) if node.op in (LOOP, BRANCH) or node.op.is_update else 0
        shared = [at for at in range(carries) if axis not in node.results[at].type.varies]
        operands = [x if at in shared else _frozen(x) for at, x in enumerate(operands)]
        outcomes = []
        self.races += [_Race(axis, writes_to(node, at) or (), {}) for at in shared]
        for coordinate in range(self.number(axis.size)):
            self.indices[axis] = coordinate
            outcomes.append(self.spread(node, operands))
            for at in shared:
                operands[at] = outcomes[-1][at]
        self.indices.pop(axis, None)
        ended, self.races[before:] = self.races[before:], []
        for at, race in zip(shared, ended, strict=True):
            if race.is_sum and not self.is_summing(race.inserts[0]):
                operands[at] = _rounded(operands[at], node.results[at].type.dtype)
        if node.op is ASSEMBLE and axis in merged:
            return [np.concatenate([block for (block,) in outcomes], node.attrs["block"].dim)]
        return [
            operands[at] if at in shared else Spread(axis, [outcome[at] for outcome in outcomes])
            for at in range(1 if node.op is READ_INDEX else len(node.results))
        ]

    def races_through(self, loop: Node) -> list[_Race]:
        """Those that last for all the trips of a loop which the units walk together."""
        return [
            _Race(axis, writes, {})
            for at in range(len(loop.results))
            if (writes := writes_to(loop, at))
            for axis in writes[0].op.merges(writes[0].attrs)
            if axis not in self.indices and is_placed_by_data(writes, axis)
        ]

    def node(self, node: Node, operands: list[Any]) -> list[Any]:
        op, attrs = node.op, node.attrs
        if op is LOOP:
            for index in range(*(self.number(attrs[key]) for key in ("start", "stop", "step"))):
                self.indices[attrs["var"]] = index
                operands = self.region(node.regions[0], operands)
                if self.number(attrs.get("until", 0)):
                    break
                if index == self.patience and is_endless(node):
                    raise ExecutionError(
                        f"this loop has not ended after {index:,} trips",
                        help="bound it, as in `while i < LIMIT and ...`",
                    )
            return operands
        if op is BRANCH:
            return self.region(node.regions[0 if self.number(attrs["condition"]) else 1], operands)
        if op is MESH or op is CALL:
            return self.region(node.regions[0] if op is MESH else attrs["callee"].body, operands)
        if op is READ_INDEX:
            return [int(operands[0])]
        if op is REQUIRE:
            if not self.number(attrs["condition"]):
                raise failure(node, [*map(self.number, attrs["values"])])
            return []
        if op is PRINT:
            write_line(node, [*map(self.number, attrs["values"])])
            return []
        if op is ASSEMBLE:
            return operands
        if node.regions:
            return [*map(_frozen, self.region(node.regions[0], [*map(_frozen, operands)]))]
        if self.is_summing(node) and node.result.type.dtype.is_float:
            target, *others = operands  # it stays in f32 until the last unit has added to it
            return [op.compute(node, [target.astype(np.float32, copy=False), *others], self.number)]
        for race in self.races:
            if node in race.inserts and not accumulates(node):
                self.claim(race, node, *operands)
        results = [np.asarray(array) for array in op.evaluate(node, operands, self.number)]
        for value, array in zip(node.results, results, strict=True):
            expected = (tuple(map(self.number, value.type.extents)), value.type.dtype.numpy)
            if (array.shape, array.dtype) != expected:
                raise InternalError(f"{node!r} gave {array.dtype}{array.shape} for {value!r}")
        return results if op.is_update else [*map(_frozen, results)]

    def is_summing(self, write: Node) -> bool:
        return any(write in race.inserts and race.is_sum for race in self.races)

    def claim(self, race: _Race, node: Node, target: Array, update: Array, *at: Array) -> None:
        """Units that write different values to one element would race in compiled code."""
        copy = tuple(self.indices.get(axis, 0) for axis in node.result.type.varies)
        if copy not in race.writers:
            units = self.number(race.axis.size)
            race.writers[copy] = np.zeros(target.shape, np.min_scalar_type(units))
        offsets, steps = node.attrs["offsets"], [1] * update.ndim
        if node.op is INSERT:
            window = window_index(target, offsets, update.shape, steps, self.number)
        else:
            for index, dim in zip(at, node.attrs["dims"], strict=True):
                check_index_array(index, target.shape[dim])
            window = places(node.attrs, update.shape, at, self.number)
        writers, unit = race.writers[copy][window], self.indices[race.axis] + 1
        is_taken = (writers != 0) & (writers != unit)
        if is_taken.any():
            old, new = target[window][is_taken], update[is_taken]
            agree = np.array_equal(old, new, equal_nan=node.result.type.dtype.is_float)
            if node.attrs.get("combine") or not agree:
                place = "an index" if at else f"the window at {tuple(map(self.number, offsets))}"
                raise ExecutionError(
                    f"{place} overlaps that of another unit, which writes other values there",
                    help=OWN_WINDOWS,
                )
        race.writers[copy][window] = np.where(is_taken, writers, unit)
