"""A compiled or interpreted function in PyTorch's autograd."""

import pickle

import numpy as np
import pytest

import tilewright as tw
from tilewright import ConstTensor, DimVar, Tensor, func, tf
from tilewright.driver import backward

torch = pytest.importorskip("torch")

from torch.testing import assert_close  # noqa: E402

Rows = Tensor[(DimVar("rows"), 32), "f32"]


@func
def layer(x: Rows, w: ConstTensor[(32, 32), "f32"], gain: Tensor[(), "f32"]):
    y = tf.tanh(x @ w) * gain
    return y, tf.argmax(y), tf.sqrt(tf.sum(y * y, 1))


def _layer(x, w, gain):
    y = (x @ w).tanh() * gain
    return y, y.argmax(1), y.square().sum(1).sqrt()


def tensors():
    torch.manual_seed(0)
    return [(torch.randn(shape) / 4).requires_grad_() for shape in ((5, 32), (32, 32), ())]


def test_to_the_second_order():
    def penalty(function):
        y, _, size = function(*inputs)
        first = torch.autograd.grad((y.sin().sum(1) * size).sum(), inputs, create_graph=True)
        return *first, *torch.autograd.grad(sum(x.square().sum() for x in first), inputs)

    inputs = tensors()
    assert_close(penalty(tw.interpret(layer)), penalty(_layer), rtol=1e-4, atol=1e-4)


def test_a_result_that_is_not_used_adds_nothing():
    x, w, _ = tensors()
    tw.interpret(layer)(x, w, 0.0)[0].sum().backward()  # the square root has no slope at 0
    assert not x.grad.any()


def test_with_a_bound_weight_that_changes_afterwards():
    x, w, _ = tensors()
    own = w.detach().clone()
    compiled = tw.compile(layer, weights={"w": own})
    own.zero_()
    found = (torch.autograd.grad(y[2].sum(), x) for y in (compiled(x, 2.0), _layer(x, w, 2)))
    assert_close(*found)


def test_packed_weights_that_have_no_other_copy_are_refused(monkeypatch):
    monkeypatch.setattr(backward, "_MOST_DOUBLED", 0)
    x, w, _ = tensors()
    compiled = tw.compile(layer, weights={"w": w})
    for function in (compiled, pickle.loads(pickle.dumps(compiled))):
        with pytest.raises(tw.ArgumentError, match=r"gradient of `layer`.*packed"):
            function(x, 2.0)[0].sum().backward()


def test_arguments_are_seen_as_they_were():
    x, w, gain = tensors()
    (expected,) = torch.autograd.grad(_layer(x, w, gain)[0].sum(), gain)
    function, own, array = tw.interpret(layer), x.detach().clone(), w.detach().numpy().copy()
    y = function(own, array, gain, out=(own, None, None))[0]
    array[...] = np.nan
    assert y is own
    assert_close(torch.autograd.grad(y.sum(), gain)[0], expected)
    y = function(own := x.detach().clone(), w, gain)[0]
    own += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
