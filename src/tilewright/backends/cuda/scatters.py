"""Stores a tile where its indices say, or combines it with what is there."""

from __future__ import annotations

from tilewright import sym
from tilewright.backends.cuda import moves, spelling
from tilewright.backends.cuda.indices import TYPES, bits_of
from tilewright.backends.cuda.layouts import seen_by
from tilewright.backends.cuda.lowering.tiles import capacity
from tilewright.backends.cuda.moves import TileAccess
from tilewright.backends.cuda.values import Values
from tilewright.ir import DType, Node
from tilewright.layout.threads import blocked
from tilewright.lower.nest import Scattering
from tilewright.ops import elementwise as ew
from tilewright.sym import Int


def emit_scatter(values: Values, node: Node) -> None:
    code, (value, *indices), view = values.code, node.operands, node.attrs["view"]
    how: Scattering = node.attrs["scatter"]
    type, shape, layout = value.type, capacity(value.type), values.layouts.of(value)
    is_atomic = how.order == "atomic"
    if not moves.is_coalesced(view, shape, layout):
        layout = moves.natural_layout(code, view, shape)
    if is_atomic and any(view.strides[d] == 1 and layout.run(d) > 2 for d in range(type.rank)):
        layout = blocked(shape, moves.order_of(view, shape), 1, code.threads)  # one word at a time
    readers = [values.reader(x, layout.moved(seen_by(x.type, type))) for x in indices]
    rows = [
        code.indices.own(f"picked{at}", max(1, sym.upper_bound(limit) - 1))
        for at, limit in enumerate(how.limits)
    ]
    moved = sum((row * stride for row, stride in zip(rows, how.strides, strict=True)), view.offset)
    access = TileAccess(code, moves.Place(view._replace(offset=moved)), type, layout)
    access = access.one_by_one() if is_atomic else access
    element = values.reader(value, layout) if how.combine else None
    array = "" if element else values.array(value, layout)

    def statement(i: Int) -> str:
        at, lines, tests = i * access.width, [], code.owns(layout.threads)
        for row, read, limit in zip(rows, readers, how.limits, strict=True):
            lines.append(f"const {TYPES[bits_of(row)]} {row} = {read(at)};")
            tests.append(f"(unsigned long long){read(at)} < {code.text(limit)}")
        pointer, valid = access.pointer(at), access.valid(at, tests)
        if not (element and how.combine):
            lines.append(access.call("store", pointer, moves.at(code, array, at), valid))
        elif is_atomic:
            lines.append(
                f"if ({valid or 1}) {_atomic(how.combine, view.dtype, pointer, element(at))}"
            )
        else:

            def combined(j: Int) -> str:
                assert how.combine
                old = f"old[{code.text(j)}]"
                new = spelling.apply(how.combine, type.dtype, type.dtype, [old, element(at + j)])
                return f"{old} = {new};"

            lines += [
                f"{spelling.register_type(view.dtype)} old[{access.width}];",
                access.call("load", "old", pointer, valid),
                code.each(access.width, combined, "j"),
                access.call("store", pointer, "old", valid),
            ]
        return f"{{ {' '.join(lines)} }}"

    code.line(code.each(access.count, statement), writes=[view.buffer])


def _atomic(combine: ew.Elementwise, dtype: DType, pointer: str, value: str) -> str:
    if combine is ew.MAXIMUM:
        return f"atomicMax({pointer}, {value});"
    word = "(unsigned long long*)" * (dtype is DType.i64)
    return f"atomicAdd({word}({pointer}), {value});"
