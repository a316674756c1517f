"""f-strings that hold run-time values, and what shows them: `tf.print` and a failed `assert`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tilewright.errors import ProgramError
from tilewright.frontend.context import current
from tilewright.frontend.values import Index, Tracer, lift, unwrap
from tilewright.ir import DType, Value
from tilewright.ir.control import MOST_VALUES
from tilewright.layout import varying_axes
from tilewright.ops import blocks
from tilewright.ops.messages import SHOW
from tilewright.sym import Int

_MOST_PRINTED = 32
"""The arguments that a GPU's `printf` takes."""


class Field(NamedTuple):
    value: Tracer | Index
    spec: str = ""


class Text(str):
    """An f-string. As a string it names its run-time values, and `parts` has them."""

    parts: Sequence[str | Field]

    @staticmethod
    def of(parts: Iterable[str | Field]) -> str:
        flat = [x for part in parts for x in (part.parts if isinstance(part, Text) else [part])]
        text = Text("".join(x if isinstance(x, str) else repr(x.value) for x in flat))
        text.parts = flat
        return text if any(isinstance(x, Field) for x in flat) else str(text)


def formatted(value: Any, conversion: str = "", spec: str = "") -> str | Field:
    """A part of an f-string: text, unless only a run can tell the value."""
    is_open = isinstance(value, Index) and not isinstance(value.value, int)
    if is_open or isinstance(value, Tracer):
        return Field(value, spec)
    return f"{{0{conversion}:{{1}}}}".format(value, spec)


def print_values(*values: Any) -> None:
    """Prints a line when the program runs: once in each unit, and for each element of a tensor."""
    b = current("`tf.print`").builder
    parts = [*_parts(values, " ")]
    shown = {id(x): _local(unwrap(x.value)) for x in parts if isinstance(x, Field)}
    tensors = [x for x in shown.values() if isinstance(x, Value)]
    own = b.scope.control.union(
        varying_axes(getattr(x, "holds", x) for x in shown.values()),
        *(x.type.varies for x in tensors),
    )
    opened = [x for x in b.scope.mesh.axes if x.level != "thread"]
    axes = own.union(x for x in opened if not any(x.overlaps(other) for other in own))
    unit: list[str | Field] = []
    for axis in sorted(axes, key=lambda axis: axis.key):
        unit += [f"{', ' if unit else '['}{axis.name}=", field := Field(Index(axis))]
        shown[id(field)] = axis
    for extents in dict.fromkeys(x.type.extents for x in tensors if x.type.rank) or [()]:
        message, indices, operands = _message([*unit, "] " * bool(unit), *parts], shown, extents)
        if len(indices) + len(operands) + len(extents) > _MOST_PRINTED:
            raise ProgramError(
                f"a printed line has at most {_MOST_PRINTED} values", help="print several lines"
            )
        b.emit_all(SHOW, *operands, message=message, values=indices)


def require_showing(holds: Int, text: Text, help: str) -> None:
    """Checks a condition, and shows the first scalars of `text` if it fails."""
    b = current().builder
    fields = (x for x in text.parts if isinstance(x, Field) and not getattr(x.value, "ndim", 0))
    shown = {id(x): unwrap(x.value) for x in [*fields][:MOST_VALUES]}
    named = (x if isinstance(x, str) or id(x) in shown else repr(x.value) for x in text.parts)
    message, indices, operands = _message(["assertion failed: ", *named], shown, ())
    attrs = {"condition": holds, "message": message, "values": indices, "help": help}
    b.append(SHOW, operands, attrs | {"implied": True}, ())


def _parts(values: Sequence[Any], separator: str) -> Iterator[str | Field]:
    for at, value in enumerate(map(lift, values)):
        yield separator * bool(at)
        if isinstance(value, tuple | list):
            yield from ("(", *_parts(value, ", "), ")")
        elif isinstance(value, Text):
            yield from value.parts
        else:
            yield formatted(value, "!s")


def _local(x: Any) -> Any:
    """A split tensor as this unit's block, if its mesh is open."""
    b = current().builder
    is_split = isinstance(x, Value) and all(
        s.axis in b.scope.mesh.axes for s in x.type.layout.splits
    )
    return blocks.local(b, x) if is_split else x


def _message(
    parts: Sequence[str | Field], shown: dict[int, Any], extents: tuple[Int, ...]
) -> tuple[str, tuple[Int, ...], list[Value]]:
    """The attributes and operands of a `SHOW`. It leaves out tensors of other extents."""
    given = [shown[id(x)] for x in parts if isinstance(x, Field)]
    indices = tuple(
        dict.fromkeys(getattr(x, "holds", x) for x in given if not isinstance(x, Value))
    )
    tensors = (x for x in given if isinstance(x, Value) and x.type.extents in ((), extents))
    operands, message = [*dict.fromkeys(tensors)], ""
    first = len(indices) + len(operands)
    position = ", ".join(f"{{{first + dim}}}" for dim in range(len(extents)))
    for part in parts:
        if isinstance(part, str):
            message += part.replace("{", "{{").replace("}", "}}")
        elif not isinstance(x := shown[id(part)], Value):
            message += f"{{{indices.index(getattr(x, 'holds', x))}:{_spec(part, DType.i64)}}}"
        elif x in operands:
            message += f"[{position}]=" * bool(x.type.rank and position)
            message += f"{{{len(indices) + operands.index(x)}:{_spec(part, x.type.dtype)}}}"
            position *= not x.type.rank
        else:
            message += "..."
    return message, indices, operands


def _spec(field: Field, dtype: DType) -> str:
    """A format that Python and C read alike."""
    kinds, default = ("efg", "g" if field.spec else ".7g") if dtype.is_float else ("dx", "d")
    precision = r"(\.\d{1,2})?" * dtype.is_float
    if not (match := re.fullmatch(rf"(\+?0?\d{{0,2}}{precision})(?P<kind>[{kinds}])?", field.spec)):
        raise ProgramError(
            f"a run-time {dtype} cannot have the format `{field.spec}`",
            help=f"give a width, and one of the types `{kinds}`, as in `{{x:8{kinds[1]}}}`",
        )
    kind = match["kind"] or default
    return match[1] + ("u" if kind == "d" and dtype is DType.u64 else kind)
