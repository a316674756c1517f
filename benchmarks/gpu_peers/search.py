"""How a peer picks its tiles. With no GPU nothing can be timed, so it takes its last choice."""

import functools
import math

import torch
import triton
from triton.runtime.errors import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor


def tuned(names: str, choices: list[tuple[int, ...]], key: list[str]):
    """For a kernel. A choice gives the named constants, then the warps and the stages."""
    configs = [
        triton.Config(dict(zip(names.split(), sizes, strict=True)), warps, stages)
        for *sizes, warps, stages in choices
    ]
    return triton.autotune(configs if torch.cuda.is_available() else configs[-1:], key)


def searched(*choices: tuple[int, ...]):
    """For a function that launches kernels, whose tiles also shape its descriptors and buffers."""

    def decorate(launch):
        best = {}

        def milliseconds(args, choice):
            try:
                return triton.testing.do_bench(lambda: launch(*args, choice))
            except OutOfResources:
                return math.inf

        @functools.wraps(launch)
        def call(*args, choice=None):
            if (key := tuple(getattr(x, "shape", x) for x in args)) not in best:
                copies = [x.clone() if torch.is_tensor(x) else x for x in args]
                timed = functools.partial(milliseconds, copies)
                best[key] = min(choices, key=timed) if args[0].is_cuda else choices[-1]
            return launch(*args, choice or best[key])

        return call

    return decorate


def tiled(x: torch.Tensor, *block: int) -> TensorDescriptor:
    """Loads and stores through it use TMA where the chip has that."""
    return TensorDescriptor.from_tensor(x, [*block])
