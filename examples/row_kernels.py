"""Work that is bound by memory, as plain math. Each is one pass over its large tensors, and at
most one small kernel for the sums down its columns. `benchmarks/row_math.py` times them."""

from tilewright import DimVar, Tensor, func, tf

B, T, N, H = (DimVar(name, 1, 1 << 24) for name in "btnh")
Rows, Gain = Tensor[(T, N), "bf16"], Tensor[(N,), "bf16"]
Floats = Tensor[(T, N), "f32"]
Images, Channels = Tensor[(B, H * 8, T, T), "f32"], Tensor[(H * 8, 1, 1), "f32"]
Angles = Tensor[(T, 1, 128), "f32"]


def wide(x):
    return tf.cast(x, "f32")


def narrow(x):
    return tf.cast(x, "bf16")


@func
def rms_norm_backward(dy: Rows, x: Rows, gain: Gain):
    scale = tf.rsqrt(tf.mean(tf.square(wide(x)), 1, True) + 1e-6)
    normed, g = wide(x) * scale, wide(dy) * wide(gain)
    dx = (g - normed * tf.mean(g * normed, 1, True)) * scale
    return narrow(dx), tf.sum(wide(dy) * normed, 0)


@func
def softmax_backward(dy: Rows, y: Rows):
    scaled = wide(dy) * wide(y)
    return narrow(scaled - wide(y) * tf.sum(scaled, 1, True))


@func
def batch_norm_backward(dy: Images, x: Images, gain: Channels):
    axes = (0, 2, 3)
    centred = x - tf.mean(x, axes, True)
    scale = tf.rsqrt(tf.mean(centred * centred, axes, True) + 1e-5)
    normed = centred * scale
    dx = (dy - tf.mean(dy, axes, True) - normed * tf.mean(dy * normed, axes, True)) * scale * gain
    return dx, tf.sum(dy * normed, axes), tf.sum(dy, axes)


@func
def bias_gelu_backward(dy: Rows, x: Rows, bias: Gain):
    z = wide(x) + wide(bias)
    slope = 0.5 + 0.5 * tf.erf(z * 0.70710678) + z * 0.39894228 * tf.exp(-0.5 * z * z)
    dx = wide(dy) * slope
    return narrow(dx), tf.sum(dx, 0)


@func
def swiglu_backward(dy: Rows, both: Tensor[(T, N * 2), "bf16"]):
    gate, up = wide(both[:, :N]), wide(both[:, N:])
    share = tf.sigmoid(gate)
    slope = share * (1 + gate * (1 - share))
    return tf.concat([narrow(wide(dy) * up * slope), narrow(wide(dy) * gate * share)], 1)


@func
def dropout_add_norm(
    x: Rows, keeps: Tensor[(T, N), "bool"], residual: Rows, gain: Gain, bias: Gain
):
    total = narrow(tf.where(keeps, wide(x) * 1.25, 0.0) + wide(residual))
    mean = tf.mean(wide(total), 1, True)
    scale = tf.rsqrt(tf.mean(tf.square(wide(total) - mean), 1, True) + 1e-5)
    return narrow((wide(total) - mean) * scale * wide(gain) + wide(bias)), total, mean, scale


@func
def norm_and_rope(
    q: Tensor[(T, H, 128), "bf16"], gain: Tensor[(128,), "bf16"], cos: Angles, sin: Angles
):
    x = tf.rms_norm(wide(q), wide(gain))
    return narrow(x * cos + tf.concat([-x[:, :, 64:], x[:, :, :64]], 2) * sin)


@func
def group_norm_silu(x: Images, gain: Channels, bias: Channels):
    groups = tf.reshape(x, (B, H, 8 * T * T))
    centred = groups - tf.mean(groups, 2, True)
    normed = centred * tf.rsqrt(tf.mean(centred * centred, 2, True) + 1e-5)
    return tf.silu(tf.reshape(normed, x.shape) * gain + bias)


@func
def adamw(weight: Floats, mean: Floats, power: Floats, gradient: Floats):
    """With `donate=("weight", "mean", "power")`, it works in place."""
    mean = 0.9 * mean + 0.1 * gradient
    power = 0.999 * power + 0.001 * gradient * gradient
    return weight * 0.9999 - 0.001 * mean / (tf.sqrt(power) + 1e-8), mean, power


@func
def loss_and_gradient(logits: Rows, labels: Tensor[(T, 1), "i64"]):
    logs = tf.log_softmax(wide(logits))
    is_label = tf.arange(N) == labels
    loss = -tf.mean(tf.sum(tf.where(is_label, logs, 0.0), 1))
    return loss, narrow(tf.exp(logs) - wide(is_label))


@func
def discounted_sums(rates: Floats, x: Floats):
    return tf.cumsum(tf.exp(-tf.abs(rates)) * x) * rates
