"""A ring of stages that a producer warp fills through TMA, while the others compute.

Each stage has two barriers. `full` counts the bytes that arrive; `empty` counts the warps, of every
block in the cluster, that are done with it. All of a kernel's TMA loops share one ring, so
the producer runs ahead into the next loop, or the next tile, while the consumers finish this one.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tilewright import sym
from tilewright.backends.cuda.architectures import WARPGROUP, Architecture
from tilewright.backends.cuda.code import KernelCode, Line, Refusal, Unsuitable, lines_of
from tilewright.backends.cuda.indices import Indices
from tilewright.backends.cuda.lowering.narrow import stops
from tilewright.backends.cuda.lowering.tiles import (
    BOX,
    PRODUCT,
    global_view,
    split_room,
    split_view,
)
from tilewright.backends.cuda.moves import Place
from tilewright.backends.cuda.pipeline import loads_ahead
from tilewright.backends.cuda.shared import SWIZZLE_ALIGNMENT, SharedTile
from tilewright.backends.cuda.slices import address_slice
from tilewright.backends.cuda.tma.tensor_maps import TmaBox, box_of
from tilewright.backends.cuda.values import Registers, Values
from tilewright.ir import LOOP, READ_INDEX, Attrs, Node, Region, Value
from tilewright.layout.threads import ThreadLayout
from tilewright.lower.buffers import Buffer, View
from tilewright.ops.reduce import Reduction
from tilewright.sym import Var


class TmaLoad(NamedTuple):
    value: Value
    tile: SharedTile
    view: View
    box: TmaBox


def tma_loops(
    values: Values, body: Region, inside: Collection[Var], written: set[Buffer], feeds_mma: bool
) -> tuple[dict[Node, list[TmaLoad]], list[Refusal]]:
    """The loops whose tiles TMA can load, and why not the others. It serves those around `wgmma`,
    and those that load through an index, whose reading the producer takes off the other warps.
    If it `feeds_mma`, it serves all on tensor cores."""
    fed, reasons = {}, []
    for loop in (node for node in body.walk() if node.op is LOOP):
        products = [own for x in loop.regions[0].nodes if (own := values.layouts.products.get(x))]
        ahead = loads_ahead(values, loop, written) if products else {}
        is_indexed = any(node.op is READ_INDEX for nodes in ahead.values() for node in nodes)
        if not (is_indexed or any(x.is_async or (feeds_mma and x.instruction) for x in products)):
            continue
        if any(map(stops, loop.regions[0].walk())):
            why = "a check in the loop may stop the block while tiles are on their way"
            reasons.append(Refusal("TMA", why))
            continue
        loads = []
        for value in ahead:
            assert value.node is not None
            staged, view = values.tile_for(value), global_view(value)
            staged[0].alignment = SWIZZLE_ALIGNMENT
            try:
                if value.node.op is BOX:
                    box = _of_box(value.node.attrs, staged, inside, values.code.indices)
                elif view is None:
                    raise Unsuitable("its rows are gathered")
                else:
                    box = box_of(view, value.type, staged, inside, values.code.indices)
                # A vector's panel is the first of a swizzle's eight rows, which stays in order.
                staged[0].rows = max(8, staged[0].rows)
                loads.append(TmaLoad(value, *staged[:2], box))
            except Unsuitable as reason:
                if value in values.layouts.staged:
                    reasons.append(Refusal("TMA", str(reason), values.name(value)))
                    break
        else:
            fed.update({loop: loads} if loads else {})
    return fed, reasons


def _of_box(
    attrs: Attrs,
    staged: tuple[SharedTile, View, Sequence[int]],
    inside: Collection[Var],
    indices: Indices,
) -> TmaBox:
    (tile, within, room), box = staged, attrs["box"]
    fine = tile, split_view(within, box), split_room(room, box)
    piece = max(n for n, step in zip(fine[2], fine[1].strides, strict=True) if step == 1)
    tile.widest_panel = piece * within.dtype.itemsize
    bounds = [*zip(attrs["guards"], attrs["pitches"], strict=True)]
    return box_of(attrs["view"], attrs["part"], fine, inside, indices, bounds=bounds)


def followed(
    body: Region,
    fed: Mapping[Node, list[TmaLoad]],
    written: set[Buffer],
    more: Collection[Var] = (),
) -> set[Node]:
    """The nodes that the producer runs: what its loads need, every check that stops the consumers,
    and the loops and branches around those. Empty if one thread cannot compute them."""
    around = [
        node
        for node in body.walk()
        if node in fed or any(x in fed or stops(x) for arm in node.regions for x in arm.walk())
    ]
    boxes = (load.box.coordinates for loads in fed.values() for load in loads)
    paths = (
        node.attrs.get(key) for node in around for key in ("start", "stop", "step", "condition")
    )
    roots: list[Node | Var] = [*sym.free_vars([*boxes, *paths, *more]), *filter(stops, body.walk())]
    nodes = address_slice(roots, body, written)
    if nodes is None or any("until" in node.attrs for node in around):
        return set()
    reached = {*body.nodes, *(x for node in around for arm in node.regions for x in arm.nodes)}
    return nodes & reached | {*around}


class Ring:
    def __init__(
        self,
        code: KernelCode,
        loops: dict[Node, list[TmaLoad]],
        stages: int,
        apart: set[Var],
        architecture: Architecture,
    ) -> None:
        """Blocks come in clusters of two if any variables are `apart`: differ within a pair."""
        self.code, self.loops, self.stages, self.apart = code, loops, stages, apart
        self.cluster = 2 if apart else 1
        self.follows: set[Node] = set()
        """What the producer runs."""
        self.architecture, self.is_reused = architecture, architecture.feeds_mma
        """After its last loop, other tiles may take its memory."""
        self.is_paired = False
        """The two blocks of a cluster multiply as one."""
        self.pool = SharedTile("ring", stages=stages, alignment=SWIZZLE_ALIGNMENT)
        self.barriers = SharedTile("barriers", pitch=16 * stages)
        for loads in loops.values():
            offset = 0
            for load in loads:
                load.tile.within = (self.pool, offset)
                offset += load.tile.stage_bytes
            self.pool.pitch = max(self.pool.pitch, offset)
        self.slot = code.indices.own("ring.slot", stages - 1)


class ConsumerLoop:
    """The consumers' side of a loop that loads by TMA.

    A last product that only accumulates is left running into the next trip. If that trip starts
    with another product, two warpgroups ping-pong on the tensor cores: one multiplies while the
    other does what lies between the products, such as a softmax.
    """

    def __init__(
        self, values: Values, ring: Ring, loop: Node, carries: Sequence[Registers]
    ) -> None:
        self.code, self.ring = values.code, ring
        self.loads, self.stages = ring.loops[loop], ring.stages
        self.taken = {load.value for load in self.loads}
        (body,), layouts = loop.regions, values.layouts
        products = [n for n in body.nodes if n.op is PRODUCT and layouts.products[n].is_async]
        self.first, last = (products[0], products[-1]) if products else (loop, None)
        self.handoffs: list[Line] = []
        self.tiles: list[SharedTile] = []
        self.carry = self._running_carry(values, body, last, carries) if last else ""
        has_pause = last is not self.first and any(isinstance(n.op, Reduction) for n in body.nodes)
        self.is_ping_pong = bool(self.carry) and has_pause and self.code.threads == 2 * WARPGROUP
        # Without ping-pong, the assembler may serialize a product that runs on past another.
        self.running = last if self.carry and (last is self.first or self.is_ping_pong) else None

    def _running_carry(
        self, values: Values, body: Region, last: Node, carries: Sequence[Registers]
    ) -> str:
        """The array of the carry that `last` adds to, if nothing needs a wait for it this trip."""
        layouts, is_alone = values.layouts, last is self.first
        if last.result not in body.results or body.use_counts[last.result] != 1:
            return ""
        at = body.results.index(last.result)
        param, own = body.params[at], layouts.products[last]
        if is_alone:
            is_unread = last.operands[2:] == (param,) and body.use_counts[param] == 1
        else:
            before = body.nodes[: body.nodes.index(self.first) + 1]
            is_unread = not any(param in node.inputs for node in before)

        def is_steady(x: Value, layout: ThreadLayout) -> bool:
            if (x, layout) in layouts.in_registers:
                return not is_alone
            while x.node and x.node.op.is_view and x not in layouts.staged:
                x = x.node.operands[0]
            return x not in body.defined or any(x is load.value for load in self.loads)

        sides = own.left, own.right
        in_place = carries[at].layout == own.result and last.operands[0].type.dtype.bits == 16
        is_safe = param not in layouts.staged and all(map(is_steady, last.operands, sides))
        return carries[at].array if is_unread and in_place and is_safe else ""

    def _hand_off(self, text: str) -> None:
        if self.is_ping_pong:
            self.code.line(text)
            self.handoffs += lines_of(self.code.body[-1:])

    def start(self) -> None:
        self.code.line("", needs_barrier=True)
        self._hand_off("if (warpgroup == 1) tw_take_turn(1);")

    def begin_trip(self) -> None:
        code = self.code
        code.known[ConsumerLoop] = self
        code.line("ring.wait_until_full();")
        for load in self.loads:
            code.known[load.value, "place"] = Place(load.view, self.ring.slot)

    def before_product(self, node: Node) -> None:
        if node is self.running:
            self._hand_off("tw_take_turn(warpgroup);")

    def after_product(self, node: Node, total: str, tiles: Sequence[SharedTile]) -> bool:
        """False if the caller must write the wait for this product."""
        if self.running is None or node not in (self.first, self.running):
            return False
        if node is self.running:
            self.tiles = list(tiles)
        if node is self.first:
            self._hand_off("tw_give_turn(warpgroup ^ 1);")
            pins = f"tw_pin({total}); tw_pin({self.carry});"
            wait = "tw_wgmma_wait<1>();" if node is self.running else f"tw_wgmma_wait<0>(); {pins}"
            self.code.line(wait, reads=tiles)
            self.code.line("ring.release_held(tid);")
        return True

    def end_trip(self) -> None:
        code = self.code
        code.line("ring.hold();" if self.running else "ring.hold(), ring.release_held(tid);")
        if any(line.writes for line in lines_of(code.body)):  # a barrier of all would never open
            self.is_ping_pong = False
            for line in self.handoffs:
                line.text = ""

    def finish(self) -> None:
        # It waits, so that no arrival is left over.
        self._hand_off("if (warpgroup == 0) tw_take_turn(1);")
        if self.running:
            self.code.line(f"tw_wgmma_wait<0>(); tw_pin({self.carry});", reads=self.tiles)
            self.code.line("ring.release_held(tid);")
