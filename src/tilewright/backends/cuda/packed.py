"""Tiles of packed elements: `spread`, `join`, and 16-bit floats that are unpacked two at a time.

A nibble that is cast to f16 or bf16 never becomes an f32. The two of a byte go into one register by
bit tricks, and the arithmetic that follows works on such pairs, as tensor cores take them. Each
value also gets its usual floats, which the compiler drops if nothing reads them.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import sym
from tilewright.backends.cuda import spelling
from tilewright.backends.cuda.layouts import origin, seen_by, spread_from
from tilewright.backends.cuda.lowering.tiles import RAMP
from tilewright.backends.cuda.moves import at
from tilewright.backends.cuda.values import Reader, Registers, Values
from tilewright.ir import DType, Node, Value
from tilewright.layout.threads import Digit, ThreadLayout
from tilewright.ops import elementwise as ew
from tilewright.ops.bits import NIBBLE, SPREAD


def emit_spread(values: Values, node: Node, layout: ThreadLayout) -> Registers:
    (source,), dim, count = node.operands, node.attrs["dim"], node.attrs["count"]
    if layout.divided(dim, count) is None:
        layout = values.layouts.of(source).multiplied(dim, count)
    seen, held = layout.divided(dim, count), spread_from(node, layout)
    assert seen and held
    read, computed = (
        values.reader(source, held, exact=False),
        values.in_registers(*origin(source, held)),
    )

    def element(i: sym.Int) -> str:
        return read(held.register(seen.registers, i))

    array = values.compute(values.name(source), source.type.dtype, layout.size, element)
    return Registers(array, layout, computed and computed.unrounded)


def emit_join(values: Values, node: Node, layout: ThreadLayout) -> Registers:
    (source,), count, dtype = node.operands, node.attrs["count"], node.result.type.dtype
    parts = values.array(source, layout.multiplied(node.attrs["dim"], count))
    types = f"{spelling.register_type(dtype)}, {spelling.stored_type(source.type.dtype)}"

    def element(i: sym.Int) -> str:
        return f"tw_join<{types}>({at(values.code, parts, i * count)})"

    return Registers(values.compute(values.name(node.result), dtype, layout.size, element), layout)


def emit_in_pairs(values: Values, node: Node, layout: ThreadLayout) -> Registers | None:
    """An elementwise op, if it unpacks nibbles or works on what was unpacked."""
    code, type = values.code, node.result.type
    if type.dtype not in (DType.f16, DType.bf16) or not layout.registers:
        return None
    stored, seen = spelling.stored_type(type.dtype), [*node.operands]
    layouts = [layout.moved(seen_by(x.type, type)) for x in seen]
    if node.op is ew.CAST and (pair := _unpacked(values, seen[0], layouts[0], stored)):
        pass
    elif node.op in (ew.ADD, ew.SUB, ew.MUL) and any(map(values.stored, seen, layouts)):
        pair = _computed(node, [*map(_pairs, [values] * 2, seen, layouts)], stored)
    else:
        return None
    array = code.indices.fresh(values.name(node.result))
    code.line(f"{stored} {array}[{layout.size}];")
    code.line(
        code.each(
            layout.size // 2, lambda i: f"tw_set_pair({at(code, array, 2 * i)}, {pair(2 * i)});"
        )
    )
    code.known[node.result, layout, "stored"] = array
    floats = values.compute(
        values.name(node.result), type.dtype, layout.size, values.elements(array)
    )
    return Registers(floats, layout)


def _unpacked(values: Values, nibbles: Value, layout: ThreadLayout, stored: str) -> Reader | None:
    """None unless each two registers hold the two nibbles of one byte."""
    nibbles, layout = origin(nibbles, layout)
    if not nibbles.node or nibbles.node.op is not NIBBLE:
        return None
    ramp, spread = (operand.node for operand in nibbles.node.operands)
    if not (ramp and spread and ramp.op is RAMP and spread.op is SPREAD):
        return None
    dim, type = spread.attrs["dim"], nibbles.type
    steps = [0] * (type.rank - ramp.result.type.rank) + [*ramp.attrs["steps"]]
    evens = ramp.attrs["start"], spread.attrs["count"], *steps[:dim], *steps[dim + 1 :]
    is_even = all(sym.is_multiple(number, 2) for number in evens)
    if layout.registers[0] != Digit(2, dim, 1) or steps[dim] != 1 or not is_even:
        return None
    position, word = (
        values.reader(x, layout.moved(seen_by(x.type, type))) for x in nibbles.node.operands
    )
    return lambda i: f"tw_unpack_{type.dtype}<{stored}>(tw_byte({position(i)}, {word(i)}))"


def _pairs(values: Values, x: Value, layout: ThreadLayout) -> Reader:
    stored = spelling.stored_type(x.type.dtype)
    if array := values.stored(x, layout):
        return lambda i: f"tw_pack<{stored}>({at(values.code, array, i)})"
    read = values.reader(x, layout, exact=False)
    return lambda i: f"{stored}::pair({read(i)}, {read(i + 1)})"


def _computed(node: Node, operands: Sequence[Reader], stored: str) -> Reader:
    return lambda i: f"tw_pair_{node.op.name}<{stored}>({operands[0](i)}, {operands[1](i)})"
