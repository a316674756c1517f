"""Products with quantized operands. Weights are (n, k), as in a linear layer."""

import functools
import math
from typing import Any

from tilewright.errors import ArgumentError, one_of
from tilewright.frontend import ConstTensor, DimVar, Mesh, Tensor, ceildiv, func, tf, tile
from tilewright.kernels.attention import _ENOUGH_BLOCKS

M = DimVar("m", 1, 1 << 16)
_FORMATS = {"i4": ("i4",), "u4": ("u4",), "mxfp4": ("f4e2m1", "f8e8m0", 32)}
_FORMATS["nvfp4"] = ("f4e2m1", "fp8e4m3", 16)
_LEAST_SPLIT = 2560
"""Sums of 16 rows over a shorter part of k would add a tenth to the bytes of its weights."""


def _product(code: str, group: int, tiles: tuple[int, ...], splits: int = 1, lanes: int = 1) -> Any:
    """The weights are the left operand, which tensor cores take from registers. k is cut among
    `splits` blocks, and among `lanes` groups of warps in each."""
    height, width, depth = tiles
    groups = max(1, depth // group)

    @func
    def cut(x):
        return tf.transpose(tf.reshape(x, (x.shape[0], splits * lanes, -1)), (1, 0, 2))

    @func
    def product(x, w, scales, zeros, overall):
        n, stretch = w.shape[0], x.shape[1] // (splits * lanes)
        grid = (ceildiv(M, width), ceildiv(n, height), splits)
        sums = tf.empty(Tensor[(splits, M, n), "f32" if splits > 1 else x.dtype])
        with Mesh(("cta",), grid, ("token", "row", "split")) as g:
            top, side = g.row * height, g.token * width
            own, rows = slice(g.split * lanes, g.split * lanes + lanes), slice(top, top + height)
            total = tf.zeros(Tensor[(lanes, height, width), "f32", "rmem"])
            for k in tile(stretch, depth):
                at = own, rows, slice(k // group, k // group + groups)
                q = tf.bitcast(cut(w)[own, rows, k // 2 : k // 2 + depth // 2], code)
                zero = None if zeros is None else cut(zeros)[at]
                left = tf.dequant(q, cut(scales)[at], zero, min(group, depth), x.dtype)
                right = tf.reshard(cut(x)[own, side : side + width, k], "smem")
                total += tf.matmul(left, right, b_layout="NK", out_dtype="f32")
            y = tf.cast(tf.transpose(tf.sum(total, 0)) * overall, sums.dtype)
            sums = tf.insert_slice(sums, y[None], (g.split, side, top))
        return tf.cast(tf.sum(sums, 0), x.dtype)

    return product


def _by_rows(n: int, k: int, code: str, group: int) -> Any:
    """Tiles for each number of rows. With few, they are cut until they fill the chip."""
    product, parts = functools.partial(_product, code, group), math.gcd(k // group, 16)
    wanted = min(parts, next((s for s in (1, 2) if n * s >= 128 * _ENOUGH_BLOCKS), 4))
    splits = max(s for s in (1, 2, wanted) if s == 1 or s <= min(wanted, k // _LEAST_SPLIT))
    height = next((h for h in (128, 64) if n * splits >= h * _ENOUGH_BLOCKS), 32)
    decode = product((height, 16, 256), splits, min(128 // height, parts // splits))
    few, some = product((128, 64, 128), wanted), product((128, 64, 128))
    prefill = product((128, 256, 64))

    @func
    def by_rows(x, w, scales, zeros, overall):
        if M <= 16:
            return decode(x, w, scales, zeros, overall)
        if M <= 64:
            return few(x, w, scales, zeros, overall)
        if M <= 512:
            return some(x, w, scales, zeros, overall)
        return prefill(x, w, scales, zeros, overall)

    return by_rows


def matmul_4bit(
    n: int = 4096, k: int = 4096, format: str = "i4", dtype: str = "f16", group: int = 128
) -> Any:
    """`x @ w.T` for weights that lie two to a byte, with a scale for each `group` along k. `u4`
    also takes zero points, and `nvfp4` the tensor's scale. `mxfp4` and `nvfp4` fix their groups."""
    one_of(_FORMATS, format, "format", ArgumentError)
    code, scale, group = (*_FORMATS[format], dtype, group)[:3]
    if group < 2 or group & group - 1 or k % group:
        raise ArgumentError(
            f"{k} weights cannot be cut into groups of {group}",
            help="make `group` a power of two that divides `k`",
        )
    by_rows = _by_rows(n, k, code, group)
    inputs, weights = Tensor[(M, k), dtype], ConstTensor[(n, k // 2), "u8"]
    scalar = ConstTensor[(), "f32"]
    factors, points = (ConstTensor[(n, k // group), each] for each in (scale, "u8"))

    @func
    def matmul_4bit(x: inputs, w: weights, scales: factors):
        return by_rows(x, w, scales, None, 1.0)

    @func
    def matmul_u4(x: inputs, w: weights, scales: factors, zeros: points):
        return by_rows(x, w, scales, zeros, 1.0)

    @func
    def matmul_nvfp4(x: inputs, w: weights, scales: factors, overall: scalar):
        return by_rows(x, w, scales, None, overall)

    return {"u4": matmul_u4, "nvfp4": matmul_nvfp4}.get(format, matmul_4bit)


def block_scaled_matmul(
    n: int = 4096, k: int = 4096, dtype: str = "bf16", height: int = 128
) -> Any:
    """`a @ b.T` in fp8, as in DeepSeek-V3: `a` has a scale for each 1 × 128, and `b` for each
    128 × 128. Each block of k is summed on tensor cores, and then scaled and added in f32."""
    blocks, columns = ceildiv(k, 128), ceildiv(n, 128)
    inputs, per_row = Tensor[(M, k), "fp8e4m3"], Tensor[(M, blocks), "f32"]
    weights, per_block = ConstTensor[(n, k), "fp8e4m3"], ConstTensor[(columns, blocks), "f32"]

    @func
    def block_scaled_matmul(a: inputs, a_scales: per_row, b: weights, b_scales: per_block):
        with Mesh(("cta",), (ceildiv(M, height), columns), ("row", "column")) as g:
            top, side = g.row * height, g.column * 128
            total = tf.zeros(Tensor[(height, 128), "f32", "rmem"])
            for at in tile(k, 128):
                left = tf.reshard(a[top : top + height, at], "smem")
                right = tf.reshard(b[side : side + 128, at], "smem")
                scale = a_scales[top : top + height, at // 128] * b_scales[g.column, at // 128]
                total += tf.matmul(left, right, b_layout="NK", out_dtype="f32") * scale[:, None]
            c = tf.empty(Tensor[(M, n), dtype])
            return tf.insert_slice(c, tf.cast(total, dtype), (top, side))

    return block_scaled_matmul
