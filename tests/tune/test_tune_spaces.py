"""Whatever is drawn from a space is valid and right. `sampling.py` runs the full counts."""

import random
from collections import Counter

import numpy as np
import pytest
import sampling
from lowering import code_of
from programs import normal
from sampling import check_compiles, check_is_right, check_lowers, draw, matmul, space_of

from tilewright import Choice, Tensor, func, kernels, tf


def test_the_batched_matmul_on_a_small_chip(nvrtc, tmp_path):
    (program, arrays, expected), chip = sampling.batched(), sampling.small_chip()
    space = space_of(program, chip)
    schedules = draw(space, 40)
    assert len({check_lowers(space, schedule).source for schedule in schedules}) > 30
    for schedule in schedules[:2]:
        check_compiles(space, schedule)
        check_is_right(program, chip, schedule, arrays, expected, 2e-3)
    sampling.check_search(program, chip, 0, tmp_path)


def product_case(rng):
    m, n, k = (rng.randint(1, 150) for _ in range(3))
    batch = rng.choice([(), (3,)])
    a, b = normal(*batch, m, k, dtype=np.float16), normal(*batch, k, n, seed=1, dtype=np.float16)
    return matmul(m, n, k, "f16", batch), (a, b), a.astype(np.float64) @ b


def layer_case(rng):
    m, n, k = rng.randint(1, 40), rng.randint(1, 90), rng.choice([256, 384])

    @func
    def layer(x: Tensor[(m, k), "f32"], w: Tensor[(n, k), "f32"], bias: Tensor[(n,), "f32"]):
        return tf.relu(x @ w.T + bias)

    x, w, bias = normal(m, k), normal(n, k, seed=1), normal(n)
    return layer, (x, w, bias), np.maximum(x.astype(np.float64) @ w.T + bias, 0)


def softmax_case(rng):
    shape, axis = (rng.randint(1, 5), rng.randint(1, 70), rng.randint(1, 300)), rng.randrange(3)

    @func
    def softmax(x: Tensor[shape, "f32"]):
        return tf.softmax(x, axis=axis)

    mass = np.exp(x := normal(*shape))
    return softmax, (x,), mass / mass.sum(axis, keepdims=True)


@pytest.mark.parametrize("case", [product_case, layer_case, softmax_case])
@pytest.mark.parametrize("chip", [None, "nvidia.rtx_4090"])
def test_random_shapes(request, case, chip):
    if chip:
        request.getfixturevalue("nvrtc")
    rng, target = random.Random(case.__name__), chip and sampling.small_chip(chip)
    for seed in range(3):
        program, arrays, expected = case(rng)
        space = space_of(program, target)
        for schedule in draw(space, 4, seed):
            check_lowers(space, schedule) if chip else code_of(space.workload, schedule)
    check_is_right(program, target, schedule, arrays, expected, 3e-3)


@pytest.mark.parametrize("name", ["nvidia.a100_sxm", "nvidia.h200_sxm"])
def test_large_tiles_stay_within_the_limits(name):
    space = space_of(matmul(1000, 520, 768, "f16"), sampling.small_chip(name))
    plans = [check_lowers(space, schedule) for schedule in draw(space, 12)]
    assert any(kernel.threads & (kernel.threads - 1) for plan in plans for kernel in plan.kernels)


@pytest.mark.parametrize("chip", [None, "nvidia.a100_sxm"])
def test_split_k_keeps_its_epilogue(request, chip):
    if chip:
        request.getfixturevalue("nvrtc")
    program, arrays, expected = layer_case(random.Random(1))
    schedule = "tilewright schedule 1\nsplit0.parts = 2"
    assert len(code_of(space_of(program, chip).workload, schedule).launches) == 2
    check_is_right(program, chip, schedule, arrays, expected, 1e-4)


def test_a_gpus_own_split_is_a_choice_like_any_other():
    space = space_of(matmul(16, 16, 8192, "f16"), "nvidia.a100_sxm")
    assert space.default.values["split0.parts"] > 1
    assert len(code_of(space.workload, "default").launches) == 2
    assert len(code_of(space.workload, "tilewright schedule 1\nsplit0.parts = 1").launches) == 1


def test_a_declared_tile_that_does_not_fit_is_never_drawn():
    program = kernels.matmul(tiles=(64, 64, Choice("depth", (32, 64, 1024))))
    space = space_of(program, sampling.small_chip(), {"m": 128, "n": 128, "k": 2048})
    rng = random.Random(0)
    assert {space.sample(rng).values["program.depth"] for _ in range(20)} == {32, 64}


def test_the_costly_dispatch_gets_the_mutations_and_twins_share_a_site():
    Big, Small = Tensor[(256, 256), "f32"], Tensor[(32, 32), "f32"]

    @func
    def model(x: Big, w: Big, y: Small):
        return x @ w @ w @ w, y @ y

    space, rng = space_of(model), random.Random(0)
    runs = {site.name: site.runs for site in space.default.sites if site.subject}
    assert runs == {"matmul0": 3, "matmul1": 1}
    children = (space.mutated(space.default, rng) for _ in range(200))
    sites = Counter(label.split(".")[0] for child in children for label in child.wishes)
    assert sites["matmul0"] > 100 and sites["matmul1"] < 10
