"""The distinct bytes of device memory that are read, apart from re-reads.

Reads are carried backwards, through views and out of loops and calls, to the value that they
read. A loop multiplies a window only if the window moves with it. Equal windows count once, and
no value yields more than its size; so the figure is exact where windows are equal, disjoint, or
cover their value, and is too high where some overlap in part. Unless one is the whole value, or
all are proved disjoint, it is marked as a bound.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright import sym
from tilewright.analysis.nest import ControlNest, coordinates, number
from tilewright.analysis.overlap import SweptBox, are_disjoint
from tilewright.analysis.sites import OpSite, SiteBody
from tilewright.ir import BRANCH, CALL, LOOP, Storage, TensorType, Value
from tilewright.ir.work import Precision
from tilewright.layout import MeshAxis, varying_axes
from tilewright.ops.gather import Indexed
from tilewright.sym import Int, Var
from tilewright.sym.sums import total

_MOST_CLIPS = 4
"""Past this depth of `min` and `max`, the sum of a window's sizes takes too long to find."""


class BufferReads(NamedTuple):
    """The reads of one value in the program's text, over all the times that it is made."""

    value: Value
    traffic: int
    distinct: int
    instances: float
    axes: frozenset[MeshAxis]
    """The mesh axes whose units read different parts."""
    reader: OpSite
    """The op that reads the most."""
    exact: bool
    """If not, `distinct` is an upper bound."""


class _Window(NamedTuple):
    bits: Int
    follows: frozenset[Var]
    wanders: bool
    """Data decides where it lies, so no two trips are known to read the same part."""
    box: SweptBox = SweptBox()
    """All that it reads lies in here."""
    exact: bool = True
    is_whole: bool = False


@dataclass
class _Reads:
    reader: OpSite
    most: int
    traffic: int
    axes: frozenset[MeshAxis]
    windows: dict[Hashable, _Window] = field(default_factory=dict)

    def with_windows(self, windows: dict[Hashable, _Window], times: int = 1) -> _Reads:
        return _Reads(self.reader, self.most * times, self.traffic * times, self.axes, windows)


_Pending = dict[Value, _Reads]


class Footprints:
    def __init__(self, entry: SiteBody) -> None:
        self.buffers: list[BufferReads] = []
        self.by_kernel: dict[OpSite, list[BufferReads]] = {}
        self._callees: dict[SiteBody, _Pending] = {}
        for value, reads in self._body(entry).items():
            self.buffers.append(_settle(value, reads, entry))

    def _body(self, body: SiteBody) -> _Pending:
        """The reads of its parameters, and of the outer values that it captures."""
        pending: _Pending = {}
        for site in reversed(body.sites) if body.runs else ():
            if site.is_alias:
                if reads := pending.pop(site.node.result, None):
                    _merge(pending, site.node.operands[0], _through_view(site, reads))
                continue
            self._close(site.node.results, pending, body)
            for value, reads in (self._inside(site) if site.inner else _own(site)).items():
                if site.kernel is site:
                    self.by_kernel.setdefault(site, []).append(_settle(value, reads, body))
                _merge(pending, value, reads)
        return pending

    def _close(self, values: Iterable[Value], pending: _Pending, body: SiteBody) -> None:
        for value in values:
            if reads := pending.pop(value, None):
                self.buffers.append(buffer := _settle(value, reads, body))
                if body.kernel:
                    self.by_kernel.setdefault(body.kernel, []).append(buffer)

    def _inside(self, site: OpSite) -> _Pending:
        node, found = site.node, _Pending()
        for body in site.inner:
            if node.op is CALL:
                if body not in self._callees:
                    self._callees[body] = self._body(body)
                for param, argument in zip(body.region.params, node.operands, strict=True):
                    if reads := self._callees[body].get(param):
                        windows = {  # each call may bring other indices
                            (node, key) if window.wanders else key: window
                            for key, window in reads.windows.items()
                        }
                        _merge(found, argument, reads.with_windows(windows, number(site.calls)))
                continue
            pending = self._body(body)
            self._close(body.region.params, pending, body)
            for value, reads in pending.items():
                if node.op is LOOP:
                    windows = {k: _over_loop(w, body.nest) for k, w in reads.windows.items()}
                    reads = reads.with_windows(windows)
                elif node.op is BRANCH:
                    holds = node.attrs["condition"]
                    holds = body.nest.bound(holds if body is site.inner[0] else 1 - holds)
                    reads = reads.with_windows(_if(reads.windows, holds))
                _merge(found, value, reads)
        return found


def _own(site: OpSite) -> _Pending:
    found: _Pending = {}
    reads = zip(site.read_operands, site.work.reads, site.price.reads, strict=True)
    for at, (value, type, amount) in enumerate(reads):
        if value is None or type.storage is not Storage.gmem or amount == 0:
            continue
        is_table = isinstance(site.node.op, Indexed) and at == 0 and value is site.node.operands[0]
        gathers = is_table or site.work.precision is not Precision.exact
        follows = sym.free_vars(type.extents) | (site.node.axes if gathers else frozenset())
        window = _Window(_bits(type, site.body.nest), follows, gathers, exact=not gathers)
        window = window._replace(is_whole=not gathers and type.extents == value.type.extents)
        axes = frozenset(split.axis for split in type.layout.splits) | value.type.varies
        key = site.node if gathers else type.elements
        _merge(found, value, _Reads(site, number(amount), number(amount), axes, {key: window}))
    return found


def _bits(type: TensorType, nest: ControlNest) -> Int:
    return nest.bound(type.elements) * type.dtype.bits


def _merge(pending: _Pending, value: Value, reads: _Reads) -> None:
    """`pending` takes `reads` over."""
    known = pending.setdefault(value, reads)
    if known is not reads:
        if reads.most >= known.most:
            known.reader, known.most = reads.reader, reads.most
        known.traffic += reads.traffic
        known.axes |= reads.axes
        known.windows.update(reads.windows)


def _through_view(site: OpSite, reads: _Reads) -> _Reads:
    node, nest = site.node, site.body.nest
    if not node.op.is_view:
        return reads
    windows = reads.windows.values()
    bits = sym.minimum(sum(window.bits for window in windows), _bits(node.result.type, nest))
    follows = node.variables.union(*(window.follows for window in windows))
    wanders = any(w.wanders for w in windows) or not follows.isdisjoint(nest.unknown(follows))
    key = (node.op, tuple(node.attrs.items()), frozenset(reads.windows))
    box = SweptBox.of(node)
    is_whole = not box.starts and any(window.is_whole for window in windows)
    exact = not wanders and _add_exactly(windows)
    return reads.with_windows({key: _Window(bits, follows, wanders, box, exact, is_whole)})


def _add_exactly(windows: Collection[_Window]) -> bool:
    """Whether their sum, or their value's size if that is less, is what they cover."""
    if any(window.is_whole for window in windows):
        return True
    return all(w.exact for w in windows) and are_disjoint([window.box for window in windows])


def _over_loop(window: _Window, nest: ControlNest) -> _Window:
    loop = nest.ranges[-1]
    if not window.wanders and loop.var not in window.follows:
        return window
    follows = window.follows - {loop.var} | loop.uses | varying_axes((loop.var,))
    if sym.height(window.bits) > _MOST_CLIPS:
        bits, exact = sym.upper_bound(window.bits) * loop.trips, False
    else:
        bits, exact = total(window.bits, (loop,))
    box = window.box.swept((loop,))
    return window._replace(bits=bits, follows=follows, box=box, exact=window.exact and exact)


def _if(windows: dict[Hashable, _Window], holds: Int) -> dict[Hashable, _Window]:
    """A condition takes away only from the windows that move with it."""
    moving = {key for key, window in windows.items() if sym.free_vars((holds,)) <= window.follows}
    return dict(
        ((key, holds), w._replace(bits=w.bits * holds)) if key in moving else (key, w)
        for key, w in windows.items()
    )


def _settle(value: Value, reads: _Reads, body: SiteBody) -> BufferReads:
    nest, type = body.nest, value.type
    own = type.varies | nest.axes
    bits: Int = 0
    windows = []
    for window in reads.windows.values():
        others = coordinates(varying_axes(window.follows) - own)
        added, exact = total(window.bits, others) if others else (window.bits, True)
        window = window._replace(box=window.box.swept(others), exact=window.exact and exact)
        covers = added == _bits(type, nest) and _add_exactly([window])
        windows.append(window._replace(is_whole=True) if covers else window)
        bits += added
    bits = sym.minimum(bits, _bits(type, nest))
    repeats = number(body.frame.repeats)
    bits, exact = nest.total(bits, own)
    distinct = -(-number(bits) // 8)
    return BufferReads(
        value,
        reads.traffic * repeats,
        min(distinct, reads.traffic) * repeats,
        body.runs * repeats,
        reads.axes,
        reads.reader,
        exact and _add_exactly(windows),
    )
