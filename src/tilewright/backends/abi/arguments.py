"""The tensors of an exported function, and the C that finds the dimensions from their shapes."""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tilewright import sym
from tilewright.backends.abi.spelling import literal, number
from tilewright.ir import DType, Function
from tilewright.sym import Int, Var


class Role(enum.Enum):
    WEIGHT = "weight"
    INPUT = "input"
    DONATED = "donated"
    RESULT = "result"
    ALIAS = "a result that is left in a donated argument"


class CTensor(NamedTuple):
    """A parameter or a result. In the C, it is `x[at]`."""

    at: int
    name: str
    role: Role
    dtype: DType
    shape: tuple[Int, ...]
    home: int
    """The slot whose memory it has."""

    @property
    def label(self) -> str:
        return self.name if self.role is Role.RESULT else f"argument `{self.name}`"

    def declared(self, alignment: int) -> str:
        """Its `abi_declared`."""
        name, size = self.dtype.name, self.dtype.itemsize
        fields = [literal(self.label), f"TILEWRIGHT_{name.upper()}", literal(name), size]
        is_written = self.role in (Role.DONATED, Role.RESULT)
        fields += [max(size, alignment), len(self.shape), int(is_written)]
        return f"{{{', '.join(map(str, fields))}}},"


def slots_of(
    function: Function, donated: Collection[int], aliases: Mapping[int, int]
) -> list[CTensor]:
    slots = []
    for at, (param, value) in enumerate(zip(function.params, function.body.params, strict=True)):
        role = Role.WEIGHT if param.is_const else Role.DONATED if at in donated else Role.INPUT
        slots.append(CTensor(at, param.name, role, value.type.dtype, value.type.stored_shape, at))
    results = function.body.results
    for n, value in enumerate(results):
        name, at = f"result {n}" if len(results) > 1 else "result", len(slots)
        role = Role.ALIAS if n in aliases else Role.RESULT
        slots.append(
            CTensor(at, name, role, value.type.dtype, value.type.stored_shape, aliases.get(n, at))
        )
    return slots


def checks(slots: Sequence[CTensor], names: Mapping[Var, str], known: set[Var]) -> list[str]:
    """Statements that check these tensors' types and shapes. They solve for each dimension that
    some axis is linear in, and it joins the `known` ones. An axis that has others is skipped."""
    lines = [f"abi_check_type(x[{slot.at}], abi_tensors + {slot.at})" for slot in slots]
    pending = [(slot.at, axis, size) for slot in slots for axis, size in enumerate(slot.shape)]
    pending.sort(key=lambda axis: not isinstance(axis[2], Var))
    while True:
        left = []
        for at, axis, size in pending:
            place, unknown = f"x[{at}], abi_tensors + {at}, {axis}", sym.free_vars([size]) - known
            if not unknown:
                lines.append(f"abi_check_size({place}, {number(size, names)})")
                continue
            var, *others = unknown
            slope = sym.terms_of(size).get((var,), 0)
            if others or var in sym.free_vars([offset := size - slope * var]):
                left.append((at, axis, size))
                continue
            line, ends = (slope, offset), (sym.lower_bound(var), sym.upper_bound(var))
            given = [*(number(n, names) for n in line), literal(var.name)]
            given += [number(n, names) for n in ends]
            lines.append(f"abi_solve({place}, {', '.join(given)}, &{names[var]})")
            known.add(var)
        if len(left) == len(pending):
            return [f"ABI_TRY({line});" for line in lines]
        pending = left
