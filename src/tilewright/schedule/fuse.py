"""Gathers nodes into kernels. A consumer pulls in each producer that it alone reads.

A kernel holds elementwise ops, constants, gathers and axis reorderings around either matmuls or
any reductions over the same loops. Its last node may be an insert, which then costs no copy.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright import sym
from tilewright.ir import BRANCH, LOOP, Function, Node, Region, Value
from tilewright.ir.rewrite import Rewriter
from tilewright.ops.bits import JOIN, SPREAD
from tilewright.ops.collectives import WAIT
from tilewright.ops.digits import DIGITS, REINDEX
from tilewright.ops.elementwise import CAST, Elementwise, widens_to_f32
from tilewright.ops.gather import GATHER, IndexCheck
from tilewright.ops.generate import FILL, IOTA
from tilewright.ops.matmul import MATMUL
from tilewright.ops.reduce import Reduction, reduced_dims
from tilewright.ops.scatter import SCATTER
from tilewright.ops.unfold import FOLD, UNFOLD
from tilewright.ops.views import EXPAND, RESHAPE
from tilewright.schedule.kernel import KERNEL, AxisMap, Domain, operand_maps
from tilewright.sym import Int

_MOST_NODES = 96
"""Beyond this, a kernel spills registers and takes long to compile."""
_CHEAP_REPEATS = 128
"""A matmul computes an operand once for each block of the other, which has at least this size."""
_MANY_ROWS = 8
_MARGIN = 8
"""The rows that padding usually adds, at most."""


class Fusions(NamedTuple):
    """The fusions that only some back ends can compile."""

    prologues: bool = False
    """A matmul computes elementwise ops, and repeats of elements, as it reads its operands."""
    siblings: bool = False
    """Matmuls that share an operand and meet in elementwise ops are one kernel."""
    most_repeats: int | None = None
    """If set, a prologue is only of elementwise ops, and meets no more rows than this."""
    stores_indices: bool = False
    """An index that many rows share is not computed, or turned into a float, again for each."""


def fuse(function: Function, policy: Fusions) -> Function:
    return _Fuser(policy).run(function)


@dataclass(eq=False)
class _Group:
    """Each `refuses` method gives the reason, or else makes room for the node."""

    at: int
    """The position of its last node, where the kernel will stand."""
    extents: list[Int]
    boundary: str
    reduced: tuple[int, ...] = ()
    matmul: Node | None = None
    maps: dict[Node, AxisMap] = field(default_factory=dict)

    def add_axes(self, extents: list[Int]) -> tuple[int, ...]:
        self.extents += extents
        return tuple(range(len(self.extents) - len(extents), len(self.extents)))

    def repeats(self, own: AxisMap) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.extents)) if axis not in own)

    def refuses(self, node: Node, own: AxisMap, policy: Fusions) -> str:
        makers = (node, *(operand.node for operand in node.operands))
        if next(iter(self.maps), node).op is FOLD and any(n and n.op is MATMUL for n in makers):
            return "its reader unpacks it"
        if node.op is MATMUL:
            return self.refuses_matmul(node, own, policy)
        if isinstance(node.op, Reduction):
            return self.refuses_reduction(node, own)
        is_by_lane = policy.stores_indices and _converts_index(node)
        if isinstance(node.op, Elementwise) and (node.op.is_costly or is_by_lane):
            kept = [axis for axis in range(len(self.extents)) if axis not in self.reduced]
            is_hoisted = set(self.repeats(own)) <= set(self.reduced or kept[-1:])
            if not is_hoisted and any(axis is not None for axis in own):
                return f"its reader would repeat `{node.op.name}` along a broadcast axis"
        return ""

    def refuses_matmul(self, node: Node, own: AxisMap, policy: Fusions) -> str:
        left, right = (operand.type for operand in node.operands)
        depth = sym.minimum(left.extents[-1], right.extents[-2])
        if self.matmul:
            shares = any(a is b for a, b in zip(node.operands, self.matmul.operands, strict=True))
            is_alike = own == self.maps[self.matmul] and depth == self.extents[self.reduced[0]]
            is_sibling = policy.siblings and shares and is_alike
            return "" if is_sibling else "its reader's kernel holds another matmul"
        if self.reduced:
            return "its reader reduces it, and a matmul makes one tile at a time"
        if self.repeats(own):
            return "its reader would repeat the matmul along a broadcast axis"
        self.matmul, self.reduced = node, self.add_axes([depth])
        return ""

    def refuses_reduction(self, node: Node, own: AxisMap) -> str:
        if self.matmul:
            return "its reader's kernel holds a matmul"
        extents = [node.operands[0].type.extents[dim] for dim in reduced_dims(node)]
        repeated = self.repeats(own)
        if not repeated and not self.reduced:
            repeated = self.add_axes(extents)
        fits = [self.extents[axis] for axis in repeated] == extents
        if not fits or self.reduced not in ((), repeated):
            return "its reader's loops do not run along the axes that it reduces"
        self.reduced = repeated
        return ""

    def refuses_operand(self, node: Node, own: AxisMap, policy: Fusions) -> str:
        """For a node that a matmul of this kernel reads."""
        if _only_renames(node) or widens_to_f32(node) or "decodes" in node.attrs:
            return ""
        is_pointwise = isinstance(node.op, Elementwise) or node.op in (
            FILL,
            IOTA,
            RESHAPE,
            SPREAD,
            JOIN,
        )
        if not (policy.prologues and is_pointwise):
            return "a matmul reads it"
        if any(operand.node and operand.node.op is MATMUL for operand in node.operands):
            return "a matmul reads it, and it is the epilogue of another"
        repeats = sym.upper_bound(sym.product(self.extents[axis] for axis in self.repeats(own)))
        if policy.most_repeats and (node.op is RESHAPE or repeats > policy.most_repeats):
            return "a matmul reads it, and would compute it again for each block"
        if isinstance(node.op, Elementwise) and node.op.is_costly and repeats > _CHEAP_REPEATS:
            return f"a matmul reads it, and would repeat `{node.op.name}` for each block"
        return ""


class _Use(NamedTuple):
    group: _Group
    map: AxisMap
    is_operand: bool
    """It feeds a matmul."""


def _computes(node: Node) -> bool:
    families = isinstance(node.op, Elementwise | Reduction)
    others = (MATMUL, GATHER, FILL, IOTA, UNFOLD, FOLD, SPREAD, JOIN, DIGITS, REINDEX)
    return families or node.op.is_update or node.op in others


def _only_renames(node: Node) -> bool:
    """Whether a view is expressed by an axis map alone."""
    maps = node.op.indexing(node) if node.op.is_view and node.op is not RESHAPE else None
    if maps is None:
        return False
    source, result = node.operands[0].type, node.result.type
    long = [(dim, at) for dim, (_, at) in enumerate(maps.operands[0]) if not source.is_unit(dim)]
    return all(
        at is not None and (result.shape[at] != 1 or source.shape[dim] == 1 != result.extents[at])
        for dim, at in long
    )


def _repeats_elements(node: Node) -> bool:
    """Whether it merges pairs of axes of a broadcast, which strides alone cannot express."""
    maker = node.operands[0].node if node.op is RESHAPE else None
    if maker is None or maker.op is not EXPAND:
        return False
    source, result = maker.result.type, node.result.type
    for sources, targets in node.attrs["groups"]:
        inner = [source.extents[dim] for dim in source.long_dims(sources)[1:]]
        is_fixed = all(isinstance(size, int) and size > 0 for size in inner)
        if len(inner) > 1 or not is_fixed or len(result.long_dims(targets)) > 1:
            return False
    return True


def _converts_index(node: Node) -> bool:
    """Few vector units turn a 64-bit integer into a float."""
    is_float = node.op is CAST and node.result.type.dtype.is_float
    return is_float and node.operands[0].type.dtype.bits == 64


def _repeats_index(node: Node) -> bool:
    """Whether it gathers the same elements of many rows, by an index that takes arithmetic."""
    if node.op is not GATHER:
        return False
    (table, index), dim = node.operands, node.attrs["dim"]
    while index.node and (index.node.op is CAST or isinstance(index.node.op, IndexCheck)):
        index = index.node.operands[0]
    rows, inner = (sym.product(x) for x in (table.type.shape[:dim], table.type.shape[dim + 1 :]))
    is_computed = index.node is not None and isinstance(index.node.op, Elementwise)
    return is_computed and inner == 1 and sym.upper_bound(rows) >= _MANY_ROWS


class _Planner:
    """Walks a region backwards, so that all uses of a value are known when its node is reached."""

    def __init__(self, region: Region, policy: Fusions) -> None:
        self.policy = policy
        self.groups: dict[Node, _Group] = {}
        self.uses: dict[Value, set[_Use | str]] = defaultdict(set)
        """Each is in a kernel, or else a reason why the value must be in memory."""
        self.bases: dict[Value, Value] = {}
        self.overwrites: dict[Value, list[int]] = defaultdict(list)
        self.waits = [at for at, node in enumerate(region.nodes) if node.op is WAIT]
        for at, node in enumerate(region.nodes):
            if node.op.is_view:
                self.bases[node.result] = self.base(node.operands[0])
            elif node.op.is_update or node.op in (LOOP, BRANCH):
                for target in node.operands[: len(node.results)]:
                    self.overwrites[self.base(target)].append(at)
        for value in region.results:
            self.uses[value].add("it is a result, of the function or of a loop or a branch")
        for at, node in reversed([*enumerate(region.nodes)]):
            self.place(node, at)

    def base(self, value: Value) -> Value:
        return self.bases.get(value, value)

    def place(self, node: Node, at: int) -> None:
        use = self.host(node, at)
        if isinstance(use, str) and _computes(node):
            stored = node.operands[0] if node.op is FOLD else node.result
            type = (node.operands[1] if node.op.is_update else stored).type
            dims = type.long_dims()
            own = tuple(dims.index(dim) if dim in dims else None for dim in range(type.rank))
            use = _Use(_Group(at, [type.extents[dim] for dim in dims], use), own, False)
            use.group.refuses(node, own, self.policy)
        if isinstance(use, str):
            for value in node.inputs:
                self.uses[value].add(use)
            return
        self.groups[node] = use.group
        use.group.maps[node] = use.map
        maps = operand_maps(node, use.map, use.group.reduced)
        for position, (operand, axes) in enumerate(zip(node.operands, maps, strict=True)):
            is_stored = node.op.is_update or node.op in (
                GATHER,
                UNFOLD,
                RESHAPE,
                SPREAD,
                JOIN,
                REINDEX,
            )
            if is_stored and position == 0 and not self.reads_through(node, use):
                self.uses[operand].add(f"`{node.op.name}` needs it in memory")
            elif position and self.policy.stores_indices and _repeats_index(node):
                self.uses[operand].add("its reader would compute it again for each row")
            else:
                self.uses[operand].add(_Use(use.group, axes, use.is_operand or node.op is MATMUL))

    def reads_through(self, node: Node, use: _Use) -> bool:
        """Whether it and the gather that makes its table, along another axis, can be one load.
        Single elements are slow to gather, so it may read those only about once."""
        inner = node.operands[0].node if node.op is GATHER and not use.is_operand else None
        if inner is None or inner.op is not GATHER or inner.attrs["dim"] == node.attrs["dim"]:
            return False
        if any(x.operands[1].type.rank != 1 for x in (node, inner)):
            return False
        if use.map[inner.attrs["dim"]] is None:  # a third gather may run along that axis
            return False
        table, dim = inner.result, node.attrs["dim"]
        if inner.attrs["dim"] not in table.type.long_dims()[-1:]:
            return True
        old, new = table.type.extents[dim], node.result.type.extents[dim]
        return not self.uses[table] and sym.proves_le(4 * (new - _MARGIN), 5 * old)

    def host(self, node: Node, at: int) -> _Use | str:
        """The use whose kernel takes this node in, or why none does."""
        if node.op.is_update or node.op is FOLD:
            return f"`{node.op.name}` writes to memory"
        if not (_computes(node) or _only_renames(node) or _repeats_elements(node)):
            return f"`{node.op.name}` needs it in memory"
        uses = self.uses[node.result]
        if reasons := sorted(use for use in uses if isinstance(use, str)):
            return reasons[0]
        if not uses:
            return "nothing reads it"
        use, *others = [use for use in uses if isinstance(use, _Use)]
        if others:
            return "it is read by several kernels, or in several orders"
        if node.op is RESHAPE and not use.is_operand:
            return "`reshape` needs it in memory"
        if node.operands and len(use.group.maps) >= _MOST_NODES and "decodes" not in node.attrs:
            return f"its reader's kernel is full, with {_MOST_NODES} ops"
        if (root := next(iter(use.group.maps))).op is SCATTER:
            if node.op is MATMUL or isinstance(node.op, Reduction):
                return "its reader scatters it"
            if self.base(root.operands[0]) in map(self.base, node.operands):
                return "its reader scatters into its operand"
        passed = bisect.bisect(self.waits, use.group.at) - bisect.bisect(self.waits, at)
        if passed and node.operands and not node.op.is_view:
            return "its reader waits for a collective"
        for operand in node.operands:  # a read that moved past an overwrite would force a copy
            overwrites = self.overwrites.get(self.base(operand), [])
            if bisect.bisect_right(overwrites, at) < bisect.bisect_left(overwrites, use.group.at):
                return "its operand is overwritten before its reader runs"
        refuses = use.group.refuses_operand if use.is_operand else use.group.refuses
        return refuses(node, use.map, self.policy) or use


class _Fuser(Rewriter):
    def __init__(self, policy: Fusions) -> None:
        super().__init__()
        self.policy = policy

    def nodes(self, region: Region) -> None:
        groups = _Planner(region, self.policy).groups
        for at, node in enumerate(region.nodes):
            if node not in groups:
                self.visit(node)
            elif groups[node].at == at:
                self.kernel(groups[node])

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        if "tiles" in node.attrs:  # a thread block holds its values, so it is one kernel already
            return self.copier.rewrite(node, operands)
        return super().rewrite(node, operands)

    def kernel(self, group: _Group) -> None:
        nodes = [*reversed(group.maps)]
        root = nodes[-1]
        written = root.operands[:1] if root.op.is_update else ()
        reads = (operand for node in nodes for operand in node.operands)
        inputs = tuple(dict.fromkeys([*written, *(v for v in reads if v.node not in group.maps)]))
        body = Rewriter().region(Region(inputs, tuple(nodes), root.results))
        maps = tuple(group.maps[node] for node in nodes)
        boundary = (group.matmul or root).attrs.get("stored", group.boundary)
        space = Domain(tuple(group.extents), group.reduced, maps, boundary)
        self.b.span = next((node for node in nodes if node.op is MATMUL), root).span
        type = root.result.type
        attrs = {"space": space, "type": type}
        self.bind(root, self.b.append(KERNEL, self.lookup(inputs), attrs, [type], [body]).results)
