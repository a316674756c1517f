"""Random pairs of shardings on a 2 x 2 mesh and on a line of the same four ranks."""

import random

import numpy as np
import pytest
from programs import close

import tilewright as tw
from tilewright import Mesh, Tensor, func, tf

SQUARE = Mesh(("gpu",), layout=(2, 2), names=("a", "b"))
LINE = Mesh(("gpu",), layout=(4,), names=("rank",))
CASES = 16


def placed(shape, cuts, mesh):
    """`cuts` has the names of the mesh axes that cut each axis."""
    axes = [tuple(getattr(mesh, name) for name in names) for names in cuts]
    return list(zip(shape, axes, strict=True))


def random_cuts(rng, rank, names=None):
    names = [*(names or rng.choice(["ab", "ab", "ab", ["rank"]]))]
    rng.shuffle(names)
    dims = [rng.randrange(-1, rank) for _ in names]
    pairs = [*zip(names, dims, strict=True)]
    cuts = tuple(tuple(name for name, at in pairs if at == dim) for dim in range(rank))
    return (LINE if names == ["rank"] else SQUARE), cuts


def reshard(shape, mesh, cuts):
    @func
    def reshard(x):
        with mesh as m:
            return tf.reshard(x, [n @ axes if axes else n for n, axes in placed(shape, cuts, m)])

    return reshard


def moved(rng):
    shape = tuple(rng.choice([1, 2, 3, 5, 7]) for _ in range(rng.randint(1, 3)))
    first, second = (reshard(shape, *random_cuts(rng, len(shape))) for _ in range(2))

    @func
    def moved(x: Tensor[shape, "f32"]):
        return second(first(x) * 2.0)

    return moved, [shape], lambda x: x * 2


def multiplied(rng):
    """The operands' cuts may disagree, and a cut of the inner axis leaves a partial sum."""
    m, k, n = (rng.choice([1, 2, 3, 5, 9]) for _ in range(3))
    left, right, last = (reshard(s, *random_cuts(rng, 2)) for s in ((m, k), (k, n), (m, n)))

    @func
    def multiplied(x: Tensor[(m, k), "f32"], w: Tensor[(k, n), "f32"], bias: Tensor[(n,), "f32"]):
        return last(left(x) @ right(w) + bias)

    return multiplied, [(m, k), (k, n), (n,)], lambda x, w, bias: x @ w + bias


def mixed(rng):
    shape = (rng.choice([1, 3, 5]), rng.choice([2, 6]), rng.choice([1, 3]))
    first, second = (reshard(shape, *random_cuts(rng, 3)) for _ in range(2))
    axis, regrouped = rng.randrange(3), rng.choice([(-1,), (-1, shape[2]), (shape[0], 2, -1)])

    @func
    def mixed(x: Tensor[shape, "f32"], y: Tensor[shape, "f32"]):
        z = tf.softmax(first(x) - second(y), axis)
        return tf.reshape(tf.cumsum(z, 1), regrouped)[1:]

    def expected(x, y):
        mass = np.exp(x - y)
        return (mass / mass.sum(axis, keepdims=True)).cumsum(1).reshape(regrouped)[1:]

    return mixed, [shape, shape], expected


def run_cases(group, make, seeds):
    """Checks this rank's shard of each result. Gives the bytes that it sent for each."""
    sent = []
    for seed in seeds:
        program, shapes, expected = make(random.Random(seed))
        arrays = [
            np.random.default_rng([seed, at]).normal(size=s).astype("f")
            for at, s in enumerate(shapes)
        ]
        f = tw.compile(program, devices=group, overlap=seed % 3 + 1)
        f._rank.is_batched = seed % 5 == 0
        ((shard, index, _),) = f.parts(*arrays)
        try:
            close(shard, expected(*arrays)[index], 1e-4)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error
        sent.append(f.sent_bytes)
    return sent


@pytest.mark.filterwarnings("ignore::tilewright.TilewrightWarning")
@pytest.mark.parametrize("make", [moved, multiplied, mixed])
def test_values_and_bytes(ranks, make):
    counted = np.sum(ranks(4, run_cases, make, range(CASES)), axis=0)
    reports = [
        tw.analyze(make(random.Random(seed))[0], target="nvidia.h100_sxm").to_dict()["devices"]
        for seed in range(CASES)
    ]
    assert [report["sent_bytes"] for report in reports] == counted.tolist()
    kinds = {each["kind"] for report in reports for each in report["collectives"]}
    assert kinds >= {"all_gather", "all_to_all"}
    assert make is not multiplied or kinds >= {"all_reduce", "reduce_scatter"}
