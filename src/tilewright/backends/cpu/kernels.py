"""Chooses the form of each launch, and has it written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilewright import sym
from tilewright.backends.cpu.body import Body, KernelText, Pointer
from tilewright.backends.cpu.choices import Choices, Chooser, MatmulChoices, SweepChoices, for_sweep
from tilewright.backends.cpu.costs import turned_loads
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.matmul.product import Product, find_product
from tilewright.backends.cpu.matmul.thin import thin_kernel
from tilewright.backends.cpu.matmul.tiled import tiled_kernel
from tilewright.backends.cpu.matmul.weights import Weights
from tilewright.backends.cpu.rows import row_kernel
from tilewright.backends.cpu.strips import strip_kernel
from tilewright.backends.cpu.sweep import streamable
from tilewright.backends.cpu.transposes import turn_kernel
from tilewright.lower.families import generalized
from tilewright.lower.nest import Nest
from tilewright.sym import Int, Var

_SMALL_MATRIX = 1 << 12
"""With no more elements than this, an operand does not earn a kernel for each number of rows."""


class Variant(NamedTuple):
    """A launch runs the first of its variants whose condition holds."""

    condition: Int
    stem: str
    text: KernelText


class Written(NamedTuple):
    variants: list[Variant]
    choices: Choices


def write_kernels(
    nests: Sequence[Nest], isa: Isa, choose: Chooser, weights: Weights | None
) -> dict[Nest, Written]:
    members, written = generalized(nests, offsets=False), {}
    for nest in nests:
        plain = nest.without_kept_jumps().coalesced()
        choices = choose(find_product(plain, isa.lanes) or plain, isa)
        general, values = members.get(nest, (plain, {}))
        variants = _write(general, isa, choices, weights)
        written[nest] = Written([_bound(variant, values) for variant in variants], choices)
    return written


def _bound(variant: Variant, values: Mapping[Var, int]) -> Variant:
    arguments = [
        x if isinstance(x, Pointer) else sym.substitute(x, values) for x in variant.text.arguments
    ]
    return variant._replace(text=variant.text._replace(arguments=arguments))


def _write(nest: Nest, isa: Isa, choices: Choices, weights: Weights | None) -> list[Variant]:
    if isinstance(choices, SweepChoices):
        stem = "reduce" if nest.reduced else "map"
        return [Variant(1, stem, _sweep(nest, isa, choices))]
    product = find_product(nest, isa.lanes)
    assert product is not None
    product = product.transposed() if choices.transposes else product
    if weights and choices.packs_weights:
        product = weights.bind(product, choices.tile_vectors * isa.lanes)
    return _matmul_variants(product, isa, choices)


def is_product(nest: Nest, isa: Isa) -> bool:
    return find_product(nest.coalesced(), isa.lanes) is not None


def is_sweep(nest: Nest, isa: Isa) -> bool:
    return not is_product(nest, isa) and not nest.matmul


def write_copy(nest: Nest, isa: Isa) -> Written:
    """The kernel that packs a weight."""
    choices = for_sweep(nest, isa)
    return Written([Variant(1, "pack_weight", _sweep(nest, isa, choices))], choices)


def _sweep(nest: Nest, isa: Isa, choices: SweepChoices) -> KernelText:
    body = Body(nest, isa, choices.vector_axis)
    body.streamed = streamable(nest, choices)
    if turned_loads(nest, choices.vector_axis, isa)[1]:
        return turn_kernel(body, choices)
    return (row_kernel if choices.vector_axis in nest.reduced else strip_kernel)(body, choices)


def _matmul_variants(product: Product, isa: Isa, choices: MatmulChoices) -> list[Variant]:
    rows, most = product.nest.extents[product.row], product.most(product.row)
    limits = [most] if 0 < most <= choices.thin_rows else []
    is_open = any(var.kind is sym.VarKind.DIM for var in sym.free_vars([rows]))
    if is_open and product.most(product.column) * product.most(product.depth) > _SMALL_MATRIX:
        limits = sorted({min(limit, most, choices.thin_rows) for limit in (1, choices.thin_rows)})
    variants = [
        Variant(sym.less_equal(rows, limit), "thin", thin_kernel(product, isa, choices, limit))
        for limit in limits
        if limit >= max(1, sym.lower_bound(rows))
    ]
    if not variants or most > choices.thin_rows:
        variants.append(Variant(1, "matmul", tiled_kernel(product, isa, choices)))
    return variants
