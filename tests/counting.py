"""Runs a program and counts each op as it executes: the check on the analyzer.

It shares with the analyzer only what one op does (`Op.work`). Trips, calls, coordinates and the
life of each buffer are met one by one, not summed.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from tilewright.interp.machine import Machine
from tilewright.ir import BRANCH, CALL, LOOP, MESH, Function, Node, Region, TensorType, Value
from tilewright.layout import LEVELS, MeshAxis, MeshView
from tilewright.lazy import Array
from tilewright.sym import Var


@dataclass
class Counts:
    """Over all units. `flops` is by dtype, `other_ops` by kind, and the rest by storage."""

    flops: dict[str, Fraction] = field(default_factory=dict)
    other_ops: dict[str, Fraction] = field(default_factory=dict)
    read_bytes: dict[str, Fraction] = field(default_factory=dict)
    write_bytes: dict[str, Fraction] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)
    calls: Counter[str] = field(default_factory=Counter)


def count(function: Function, arguments: Sequence[Array], dims: Mapping[Var, int]) -> Counts:
    machine = _Counting(dims)
    machine.run(function, arguments)
    return machine.counts


@dataclass(eq=False)
class _Buffer:
    storage: str
    size: int
    holds: int = 0


class _Counting(Machine):
    def __init__(self, dims: Mapping[Var, int]) -> None:
        super().__init__(dims)
        self.counts = Counts()
        self.mesh = MeshView()
        self.open: list[Node] = []
        self.homes: dict[Value, _Buffer] = {}
        self.live: set[_Buffer] = set()
        self.returned: list[_Buffer] = []

    def node(self, node: Node, operands: list[Any]) -> list[Any]:
        counts = self.counts
        if node.op is CALL:
            counts.calls[node.attrs["callee"].name] += 1
        work = node.op.work(node)
        for kind, space, each in work.counts:
            is_flop = kind in ("flop", "matmul")
            table, key = (counts.flops, space.dtype.name) if is_flop else (counts.other_ops, kind)
            _add(table, key, self.elements(space) * each)
        for table, types in ((counts.read_bytes, work.reads), (counts.write_bytes, work.writes)):
            for type in types:
                _add(table, type.storage.value, self.elements(type) * type.dtype.bits / 8)
        return super().node(node, operands)

    def size(self, axes: Iterable[MeshAxis], *levels: str) -> int:
        return math.prod(self.number(axis.size) for axis in axes if axis.level in levels)

    def elements(self, type: TensorType) -> Fraction:
        """What all the units that this execution stands for work on."""
        fixed = {var for var in self.indices if isinstance(var, MeshAxis)}
        cutting = {split.axis for split in type.layout.splits}
        amount = Fraction(self.number(type.elements), self.size(fixed & cutting, *LEVELS) or 1)
        for level in LEVELS:
            parts = self.size(fixed | cutting | type.layout.single, level)
            amount *= max(1, self.size(self.mesh.axes, level) // max(1, parts))
        return amount

    def step(self, region: Region, node: Node) -> None:
        outer, carries = self.mesh, node.op in (LOOP, BRANCH)
        if node.op is MESH:
            self.mesh = outer.enter(node.attrs["mesh"])
        if carries:
            self.release(node.operands)
        self.open.append(node)
        super().step(region, node)
        self.open.pop()
        self.mesh = outer
        if carries:
            self.release(node.captures)
        homes = self.returned if node.op in (MESH, CALL) else self.place(node)
        self.hold(region, node.results, homes)
        self.note()
        self.release(() if carries else node.operands)

    def region(self, region: Region, arguments: Sequence[Any]) -> list[Any]:
        node = self.open[-1] if self.open else None
        if node and node.op is CALL:
            homes = [self.homes[operand] for operand in node.operands]
        else:
            homes = [self.allocate(param.type, holds=node is None) for param in region.params]
        self.hold(region, region.params, homes)
        for value in region.captures:
            self.homes[value].holds += region.use_counts[value]
        self.note()
        self.release(region.captures if node and node.op is MESH else ())
        results = super().region(region, arguments)
        self.returned = [self.homes[value] for value in region.results]
        self.release(region.results)
        return results

    def place(self, node: Node) -> list[_Buffer]:
        """The memory of a node's results."""
        fresh = [self.allocate(result.type) for result in node.results]
        if node.regions or len(fresh) != 1 or not node.operands:
            return fresh
        work, first = node.op.work(node), self.homes[node.operands[0]]
        stays = node.op.is_view or node.operands[0].type.storage is node.result.type.storage
        is_part = any(type.extents != node.result.type.extents for type in work.writes)
        updates = (is_part or len(work.reads) < len(node.operands)) and first.size == fresh[0].size
        return [first] if (updates and first.holds == 1 if work.writes else stays) else fresh

    def allocate(self, type: TensorType, holds: int = 0) -> _Buffer:
        storage = type.storage.value
        inner = {"host": LEVELS, "gmem": LEVELS[1:]}.get(storage, LEVELS[2:])
        shape = [*map(self.number, type.stored_shape)]
        for axis, dim in type.layout.splits:
            if axis.level not in inner:
                shape[dim] = -(-shape[dim] // max(1, self.number(axis.size)))
        size = math.prod(shape) * self.size(type.varies, *inner)
        if storage == "rmem":
            apart = {*type.varies, *type.layout.single, *(s.axis for s in type.layout.splits)}
            size *= max(1, self.size(self.mesh.axes, "thread") // self.size(apart, "thread"))
        return _Buffer(storage, -(-size * type.dtype.bits // 8), holds)

    def hold(self, region: Region, values: Sequence[Value], homes: Sequence[_Buffer]) -> None:
        for value, home in zip(values, homes, strict=True):
            self.homes[value] = home
            home.holds += region.use_counts.get(value, 0)
            self.live.add(home)

    def release(self, values: Iterable[Value]) -> None:
        for value in values:
            self.homes[value].holds -= 1
        self.live = {buffer for buffer in self.live if buffer.holds}

    def note(self) -> None:
        peaks = self.counts.peak_bytes
        for storage in {buffer.storage for buffer in self.live if buffer.size} - {"umat"}:
            size = sum(buffer.size for buffer in self.live if buffer.storage == storage)
            peaks[storage] = max(peaks.get(storage, 0), size)


def _add(table: dict[str, Fraction], key: str, amount: Fraction) -> None:
    if amount and key != "umat":
        table[key] = table.get(key, 0) + amount
