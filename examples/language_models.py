"""A step of two language models, from their shapes alone.

tilewright analyze examples/language_models.py:Qwen3 --dim batch=1,tokens=1,kept=1,span=4,pages=4
"""

from tilewright import models
from tilewright.models import Attention, Config, Layer, Mlp, Rotary

_SMOL = Layer(Attention(9, 3, 64, Rotary.plain(64, 1e5)), Mlp(1536))
SMOLLM2_135M = Config(49152, 576, (_SMOL,) * 30, context=8192, eps=1e-5, is_tied=True)
SmolLM2 = models.program(SMOLLM2_135M)

_QWEN = Layer(Attention(16, 8, 128, Rotary.plain(128, 1e6), has_qk_norm=True), Mlp(6144))
QWEN3_1_7B = Config(151936, 2048, (_QWEN,) * 28, context=40960, is_tied=True)
Qwen3 = models.program(QWEN3_1_7B, activations="bf16")
