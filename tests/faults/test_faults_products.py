"""Matmuls whose shapes made them needlessly slow on a GPU."""

import numpy as np
import pytest
from gpus import A100, opcodes, simulate
from lowering import generated
from programs import close, normal

import tilewright as tw
from tilewright import Tensor, func, kernels

H200 = "nvidia.h200_sxm"


def plain(m, n, k):
    left, right = Tensor[(m, k), "f16"], Tensor[(k, n), "f16"]

    @func
    def product(a: left, b: right):
        return a @ b

    return product


@pytest.mark.parametrize("sizes", [(128, 256, 65536), (512, 512, 32768), (200, 136, 96000)])
def test_a_deep_product_is_split_into_large_tiles(sizes):
    main, _ = generated(plain(*sizes), H200).launches
    assert 100 <= main.blocks <= 132
    assert "wgmma on tensor cores" in main.kernel.notes


@pytest.mark.parametrize("sizes", [(4096, 4096, 4096), (16, 4096, 65536), (256, 256, 1024)])
def test_a_product_that_would_gain_nothing_is_not_split(sizes):
    assert len(generated(plain(*sizes), H200).launches) == 1


@pytest.mark.parametrize(("target", "wide"), [(A100, "cp.async.cg"), (H200, "cp.async.bulk")])
def test_a_placed_product_with_odd_rows_loads_them_wide(target, wide):
    a, b = normal(250, 77, dtype=np.float16), normal(77, 139, dtype=np.float16)
    program, dims = kernels.matmul("f16", (64, 32, 32)), {"n": 139, "k": 77}
    f = simulate(program, target, dims=dims)
    close(f(a, b), a.astype(float) @ b.astype(float), 2e-2)
    assert any(name.startswith(wide) for name in opcodes(f))
    close(f(a[:3], b), a[:3].astype(float) @ b.astype(float), 2e-2)
    assert not any(name.startswith(wide) for name in opcodes(f)), "b is read only once"


def test_the_padded_copies_are_no_sites_of_a_schedule():
    with pytest.raises(tw.ArgumentError, match="no site `map0`"):
        schedule = "tilewright schedule 1\nmap0.warps = 4\n"
        dims = {"m": 999, "n": 3999, "k": 777}
        tw.analyze(kernels.matmul(), dims=dims, target=H200, stage="scheduled", schedule=schedule)
