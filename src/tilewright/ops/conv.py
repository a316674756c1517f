"""Convolution, its transpose and the gradient of its weight. Each is one sum of products.

All three relate an image `[N, C, *sizes]`, a weight `[O, C / groups, *taps]` and a result
`[N, O, *windows]`, and compute one of them from the other two.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.ir import Attrs, Builder, Count, DType, Evaluate, Node, TensorType, Value
from tilewright.ir.indexing import IndexingMaps, keeping
from tilewright.ir.numerics import widen
from tilewright.ir.types import show_shape
from tilewright.lazy import Array, np
from tilewright.ops import blocks, shapes, sliding, specs, views
from tilewright.ops import elementwise as ew
from tilewright.ops.composite import Composite
from tilewright.ops.reduce import SUM
from tilewright.ops.sliding import Leg, Phases, Slide
from tilewright.ops.unfold import Walk
from tilewright.sym import Int

_T = TypeVar("_T")


class Convolution(Composite):
    """A third operand is a bias, with one element for each channel of the result."""

    def slides(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[Slide, ...]:
        slides: tuple[Slide, ...] = attrs["slides"]
        return slides

    def roles(self, first: _T, second: _T, own: _T) -> tuple[_T, _T, _T]:
        """Its two operands and its own result, as the image, the weight and the forward result."""
        return first, second, own

    def terms(self, node: Node) -> Int:
        """The most products in one sum."""
        return sym.product(node.operands[1].type.extents[1:])

    def indexing(self, node: Node) -> IndexingMaps:
        image, *others = (operand.type for operand in node.operands)
        return IndexingMaps([keeping(image, {0: 0}), *(keeping(type, {}) for type in others)])

    def counts(self, node: Node) -> tuple[Count, ...]:
        _, weight, result = self.roles(*(x.type for x in (*node.operands[:2], node.result)))

        def products(out: Sequence[Int], filters: Sequence[Int]) -> tuple[Int, ...]:
            return out[0] * sym.product(out[2:]), out[1], sym.product(filters[1:])

        space = replace(
            result,
            shape=products(result.shape, weight.shape),
            extents=products(result.extents, weight.extents),
        )
        return (Count("matmul", space, 2),)


class _Forward(Convolution):
    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        type, weight = operands[:2]
        type = replace(type, layout=type.layout.moved({0: 0}.get))
        type = sliding.with_spatial(type, sliding.counted(type, self.slides(operands, attrs)))
        channels = weight.taking([None, 0, *[None] * (type.rank - 2)])
        layout = type.layout.join([type.layout, channels.layout])
        return (replace(type.resized(1, *shapes.axis_of(weight, 0)), layout=layout),)

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        x, weight, *bias = map(widen, operands)
        groups, shape = node.attrs["groups"], [*map(number, node.result.type.extents)]
        slides = self.slides([x.type for x in node.operands], node.attrs)
        total = np.zeros(shape)
        for tap, seen in sliding.held(x, slides, shape[2:], number):
            total += (_filters(weight[tap], groups) @ _grouped(seen, groups)).reshape(shape)
        return _plus(total, bias)

    def expand(self, b: Builder, operands: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        x, weight, *bias = operands
        types, groups = [operand.type for operand in operands], attrs["groups"]
        (type,), slides = self.infer(types, attrs), self.slides(types, attrs)
        seen = sliding.patches(
            b,
            x,
            _lead(x, groups, 2),
            slides,
            sliding.spatial(type, slides),
            **_hints(weight.type, groups),
        )
        count, rank = len(slides), weight.type.rank
        if groups == 1:
            filters = views.permute(b, weight, [1, 0, *[None] * count, *range(2, rank)])
        else:
            _, depth, *taps = sliding.legs_of(weight.type, rank)
            units = [Leg(Walk(dim)) for dim in range(2, rank)]
            group, channel = _split(weight, 0, groups)
            filters = sliding.unfolded(b, weight, [group, depth, channel, *units, *taps])
        total = SUM(b, _product(b, seen, filters), [2, *range(-count, 0)])
        return [_finished(b, total, bias, type)]


class _Conv2d(_Forward):
    """With two axes that are padded evenly, under the attributes of PyTorch's."""

    def slides(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[Slide, ...]:
        options = (attrs[key] for key in ("stride", "dilation", "padding", "padding"))
        return tuple(map(Slide, map(sym.upper_bound, operands[1].extents[2:]), *options))


class _Transposed(Convolution):
    """The image, whose last axes have the capacities and extents `sizes`."""

    def roles(self, first: _T, second: _T, own: _T) -> tuple[_T, _T, _T]:
        return own, second, first

    def terms(self, node: Node) -> Int:
        channels, _, *taps = node.operands[1].type.extents
        return sym.floordiv(channels, node.attrs["groups"]) * sym.product(taps)

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        type, weight = operands[:2]
        type = replace(type, layout=type.layout.moved({0: 0}.get))
        channels = (size * attrs["groups"] for size in shapes.axis_of(weight, 1))
        return (sliding.with_spatial(type, attrs["sizes"]).resized(1, *channels),)

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        y, weight, *bias = map(widen, operands)
        groups, shape = node.attrs["groups"], [*map(number, node.result.type.extents)]
        total, slides = np.zeros(shape), node.attrs["slides"]
        for tap, windows, elements in sliding.meetings(slides, y.shape[2:], shape[2:], number):
            terms = _filters(weight[tap], groups).swapaxes(1, 2) @ _grouped(y[windows], groups)
            total[elements] += terms.reshape(total[elements].shape)
        return _plus(total, bias)

    def expand(self, b: Builder, operands: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        y, weight, *bias = operands
        (type,), groups = self.infer([x.type for x in operands], attrs), attrs["groups"]
        lead = [*_split(weight, 0, groups), sliding.legs_of(weight.type, 2)[1]]

        def terms(phases: Sequence[Phases]) -> Value:
            seen = sliding.in_phases(
                b, y, _lead(y, groups, 2), phases, Phases.windows, **_hints(weight.type, groups)
            )
            return _product(b, seen, sliding.in_phases(b, weight, lead, phases, Phases.weights))

        total = sliding.overlap_add(b, attrs["slides"], attrs["sizes"], terms, [2])
        return [_finished(b, total, bias, type)]


class _WeightGradient(Convolution):
    """The weight, from the image and the result."""

    def roles(self, first: _T, second: _T, own: _T) -> tuple[_T, _T, _T]:
        return first, own, second

    def terms(self, node: Node) -> Int:
        batch, _, *windows = node.operands[1].type.extents
        return batch * sym.product(windows)

    def indexing(self, node: Node) -> IndexingMaps:
        return IndexingMaps([keeping(operand.type, {}) for operand in node.operands])

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        x, y = operands
        depth = sym.floordiv(x.extents[1], attrs["groups"])
        extents = (y.extents[1], depth, *(slide.taps for slide in attrs["slides"]))
        return (TensorType(x.dtype, tuple(map(sym.static_bound, extents)), extents),)

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        (x, y), groups = map(widen, operands), node.attrs["groups"]
        total = np.zeros([*map(number, node.result.type.extents)])
        for tap, seen in sliding.held(x, node.attrs["slides"], y.shape[2:], number):
            terms = _grouped(y, groups) @ _grouped(seen, groups).swapaxes(2, 3)
            total[tap] = terms.sum(0).reshape(total.shape[:2])
        return total

    def expand(self, b: Builder, operands: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        (x, y), slides, groups = operands, attrs["slides"], attrs["groups"]
        (type,), counts = self.infer([x.type, y.type], attrs), sliding.spatial(y.type, slides)
        seen = sliding.patches(b, x, _lead(x, groups, 3), slides, counts, **_hints(type, groups))
        factors = sliding.patches(
            b, y, _lead(y, groups, 2), [Slide(1)] * len(slides), counts, **_hints(type, groups)
        )
        total = SUM(b, _product(b, factors, seen), [0, *range(4, 4 + len(slides))])
        return [views.window(b, sliding.merged(b, ew.as_dtype(b, total, type.dtype), 0), type)]


CONV = _Forward("conv")
CONV2D = _Conv2d("conv2d")
CONV_TRANSPOSE = _Transposed("conv_transpose")
CONV_WEIGHT_GRAD = _WeightGradient("conv_weight_grad")


def _grouped(x: Array, groups: int) -> Array:
    return x.reshape(len(x), groups, x.shape[1] // groups, np.prod(x.shape[2:], dtype=int))


def _filters(x: Array, groups: int) -> Array:
    return x.reshape(groups, len(x) // groups, x.shape[1])


def _plus(total: Array, bias: Sequence[Array]) -> Array:
    return total + bias[0].reshape(len(bias[0]), *[1] * (total.ndim - 2)) if bias else total


def _split(x: Value, dim: int, groups: int) -> list[Leg]:
    """The group, and the channel in it."""
    capacity, extent = shapes.axis_of(x.type, dim)
    each = sym.floordiv(extent, groups)
    inner = Leg(Walk(dim), (capacity if groups == 1 else sym.static_bound(each), each))
    return [Leg(Walk(dim, each if groups > 1 else 1), (groups, groups)), inner]


def _lead(x: Value, groups: int, at: int) -> list[Leg]:
    """The batch, the group, and two axes of channels, of which `x` runs along axis `at`."""
    group, channel = _split(x, 1, groups)
    pair = [channel, Leg(Walk(1))] if at == 2 else [Leg(Walk(1)), channel]
    return [*sliding.legs_of(x.type, 1), group, *pair]


def _hints(weight: TensorType, groups: int) -> dict[str, int]:
    """Channels that are mixed had best be last."""
    return {} if weight.extents[:2] == (groups, 1) else {"innermost": 1}


def _product(b: Builder, left: Value, right: Value) -> Value:
    """Each product has casts of its own, so that a shared weight is never stored widened."""
    is_narrow = left.type.dtype is not DType.f32
    factors = (
        b.emit(ew.CAST, x, dtype=DType.f32, slides=True) if is_narrow else x for x in (left, right)
    )
    return ew.MUL(b, *factors)


def _finished(b: Builder, total: Value, bias: Sequence[Value], type: TensorType) -> Value:
    """From sums of `[N, groups, channels, ...]`."""
    total = sliding.merged(b, total, 1)
    for term in (sliding.in_memory(b, x) for x in bias):
        total = ew.ADD(
            b, total, ew.widened(b, views.permute(b, term, [0, *[None] * (type.rank - 2)]))
        )
    return views.window(b, ew.as_dtype(b, total, type.dtype), type)


def conv(
    b: Builder,
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: object = 1,
    padding: object = 0,
    dilation: object = 1,
    groups: int = 1,
) -> Value:
    """As PyTorch's, along any number of axes. An axis's padding may be a pair."""
    operands, taps, count = _checked(b, "conv", input, weight, bias, groups)
    return convolve(b, operands, sliding.slides_of(taps, stride, padding, dilation), count)


def convolve(b: Builder, operands: Sequence[Value], slides: Sequence[Slide], groups: int) -> Value:
    if len(slides) != 2 or any(s.before != s.after or not isinstance(s.after, int) for s in slides):
        return b.emit(CONV, *operands, slides=tuple(slides), groups=groups)
    _, stride, dilation, padding, _ = zip(*slides, strict=True)
    return b.emit(
        CONV2D, *operands, stride=stride, padding=padding, dilation=dilation, groups=groups
    )


def conv2d(
    b: Builder,
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: object = 1,
    padding: object = 0,
    dilation: object = 1,
    groups: int = 1,
) -> Value:
    """`conv` along two axes."""
    operands, taps, count = _checked(b, "conv2d", input, weight, bias, groups)
    return convolve(b, operands, sliding.slides_of(taps, stride, padding, dilation), count)


def conv_transpose(
    b: Builder,
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: object = 1,
    padding: object = 0,
    output_padding: object = 0,
    groups: int = 1,
    dilation: object = 1,
) -> Value:
    """As PyTorch's, along any number of axes. An axis's padding may be a pair."""
    operands, taps, count = _checked(b, "conv_transpose", input, weight, bias, groups)
    slides = sliding.slides_of(taps, stride, padding, dilation)
    more = sliding.per_axis(output_padding, "output_padding", 0, len(slides))
    sizes = []
    for slide, axis, extra in zip(
        slides, sliding.spatial(operands[0].type, slides), more, strict=True
    ):
        rest = slide.reach + extra - slide.before - slide.after
        capacity, extent = (sym.maximum(0, (n - 1) * slide.stride + rest) for n in axis)
        sizes.append((sym.static_bound(capacity), extent))
    return b.emit(CONV_TRANSPOSE, *operands, slides=slides, groups=count, sizes=tuple(sizes))


def _checked(
    b: Builder, op: str, input: Value, weight: Value, bias: Value | None, groups: Any
) -> tuple[list[Value], list[int], int]:
    """The operands, the taps along each axis, and the groups."""
    given = (input, weight) if bias is None else (input, weight, bias)
    operands = [blocks.settle(b, specs.tensor(x, op)) for x in given]
    types = [x.type for x in operands]
    shapes.check_kind(op, shapes.same_dtype(op, [type.dtype for type in types]), shapes.FLOATS)
    (count,) = sliding.per_axis(specs.integer(groups, "`groups`"), "groups", 1, 1)
    image, filters, *terms = (type.extents for type in types)
    taps = [size for size in filters[2:] if isinstance(size, int) and size > 0]
    is_transposed = op == "conv_transpose"
    if taps and len(image) == len(filters) == len(taps) + 2 and (op != "conv2d" or len(taps) == 2):
        wide, narrow = filters[0], filters[1] * count
        takes, gives = (wide, narrow) if is_transposed else (narrow, wide)
        if image[1] == takes and sym.is_multiple(wide, count) and terms in ([], [(gives,)]):
            return operands, taps, count
    sizes, window = ("H, W", "kh, kw") if op == "conv2d" else ("*sizes", "*taps")
    first, second = "CO" if is_transposed else "OC"
    raise ProgramError(
        f"`{op}` with groups={count} cannot take shapes "
        + ", ".join(show_shape(type.extents) for type in types),
        help=f"give the input as (N, C, {sizes}), the weight as ({first}, {second} // groups, "
        f"{window}) with a constant window, and the bias as (O,); `groups` must divide {first}",
    )


def gradient(b: Builder, node: Node, operands: Sequence[Value], cotangent: Value, at: int) -> Value:
    """That of operand `at` of any of these ops, from that of its result."""
    if at == 2:
        total = SUM(b, ew.widened(b, cotangent), [0, *range(2, cotangent.type.rank)])
        return ew.as_dtype(b, total, cotangent.type.dtype)
    op, wanted, groups = node.op, operands[at].type, node.attrs["groups"]
    assert isinstance(op, Convolution)
    slides = op.slides([x.type for x in operands], node.attrs)
    image, weight, result = op.roles(operands[0], operands[1], cotangent)
    role = op.roles(0, 1, 2).index(at)
    if role == 0:
        sizes = sliding.spatial(wanted, slides)
        made = b.emit(CONV_TRANSPOSE, result, weight, slides=slides, groups=groups, sizes=sizes)
    elif role == 1:
        made = b.emit(CONV_WEIGHT_GRAD, image, result, slides=slides, groups=groups)
    else:
        fitted = map(Slide.fitting, slides, image.type.extents[2:], wanted.extents[2:])
        made = convolve(b, [image, weight], [*fitted], groups)
    return views.window(b, made, wanted)
