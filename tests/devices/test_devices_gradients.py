"""The gradient of a program over devices runs on the same ranks."""

import numpy as np
import pytest
import sharded_programs as programs
from on_ranks import call
from programs import close, normal

import tilewright as tw
from tilewright.frontend import trace
from tilewright.ir import trees

X, A, B = normal(9, 10), normal(10, 13), normal(13, 7)
CASES = {
    "data_by_tensor": (X, A, B),
    "written_chunks": (normal(3, 7, 6), normal(6, 5)),
    "written_tiles": (normal(10, 9), normal(9, 5)),
    "statistics": (normal(11),),
    "lookup": (normal(5, 3), np.arange(8) % 5),
    "by_coordinates": (normal(11, 4), np.array([7, 0, 3, 9])),
    "cache_update": (normal(10, 3), normal(3, 3), np.array(4)),
    "with_blocks": (normal(21, 32) / 4, normal(32, 16)),
    "lanewise": (normal(5, 6), np.array([0, 3, 3, 5])),
    "scattered": (normal(4, 2, 4), np.arange(8).reshape(4, 2) % 5),
}


def gradient(group, name, arrays):
    return call(group, lambda n: tw.grad(getattr(programs, name)(n), cotangents=True), *arrays)[0]


@pytest.mark.parametrize("name", CASES)
def test_ranks_give_what_one_interpreter_does(ranks, name):
    program = getattr(programs, name)(4)
    results = trees.leaves(tw.interpret(program)(*CASES[name]))
    arrays = [*CASES[name], *(normal(*x.shape, seed=1) for x in results if x.dtype == np.float32)]
    expected = tw.interpret(tw.grad(program, cotangents=True))(*arrays)
    for found in ranks(4, gradient, name, arrays):
        for pair in zip(found, expected, strict=True):
            close(*pair, 2e-4)


def test_a_gradient_is_split_as_its_weight_is():
    results = trace(tw.grad(programs.data_by_tensor(4), cotangents=True)).body.results
    splits = [[(axis.name, dim) for axis, dim in x.type.layout.splits] for x in results]
    assert splits == [[("data", 0)], [("tensor", 1)], [("tensor", 0)]]


def through_autograd(group):
    import torch

    tensors = [torch.from_numpy(x).requires_grad_() for x in (X, A, B)]
    tw.compile(programs.mlp(2), devices=group)(*tensors).sum().backward()
    return [x.grad.numpy() for x in tensors]


def test_autograd_runs_it(ranks):
    hidden = np.maximum(X @ A, 0)
    inner = (hidden > 0) * B.sum(1)
    for found in ranks(2, through_autograd):
        for pair in zip(found, (inner @ A.T, X.T @ inner, hidden.T @ np.ones((9, 7))), strict=True):
            close(*pair, 2e-4)
