"""Each of PyTorch's attention ops is compiled, at sizes that change from call to call."""

import math

import pytest

torch = pytest.importorskip("torch")

from torch._subclasses.fake_tensor import FakeTensorMode  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.nn.functional import scaled_dot_product_attention as attend  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import tilewright as tw  # noqa: E402
from tilewright.torch import Report  # noqa: E402
from tilewright.torch.backend import compile_graph  # noqa: E402

aten = torch.ops.aten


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


def flash(q, k, v, bias, is_causal):
    return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal, scale=0.3)[:2]


def efficient(q, k, v, bias, is_causal):
    op = aten._scaled_dot_product_efficient_attention
    return op(q, k, v, bias, True, 0.0, is_causal, scale=0.3)[:2]


def cudnn(q, k, v, bias, is_causal):
    op = aten._scaled_dot_product_cudnn_attention
    return op(q, k, v, bias, True, 0.0, is_causal, scale=0.3)[:2]


def by_hand(kernel, q, k, v, bias, is_causal):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * 0.3 + (0 if bias is None else bias)
    if is_causal:
        diagonal = k.shape[2] - q.shape[2] if kernel is flash else 0
        scores = scores.masked_fill(torch.ones_like(scores).tril(diagonal) == 0, -math.inf)
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


@pytest.mark.parametrize(
    ("kernel", "kv_heads", "has_bias", "is_causal", "dynamic"),
    [
        (flash, 2, False, True, False),
        (flash, 4, False, True, True),
        (efficient, 4, True, False, False),
        (efficient, 4, False, True, True),
        (cudnn, 2, True, True, False),
    ],
)
def test_the_kernels_of_cuda_with_their_backward(kernel, kv_heads, has_bias, is_causal, dynamic):
    """Tracing runs no kernel, so the graphs of these ops can be made of tensors on the CPU."""
    fast = compiled(kernel)
    for rows, keys in [(5, 7), (37, 41)][: 1 + dynamic]:
        q, k, v = (torch.randn(2, *n, 8) for n in [(4, rows), (kv_heads, keys), (kv_heads, keys)])
        bias = torch.randn(2, 4, rows, keys) if has_bias else None
        learned = [q, k, v] + [bias] * (has_bias and kernel is efficient)
        for x in learned:
            x.requires_grad_()
            torch._dynamo.maybe_mark_dynamic(x, [2] * dynamic)
        result, log_total = fast(q, k, v, bias, is_causal)
        expected, expected_log = by_hand(kernel, q, k, v, bias, is_causal)
        assert_close(result, expected)
        assert_close(log_total[:, :, :rows].reshape(2, 4, rows), expected_log)
        grad = torch.randn_like(result)
        assert_close(*(torch.autograd.grad(x, learned, grad) for x in (result, expected)))


@pytest.mark.parametrize("options", [{}, {"target": "nvidia.a100_sxm", "simulate": True}])
def test_flash_attention_gives_zeros_to_the_rows_above_its_diagonal(options, request):
    if options:
        request.getfixturevalue("nvrtc")
    q, k, v = (torch.randn(1, 2, length, 16).half() for length in (7, 4, 4))
    result, log_total = compiled(flash, **options)(q, k, v, None, True)
    expected, _ = by_hand(flash, q.float(), k.float(), v.float(), None, True)
    assert_close(result, expected.nan_to_num().half(), atol=2e-3, rtol=2e-3)
    assert log_total[:, :, :3].isposinf().all() and log_total[:, :, 3:].isfinite().all()


@pytest.mark.parametrize("kernel", [flash, efficient, cudnn])
def test_nothing_is_left_to_pytorch_for_tensors_on_a_gpu(kernel):
    with FakeTensorMode():
        q = torch.empty(1, 2, 64, 16, dtype=torch.float16, device="cuda")
        graph = make_fx(lambda q, k, v: kernel(q, k, v, None, True))(q, q.clone(), q.clone())
    compile_graph(graph, {"strict": True, "report": (report := Report())}, set())
    assert report.flops == 4 * 2 * 64 * 64 * 16 and report.share == 1
