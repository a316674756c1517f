"""Writes a streamed product as parallel loops over blocks of rows, around a loop over the keys."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright import sym
from tilewright.ir import LOOP, Builder, DType, Function, Op, Region, TensorType, Value
from tilewright.ir.rewrite import Rewriter
from tilewright.ops import elementwise as ew
from tilewright.ops import reduce, views
from tilewright.ops.generate import EMPTY, FILL, IOTA
from tilewright.ops.matmul import MATMUL
from tilewright.ops.slicing import INSERT
from tilewright.schedule.decisions import Decisions, Picker
from tilewright.schedule.prune import prune
from tilewright.schedule.simplify import simplify
from tilewright.schedule.streaming.candidates import Found, candidates
from tilewright.schedule.streaming.masks import Sight, sight
from tilewright.schedule.streaming.scales import scales
from tilewright.schedule.streaming.windows import Axis, Slice, axes_behind
from tilewright.sym import Int, Var, VarKind
from tilewright.sym.sums import Range

_LOWEST = -(2 - 2**-23) * 2**127
"""A running maximum starts here and not at -inf, so that a masked block gives 0 and not NaN."""
_FEW_ROWS, _MOST_SPLITS, _LEAST_TRIPS = 16, 16, 4
_MOST_SIDE_BY_SIDE = 32
"""So many heads may go through their blocks in step, which leaves only short blocks for the end.
With more, too few of the blocks that run together would share their keys in the cache."""


class Tiles(NamedTuple):
    rows: int
    keys: int


class Blocking(NamedTuple):
    tiles: Callable[[DType, int], Tiles]
    """By the dtype of the outer product's operands, and the longest axis that a tile holds."""
    sides: Sequence[int]
    """The sizes that a search tries. The last is the largest that a schedule may give."""
    grain: int
    """Each size is a multiple of this."""
    units: int
    """With fewer blocks of rows than this, the keys are split too."""
    clips: bool = False
    """Whether a block of keys ends with the last key that a row sees, and not at its full size."""
    is_backwards: bool = False
    """The last rows go first, since under a causal mask they take longest."""


def stream(function: Function, blocking: Blocking, decisions: Decisions) -> Function:
    def tiles(dtype: DType, width: int) -> Tiles:
        def define(pick: Picker) -> Tiles:
            legal = range(blocking.grain, blocking.sides[-1] + 1, blocking.grain)
            pairs = blocking.tiles(dtype, width)._asdict().items()
            return Tiles(*(pick.option(name, n, legal, blocking.sides) for name, n in pairs))

        title = f"a streamed product of {dtype}, {width} wide"
        return decisions.decide("attention", (dtype, width), title, define)

    streamer = _Streamer(blocking._replace(tiles=tiles))
    result = streamer.run(function)
    return simplify(prune(result)) if streamer.has_streamed else function


class _Streamer(Rewriter):
    def __init__(self, blocking: Blocking) -> None:
        super().__init__()
        self.blocking = blocking
        self.has_streamed = False

    def nodes(self, region: Region) -> None:
        found = {each.order[-1].value.node: each for each in candidates(region)}
        for node in region.nodes:
            if node.attrs.get("parallel"):  # the user has tiled this
                self.copier.visit(node)
            elif node in found:
                self.has_streamed, self.b.span = True, found[node].product.span
                self.bind(node, [_Writer(self.b, self.new, found[node], self.blocking).write()])
            else:
                self.visit(node)


Tile = dict[Slice, Value]


class _Writer:
    def __init__(
        self, b: Builder, new: Mapping[Value, Value], found: Found, blocking: Blocking
    ) -> None:
        self.b, self.new, self.order, self.online = b, new, found.order, found.online
        left, type = found.product.operands[0].type, found.product.result.type
        self.rows, self.keys = type.shape[-2], left.shape[-1]
        wholes = (
            sym.upper_bound(n)
            for window in self.order
            for n, label in zip(window.value.type.shape, window.labels, strict=True)
            if label is Axis.WHOLE
        )
        height, step = blocking.tiles(left.dtype, max(wholes, default=1))
        self.sizes = {
            Axis.ROWS: max(1, min(height, sym.upper_bound(self.rows))),
            Axis.KEYS: max(1, min(step, sym.upper_bound(self.keys))),
        }
        block = Var(
            "block", 0, sym.ceildiv(self.rows, self.sizes[Axis.ROWS]) - 1, VarKind.COORDINATE
        )
        self.grid = [var for var in (*found.batch, block) if var.hi != 0]
        is_few = len(self.grid) > 1 and sym.upper_bound(self.grid[-2]) < _MOST_SIDE_BY_SIDE
        if blocking.is_backwards and is_few and self.grid[-1] is block:
            self.grid[-2:] = block, self.grid[-2]
        own = 0 if block.hi == 0 else block.hi - block if blocking.is_backwards else block
        self.starts = {Axis.ROWS: own * self.sizes[Axis.ROWS]}
        self.clips = blocking.clips
        self.ends: dict[Axis, Int] = {}
        self.running = [*self.online.peaks, *self.online.sums]
        self.scales = scales(self.order, self.online.peaks)
        """While the keys go by, these peaks and their scores lack their factor."""
        blocks = sym.lower_bound(sym.product(var.hi + 1 for var in self.grid))
        room = sym.upper_bound(self.keys) // (_LEAST_TRIPS * step)
        wanted = -(-blocking.units // max(1, blocks)) if self.sizes[Axis.ROWS] <= _FEW_ROWS else 1
        self.splits = max(1, min(wanted, room, _MOST_SPLITS))

    def write(self) -> Value:
        whole = functools.partial(self.over_grid, self.grid, [self.order[-1].value.type])
        if self.splits == 1:
            return whole(lambda: self.finish(*self.sweep()))[0]
        split = Var("split", 0, self.splits - 1, VarKind.COORDINATE)
        stacks = [_stacked(window.value.type, self.splits) for window in self.running]

        def partial() -> list[tuple[Value, Sequence[Int]]]:
            totals = self.sweep(split)[1]
            return [
                (views.pad_rank(self.b, totals[w], len(w.labels) + 1), [split, *self.box(w)[0]])
                for w in self.running
            ]

        parts = self.over_grid([*self.grid, split], stacks, partial)
        return whole(lambda: self.finish(self.early(), self.merged(parts)))[0]

    def over_grid(
        self,
        grid: Sequence[Var],
        types: Sequence[TensorType],
        body: Callable[[], list[tuple[Value, Sequence[Int]]]],
    ) -> Sequence[Value]:
        """Tensors made of the tiles that `body` gives, each with its offsets."""
        b = self.b

        def nest(loops: Sequence[Var], targets: Sequence[Value]) -> Sequence[Value]:
            if not loops:
                pairs = zip(targets, body(), strict=True)
                return [b.emit(INSERT, target, x, offsets=tuple(at)) for target, (x, at) in pairs]
            params = [Value(type) for type in types]
            with b.region(params) as scope:
                region = scope.close(nest(loops[1:], params))
            attrs = {**Range(loops[0], 0, loops[0].hi + 1)._asdict(), "parallel": True}
            return b.append(LOOP, targets, attrs, types, [region]).results

        lone = [Var("block", 0, 0, VarKind.COORDINATE)]
        return nest(grid or lone, [b.emit(EMPTY, type=type) for type in types])

    # Tiles.

    def box(self, window: Slice) -> tuple[list[Int], TensorType]:
        starts: list[Int] = []
        type = window.value.type
        for dim, label in enumerate(window.labels):
            if not isinstance(label, Axis):
                starts.append(label)
                type = type.resized(dim, 1, 1)
                continue
            starts.append(self.starts.get(label, 0))
            if size := self.sizes.get(label):
                end = sym.minimum(type.extents[dim], self.ends.get(label, type.extents[dim]))
                type = type.resized(dim, size, sym.minimum(size, end - starts[-1]))
        return starts, type

    def make(self, window: Slice, tile: Tile) -> Value:
        b, node, (starts, type) = self.b, window.node, self.box(window)
        if node is None:
            return views.window(b, self.new[window.value], type, starts)
        b.span, attrs = node.span, node.attrs_for(type)
        operands = [tile[operand] for operand in window.operands]
        if node.op is IOTA:
            attrs["start"] += starts[0] * attrs["step"]
        if node.op is views.EXPAND:
            return views.expand(b, operands[0], type)
        if node.op is views.RESHAPE:
            return views.permute(b, operands[0], axes_behind(window))
        if isinstance(node.op, reduce.Reduction):
            result = node.op.over(b, operands[0], attrs["dims"])
        else:
            result = b.emit(node.op, *operands, **attrs)
        result.name = window.value.name
        return result

    def early(self) -> Tile:
        tile: Tile = {}
        for window in self.order:
            if not window.has_keys and window not in self.online.late:
                tile[window] = self.make(window, tile)
        return tile

    def wide(self, x: Value) -> Value:
        return ew.as_dtype(self.b, x, DType.f32)

    def along_rows(self, x: Value, own: Slice, like: Slice) -> Value:
        """A value of one element a row, turned to broadcast against another window. Any axes that
        it has before those of `own` stay."""
        lead = x.type.rank - len(own.labels)
        behind = lead + own.labels.index(Axis.ROWS) if Axis.ROWS in own.labels else None
        dims = (behind if x is Axis.ROWS else None for x in like.labels)
        return views.permute(self.b, x, [*range(lead), *dims])

    # The loop over the keys.

    def sweep(self, split: Var | None = None) -> tuple[Tile, Tile]:
        b, online, step, tile = self.b, self.online, self.sizes[Axis.KEYS], self.early()
        totals = [
            b.emit(FILL, type=replace(self.box(w)[1], dtype=DType.f32), value=start)
            for windows, start in ((online.peaks, _LOWEST), (online.sums, 0.0))
            for w in windows
        ]
        (low, high), (start, stop), clear = self.sight()
        low = sym.floordiv(low, step) * step
        if split is not None:
            stretch = sym.ceildiv(self.keys, self.splits * step) * step
            low, high = sym.maximum(low, split * stretch), sym.minimum(high, (split + 1) * stretch)
        runs: list[tuple[Int, Int, Mapping[Slice, Slice]]] = [(low, high, {})]
        if clear and split is None:
            start = sym.ceildiv(start, step) * step
            stop = sym.maximum(start, sym.floordiv(stop, step) * step)
            runs = [(low, sym.minimum(start, high), {}), (start, stop, clear), (stop, high, {})]
        for first, end, taken in runs:
            if not sym.proves_le(end, first):
                totals = self.loop(first, end, totals, tile, taken)
        return tile, dict(zip(self.running, totals, strict=True))

    def sight(self) -> Sight:
        """Keys can be skipped only if every sum has a factor of `exp(-inf)` there."""
        peaks, first = self.online.peaks, self.starts[Axis.ROWS]
        if len(peaks) != 1 or any(form.peak is None for form in self.online.sums.values()):
            return Sight((0, self.keys), (0, self.keys), {})
        last = first + self.sizes[Axis.ROWS] - 1
        return sight(peaks[0].operands[0], self.rows, self.keys, first, last)

    def loop(
        self,
        start: Int,
        stop: Int,
        totals: Sequence[Value],
        early: Tile,
        taken: Mapping[Slice, Slice],
    ) -> list[Value]:
        b, step = self.b, self.sizes[Axis.KEYS]
        last = sym.minimum(stop, self.keys) - 1
        self.ends = {Axis.KEYS: stop} if self.clips and not sym.is_multiple(stop, step) else {}
        self.starts[Axis.KEYS] = var = Var("keys", 0, last, VarKind.LOOP, multiple_of=step)
        params = [Value(x.type, w.value.name) for x, w in zip(totals, self.running, strict=True)]
        span = b.span
        with b.region(params) as scope:
            after = self.trip(dict(zip(self.running, params, strict=True)), dict(early), taken)
            body = scope.close([after[window] for window in self.running])
        b.span, attrs = span, Range(var, start, stop, step)._asdict()
        return list(b.append(LOOP, totals, attrs, [x.type for x in totals], [body]).results)

    def trip(self, before: Tile, tile: Tile, taken: Mapping[Slice, Slice]) -> Tile:
        b, online, after = self.b, self.online, Tile()
        taken = {**taken, **{scale.product: scale.unscaled for scale in self.scales.values()}}
        for window in self.order:
            node, form = window.node, online.forms.get(window)
            own = [tile[operand] for operand in window.operands if operand in tile]
            if node and window.sums_keys:
                b.span = node.span
                if node.op is MATMUL:
                    part = b.emit(MATMUL, *own, dtype=DType.f32)
                else:
                    assert isinstance(node.op, reduce.Reduction)
                    part = node.op.over(b, self.wide(own[0]), node.attrs["dims"])
                combine = ew.MAXIMUM if window in online.peaks else ew.ADD
                after[window] = combine(b, self.faded(window, before[window], before, after), part)
            elif window in taken:
                tile[window] = views.expand(b, tile[taken[window]], self.box(window)[1])
            elif form and node and len(own) < len(window.operands):
                peak = form.peak if node.op is ew.SUB else None
                shifted = ew.SUB(b, self.wide(own[0]), after[peak]) if peak else own[0]
                shifted = ew.as_dtype(b, shifted, window.value.type.dtype)
                tile[window] = views.expand(b, shifted, self.box(window)[1])
            elif form and node and node.op is form.exponential and form.peak in self.scales:
                b.span = node.span
                tile[window] = self.exponential(node.op, own[0], form.peak)
            elif window.has_keys:
                tile[window] = self.make(window, tile)
        return after

    def exponential(self, op: Op, gap: Value, peak: Slice) -> Value:
        """Of a difference from the peak."""
        if peak not in self.scales:
            return self.b.emit(op, gap)
        factor = self.scales[peak].factor * (math.log2(math.e) if op is ew.EXP else 1)
        return self.b.emit(ew.EXP2, ew.MUL(self.b, gap, factor))

    def faded(self, window: Slice, total: Value, old: Tile, new: Tile) -> Value:
        form = self.online.sums.get(window)
        if not form or not form.peak or not form.exponential:
            return total
        gap = ew.SUB(self.b, old[form.peak], new[form.peak])
        rescale = self.exponential(form.exponential, gap, form.peak)
        return ew.MUL(self.b, total, self.along_rows(rescale, form.peak, window))

    def merged(self, stacks: Sequence[Value]) -> Tile:
        """Combines what the splits have found, as one more step of the same rescaling."""
        b, parts, totals = self.b, Tile(), Tile()
        for window, stack in zip(self.running, stacks, strict=True):
            starts, type = self.box(window)
            parts[window] = views.window(b, stack, _stacked(type, self.splits), [0, *starts])
            part = self.faded(window, parts[window], parts, totals)
            kind = "max" if window in self.online.peaks else "sum"
            totals[window] = reduce.reduce(b, part, 0, False, kind)
        return totals

    def finish(self, tile: Tile, totals: Tile) -> list[tuple[Value, Sequence[Int]]]:
        b, root = self.b, self.order[-1]
        for window in (window for window in self.order if window in self.online.late):
            if (total := totals.get(window)) is None:
                tile[window] = self.make(window, tile)
                continue
            factors = self.online.sums[window].factors if window in self.online.sums else ()
            for op, factor in factors:
                total = b.emit(op, total, self.along_rows(self.wide(tile[factor]), factor, window))
            if factors and sym.lower_bound(self.keys) < 1:  # an empty sum is 0, whatever they are
                count = b.emit(FILL, type=TensorType.whole(DType.i64, ()), value=self.keys)
                total = ew.where(b, ew.CMP_GT(b, count, 0), total, 0.0)
            if window in self.online.peaks:
                total = ew.where(b, ew.CMP_EQ(b, total, _LOWEST), -math.inf, total)
            if window in self.scales:
                total = ew.MUL(b, total, self.scales[window].factor)
            tile[window] = ew.as_dtype(b, total, window.value.type.dtype)
        return [(tile[root], self.box(root)[0])]


def _stacked(type: TensorType, count: int) -> TensorType:
    return replace(type.padded(type.rank + 1).resized(0, count, count), dtype=DType.f32)
