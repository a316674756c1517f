"""Lets many launches that differ only in numbers share one kernel.

A kernel has its constants, extents and strides in its text, which is best for a few. A program
with a thousand results `x + 1`, `x + 2`, ... would spend its time in the C compiler. Nests that are
equal but for such numbers form a family. In a large one, each number that varies becomes a
variable, which the launch passes as an argument.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright import sym
from tilewright.ir import DType
from tilewright.ir.numerics import convert
from tilewright.lazy import np
from tilewright.lower.contraction import find_matmul
from tilewright.lower.nest import CONSTANT, INDEX, Access, Nest, Term
from tilewright.lower.ordered import OrderedNest
from tilewright.ops import elementwise as ew
from tilewright.sym import Int, Var, VarKind

_MOST_KERNELS = 16
"""A family with no more distinct members than this keeps a kernel for each."""
_SMALL = 1 << 16
"""A nest of more elements earns a kernel for its own extents and alignment."""
_ALIGNMENT = 16
_BLANK = Var("blank", 0, 1, VarKind.LOOP)


class Member(NamedTuple):
    nest: Nest
    """Coalesced, and with the family's variables."""
    values: dict[Var, int]


def generalized(nests: Iterable[Nest], *, offsets: bool) -> dict[Nest, Member]:
    """The members of large families. `offsets` says whether a kernel's text holds the positions
    at which it reads and writes."""
    listed = [nest for nest in nests if not isinstance(nest, OrderedNest) and nest.parts == 0]
    families: dict[Hashable, dict[Nest, list[int]]] = defaultdict(dict)
    for nest in listed if len(listed) > _MOST_KERNELS else ():
        form, numbers = _split(nest, offsets)
        families[form][nest] = numbers
    members = {}
    for rows in families.values():
        if len({*map(tuple, rows.values())}) > _MOST_KERNELS:
            columns = [*zip(*rows.values(), strict=True)]
            variables = {column: _variable(column) for column in dict.fromkeys(columns)}
            slots = [*map(variables.__getitem__, columns)]
            for nest, numbers in rows.items():
                members[nest] = _member(nest, offsets, slots, numbers)
    return members


def _variable(column: Sequence[int]) -> Var | None:
    lo, hi = min(column), max(column)
    return Var("n", lo, hi, VarKind.LOOP, multiple_of=math.gcd(*column)) if lo < hi else None


def _member(nest: Nest, offsets: bool, slots: Sequence[Var | None], row: Sequence[int]) -> Member:
    pending = iter(slots)
    general = _with_numbers(
        nest, offsets, lambda n, _: n if (var := next(pending)) is None else var
    )
    pairs = zip(slots, row, strict=True)
    return Member(general, {var: number for var, number in pairs if var is not None})


def _split(nest: Nest, offsets: bool) -> tuple[Hashable, list[int]]:
    """All of a nest but its buffers and its numbers; and those numbers."""
    numbers: list[int] = []

    def take(number: int, kept: int) -> Int:
        numbers.append(number)
        return _BLANK + kept

    blank = _with_numbers(nest, offsets, take)
    places = {term: at for at, term in enumerate(blank.terms)}
    terms = tuple((t.op, t.dtype, repr(t.value), *map(places.get, t.args)) for t in places)
    accesses = tuple(
        (a.dtype, a.strides, a.offset if offsets or not a.buffer else None, len(a.guards))
        for a in blank.accesses
    )
    limits = tuple(limit for a in blank.accesses for _, limit in a.guards)
    jumps = tuple(jump[1:] for a in blank.accesses for jump in a.jumps)
    return (blank.extents, blank.reduced, terms, accesses, limits, jumps, nest.scatter), numbers


def _with_numbers(nest: Nest, offsets: bool, change: Callable[[int, int], Int]) -> Nest:
    """Changes each number that may vary in a family. `change` is also given what of the number
    the members must have in common."""
    nest = nest.without_kept_jumps().coalesced()
    is_small = not nest.reduced and nest.most_points <= _SMALL
    offsets = offsets and not find_matmul(nest)

    def size(n: Int) -> Int:
        return change(n, 0) if is_small and isinstance(n, int) and n > 1 else n

    def position(offset: Int) -> Int:
        """A sum of multiples of dimensions, as in a concatenation of open sizes."""
        terms = {(): 0, **sym.terms_of(offset)}
        return sum(
            change(times, 0 if is_small else math.gcd(times, _ALIGNMENT)) * sym.product(factors)
            for factors, times in terms.items()
        )

    def moved(access: Access) -> Access:
        strides = tuple(n if n is None or not access.buffer else size(n) for n in access.strides)
        is_in_text = not access.buffer or offsets
        offset = position(access.offset) if is_in_text else access.offset
        return access._replace(offset=offset, strides=strides)

    placed = replace(nest.with_accesses(moved), extents=tuple(map(size, nest.extents)))
    constants = (term for term in placed.terms if term.op is CONSTANT)
    return placed.replacing({t: _constant(t, len(nest.extents), change) for t in constants})


def _constant(term: Term, loops: int, change: Callable[[int, int], Int]) -> Term:
    """An argument is an integer, so a float goes as the bits of an f32."""
    dtype, value = term.dtype, term.value
    if dtype.is_float:
        number = int(convert(value, dtype).astype(np.float32).view(np.int32))
    elif dtype.is_integer and isinstance(value, int) and abs(value) <= DType.i32.highest:
        number = value
    else:
        return term
    if isinstance(argument := change(number, 0), int):
        return term
    made = Term(INDEX, DType.i32, access=Access(None, DType.i32, argument, (None,) * loops))
    made = Term(ew.REINTERPRET, DType.f32, (made,)) if dtype.is_float else made
    return made if made.dtype is dtype else Term(ew.CAST, dtype, (made,))
