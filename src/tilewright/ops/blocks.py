"""Where a value that varies along a mesh axis meets one that is split along it.

Each unit then works on its own block. The result stays in that form, one block per unit, until
something needs the whole tensor; so a loop that updates split state from varying data holds no
exchange between units.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.ir import Attrs, Builder, Node, Op, TensorType, Value
from tilewright.ir.indexing import IndexingMaps, keeping
from tilewright.layout import Block, MeshAxis, Split, varying_axes
from tilewright.ops import specs, views


class Assemble(Op):
    """Joins the units' tensors along `block.dim` into one that is split along `block.axis`."""

    linear = ((0,),)

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        return (_assembled(operands[0], attrs["block"]),)

    def indexing(self, node: Node) -> IndexingMaps:
        source = node.operands[0].type
        kept = {dim: dim for dim in range(source.rank) if dim != node.attrs["block"].dim}
        return IndexingMaps([keeping(source, kept)])

    def merges(self, attrs: Attrs) -> frozenset[MeshAxis]:
        return frozenset((attrs["block"].axis,))


ASSEMBLE = Assemble("assemble")


def _assembled(type: TensorType, block: Block) -> TensorType:
    layout = replace(
        type.layout,
        splits=(Split(block.axis, block.dim), *type.layout.splits),
        blocks=tuple(other for other in type.layout.blocks if other.axis is not block.axis),
        varies=type.varies - {block.axis},
    )
    return replace(type.resized(block.dim, block.capacity, block.extent), layout=layout)


def global_type(type: TensorType) -> TensorType:
    """The type as the program sees it: shapes are always global."""
    for block in reversed(type.layout.blocks):
        type = _assembled(type, block)
    return type


def block_type(type: TensorType, axis: MeshAxis, dim: int) -> TensorType:
    """The type of one unit's block."""
    capacity, extent = type.shape[dim], type.extents[dim]
    length = sym.ceildiv(capacity, axis.size)
    layout = replace(
        type.layout,
        splits=tuple(split for split in type.layout.splits if split.axis is not axis),
        blocks=(*type.layout.blocks, Block(axis, dim, capacity, extent)),
        varies=type.varies | {axis},
    )
    valid = sym.maximum(0, sym.minimum(length, extent - axis * length))
    return replace(type.resized(dim, length, valid), layout=layout)


def take(b: Builder, x: Value, axis: MeshAxis, dim: int) -> Value:
    """This unit's block of `x`."""
    like = block_type(x.type, axis, dim)
    starts = [axis * like.shape[dim] if at == dim else 0 for at in range(like.rank)]
    return views.window(b, x, like, starts, block=like.layout.blocks[-1])


def local(b: Builder, x: Value) -> Value:
    """This unit's block of `x`, as a tensor whose shape is that of the block."""
    for axis, dim in specs.tensor(x, "local").type.layout.splits:
        if axis not in b.scope.mesh.axes:
            raise ProgramError(
                f"this tensor is split along `{axis}`, and that mesh is not open here",
                help="call `tf.local` inside the `with` block of the mesh",
            )
        x = take(b, x, axis, dim)
    return views.window(b, x, x.type, local=True) if x.type.layout.blocks else x


def assemble(b: Builder, x: Value, block: Block) -> Value:
    if block.axis in b.scope.control:
        raise ProgramError(
            f"this needs the blocks of all units along `{block.axis}`, but not all get here",
            help=f"move it out of the loop or `if` that depends on `{block.axis}`",
        )
    if block.axis in varying_axes(_assembled(x.type, block).extents):
        raise ProgramError(
            f"the units along `{block.axis}` hold blocks of different valid sizes, "
            "which do not form one tensor",
            help="reduce over the clipped axis first",
        )
    return b.emit(ASSEMBLE, x, block=block)


def settle(b: Builder, x: Value, dims: Collection[int] | None = None) -> Value:
    """`x` with its blocks assembled: all of them, or those along `dims`."""
    for block in reversed(x.type.layout.blocks):
        if dims is None or block.dim in dims:
            x = assemble(b, x, block)
    return x


def meet(
    b: Builder, operands: Sequence[Value], labels: Sequence[Sequence[Hashable]] = ()
) -> list[Value]:
    """The operands of one op, cut to this unit's blocks wherever a split meets a varying value.

    `labels` names each operand's axes; axes with one label are indexed together. By default, the
    operands broadcast against each other.
    """
    varying = b.scope.control.union(*(operand.type.varies for operand in operands))
    result = list(operands)
    if not varying:
        return result
    labels = labels or [range(-operand.type.rank, 0) for operand in operands]
    cuts: dict[MeshAxis, Hashable] = {}
    for blocks_first in (True, False):
        for operand, names in zip(operands, labels, strict=True):
            layout = operand.type.layout
            for cut in layout.blocks if blocks_first else layout.splits:
                cuts.setdefault(cut.axis, names[cut.dim])
    order = list(cuts.items())
    for at, (axis, label) in enumerate(order):
        if any(later in varying and name == label for later, name in order[at:]):
            result = _cut(b, result, labels, axis, label)
    return result


def _cut(
    b: Builder,
    operands: list[Value],
    labels: Sequence[Sequence[Hashable]],
    axis: MeshAxis,
    label: Hashable,
) -> list[Value]:
    result = []
    capacities = []
    for x, names in zip(operands, labels, strict=True):
        block = next((block for block in x.type.layout.blocks if block.axis is axis), None)
        if block and names[block.dim] != label:
            x, block = settle(b, x), None
        if block:
            capacities.append(block.capacity)
        elif label in names:
            dim = names.index(label)
            if x.type.shape[dim] != 1 or Split(axis, dim) in x.type.layout.splits:
                capacities.append(x.type.shape[dim])
                x = take(b, x, axis, dim)
        result.append(x)
    if len(set(capacities)) > 1:
        raise ProgramError(
            f"axes of sizes {' and '.join(map(str, capacities))} meet, split along `{axis}`",
            help="shapes are global: give each operand the whole size, or size 1",
        )
    return result
