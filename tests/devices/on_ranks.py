"""What the tests' ranks share.

The C compiler takes seconds for each rank's part of a program. So most cases interpret it,
 and those marked `native` compile it.
"""

import contextlib
import functools
import os
import types
from unittest import mock

import numpy as np

import tilewright as tw
from tilewright import interp, ir
from tilewright.distributed.analyze import _MeshCloser
from tilewright.distributed.program import fix_rank, partitioned
from tilewright.lower import host
from tilewright.lower.buffers import Buffer, View
from tilewright.ops.collectives import START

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


@contextlib.contextmanager
def interpreted():
    """Each collective ends where it starts."""
    from tilewright.ranks.exchange import Rank, merging
    from tilewright.ranks.variants import RankVariant

    def run(variant):
        written, devices = variant.workload.function, variant.devices
        function = fix_rank(partitioned(written, devices), devices.rank)
        return functools.partial(interpret, _MeshCloser(written).run(function))

    def merge(rank, op, dtype, terms, total):
        interpret(
            merging(op, dtype, len(terms)), [x.view(-1) for x in (*terms, total)], [total.numel()]
        )

    code = types.SimpleNamespace(program=types.SimpleNamespace(aliases={}))
    with (
        mock.patch.multiple(RankVariant, run=property(run), code=code),
        mock.patch.object(Rank, "merge", merge),
    ):
        yield


def interpret(function, tensors, dims, communicate=None):
    from tilewright.runtime.tensors import borrow

    def start(op, node, operands, number):
        target, source = (np.array(x, order="C") for x in operands)
        dtype, attrs = node.result.type.dtype, node.attrs
        views = [View.dense(Buffer(""), dtype, x.shape) for x in (source, target)]
        views[1] = views[1].shifted([*map(number, attrs["offsets"])])
        values, addresses = (
            (*map(number, attrs["values"]),),
            (source.ctypes.data, target.ctypes.data),
        )
        communicate(host.Start(attrs["collective"], *views, values, 0, None), {}, addresses, None)
        communicate(host.Wait(views[1].buffer, views[0].buffer, None), {}, addresses, None)
        return (target,)

    def evaluate(op, node, operands, number):
        return start(op, node, operands, number) if op is START else (operands[0],)

    ir.verify(function)
    values, count = (*function.body.params, *function.body.results), len(function.params)
    arrays = [borrow(x, v.type.dtype.numpy) for x, v in zip(tensors, values, strict=True)]
    with (
        mock.patch.object(type(START), "evaluate", evaluate)
        if communicate
        else contextlib.nullcontext()
    ):
        results = interp.run(function, arrays[:count], dict(zip(function.dims, dims, strict=True)))
    for array, result in zip(arrays[count:], results, strict=True):
        assert array.shape == result.shape
        array[...] = result


def call(group, make, *arrays, batched=False, **options):
    """The results of the program that `make(ranks)` gives, and the bytes that this rank sent."""
    f = tw.compile(make(group.size()), devices=group, **options)
    f._rank.is_batched = batched
    return f(*arrays), f.sent_bytes


def message(function, *args, **keywords):
    """The error that a call must raise."""
    try:
        function(*args, **keywords)
    except tw.TilewrightError as error:
        return str(error)
    raise AssertionError("nothing was raised")
