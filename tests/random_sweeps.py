"""Seeded random work around a product: its operands, what changes and masks it, and what reads it.

The batch stays open, so that the product counts as large and is computed tile by tile.
"""

import random

import numpy as np
from random_graphs import Graph

from tilewright import DType

_PRELUDE = """import math

from tilewright import DimVar, Tensor, func, tf

B, T, S, P = (DimVar(name, 1, 1 << 14) for name in "btsp")


@func
"""
_TOLERANCES = {"f32": 2e-3, "f16": 3e-2, "bf16": 0.15}


class _Writer:
    def __init__(self, seed):
        self.draw, self.values = random.Random(seed), np.random.default_rng(seed)
        draw = self.draw
        self.dtype = draw.choice(["f32", "f32", "f16", "f16", "bf16"])
        self.page = draw.choice([0, 0, 0, 1, 8, 16, 48, 64])
        self.sizes = {"B": draw.choice([1, 2, 3]), "T": draw.choice([1, 2, 5, 16, 37, 130, 200])}
        self.sizes["P"] = draw.choice([1, 2, 3, 7])
        self.sizes["S"] = draw.choice(
            [1, 2, 17, 64, 150, 300, 1100 if self.sizes["T"] < 40 else 33]
        )
        self.rows, self.keys = (draw.choice([name, self.sizes[name]]) for name in "TS")
        if self.page:
            self.pages = draw.choice(["P", self.sizes["P"]])
            self.keys = f"{self.pages} * {self.page}"
        self.heads, self.depth = draw.choice([1, 2, 4]), draw.choice([8, 16, 16, 24, 40, 272])
        self.params, self.arguments, self.lines = [], [], []

    def size(self, text):
        return eval(str(text), dict(self.sizes))

    def given(self, shape, dtype, array):
        name = f"x{len(self.params)}"
        self.params.append(f'{name}: Tensor[({"".join(f"{n}, " for n in shape)}), "{dtype}"]')
        self.arguments.append(
            np.asarray(array([*map(self.size, shape)])).astype(DType[dtype].numpy)
        )
        return name

    def normal(self, *shape, scale=1.0, dtype=None):
        return self.given(shape, dtype or self.dtype, lambda n: self.values.normal(0, scale, n))

    def indices(self, below, *shape, least=0):
        dtype = self.draw.choice(["i32", "i64"])
        name = self.given(shape, dtype, lambda n: self.values.integers(least, self.size(below), n))
        return f'tf.cast({name}, "i64")'

    def let(self, text):
        self.lines.append(f"v{len(self.lines)} = {text}")
        return f"v{len(self.lines) - 1}"

    def per_row(self, width, scale):
        if self.draw.random() < 0.3:
            stored = self.normal("B", self.rows, self.heads, width, scale=scale)
            return self.let(f"tf.transpose({stored}, (0, 2, 1, 3))")
        return self.normal("B", self.heads, self.rows, width, scale=scale)

    def per_key(self, width):
        heads = self.draw.choice([self.heads, max(1, self.heads // 2)])
        if self.page:
            pool = self.normal(9, self.page, heads, width)
            stored = f"{pool}[{self.indices(9, 'B', self.pages)}]"
            stored = f"tf.reshape({stored}, (B, {self.keys}, {heads}, {width}))"
            x = f"tf.transpose({stored}, (0, 2, 1, 3))"
        else:
            x = self.normal("B", heads, self.keys, width)
        x = self.draw.choice([x, x, x, f"({x} * 0.5)"])
        return self.let(f"tf.repeat_interleave({x}, {self.heads // heads}, 1)")

    def product(self):
        q, k = self.per_row(self.depth, self.depth**-0.5), self.per_key(self.depth)
        pairs, form = 'tf.matmul({}, {}, b_layout="NK", out_dtype="f32")', self.draw.randrange(5)
        if form == 0:
            return self.let(f"tf.transpose({pairs.format(k, q)}, (0, 1, 3, 2))")
        if form == 1:
            sides = ((q, self.rows), (k, self.keys))
            flat = (f"tf.reshape({x}, (B * {self.heads}, {n}, {self.depth}))" for x, n in sides)
            shape = f"(B, {self.heads}, {self.rows}, {self.keys})"
            return self.let(f"tf.reshape({pairs.format(*flat)}, {shape})")
        return self.let(pairs.format(q, k))

    def changed(self, x):
        shape = self.draw.choice([(self.keys,), (self.rows, 1), (self.heads, self.rows, self.keys)])
        options = [
            lambda: f"{x} * 0.7",
            lambda: f"tf.tanh({x} / 2) * 2",
            lambda: f"{x} + {self.normal(*shape, dtype='f32')}",
            lambda: f"{x} * tf.sigmoid({self.product()})",
        ]
        return self.let(self.draw.choice(options)())

    def mask(self):
        """Every row sees the first key."""
        i, j = f"tf.arange({self.rows})[:, None]", f"tf.arange({self.keys})"
        beyond, dense = f"{self.keys} + 3", self.draw.choice([(self.rows,), ("B", 1, 1), ()])

        def blocks(shape):
            runs = self.values.random([*shape[:-1], -(-shape[-1] // 128)]) < 0.5
            runs = runs.reshape(-1, runs.shape[-1])[np.arange(np.prod(shape[:-1]), dtype=int) // 99]
            return runs.repeat(128, -1)[:, : shape[-1]].reshape(shape) | (np.arange(shape[-1]) == 0)

        options = [
            lambda: f"{i} >= {j}",
            lambda: f"{j} * 2 < {i} + 70",
            lambda: f"~({j} - {i} * 3 > 10)",
            lambda: f"{j} < {self.indices(beyond, 'B', 1, 1, 1, least=1)}",
            lambda: f"{self.indices(beyond, self.rows, 1)} >= {j}",
            lambda: f"({j} == 0) | ({i} // 32 == {j} // 32)",
            lambda: self.given((*dense, self.keys), "bool", blocks),
        ]
        parts = [f"({self.draw.choice(options)()})" for _ in range(self.draw.choice([1, 1, 2]))]
        return self.let(" & ".join(parts))

    def masked(self, x, mask, fill):
        if not mask:
            return x
        options = [f"tf.where({mask}, {x}, {fill})", f"tf.where(~{mask}, {fill}, {x})"]
        options.append(
            f'{x} * tf.cast({mask}, "f32")' if fill == 0 else f"{x} + tf.where({mask}, 0.0, {fill})"
        )
        return self.let(self.draw.choice(options))

    def read(self, x, mask):
        draw, width = self.draw, self.draw.choice([1, 8, 24, 32])
        scores = self.masked(x, mask, "-math.inf")
        odds, top = self.let(f"tf.softmax({scores})"), self.let(f"tf.amax({scores}, 3, True)")
        log_total = self.let(f"{top} + tf.log(tf.sum(tf.exp({scores} - {top}), 3, True))")
        others = [
            f"{self.masked(f'tf.sigmoid({x})', mask, 0)} / 64",
            f"tf.exp({scores} - {log_total})",
            f"tf.exp({scores} - tf.maximum({top}, 1.0)) / 8",
            f"tf.where(tf.arange({self.keys}) % 3 > 0, {odds} / 0.7, 0.0)",
        ]
        weights = draw.choice([odds] * 3 + others)

        def steps():
            """Whole numbers with many ties, whose order no rounding can change."""
            return f'tf.cast({self.indices(50, self.rows, self.keys)}, "f32")'

        narrow = f'tf.cast({weights}, "{self.dtype}")'
        kind = draw.choice(["sum", "mean", "amax", "amin"])
        options = [
            lambda: f"{narrow} @ {self.per_key(width)}",
            lambda: f"tf.softmax(tf.transpose({narrow} @ {self.per_key(width)}, (0, 2, 1, 3)))",
            lambda: f'tf.matmul({narrow}, {self.per_row(width, 0.1)}, a_layout="KM")',
            lambda: f'tf.matmul({self.per_key(width)}, {narrow}, a_layout="KM", b_layout="NK")',
            lambda: log_total,
            lambda: (
                f"tf.{kind}({draw.choice([x, weights])}, {draw.choice([3, 3, 2, 1, 0, (2, 3)])})"
            ),
            lambda: f"tf.sum({odds} * {x}, 3)",
            lambda: f"tf.{draw.choice(['argmax', 'argmin'])}(tf.round({x} / 1e9) + {steps()}, 3)",
            lambda: f"tf.sum(tf.softmax({x}) * tf.log_softmax({x}), 3)",
            lambda: f"tf.mean(tf.log_softmax({x}) - tf.log_softmax({self.product()}), 3)",
            lambda: f"tf.amax({x}[:, :, :, ::2], 3)",
            lambda: "tf.take_along_axis(tf.log_softmax({}), {})".format(
                x, self.indices(self.keys, "B", self.heads, self.rows, 1)
            ),
        ]
        return self.let(draw.choice(options[:1] * 3 + options)())

    def graph(self):
        draw = self.draw
        for name in "TSP":  # a call finds each dimension in a shape
            self.normal(name)
        x = self.product()
        for _ in range(draw.choice([0, 1, 1, 2])):
            x = self.changed(x)
        mask = self.mask() if draw.random() < 0.7 else None
        results = [self.read(x, mask) for _ in range(draw.choice([1, 1, 2, 3]))]
        body = "".join(f"    {line}\n" for line in (*self.lines, f"return {', '.join(results)},"))
        source = f"{_PRELUDE}def main({', '.join(self.params)}):\n{body}"
        dims = {name.lower(): self.sizes[name] for name in "TSP"}
        return Graph(source, dims, self.arguments, _TOLERANCES[self.dtype])


def random_sweeps(seed):
    return _Writer(seed).graph()
