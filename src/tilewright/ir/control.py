"""The ops that structure a program. A region's parameters match its node's operands in order."""

from __future__ import annotations

import itertools
import string
import struct
from collections.abc import Iterator, Sequence

from tilewright import sym
from tilewright.errors import ExecutionError
from tilewright.ir.nodes import Attrs, Node, Op
from tilewright.ir.types import TensorType
from tilewright.layout import MeshAxis, varying_axes


class Statement(Op):
    """An op with no tensor results."""

    has_effect = True

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        return ()


LOOP = Op("for")
"""Runs its region for `var` in `range(start, stop, step)`. Operands are the initial carries.
With `parallel`, the trips are the units of a mesh axis, and may run in any order. With `until`,
which may use the region's own variables, a trip after which that is 1 is the last. Where data
decides the trips, `mean_trips` is how many the analysis counts, in place of the most."""

ENDLESS = 1 << 62
"""The trips of a `while` that has no counter. No run lasts that long."""

BRANCH = Op("if")
"""Runs its first region if `condition` is 1, else its second. Each result has an operand, as a
loop's has: its earlier value, or an empty tensor."""

MESH = Op("mesh")
"""Runs its region, which has no parameters, on the units of `mesh`."""

CALL = Op("call")
"""Runs the function `callee`."""

READ_INDEX = Statement("read_index")
"""Binds `var` to the value of its scalar operand, for the nodes that follow."""

REQUIRE = Statement("require")
"""Stops the run unless `condition` is 1. `message` has a `{}` for each of `values`; `help` is
the remedy. An `implied` check follows from the other nodes, so it does not tell programs apart."""


MOST_VALUES = 7
"""Of a check."""

PRINT = Statement("print")
"""Writes its `message`, with `values` in it, as a line of standard output."""


def fields(message: str) -> Iterator[tuple[str, int | None, str]]:
    """Each run of text, and the position and the `printf` format of the value after it, if any.
    Values have 64 bits. With a format for floats, those are the bits of an f32."""
    unnamed = itertools.count()
    for text, name, spec, _ in string.Formatter().parse(message):
        yield text, None if name is None else int(name or next(unnamed)), spec or "d"


def _formatted(message: str, values: Sequence[int]) -> str:
    line = ""
    for text, at, spec in fields(message):
        line += text
        if at is not None and spec[-1] in "efg":
            line += f"%{spec}" % struct.unpack("f", struct.pack("i", values[at]))
        elif at is not None:
            line += f"%{spec}" % (values[at] % (1 << 64) if spec[-1] in "ux" else values[at])
    return line


def failure(check: Node, values: Sequence[int]) -> ExecutionError:
    """What a failed `REQUIRE` raises. Values that its message has no place for are left out."""
    message = _formatted(check.attrs["message"], values)
    return ExecutionError(message, span=check.span, help=check.attrs["help"])


def write_line(node: Node, values: Sequence[int]) -> None:
    """Runs a `PRINT`."""
    print(_formatted(node.attrs["message"], values), flush=True)


def control_axes(node: Node) -> frozenset[MeshAxis]:
    """The mesh axes whose units take different paths through a loop or a branch."""
    return varying_axes(map(node.attrs.get, ("start", "stop", "step", "until", "condition")))


def is_endless(node: Node) -> bool:
    """Whether nothing but its `until` ends a loop."""
    return "until" in node.attrs and sym.upper_bound(node.attrs["stop"]) == ENDLESS


def is_parallel(node: Node) -> bool:
    return node.op is LOOP and bool(node.attrs.get("parallel"))
