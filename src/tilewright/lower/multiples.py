"""What a check says of an open dimension. Past one that `n` is a multiple of 128, a loop of `n`
trips is one of `128 * (n // 128)`, and can be split to meet the loops over its groups."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from tilewright import sym
from tilewright.ir.graph import reachable
from tilewright.lower.nest import Access, Nest
from tilewright.sym import Int, Var, VarKind


def whole_multiples(condition: Int) -> dict[Var, Int]:
    """Each dimension that the condition requires to be a multiple of a number, written as one."""
    found: dict[Var, Int] = {}
    for part in sorted(reachable([condition], _parts), key=str):
        if isinstance(part, sym.Apply) and part.function in ("floordiv", "mod"):
            var, size = part.args
            if (
                isinstance(var, Var)
                and var.kind is VarKind.DIM
                and isinstance(size, int)
                and size > 1
            ):
                whole, rest = Var("whole", 0, var.hi, var.kind), Var("rest", 1, size - 1, var.kind)
                if sym.upper_bound(sym.substitute(condition, {var: whole * size + rest})) == 0:
                    found[var] = size * sym.floordiv(var, size)
    return found


def _parts(value: Int) -> Iterable[Int]:
    return value.args if isinstance(value, sym.Apply) else sym.atoms_of(value)


def with_sizes(nest: Nest, sizes: Mapping[Var, Int]) -> Nest:
    def changed(access: Access) -> Access:
        strides = tuple(
            None if step is None else sym.substitute(step, sizes) for step in access.strides
        )
        return access._replace(offset=sym.substitute(access.offset, sizes), strides=strides)

    extents = tuple(sym.substitute(extent, sizes) for extent in nest.extents)
    return replace(nest.with_accesses(changed), extents=extents) if sizes else nest
