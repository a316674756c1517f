"""Kernels written in the language. Each function makes a program with open sizes."""

from tilewright.kernels.attention import attention, decode
from tilewright.kernels.backward import attention_backward
from tilewright.kernels.delta import gated_delta, gated_delta_step
from tilewright.kernels.grouped import grouped_matmul
from tilewright.kernels.paged import latent_decode, paged_decode
from tilewright.kernels.products import batched_matmul, matmul
from tilewright.kernels.quantized import block_scaled_matmul, matmul_4bit
from tilewright.kernels.ragged import block_sparse_attention, ragged_attention
from tilewright.kernels.recurrent import selective_scan
from tilewright.kernels.routing import route
from tilewright.kernels.rows import rms_norm, softmax
from tilewright.kernels.sampling import sample

__all__ = [
    "attention",
    "attention_backward",
    "batched_matmul",
    "block_scaled_matmul",
    "block_sparse_attention",
    "decode",
    "gated_delta",
    "gated_delta_step",
    "grouped_matmul",
    "latent_decode",
    "matmul",
    "matmul_4bit",
    "paged_decode",
    "ragged_attention",
    "rms_norm",
    "route",
    "sample",
    "selective_scan",
    "softmax",
]
