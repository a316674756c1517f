"""A tape holds one value of each trip of a loop. A branch counts as a loop of one trip."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.ir import LOOP, Attrs, Builder, DType, Node, Region, TensorType, Value, trip_count
from tilewright.ir.control import control_axes
from tilewright.layout import Layout
from tilewright.ops import views
from tilewright.ops.generate import EMPTY, fill
from tilewright.ops.slicing import INSERT
from tilewright.sym import Int
from tilewright.sym.sums import Range

_ENDLESS, _MOST_FROM_DATA = 1 << 40, 1 << 20
"""A bound on the trips that is no less is that of a dtype, and not one that the program gives."""


@dataclass
class Tapes:
    b: Builder
    node: Node
    tapes: dict[Value, Value] = field(default_factory=dict)
    """By the value that each holds."""

    def __post_init__(self) -> None:
        self.trips: Int = 1
        self.trip: Int = 0
        if self.node.op is LOOP:
            var, start, stop, step = Range.of(self.node.attrs)
            self.trips, self.trip = trip_count(start, stop, step), sym.floordiv(var - start, step)

    def record(self, bodies: Sequence[Sequence[Node]], kept: Sequence[Value]) -> list[Node]:
        """The nodes that take the place of the loop or the branch. They define its results, and
        also fill the tapes. `bodies` are the nodes of its regions."""
        b, node = self.b, self.node
        with b.region() as outside:
            blanks = [*map(self._blank, kept)]
            if stops := "until" in node.attrs:
                count = TensorType.whole(DType.i64, ()).varying(control_axes(node))
                blanks.append(fill(b, count, 0))
            pairs = zip(node.regions, bodies, strict=True)
            regions = [self._recording(*pair, kept, blanks) for pair in pairs]
            types = [x.type for x in blanks]
            longer = b.append(node.op, [*node.operands, *blanks], node.attrs, types, regions)
            self.tapes = dict(zip(kept, longer.results, strict=False))
            longer.results = (*node.results, *longer.results)
            for result in node.results:
                result.node = longer
            if stops:
                longer.results[-1].name = "trips"
                self.trips = b.read_index(longer.results[-1], 0, self.trips)
        return outside.nodes

    def _recording(
        self, region: Region, nodes: Sequence[Node], kept: Sequence[Value], blanks: Sequence[Value]
    ) -> Region:
        b, params = self.b, [Value(x.type) for x in blanks]
        tapes = dict(zip(kept, params, strict=False))

        def write(values: Sequence[Value]) -> None:
            for x in filter(tapes.__contains__, values):
                entry = views.pad_rank(b, x, x.type.rank + 1)
                tapes[x] = b.emit(INSERT, tapes[x], entry, offsets=(self.trip, *[0] * x.type.rank))
                tapes[x].name = x.name and f"kept_{x.name}"

        with b.region([*region.params, *params], control=control_axes(self.node)) as scope:
            write(region.params)
            for node in nodes:
                scope.nodes.append(node)
                write(node.results)
            counts = [fill(b, count.type, self.trip + 1) for count in params[len(kept) :]]
            return scope.close([*region.results, *tapes.values(), *counts])

    def _blank(self, x: Value) -> Value:
        """It is zeroed if a mesh or an outer loop may copy it, with its unwritten entries."""
        type = self._type(x)
        is_outermost = len(self.b.scopes) == 2 and not type.varies
        return self.b.emit(EMPTY, type=type) if is_outermost else fill(self.b, type, 0)

    def _type(self, x: Value) -> TensorType:
        room = sym.minimum(sym.static_bound(self.trips), sym.upper_bound(self.trips))
        if sym.lower_bound(room) >= (_ENDLESS if sym.is_static(self.trips) else _MOST_FROM_DATA):
            raise ProgramError(
                f"the gradient needs {f'`{x.name}`' if x.name else 'a value'} from each trip of "
                "this loop, and nothing bounds the number of trips",
                help="give it a bound: `for i in range(min(n, 1000))`, or a counter, as in "
                "`while steps < 1000 and ...`",
            )
        splits = x.type.layout.moved(lambda dim: dim + 1).splits
        layout = Layout(splits, varies=x.type.varies | control_axes(self.node))
        return replace(TensorType.whole(x.type.dtype, (room, *x.type.stored_shape)), layout=layout)

    def read(self, x: Value) -> Value:
        """The value that `x` had in the present trip."""
        return views.entry(self.b, self.tapes[x], self.trip, x.type)

    @property
    def reversed_attrs(self) -> Attrs:
        """Those of the node that walks the recorded trips from the last to the first."""
        if self.node.op is not LOOP:
            return self.node.attrs
        var, start, step = map(self.node.attrs.__getitem__, ("var", "start", "step"))
        last = start + (self.trips - 1) * step
        return {"var": var, "start": last, "stop": start - step, "step": -step}
