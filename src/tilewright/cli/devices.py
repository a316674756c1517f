"""`--devices N`: the commands' compiled program, on local ranks."""

from __future__ import annotations

import argparse
import math
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tilewright.cli import common
from tilewright.cli.local_ranks import LocalRanks
from tilewright.distributed.options import require_torch
from tilewright.errors import TilewrightWarning, ToolchainError
from tilewright.lazy import Array
from tilewright.runtime.nested import flattened

if TYPE_CHECKING:
    from tilewright.ranks.sharded import Sharded

_FEWEST_SAMPLES = 3


class _Stored(NamedTuple):
    """An array in a file, of which a rank reads only its shard."""

    path: Path
    shape: tuple[int, ...]
    dtype: Any

    @staticmethod
    def of(array: Array, path: Path) -> _Stored:
        path.write_bytes(array.tobytes() or b"\0")
        return _Stored(path, array.shape, array.dtype)

    def open(self) -> Array:
        return np.ndarray(self.shape, self.dtype, np.memmap(self.path, mode="c"))


class OnRanks:
    """Called like a compiled program. `sent_bytes` is what each rank sent in the last call."""

    def __init__(
        self, args: argparse.Namespace, on_gpu: bool, weights: Mapping[str, Array], **options: Any
    ) -> None:
        if on_gpu:
            _require_gpus(args.devices)
        self._ranks = ranks = LocalRanks(args.devices, on_gpu)
        stored = {
            name: _Stored.of(array, ranks.folder / f"weight{at}")
            for at, (name, array) in enumerate(weights.items())
        }
        self.kernels, *_ = ranks.each(_compile, args, stored, options)
        self.sent_bytes: list[int] = []

    def __call__(self, *inputs: Array) -> tuple[Array, ...]:
        stored = [_Stored.of(x, self._ranks.folder / f"input{at}") for at, x in enumerate(inputs)]
        parts, self.sent_bytes = map(list, zip(*self._ranks.each(_call, stored), strict=True))
        results = [np.empty(shape, array.dtype) for array, _, shape in parts[0]]
        for own in parts:
            for result, (array, index, _) in zip(results, own, strict=True):
                result[index] = array
        return tuple(results)

    def sample(self, seconds: float) -> list[float]:
        """The times of calls on the last inputs, least first, each on its slowest rank."""
        trial = max(min(times) for times in self._ranks.each(_time, _FEWEST_SAMPLES))
        count = max(_FEWEST_SAMPLES, math.ceil(seconds / trial))
        return sorted(map(max, zip(*self._ranks.each(_time, count), strict=True)))


def _require_gpus(count: int) -> None:
    require_torch()
    import torch

    if (found := torch.cuda.device_count()) < count:
        raise ToolchainError(
            f"--devices {count} needs {count} GPUs, and PyTorch sees {found}",
            help="leave out --target to use CPU ranks, or add --simulate",
        )


# The rest runs on the ranks.

_compiled: Sharded
_inputs: list[Array]


def _compile(
    args: argparse.Namespace, weights: Mapping[str, _Stored], options: Mapping[str, Any]
) -> list[str]:
    from tilewright.driver.compile import compile

    global _compiled
    warnings.simplefilter("ignore", TilewrightWarning)  # the command has shown them
    program, _ = common.load_program(args)
    bound = {name: stored.open() for name, stored in weights.items()}
    result: Any = flattened(compile(program, args.target, weights=bound, devices=True, **options))
    _compiled = result
    return [kernel.name for kernel in _compiled.kernels]


def _call(inputs: list[_Stored]) -> tuple[list[tuple[Any, ...]], int]:
    global _inputs
    _inputs = [stored.open() for stored in inputs]
    return [*map(tuple, _compiled.parts(*_inputs))], _compiled.sent_bytes


def _time(count: int) -> list[float]:
    times = []
    for _ in range(count):
        start = time.perf_counter()
        _compiled.parts(*_inputs)
        times.append(time.perf_counter() - start)
    return times
