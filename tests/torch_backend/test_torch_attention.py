"""Each of PyTorch's attention ops is compiled, at sizes that change from call to call."""

import pytest

torch = pytest.importorskip("torch")

from torch.nn.functional import scaled_dot_product_attention as attend  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import tilewright as tw  # noqa: E402
from tilewright.torch import Report  # noqa: E402


def compiled(function, **options):
    options = {"strict": True, **options}
    return torch.compile(function, backend="tilewright", fullgraph=True, options=options)


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_keys_and_values_that_grow(kv_heads):
    def step(q, k, v, mask):
        return attend(q, k, v, mask, enable_gqa=True)

    fast = compiled(step, report=(report := Report()))
    for batch, length in [(2, 5), (3, 6), (2, 70)]:
        q, (k, v) = torch.randn(batch, 4, 1, 8), torch.randn(2, batch, kv_heads, length, 8)
        mask = torch.randn(batch, 1, 1, length)
        assert_close(fast(q, k.clone(), v.clone(), mask), step(q, k, v, mask))
    assert report.graphs == 2


def test_gradients_of_keys_and_values_that_grow():
    fast = compiled(lambda q, k, v: attend(q, k, v, is_causal=True))
    for length in (5, 6):
        operands = [torch.randn(1, 2, length, 8, requires_grad=True) for _ in range(3)]
        grad = torch.randn(1, 2, length, 8)
        expected = torch.autograd.grad(attend(*operands, is_causal=True), operands, grad)
        assert_close(torch.autograd.grad(fast(*operands), operands, grad), expected)


def test_values_of_another_length_than_the_keys_are_an_error():
    fast = compiled(lambda q, k, v: attend(q, k, v))
    q, k, v = (torch.randn(1, 2, length, 8) for length in (1, 7, 5))
    torch._dynamo.mark_dynamic(k, 2)
    torch._dynamo.mark_dynamic(v, 2)
    with pytest.raises(tw.TilewrightError, match="sizes 5 and 7 along axis -2"):
        fast(q, k, v)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_fused_multiply_add_of_an_update_in_place(dtype):
    def update(x, y, z, rate):
        return x.clone().addcmul_(y, z, value=0.5).add_(y, alpha=rate)

    operands = (*torch.randn(3, 4, 9).to(dtype), torch.tensor(0.25))
    tolerance = {"atol": 0.03, "rtol": 0.02} if dtype is torch.bfloat16 else {}
    assert_close(compiled(update)(*operands), update(*operands), **tolerance)
