"""Kernels written in the language. Each function makes a program with open sizes."""

from tilewright.kernels.attention import attention, decode
from tilewright.kernels.products import batched_matmul, matmul
from tilewright.kernels.quantized import block_scaled_matmul, matmul_4bit
from tilewright.kernels.rows import rms_norm, softmax

__all__ = [
    "attention",
    "batched_matmul",
    "block_scaled_matmul",
    "decode",
    "matmul",
    "matmul_4bit",
    "rms_norm",
    "softmax",
]
