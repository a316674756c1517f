"""The programs of examples/row_kernels.py, against the same math in PyTorch.

The tables are those of plain_math.py. Where PyTorch has one op for a program, eager runs that.
"""

import functools

import torch
from plain_math import BF16, Case, main, normal, two_and_a_gain
from torch.nn import functional

aten = torch.ops.aten


def rms_norm_backward(dy, x, gain):
    dy, x = dy.float(), x.float()
    scale = torch.rsqrt(x.square().mean(1, True) + 1e-6)
    normed, g = x * scale, dy * gain
    return ((g - normed * (g * normed).mean(1, True)) * scale).bfloat16(), (dy * normed).sum(0)


def softmax_backward(dy, y):
    return aten._softmax_backward_data(dy, y, 1, BF16)


def batch_norm_backward(dy, x, gain):
    variance, mean = torch.var_mean(x, (0, 2, 3), correction=0)
    saved = mean, torch.rsqrt(variance + 1e-5)
    return aten.native_batch_norm_backward(
        dy, x, gain.view(-1), None, None, *saved, True, 1e-5, [True] * 3
    )


def bias_gelu_backward(dy, x, bias):
    dx = aten.gelu_backward(dy.float(), x.float() + bias)
    return dx.bfloat16(), dx.sum(0)


def swiglu_backward(dy, both):
    gate, up = both.chunk(2, 1)
    return torch.cat([aten.silu_backward(dy * up, gate), dy * functional.silu(gate)], 1)


def dropout_add_norm(x, keeps, residual, gain, bias):
    total = (torch.where(keeps, x.float() * 1.25, 0.0) + residual).bfloat16()
    y, mean, scale = aten.native_layer_norm(total, gain.shape, gain.float(), bias.float(), 1e-5)
    return y, total, mean, scale


def norm_and_rope(q, gain, cos, sin):
    x = functional.rms_norm(q.float(), gain.shape, gain.float(), 1e-6)
    return (x * cos + torch.cat([-x[..., 64:], x[..., :64]], 2) * sin).bfloat16()


def group_norm_silu(x, gain, bias):
    return functional.silu(functional.group_norm(x, x.shape[1] // 8, gain.view(-1), bias.view(-1)))


def adamw(weight, mean, power, gradient):
    mean = 0.9 * mean + 0.1 * gradient
    power = 0.999 * power + 0.001 * gradient * gradient
    return weight * 0.9999 - 0.001 * mean / (power.sqrt() + 1e-8), mean, power


def loss_and_gradient(logits, labels):
    logs = logits.float().log_softmax(1)
    is_label = torch.arange(logs.shape[1]) == labels
    return functional.nll_loss(logs, labels[:, 0]), (logs.exp() - is_label.float()).bfloat16()


def discounted_sums(rates, x):
    return ((-rates.abs()).exp() * x).cumsum(1) * rates


def images(count):
    return [torch.randn(16, 128, 56, 56) for _ in range(count)]


def dropped():
    x, residual, gain = two_and_a_gain()
    return x, torch.rand(x.shape) < 0.8, residual, gain, normal(BF16, len(gain))


def heads():
    angles = torch.randn(2048, 1, 128)
    return normal(BF16, 2048, 32, 128), normal(BF16, 128), angles.cos(), angles.sin()


_ROWS, _IMAGES = {"t": 16384, "n": 4096}, {"b": 64, "h": 32, "t": 56}
case = functools.partial(Case, file="row_kernels.py")
CASES = [
    case(rms_norm_backward, two_and_a_gain, _ROWS),
    case(softmax_backward, lambda: two_and_a_gain()[:2], _ROWS),
    case(batch_norm_backward, lambda: (*images(2), torch.randn(128, 1, 1)), _IMAGES),
    case(bias_gelu_backward, two_and_a_gain, _ROWS),
    case(swiglu_backward, lambda: (normal(BF16, 1024, 4096), normal(BF16, 1024, 8192)), _ROWS),
    case(dropout_add_norm, dropped, _ROWS),
    case(norm_and_rope, heads, {"t": 16384, "h": 32}),
    case(group_norm_silu, lambda: (*images(1), *torch.randn(2, 128, 1, 1)), _IMAGES),
    case(adamw, lambda: (*torch.rand(4, 1024, 4096),), _ROWS),
    case(
        loss_and_gradient,
        lambda: (normal(BF16, 256, 32000), torch.randint(32000, (256, 1))),
        {"t": 4096, "n": 128256},
    ),
    case(discounted_sums, lambda: (*torch.randn(2, 1024, 4096),), _ROWS),
]

if __name__ == "__main__":
    main(CASES, __doc__)
