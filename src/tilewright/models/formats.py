"""The block formats of GGUF files, as plain math on their bytes.

Each function takes `u8` rows as a file holds them, with any leading axes, and gives their `f32`
values. A matmul that reads the result decodes it in registers, so it is never written out.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright.frontend import tf


def _blocks(raw: Any, size: int) -> Any:
    """The last axis cut into runs of `size`."""
    return tf.reshape(raw, (*raw.shape[:-1], raw.shape[-1] // size, size))


def _merged(x: Any) -> Any:
    """The last two axes as one."""
    return tf.reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))


def _as(raw: Any, dtype: str) -> Any:
    return tf.cast(tf.bitcast(raw, dtype), "f32")


def _fields(raw: Any, bits: int, run: int) -> Any:
    """Each `run` bytes give the lowest field of each of them, then the next, and so on."""
    shifts = tf.cast(tf.arange(8 // bits) * bits, "u8")[:, None]
    return _merged(_merged((_blocks(raw, run)[..., None, :] >> shifts) & (1 << bits) - 1))


def f16(raw: Any) -> Any:
    return _as(raw, "f16")


def bf16(raw: Any) -> Any:
    return _as(raw, "bf16")


def q8_0(raw: Any) -> Any:
    """A scale, and 32 signed bytes."""
    block = _blocks(raw, 34)
    return _merged(_as(block[..., 2:], "i8") * f16(block[..., :2]))


def q4_0(raw: Any) -> Any:
    """A scale, and 32 nibbles that count from -8."""
    block = _blocks(raw, 18)
    return _merged((tf.cast(_fields(block[..., 2:], 4, 16), "f32") - 8) * f16(block[..., :2]))


def q4_1(raw: Any) -> Any:
    """A scale, a minimum, and 32 nibbles."""
    block = _blocks(raw, 20)
    codes = tf.cast(_fields(block[..., 4:], 4, 16), "f32")
    return _merged(codes * f16(block[..., :2]) + f16(block[..., 2:4]))


def _five_bits(raw: Any) -> Any:
    return tf.cast(_fields(raw[..., 4:], 4, 16) | _fields(raw[..., :4], 1, 1) << 4, "f32")


def q5_0(raw: Any) -> Any:
    """A scale, and 32 codes of 1 + 4 bits that count from -16."""
    block = _blocks(raw, 22)
    return _merged((_five_bits(block[..., 2:]) - 16) * f16(block[..., :2]))


def q5_1(raw: Any) -> Any:
    """A scale, a minimum, and 32 codes of 1 + 4 bits."""
    block = _blocks(raw, 24)
    return _merged(_five_bits(block[..., 4:]) * f16(block[..., :2]) + f16(block[..., 2:4]))


def _eight_groups(block: Any, codes: Any) -> Any:
    """Each group of 32 has a scale and a minimum of 6 bits, and the block a scale for each kind."""
    first, second, rest = block[..., 4:8], block[..., 8:12], block[..., 12:16]
    scales = tf.concat((first & 63, rest & 15 | first >> 6 << 4), -1)
    minima = tf.concat((second & 63, rest >> 4 | second >> 6 << 4), -1)
    scale = f16(block[..., :2]) * tf.cast(scales, "f32")
    least = f16(block[..., 2:4]) * tf.cast(minima, "f32")
    groups = tf.cast(_blocks(codes, 32), "f32")
    return _merged(_merged(groups * scale[..., None] - least[..., None]))


def q4_k(raw: Any) -> Any:
    block = _blocks(raw, 144)
    return _eight_groups(block, _fields(block[..., 16:], 4, 32))


def q5_k(raw: Any) -> Any:
    block = _blocks(raw, 176)
    codes = _fields(block[..., 48:], 4, 32) | _fields(block[..., 16:48], 1, 32) << 4
    return _eight_groups(block, codes)


def q6_k(raw: Any) -> Any:
    """16 groups of 16 codes of 4 + 2 bits, that count from -32. Each has a scale of 8 bits."""
    block = _blocks(raw, 210)
    codes = _fields(block[..., :128], 4, 64) | _fields(block[..., 128:192], 2, 32) << 4
    scale = f16(block[..., 208:]) * _as(block[..., 192:208], "i8")
    return _merged(_merged((tf.cast(_blocks(codes, 16), "f32") - 32) * scale[..., None]))


def _encoded(scales: Any, codes: Any) -> Any:
    return _merged(tf.concat((tf.bitcast(scales, "u8"), codes), -1))


def to_q8_0(weight: Any) -> Any:
    """The bytes of the nearest `q8_0`."""
    codes, scales = tf.quant(_blocks(weight, 32), group=32, target_dtype="i8", scale_dtype="f16")
    return _encoded(scales, tf.bitcast(codes, "u8"))


def to_q4_0(weight: Any) -> Any:
    """The bytes of a `q4_0` in which the largest magnitude of each block has the code for -8."""
    block = tf.cast(_blocks(weight, 32), "f32")
    low, high = tf.amin(block, -1, True), tf.amax(block, -1, True)
    scales = tf.cast(tf.where(high > -low, high, low) / -8, "f16")
    steps = tf.round(block / tf.where(scales == 0, 1.0, tf.cast(scales, "f32")))
    codes = tf.cast(tf.clamp(steps + 8, 0, 15), "u8")
    return _encoded(scales, codes[..., :16] | codes[..., 16:] << 4)


def rounded(x: Any) -> Any:
    """Activations rounded to 8 bits, with a scale for each 32. Their matmul with any of the
    quantized formats runs on the integer units."""
    codes, scales = tf.quant(x, group=32, target_dtype="i8")
    return tf.dequant(codes, scales)


class Format(NamedTuple):
    elements: int
    bytes: int
    """Of one block."""
    decode: Callable[[Any], Any]
    encode: Callable[[Any], Any] | None = None

    def row_bytes(self, length: int) -> int:
        return length // self.elements * self.bytes


FORMATS = {
    "F16": Format(1, 2, f16),
    "BF16": Format(1, 2, bf16),
    "Q8_0": Format(32, 34, q8_0, to_q8_0),
    "Q4_0": Format(32, 18, q4_0, to_q4_0),
    "Q4_1": Format(32, 20, q4_1),
    "Q5_0": Format(32, 22, q5_0),
    "Q5_1": Format(32, 24, q5_1),
    "Q4_K": Format(256, 144, q4_k),
    "Q5_K": Format(256, 176, q5_k),
    "Q6_K": Format(256, 210, q6_k),
}
"""By their names in GGUF."""
