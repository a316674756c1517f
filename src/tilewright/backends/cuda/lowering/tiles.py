"""Tile programs: what one thread block does.

A tile is a value of bounded size, which the block's threads hold between them. Elementwise ops,
reductions, views, inserts, loops and branches keep their meaning; the ops here add global memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tilewright import sym
from tilewright.backends.cuda.architectures import Architecture, architecture_of
from tilewright.ir import (
    LOOP,
    READ_INDEX,
    Builder,
    DType,
    Function,
    Node,
    Op,
    Region,
    TensorType,
    Value,
)
from tilewright.ir.control import Statement
from tilewright.lower.buffers import Buffer, Guard, View, apply_view
from tilewright.lower.nest import Scattering
from tilewright.ops import elementwise as ew
from tilewright.ops import views
from tilewright.ops.bits import JOIN, NIBBLE, SPREAD
from tilewright.ops.generate import FILL
from tilewright.ops.shapes import axis_of
from tilewright.schedule.prune import prune
from tilewright.sym import Int, Var, VarKind
from tilewright.sym.bounds import alignment
from tilewright.sym.sums import Range

GLOBAL = Op("global")
"""The elements at `view`. They do not change while the value is in use. If it is `resident`, it is
loaded into shared memory, and its views read it there."""
STORE = Statement("store")
"""Writes its operand to `view`. With `once`, nothing that follows touches the same elements.
With `scatter`, a nest's `Scattering`, its further operands are the indices."""
GUARDED = Op("guarded")
"""The elements at `view` that meet the `guards`, and `fill` elsewhere. A store has guards too."""
BOX = Op("box")
"""A matrix in global memory, each of whose axes is several: `box` has their sizes, outer first.
`view` and `guards` are along those. It is 0 where a guard fails, and past the extents of `part`.
`pitches` has the stride in memory of the axis that each guard bounds, or None."""
SPLIT = Op("split")
"""Its operand, with each axis cut into those of its `box`."""
LET = Statement("let")
"""Binds `var` to `value`."""
MEET = Statement("meet")
"""Waits for the other blocks of its cluster, whose stores it then sees."""
RAMP = Op("ramp")
"""An integer that is `start` plus each coordinate times its entry of `steps`."""
TAKE = Op("take")
"""The first operand, which is global, read `stride` elements on for each unit of the second."""
PRODUCT = Op("matmul")
"""The matrix product of two tiles of one rank and depth, plus the third operand if there is one."""
_EXACT_IN_F16 = {DType.f16, DType.fp8e4m3, DType.fp8e5m2, DType.f4e2m1}


@dataclass(frozen=True)
class Chip:
    capability: int
    units: int
    shared_bytes: int
    """For one block."""
    threads: int

    @property
    def architecture(self) -> Architecture:
        return architecture_of(self.capability)

    def operand_dtype(self, dtypes: set[DType], into: DType) -> DType:
        """What a product's operands are converted to."""
        if len(dtypes) == 1 and self.architecture.takes(own := next(iter(dtypes)), into):
            return own
        return DType.f16 if dtypes <= _EXACT_IN_F16 else into


@dataclass(frozen=True)
class Choices:
    """What a schedule asks for. The compiler picks whatever is None."""

    tile: tuple[int, int, int] | None = None
    """M, N and K of an unplaced matmul."""
    warps: int | None = None
    stages: int | None = None
    wgmma: bool | None = None
    tma: bool | None = None
    """A producer warp loads the tiles through TMA."""
    persistent: bool | None = None
    cluster: bool | None = None
    """Pairs of blocks share the loads that they have in common."""
    sizes: tuple[int, ...] | None = None
    """The tile along each loop of a nest without a matmul."""
    group: int = 8
    """Blocks that run together take this many rows of matmul tiles, so that they share operands."""
    by_rows: bool = False
    """Each warp takes whole rows of a product, even where nothing needs that."""
    along_rows: bool = False
    """Warps lie along a tile's rows, as lanes do, and a run counts the bytes that are loaded."""
    vector_bytes: int = 16
    """The longest run of a tile that one thread holds."""
    swizzles: bool = True


class TileProgram(NamedTuple):
    """Runs `body` for each `block` below `count`."""

    block: Var
    count: Int  # type: ignore[assignment]
    body: Region
    choices: Choices = Choices()
    per_thread: bool = False
    """Each of the `count` units is one thread."""
    notes: tuple[str, ...] = ()
    is_gated: bool = False
    """It does nothing once a check has failed, since it trusts indices that others have made."""
    inputs: Collection[Buffer] | None = None
    """For a dependent launch, the buffers that no kernel writes."""
    cluster: int = 1
    """The blocks that a `MEET` brings together."""


def strided(program: TileProgram, blocks: Int) -> TileProgram:
    """The same work on fewer blocks, each of which takes every `blocks`th unit of it."""
    first = Var("first", 0, blocks - 1, VarKind.COORDINATE)
    attrs = {"var": program.block, "start": first, "stop": program.count, "step": blocks}
    attrs["over_blocks"] = True
    span = next((node.span for node in program.body.walk() if node.span), None)
    body = Region((), (Node(LOOP, (), attrs, (), [program.body], span),), ())
    return program._replace(block=first, count=blocks, body=body)


def capacity(type: TensorType) -> tuple[int, ...]:
    pairs = zip(type.shape, type.extents, strict=True)
    return tuple(max(1, min(map(sym.upper_bound, pair))) for pair in pairs)


def elements(type: TensorType) -> int:
    return math.prod(capacity(type))


def renaming(node: Node) -> list[int | None] | None:
    """For a view that leaves each element with its thread, the operand's axis behind each of its
    own; None marks an axis along which it repeats."""
    if node.op is views.PERMUTE:
        return list(node.attrs["dims"])
    if node.op not in (views.EXPAND, views.WINDOW):
        return None
    old, new = node.operands[0].type.shape, node.result.type.shape
    if node.op is views.EXPAND:
        return [None if size == 1 else dim for dim, size in enumerate(old)]
    stays = set(node.attrs["starts"]) <= {0} and set(node.attrs["steps"]) <= {1}
    units_stay = all((a == 1) == (b == 1) for a, b in zip(old, new, strict=True))
    return list(range(len(old))) if stays and units_stay else None


class _Ramp(NamedTuple):
    start: Int
    steps: tuple[Int, ...]

    def fits(self, type: TensorType, dtype: DType) -> bool:
        reaches = [step * (n - 1) for step, n in zip(self.steps, capacity(type), strict=True)]
        least = sym.lower_bound(self.start) + sum(min(0, sym.lower_bound(r)) for r in reaches)
        most = sym.upper_bound(self.start) + sum(max(0, sym.upper_bound(r)) for r in reaches)
        return dtype.lowest <= least and most <= dtype.highest


def _as_ramp(x: Value, rank: int) -> _Ramp | None:
    node, steps = x.node, (0,) * x.type.rank
    if node is None or node.op not in (RAMP, FILL) or x.type.dtype not in (DType.i32, DType.i64):
        return None
    if node.op is RAMP:
        steps = tuple(
            0 if n == 1 else s for n, s in zip(x.type.shape, node.attrs["steps"], strict=True)
        )
    ramp = _Ramp(node.attrs["start" if node.op is RAMP else "value"], steps)
    padded = ramp._replace(steps=(0,) * (rank - len(steps)) + steps)
    return padded if ramp.fits(x.type, x.type.dtype) else None


_COMPARISONS = (ew.CMP_EQ, ew.CMP_NE, ew.CMP_LT, ew.CMP_LE, ew.CMP_GT, ew.CMP_GE)


class TileBuilder(Builder):
    """Folds views of global memory into addresses, and index arithmetic into ramps."""

    def __init__(self, chip: Chip) -> None:
        super().__init__()
        self.chip = chip

    def add(self, op: Op, operands: Sequence[Value], like: TensorType, **attrs: Any) -> Value:
        return self.append(op, operands, attrs, [like]).result

    def finish(self) -> Region:
        return prune(Function("", (), self.scope.close(()))).body

    def let(self, var: Var, value: Int) -> Var:
        self.append(LET, (), {"var": var, "value": value}, ())
        return var

    def enclosed(self, fill: Callable[..., object], *args: Any) -> Region:
        """What `fill(*args)` adds, as a region without carries."""
        with self.region() as scope:
            fill(*args)
        return scope.close(())

    def loop(self, over: Range, body: Region, until: Int = 0) -> None:
        self.append(LOOP, (), over._asdict() | ({} if until == 0 else {"until": until}), (), [body])

    def read(self, var: Var, source: View) -> Value:
        scalar = self.load(source._replace(strides=()), TensorType.whole(source.dtype, ()))
        self.append(READ_INDEX, [scalar], {"var": var}, ())
        return scalar

    def load(self, view: View, type: TensorType) -> Value:
        return self.add(GLOBAL, (), type, view=view)

    def store(
        self,
        value: Value,
        view: View,
        type: TensorType,
        guards: tuple[Guard, ...] = (),
        *,
        once: bool = False,
    ) -> None:
        attrs = {"view": view, "guards": guards, "once": once}
        self.append(STORE, [self.stretch(value, type)], attrs, ())

    def scatter(self, view: View, how: Scattering, value: Value, *indices: Value) -> None:
        attrs = {"view": view, "guards": (), "once": False, "scatter": how}
        self.append(STORE, [value, *indices], attrs, ())

    def fill(self, value: float | Int, type: TensorType) -> Value:
        return self.add(FILL, (), type, type=type, value=value)

    def ramp(self, start: Int, steps: Sequence[Int], type: TensorType) -> Value:
        return self.add(RAMP, (), type, start=start, steps=tuple(steps))

    def stretch(self, x: Value, like: TensorType) -> Value:
        if x.type.same_elements(replace(like, dtype=x.type.dtype)):
            return x
        return self.emit(views.EXPAND, x, shape=like.shape, extents=like.extents)

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.type.dtype is dtype else self.emit(ew.CAST, x, dtype=dtype)

    def emit(self, op: Op, *operands: Value, **attrs: Any) -> Value:
        (type,) = op.infer([operand.type for operand in operands], attrs)
        node = Node(op, operands, attrs, [type], (), self.span)
        fold = self._view if op.is_view else self._arithmetic
        if operands and (folded := fold(node) or self._bits(node)):
            return folded
        self.scope.nodes.append(node)
        return node.result

    def _view(self, node: Node) -> Value | None:
        (source,), type = node.operands, node.result.type
        if source.node and source.node.op is FILL:
            return self.fill(source.node.attrs["value"], type)
        if ramp := _as_ramp(source, source.type.rank):
            moved = apply_view(node, View(None, type.dtype, *ramp))  # type: ignore[arg-type]
            return moved and self.ramp(moved.offset, moved.strides, type)
        kept = [dim for dim in node.attrs.get("dims", ()) if dim is not None]
        if kept != sorted(kept):  # a transpose shares its operand's copy in shared memory
            return None
        view = None if is_resident(source) else global_view(source)
        view = view and apply_view(node, view)
        if view and node.attrs.get("resident"):
            return self.add(GLOBAL, (), type, view=view, resident=True)
        return view and self.load(view, type)

    def _bits(self, node: Node) -> Value | None:
        """Reads memory as the dtype that its bits are wanted in, and converts before it repeats."""
        op, type, x = node.op, node.result.type, node.operands[-1]
        spread = x.node if x.node and x.node.op is SPREAD else None
        if op in (ew.CAST, ew.REINTERPRET) and spread:
            return self.emit(SPREAD, self.emit(op, *spread.operands, **node.attrs), **spread.attrs)
        if op is NIBBLE and spread and (words := self._in_words(spread, node.operands[0])):
            return self.add(op, [node.operands[0], words], type, **node.attrs)
        if (view := global_view(x)) and op is ew.REINTERPRET and type.dtype.bits < 32:
            return self.load(view._replace(dtype=type.dtype), type)
        wide = view.widened(type.dtype) if view and op is JOIN else None
        return wide and self.load(wide, type)

    def _in_words(self, spread: Node, position: Value) -> Value | None:
        """Bytes that are repeated for their nibbles, as words that are, which take fewer loads."""
        (x,), dim = spread.operands, spread.attrs["dim"]
        view, ramp = global_view(x), _as_ramp(position, x.type.rank)
        if not (view and ramp and view.dtype is DType.u8 and view.widened(DType.u32)):
            return None
        counts_on = ramp.steps == (*[0] * dim, 1) and sym.is_multiple(ramp.start, 8)
        is_whole = all(alignment(size) % 4 == 0 for size in axis_of(x.type, dim))
        if not (counts_on and is_whole and spread.attrs["count"] == 2):
            return None
        return self.emit(
            SPREAD, self.emit(JOIN, x, dim=dim, count=4), **{**spread.attrs, "count": 8}
        )

    def _arithmetic(self, node: Node) -> Value | None:
        op, type = node.op, node.result.type
        ramps = [ramp for x in node.operands if (ramp := _as_ramp(x, type.rank))]
        if not ramps or len(ramps) != len(node.operands):
            return None
        first, last = ramps[0], ramps[-1]
        pairs = zip(first.steps, last.steps, strict=True)
        if op is ew.MUL and any(set(factor.steps) <= {0} for factor in ramps):
            steps = (a * last.start + b * first.start for a, b in pairs)
            ramp = _Ramp(first.start * last.start, tuple(steps))
        elif op in (ew.ADD, ew.SUB, *_COMPARISONS):
            sign = 1 if op is ew.ADD else -1
            steps = (a + sign * b for a, b in pairs)
            ramp = _Ramp(first.start + sign * last.start, tuple(steps))
        elif op is ew.CAST:
            ramp = first
        else:
            return None
        if type.dtype in (DType.i32, DType.i64):
            return self.ramp(*ramp, type) if ramp.fits(type, type.dtype) else None
        if not ramp.fits(type, DType.i32):
            return None
        narrow = replace(type, dtype=DType.i32)
        zero = [self.fill(0, narrow)] * (op is not ew.CAST)
        return self.add(op, [self.ramp(*ramp, narrow), *zero], type, **node.attrs)

    def product(self, left: Value, right: Value, like: TensorType, onto: Value | None) -> Value:
        """The product in f32, or in the integer dtype of `like`."""
        dtype = like.dtype.wide
        operands = [views.pad_rank(self, _unwidened(x), like.rank) for x in (left, right)]
        common = self.chip.operand_dtype({x.type.dtype for x in operands}, dtype)
        left, right = (self.cast(x, common) for x in operands)
        rows, columns = like.rank - 2, like.rank - 1
        depth = [
            sym.minimum(getattr(left.type, part)[columns], getattr(right.type, part)[rows])
            for part in ("shape", "extents")
        ]
        operands = [
            views.window(self, x, x.type.resized(dim, *depth))
            for x, dim in ((left, columns), (right, rows))
        ]
        return self.add(PRODUCT, operands + ([onto] if onto else []), replace(like, dtype=dtype))


def global_view(x: Value) -> View | None:
    """Where a value lies, if it is in global memory."""
    if x.node and x.node.op is views.PERMUTE and (view := global_view(x.node.operands[0])):
        return apply_view(x.node, view)
    return x.node.attrs["view"] if x.node and x.node.op is GLOBAL else None


def is_loaded(x: Value) -> bool:
    """Whether a copy can take it from global memory to shared memory."""
    return global_view(x) is not None or (x.node is not None and x.node.op is BOX)


def split_view(view: View, box: Sequence[Sequence[int]]) -> View:
    """With each axis cut into those of its box."""
    strides = (
        stride * math.prod(sizes[at + 1 :])
        for stride, sizes in zip(view.strides, box, strict=True)
        for at in range(len(sizes))
    )
    return view._replace(strides=tuple(strides))


def split_room(room: Sequence[int], box: Sequence[Sequence[int]]) -> list[int]:
    """Likewise, a shape that holds the box. The outermost axes take what it has to spare."""
    pairs = zip(room, box, strict=True)
    return [n for whole, (_, *inner) in pairs for n in (whole // math.prod(inner), *inner)]


def is_resident(x: Value) -> bool:
    if x.node and x.node.op is views.PERMUTE:
        return is_resident(x.node.operands[0])
    return x.node is not None and x.node.op is GLOBAL and "resident" in x.node.attrs


def _unwidened(x: Value) -> Value:
    return x.node.operands[0] if x.node and ew.widens_to_f32(x.node) else x
