"""Random chains of convolutions, pools and what stands between them, as source text."""

import random

import numpy as np
from random_graphs import Graph

from tilewright.ops.sliding import Slide


class Chain:
    """`x` is the latest tensor, and `shape` is its shape."""

    def __init__(self, seed):
        self.draw, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.arrays, self.lines = {}, []
        sides = [self.draw.choice(own) for own in ((1, 2, 3), (4, 7, 13), (5, 14, 19))]
        self.shape = [self.draw.choice((1, 1, 2)), self.channels()]
        self.shape += sides[self.draw.choice((0, 1, 1, 1, 2)) :]
        self.x = self.array(*self.shape, stem="x")
        layers = (self.conv, self.conv, self.conv, self.transposed, self.pool)
        others = (self.norm, self.norm, self.pad, self.concat, self.upsample, self.mix, self.gate)
        for _ in range(2):
            self.draw.choice(layers)()
            self.draw.choice((*others, self.resample))()

    def channels(self):
        return self.draw.choice((1, 1, 2, 3, 6, 8, 16, 20, 32, 40))

    def array(self, *shape, stem="w"):
        name = f"{stem}{len(self.arrays)}"
        scale = np.prod(shape[1:]) ** -0.5 if stem == "w" else 1
        self.arrays[name] = (scale * self.rng.standard_normal(shape)).astype("f4")
        return name

    def let(self, text, shape=None):
        self.x, self.shape = f"v{len(self.lines)}", shape or self.shape
        self.lines.append(f"{self.x} = {text}")

    def slides(self):
        choose, found = self.draw.choice, []
        is_usual = self.draw.random() < 0.3
        for size in self.shape[2:]:
            options = ((1, 2, 3, 4, 7), (1, 1, 2, 3), (1, 1, 2), (0, 1, 2), (0, 1))
            slide = Slide(3, 1, 1, 1, 1) if is_usual else Slide(*map(choose, options))
            found.append(slide if slide.windows(size) else Slide(1))
        taps, stride, dilation, *ends = zip(*found, strict=True)
        return found, taps, stride, tuple(zip(*ends, strict=True)), dilation

    def groups(self):
        channels = self.shape[1]
        groups = self.draw.choice([n for n in (1, 1, 1, 2, channels) if channels % n == 0])
        return groups, self.draw.choice((1, 1, 2)) if groups > 2 else self.channels()

    def conv(self):
        (slides, taps, *options), (groups, each) = self.slides(), self.groups()
        w = self.array(groups * each, self.shape[1] // groups, *taps)
        bias = self.draw.choice((None, self.array(groups * each)))
        shape = [self.shape[0], groups * each, *map(Slide.windows, slides, self.shape[2:])]
        self.let(f"tf.conv({self.x}, {w}, {bias}, *{options}, {groups})", shape)

    def transposed(self):
        (slides, taps, stride, padding, dilation), (groups, each) = self.slides(), self.groups()
        pairs = zip(slides, self.shape[2:], strict=True)
        sides = [(n - 1) * s.stride + s.reach + 1 - s.before - s.after for s, n in pairs]
        if min(sides) > 0 and np.prod(sides) < 2000:
            w, bias = self.array(self.shape[1], each, *taps), self.array(groups * each)
            text = f"{self.x}, {w}, {bias}, {stride}, {padding}, 1, {groups}, {dilation}"
            self.let(f"tf.conv_transpose({text})", [self.shape[0], groups * each, *sides])

    def pool(self):
        slides, *options = self.slides()
        shape = [*self.shape[:2], *map(Slide.windows, slides, self.shape[2:])]
        mean = f"tf.avg_pool({self.x}, *{options[:3]}, dilation={options[3]})"
        self.let(self.draw.choice((mean, f"tf.relu(tf.max_pool({self.x}, *{options}))")), shape)

    def norm(self):
        shift, scale = (self.array(self.shape[1], *[1] * len(self.shape[2:])) for _ in range(2))
        self.let(f"tf.relu(({self.x} - {shift}) / (2.0 + tf.abs({scale})) + 0.5)")

    def pad(self):
        widths = [(0, 0), (0, 0), *((self.draw.randrange(2), 1) for _ in self.shape[2:])]
        shape = [size + sum(pair) for size, pair in zip(self.shape, widths, strict=True)]
        self.let(f"tf.pad({self.x}, {widths}, {self.draw.choice((0.0, 0.0, 1.0))})", shape)

    def concat(self):
        other = self.array(self.shape[0], 2, *self.shape[2:], stem="x")
        parts = self.draw.sample((other, self.x, f"{self.x}[:, :1]"), 3)
        shape = [self.shape[0], self.shape[1] + 3, *self.shape[2:]]
        self.let(f"tf.concat([{', '.join(parts)}], 1)", shape)

    def upsample(self):
        shape = [*self.shape[:-1], 2 * self.shape[-1]]
        picks = f"tf.index_select({self.x}, tf.arange({shape[-1]}) // 2, -1)"
        self.let(self.draw.choice((picks, f"tf.repeat_interleave({self.x}, 2, -1)")), shape)

    def resample(self):
        """A roll along some axes, or a blend of two whose weights take many ops."""
        text, dims = self.x, range(2, len(self.shape))
        for dim in self.draw.sample(dims, self.draw.randint(1, len(dims))):
            at = f"(tf.arange({self.shape[dim]}) + {self.draw.randrange(9)}) % {self.shape[dim]}"
            text = f"tf.index_select({text}, {at}, {dim})"
        weight = self.array(self.shape[0], 1, *self.shape[2:], stem="x")
        for _ in range(self.draw.choice((0, 6))):
            weight = f"(tf.abs({weight}) * 0.5 - 0.25)"
        self.let(f"{text} * {weight} + {self.x}")

    def mix(self):
        rank, w = len(self.shape), self.array(self.shape[1], self.shape[1])
        last = f"tf.softmax(tf.transpose({self.x}, {(0, *range(2, rank), 1)})) @ {w}"
        self.let(f"{self.x} + tf.transpose({last}, {(0, rank - 1, *range(1, rank - 1))})")

    def gate(self):
        flat = f"tf.reshape({self.x}, ({self.shape[0]}, {self.shape[1]}, -1))"
        self.let(f"tf.reshape({flat} * tf.mean({flat}, 2, True), {self.shape})")

    @property
    def weights(self):
        return {name: x for name, x in self.arrays.items() if name.startswith("w")}

    def source(self):
        kinds = {name: "ConstTensor" if name in self.weights else "Tensor" for name in self.arrays}
        params = (f'{name}: {kinds[name]}[{x.shape}, "f32"]' for name, x in self.arrays.items())
        body = [*self.lines, f"return ({self.x},)"]
        head = ["from tilewright import ConstTensor, Tensor, func, tf", "@func"]
        return "\n".join([*head, f"def chain({', '.join(params)}):", *(f"    {x}" for x in body)])


def random_layers(seed):
    chain = Chain(seed)
    return Graph(chain.source(), {}, [*chain.arrays.values()], 1e-4)
