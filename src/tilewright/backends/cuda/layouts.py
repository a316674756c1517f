"""Chooses a kernel's threads, and how they hold each value.

Matrix products fix their own layouts, which spread to their neighbours; what is left takes the
layout that suits global memory. A layout is only a wish: a reader that wants another converts.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence

from tilewright import sym
from tilewright.backends.cuda import moves
from tilewright.backends.cuda.architectures import WARPGROUP
from tilewright.backends.cuda.code import KernelCode, Refusal, Unsuitable
from tilewright.backends.cuda.fragments import Fragments, fragments, warpgroup_fragments
from tilewright.backends.cuda.lowering.tiles import (
    BOX,
    GLOBAL,
    GUARDED,
    PRODUCT,
    SPLIT,
    STORE,
    TAKE,
    Chip,
    capacity,
    elements,
    global_view,
    is_loaded,
    is_resident,
    renaming,
)
from tilewright.ir import LOOP, Node, Region, TensorType, Value
from tilewright.ir.graph import reachable
from tilewright.ir.indexing import AxisKind, aligned
from tilewright.layout.threads import WARP, ThreadLayout, blocked
from tilewright.lower.buffers import View
from tilewright.ops.bits import NIBBLE, SPREAD
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.gather import GATHER
from tilewright.ops.generate import FILL
from tilewright.ops.reduce import Reduction
from tilewright.ops.scan import SCAN
from tilewright.ops.slicing import INSERT
from tilewright.ops.unfold import UNFOLD
from tilewright.ops.views import PERMUTE, WINDOW

Mapping = Callable[[int], "int | None"]
_ACCUMULATORS = 128
"""The results of tensor cores that a thread holds; half as many outside them."""
_MOST_FOR_SUMS = 256
_ROWS = 64
"""Of a product, for a warpgroup."""
_ROOM = 192
"""The registers that a thread has for tiles of any kind."""


def _regions(region: Region) -> Iterator[Region]:
    yield region
    yield from (inner for node in region.walk() for inner in node.regions)


def _takes_tensor_cores(product: Node, chip: Chip) -> bool:
    dtype, into = product.operands[0].type.dtype, product.result.type.dtype
    return "scaling" in product.attrs or chip.architecture.takes(dtype, into)


def _sums(node: Node, chip: Chip) -> int:
    """The registers for the result of a product, over all threads."""
    if node.op is not PRODUCT:
        return 0
    is_doubled = chip.architecture.promotes(node.operands[0].type.dtype)
    is_doubled = is_doubled or not _takes_tensor_cores(node, chip)
    return elements(node.result.type) * (1 + is_doubled)


def _region_sums(region: Region, chip: Chip) -> int:
    """Those of its products, or of one and the carry that it is scaled and added to."""
    products = [node for node in region.nodes if node.op is PRODUCT]
    apart = (x for x in region.params if len(products) == 1 and len(products[0].operands) == 2)
    beside = sum(elements(x.type) for x in apart if x.type.shape == products[0].result.type.shape)
    return max(sum(_sums(node, chip) for node in products), 2 * beside)


def _live_words(region: Region) -> int:
    """The most registers that its computed tiles take between two nodes, over all threads."""
    live, most = set(region.params), 0
    for at, node in enumerate(region.nodes):
        live = {x for x in live if region.last_uses.get(x, at) > at}
        words = sum(elements(x.type) * x.type.dtype.itemsize for x in live) // 4
        most = max(most, words + max(map(_live_words, node.regions), default=0))
        if node.operands and not node.op.is_view:
            live.update(node.results)
            most = max(most, words + sum(elements(x.type) for x in node.results))
    return most


def spare_registers(region: Region, threads: int) -> int:
    """What each thread has left for more tiles, throughout a region."""
    return _ROOM - _live_words(region) // threads


def choose_threads(body: Region, chip: Chip) -> int:
    def at_least(count: float) -> int:
        return 1 << max(0, math.ceil(count) - 1).bit_length()

    tables = {node.operands[0] for node in body.walk() if node.op in (GATHER, UNFOLD)}
    tables |= {
        node.result for node in body.walk() if node.op is GUARDED and "resident" in node.attrs
    }
    values = (
        x
        for node in body.walk()
        for x in node.operands + node.results
        if x not in tables and not (is_resident(x) and (node.op is GLOBAL or node.op.is_view))
    )
    operands = (x for node in body.walk() if node.op is PRODUCT for x in node.operands[:2])
    loaded = {y for x in operands if is_loaded(x) for y in (x, transposed_from(x, ())[0])}
    most = dict.fromkeys(loaded, _MOST_FOR_SUMS * _ACCUMULATORS)  # they stay in shared memory
    largest = max((min(elements(x.type), most.get(x, math.inf)) for x in values), default=1)
    threads = max(min(at_least(largest / 16), 256), at_least(largest / 32))
    if any(node.op is PRODUCT for node in body.walk()):
        held = max(_region_sums(region, chip) for region in _regions(body))
        # Past `_MOST_FOR_SUMS`, threads only share the same registers out, and each needs its own.
        for_sums = min(at_least(held / _ACCUMULATORS), _MOST_FOR_SUMS)
        if chip.architecture.feeds_mma and held >= WARPGROUP * _ACCUMULATORS:
            for_sums = _MOST_FOR_SUMS  # its ring leaves no room for a second block
        threads = max(min(at_least(largest / 8), 128), at_least(largest / _ACCUMULATORS), for_sums)
    wide = chip.architecture.async_mma
    if wide or chip.architecture.feeds_mma:
        products = [n for n in body.walk() if n.op is PRODUCT and _takes_tensor_cores(n, chip)]

        # A second warpgroup would cut the columns, which the next product sums over.
        is_chain = not all(is_loaded(node.operands[0]) for node in products)
        groups = [(capacity(n.result.type)[-2] + _ROWS // 2 - 1) // _ROWS for n in products]
        is_low = all(_ROWS // 2 < capacity(n.result.type)[-2] <= _ROWS for n in products)
        if is_chain and is_low and spare_registers(body, WARPGROUP) >= 0:
            threads = min(threads, WARPGROUP)
        for count in groups if wide else ():
            threads = max(threads, min(2, count) * WARPGROUP)  # two keep the tensor cores busy
    return max(WARP, min(threads, chip.threads))


def seen_by(operand: TensorType, result: TensorType) -> Mapping:
    """The operand's axis behind each of the result's, under broadcasting."""
    axes = enumerate(aligned(operand, result, {}))
    behind = {loop: at for at, (kind, loop) in axes if kind is AxisKind.PARALLEL}
    return behind.get


def origin(value: Value, layout: ThreadLayout) -> tuple[Value, ThreadLayout]:
    """The value behind views that leave each element with its thread, and `layout` on its axes."""
    while value.node and (behind := renaming(value.node)) is not None:
        value, layout = value.node.operands[0], layout.moved(behind.__getitem__)
    return value, layout


def spread_from(spread: Node, layout: ThreadLayout) -> ThreadLayout | None:
    """How threads hold the operand of a `spread`, with neighbours first so that loads are wide."""
    if (own := layout.divided(spread.attrs["dim"], spread.attrs["count"])) is None:
        return None
    registers = sorted(own.compact().registers, key=lambda digit: (-(digit.dim or 0), digit.stride))
    return own._replace(registers=tuple(registers))


def _is_unpacked(value: Value) -> bool:
    """Whether elementwise ops make it of nibbles, and so can in any layout."""

    def sources(node: Node | None) -> list[Node | None]:
        passes = node and (isinstance(node.op, Elementwise) or renaming(node) is not None)
        return [operand.node for operand in node.operands] if node and passes else []

    return any(node and node.op is NIBBLE for node in reachable([value.node], sources))


def transposed_from(value: Value, dims: Sequence[int]) -> tuple[Value, list[int]]:
    """The value that `value` reorders, and its axes behind `dims`."""
    while (node := value.node) and node.op is PERMUTE:
        if None in (behind := [node.attrs["dims"][dim] for dim in dims]):
            break
        value, dims = node.operands[0], behind
    return value, list(dims)


def _is_innermost(node: Node) -> bool:
    return node.op is LOOP and not any(each.op is LOOP for each in node.regions[0].walk())


class Layouts:
    def __init__(self, body: Region, code: KernelCode, chip: Chip) -> None:
        self.code = code
        self.refusals: list[Refusal] = []
        self.chosen: dict[Value, ThreadLayout] = {}
        self.products: dict[Node, Fragments] = {}
        self.staged: dict[Value, list[int]] = {}
        """The operands of products that go through shared memory, and the room each needs there."""
        self.in_registers: set[tuple[Value, ThreadLayout]] = set()
        """The other operands."""
        self.sources: dict[tuple[Node, int], Value] = {}
        """What is staged for each side of a product."""
        self.posted: set[Value] = set()
        """Of those, the ones that their product stages by itself, when it has room."""
        self._same: dict[Value, list[tuple[Value, Mapping]]] = defaultdict(list)
        self._smaller: dict[Value, list[tuple[Value, Mapping]]] = defaultdict(list)
        self._memory: dict[tuple[int, ...], list[View]] = defaultdict(list)
        self._scanned: dict[tuple[int, ...], int] = {}
        nodes = list(body.walk())
        products = [node for node in nodes if node.op is PRODUCT]
        by_rows = len(products) > 1 or any(isinstance(node.op, Reduction) for node in nodes)
        wide = None if code.choices.wgmma is False else chip.architecture.async_mma
        if wide and wide.in_tensor_memory and code.choices.by_rows:
            wide = None
        looped = {x for node in nodes if _is_innermost(node) for x in node.regions[0].nodes}
        for node in products:
            fast = code.threads > 1 and _takes_tensor_cores(node, chip)
            own = warpgroup_fragments(node, code.threads, wide) if fast and wide else None
            if own and wide and wide.in_tensor_memory and node not in looped:
                own = "it serves innermost loops"
            refusal = own if isinstance(own, str) else ""
            if not isinstance(own, Fragments):
                self.refusals += [Refusal(wide.name, own)] if own and wide else []
                mma = chip.architecture.mma if fast else None
                own = fragments(node, code.threads, mma, by_rows or code.choices.by_rows)
            if own.scales and not (own.instruction and own.instruction.takes_scales):
                raise Unsuitable(refusal or "`mma` takes none")
            self.products[node] = own
        self.async_mma = wide if any(own.is_async for own in self.products.values()) else None
        """The architecture's, if a product uses it."""
        for node in nodes:
            self._link(node)
        self._spread([(node.result, own.result) for node, own in self.products.items()])
        for node, own in self.products.items():
            self._spread([*zip(node.operands[3:], own.scales, strict=True)])
        for node in (node for node in nodes if node.op is SPLIT):
            if split := self.of(node.operands[0]).unflattened(node.attrs["box"]):
                self._spread([(node.result, split)])
        for node, own in self.products.items():
            held = own.instruction.from_registers if own.instruction else ()
            sides = zip(node.operands, (own.left, own.right), held, strict=False)
            self._spread([(x, layout) for x, layout, may in sides if may and _is_unpacked(x)])
        ends = [node.operands[0] for node in nodes if node.op is STORE]
        for value in sorted([*ends, *self._same, *self._smaller], key=lambda x: -elements(x.type)):
            self.of(value)
        for node, own in self.products.items():
            self._stage(node, own)

    def of(self, value: Value) -> ThreadLayout:
        if value not in self.chosen:
            self._spread([(value, self.default(value.type))])
        return self.chosen[value]

    def default(self, type: TensorType) -> ThreadLayout:
        shape, threads = capacity(type), self.code.threads
        order, run = list(reversed(range(type.rank))), moves.WIDEST // type.dtype.itemsize
        order.sort(key=lambda dim: shape[dim] == 1)
        size, along_rows = type.dtype.itemsize, self.code.choices.along_rows
        if shape and (views := self._memory.get(shape)):
            order = moves.order_of(views[0], shape)
            run = max(moves.aligned_run(self.code.indices, view, shape, order[0]) for view in views)
            size = min(view.dtype.itemsize for view in views) if along_rows else size
        run = min(run, max(1, self.code.choices.vector_bytes // size))
        while run > 1 and (run * threads > math.prod(shape) or run >= 2 * shape[order[0]]):
            run //= 2
        layout, scanned = blocked(shape, order, run, threads, along_rows), self._scanned.get(shape)
        return layout if scanned in (None, *order[:1]) else layout.in_runs(scanned)

    def _link(self, node: Node) -> None:
        op = node.op
        if op is STORE:
            self._memory[capacity(node.operands[0].type)].insert(0, node.attrs["view"])
            for index in node.operands[1:]:
                self._join(node.operands[0], index, seen_by(index.type, node.operands[0].type))
        elif op in (GLOBAL, GUARDED):
            self._memory[capacity(node.result.type)].append(node.attrs["view"])
            if "resident" in node.attrs:
                self.staged[node.result] = list(capacity(node.result.type))
        elif node.regions:
            for region in node.regions:
                for values in zip(
                    node.results, node.operands, region.params, region.results, strict=True
                ):
                    for other in values[1:]:
                        self._join(values[0], other, lambda dim: dim)
        elif isinstance(op, Elementwise) or op in (TAKE, INSERT, PRODUCT):
            read = {TAKE: slice(1, 2), INSERT: slice(1), PRODUCT: slice(2, 3)}.get(op, slice(None))
            self._same.setdefault(node.result, [])
            for operand in node.operands[read]:
                self._join(node.result, operand, seen_by(operand.type, node.result.type))
            if op is INSERT and node.operands[1].type.shape == node.result.type.shape:
                self._join(node.result, node.operands[1], lambda dim: dim)
        elif op is SCAN:
            self._scanned[capacity(node.results[0].type)] = node.attrs["dim"]
            for other in (*node.operands, *node.results[1:]):
                self._join(node.results[0], other, seen_by(other.type, node.results[0].type))
        elif isinstance(op, Reduction):
            dims = node.attrs["dims"]
            self._smaller[node.operands[0]].append(
                (node.result, lambda d: None if d in dims else d)
            )
        elif node.results and (behind := renaming(node)) is not None:
            self._join(node.result, node.operands[0], behind.__getitem__)

    def _join(self, result: Value, operand: Value, own: Mapping) -> None:
        if operand.node and operand.node.op is FILL:
            return
        shape = capacity(result.type)
        if any(own(dim) is None and size > 1 for dim, size in enumerate(shape)):
            self._smaller[result].append((operand, own))
        else:
            self._same[result].append((operand, own))
            self._same[operand].append((result, {own(dim): dim for dim in range(len(shape))}.get))

    def _spread(self, seeds: Sequence[tuple[Value, ThreadLayout]]) -> None:
        near, far = deque(seeds), deque[tuple[Value, ThreadLayout]]()
        while near or far:
            value, layout = (near or far).popleft()
            covers = all(layout.cover(dim) >= n for dim, n in enumerate(capacity(value.type)))
            if value in self.chosen or not covers:
                continue
            self.chosen[value] = layout = layout.compact()
            for queue, links in ((near, self._same), (far, self._smaller)):
                queue.extend((other, layout.moved(to)) for other, to in links.get(value, ()))
            if (node := value.node) and node.op is SPREAD and (own := spread_from(node, layout)):
                far.append((node.operands[0], own))

    def _holds(self, value: Value, layout: ThreadLayout) -> bool:
        """Whether a value is computed in registers, as `layout` wants them."""
        value, layout = origin(value, layout)
        is_computed = not value.node or not (
            value.node.op in (GLOBAL, BOX) or value.node.op.is_view
        )
        return is_computed and value in self.chosen and self.chosen[value].provides(layout)

    def _stage(self, product: Node, own: Fragments) -> None:
        for side, layout in enumerate((own.left, own.right)):
            operand = product.operands[side]
            may_be_held = own.instruction and own.instruction.from_registers[side]
            if may_be_held and self._holds(operand, layout):
                self.in_registers.add((operand, layout))
                continue
            rank = operand.type.rank
            dims = [d for d in range(rank) if d >= rank - 2 or layout.cover(d) > 1]
            source, behind = transposed_from(operand, dims)
            reach = {at: layout.cover(dim) for dim, at in zip(dims, behind, strict=True)}
            if source.node and _is_read_in_place(source.node, reach, behind[-1 - side], own):
                starts, source = source.node.attrs["starts"], source.node.operands[0]
                reach = {at: sym.upper_bound(starts[at]) + size for at, size in reach.items()}
            self.sources[product, side] = source
            room = self.staged.setdefault(source, list(capacity(source.type)))
            for at, size in reach.items():
                room[at] = max(room[at], size)
            for at, sides in enumerate(source.node.attrs.get("box", ()) if source.node else ()):
                room[at] += -room[at] % math.prod(sides[1:])  # a copy fills whole slices of a box


def _is_read_in_place(window: Node, reach: dict[int, int], depth: int, own: Fragments) -> bool:
    """Whether a product can take a slice of a resident tile where it lies. It reads `reach` along
    two axes, and needs zeros past the slice's end along `depth`."""
    tile = window.operands[0] if window.op is WINDOW else None
    if not (tile and tile.node and tile.node.op is GLOBAL and is_resident(tile)):
        return False
    shape, starts, view = capacity(tile.type), window.attrs["starts"], global_view(tile)
    assert view is not None
    inner, size = moves.order_of(view, shape)[0], tile.type.dtype.itemsize
    if set(window.attrs["steps"]) != {1} or len(reach) != 2 or inner not in reach:
        return False
    # `wgmma` follows the swizzle only from the start of a panel, or along the depth.
    grain = (128 if own.is_async and inner != depth else 32) // size
    left = sym.minimum(reach[depth], tile.type.extents[depth] - starts[depth])
    steps = {dim: grain if dim == inner else 8 for dim in reach}
    is_aligned = all(sym.is_multiple(x[d], steps[d]) for x in (starts, shape) for d in reach)
    return is_aligned and sym.proves_le(left, window.result.type.extents[depth])
