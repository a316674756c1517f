"""Random numbers from a seed that PyTorch has drawn."""

from __future__ import annotations

from typing import Any

import torch
import torch._inductor.inductor_prims

from tilewright.ir import Value
from tilewright.ops import random
from tilewright.torch.rules.table import OpCall, rule

DRAW = torch.ops.prims.inductor_random.default


@rule("prims.inductor_random")
def _draw(cx: OpCall, _: Any, seed: Value, kind: str, **__: Any) -> Value:
    return (random.uniform if kind == "rand" else random.normal)(cx.b, cx.out.shape, seed)
