"""RNN, GRU and LSTM: one product for the inputs of all the steps, and then a loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tilewright.errors import one_of
from tilewright.ir import Value
from tilewright.onnx.rules.control import loop
from tilewright.onnx.rules.layers import product
from tilewright.onnx.rules.table import Call, rule
from tilewright.sym import Int

_DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_PARAMETERS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), ()),
    **dict.fromkeys(("LeakyRelu", "ThresholdedRelu", "Elu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
}


def _activation(
    cx: Call, name: str, given: dict[str, Iterator[float]], clip: float | None
) -> Callable[[Value], Value]:
    op = {own.lower(): own for own in _PARAMETERS}.get(name.lower(), name)
    wanted = _PARAMETERS[one_of(_PARAMETERS, op, "activation")]
    attrs = {key: value for key in wanted if (value := next(given[key], None)) is not None}
    return lambda x: cx.apply(op, x if clip is None else cx.tf.clamp(x, -clip, clip), **attrs)


@rule("RNN GRU LSTM")
def _recurrent(
    cx: Call,
    x: Value,
    weights: Value,
    recurrence: Value,
    biases: Value | None = None,
    lengths: Value | None = None,
    first_hidden: Value | None = None,
    first_cell: Value | None = None,
    peepholes: Value | None = None,
    *,
    hidden_size: int = 0,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    input_forget: int = 0,
    linear_before_reset: int = 0,
    multiply: Callable[[Value, int, int], Value] | None = None,
) -> tuple[Value, ...]:
    """`multiply` stands in for a product with the weights (0) or the recurrence (1) of a side."""
    tf, dtype, x = cx.tf, x.type.dtype, cx.wide(cx.moved(x, layout, 0))
    (steps, batch, _), (_, rows, width) = x.type.shape, recurrence.type.shape
    backwards, count = _BACKWARDS[one_of(_BACKWARDS, direction, "direction")], len(_DEFAULTS[cx.op])
    given = {"alpha": iter(activation_alpha), "beta": iter(activation_beta)}
    functions = [_activation(cx, f, given, clip) for f in activations or _DEFAULTS[cx.op] * 2]
    lengths = lengths and cx.along(cx.resized(lengths, 0, batch), 0, 2)

    def gates(y: Value, count: int) -> list[Value]:
        return [cx.part(y, y.type.rank - 1, at * width, width) for at in range(count)]

    def run(side: int) -> list[Value]:
        f, *others = functions[side * count : (side + 1) * count]
        w, r = (cx.moved(cx.wide(cx.item(y, 0, side)), 0, 1) for y in (weights, recurrence))
        both = cx.wide(cx.item(biases, 0, side)) if biases else tf.zeros((2 * rows,))
        inputs = tf.add(
            multiply(x, 0, side) if multiply else product(cx, x, w), cx.part(both, 0, 0, rows)
        )
        bias = cx.part(both, 0, rows, rows)

        def recurrent(hidden: Value, first: int, count: int) -> Value:
            window = first * width, count * width
            own = cx.part(r, 1, *window)
            sums = multiply(hidden, 1, side) if multiply else product(cx, hidden, own)
            return tf.add(sums, cx.part(bias, 0, *window))

        def rnn(row: Value, hidden: Value) -> list[Value]:
            return [f(tf.add(row, recurrent(hidden, 0, 1)))]

        def gru(row: Value, hidden: Value) -> list[Value]:
            new, early = gates(row, 3), 2 + bool(linear_before_reset)
            old = gates(recurrent(hidden, 0, early), early)
            update, reset = (f(tf.add(new[at], old[at])) for at in range(2))
            kept = tf.mul(reset, old[2]) if old[2:] else recurrent(tf.mul(reset, hidden), 2, 1)
            candidate = others[0](tf.add(new[2], kept))
            return [tf.add(tf.mul(tf.sub(1, update), candidate), tf.mul(update, hidden))]

        def lstm(row: Value, hidden: Value, cell: Value) -> list[Value]:
            sums = gates(tf.add(row, recurrent(hidden, 0, 4)), 4)
            peeks = peepholes and gates(cx.wide(cx.item(peepholes, 0, side)), 3)

            def gate(at: int, cell: Value) -> Value:
                return f(tf.add(sums[at], tf.mul(peeks[at], cell)) if peeks else sums[at])

            admitted = gate(0, cell)
            kept = tf.sub(1, admitted) if input_forget else gate(2, cell)
            cell = tf.add(tf.mul(kept, cell), tf.mul(admitted, others[0](sums[3])))
            return [tf.mul(gate(1, cell), others[1](cell)), cell]

        def step(trip: Int, states: Sequence[Value]) -> Any:
            at = steps - 1 - trip if backwards[side] else trip
            cells: dict[str, Callable[..., list[Value]]] = {"RNN": rnn, "GRU": gru, "LSTM": lstm}
            new = cells[cx.op](cx.item(inputs, 0, at), *states)
            if not lengths:
                return new, [(at, new[0])], 0
            choose = functools.partial(tf.where, tf.cmp_gt(lengths, at))
            return [*map(choose, new, states)], [(at, choose(new[0], 0))], 0

        states = [
            cx.resized(cx.wide(cx.item(y, layout, side)), 0, batch)
            if y
            else tf.zeros((batch, width))
            for y in (first_hidden, first_cell)[: 1 + (cx.op == "LSTM")]
        ]
        return loop(cx, steps, states, step)

    *last, every = zip(*map(run, range(len(backwards))), strict=True)
    results = (
        cx.moved(tf.stack(every, 1), 2, 0 if layout else 2),
        *(tf.stack(y, layout) for y in last),
    )
    return tuple(cx.cast(y, dtype) for y in results)
