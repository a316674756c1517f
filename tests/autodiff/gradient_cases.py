"""For each op, an expression of ours and the same in PyTorch, with the shapes of their operands."""

import math

import torch
import torch.nn.functional as nn

from tilewright import tf

ROW, MATRIX, CUBE = (5,), (4, 5), (3, 4, 6)
IMAGE = (2, 4, 7, 6)
_NO_FLOAT_RESULT = """cmp_eq cmp_ne cmp_lt cmp_le cmp_gt cmp_ge isnan isinf isfinite any all argmax
argmin logical_and logical_or logical_not logical_xor floor_div mod bitwise_and bitwise_or
bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift shape_of rank"""
_NO_FLOAT_OPERAND = "zeros ones full empty arange zeros_like full_like random_bits uniform normal"
_SMOOTH = "neg square exp exp2 expm1 sin cos sigmoid tanh erf"
REASONS = {
    **dict.fromkeys(_NO_FLOAT_RESULT.split(), "its result is an integer or a bool"),
    **dict.fromkeys(_NO_FLOAT_OPERAND.split(), "no float of the program's reaches its result"),
    "local": "it needs a mesh, and test_gradient_programs.py has one",
}


def picks(*shape, among):
    """Positions with repeats, as a function of either library's `arange`."""
    count = math.prod(shape)
    return (
        lambda: tf.reshape((tf.arange(count) * tf.arange(count) + 1) % among, shape),
        lambda: ((torch.arange(count) ** 2 + 1) % among).reshape(shape),
    )


def both(expression, *shapes):
    """For one that reads the same in either library, which it takes first."""
    return (lambda *xs: expression(tf, *xs), lambda *xs: expression(torch, *xs), *shapes)


def indexed(ours, theirs, index, *shapes):
    return (lambda *xs: ours(index[0](), *xs), lambda *xs: theirs(index[1](), *xs), *shapes)


def _unary(name, theirs=None):
    return getattr(tf, name), theirs or getattr(torch, name), MATRIX


def _positive(name):
    return both(lambda t, x: getattr(t, name)(x * x + 0.1), MATRIX)


def _tied(name):
    """On whole numbers, so that the points without a derivative are met."""
    return both(lambda t, x, y: getattr(t, name)(whole(x), whole(y)), MATRIX, ROW)


def whole(x):
    """`x` rounded, with the gradient of `x`."""
    if isinstance(x, torch.Tensor):
        return x.round().detach() + (x - x.detach())
    return tf.round(x) + (x - tf.stop_gradient(x))


def _recurrence(a, x):
    states = [x[:, 0]]
    for t in range(1, x.shape[1]):
        states.append(a[:, t] * states[-1] + x[:, t])
    return torch.stack(states, 1)


def _affine(p, q):
    return p[0] * q[0], p[1] * q[0] + q[1]


def _rope(ids, q, k, cos, sin):
    def turned(x):
        partner = torch.cat([-x[..., 3:], x[..., :3]], -1)
        return x * cos[ids][:, None] + partner * sin[ids][:, None]

    return turned(q) + turned(k)


def _last_stays(at, x, y):
    for row, place in enumerate(at.tolist()):
        x = x.index_copy(0, torch.tensor([place]), y[row : row + 1])
    return x


def _quantized(x):
    groups = x.reshape(3, 4, 2, 3)
    scale = groups.abs().amax(-1) / 127
    return ((groups / scale[..., None]).round().detach() * scale[..., None]).reshape(3, 4, 6)


def _packed(x):
    return nn.pad(x, (0, 1, 0, 2)).reshape(2, 3, 3, 2).permute(0, 2, 1, 3)


def _halves(op):
    return lambda x, y: op(tf.cast(x, "f16"), tf.cast(y, "f16"))


def _on_quarters(shape_a, shape_b, op):
    def ours(x, y):
        return _halves(op)(whole(x), whole(y))

    return ours, lambda x, y: whole(x) @ whole(y), shape_a, shape_b


CASES = {
    **{x: _unary(x) for x in _SMOOTH.split()},
    **{x: _unary(x) for x in ["sign", "ceil", "floor", "round", "trunc"]},
    **{x: _positive(x) for x in ["log", "log2", "log1p", "sqrt", "rsqrt", "reciprocal"]},
    **{
        x: both(lambda t, a, b, x=x: getattr(t, x)(a, b), (4, 1), ROW)
        for x in ["add", "sub", "mul"]
    },
    **{x: _tied(x) for x in ("maximum", "minimum", "max", "min")},
    **{x: both(lambda t, a, x=x: getattr(t, x)(whole(a)), MATRIX) for x in ("abs", "relu")},
    **{x: both(lambda t, a, x=x: getattr(t, x)(whole(a), 1), MATRIX) for x in ("amax", "amin")},
    **{
        x: both(lambda t, a, x=x: getattr(t, x)(a, 1), CUBE)
        for x in ["sum", "mean", "prod", "cumsum"]
    },
    **{x: both(lambda t, a, x=x: getattr(t, x)(a, 1), CUBE) for x in ("softmax", "log_softmax")},
    "div": both(lambda t, x, y: x / (y * y + 1) + y / (x * x + 1), MATRIX, ROW),
    "silu": _unary("silu", nn.silu),
    "softplus": _unary("softplus", nn.softplus),
    "gelu": _unary("gelu", lambda x: nn.gelu(x, approximate="tanh")),
    "gelu, exact": (lambda x: tf.gelu(x, "none"), nn.gelu, MATRIX),
    "pow": both(lambda t, x, y: (x * x + 0.5) ** y + x**3 + (y * y + 1) ** -1.5, MATRIX, ROW),
    "clamp": both(lambda t, x, y: t.clamp(whole(x), whole(y) - 1, whole(y) + 1), MATRIX, ROW),
    "clamp, one bound": both(
        lambda t, x: t.clamp(whole(x), 0) + t.clamp(whole(x), None, 1), MATRIX
    ),
    "where": both(lambda t, x, y: t.where(x > y, x * y, y), MATRIX, ROW),
    "cast": (lambda x: tf.cast(tf.cast(whole(x), "bf16"), "f32") * x, lambda x: whole(x) * x, ROW),
    "bitcast": (lambda x: tf.bitcast(x, "f32") * x, lambda x: x * x, ROW),
    "stop_gradient": (lambda x: tf.stop_gradient(x) * x, lambda x: x.detach() * x, ROW),
    "binary": (lambda x, y: tf.binary(x, y, "mul"), torch.mul, ROW, ROW),
    "unary": (lambda x: tf.unary(x, "exp"), torch.exp, ROW),
    "reduce": (
        lambda x: tf.reduce(whole(x), (0, 2), kind="abs_max"),
        lambda x: whole(x).abs().amax((0, 2), True),
        CUBE,
    ),
    "prod, with zeros": both(lambda t, x: t.prod(whole(x), 1), (12, 3)),
    "scan": (lambda a, x: tf.scan(_affine, (a, x))[1], _recurrence, MATRIX, MATRIX),
    "scan, reversed": (
        lambda x: tf.scan(tf.mul, x, 0, reverse=True),
        lambda x: x.flip(0).cumprod(0).flip(0),
        MATRIX,
    ),
    "scan, of maxima": (lambda x: tf.scan(tf.maximum, x), lambda x: x.cummax(-1)[0], MATRIX),
    "sort": both(lambda t, x: t.sort(x, 1)[0] * x, CUBE),
    "topk": both(lambda t, x: t.topk(x, 2)[0] * t.topk(x, 1)[0], CUBE),
    "matmul": both(lambda t, x, y: x @ y, CUBE, (6, 5)),
    "matmul, broadcast": both(lambda t, x, y: x @ y, (2, 1, 3, 4), (3, 4, 7)),
    "matmul, vectors": both(lambda t, x, y: (x @ y) @ x, MATRIX, ROW),
    "matmul, transposed": (
        lambda x, y: tf.matmul(x, y, a_layout="KM", b_layout="NK"),
        lambda x, y: x.mT @ y.mT,
        CUBE,
        (5, 4),
    ),
    "mma_sm80_16x8x16": _on_quarters((16, 16), (16, 8), tf.mma_sm80_16x8x16),
    "wgmma_sm90_64x128x16": _on_quarters((64, 16), (16, 128), tf.wgmma_sm90_64x128x16),
    "einsum": both(lambda t, x, y: t.einsum("ijk,jj->ki", x, y), CUBE, (4, 4)),
    "rms_norm": (tf.rms_norm, lambda x, w: nn.rms_norm(x, (6,), w, 1e-6), CUBE, (6,)),
    "layer_norm": (
        lambda x, w, b: tf.layer_norm(x, w, b, 1),
        lambda x, w, b: nn.layer_norm(x, (4, 6), w, b),
        *(CUBE, (4, 6), (4, 6)),
    ),
    "rope": indexed(
        lambda ids, q, k, table: sum(tf.rope(q, k, table, table * table, ids)),
        lambda ids, q, k, table: _rope(ids, q, k, table, table * table),
        *(picks(3, among=4), CUBE, CUBE, (4, 6)),
    ),
    "conv2d": (
        lambda x, w, b: tf.conv2d(x, w, b, 2, 1, 1, 2),
        lambda x, w, b: nn.conv2d(x, w, b, 2, 1, 1, 2),
        *(IMAGE, (6, 2, 3, 2), (6,)),
    ),
    "conv": (
        lambda x, w: tf.conv(x, w, dilation=2),
        lambda x, w: nn.conv1d(x, w, dilation=2),
        *(CUBE, (2, 4, 2)),
    ),
    "conv_transpose": (
        lambda x, w: tf.conv_transpose(x, w, None, 2, 1, 1),
        lambda x, w: nn.conv_transpose2d(x, w, None, 2, 1, 1),
        *(IMAGE, (4, 2, 3, 3)),
    ),
    "max_pool": (
        lambda x: tf.max_pool(whole(x), 3, 2, 1),
        lambda x: nn.max_pool2d(whole(x), 3, 2, 1),
        IMAGE,
    ),
    "avg_pool": (lambda x: tf.avg_pool(x, 3, 2, 1), lambda x: nn.avg_pool2d(x, 3, 2, 1), IMAGE),
    "adaptive_avg_pool": (
        lambda x: tf.adaptive_avg_pool(x, (3, 2)),
        lambda x: nn.adaptive_avg_pool2d(x, (3, 2)),
        IMAGE,
    ),
    "adaptive_max_pool": (
        lambda x: tf.adaptive_max_pool(x, (3, 2)),
        lambda x: nn.adaptive_max_pool2d(x, (3, 2)),
        IMAGE,
    ),
    "subscripts": both(lambda t, x: x[1:, ::2][0] * x[0, :2] + x[-1, None, 2, :], CUBE),
    "subscripts, by tensors": indexed(
        *[lambda at, x: x[at, 1:, at] * x[at, :3, 0] + x[0][at][..., ::2]] * 2,
        *(picks(2, 3, among=3), CUBE),
    ),
    "subscripts, one from each row": indexed(
        lambda at, x: tf.log_softmax(x)[tf.arange(4), at] + x[3 - tf.arange(4), at],
        lambda at, x: x.log_softmax(1)[torch.arange(4), at] + x[3 - torch.arange(4), at],
        *(picks(4, among=5), MATRIX),
    ),
    "index_select": indexed(
        lambda at, x: tf.index_select(x, at, 1), lambda at, x: x[:, at], picks(7, among=4), CUBE
    ),
    "index_select, filled": indexed(
        lambda at, x: tf.index_select(x, at, 0, 0.0),
        lambda at, x: nn.pad(x, (0, 0, 0, 3))[at],
        *(picks(7, among=7), MATRIX),
    ),
    "take_along_axis": indexed(
        lambda at, x: tf.take_along_axis(x, at, 1) * tf.take_along_axis(x, at[:, :1], 1),
        lambda at, x: x.take_along_dim(at, 1) * x.take_along_dim(at[:, :1], 1),
        *(picks(3, 5, 2, among=4), (1, 4, 2)),
    ),
    "set_at": indexed(
        lambda at, x, y: tf.set_at(x, at, y), _last_stays, picks(6, among=4), MATRIX, (6, 5)
    ),
    "set_at, by two tensors": indexed(
        lambda at, x, y: tf.set_at(x, (at, at), y),
        lambda at, x, y: _last_stays(at * 6, x.flatten(), y).reshape(MATRIX),
        *(picks(6, among=4), MATRIX, (6,)),
    ),
    "set_at, with steps": (
        lambda x, y: tf.set_at(x, (slice(None), slice(None, None, 2)), y),
        lambda x, y: x.slice_scatter(y.expand(4, 3), 1, step=2),
        *(MATRIX, (3,)),
    ),
    "add_at": indexed(
        lambda at, x, y: tf.add_at(x, (at, at), y),
        lambda at, x, y: x.index_put((at, at), y, accumulate=True),
        *(picks(6, among=3), CUBE, (6, 6)),
    ),
    "index_add": indexed(
        lambda at, x, y: tf.index_add(x, at, y, 1),
        lambda at, x, y: x.index_add(1, at, y),
        *(picks(6, among=4), MATRIX, (4, 6)),
    ),
    "index_copy": indexed(
        lambda at, x, y: tf.index_copy(x, at, y), _last_stays, picks(6, among=4), MATRIX, (6, 5)
    ),
    "slice": (lambda x: tf.slice(x, (1, 0), (9, 2), (1, 3)), lambda x: x[1:, ::3], MATRIX),
    "insert_slice": (
        lambda x, y: tf.insert_slice(x * x, y, (3, 0)),
        lambda x, y: torch.cat([x[:3] ** 2, y[:1]]),
        *(MATRIX, (2, 5)),
    ),
    "cache_update": (
        lambda x, y: tf.cache_update(x, 1, 2, y),
        lambda x, y: x.slice_scatter(y[:, :2], 1, 1, 3),
        *(CUBE, (3, 3, 6)),
    ),
    "reshape": both(lambda t, x: t.reshape(x, (2, 1, 6, 6))[1], CUBE),
    "unsqueeze": both(lambda t, x: t.unsqueeze(x, 1) * x, MATRIX),
    "squeeze": both(lambda t, x: t.squeeze(x, 1), (4, 1, 2)),
    "broadcast_to": both(lambda t, x: t.broadcast_to(x, CUBE), (4, 1)),
    "flip": both(lambda t, x: t.flip(x, (0, 2)) * x, CUBE),
    "split": (lambda x: math.prod(tf.split(x, 2, 3)), lambda x: math.prod(x.chunk(3, 2)), CUBE),
    "transpose": (lambda x: tf.transpose(x, (1, 2, 0)), lambda x: x.permute(1, 2, 0), CUBE),
    "concat": both(lambda t, x, y: t.concat([x, y, x], 1), MATRIX, (4, 2)),
    "stack": both(lambda t, x, y: t.stack([x, y], 1), MATRIX, MATRIX),
    "repeat_interleave": both(lambda t, x: t.repeat_interleave(x, 3, 1), CUBE),
    "reshard": (lambda x: tf.reshard(x, "smem") * x, lambda x: x * x, MATRIX),
    "tuple_get_item": (lambda x: tf.tuple_get_item((x, x * x), 1), lambda x: x * x, ROW),
    "pad": (
        lambda x: tf.pad(x, ((1, 0), (2, 3)), 2),
        lambda x: nn.pad(x, (2, 3, 1, 0), value=2),
        MATRIX,
    ),
    "pack": (lambda x: tf.pack(x, (3, 2)), _packed, MATRIX),
    "unpack": (
        lambda x: tf.unpack(x, MATRIX),
        lambda x: x.permute(0, 2, 1, 3).reshape(6, 6)[:4, :5],
        (2, 3, 3, 2),
    ),
    "quant": (lambda x: tf.dequant(*tf.quant(x, group=3, target_dtype="i8")), _quantized, CUBE),
    "dequant": (
        lambda x, scale, zero: tf.dequant(x, scale, zero, group=2),
        lambda x, *parts: (x - parts[1][:, [0, 0, 1, 1, 2]]) * parts[0][:, [0, 0, 1, 1, 2]],
        *(MATRIX, (4, 3), (4, 3)),
    ),
}
