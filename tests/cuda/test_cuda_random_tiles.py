"""Random tile programs under random choices, which must match the interpreter bit for bit."""

import os
import random

import numpy as np
import pytest
from gpus import A100, scheduled
from random_tiles import random_tiles

import tilewright as tw
from tilewright.backends.cuda.lowering.tiles import Choices

SEEDS = range(int(os.environ.get("TILEWRIGHT_TEST_SEEDS", 6)))
TWO_UNITS = 'version = 1\nextends = "nvidia.h200_sxm"\n[chip]\nunits = 2\n'
MOST_FOR_A_THREAD = 96
"""More elements than this take NVRTC long to build."""


def random_choices(pick, case):
    enough = [n for n in range(1, 13) if n * 32 * MOST_FOR_A_THREAD >= case.largest] or [12]
    groups = [n for n in enough if n % 4 == 0]
    return Choices(
        warps=pick(pick([[None], groups if case.is_tidy else enough, groups])),
        stages=pick([None, None, 1, 2, 3, 5]),
        wgmma=pick([None] * 15 + [False]),
        tma=pick([None] * 5 + [False]),
        persistent=pick([None, True, False]),
        cluster=pick([None, True, False]),
        by_rows=pick([False, True]),
        vector_bytes=pick([16, 16, 8, 4]),
        swizzles=pick([True] * 3 + [False]),
    )


def random_setting(seed, case, directory):
    """A target, choices for the compiler, and options for the simulator."""
    pick = random.Random(f"setting {seed}").choice
    (hopper := directory / "hopper.toml").write_text(TWO_UNITS)
    target = pick([A100, "nvidia.rtx_4090", *[str(hopper)] * (12 if case.is_tidy else 2)])
    options = {"copies": pick(["early", "late"]), "schedule_seed": pick([0, seed])}
    return target, random_choices(pick, case), options


@pytest.mark.parametrize("seed", SEEDS)
def test_random_tiles(seed, tmp_path):
    program, arrays, *_ = case = random_tiles(seed, tmp_path)
    target, choices, options = random_setting(seed, case, tmp_path)
    f = scheduled(program, target, choices)
    f._simulation.options = options
    for actual, expected in zip(f(*arrays), tw.interpret(program)(*arrays), strict=True):
        np.testing.assert_array_equal(actual.astype(float), expected.astype(float))
