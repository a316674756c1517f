"""Moves neighbouring elements as one word, where a nest takes the even and the odd ones apart.

Rotary embeddings in pairs, and complex numbers, would otherwise read and write with a stride of 2.
"""

from __future__ import annotations

from tilewright import sym
from tilewright.ir import DType
from tilewright.lower.nest import CONSTANT, LOAD, Access, Nest, Store, Term
from tilewright.ops import elementwise as ew
from tilewright.ops.bits import unsigned
from tilewright.sym.bounds import alignment


def in_words(nest: Nest) -> Nest:
    if nest.scatter or not any(2 in access.strides for access in nest.accesses):
        return nest
    loads = {x.access: x for x in nest.terms if x.op is LOAD and x.access and not x.args}
    changes = {}
    for even in loads:
        if (odd := _next(even)) in loads and (words := _words(even)):
            word, bits = Term(LOAD, words.dtype, access=words), even.dtype.bits
            changes[loads[even]] = _retyped(word.cast(unsigned(bits)), even.dtype)
            high = Term(ew.SHIFT_RIGHT, word.dtype, (word, Term(CONSTANT, word.dtype, value=bits)))
            changes[loads[odd]] = _retyped(high.cast(unsigned(bits)), even.dtype)
    values = {out: term for term, out in nest.replacing(changes).stores}
    stores: list[Store] = []
    for out, value in values.items():
        if (odd := _next(out)) in values and (words := _words(out)):
            wide, bits = words.dtype, out.dtype.bits
            low, high = (_retyped(x, unsigned(bits)).cast(wide) for x in (value, values[odd]))
            high = Term(ew.SHIFT_LEFT, wide, (high, Term(CONSTANT, wide, value=bits)))
            stores.append((Term(ew.BIT_OR, wide, (low, high)), words))
        elif not ((even := _next(out, -1)) in values and _words(even)):
            stores.append((value, out))
    return nest.storing(stores) if changes or len(stores) < len(values) else nest


def _next(access: Access, step: int = 1) -> Access:
    return access._replace(offset=access.offset + step)


def _words(even: Access) -> Access | None:
    steps = (even.offset, *map(even.step, even.axes))
    is_plain = even.dtype.bits in (16, 32) and not (even.guards or even.jumps)
    if not is_plain or 2 not in even.strides or any(alignment(step) % 2 for step in steps):
        return None
    strides = tuple(step if step is None else sym.floordiv(step, 2) for step in even.strides)
    return Access(even.buffer, unsigned(2 * even.dtype.bits), sym.floordiv(even.offset, 2), strides)


def _retyped(term: Term, dtype: DType) -> Term:
    return term if term.dtype is dtype else Term(ew.REINTERPRET, dtype, (term,))
