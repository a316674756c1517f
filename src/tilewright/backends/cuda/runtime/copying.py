"""Copies between strided arrays on a device, as launches of `tw_copy` in support.cu."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tilewright.backends.cuda.runtime.arrays import DeviceView

_RANK = 5
_WIDEST = 16


class _Axis(NamedTuple):
    size: int
    to: int
    source: int


def copies(target: DeviceView, source: DeviceView) -> Iterator[tuple[int, ...]]:
    """The parameters of each launch: two addresses, the count, the width, and the axes."""
    if not target.nbytes:
        return
    given = map(_Axis, target.shape, target.strides, source.strides)
    axes = [_Axis(target.dtype.itemsize, 1, 1)]
    for axis in sorted((a for a in given if a.size > 1), key=lambda a: abs(a.to)):
        size, to, step = axes[-1]
        if (axis.to, axis.source) == (size * to, size * step):
            axes[-1] = _Axis(size * axis.size, to, step)
        else:
            axes.append(axis)
    run, *axes = axes
    strides = [stride for axis in axes for stride in (axis.to, axis.source)]
    width = math.gcd(_WIDEST, run.size, target.address, source.address, *strides)
    if run.size > width:
        axes.insert(0, _Axis(run.size // width, width, width))
    inner, outer = (axes + [_Axis(1, 0, 0)] * _RANK)[:_RANK], axes[_RANK:]
    count = math.prod(axis.size for axis in inner)
    for index in itertools.product(*(range(axis.size) for axis in outer)):
        to = target.address + sum(at * axis.to for at, axis in zip(index, outer, strict=True))
        start = source.address + sum(at * a.source for at, a in zip(index, outer, strict=True))
        yield (to, start, count, width, *itertools.chain(*inner))
