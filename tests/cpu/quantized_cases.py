"""Spellings of quantized weights. Each has the arrays that it decodes, and its values by NumPy."""

from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tilewright import tf

N, K = 43, 512
rng = np.random.default_rng(0)


class Case(NamedTuple):
    decode: Callable
    """From three tensors, of which it may ignore some, to the (N, K) weight."""
    arrays: tuple
    values: np.ndarray


def case(decode, values, *arrays):
    padded = (*arrays, *[np.zeros(1, np.float32)] * (3 - len(arrays)))
    return Case(decode, tuple(map(np.ascontiguousarray, padded)), values.astype(np.float64))


def codes(bits, shape=(N, K)):
    return rng.integers(0, 1 << bits, shape)


def scales(group, dtype=np.float16):
    return rng.uniform(0.5, 2, (N, K // group)).astype(dtype)


def each(factor):
    return np.repeat(factor.astype(np.float64), K // factor.shape[1], 1)


def bit_stream(values, bits, dtype=np.uint8):
    """Each row's codes one after another, lowest bit first."""
    planes = (values[..., None] >> np.arange(bits) & 1).reshape(len(values), -1)
    return np.packbits(np.ascontiguousarray(planes, np.uint8), 1, "little").view(dtype)


def wide(x):
    return tf.cast(x, "f32")


def by_groups(q, scale):
    groups = tf.reshape(q, (N, scale.shape[1], -1))
    return tf.reshape(groups * wide(scale)[:, :, None], (N, K))


def shifts(count, bits, dtype):
    return tf.cast(tf.arange(count) * bits, dtype)


def stacked(w, scale, _):
    return by_groups(wide(tf.stack((w & 15, w >> 4), 2)) - 8, scale)


def divided(w, scale, _):
    return by_groups((wide(tf.stack((w % 16, w // 16), 2)) - 7.5) / 4, scale)


def halves_of_groups(w, scale, low):
    w = tf.reshape(w, (N, -1, 32))
    q = wide(tf.concat((w & 15, w >> 4), 2))
    return by_groups(q, scale) + tf.repeat_interleave(wide(low), 64, 1)


def halves_of_rows(w, scale, _):
    return by_groups(wide(tf.concat((w << 4 >> 4, w >> 4), 1)), scale)


def gptq(w, scale, zeros):
    q = tf.reshape(w[:, None, :] >> shifts(8, 4, "i32")[:, None] & 15, (-1, 128, N))
    centred = wide(q - tf.cast(zeros & 15, "i32")[:, None, :] - 1)
    return tf.reshape(centred * wide(scale)[:, None, :], (K, N)).T


def awq(w, scale, zeros):
    at = tf.arange(8)
    order = tf.cast((at // 2 + at % 2 * 4) * 4, "i32")
    q = tf.reshape(w[:, :, None] >> order & 15, (-1, 128, 48))
    zero = tf.reshape(zeros[:, :, None] >> order & 15, (-1, 1, 48))
    return tf.reshape(wide(q - zero)[:, :, :N] * wide(scale)[:, None, :], (K, N)).T


def looked_up(w, scale, table):
    return by_groups(table[tf.cast(tf.stack((w >> 4, w & 15), 2), "i32")], scale)


def two_bits(w, scale, _):
    return by_groups(wide(w[:, :, None] >> shifts(4, 2, "u8") & 3) - 1, scale)


def three_bits(w, scale, _):
    w = tf.cast(tf.reshape(w, (N, -1, 3)), "i32")
    word = w[:, :, :1] | w[:, :, 1:2] << 8 | w[:, :, 2:] << 16
    return by_groups(wide(word >> shifts(8, 3, "i32") & 7) - 4, scale)


def five_bits(w, scale, high):
    low = tf.reshape(tf.cast(tf.bitcast(w, "u4"), "u8"), (N, K))
    top = tf.reshape(high[:, :, None] >> shifts(8, 1, "u8") & 1, (N, K))
    return by_groups(wide(low + top * 16) - 16, scale)


def scales_of_scales(w, scale, outer):
    both = wide(scale) * tf.repeat_interleave(wide(outer), 8, 1)
    return tf.dequant(tf.bitcast(w, "i4"), both)


def with_zero_points(w, scale, zeros):
    return tf.dequant(w, scale, zeros)


def mxfp4(w, scale, _):
    return tf.dequant(tf.bitcast(w, "f4e2m1"), scale)


def rounded_to_bf16(w, scale, _):
    return wide(tf.cast(tf.dequant(tf.bitcast(w, "i4"), scale), "bf16"))


def per_column(w, scale, _):
    return -wide(tf.bitcast(w, "i4")) * scale


def _cases():
    q, signed, s32, s64, s128 = codes(4), codes(4) - 8, scales(32), scales(64), scales(128)
    nibbles, pairs = bit_stream(q, 4), bit_stream(signed, 4)
    yield case(stacked, (q - 8) * each(s128), nibbles, s128)
    yield case(divided, (q - 7.5) / 4 * each(s32), nibbles, s32)
    groups, low = q.reshape(N, -1, 2, 32), scales(64)
    w = (groups[:, :, 0] | groups[:, :, 1] << 4).astype(np.uint8).reshape(N, -1)
    yield case(halves_of_groups, q * each(s64) + each(low), w, s64, low)
    w = (signed[:, : K // 2] & 15 | signed[:, K // 2 :] << 4).astype(np.int8)
    yield case(halves_of_rows, signed * each(s128), w, s128)
    zeros = codes(4, s128.shape).astype(np.uint8)
    w = bit_stream(q, 4, np.int32).T
    yield case(gptq, (q - each(zeros) - 1) * each(s128), w, s128.T, zeros.T)

    def across(values):
        columns = np.pad(values.T, ((0, 0), (0, 48 - N))).reshape(-1, 6, 8)
        return bit_stream(columns[..., [0, 2, 4, 6, 1, 3, 5, 7]].reshape(-1, 48), 4, np.int32)

    yield case(awq, (q - each(zeros)) * each(s128), across(q), s128.T, across(zeros))
    table = rng.standard_normal(16).astype(np.float32)
    yield case(looked_up, table[q] * each(s64), nibbles << 4 | nibbles >> 4, s64, table)
    two, three, five = codes(2), codes(3), codes(5)
    yield case(two_bits, (two - 1) * each(s64), bit_stream(two, 2), s64)
    yield case(three_bits, (three - 4) * each(s32), bit_stream(three, 3), s32)
    planes = bit_stream(five, 4), bit_stream(five >> 4, 1)
    yield case(five_bits, (five - 16) * each(s32), planes[0], s32, planes[1])
    inner, outer = codes(8, (N, K // 16)).astype(np.uint8), scales(128, np.float32)
    yield case(scales_of_scales, signed * each(inner) * each(outer), pairs, inner, outer)
    w, zeros = codes(8).astype(np.uint8), codes(8, s32.shape).astype(np.uint8)
    yield case(with_zero_points, (w - each(zeros)) * each(s32), w, s32, zeros)
    powers = (2.0 ** rng.integers(-3, 3, s32.shape)).astype(ml_dtypes.float8_e8m0fnu)
    floats = q.astype(np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float64)
    yield case(mxfp4, floats * each(powers), nibbles, powers)
    exact = (signed * each(s64)).astype(np.float32)
    yield case(rounded_to_bf16, exact.astype(ml_dtypes.bfloat16), pairs, s64)
    column = scales(K, np.float32)
    yield case(per_column, -signed * each(column), pairs, column)


CASES = {case.decode.__name__: case for case in _cases()}
