"""A call of a function that names a backward of its own. Other calls are written out."""

from __future__ import annotations

from tilewright.autodiff.algebra import cast, off_chip, varying
from tilewright.autodiff.cotangents import Cotangents
from tilewright.autodiff.rules.table import rule
from tilewright.errors import ProgramError
from tilewright.ir import CALL, Node


@rule(CALL)
def call(ct: Cotangents, node: Node) -> None:
    b, callee = ct.b, node.attrs["callee"]
    function, gives = callee.backward
    for param, x in zip(callee.params[len(gives) :], node.operands[len(gives) :], strict=True):
        if ct.wants(x):
            raise ProgramError(
                f"the backward of `{callee.name}` gives no gradient for the weight `{param.name}`",
                help="pass the weight as an argument, or leave it out of `wrt`",
            )
    floats = [y for y in node.results if y.type.dtype.is_float]
    cotangents = [cast(b, ct.total(y), y.type.dtype) for y in floats]
    operands = [*cotangents, *node.operands[: len(gives)], *node.results]
    types = [off_chip(x.type, x.type.varies) for x in function.body.results]
    results = b.append(CALL, operands[: len(function.params)], {"callee": function}, types).results
    axes = frozenset().union(*(y.type.varies for y in floats))
    for x, at in zip(node.operands, gives, strict=False):
        if at is not None:
            ct.add(x, varying(b, results[at], axes))
