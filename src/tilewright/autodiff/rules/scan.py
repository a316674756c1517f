"""The gradient of a scan is a scan the other way.

With `y[i] = combine(y[i - 1], x[i])`, the cotangent of `y[i]` is `t[i] = dy[i] + A[i] t[i + 1]`,
where `A[i]` is the transposed derivative of the next step by its first operand. Such affine maps
compose associatively. For a tuple, `A` is a small matrix, of which only the entries that may differ
from 0 are scanned.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from tilewright import sym
from tilewright.autodiff.activity import Activity, active_values
from tilewright.autodiff.algebra import cast, zeros
from tilewright.autodiff.cotangents import Cotangents, window_term
from tilewright.autodiff.rules.elementwise import pointwise
from tilewright.autodiff.rules.table import rule
from tilewright.ir import Builder, DType, Node, Region, TensorType, Value
from tilewright.ir.graph import reachable
from tilewright.ops import elementwise as ew
from tilewright.ops import views
from tilewright.ops.generate import FILL, constant, fill
from tilewright.ops.scan import CUMSUM, SCAN, Combiner, Step
from tilewright.ops.slicing import INSERT

_SUMS = Combiner((DType.f32,), (Step(ew.ADD, DType.f32, (0, 1)),), (2,))


@rule(CUMSUM)
def running_sum(ct: Cotangents, node: Node) -> None:
    g, dim = cast(ct.b, ct.total(node.result)), node.attrs["dim"]
    ct.add(node.operands[0], ct.b.emit(SCAN, g, dim=dim, combine=_SUMS, reverse=True))


@rule(SCAN)
def scan(ct: Cotangents, node: Node) -> None:
    b, type = ct.b, node.results[0].type
    dim, combine, reverse = (node.attrs[key] for key in ("dim", "combine", "reverse"))
    size, length = type.shape[dim], type.extents[dim]
    pairs = type.resized(dim, size, sym.maximum(0, length - 1))
    ends = type.resized(dim, size, sym.minimum(1, length))

    def along(start: sym.Int) -> tuple[sym.Int, ...]:
        return tuple(start if at == dim else 0 for at in range(type.rank))

    before, after = (along(1), along(0)) if reverse else (along(0), along(1))
    first = along(pairs.extents[dim] if reverse else 0)
    earlier, later = (
        [_own(b, x, pairs, at, dtype) for x, dtype in zip(side, combine.dtypes, strict=True)]
        for side, at in ((node.results, before), (node.operands, after))
    )
    step = _applied(b, combine, earlier, later)
    one = fill(b, TensorType(DType.f32, pairs.shape, pairs.extents), 1)
    slopes = [_pulled(b, step, earlier, {at: one}) for at in range(len(earlier))]
    seeded = [at for at, result in enumerate(node.results) if ct.has(result)]
    rows = sorted(reachable(seeded, slopes.__getitem__))
    entries = [(i, j) for j in rows for i in sorted(reachable(slopes[j], slopes.__getitem__))]
    matrix = [
        b.emit(INSERT, zeros(b, type), cast(b, slopes[j][i]), offsets=before)
        if i in slopes[j]
        else zeros(b, type)
        for i, j in entries
    ]
    vector = [cast(b, ct.total(node.results[at])) for at in rows]
    attrs = {"dim": dim, "combine": _composition(rows, entries), "reverse": not reverse}
    totals = dict(zip(rows, b.emit_all(SCAN, *vector, *matrix, **attrs), strict=False))
    seeds = {at: views.window(b, total, pairs, after) for at, total in totals.items()}
    for at, update in _pulled(b, step, later, seeds).items():
        ct.add_term(window_term(node.operands[at], update, after))
    for at, total in totals.items():
        ct.add_term(window_term(node.operands[at], views.window(b, total, ends, first), first))


def _own(b: Builder, x: Value, like: TensorType, starts: Sequence[sym.Int], to: DType) -> Value:
    """A window that is a value of its own, even if it is all of `x`."""
    return cast(b, views.window(b, x, like, starts, local=True), to)


def _applied(b: Builder, combine: Combiner, earlier: list[Value], later: list[Value]) -> Region:
    """Emits the combining function on whole tensors, and gives its nodes."""

    def emit(step: Step, args: list[Value], source: DType) -> Value:
        if step.op is FILL:
            return views.expand(b, constant(b, step.value, step.dtype), earlier[0].type)
        retypes = step.op in (ew.CAST, ew.REINTERPRET)
        return b.emit(step.op, *args, **({"dtype": step.dtype} if retypes else {}))

    start = len(b.scope.nodes)
    results = combine(earlier, later, emit)
    return Region((), tuple(b.scope.nodes[start:]), tuple(results))


def _pulled(
    b: Builder, step: Region, wrt: Sequence[Value], seeds: Mapping[int, Value]
) -> dict[int, Value]:
    """By position, the cotangents that some of the step's results give to `wrt`."""
    floats = [x for x in wrt if x.type.dtype.is_float]
    ct = Cotangents(
        b, step, Activity(active_values(step, floats, [step.results[i] for i in seeds]))
    )
    for at, seed in seeds.items():
        ct.add(step.results[at], seed)
    for node in reversed(step.nodes):
        if ct.has(node.result):
            pointwise(ct, node)
    return {at: ct.total(x) for at, x in enumerate(wrt) if ct.has(x)}


def _composition(rows: Sequence[int], entries: Sequence[tuple[int, int]]) -> Combiner:
    """`(v, M)` and then `(w, N)` give `(w + N v, N M)`."""
    count, steps = len(rows) + len(entries), list[Step]()
    slots = {key: at for at, key in enumerate([*rows, *entries])}

    def emit(op: ew.Elementwise, left: int, right: int) -> int:
        steps.append(Step(op, DType.f32, (left, right)))
        return 2 * count + len(steps) - 1

    def dot(i: int, column: Mapping[int, int], *start: int) -> int:
        own = [k for k in column if (i, k) in slots]
        terms = [*start, *(emit(ew.MUL, count + slots[i, k], column[k]) for k in own)]
        if not terms:
            steps.append(Step(FILL, DType.f32, (), "0.0"))
            return 2 * count + len(steps) - 1
        return functools.reduce(functools.partial(emit, ew.ADD), terms)

    results = [dot(i, {k: slots[k] for k in rows}, count + slots[i]) for i in rows]
    results += [dot(i, {k: slots[k, j] for k in rows if (k, j) in slots}) for i, j in entries]
    return Combiner((DType.f32,) * count, tuple(steps), tuple(results))
