"""Reads through a tile of indices, and the checks of those."""

from __future__ import annotations

from tilewright import sym
from tilewright.backends.cuda import moves, spelling
from tilewright.backends.cuda.code import Status
from tilewright.backends.cuda.indices import TYPES, bits_of
from tilewright.backends.cuda.layouts import seen_by
from tilewright.backends.cuda.lowering.tiles import TAKE
from tilewright.backends.cuda.values import Reader, Registers, Values
from tilewright.ir import DType, Node
from tilewright.layout.threads import ThreadLayout
from tilewright.ops.gather import IndexCheck
from tilewright.sym import Int


class Gather:
    """A `GATHER` or a `TAKE`, as a place whose offset has the variable `picked`."""

    def __init__(self, values: Values, node: Node) -> None:
        (table, self.index), self.type = node.operands, node.result.type
        self.values, place = values, values.place(table)
        if node.op is TAKE:
            place = moves.Place(table.node.attrs["view"]) if table.node else place
            stride, most = node.attrs["stride"], 1 << 62
            still = [dim for dim in range(self.type.rank) if table.type.shape[dim] == 1]
            self.axes = seen_by(self.index.type, self.type)
        else:
            still = [dim := node.attrs["dim"]]
            stride, most = place.view.strides[dim], max(1, sym.upper_bound(table.type.shape[dim]))
            self.axes = {dim: 0}.get
        most = min(most, (1 << 62) // max(1, sym.upper_bound(stride)))
        self.picked = values.code.indices.own("picked", most)
        strides = tuple(0 if dim in still else s for dim, s in enumerate(place.view.strides))
        view = place.view._replace(offset=place.view.offset + self.picked * stride, strides=strides)
        self.place = place._replace(view=view)

    def indices(self, layout: ThreadLayout) -> Reader:
        return self.values.reader(self.index, layout.moved(self.axes))

    def access(self, layout: ThreadLayout) -> moves.TileAccess:
        read, code = self.indices(layout), self.values.code
        access = moves.TileAccess(code, self.place, self.type, layout)
        access.loaded = access.loaded._replace(is_gather=True)
        declaration = f"const {TYPES[bits_of(self.picked)]} picked"
        access.around = lambda at, text: f"{{ {declaration} = {read(at)}; {text} }}"
        is_scattered = any(x.dim is not None for x in layout.moved(self.axes).registers[:1])
        return access.one_by_one() if is_scattered else access


def emit_gather(values: Values, node: Node, layout: ThreadLayout) -> Registers:
    access = Gather(values, node).access(layout)
    array = values.declare(values.name(node.result), node.result.type.dtype, layout.size)
    access.load(array)
    return Registers(array, layout)


def emit_index_check(values: Values, node: Node, layout: ThreadLayout, status: Status) -> Registers:
    """Read as unsigned, a negative index is larger than any other, so a thread tests only one."""
    (index,), op, code, type = node.operands, node.op, values.code, node.result.type
    assert isinstance(op, IndexCheck)
    own, extent = spelling.register_type(type.dtype), node.attrs["extent"]
    wide = DType.u64 if type.dtype.bits == 64 else DType.u32
    unsigned, last = spelling.register_type(wide), sym.minimum(extent - 1, int(type.dtype.highest))
    read = values.masked(values.reader(index, layout), type, range(type.rank), layout, "0")
    worst, limit = code.indices.fresh("worst"), f"({unsigned})({code.text(last)})"

    def bits(i: Int) -> str:
        return f"({unsigned}){read(i)}"

    code.line(f"{unsigned} {worst} = 0;")
    code.line(code.each(layout.size, lambda i: f"{worst} = tw_max({worst}, {bits(i)});"))
    tests = [f"{worst} > {limit}"]
    if (is_empty := sym.minimum(sym.less(last, 0), sym.positive(type.elements))) != 0:
        tests.append(code.text(is_empty))
    given = ["0", str(status.number(op.failure(node.span))), f"({own}){worst}", code.text(extent)]
    code.line(f"if ({' || '.join(tests)}) tw_fail({code.name(status.buffer)}, {', '.join(given)});")

    def element(i: Int) -> str:
        return f"tw_min({bits(i)}, {limit})" if op.clamps else read(i)

    return Registers(values.compute(values.name(index), type.dtype, layout.size, element), layout)
