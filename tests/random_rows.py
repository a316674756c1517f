"""Seeded random programs with several results, whose values have several readers.

All are over one matrix shape: reductions along its rows, down its columns and within groups of a
row, halves, pairs, gathers, scans and updates. Every op is continuous and keeps values near 1.
"""

import random

import numpy as np
from programs import normal
from random_graphs import Graph

from tilewright.ir import DType

_PRELUDE = """\
from tilewright import DimVar, Tensor, func, tf
N, M = DimVar("n", 0, {}), DimVar("m", 1, {})
@func
"""
_SIZES = (
    *((0, 2), (1, 1), (2, 3), (3, 40), (7, 9), (17, 16), (33, 2), (64, 32), (100, 5)),
    *((257, 8), (300, 11), (530, 16), (1, 5000), (2, 9001), (6000, 2), (20_000, 4)),
)
"""Rows, and quarters of a row."""
_UNARY = ("tf.tanh({0})", "-{0}", "{0} * 0.5 + 0.25", "tf.exp(-tf.abs({0}))", "tf.relu({0})")
_BINARY = ("({} + {}) * 0.5", "({} - {}) * 0.5", "{} * tf.tanh({})", "tf.maximum({}, {})")


def random_rows(seed):
    return _Writer(seed).graph()


class _Writer:
    def __init__(self, seed):
        self.seed, self.draw = seed, random.Random(seed)
        self.rows, self.quarter = self.draw.choice(_SIZES)
        self.parameters, self.arguments, self.lines = [], [], []
        self.wholes, self.others = [], []
        """The names of the matrices, and of the values that broadcast against them."""
        self.tolerance = 2e-4

    def graph(self):
        draw = self.draw
        self.wholes += [self.argument("N", "M * 4") for _ in range(draw.randint(1, 3))]
        self.others += [self.argument("1", "M * 4"), self.argument("N", "1")]
        steps = [self.elementwise] * 3 + [self.reduction] * 3
        steps += [self.groups, self.halves, self.scan, self.scan, self.update, self.gather]
        for _ in range(draw.randint(3, 10)):
            draw.choice(steps)()
        results = dict.fromkeys([self.wholes[-1], self.others[-1]][: draw.randint(1, 2)])
        results |= {draw.choice(self.wholes + self.others): None for _ in range(draw.randrange(4))}
        if draw.random() < 0.2:
            x = f'tf.cast({self.whole()}, "{draw.choice(["bf16", "f16"])}")'
            swapped = f"tf.stack([{x}[:, 1::2], {x}[:, ::2]], 2)"
            results[draw.choice([x, swapped])], self.tolerance = None, 1e-2
        body = "".join(f"    {line}\n" for line in (*self.lines, f"return {', '.join(results)},"))
        most = (max(300, size) if draw.random() < 0.7 else 1 << 20 for size in self.sizes.values())
        source = f"{_PRELUDE.format(*most)}def main({', '.join(self.parameters)}):\n{body}"
        return Graph(source, self.sizes, self.arguments, self.tolerance)

    @property
    def sizes(self):
        return {"n": self.rows, "m": self.quarter}

    def argument(self, *shape):
        name, dtype = f"x{len(self.parameters)}", self.draw.choice(("f32", "f32", "bf16"))
        is_turned = self.draw.random() < 0.1
        shape = shape[::-1] if is_turned else shape
        sizes = {"N": self.rows, "M * 4": 4 * self.quarter, "1": 1}
        array = normal(*map(sizes.get, shape), seed=self.seed + len(self.parameters))
        self.arguments.append(np.asarray(array, DType.from_name(dtype).numpy))
        self.parameters.append(f'{name}: Tensor[({", ".join(shape)}), "{dtype}"]')
        return self.named(f'tf.cast({name}{".T" * is_turned}, "f32")')

    def named(self, expression):
        self.lines.append(f"v{len(self.lines)} = {expression}")
        return f"v{len(self.lines) - 1}"

    def whole(self):
        return self.draw.choice(self.wholes[-3:] + self.wholes)

    def mixed(self, one, other):
        return self.draw.choice(_BINARY).format(one, other)

    def elementwise(self):
        draw = self.draw
        forms = (
            draw.choice(_UNARY).format(self.whole()),
            self.mixed(self.whole(), self.whole()),
            self.mixed(self.whole(), draw.choice(self.others)),
        )
        self.wholes.append(self.named(draw.choice(forms)))

    def reduced(self, x, axes):
        """An empty axis gives 0."""
        return self.draw.choice(
            [
                f"tf.tanh(tf.sum({x}, {axes}, True) / {8 * max(self.rows, self.quarter)})",
                f"tf.maximum(tf.amax({x}, {axes}, True), 0.0)",
                f'tf.reduce({x}, {axes}, True, kind="abs_max") * 0.25',
                *[f"tf.mean({x}, {axes}, True)"] * (self.rows > 0),
            ]
        )

    def reduction(self):
        axes = self.draw.choice([(1,), (1,), (1,), (0,), (0,), (0, 1)])
        x = self.draw.choice([self.whole(), self.mixed(self.whole(), self.whole())])
        self.others.append(self.named(self.reduced(x, axes)))
        if self.draw.random() < (0.7 if axes == (1,) else 0.3):
            self.wholes.append(self.named(self.mixed(self.whole(), self.others[-1])))

    def groups(self):
        shape = self.draw.choice(["N, 4, M", "N, M, 4", "N * 2, M * 2", "N, 2, 2, M"])
        x = self.named(f"tf.reshape({self.whole()}, ({shape}))")
        both = self.mixed(x, self.reduced(x, (self.draw.choice([-1, -1, 1]),)))
        self.wholes.append(self.named(f"tf.reshape({both}, (N, M * 4))"))

    def halves(self):
        x, y, cut = self.whole(), self.whole(), self.draw.choice(["M * 2", "M * 2", "M", "1"])
        low, high = f"{x}[:, : M * 2]", f"{y}[:, M * 2 :]"
        even, odd = f"{x}[:, ::2]", f"{x}[:, 1::2]"
        forms = (
            f"tf.concat([-{x}[:, {cut} :], {y}[:, : {cut}]], 1)",
            f"tf.concat([{self.mixed(low, high)}, {self.mixed(high, low)}], 1)",
            f"tf.reshape(tf.stack([{self.mixed(even, odd)}, -{even}], 2), (N, M * 4))",
            self.mixed(x, f"{y}[:, ::-1]"),
            self.mixed(x, f"{y}[::-1]"),
        )
        self.wholes.append(self.named(self.draw.choice(forms)))

    def scan(self):
        axis, reverse = self.draw.choice([0, 1, 1]), self.draw.random() < 0.3
        op, length = self.draw.choice(["add", "maximum"]), (self.rows, 4 * self.quarter)[axis]
        scanned = f"tf.scan(tf.{op}, {self.whole()}, {axis}, reverse={reverse})"
        self.wholes.append(self.named(f"{scanned} / {max(1, length) if op == 'add' else 4}"))

    def gather(self):
        """Of one element in each row, or of whole rows."""
        is_pick, name = self.draw.random() < 0.5, f"x{len(self.parameters)}"
        self.parameters.append(f'{name}: Tensor[(N,), "i32"]')
        most = 4 * self.quarter if is_pick else max(1, self.rows)
        self.arguments.append(np.random.default_rng(self.seed).integers(0, most, self.rows, "i4"))
        x = self.whole()
        picked = f"tf.take_along_axis({x}, {name}[:, None])" if is_pick else f"{x}[{name}]"
        (self.others if is_pick else self.wholes).append(self.named(picked))

    def update(self):
        x, y = self.named(self.whole()), self.whole()
        window = self.draw.choice([":, :M", ":, M:", "1:", ":, :"])
        self.lines.append(f"{x}[{window}] = {self.mixed(f'{x}[{window}]', f'{y}[{window}]')}")
        self.wholes.append(x)
