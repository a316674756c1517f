"""Triton kernels for gpu_kernels.py, each tuned over a few configurations at its first call."""

from gpu_peers.backward import attention_backward
from gpu_peers.choices import route, sample
from gpu_peers.dense import attention, decode, matmul, rms_norm, softmax
from gpu_peers.indexed import block_sparse_attention, paged_decode, ragged_attention
from gpu_peers.products import block_scaled_matmul, grouped_matmul, matmul_4bit
from gpu_peers.recurrent import gated_delta, gated_delta_step, selective_scan

__all__ = [
    "attention",
    "attention_backward",
    "block_scaled_matmul",
    "block_sparse_attention",
    "decode",
    "gated_delta",
    "gated_delta_step",
    "grouped_matmul",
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
