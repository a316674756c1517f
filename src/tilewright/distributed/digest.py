"""A digest of a program that is the same in every process."""

from __future__ import annotations

import hashlib
import zlib

from tilewright import sym
from tilewright.ir import Function, TensorType
from tilewright.ops.collectives import START
from tilewright.schedule.inline import inline


def digest(function: Function, partitioned: Function) -> str:
    """Of what it computes, and of the collectives that it makes for that."""
    body = inline(function).body
    nodes = [*body.walk(), *(node for node in partitioned.body.walk() if node.op is START)]
    numbers = {value: at for at, value in enumerate(body.params)}
    hashed = hashlib.sha256()
    for node in nodes:
        for value in (*node.operands, *node.results):
            numbers.setdefault(value, len(numbers))
        operands = () if node.op is START else [numbers[x] for x in node.operands]
        facts = (node.op.name, operands, [*node.attrs.items()], [x.type for x in node.results])
        hashed.update(_text(facts).encode())
    hashed.update(_text([numbers[x] for x in body.results]).encode())
    return hashed.hexdigest()[:12]


def _text(item: object) -> str:
    """The order of an expression's terms depends on a process's history, and its value does not."""
    if isinstance(item, sym.Sym):
        probe = {var: 1000 + zlib.crc32(var.name.encode()) % 9000 for var in item.vars}
        return f"<{sym.evaluate(item, probe)}>"
    if isinstance(item, TensorType):
        return _text((item.dtype, item.shape, item.extents))
    if isinstance(item, frozenset):
        return _text(sorted(map(_text, item)))
    if isinstance(item, tuple | list):
        return f"({','.join(map(_text, item))})"
    return item.name if isinstance(item, Function) else str(item)
