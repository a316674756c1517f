"""With `freeze`, a call uses the weights as they are, however they were written."""

import tracemalloc

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import tilewright as tw  # noqa: E402
from tilewright.torch import runner  # noqa: E402
from tilewright.torch.frozen import Snapshot  # noqa: E402

LARGE = 200
"""A square weight of this size is only sampled."""


@pytest.fixture
def bindings(monkeypatch):
    """The names of the weights that each build binds. Builds are interpreted, to be quick."""
    bound = []

    def compile(program, weights, **_):
        bound.append([*weights])
        return tw.interpret(program, weights=weights)

    monkeypatch.setattr(runner, "compile", compile)
    return bound


def checker(model, x):
    fast = torch.compile(model, backend="tilewright", options={"freeze": True})

    @torch.no_grad()
    def check():
        assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4)

    check()
    return check


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad])
def test_a_fused_optimizer_that_moves_one_element(optimizer, bindings):
    model = nn.Linear(LARGE, LARGE)
    check = checker(model, torch.randn(3, LARGE))
    model.weight.grad = torch.zeros(LARGE, LARGE)
    model.weight.grad[3, 70] = 1
    optimizer(model.parameters(), lr=0.5, weight_decay=0, fused=True).step()
    check()
    check()
    assert len(bindings) == 2


def test_batch_norm_in_train_mode():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4)).eval()
    x = torch.randn(2, 2, 6, 6)
    check = checker(model, x)
    model.train()(x + 3)
    model.eval()
    check()


@pytest.mark.parametrize("size", [8, LARGE])
def test_writes_that_pytorch_does_not_count(size, bindings):
    model = nn.Linear(size, size + 5)
    array = model.weight.detach().numpy()
    check = checker(model, torch.randn(3, size))
    model.weight.data.mul_(2)
    check()
    model.weight.data[size + 2] = 0
    check()
    array[:, 6] += 1
    check()
    model.bias.data[4] = 9
    check()
    check()
    assert len(bindings) == 5


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.int64])
def test_each_byte_of_a_small_weight_and_each_row_and_column_of_a_large_one_is_watched(dtype):
    weights = [torch.zeros(67, dtype=dtype), torch.zeros(300, 250, dtype=dtype).T]
    snapshot = Snapshot(weights)
    small, large = (weight.data for weight in weights)
    for part in (*small.view(torch.uint8), *large, *large.T):
        part.fill_(1)
        assert not snapshot.matches(weights)
        part.zero_()
    assert snapshot.matches(weights)


def test_one_element_of_an_inference_tensor(bindings):
    with torch.inference_mode():
        model = nn.Linear(64, 64).bfloat16()
        model.bias.zero_()
        check = checker(model, torch.eye(64, dtype=torch.bfloat16))
        model.weight[5, 9] = 4
        check()


@pytest.mark.parametrize(("tokens", "bound"), [([17, 2], 1), ([17], 0)])
def test_what_would_not_be_packed_is_read_where_it_lies(tokens, bound, bindings):
    model = nn.Sequential(nn.Embedding(4000, 8), nn.Linear(8, 8, bias=False))
    check = checker(model, torch.tensor(tokens))
    model[0].weight.data[17, 3] = 5
    check()
    assert [*map(len, bindings)] == [bound]


def test_a_misaligned_table_is_bound_and_sampled_with_no_copy(bindings):
    model = nn.Embedding(1000, 1000)
    mapped = torch.frombuffer(bytearray(4_000_001), dtype=torch.float32, offset=1)
    model.weight = nn.Parameter(mapped.view(1000, 1000).copy_(model.weight.data))
    check = checker(model, torch.tensor([17]))
    tracemalloc.start()
    Snapshot([model.weight])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100_000
    model.weight.data[17] = 5
    check()
    assert [*map(len, bindings)] == [1, 1]


def test_a_bound_weight_can_be_resized_and_filled_again(bindings):
    model = nn.Linear(8, 8)
    check = checker(model, torch.randn(3, 8))
    model.weight.untyped_storage().resize_(0)
    model.weight.untyped_storage().resize_(8 * 8 * 4)
    model.weight.data.normal_()
    check()
