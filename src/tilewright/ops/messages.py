"""Messages that show values: a printed line, or that of a failed check."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir import PRINT, REQUIRE, Attrs, Builder, DType, Evaluate, Node, Value, Work
from tilewright.ir.control import failure, write_line
from tilewright.ir.numerics import convert
from tilewright.lazy import Array, np
from tilewright.ops import elementwise as ew
from tilewright.ops import views
from tilewright.ops.composite import Composite, repeat
from tilewright.sym import Int


class Show(Composite):
    """A `PRINT` for each element of its operands, which are scalars or have one shape. With a
    `condition`, a `REQUIRE`. The message's values are `values`, then the operands' elements, and
    then their position."""

    has_effect = True

    def infer(self, operands: object, attrs: Attrs) -> tuple[()]:
        return ()

    def work(self, node: Node) -> Work:
        return Work()

    def evaluate(self, node: Node, operands: Sequence[Array], number: Evaluate) -> tuple[()]:
        if number(node.attrs.get("condition", 0)):
            return ()
        words = np.broadcast_arrays(
            *(
                x if x.dtype.kind in "iub" else convert(x, DType.f32).view(np.int32)
                for x in operands
            )
        )
        for at in np.ndindex(words[0].shape if words else ()):
            values = [*map(number, node.attrs["values"]), *(int(x[at]) for x in words), *at]
            if "condition" in node.attrs:
                raise failure(node, values)
            write_line(node, values)
        return ()

    def expand(self, b: Builder, operands: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        words = [
            ew.REINTERPRET(b, ew.widened(b, x), dtype=DType.i32) if x.type.dtype.is_float else x
            for x in operands
        ]
        extents = max((x.type.extents for x in words), key=len, default=())

        def element(x: Value, at: Sequence[Int]) -> Int:
            one = x.type.whole(x.type.dtype, (1,) * x.type.rank)
            return b.read_index(views.permute(b, views.window(b, x, one, at[: one.rank]), ()))

        def walk(*at: Int) -> Sequence[Value]:
            if len(at) < len(extents):
                return repeat(b, extents[len(at)], (), lambda index: walk(*at, index), "at")
            values = (*attrs["values"], *(element(x, at) for x in words), *at)
            op = REQUIRE if "condition" in attrs else PRINT
            return b.append(op, (), {**attrs, "values": values}, ()).results

        return walk()


SHOW = Show("show")


def prints(node: Node) -> bool:
    return node.op is SHOW and "condition" not in node.attrs


def holds_print(node: Node) -> bool:
    return any(map(prints, node.walk()))
