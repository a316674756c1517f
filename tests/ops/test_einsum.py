"""`einsum` against NumPy's."""

import random

import numpy as np
import pytest
from gpus import on_every_build
from op_harness import program, refused, run
from programs import close, normal

import tilewright as tw
from tilewright import DimVar, Mesh, Tensor, func, tf, tile


def _random_case(seed):
    draw = random.Random(seed)
    sizes, dots = {x: draw.choice((1, 2, 3, 4)) for x in "abcdZ"}, (2, 3)[: draw.randint(0, 2)]
    terms, shapes = [], []
    for _ in range(draw.randint(1, 3)):
        labels = draw.choices([*sizes], k=draw.randint(0, 3))
        own = {x: size if draw.random() < 0.9 else 1 for x, size in sizes.items()}
        cut, rest = draw.randint(0, len(labels)), dots[draw.randint(0, 2) :]
        terms.append("".join([*labels[:cut], "..." * bool(rest), *labels[cut:]]))
        shapes.append((*map(own.get, labels[:cut]), *rest, *map(own.get, labels[cut:])))
    spec = ",".join(terms)
    if draw.random() < 0.7:
        output = [x for x in sizes if x in spec and draw.random() < 0.5] + ["..."]
        spec += " -> " + "".join(draw.sample(output, len(output)))
    return spec, [normal(*shape, seed=at) for at, shape in enumerate(shapes)]


def test_random_subscripts():
    for seed in range(80):
        spec, arrays = _random_case(seed)
        result = run(tw.interpret, lambda *xs: tf.einsum(spec, *xs), *arrays)  # noqa: B023
        close(result, np.einsum(spec, *arrays))


N = DimVar("n", 1, 64)


@pytest.mark.parametrize("spec", ["zaebf,dfzce->zabcd", "zaebf,dfzce->cazdb"])
def test_several_rows_and_columns_make_one_matrix(spec):
    @func
    def contracted(x: Tensor[(2, N, 3, 4, 2), "f32"], y: Tensor[(5, 2, 2, N, 3), "f32"]):
        return tf.einsum(spec, x, y)

    x, y = normal(2, 6, 3, 4, 2), normal(5, 2, 2, 6, 3, seed=1)
    close(tw.compile(contracted)(x, y), np.einsum(spec, x, y), 1e-4)


SPECS = ("bqhd,bkhd->bhqk", "bqhd,bkhd->kq", "bqhh,bk...->q...")


@func
def several(x: Tensor[(2, N, 3, 3), "f32"], y: Tensor[(2, N, 3, 3), "f32"]):
    return [tf.einsum(spec, x, y) for spec in SPECS]


@on_every_build
def test_back_ends(build):
    x, y = normal(2, 19, 3, 3), normal(2, 19, 3, 3, seed=1)
    for spec, result in zip(SPECS, build(several, dims={"n": 19})(x, y), strict=True):
        close(result, np.einsum(spec, x, y), 1e-4)


@func
def on_clipped_tiles(x: Tensor[(2, 5, N), "f32"], w: Tensor[(N, 5, 4), "f32"]):
    out = tf.zeros((2, 4))
    with Mesh(("cta",), layout=(2,), names=("b",)) as m:
        total = tf.zeros((4,))
        for t in tile(N, 8):
            total += tf.einsum("hk,khn", x[m.b, :, t], w[t])
        out[m.b] = total
    return out


@on_every_build
def test_clipped_tiles_in_a_mesh(build):
    x, w = normal(2, 5, 19), normal(19, 5, 4)
    close(build(on_clipped_tiles)(x, w), np.einsum("bhk,khn", x, w), 1e-4)


def test_the_cheap_pair_goes_first():
    body = lambda a, b, v: tf.einsum("ij,jk,k,i", a, b, v, v)  # noqa: E731
    chain = program(body, ((64, 64), "f32"), ((64, 64), "f32"), ((64,), "f32"))
    assert tw.analyze(chain).to_dict()["totals"]["flops"] == 2 * (2 * 64 * 64 + 64)


@pytest.mark.parametrize(
    ("message", "spec"),
    [
        ("subscripts of 2 operands", "ij"),
        ("subscripts of 2 operands", "i1,jk"),
        ("`ijk` stands for a tensor of rank 2", "ijk,ij"),
        ("`j` has the sizes 3 and 2", "ij,jk"),
        ("`i` has the sizes 2 and 3", "ii,jk"),
        ("`ii` is not the subscripts of a result", "ij,ij->ii"),
        ("`z` is not the subscripts of a result", "ij,ij->z"),
        ("`j` is not the subscripts of a result", "...j,ij->j"),
    ],
)
def test_refusals(message, spec):
    refused(message, lambda x: tf.einsum(spec, x, x), ((2, 3), "f32"))
