"""Moves a constant factor of the scores past their maximum, and into the exponential.

`exp(c * x - max(c * x))` is `exp2((x - max(x)) * (c * log2(e)))`, which saves a multiplication for
each score. One fused multiply-add would save another, but its rounding overflows for huge scores.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.ops import elementwise as ew
from tilewright.schedule.tiling.online import Online, constant_factor
from tilewright.schedule.tiling.windows import Slice

_LEAST = 2.0**-20
"""From this to 1, a factor makes no score overflow, nor rescues a difference that does."""


class Scale(NamedTuple):
    product: Slice
    """It is left out: `unscaled` takes its place."""
    unscaled: Slice
    factor: float


def scales(order: Sequence[Slice], online: Online) -> dict[Slice, Scale]:
    """For each peak whose scores nothing else reads, and whose differences only feed `exp`."""
    readers: dict[Slice, set[Slice]] = defaultdict(set)
    for window in order:
        for operand in window.operands:
            readers[operand].add(window)
    found = {}
    for peak in online.peaks:
        scores = peak.operands[0]
        differences = readers[scores] - {peak}
        if (
            differences
            and all(
                x.op is ew.SUB
                and x.operands[0] is scores
                and x in online.forms
                and all(reader.op in (ew.EXP, ew.EXP2) for reader in readers[x])
                for x in differences
            )
            and (scale := _scale(scores, readers))
        ):
            found[peak] = scale
    return found


def _scale(scores: Slice, readers: dict[Slice, set[Slice]]) -> Scale | None:
    """It looks through masks of -inf, which a factor does not change."""
    if scores.op is ew.WHERE:
        for kept, dropped in (scores.operands[1:], scores.operands[:0:-1]):
            if dropped.constant == -math.inf and readers[kept] == {scores}:
                return _scale(kept, readers)
    elif scores.op in (ew.MUL, ew.DIV):
        for unscaled, other in (scores.operands, scores.operands[::-1]):
            if (factor := constant_factor(scores, other)) and unscaled.labels == scores.labels:
                return Scale(scores, unscaled, factor) if _LEAST <= factor <= 1 else None
    return None
