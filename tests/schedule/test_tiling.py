"""Work around a product is computed tile by tile, and the product is never stored."""

import numpy as np
import pytest
from gpus import BUILDS
from programs import close
from tiled_programs import CASES

import tilewright as tw


@pytest.mark.parametrize(
    ("name", "build"),
    [(name, x) for at, name in enumerate(CASES) for x in ("cpu", "sm_90a" if at % 3 else "sm_80")],
)
def test_values(name, build):
    program, arguments, reference, _ = CASES[name]
    given = arguments()
    actual = BUILDS[build](program)(*given)
    expected = reference(*(x.astype(np.float64) if x.dtype.kind == "f" else x for x in given))
    for pair in zip(*(x if isinstance(x, tuple) else [x] for x in (actual, expected)), strict=True):
        close(*pair, 1e-2)


@pytest.mark.parametrize("name", CASES)
def test_launches_and_workspace(name):
    """The scores alone would take 256 MB or more."""
    program, _, _, launches = CASES[name]
    dims = {var.name: {"b": 8}.get(var.name, 4096) for var in tw.frontend.trace(program).dims}
    dims |= {"t": 64, "s": 64} if name == "block_sparse" else {}
    dims |= {"n": 32} if name == "scaled_by_blocks" else {}
    dims |= {"b": 1024} if name == "experts" else {}
    report = tw.analyze(program, dims=dims, target="nvidia.h200_sxm", stage="scheduled").to_dict()
    assert report["performance"]["launches"] <= launches
    assert report["memory"]["workspace_bytes"] < 8e6
