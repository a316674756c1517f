"""The first and second derivatives of every op, against PyTorch's autograd in f64."""

import numpy as np
import pytest
from op_harness import program
from programs import close, normal, run

import tilewright as tw
from tilewright.ir import trees
from tilewright.ops.catalog import CATALOG

torch = pytest.importorskip("torch")

from gradient_cases import CASES, REASONS  # noqa: E402


def test_every_op_has_a_case_or_a_reason():
    covered = {name.partition(",")[0] for name in CASES}
    assert not covered & REASONS.keys()
    assert CATALOG.keys() - covered == REASONS.keys()


def _pulled(outputs, inputs, cotangents):
    total = sum((y * torch.from_numpy(c)).sum() for y, c in zip(outputs, cotangents, strict=True))
    total = total + 0 * sum(x.sum() for x in inputs)
    return torch.autograd.grad(total, inputs, create_graph=True)


@pytest.mark.parametrize("name", CASES)
def test_an_op_has_pytorchs_derivatives(name):
    ours, theirs, *shapes = CASES[name]
    arrays = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    inputs = [torch.from_numpy(x).double().requires_grad_() for x in arrays]
    outputs, function = [theirs(*inputs)], program(ours, *((shape, "f32") for shape in shapes))
    names = ("x", "y", "z")[: len(shapes)]
    for order in (1, 2):  # small whole cotangents are exact in 16 bits
        seeds = [np.asarray(normal(*y.shape, seed=order).round()) for y in outputs]
        function, arrays = tw.grad(function, names, cotangents=True), arrays + seeds
        outputs = _pulled(outputs, inputs, seeds)
        for actual, expected in zip(trees.leaves(run(function, *arrays)), outputs, strict=True):
            close(actual, expected.detach(), 5e-5)
