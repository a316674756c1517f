"""Branches and loops."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.ir import BRANCH, LOOP, DType, TensorType, Value
from tilewright.onnx.model import Graph
from tilewright.onnx.rules.table import Call, Unknown, rule
from tilewright.ops import generate, slicing
from tilewright.sym import Int, Var, VarKind

_ENDLESS = 1 << 40
_MOST_UNROLLED = 1024

Step = Callable[[Int, Sequence[Value]], tuple[Sequence[Value], Sequence[tuple[Int, Value]], Int]]
"""From the number of a trip and its carries: the next carries; for each stacked result, the place
and the value of a row; and whether this trip is the last."""


def _alike(cx: Call, these: Sequence[Any], those: Sequence[Any], what: str) -> None:
    for first, second in zip(these, those, strict=True):
        if not (isinstance(first, Value) and isinstance(second, Value)):
            raise ProgramError(f"{what} give a sequence", help="fix the sizes that it depends on")
        if not first.type.same_elements(second.type):
            raise ProgramError(
                f"{what} give {first.type.unplaced()} and {second.type.unplaced()}",
                help="a tensor's type may depend on sizes that are fixed, with `dims` or --dim",
            )


def loop(cx: Call, trips: Int, carries: Sequence[Value], step: Step) -> list[Value]:
    """The last carries, and then the stacked results."""
    b, var = cx.b, Var("trip", 0, sym.maximum(0, trips - 1), VarKind.LOOP)
    params = [Value(carry.type.unplaced()) for carry in carries]
    with b.region() as scope:
        scope.bound.add(var)
        results, rows, until = step(var, params)
        _alike(cx, params, results, f"two trips of `{cx.op}`")
        if rows and (until != 0 or not sym.is_static(trips)):
            raise ProgramError(
                f"the length of the stacked outputs of `{cx.op}` depends on data",
                help="give it a number of trips and no condition, or carry a tensor of fixed size",
            )
        stacks = [Value(TensorType.whole(x.type.dtype, (trips, *x.type.shape))) for _, x in rows]
        written = [
            slicing.insert(b, stack, cx.tf.unsqueeze(row), (at, *[0] * row.type.rank))
            for stack, (at, row) in zip(stacks, rows, strict=True)
        ]
        scope.params = (*params, *stacks)
    operands = [*carries, *(b.emit(generate.EMPTY, type=stack.type) for stack in stacks)]
    attrs = {"var": var, "start": 0, "stop": trips, "step": 1}
    attrs |= {"until": until} if until != 0 else {}
    types = [param.type for param in scope.params]
    return [*b.append(LOOP, operands, attrs, types, [scope.close([*results, *written])]).results]


def _scalar(cx: Call, x: Value) -> Int:
    value: Int = cx.b.read(x).item()
    return value + 0


@rule("If")
def _branch(cx: Call, condition: Value, then_branch: Graph, else_branch: Graph) -> tuple[Any, ...]:
    b, holds = cx.b, _scalar(cx, condition)
    if isinstance(holds, int):
        return (*cx.run(then_branch if holds else else_branch, ()),)
    arms = []
    try:
        for graph in (then_branch, else_branch):
            with b.region() as scope:
                scope.is_conditional = True
                arms.append((scope, cx.run(graph, ())))
        _alike(cx, arms[0][1], arms[1][1], "the branches of `If`")
    except ProgramError as error:
        if condition in b.known or isinstance(error, Unknown):
            raise
        raise Unknown(condition, error.message) from None
    types = [x.type.unplaced() for x in arms[0][1]]
    for scope, _ in arms:
        scope.params = tuple(map(Value, types))
    operands = [b.emit(generate.EMPTY, type=type) for type in types]
    regions = [scope.close(results) for scope, results in arms]
    return b.append(BRANCH, operands, {"condition": holds}, types, regions).results


@rule("Loop")
def _loop(cx: Call, limit: Any, goes: Any, *carries: Any, body: Graph) -> tuple[Any, ...]:
    """A loop whose types change from trip to trip is unrolled."""
    count, is_stacked = len(carries), len(body.outputs) > 1 + len(carries)

    def trip(at: Int, carried: Sequence[Any]) -> list[Any]:
        return cx.run(body, [cx.cast(at, DType.i64), cx.cast(True, DType.bool), *carried])

    def step(at: Int, carried: Sequence[Value]) -> Any:
        going, *results = trip(at, carried)
        rows = [(at, row) for row in results[count:]]
        return results[:count], rows, 1 - _scalar(cx, going) if goes else 0

    def value(x: Value) -> Int:
        return cx.sizes(x, "number of trips")[0] if is_stacked else _scalar(cx, x)

    trips = sym.maximum(0, sym.minimum(value(limit), _ENDLESS)) if limit else _ENDLESS
    trips = sym.minimum(trips, _ENDLESS * value(goes)) if goes else trips
    try:
        _alike(cx, carries, carries, "the trips of `Loop`")
        return (*loop(cx, trips, carries, step),)
    except ProgramError as error:
        for x in (x for x in (limit, goes) if x and x not in cx.b.known):
            raise Unknown(x, error.message) from None
        if not isinstance(trips, int) or not 0 < trips <= _MOST_UNROLLED:
            raise
    stacks = []
    for at in range(trips):
        going, *results = trip(at, carries)
        carries = (*results[:count],)
        stacks.append(results[count:])
        if goes and not cx.numbers(going, "condition")[0]:
            break
    return *carries, *map(cx.tf.stack, zip(*stacks, strict=True))


@rule("Scan")
def _scan(
    cx: Call,
    *inputs: Any,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    directions: Sequence[int] = (),
) -> tuple[Value, ...]:
    def padded(listed: Sequence[int]) -> Any:
        return itertools.chain(listed, itertools.repeat(0))

    def scan(inputs: Sequence[Value]) -> list[Value]:
        count = len(inputs) - num_scan_inputs
        axes = zip(inputs[count:], padded(scan_input_axes), strict=False)
        xs = [cx.moved(x, cx.axis(axis, x.type.rank), 0) for x, axis in axes]
        trips = xs[0].type.shape[0]
        xs = [cx.resized(x, 0, trips) for x in xs]

        def step(at: Int, carried: Sequence[Value]) -> Any:
            places = (at, trips - 1 - at)
            read = zip(xs, padded(scan_input_directions or directions), strict=False)
            results = cx.run(body, [*carried, *(cx.item(x, 0, places[back]) for x, back in read)])
            rows = zip(padded(scan_output_directions), results[count:], strict=False)
            return results[:count], [(places[back], row) for back, row in rows], 0

        results = loop(cx, trips, inputs[:count], step)
        axes = zip(results[count:], padded(scan_output_axes), strict=False)
        return [*results[:count], *(cx.moved(x, 0, cx.axis(to, x.type.rank)) for x, to in axes)]

    if cx.opset >= 9:
        return (*scan(inputs),)
    lengths, *batched = inputs  # in opset 8, each has a batch as its first axis
    if lengths:
        raise ProgramError("this `Scan` has lengths", help="export it with opset 9 or later")

    def sample(at: Int, _: Any) -> Any:
        return (), [(at, y) for y in scan([cx.item(x, 0, at) for x in batched])], 0

    return (*loop(cx, batched[0].type.shape[0], (), sample),)
