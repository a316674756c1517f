"""Checks that the elements of a window that starts outside its tensor keep their places.

Valid elements are a prefix of their axis, so `x[-1:31]` at a computed start holds 31 elements, of
which the first belongs second. That difference is the axis's *shift*. It is harmless in a sum, and
beside an operand with the same shift. Wherever else it would show, the program gains a check.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import TypeAlias

from tilewright import sym
from tilewright.ir import (
    BRANCH,
    CALL,
    LOOP,
    MESH,
    READ_INDEX,
    REQUIRE,
    Function,
    Node,
    Region,
    Value,
)
from tilewright.ir.indexing import AxisKind
from tilewright.ir.rewrite import Rewriter
from tilewright.ops import views
from tilewright.ops.blocks import ASSEMBLE
from tilewright.ops.generate import IOTA, Generator
from tilewright.ops.join import CONCAT
from tilewright.ops.norms import Normalization
from tilewright.ops.packing import PAD
from tilewright.ops.quant import QUANT
from tilewright.ops.rope import ROPE
from tilewright.ops.scan import CUMSUM, SCAN
from tilewright.ops.scatter import INDEX_ADD, INDEX_COPY, SCATTER
from tilewright.ops.slicing import INSERT
from tilewright.sym import Int

Shifts: TypeAlias = "tuple[Int | None, ...]"
"""One for each axis. It is None where every place holds the same, so that any shift suits."""

_MESSAGE = "a window that starts outside its tensor lacks {} of its first elements, so the rest "
_MESSAGE += "would change place here"
_REMEDY = (
    "pad the tensor with `tf.pad` and slice that, or start the window inside, at `max(0, start)`"
)


def check_alignment(function: Function) -> Function:
    if not any("skipped" in node.attrs for node in function.walk()):
        return function
    return _Aligner().run(function)


def _labels(node: Node) -> tuple[list[Sequence[Hashable]], list[Sequence[Hashable]]]:
    """Names for the axes of the operands and of the results. Axes of one name are indexed together,
    and an operand's axis named None is read by position."""
    op, attrs = node.op, node.attrs
    given: list[Sequence[Hashable]] = [range(-x.type.rank, 0) for x in node.operands]
    made: list[Sequence[Hashable]] = [range(-x.type.rank, 0) for x in node.results]

    if (
        op.along is AxisKind.PARALLEL
        or op in (ASSEMBLE, CUMSUM, SCAN)
        or isinstance(op, Normalization)
    ):
        return given, made
    if op is views.PERMUTE:
        return [range(len(given[0]))], [attrs["dims"]]
    if maps := op.indexing(node):
        loops: list[Sequence[Hashable]] = [*maps.pull(range(len(made[0]) + maps.reduced), None)]
        named = {loop for own in loops for loop in own}
        return loops, [[dim if dim in named else None for dim in range(len(made[0]))]] * len(made)
    if op in (INDEX_ADD, INDEX_COPY):
        dim = attrs["dim"]
        table, rows = ([*given[0][:dim], to, *given[0][dim + 1 :]] for to in (None, "index"))
        return [table, ["index"], rows], [table]
    if op is QUANT:
        others = [*given[0][:-1], None]
        return [others], [others] * len(made)
    if op is ROPE:
        q, k = ([*names[:-2], None, None] for names in given[:2])
        return [q, k, [None] * 2, [None] * 2, [*range(-len(given[4]) - 2, -2)]], [q, k]
    return [[None] * len(names) for names in given], [[None] * len(names) for names in made]


class _Aligner(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.shifts: dict[Value, Shifts] = {}
        """Of the new values."""
        self.callees: dict[Hashable, Function] = {}

    def of(self, value: Value) -> Shifts:
        return self.shifts.get(value, (0,) * value.type.rank)

    def common(self, *shifts: Int | None) -> Int | None:
        """The shift of axes that are indexed together."""
        first, *others = dict.fromkeys(shift for shift in shifts if shift is not None) or [None]
        for other in others:
            assert first is not None and other is not None
            if (agree := sym.equal(first, other)) != 1:
                values = (sym.maximum(first, other),)
                check = {"condition": agree, "message": _MESSAGE, "values": values, "help": _REMEDY}
                self.b.append(REQUIRE, (), check | {"implied": True}, ())
        return 0 if 0 in others else first

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        given = [*map(self.of, operands)]
        attrs = {key: value for key, value in node.attrs.items() if key != "skipped"}
        regions: list[Region] = []
        if node.op is CALL:
            callee = attrs["callee"]
            if (key := (callee, *given)) not in self.callees:
                self.callees[key] = replace(callee, body=self.entered(callee.body, given))
            attrs["callee"] = self.callees[key]
            shifts = [*map(self.of, self.callees[key].body.results)]
        elif node.op is MESH:
            regions = [self.region(node.regions[0])]
            shifts = [*map(self.of, regions[0].results)]
        elif node.op is LOOP:
            shifts = [tuple(0 if shift is None else shift for shift in own) for own in given]
            regions = [self.entered(node.regions[0], shifts, shifts)]
        elif node.op is BRANCH:
            regions, shifts = self.branch(node, given)
        else:
            shifts = self.through(node, given) if node.results else []
        results = self.clone(node, operands, attrs, regions)
        self.shifts.update(zip(results, shifts, strict=True))
        return results

    def entered(
        self, region: Region, given: Sequence[Shifts], wanted: Sequence[Shifts] = ()
    ) -> Region:
        params = [Value(param.type, param.name) for param in region.params]
        self.shifts.update(zip(params, given, strict=True))
        with self.b.region(params) as scope:
            results = self.splice(region, params)
            for result, shifts in zip(results, wanted, strict=False):
                for pair in zip(self.of(result), shifts, strict=True):
                    self.common(*pair)
            return scope.close(results)

    def branch(self, node: Node, given: Sequence[Shifts]) -> tuple[list[Region], list[Shifts]]:
        """A result has the shift of the arm that is taken, unless only that arm can tell it."""
        regions, arms = [], []
        for old in node.regions:
            region = self.entered(old, given)
            nested = Function("", (), region).walk()
            own = {inner.attrs["var"] for inner in nested if inner.op is READ_INDEX}
            with self.b.region(region.params) as scope:
                scope.nodes += region.nodes
                arms.append(
                    [
                        [self.common(0, s) if own & sym.free_vars([s]) else s for s in self.of(x)]
                        for x in region.results
                    ]
                )
                regions.append(scope.close(region.results))

        def either(one: Int | None, two: Int | None) -> Int | None:
            if one is None or two is None:
                return two if one is None else one
            return two + node.attrs["condition"] * (one - two)  # type: ignore[no-any-return]

        return regions, [tuple(map(either, *pair)) for pair in zip(*arms, strict=True)]

    def through(self, node: Node, given: Sequence[Shifts]) -> list[Shifts]:
        op, attrs = node.op, node.attrs
        if isinstance(op, Generator):  # a ramp as long as a clipped window numbers what is valid
            type = node.result.type
            return [(0 if op is IOTA and sym.is_static(type.extents[0]) else None,) * type.rank]
        if op in (views.WINDOW, INSERT):
            rule = self.windowed if op is views.WINDOW else self.inserted
            dims = range(len(given[0]))
            skipped = attrs.get("skipped", (0,) * len(dims))
            return [tuple(rule(node, *own) for own in zip(dims, skipped, *given, strict=True))]
        if op is SCATTER:
            return [self.scattered(node, given)]
        if op is views.RESHAPE:
            return [self.reshaped(node, given[0])]
        if op in (CUMSUM, SCAN) and all(own[attrs["dim"]] is None for own in given):
            given = [tuple(0 if at == attrs["dim"] else s for at, s in enumerate(x)) for x in given]
        if op is PAD:  # padding by a run-time width is taken to stand for what was left out
            pairs = zip(given[0], attrs["before"], strict=True)
            return [tuple(_less(shift, 0 if sym.is_static(n) else n) for shift, n in pairs)]
        if op is CONCAT:
            return [
                tuple(
                    sum(_less(shift, 0) for shift in own)
                    if dim == attrs["dim"]
                    else self.common(*own)
                    for dim, own in enumerate(zip(*given, strict=True))
                )
            ]
        inputs, outputs = _labels(node)
        named: dict[Hashable, list[Int | None]] = {None: [0]}
        for operand, names, shifts in zip(node.operands, inputs, given, strict=True):
            for name, capacity, shift in zip(names, operand.type.shape, shifts, strict=True):
                named.setdefault(name, []).append(None if capacity == 1 else shift)
        found = {name: self.common(*shifts) for name, shifts in named.items()}
        return [tuple(map(found.get, names)) for names in outputs]

    def windowed(self, node: Node, dim: int, skipped: Int, shift: Int | None) -> Int | None:
        if shift is None or shift == 0:
            return None if shift is None else skipped
        source, part, attrs = node.operands[0].type, node.result.type, node.attrs
        start, extent = attrs["starts"][dim], source.extents[dim]
        if (block := attrs.get("block")) and block.dim == dim:
            return shift
        if start == 0 and attrs["steps"][dim] == 1:
            lost = sym.maximum(0, source.shape[dim] - part.shape[dim])
            if lost == 0 or part.extents[dim] in (extent, sym.maximum(0, extent - lost)):
                return shift
        elif _is_near_end(start, extent):
            return skipped  # it counts from the end, which is in its place
        is_filled = sym.positive(extent)  # nothing in an empty window can change place
        self.common(shift * is_filled, 0)
        return skipped + shift * (1 - is_filled)

    def inserted(
        self, node: Node, dim: int, skipped: Int, target: Int | None, update: Int | None
    ) -> Int | None:
        offset = node.attrs["offsets"][dim]
        capacities = {x.type.shape[dim] for x in node.operands}
        if offset == 0 and len(capacities) == 1 and (node.attrs.get("masks") or target != 0):
            return self.common(target if node.attrs.get("masks") else _less(target, 0), update)
        self.common(target, 0)
        if node.operands[1].type.shape[dim] != 1 and not _makes_up_for(offset, update):
            self.common(skipped, update)
        return 0

    def scattered(self, node: Node, given: Sequence[Shifts]) -> Shifts:
        (target, update, *indices), dims = given, node.attrs["dims"]
        wanted = [*node.attrs.get("skipped", [0] * len(target))]
        for dim in dims[:1]:
            wanted[dim] = self.common(*(shift for (shift,) in indices))
        for size, *shifts in zip(node.operands[1].type.shape, wanted, update, strict=True):
            self.common(*shifts if size != 1 else ())
        self.common(0, *target)
        return (0,) * len(target)

    def reshaped(self, node: Node, given: Shifts) -> Shifts:
        shifts: list[Int | None] = [0] * node.result.type.rank
        for sources, targets in node.attrs["groups"]:
            own = [given[dim] for dim in sources if node.operands[0].type.shape[dim] != 1]
            if all(shift is None for shift in own):
                for dim in targets:
                    shifts[dim] = None
            elif len(targets) == 1:
                inner = sym.product(node.operands[0].type.extents[dim] for dim in sources[1:])
                shifts[targets[0]] = _less(own[0], 0) * inner
                self.common(0, *own[1:])
            else:
                self.common(0, *own)
        return tuple(shifts)


def _is_near_end(start: Int, extent: Int) -> bool:
    """Whether it lies a fixed distance before a clipped end, or at 0 if that is further."""
    places = start.args if isinstance(start, sym.Apply) and start.function == "max" else (start,)
    return not sym.is_static(extent) and any(sym.is_static(extent - at) for at in places)


def _less(shift: Int | None, padding: Int) -> Int:
    return 0 if shift is None else shift if padding == 0 else sym.maximum(0, shift - padding)


def _makes_up_for(offset: Int, shift: Int | None) -> bool:
    """Whether the offset is `max(0, start)`, for the start of the window with this shift."""
    if shift is None or not (isinstance(offset, sym.Apply) and offset.function == "max"):
        return False
    return any(sym.maximum(0, -start) in sym.atoms_of(shift) for start in offset.args)
