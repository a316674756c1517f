"""An ONNX model as plain Python data, which needs no `onnx` package once it is read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.errors import ProgramError, Span
from tilewright.ir import DType
from tilewright.lazy import Array

DOUBLE = 11
DTYPES = {
    **{1: DType.f32, DOUBLE: DType.f32, 10: DType.f16, 16: DType.bf16, 9: DType.bool},
    **{17: DType.fp8e4m3, 19: DType.fp8e5m2, 23: DType.f4e2m1, 24: DType.f8e8m0},
    **{22: DType.i4, 3: DType.i8, 5: DType.i16, 6: DType.i32, 7: DType.i64},
    **{21: DType.u4, 2: DType.u8, 4: DType.u16, 12: DType.u32, 13: DType.u64},
}
"""By their numbers in `TensorProto`."""


class Constant(NamedTuple):
    name: str
    """Unique in its model, or empty if it is not from the file."""
    dtype: DType
    array: Array


class External(NamedTuple):
    """Stands for the array of a constant that is in another file, until that is mapped."""

    name: str
    fields: Mapping[str, str]
    code: int
    shape: tuple[int, ...]


class Reference(NamedTuple):
    """In a function: the attribute of the call that has this name."""

    name: str


class Node(NamedTuple):
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: Mapping[str, Any]
    span: Span
    label: str
    """What a kernel that computes it is called, within the span's scope."""

    @property
    def bodies(self) -> list[Graph]:
        return [x for x in self.attrs.values() if isinstance(x, Graph)]

    @property
    def reads(self) -> set[str]:
        """Its inputs, and the names that its bodies take from around them."""
        names = {*self.inputs}
        for body in self.bodies:
            own = {*body.inputs, *body.constants, *(x for node in body.nodes for x in node.outputs)}
            names |= {*body.outputs, *(x for node in body.nodes for x in node.reads)} - own
        return names


class Graph(NamedTuple):
    """A model's, a function's, or the body of a node."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    constants: Mapping[str, Constant]
    opset: int
    defaults: Mapping[str, Any] = {}
    """Of a function's attributes."""

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()


class Input(NamedTuple):
    dtype: DType
    shape: tuple[int | str, ...]


class Model(NamedTuple):
    path: Path
    graph: Graph
    inputs: Mapping[str, Input]
    functions: Mapping[str, Graph]
    has_doubles: bool
    files: Mapping[Path, Any] = {}
    """Those of its external data, each with its `os.stat` as it was mapped."""


def dtype_of(code: int) -> DType:
    if code not in DTYPES:
        from onnx import TensorProto

        names = {number: name for name, number in TensorProto.DataType.items()}
        raise ProgramError(
            f"Tilewright has no dtype for ONNX's {names.get(code, code)}",
            help="export the model in floats of 8 to 32 bits, integers and booleans",
        )
    return DTYPES[code]
