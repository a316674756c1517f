"""Convolution and pooling, and their gradients, against PyTorch's."""

import numpy as np
import pytest
from op_harness import M, N, draw, program, refused, same

import tilewright as tw
from tilewright import tf

torch = pytest.importorskip("torch")
F, aten = torch.nn.functional, torch.ops.aten


def padded(x, *widths, value=0.0):
    return F.pad(x, [width for pair in widths[::-1] for width in pair], value=value)


LAYERS = {
    "one axis": (
        lambda x, w: tf.conv(x[:, :, 0], w[:, :, 0], w[:, 0, 0, 0], 2, ((2, 1),)),
        lambda x, w: F.conv1d(padded(x[:, :, 0], (2, 1)), w[:, :, 0], w[:, 0, 0, 0], 2),
    ),
    "three axes": (
        lambda x, w: tf.conv(x[:, None], w[:2, None, :2], None, (2, 1, 2), ((0, 1), 1, 0)),
        lambda x, w: F.conv3d(
            padded(x[:, None], (0, 1), (1, 1), (0, 0)), w[:2, None, :2], None, (2, 1, 2)
        ),
    ),
    "transposed": (
        lambda x, w: tf.conv_transpose(x, w[:, :3], w[0, :, 0, 0], (2, 3), (1, 0), (1, 2), 2),
        lambda x, w: F.conv_transpose2d(x, w[:, :3], w[0, :, 0, 0], (2, 3), (1, 0), (1, 2), 2),
    ),
    "maxima": (
        lambda x, w: tf.max_pool(x, (3, 2), 2, 1, (1, 2), True),
        lambda x, w: F.max_pool2d(x, (3, 2), 2, 1, (1, 2), True),
    ),
    "their positions": (
        lambda x, w: tf.max_pool(tf.floor(x), 3, 2, 1, return_indices=True)[1],
        lambda x, w: F.max_pool2d(x.floor(), 3, 2, 1, return_indices=True)[1],
    ),
    "means": (
        lambda x, w: tf.avg_pool(x, 3, 2, 1, True) + 2 * tf.avg_pool(x, 3, 2, 1, True, False),
        lambda x, w: F.avg_pool2d(x, 3, 2, 1, True) + 2 * F.avg_pool2d(x, 3, 2, 1, True, False),
    ),
    "adaptive": (
        lambda x, w: tf.adaptive_avg_pool(x, (4, 3)) + 2 * tf.adaptive_max_pool(x, (1, 3)),
        lambda x, w: F.adaptive_avg_pool2d(x, (4, 3)) + 2 * F.adaptive_max_pool2d(x, (1, 3)),
    ),
}


def test_layers_at_open_sizes(backend):
    w = draw("f32", 6, 6, 3, 3)
    ours = [pair[0] for pair in LAYERS.values()]
    specs = ((M, 6, 6, N), "f32"), (w.shape, "f32")
    f = backend(program(lambda x, w: tuple(layer(x, w) for layer in ours), *specs))
    for x in (draw("f32", 1, 6, 6, 3), draw("f32", 2, 6, 6, 20)):
        for (name, (_, theirs)), result in zip(LAYERS.items(), f(x, w), strict=True):
            same(result, theirs(*(torch.from_numpy(y).double() for y in (x, w))), 1e-5, name)


def test_the_position_of_a_maximum_among_nans_and_infinities(backend):
    x = np.float32([[[-np.inf, -np.inf, -np.inf, np.nan, 1, np.nan, 2, 2]]])
    f = backend(program(lambda x: tf.max_pool(x, 3, 1, 1, return_indices=True), (x.shape, "f32")))
    expected = F.max_pool1d(torch.from_numpy(x), 3, 1, 1, return_indices=True)
    for result, theirs in zip(f(x), expected, strict=True):
        same(result, theirs)


def conv_gradients(x, w, stride, padding, dilation, transposed, groups):
    options = (stride, padding, dilation, transposed, [0] * len(stride), groups)
    y = aten.convolution(x, w, None, *options).sin()
    return aten.convolution_backward(y, x, w, [y.shape[1]], *options, [True] * 3)


class Gradients(torch.nn.Module):
    def forward(self, x, w):
        window = ([3, 2], [2, 2], [1, 0])
        peak, places = aten.max_pool2d_with_indices(x.floor(), *window, [1, 1], True)
        means = F.avg_pool2d(x, *window, True, False)
        return (
            *conv_gradients(x, w[:, :3], [2, 1], [1, 0], [1, 2], False, 2),
            *conv_gradients(x[:, :, 0], w[:, :1, 0], [3], [1], [2], True, 6)[:2],
            aten.max_pool2d_with_indices_backward(peak + means, x, *window, [1, 1], True, places),
            aten.avg_pool2d_backward(means, x, *window, True, False, None),
            aten._adaptive_avg_pool2d_backward(means, x),
        )


def test_gradients(backend):
    given = [torch.from_numpy(draw("f32", *shape)) for shape in ((2, 6, 6, 9), (6, 6, 3, 3))]
    results = backend(tw.from_torch(Gradients(), tuple(given)))(*given)
    for at, (result, theirs) in enumerate(zip(results, Gradients()(*given), strict=True)):
        same(result, theirs, 1e-4, str(at))


@pytest.mark.parametrize(
    ("message", "body"),
    [
        ("cannot take shapes", lambda x: tf.conv(x, x[0])),
        ("cannot take shapes", lambda x: tf.conv2d(x[0], x[0])),
        ("cannot take shapes", lambda x: tf.conv_transpose(x, x)),
        ("`padding` cannot be", lambda x: tf.conv(x, x, padding=(1, 1, 1))),
        ("not a size", lambda x: tf.conv(x, x, padding=((1, -1), 0))),
        ("cannot be pooled", lambda x: tf.max_pool(x[0, 0], 2)),
        ("`kernel` cannot be", lambda x: tf.avg_pool(x, (2, 0))),
        ("`output_size` cannot be", lambda x: tf.adaptive_avg_pool(x, 0)),
    ],
)
def test_refusals(message, body):
    refused(message, body, ((1, 2, 3, 4), "f32"))
