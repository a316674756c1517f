"""A program of the language as a PyTorch op."""

import pytest

torch = pytest.importorskip("torch")

from torch.testing import assert_close  # noqa: E402

import tilewright as tw  # noqa: E402
from tilewright import DimVar, Tensor, func, tf, tile  # noqa: E402
from tilewright.torch import Report, custom_op  # noqa: E402

ROWS = DimVar("rows")
Rows = Tensor[(ROWS, 16), "f32"]


@func
def gate(x: Rows, weight: Tensor[(16,), "f32"], keep: Tensor[(ROWS, 1), "bool"]):
    result = tf.zeros_like(x)
    for rows in tile(ROWS, 4):
        result[rows, :] = tf.where(keep[rows, :], tf.tanh(x[rows, :]) * weight, 0.0)
    return result


@func
def gate_backward(
    grad: Rows, x: Rows, weight: Tensor[(16,), "f32"], keep: Tensor[(ROWS, 1), "bool"]
):
    kept, y = tf.where(keep, grad, 0.0), tf.tanh(x)
    return kept * weight * (1.0 - y * y), tf.sum(kept * y, 0)


@func
def halves(x: Tensor[(2 * ROWS + 1,), "f32"]):
    return x[:ROWS] * 2.0, tf.argmax(x)


@pytest.fixture(scope="module")
def op():
    return custom_op("tilewright_tests::gate", gate, backward=gate_backward)


@pytest.mark.parametrize("backend", [None, "tilewright"])
def test_an_op_needs_no_backward(backend):
    op = custom_op("tilewright_tests::derived", gate)

    def loss(x, weight, keep):
        return op(x * 2, weight, keep).square().sum()

    x, weight, keep = arguments()
    loss = torch.compile(loss, backend=backend, fullgraph=True) if backend else loss
    results = loss(x, weight, keep), ((x * 2).tanh() * weight * keep).square().sum()
    assert_close(*(torch.autograd.grad(each, (x, weight)) for each in results))


def arguments():
    x, weight = torch.randn(6, 16, requires_grad=True), torch.randn(16, requires_grad=True)
    return x, weight, torch.arange(6)[:, None] % 3 > 0


@pytest.mark.parametrize("form", ["eager", "static", "dynamic"])
def test_values_and_gradients(op, form):
    def loss(x, weight, keep):
        return op(x * 2, weight, keep).square().sum()

    x, weight, keep = arguments()
    report = Report()
    if form != "eager":
        options = {"strict": True, "report": report}
        loss = torch.compile(loss, backend="tilewright", dynamic=form == "dynamic", options=options)
    results = loss(x, weight, keep), ((x * 2).tanh() * weight * keep).square().sum()
    assert_close(*results)
    assert_close(*(torch.autograd.grad(each, (x, weight)) for each in results))
    assert report.segments == {"eager": 0, "static": 2, "dynamic": 4}[form]


def test_pytorch_accepts_the_registration(op):
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    assert {*torch.library.opcheck(op, arguments(), test_utils=checks).values()} == {"SUCCESS"}


def test_the_shapes_of_results_are_solved_from_those_of_arguments():
    op = custom_op("tilewright_tests::halves", halves)
    first, place = op(torch.empty(9, device="meta"))
    assert (first.shape, place.shape, place.dtype) == ((4,), (), torch.int64)
    assert_close(op(torch.arange(5.0)), (torch.tensor([0.0, 2.0]), torch.tensor(4)))


def test_refusals(op):
    with pytest.raises(tw.ArgumentError, match="library::name"):
        custom_op("gate", gate)
    with pytest.raises(tw.ArgumentError, match="`halves` must take"):
        custom_op("tilewright_tests::other", gate, backward=halves)
    with pytest.raises(tw.ArgumentError, match="argument `weight` must have size 16"):
        op(torch.ones(6, 16), torch.ones(15), arguments()[2])
