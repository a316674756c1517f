"""Feeds finished sums to the elementwise ops that follow a matmul."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from tilewright.backends.cpu import spelling, sweep
from tilewright.backends.cpu.body import FULL, Body
from tilewright.backends.cpu.matmul.product import Product
from tilewright.lower.nest import Term

_WAYS, _LONG_CHAIN = 4, 32


def store_rows(
    body: Body,
    product: Product,
    sums: Mapping[Term, str],
    pitch: str,
    first: str,
    count: str,
    start: str,
) -> None:
    """Stores `count` rows from `first`, and columns `start` to `right`. Each of `sums` holds those
    rows from column `left` on, `pitch` words apart."""

    def fetch(area: str) -> str:
        place = f"{area} + r * {pitch} + ({body.index(product.column)} - left)"
        return f"*({spelling.vector_type(product.total)} *)({place})"

    body.overrides.update({term: functools.partial(fetch, area) for term, area in sums.items()})
    with body.block(f"for (int64_t r = 0; r < {count}; r++)", {product.row: f"({first} + r)"}):
        if _is_long_chain(body):
            body.add(f"int64_t done = {start};")
            with body.block(f"for (; done + {_WAYS} * {FULL} <= right; done += {_WAYS} * {FULL})"):
                places = [{product.column: f"(done + {way} * {FULL})"} for way in range(_WAYS)]
                body.interleave(places, lambda _: body.store())
            start = "done"
        sweep.vectors(body, start, "right", lambda _: body.store())


def _is_long_chain(body: Body) -> bool:
    """Whether vectors should take turns: a processor sees too little of the next one to overlap."""
    values, outs = zip(*body.nest.stores, strict=True)
    terms = sweep.computed(body, values)
    accesses = [*outs, *(term.access for term in terms if term.access)]
    is_long = len(terms) >= _LONG_CHAIN * len(values)
    return is_long and not any(x.guards or x.jumps for x in accesses)
