"""A function as `check` interprets it: large results are computed a block at a time.

The interpreter holds each value whole, and each op widens its operands to f64. Here an op that is
large fills its result block by block, and a value that dwarfs the arguments is never stored: each
block computes the window of it that it reads. The ops' own NumPy meanings still do all the
arithmetic, with the same roundings.
"""

from __future__ import annotations

import collections
import copy
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewright.checking.dataflow import typical
from tilewright.checking.rounding import inner_roundings
from tilewright.ir import CALL, Evaluate, Function, Node, Op, Region, Value
from tilewright.ir.graph import reachable
from tilewright.ir.numerics import convert
from tilewright.lazy import Array
from tilewright.ops.blocks import ASSEMBLE
from tilewright.ops.matmul import Matmul
from tilewright.ops.messages import prints
from tilewright.ops.reduce import MEAN, Reduction
from tilewright.ops.slicing import INSERT
from tilewright.schedule.inline import inline

Perturb: TypeAlias = Callable[[Node, list[Array]], list[Array]]
"""Changes the operands that an op is about to get."""
_Axes: TypeAlias = "tuple[int | None, ...]"
"""For each axis of a value, the axis of the block that cuts it, or None if it is whole."""

BLOCK = 1 << 20
"""The elements that an op may read and write at once, unless the arguments are large."""
_BLOCKS_STORED = 32
"""A value is stored if it has no more bytes than this many blocks have elements."""


def stored_bytes(value: Value) -> int:
    return _elements(value) * value.type.dtype.itemsize


def _elements(value: Value) -> int:
    return math.prod(map(typical, value.type.stored_shape))


def blockwise(function: Function, perturb: Perturb | None = None) -> Function:
    """A copy for the interpreter alone."""
    held = sum(map(stored_bytes, (*function.body.params, *function.body.results)))
    block = max(BLOCK, held // _BLOCKS_STORED)
    rewriter = _Rewriter(block, perturb)
    result = rewriter.function(function)
    if rewriter.functions.keys() != {function} and rewriter.stores_much:
        return _Rewriter(block, perturb).function(inline(function))
    return result


class _Rewriter:
    def __init__(self, block: int, perturb: Perturb | None) -> None:
        self.block, self.perturb = block, perturb
        self.functions: dict[Function, Function] = {}
        self.stores_much = False

    def function(self, old: Function) -> Function:
        if old not in self.functions:
            self.functions[old] = replace(old, body=self.region(old.body))
        return self.functions[old]

    def region(self, region: Region) -> Region:
        deferred = self.deferred(region)
        run = (node for node in region.nodes if node not in deferred and not prints(node))
        groups = {node: _group(node, deferred) for node in run}
        runs = collections.Counter(node for group in groups.values() for node in group)
        repeated = {node for node, count in runs.items() if count > 1}
        nodes = tuple(self.node(group, repeated) for group in groups.values())
        return Region(region.params, nodes, region.results)

    def deferred(self, region: Region) -> dict[Node, int]:
        """The nodes that their readers compute, with their positions. A view of what is stored
        costs nothing."""
        large = {x for x in region.defined if stored_bytes(x) > _BLOCKS_STORED * self.block}
        readers = (node for node in region.nodes if large.intersection(node.inputs))
        read_whole = {x for node in readers if not _has_windows(node) for x in node.inputs}
        read_whole.update(region.results)
        found: dict[Node, int] = {}
        for at, node in enumerate(region.nodes):
            if (
                len(node.results) != 1
                or node.result not in large
                or (node.op.is_view and node.operands[0].node not in found)
            ):
                continue
            if _has_windows(node) and node.result not in read_whole:
                found[node] = at
            else:
                self.stores_much = True
        return found

    def node(self, group: list[Node], repeated: set[Node]) -> Node:
        old = group[-1]
        node = copy.copy(old)
        node.regions = tuple(map(self.region, old.regions))
        if old.op is CALL:
            node.attrs = {**old.attrs, "callee": self.function(old.attrs["callee"])}
        is_large = sum(map(_elements, (*old.operands, *old.results))) > self.block
        is_cut = len(group) > 1 or (is_large and not old.op.is_view and _has_windows(old))
        if is_cut:
            node.op = op = _Blockwise(group, self.block, self.perturb, repeated)
            node.operands = op.inputs
        elif self.perturb and not old.op.is_update and inner_roundings(old) is not None:
            node.op = _Perturbed(old, self.perturb)
        return node


def _has_windows(node: Node) -> bool:
    """An insert writes in place, and an assembly is the work of several units."""
    return node.op not in (INSERT, ASSEMBLE) and node.op.indexing(node) is not None


def _group(root: Node, deferred: Mapping[Node, int]) -> list[Node]:
    """The deferred nodes that it reads, in order, and then itself."""

    def sources(node: Node) -> Iterator[Node]:
        return (x.node for x in node.operands if x.node and x.node in deferred)

    found = reachable([root], sources)
    return [*sorted(found - {root}, key=deferred.__getitem__), root]


class _Perturbed(Op):
    def __init__(self, node: Node, perturb: Perturb) -> None:
        super().__init__(node.op.name)
        self.node, self.perturb = node, perturb

    def evaluate(
        self, node: Node, operands: Sequence[Array], number: Evaluate
    ) -> tuple[Array, ...]:
        return self.node.op.evaluate(self.node, self.perturb(self.node, [*operands]), number)


class _Step(NamedTuple):
    """A node on one window."""

    node: Node
    axes: _Axes
    operands: list[_Axes]


def _step(node: Node, wanted: _Axes, is_last: bool) -> _Step:
    """The windows that give the `wanted` one, or a wider one if the op needs an axis whole. The
    axes that the last node sums over are axes of the block too, after those of its result."""
    maps, rank = node.op.indexing(node), len(wanted)
    assert maps
    named = {axis.loop for axes in maps.operands for axis in axes}
    axes = tuple(axis if dim in named else None for dim, axis in enumerate(wanted))
    summed = (axis if is_last else None for axis in range(rank, rank + maps.reduced))
    return _Step(node, axes, maps.pull((*axes, *summed), None))


class _Blockwise(Op):
    """The last node of a group, from the values that the group reads."""

    def __init__(
        self, group: list[Node], block: int, perturb: Perturb | None, repeated: set[Node]
    ) -> None:
        """Nodes that are `repeated` in other groups are not perturbed, so that all agree."""
        super().__init__(group[-1].op.name)
        self.block, self.perturb, self.repeated = block, perturb, repeated
        made = {value for node in group for value in node.results}
        self.inputs = tuple(dict.fromkeys(x for n in group for x in n.operands if x not in made))
        first = group[-1].results[0]
        wanted: dict[Value, dict[_Axes, None]] = {first: {tuple(range(first.type.rank)): None}}
        self.steps: list[tuple[_Axes, _Step]] = []
        for node in reversed(group):
            for axes in wanted[node.results[0]]:
                self.steps.append((axes, step := _step(node, axes, node is group[-1])))
                for value, own in zip(node.operands, step.operands, strict=True):
                    wanted.setdefault(value, {})[own] = None
        self.steps.reverse()

    def evaluate(
        self, node: Node, operands: Sequence[Array], number: Evaluate
    ) -> tuple[Array, ...]:
        last = self.steps[-1][1]
        values = (x for _, s in self.steps for x in (*s.node.operands, *s.node.results))
        shapes = {x: tuple(map(number, x.type.extents)) for x in values}
        space = [*shapes[node.results[0]]]
        rank = len(space)
        lengths = [
            (axis, size)
            for value, axes in zip(last.node.operands, last.operands, strict=True)
            for axis, size in zip(axes, shapes[value], strict=True)
            if axis is not None and axis >= rank
        ]
        space += [min(n for at, n in lengths if at == axis) for axis in sorted(dict(lengths))]
        cuts = [
            [slice(at, min(at + step, size)) for at in range(0, size, step)]
            if step < size
            else [slice(None)]
            for size, step in zip(space, self.block_shape(space, shapes), strict=True)
        ]
        results = [np.empty(shapes[x], x.type.dtype.numpy) for x in node.results]
        given, op = dict(zip(self.inputs, operands, strict=True)), last.node.op
        for place in itertools.product(*cuts[:rank]):
            boxes = ((*place, *rest) for rest in itertools.product(*cuts[rank:]))
            windows = (self.windows(box, given, shapes, number) for box in boxes)
            if isinstance(op, Matmul | Reduction):
                total = _summed(op, windows, number, math.prod(space[rank:]))
                parts: Sequence[Array] = [convert(total, node.result.type.dtype)]
            else:
                parts = op.evaluate(*next(windows), number)
            for result, part in zip(results, parts, strict=True):
                result[place] = part
        return tuple(results)

    def block_shape(self, space: list[int], shapes: Mapping[Value, tuple[int, ...]]) -> list[int]:
        """Halves the axis that shrinks the windows most, while one is too large and any does."""

        def sizes(shape: list[int]) -> list[int]:
            return [
                sum(
                    math.prod(
                        size if axis is None else min(size, shape[axis])
                        for axis, size in zip(axes, shapes[value], strict=True)
                    )
                    for value, axes in zip(
                        (node.results[0], *node.operands), (own, *operands), strict=True
                    )
                )
                for _, (node, own, operands) in self.steps
            ]

        last, shape = self.steps[-1][1], space
        free = [at for at in range(len(space)) if at >= len(last.axes) or last.axes[at] == at]
        while free and max(now := sizes(shape)) > self.block:
            halves = ([*shape[:at], -(-shape[at] // 2), *shape[at + 1 :]] for at in free)
            best = min(halves, key=lambda half: sum(sizes(half)))
            if sum(sizes(best)) > 0.9 * sum(now):
                break
            shape = best
        return shape

    def windows(
        self,
        box: Sequence[slice],
        given: Mapping[Value, Array],
        shapes: Mapping[Value, tuple[int, ...]],
        number: Evaluate,
    ) -> tuple[Node, list[Array]]:
        """The last node for one block, and its operands."""

        def index(axes: _Axes, shape: Sequence[int]) -> Iterator[slice]:
            for axis, size in zip(axes, shape, strict=True):
                yield slice(None) if axis is None or size == 1 else box[axis]

        known: dict[tuple[Value, _Axes], Array] = {}
        left = collections.Counter(
            key for _, s in self.steps for key in zip(s.node.operands, s.operands, strict=True)
        )
        for wanted, (node, axes, reads) in self.steps:
            operands = []
            for key in zip(node.operands, reads, strict=True):
                value, left[key] = key[0], left[key] - 1
                if value in given:
                    operands.append(given[value][(*index(key[1], shapes[value]), ...)])
                else:
                    operands.append(known[key] if left[key] else known.pop(key))
            if self.perturb and node not in self.repeated and inner_roundings(node) is not None:
                operands = self.perturb(node, operands)
            whole = shapes[node.results[0]]
            shape = [len(range(n)[cut]) for n, cut in zip(whole, index(axes, whole), strict=True)]
            part = _resized(node, tuple(shape))
            if node is not self.steps[-1][1].node:
                rest = tuple(None if a == b else a for a, b in zip(wanted, axes, strict=True))
                result: Array = np.asarray(*node.op.evaluate(part, operands, number))
                known[node.result, wanted] = result[(*index(rest, whole), ...)]
        return part, operands


def _resized(node: Node, shape: tuple[int, ...]) -> Node:
    types = [replace(x.type, shape=shape, extents=shape) for x in node.results]
    return Node(node.op, node.operands, node.attrs_for(types[0]), types, (), node.span)


def _summed(
    op: Matmul | Reduction, parts: Iterator[tuple[Node, list[Array]]], number: Evaluate, count: int
) -> Array:
    """A sum, or another reduction, of `count` terms that come in parts."""
    combine = op.combine.function if isinstance(op, Reduction) else np.add
    total: Any = None
    for node, operands in parts:
        part = op.compute(node, operands, number)
        if op is MEAN and count:
            part = part * (math.prod(operands[0].shape[at] for at in node.attrs["dims"]) / count)
        total = part if total is None else combine(total, part)
    return total
