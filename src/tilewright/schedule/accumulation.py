"""Lets units that add into one tensor run at the same time, and keeps the order of each sum fixed.

Atomics need nothing of this. Otherwise the units add into private copies, which are summed
afterwards; units that share a copy run in turn. Where the copies would be the larger thing, as for
rows that indices pick, each unit lists its terms and their positions, and one scatter adds them.
How many copies there are follows from the sizes alone.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from tilewright import sym
from tilewright.ir import Builder, DType, Function, Node, Storage, TensorType, Value
from tilewright.ir.control import control_axes
from tilewright.ir.rewrite import Rewriter
from tilewright.layout import Layout, MeshAxis, MeshView, varying_axes
from tilewright.ops import elementwise as ew
from tilewright.ops import views
from tilewright.ops.generate import IOTA, fill
from tilewright.ops.reduce import SUM
from tilewright.ops.scatter import SCATTER, Scatter, added, summed_in, zero
from tilewright.ops.slicing import INSERT
from tilewright.ops.writes import accumulates, writes_to
from tilewright.schedule.prune import prune
from tilewright.schedule.sharing import are_disjoint
from tilewright.sym import Int, VarKind

_MOST_COPIED = 1 << 26
"""Elements, in all the copies of one tensor."""
_LARGE = 1 << 18


class Accumulation(NamedTuple):
    """What a back end offers."""

    units: int
    """This many units at a time keep it busy."""
    has_atomics: bool


IN_ORDER = Accumulation(16, has_atomics=False)


def separate_sums(function: Function, how: Accumulation) -> Function:
    if not any(node.op is SCATTER and node.attrs["shared"] for node in function.walk()):
        return function
    return _Separator(how).run(prune(function))


def _by_key(axes: frozenset[MeshAxis]) -> list[MeshAxis]:
    return sorted(axes, key=lambda axis: axis.key)


def _units(axes: frozenset[MeshAxis]) -> int:
    return max(1, sym.upper_bound(sym.product(axis.size for axis in axes)))


class _Separator(Rewriter):
    def __init__(self, how: Accumulation) -> None:
        super().__init__()
        self.how = how
        self.control: frozenset[MeshAxis] = frozenset()
        self.copies: dict[Value, dict[MeshAxis, int]] = {}
        """The old values that now stand for copies, and how many there are along each axis."""
        self.settled: set[Node] = set()

    @contextmanager
    def on_units(self, axes: frozenset[MeshAxis]) -> Iterator[None]:
        """The builder then finds what varies."""
        scope = self.b.scope
        outer, scope.mesh = scope.mesh, MeshView(tuple(axes))
        yield
        scope.mesh = outer

    def is_atomic(self, write: Node) -> bool:
        is_exact = write.result.type.dtype.is_integer
        return self.how.has_atomics and accumulates(write) and (write.attrs["atomic"] or is_exact)

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        targets, own = [*operands], {}
        for at in range(0 if self.control else len(node.results)):
            writes = writes_to(node, at)
            if not writes or not all(map(accumulates, writes)) or writes[0] in self.settled:
                continue
            shared = frozenset().union(*(write.attrs["shared"] for write in writes))
            meeting = frozenset(axis for axis in shared if not are_disjoint(writes, axis))
            is_atomic, type = all(map(self.is_atomic, writes)), operands[at].type
            if meeting and not (is_atomic and type.dtype.bits >= 32):
                if node.op is SCATTER and (
                    _is_irregular(node) or _is_sparse(node, shared - meeting)
                ):
                    with self.on_units(node.axes | shared):
                        return [self.listed(Scatter.of(node, operands), shared - meeting)]
                if any(map(_is_irregular, writes)) and not _has_control(node):
                    continue  # each is listed where it stands
                counts = {} if is_atomic else self.counts(type, meeting, _units(shared - meeting))
                if counts or type.dtype.bits < 32:
                    own[at] = counts
                    with self.on_units(type.varies):
                        operands[at] = fill(self.b, _copied(type, counts), zero(type.dtype))
            self.settled.update(writes)
        results = [*self.passed_on(node, operands, own)]
        for at, counts in own.items():
            del self.copies[node.results[at]]
            with self.on_units(results[at].type.varies):
                total = SUM(self.b, results[at], [*range(len(counts))])
                results[at] = added(self.b, targets[at], total)
        return results

    def counts(self, type: TensorType, axes: frozenset[MeshAxis], busy: int) -> dict[MeshAxis, int]:
        """`busy` units work on parts of their own anyway."""
        room = _MOST_COPIED // max(1, sym.upper_bound(type.elements))
        left, counts = min(room, self.how.units // busy), {}
        for axis in _by_key(axes):
            if (count := min(left, sym.upper_bound(axis.size))) > 1:
                counts[axis], left = count, left // count
        return counts

    def passed_on(
        self, node: Node, operands: list[Value], own: Mapping[int, dict[MeshAxis, int]]
    ) -> Sequence[Value]:
        """The node, on copies where it is given those. It starts the `own` ones, by position."""
        if not node.regions and node.op is not SCATTER:
            return super().rewrite(node, operands)
        for at, old in enumerate(node.operands[: len(node.results)]):
            if (counts := own.get(at, self.copies.get(old))) is not None:
                carriers = (node.results[at], *(region.params[at] for region in node.regions))
                self.copies.update(dict.fromkeys(carriers, counts))
        types = [*map(self.type_of, node.results)]
        if node.op is SCATTER:
            is_atomic = self.is_atomic(node) and types[0].dtype.bits >= 32
            scatter = Scatter.of(node, operands)
            scatter = scatter._replace(atomic=is_atomic) if scatter.shared else scatter
            with self.on_units(node.axes):
                scatter = _into_copies(self.b, scatter, self.copies.get(node.result, {}))
            return self.b.append(
                SCATTER, [*scatter[:2], *scatter.indices], scatter.attrs, types
            ).results
        outer, self.control = self.control, self.control | control_axes(node)
        regions = []
        for region in node.regions:
            params = [Value(self.type_of(param), param.name) for param in region.params]
            with self.b.region(params) as scope:
                regions.append(scope.close(self.splice(region, params)))
        self.control = outer
        return self.b.append(node.op, operands, node.attrs, types, regions).results

    def type_of(self, old: Value) -> TensorType:
        return _copied(old.type, self.copies[old]) if old in self.copies else old.type

    def listed(self, scatter: Scatter, banded: frozenset[MeshAxis]) -> Value:
        """The units along `banded` keep to their own windows, and share their entries of a list."""
        b, target, update = self.b, scatter.target, scatter.update
        scatter, rank = scatter.with_checks(b), target.type.rank
        indices = dict(zip(scatter.dims, scatter.indices, strict=True))
        moving = [
            varying_axes(pair) for pair in zip(scatter.offsets, update.type.extents, strict=True)
        ]
        for dim in range(rank):
            is_band = moving[dim] <= banded and scatter.steps[dim] == 1
            if dim not in indices and moving[dim] and not is_band:
                ramp = replace(
                    update.type.unplaced().taking([dim]), dtype=DType.i64, storage=Storage.umat
                )
                indices[dim] = b.emit(
                    IOTA, type=ramp, start=scatter.offsets[dim], step=scatter.steps[dim]
                )
        dims, rest = sorted(indices), [dim for dim in range(rank) if dim not in indices]
        varying = frozenset().union(*(index.type.varies for index in indices.values()))
        units = _by_key(scatter.shared - (banded - varying))

        def gathered(x: Value, room: Sequence[Int], starts: Sequence[Int], blank: float) -> Value:
            shape = (*(sym.maximum(0, axis.size) for axis in units), *room)
            blanks = fill(b, TensorType.whole(x.type.dtype, shape), blank)
            offsets, entry = (*units, *starts), views.pad_rank(b, x, len(shape))
            shared = scatter.shared & (varying_axes(offsets) | x.type.varies)
            return b.emit(INSERT, blanks, entry, offsets=offsets, shared=shared)

        bands = [dim for dim in rest if moving[dim]]
        room = [(target if dim in bands else update).type.stored_shape[dim] for dim in dims + rest]
        starts = [scatter.offsets[dim] if dim in bands else 0 for dim in dims + rest]
        terms = gathered(
            views.permute(b, update, dims + rest), room, starts, zero(update.type.dtype)
        )
        extents = [(target if dim in bands else update).type.extents[dim] for dim in rest]
        terms = views.narrow(b, terms, [*terms.type.extents[: len(units) + len(dims)], *extents])
        for dim in dims:
            along = scatter.dims[0] if dim in scatter.dims else dim
            index = ew.as_dtype(b, indices[dim], DType.i64)
            index = views.permute(b, index, [0 if at == along else None for at in dims])
            indices[dim] = gathered(index, index.type.stored_shape, [0] * len(dims), -1)
        offsets = tuple(0 if dim in dims + bands else at for dim, at in enumerate(scatter.offsets))
        whole = scatter._replace(update=terms, offsets=offsets, checked=False, shared=frozenset())
        return whole.by(b, indices).emit(b)


def _has_control(node: Node) -> bool:
    return any(control_axes(each) for each in node.walk() if each.regions)


def _is_irregular(write: Node) -> bool:
    """Whether data places its terms."""
    data = (var for var in sym.free_vars(write.attrs["offsets"]) if var.kind is VarKind.DATA)
    return bool(write.attrs["dims"] or varying_axes(data))


def _is_sparse(write: Node, banded: frozenset[MeshAxis]) -> bool:
    """Whether each copy of a large tensor would take terms at few of its elements."""
    size, terms = (sym.upper_bound(x.type.elements) for x in write.operands[:2])
    return size > max(_LARGE, 8 * terms * _units(banded))


def _copied(type: TensorType, counts: dict[MeshAxis, int]) -> TensorType:
    lead = tuple(sym.maximum(0, sym.minimum(count, axis.size)) for axis, count in counts.items())
    sizes = lead + type.shape, lead + type.extents
    return TensorType(summed_in(type.dtype), *sizes, layout=Layout(varies=type.varies))


def _into_copies(b: Builder, scatter: Scatter, counts: dict[MeshAxis, int]) -> Scatter:
    """A term that the units along an axis have in common counts once, in the first copy."""
    type = scatter.target.type
    update = ew.as_dtype(b, scatter.update, type.dtype)
    copy = (sym.mod(axis, n) if axis in scatter.shared else 0 for axis, n in counts.items())
    return scatter._replace(
        update=views.pad_rank(b, update, type.rank),
        dims=tuple(dim + len(counts) for dim in scatter.dims),
        offsets=(*copy, *scatter.offsets),
        steps=(1,) * len(counts) + scatter.steps,
        copies=tuple((axis, n) for axis, n in counts.items() if axis in scatter.shared),
    )
