"""Folds into a convolution or a pool what stands next to it: padding before, and a norm after."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tilewright import sym
from tilewright.ir import DType, Function, Node, Region, Value
from tilewright.ir.rewrite import Rewriter
from tilewright.ops import elementwise as ew
from tilewright.ops import generate, sliding, views
from tilewright.ops.conv import CONV, CONV2D, CONV_TRANSPOSE
from tilewright.ops.unfold import UNFOLD, Walk, may_leave

_LAYERS = (CONV, CONV2D, CONV_TRANSPOSE)


def fold_pads(function: Function) -> Function:
    """Windows over a padded tensor become windows that leave the tensor itself."""
    if not any(node.op is UNFOLD and _padder(node, node.operands[0]) for node in function.walk()):
        return function
    return _PadFolder().run(function)


def _padder(windows: Node, x: Value) -> Node | None:
    pad = x.node
    if "slides" not in windows.attrs or pad is None or pad.op is not UNFOLD:
        return None
    source = pad.operands[0].type
    if pad.attrs["walks"] != tuple(map(Walk, range(source.rank))):
        return None
    for dim, start in enumerate(pad.attrs["starts"]):
        crops = not (
            sym.proves_le(start, 0)
            and sym.proves_le(source.extents[dim], start + x.type.extents[dim])
        )
        differs = repr(float(pad.attrs["fill"])) != repr(float(windows.attrs["fill"]))
        if (crops or differs) and may_leave(windows.attrs, windows.result.type, x.type, dim):
            return None
        is_walked_down = any(
            at == dim and sym.lower_bound(step) < 0 for at, step in windows.attrs["walks"]
        )
        if is_walked_down:
            return None
    return pad


class _PadFolder(Rewriter):
    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        if node.op is not UNFOLD or (pad := _padder(node, operands[0])) is None:
            return super().rewrite(node, operands)
        starts = tuple(map(sum, zip(node.attrs["starts"], pad.attrs["starts"], strict=True)))
        attrs = {**node.attrs, "starts": starts, "fill": pad.attrs["fill"]}
        return self.clone(node, pad.operands, attrs)


def fold_norms(function: Function, bound: Collection[int]) -> Function:
    """Constant factors and terms for each channel join a convolution's constant weight and bias."""
    if not bound or not any(node.op in _LAYERS for node in function.body.nodes):
        return function
    return _NormFolder(function.body, bound).run(function)


class _NormFolder(Rewriter):
    def __init__(self, body: Region, bound: Collection[int]) -> None:
        super().__init__()
        self.constants = {body.params[at] for at in bound}
        for node in body.nodes:
            if not (node.regions or node.variables) and self.constants.issuperset(node.operands):
                self.constants.update(node.results)
        readers = {x: node for node in body.nodes for x in node.inputs if body.use_counts[x] == 1}
        self.chains: dict[Node, list[Node]] = {}
        """A layer and the ops that follow it, by the last of those."""
        for node in filter(self.is_layer, body.nodes):
            chain = [node]
            while (reader := readers.get(chain[-1].result)) and self.is_affine(reader):
                chain.append(reader)
            if any(link.op in (ew.MUL, ew.DIV) for link in chain):
                self.chains[chain[-1]] = chain
        self.folded = {link for chain in self.chains.values() for link in chain[:-1]}

    def is_layer(self, node: Node) -> bool:
        if node.op not in _LAYERS or node.result.type.dtype is not DType.f32:
            return False
        is_plain = node.op is not CONV_TRANSPOSE or node.attrs["groups"] == 1
        return (
            is_plain
            and self.constants.issuperset(node.operands[1:])
            and node.result not in self.constants
        )

    def is_affine(self, node: Node) -> bool:
        if node.op not in (ew.ADD, ew.SUB, ew.MUL, ew.DIV):
            return False
        x, other = node.operands[:: -1 if node.operands[0] in self.constants else 1]
        if other not in self.constants or not x.type.same_elements(node.result.type):
            return False
        type = other.type.padded(x.type.rank)
        is_per_channel = all(type.is_unit(dim) for dim in range(type.rank) if dim != 1)
        return is_per_channel and (x is node.operands[0] or node.op in (ew.ADD, ew.MUL))

    def visit(self, node: Node) -> None:
        if node in self.chains:
            self.b.span = self.chains[node][0].span
            self.bind(node, [self.fold(*self.chains[node])])
        elif node not in self.folded:
            super().visit(node)

    def fold(self, layer: Node, *chain: Node) -> Value:
        b, rank = self.b, layer.result.type.rank
        x, weight, *bias = self.lookup(layer.operands)
        channels = layer.result.type.taking([1]).unplaced()
        scale, shift = (
            generate.fill(b, channels, 1),
            bias[0] if bias else generate.fill(b, channels, 0),
        )
        for node in chain:
            (other,) = self.lookup([x for x in node.operands if x in self.constants])
            other = views.permute(b, views.pad_rank(b, other, rank), [1])
            shift = node.op(b, shift, other)  # type: ignore[operator]
            if node.op in (ew.MUL, ew.DIV):
                scale = node.op(b, scale, other)
        scale = views.along(b, sliding.in_memory(b, scale), int(layer.op is CONV_TRANSPOSE), rank)
        return self.clone(layer, [x, ew.MUL(b, weight, scale), shift], layer.attrs)[0]
