"""What the tests' ranks share.

The C compiler takes seconds for each rank's part of a program. So most cases interpret the work
between the collectives, and those marked `native` compile it.
"""

import contextlib
import os
from unittest import mock

import tilewright as tw
from tilewright import interp, ir

_GROUPS = {}


def make_groups():
    import torch.distributed as dist

    _GROUPS.update({count: dist.new_group(range(count)) for count in (1, 2, 3)})
    _GROUPS[4] = dist.group.WORLD


def in_group(count, native, case, *args):
    import torch.distributed as dist

    if dist.get_rank() >= count:
        return None
    is_native = native or os.environ.get("TILEWRIGHT_TEST_NATIVE")
    with contextlib.nullcontext() if is_native else interpreted():
        return case(_GROUPS[count], *args)


def interpreted():
    from tilewright.distributed.runtime import tensors as memory
    from tilewright.distributed.runtime.machine import Piece
    from tilewright.distributed.runtime.pieces import Compiler

    def piece(self, function, bound, donated):
        ir.verify(function)
        values, count = (*function.body.params, *function.body.results), len(function.params)

        def run(tensors, dims):
            arrays = [
                memory.as_numpy(x, v.type.dtype) for x, v in zip(tensors, values, strict=True)
            ]
            if function.name == "merge":
                arrays = [array.reshape(-1) for array in arrays]
            sizes = dict(zip(function.dims, dims, strict=True))
            results = interp.run(function, arrays[:count], sizes)
            for array, result in zip(arrays[count:], results, strict=True):
                assert array.shape == result.shape
                array[...] = result

        return Piece(run, (), {}, frozenset(), "", ())

    return mock.patch.object(Compiler, "piece", piece)


def call(group, make, *arrays, batched=False, **options):
    """The results of the program that `make(ranks)` gives, and the bytes that this rank sent."""
    f = tw.compile(make(group.size()), devices=group, **options)
    f._backend.is_batched = batched
    return f(*arrays), f.sent_bytes


def message(function, *args, **keywords):
    """The error that a call must raise."""
    try:
        function(*args, **keywords)
    except tw.TilewrightError as error:
        return str(error)
    raise AssertionError("nothing was raised")
