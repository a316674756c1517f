"""The window of each producer that a tile needs, and whether the kernel computes it or reads it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tilewright import sym
from tilewright.ir import DType, Node, Op, Region, Value
from tilewright.ir.graph import reachable
from tilewright.ops.elementwise import CAST, Elementwise, widens_to_f32
from tilewright.ops.gather import CHECK_READ, GATHER
from tilewright.ops.generate import FILL, IOTA
from tilewright.ops.matmul import MATMUL
from tilewright.ops.reduce import Reduction
from tilewright.ops.views import EXPAND, PERMUTE, RESHAPE, WINDOW
from tilewright.schedule.tiling.blocking import WIDEST, Blocking
from tilewright.schedule.tiling.cones import bytes_of
from tilewright.schedule.tiling.labels import (
    Block,
    Label,
    Labels,
    LoopIndex,
    Refused,
    Space,
    fitted,
    pulled,
    start_of,
)
from tilewright.sym import Var

_MOST_WINDOWS = 200
_MANY_ROWS = 256
_FARTHEST = 8
"""How many ops are looked through, to see where a value comes from or goes."""
_SHORT_PERIOD, _LONG_PERIOD = 16, 64
"""The least step. The short one is only worth taking for fewer rows than the long one."""


@dataclass(eq=False)
class Slice:
    value: Value
    labels: Labels
    loops: frozenset[LoopIndex]
    """Those with which it moves."""
    node: Node | None = None
    """None if it is read from memory."""
    operands: list[Slice] = field(default_factory=list, repr=False)
    over: LoopIndex | None = None
    """The loop along which it adds up its operands, a step at a time."""
    index: LoopIndex | None = None
    """What stands for its one element, in the labels of the tensor that it indexes."""

    @property
    def op(self) -> Op | None:
        return self.node.op if self.node else None

    @property
    def constant(self) -> object:
        """The number that fills it, before any cast, or None."""
        if self.op and (self.op.is_view or self.op is CAST):
            return self.operands[0].constant
        return self.node.attrs["value"] if self.node and self.op is FILL else None

    @property
    def shown(self) -> Slice:
        """The window that it is a view of, or itself."""
        return self.operands[0].shown if self.op and self.op.is_view else self

    @property
    def sources(self) -> set[Slice]:
        """It, and all that it is made from."""
        return reachable([self], lambda window: window.operands)

    @property
    def step_bytes(self) -> int:
        """For one position along each loop."""
        return math.prod(self.whole_sizes()) * self.value.type.dtype.itemsize

    def whole_sizes(self) -> list[int]:
        sizes = zip(self.value.type.shape, self.labels, strict=True)
        return [sym.upper_bound(n) for n, label in sizes if label is None and n != 1]


def gathers_behind(value: Value, reach: int = _FARTHEST) -> Iterator[Node]:
    """Those that it is made from by views and elementwise ops."""
    if (node := value.node) and node.op is GATHER:
        yield node
    elif node and reach and (isinstance(node.op, Elementwise) or node.op in _RENAMES):
        for operand in node.operands:
            yield from gathers_behind(operand, reach - 1)


def _is_twin(a: Slice, b: Slice) -> bool:
    if not (a.node and b.node and a.op is b.op):
        return False
    return (a.operands, a.node.attrs) == (b.operands, b.node.attrs)


_RENAMES = (PERMUTE, EXPAND, RESHAPE)


class Puller:
    """`order` lists each window after those that it is made from."""

    def __init__(self, region: Region, space: Space, blocking: Blocking) -> None:
        self.region, self.space, self.blocking = region, space, blocking
        self.order: list[Slice] = []
        self.cone: set[Node] = set()
        """These are always computed."""
        self.inside: set[Node] = set()
        """These are computed in this kernel, or in another sweep of the cone."""
        self.after: set[Node] = set()
        """These depend on the kernel's results, so it cannot read them from memory."""
        self.deepest = WIDEST
        """The longest axis that a product sums over in one step."""
        self._known: dict[tuple[Value, Labels], Slice] = {}
        self._loops: dict[Var, frozenset[LoopIndex]] = {x: frozenset([x]) for x in space.loops}

    def forget(self, count: int) -> None:
        """All but the first so many windows."""
        for window in self.order[count:]:
            del self._known[window.value, window.labels]
        del self.order[count:]

    def add(self, node: Node, labels: Labels, summed: Label = None) -> list[Slice]:
        """The windows of a node's results, which the kernel computes."""
        wanted = pulled(node, labels, summed)
        assert wanted is not None
        self.inside.add(node)
        windows = [self._new(value, labels) for value in node.results]
        operands = [*map(self.pull, node.operands, wanted)]
        for window in windows:
            window.node, window.operands = node, operands
            if summed is not None:
                window.over = summed.loop if isinstance(summed, Block) else self.space.keys
        return [*map(self._listed, windows)]

    def pull(self, value: Value, labels: Sequence[Label]) -> Slice:
        labels = fitted(value.type, labels)
        if known := self._known.get((value, labels)):
            return known
        window, node = self._new(value, labels), value.node
        if node and (operands := self._operands(node, window)) is not None:
            window.node, window.operands = node, operands
        elif node in self.after:
            raise Refused("it needs a result of the kernel that would compute it")
        return self._listed(window)

    def _new(self, value: Value, labels: Labels) -> Slice:
        if len(self.order) > _MOST_WINDOWS:
            raise Refused("too many ops surround it")
        if value.type.shape != value.type.extents:
            raise Refused("a tensor in it is clipped")
        own = sym.free_vars(map(start_of, labels))
        return Slice(value, labels, frozenset().union(*(self._loops.get(x, ()) for x in own)))

    def _listed(self, window: Slice) -> Slice:
        self._known[window.value, window.labels] = window
        self.order.append(window)
        return window

    def _operands(self, node: Node, window: Slice) -> list[Slice] | None:
        """None to leave the node outside."""
        if node.op in (FILL, IOTA):
            return []
        if node.op is WINDOW:
            return self._part_of_known(node, window)
        if node not in self.cone and not self._recomputes(node, window):
            return None
        if node.op is GATHER:
            return self._gathered(node, window)
        if node in self.cone and self.space.keys and window.whole_sizes():
            raise Refused("a product takes it as both of its operands")
        depth = node.operands[0].type.shape[-1] if node.op is MATMUL else 1
        if sym.upper_bound(depth) > self.deepest:
            window.over = var = LoopIndex(depth, "depth")
            self._loops[var] = frozenset([var])
        summed = window.over and Block(window.over, window.over)
        is_few = not self.space.rows or sym.upper_bound(self.space.rows) < _LONG_PERIOD
        wanted = pulled(node, window.labels, summed, _SHORT_PERIOD if is_few else _LONG_PERIOD)
        is_aside = node.op is RESHAPE and node not in self.cone
        if is_aside and not (wanted and self._regroups(node, window, wanted[0])):
            return None
        if wanted is None:
            raise Refused("a reshape mixes its axes")
        count, operands = len(self.order), [*map(self.pull, node.operands, wanted)]
        if self._is_reloaded(node, window, operands):
            self.forget(count)
            return None
        return operands

    def _is_reloaded(self, node: Node, window: Slice, operands: Sequence[Slice]) -> bool:
        """Whether many blocks of rows would each load twice its bytes to make it, as for keys with
        their rotary tables. Those loads would crowd the stages out of shared memory."""
        rows, keys = self.space.rows, self.space.keys
        if not (self.blocking.is_on_chip and rows and keys and isinstance(node.op, Elementwise)):
            return False
        is_streamed = keys in window.loops and rows not in window.loops and window.whole_sizes()
        if not is_streamed or node in self.cone or node in self.after:
            return False
        sources = reachable(operands, lambda x: x.operands * (x.op is not GATHER))
        loaded = sum(x.step_bytes for x in sources if not x.node and keys in x.loops)
        # Open rows may be one token, unless they are as many as the keys.
        are_many = sym.proves_le(sym.minimum(keys.hi, _MANY_ROWS), rows.hi)
        return are_many and sym.upper_bound(rows) >= _MANY_ROWS and loaded >= 2 * window.step_bytes

    def _recomputes(self, node: Node, window: Slice) -> bool:
        op, space = node.op, self.space
        if op is GATHER:
            return self.is_private(node)
        if isinstance(op, Reduction):
            length = sym.product(node.operands[0].type.shape[dim] for dim in node.attrs["dims"])
            is_short = sym.upper_bound(length) <= self.blocking.widest
            return not space.keys and is_short and self.is_private(node)
        if not isinstance(op, Elementwise):
            return op in _RENAMES
        is_position = window.value.type.dtype in (DType.i32, DType.i64, DType.bool)
        is_once = window.loops >= {*space.blocks, space.keys}
        is_shared = node not in self.after and not window.loops >= {*space.items}
        is_small = (
            not self.blocking.is_on_chip and bytes_of(node.result) <= self.blocking.least_bytes
        )
        if is_once and op.is_costly and is_shared and is_small:
            return False  # each item would compute it again, as for a bias that a batch shares
        if (
            is_once
            or node in self.after
            or widens_to_f32(node)
            or (is_position and not op.is_costly)
        ):
            return True
        is_operand = space.columns or not window.loops <= space.loops
        if is_operand and not any(map(self.is_private, gathers_behind(window.value))):
            return False  # each block of the other operand would compute it again
        return self.is_private(node) and not (op.is_costly and space.keys in window.loops)

    def is_private(self, node: Node, reach: int = _FARTHEST) -> bool:
        """Whether nothing but these kernels needs it."""

        def ends_inside(user: Node | None) -> bool:
            if user is None or user in self.inside:
                return user is not None
            passes = isinstance(user.op, Elementwise | Reduction) or user.op in (*_RENAMES, GATHER)
            return passes and reach > 0 and self.is_private(user, reach - 1)

        return node in self.region.positions and all(map(ends_inside, self.region.readers(node)))

    def _regroups(self, node: Node, window: Slice, wanted: Labels) -> bool:
        """Whether to go behind a reshape. That may shorten a step, or move a tile's elements, which
        is worth it only to spare a copy."""
        source, maker = node.operands[0], node.operands[0].node
        old, new = ({x[2:] for x in xs if isinstance(x, Block)} for xs in (wanted, window.labels))
        if old == new and Slice(source, wanted, window.loops).whole_sizes() == window.whole_sizes():
            return True
        if maker and (maker.op is EXPAND or any(gathers_behind(source))):
            return True
        is_unpacked = (
            maker and isinstance(maker.op, Elementwise) and self.space.keys in window.loops
        )
        return bool(is_unpacked) and old == new and self.is_private(node)

    def _gathered(self, node: Node, window: Slice) -> list[Slice] | None:
        """One index moves the window of the table. A block of them reads it where it lies."""
        (table, indices), dim = node.operands, node.attrs["dim"]
        own = window.labels[dim : dim + indices.type.rank]
        long = [x for n, x in zip(indices.type.shape, own, strict=True) if n != 1]
        blocks = [x for x in long if isinstance(x, Block)]
        if None in long or len(blocks) > 1 or (blocks and table.node in self.after):
            return None
        index = self.pull(indices, own)
        if index.op is CHECK_READ:  # each reader has its own copy of a check
            index = next(x for x in self.order if _is_twin(x, index))
        if not blocks and not index.index:
            index.index = LoopIndex(table.type.shape[dim], "index")
            self._loops[index.index] = index.loops
        if index.index and index.index.hi != table.type.shape[dim] - 1:
            return None
        labels = (*window.labels[:dim], index.index, *window.labels[dim + len(own) :])
        if not blocks:
            return [self.pull(table, labels), index]
        known = self._known.get((table, labels := fitted(table.type, labels)))
        return [known or self._listed(self._new(table, labels)), index]

    def _part_of_known(self, node: Node, window: Slice) -> list[Slice] | None:
        """A slice of the axes that a tile holds whole, of a tile that is read anyway."""
        known = self._known.get((node.operands[0], window.labels))
        cuts = zip(node.attrs["starts"], node.attrs["steps"], window.labels, strict=True)
        is_part = all(step == 1 and (start == 0 or x is None) for start, step, x in cuts)
        return [known] if known and not known.node and is_part and window.whole_sizes() else None
