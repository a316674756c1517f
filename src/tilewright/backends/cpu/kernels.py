"""Gives each nest its form and its choices, and has a kernel's C written."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tilewright import sym
from tilewright.backends.cpu.body import Body, KernelText
from tilewright.backends.cpu.choices import (
    MatmulChoices,
    SweepChoices,
    for_sweep,
    leaves_lanes_idle,
)
from tilewright.backends.cpu.costs import NEVER_THREADED, fits_tile, sharing_loop, transposed_loads
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.matmul.product import Product, find_product
from tilewright.backends.cpu.matmul.thin import ThinKernel
from tilewright.backends.cpu.matmul.tiled import TiledKernel
from tilewright.backends.cpu.matmul.weights import PanelPacker
from tilewright.backends.cpu.ordered import ordered_kernel
from tilewright.backends.cpu.quantized.kernel import quantized_kernels
from tilewright.backends.cpu.quantized.packing import Packer, Packing, packing_kernel
from tilewright.backends.cpu.rows import RowKernel
from tilewright.backends.cpu.scatters import scatter_kernel
from tilewright.backends.cpu.space import pick_choices
from tilewright.backends.cpu.strips import StripKernel
from tilewright.backends.cpu.sweep import streamable, with_longer_rows
from tilewright.backends.cpu.transposes import transpose_kernel
from tilewright.backends.cpu.windows import WindowKernel
from tilewright.lower import host, kernels
from tilewright.lower.kernels import KernelTable, Nesting
from tilewright.lower.nest import Nest
from tilewright.lower.ordered import OrderedNest
from tilewright.schedule.decisions import Decisions
from tilewright.sym import Int, Var

_SMALL_MATRIX = 1 << 12
"""With no more elements than this, an operand does not earn a kernel for each number of rows."""


@dataclass(frozen=True, eq=False, kw_only=True)
class NestKernel(host.Kernel):
    subject: Nest | Product = field(repr=False)
    """What its choices were made for."""
    form: Nest | Product | Packing = field(repr=False)
    """Its body with its loops in their roles, reading packed weights where there are any."""


def form_kernels(
    program: host.HostProgram, decisions: Decisions, isa: Isa, threads: int
) -> host.HostProgram:
    """Packing a bound weight joins the work before the first call."""
    table, weights = KernelTable(program, offsets=False), PanelPacker()
    packer = Packer(isa)

    def form_nest(compute: host.Compute, context: Nesting, packs: bool = True) -> host.Launch:
        nest = compute.nest.without_kept_jumps().coalesced()
        if isinstance(nest, OrderedNest) and not nest.reduced:  # it has no choices
            return launch(compute, nest, nest, for_sweep(nest, isa), compute.summary, {})
        product = find_product(nest, isa.lanes)
        form = subject = product or nest
        kind = kernels.kind_of(nest, product is not None)
        define = functools.partial(
            pick_choices, kernel=form, isa=isa, threads=threads, context=context
        )
        shown = compute._replace(nest=product.nest if product else nest)
        site = kernels.choose(decisions, kind, form, shown, context, define)
        choices = site.result
        if product and choices.is_default and leaves_lanes_idle(product):
            choices = replace(for_sweep(nest, isa), thread_cycles=choices.thread_cycles)
            product, form, subject = None, nest, nest
        if (
            not packs
            and not nest.reduced
            and not nest.scatter
            and isinstance(choices, SweepChoices)
        ):
            choices = replace(choices, takes_sizes=True)
        compute, values = table.general(compute)
        if values:
            product = find_product(compute.nest, isa.lanes) if product else None
            form = product or compute.nest
        if product and isinstance(choices, MatmulChoices):
            form = product.transposed() if choices.transposes else product
            if packs and choices.packs_weights:
                packed = packer.bind(form) if choices.is_default else None
                form = packed or weights.bind(form, choices.tile_vectors * isa.lanes)
        if context.is_threaded and choices.thread_cycles != NEVER_THREADED:
            site.unmet["threads"] = "it runs in a parallel loop, each trip of which has one thread"
        for variant in _variants(form, isa, choices) if site.wishes else ():
            site.unmet.update(variant.text.unmet)
        return launch(compute, subject, form, choices, kind, values)

    def launch(
        compute: host.Compute,
        subject: Nest | Product,
        form: Nest | Product | Packing,
        choices: object,
        kind: str,
        values: Mapping[Var, int],
    ) -> host.Launch:
        facts = kernels.nest_facts(compute)
        define = functools.partial(NestKernel, subject=subject, form=form, choices=choices, **facts)
        kernel, renaming = table.find((compute, form, choices), define)
        name = table.name(compute.span, compute.result or kind)
        return kernels.nest_launch(compute, name, values, kernel, renaming)

    unpacked = functools.partial(form_nest, packs=False)
    preparation = kernels.as_launches(program.preparation, Nesting(0.0), table, unpacked)
    body = kernels.as_launches(program.body, Nesting(), table, form_nest)
    packings: list[Nest | Packing] = [*weights.copies.values(), *packer.packings.values()]
    for form in packings:
        copy = form.nest if isinstance(form, Packing) else form
        compute = host.Compute(copy, None, "copy")
        choices = replace(for_sweep(copy, isa), takes_sizes=True)
        preparation.append(launch(compute, copy, form, choices, "pack_weight", {}))
    return program._replace(body=body, preparation=preparation)


class KernelVariant(NamedTuple):
    """A launch runs the first of its kernel's variants whose condition holds."""

    condition: Int
    suffix: str
    text: KernelText


def write_kernel(kernel: NestKernel, isa: Isa) -> list[KernelVariant]:
    return _variants(kernel.form, isa, kernel.choices)


def _variants(form: Nest | Product | Packing, isa: Isa, choices: Any) -> list[KernelVariant]:
    if isinstance(form, Packing):
        return [KernelVariant(1, "", packing_kernel(form, isa, choices))]
    if isinstance(form, Product):
        return _matmul_variants(form, isa, choices)
    return [KernelVariant(1, "", _sweep(form, isa, choices))]


def _sweep(nest: Nest, isa: Isa, choices: SweepChoices) -> KernelText:
    if nest.scatter:
        return scatter_kernel(nest, isa, choices)
    if isinstance(nest, OrderedNest) and not nest.reduced:
        return ordered_kernel(nest, isa, choices)
    if choices.is_default and (longer := with_longer_rows(nest, choices.vector_axis, isa)):
        nest, choices = longer[0], replace(choices, vector_axis=longer[1])
    body = Body(nest, isa, choices.vector_axis)
    body.takes_sizes = choices.takes_sizes
    body.streamed = streamable(nest, choices)
    if choices.stream_bytes and not body.streamed:
        body.unmet["streams"] = "it needs a whole result of f32 that the kernel does not read"
    if transposed_loads(nest, choices.vector_axis, isa)[1]:
        return transpose_kernel(body, choices)
    row = sharing_loop(nest, choices.vector_axis) if choices.is_default else None
    if row is not None or (nest.slides and fits_tile(nest, choices.vector_axis)):
        return WindowKernel(body, choices, row).write()
    writer = RowKernel if choices.vector_axis in nest.reduced else StripKernel
    return writer(body, choices).write()


def _matmul_variants(product: Product, isa: Isa, choices: MatmulChoices) -> list[KernelVariant]:
    if found := quantized_kernels(product, isa, choices):
        return [*map(KernelVariant._make, found)]
    rows, most = product.nest.extents[product.row], product.most(product.row)
    limits = [most] if 0 < most <= choices.thin_rows else []
    is_open = any(var.kind is sym.VarKind.DIM for var in sym.free_vars([rows]))
    if is_open and product.most(product.column) * product.most(product.depth) > _SMALL_MATRIX:
        sizes = (product.fewest_rows, choices.thin_rows)
        limits = sorted({min(limit, most, choices.thin_rows) for limit in sizes})
    variants = [
        KernelVariant(
            sym.less_equal(rows, n), "_thin", ThinKernel(product, isa, choices, n).write()
        )
        for n in limits
        if n >= max(1, sym.lower_bound(rows))
    ]
    if not variants or most > choices.thin_rows:
        variants.append(KernelVariant(1, "", TiledKernel(product, isa, choices).write()))
    return variants
