"""How much of a model runs in our kernels, and which ops stay in PyTorch."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, field
from typing import Any

import torch

from tilewright.driver.compile import compile
from tilewright.driver.profile import Timed, profile_of
from tilewright.errors import ArgumentError, Span
from tilewright.report.profile import Profile
from tilewright.torch.collectives import is_collective, is_wait
from tilewright.torch.flops import met, product_flops
from tilewright.torch.partition import Partition
from tilewright.torch.rules import rule_of
from tilewright.torch.strides import is_view
from tilewright.torch.translate import tensors_of
from tilewright.torch.types import span_of

_COMPUTES = {torch.Tag.pointwise, torch.Tag.reduction}
_LIGHT = {*_COMPUTES, torch.Tag.core, torch.Tag.nondeterministic_seeded, torch.Tag.view_copy}
_LIGHT |= {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_UNCOUNTED = "; its FLOPs are unknown, and taken as those of a matmul of its tensors"


def _is_counted(node: Any) -> bool:
    """Whether it has a formula, or is known to do little for each element."""
    is_light = bool(rule_of(node.target)) or not _LIGHT.isdisjoint(getattr(node.target, "tags", ()))
    moves = is_view(node) or is_collective(node) or is_wait(node)
    return is_light or moves or product_flops(node) is not None


def _cost(node: Any) -> tuple[int, int]:
    """FLOPs and bytes."""
    if is_view(node) or is_wait(node):
        return 0, 0
    tensors = tensors_of(node)
    counts, flops = [math.prod(map(met, x.shape)) for x in tensors], product_flops(node)
    if not _is_counted(node):  # M × N, M × K and K × N elements make 2 × M × N × K FLOPs
        flops = 2 * math.isqrt(math.prod((sorted(counts, reverse=True) * 3)[:3]))
        flops = max(flops, *counts)
    elif flops is None:
        flops = counts[0] if _COMPUTES.isdisjoint(getattr(node.target, "tags", ())) else max(counts)
    return met(flops), sum(n * x.element_size() for n, x in zip(counts, tensors, strict=True))


@dataclass
class Fallback:
    """The uses of one op that stay in PyTorch for one reason. `span` is the line of the first."""

    op: str
    reason: str
    span: Span | None
    count: int = 0
    flops: int = 0
    bytes: int = 0


@dataclass(eq=False)
class Report:
    """Adds up the graphs that are compiled with it, each once, at the sizes that it first met."""

    graphs: int = 0
    segments: int = 0
    flops: int = 0
    bytes: int = 0
    fallbacks: list[Fallback] = field(default_factory=list)
    """The costliest first."""
    timed: bool = False
    """Whether to compile with a clock around each kernel, for `profile`."""
    _programs: list[Timed] = field(default_factory=list, repr=False)

    def compile(self, program: Any, **options: Any) -> Any:
        if not self.timed:
            return compile(program, **options)
        self._programs.append(Timed(program, **options))
        return self._programs[-1]

    def profile(self) -> Profile:
        """The times of the kernels in the calls since the last profile."""
        if not (called := [program for program in self._programs if program.calls]):
            raise ArgumentError(
                "no call has been timed since the last profile",
                help="compile with `Report(timed=True)`, and call the model a few times",
            )
        result = profile_of(called)
        for program in called:
            program.calls.clear()
        return result

    @property
    def share(self) -> float:
        """The part of the FLOPs that is in our kernels, from 0 to 1."""
        return 1 - sum(each.flops for each in self.fallbacks) / max(1, self.flops)

    def add(self, parts: Partition) -> None:
        self.graphs += 1
        self.segments += len(set(parts.segments.values()))
        known = {(each.op, each.reason): each for each in self.fallbacks}
        for node in (*parts.segments, *parts.left):
            flops, bytes = (0, 0) if node.target is operator.getitem else _cost(node)
            self.flops += flops
            self.bytes += bytes
            if node in parts.left:
                key = str(node.target), parts.left[node] + ("" if _is_counted(node) else _UNCOUNTED)
                entry = known.setdefault(key, Fallback(*key, span_of(node)))
                entry.count += 1
                entry.flops += flops
                entry.bytes += bytes
        self.fallbacks = sorted(known.values(), key=lambda each: -each.flops)

    def lines(self) -> list[str]:
        return [
            f"{each.op} × {each.count}: {each.flops / max(1, self.flops):.1%} of the FLOPs, "
            f"{each.bytes / max(1, self.bytes):.1%} of the bytes; {each.reason}"
            + (f" ({each.span.file}:{each.span.line})" if each.span else "")
            for each in self.fallbacks
        ]

    def __str__(self) -> str:
        share = math.floor(self.share * 1000) / 1000  # so that only all of them reads as 100%
        head = (
            f"{share:.1%} of {self.flops:,} FLOPs run in Tilewright's kernels "
            f"(graphs: {self.graphs}, compiled segments: {self.segments})"
        )
        return "\n  ".join([head + ("\nLeft in PyTorch:" if self.fallbacks else ""), *self.lines()])
