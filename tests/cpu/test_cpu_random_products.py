"""Random matmuls against NumPy. Set TILEWRIGHT_TEST_SEEDS for more."""

import os
import random

import pytest
from numpy.testing import assert_array_equal
from random_products import random_product

import tilewright as tw


@pytest.mark.parametrize("seed", range(int(os.environ.get("TILEWRIGHT_TEST_SEEDS", 10))))
def test_compiled_equals_numpy(seed, tmp_path):
    program, arrays, expected = random_product(seed, tmp_path)
    rng = random.Random(f"options {seed}")
    weights = {name: arrays.pop(name) for name in [*arrays][1:] if rng.random() < 0.5}
    f = tw.compile(program, weights=weights, threads=rng.choice([1, 3]))
    assert_array_equal(f(**arrays), expected)


@pytest.mark.parametrize("seed", range(int(os.environ.get("TILEWRIGHT_TEST_SEEDS", 4))))
def test_quantized_equals_numpy(seed, tmp_path):
    program, arrays, expected = random_product(seed, tmp_path, is_quantized=True)
    share = random.Random(f"options {seed}").choice([0, 1, 1])
    names = [name for name in [*arrays][1:] if share and arrays[name].shape != (2,)]
    f = tw.compile(program, weights={name: arrays.pop(name) for name in names})
    assert_array_equal(f(**arrays), expected)
