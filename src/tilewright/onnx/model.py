"""An ONNX file as plain Python data, so that its protobuf can be freed."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from tilewright.errors import ArgumentError, ProgramError, Span
from tilewright.ir import DType
from tilewright.ir.printer import Namer
from tilewright.lazy import Array

_NAMES = {
    **{"FLOAT": "f32", "DOUBLE": "f32", "FLOAT16": "f16", "BFLOAT16": "bf16", "BOOL": "bool"},
    **{"FLOAT8E4M3FN": "fp8e4m3", "FLOAT8E5M2": "fp8e5m2", "FLOAT4E2M1": "f4e2m1"},
    **{"FLOAT8E8M0": "f8e8m0"},
    **{f"INT{bits}": f"i{bits}" for bits in (4, 8, 16, 32, 64)},
    **{f"UINT{bits}": f"u{bits}" for bits in (4, 8, 16, 32, 64)},
}
_CODES = {code: name for name, code in onnx.TensorProto.DataType.items()}
DOUBLE = onnx.TensorProto.DOUBLE
_OLDEST_OPSET = 7
"""Before it, broadcasting was an attribute. The `onnx` package converts such files."""
_AGAIN = "export or download it again"


class Constant(NamedTuple):
    name: str
    """Unique in its model, or empty if it is not from the file."""
    dtype: DType
    array: Array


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
            for body in (x for x in node.attrs.values() if isinstance(x, Graph)):
                yield from body.walk()


class Input(NamedTuple):
    dtype: DType
    shape: tuple[int | str, ...]


class Model(NamedTuple):
    path: Path
    graph: Graph
    inputs: Mapping[str, Input]
    functions: Mapping[str, Graph]
    files: tuple[Path, ...]
    """Those of its external data."""
    has_doubles: bool


def dtype_of(code: int) -> DType:
    if (name := _CODES.get(code, str(code))) not in _NAMES:
        raise ProgramError(
            f"Tilewright has no dtype for ONNX's {name}",
            help="export the model in floats of 8 to 32 bits, integers and booleans",
        )
    return DType[_NAMES[name]]


def code_of(dtype: DType) -> int:
    return int(onnx.TensorProto.DataType.Value(next(x for x in _NAMES if _NAMES[x] == dtype.name)))


def read_model(path: Path) -> Model:
    try:
        proto = onnx.load(path, "protobuf", load_external_data=False)
    except OSError as error:
        raise ArgumentError(
            f"cannot read {path}: {error.strerror}", help="give the path of an ONNX file"
        ) from None
    except DecodeError:
        raise _damaged(path, "it does not parse") from None
    if not proto.graph.output or not proto.opset_import:
        raise _damaged(path, "it has no graph with outputs, or no opset")
    try:
        return Reader(path).model(proto)
    except (ValueError, TypeError, KeyError, RuntimeError, onnx.checker.ValidationError) as error:
        raise _damaged(path, str(error).partition("\n")[0]) from error


def _damaged(path: Path, reason: str) -> ProgramError:
    return ProgramError(
        f"{path} is cut short or damaged, or is not an ONNX file: {reason}",
        help=f"{_AGAIN}; if it is a pointer of Git LFS, run `git lfs pull`",
    )


def _opset(proto: Any, default: int) -> int:
    return next((x.version for x in proto.opset_import if x.domain in ("", "ai.onnx")), default)


def _qualified(domain: str, name: str, overload: str) -> str:
    name = f"{name}:{overload}" if overload else f"{name}"
    return name if domain in ("", "ai.onnx") else f"{domain}.{name}"


class Reader:
    """Nodes are numbered from 1 as they are read, and a number stands for a line of source."""

    def __init__(self, path: Path | None = None) -> None:
        self._path, self._lines, self._namer = path, itertools.count(1), Namer()
        self._mapped: dict[Path, Array] = {}
        self._has_doubles = False

    def model(self, proto: Any) -> Model:
        assert self._path
        if _opset(proto, _OLDEST_OPSET) < _OLDEST_OPSET:
            proto = _converted(proto)
        opset = _opset(proto, onnx.defs.onnx_opset_version())
        if opset > onnx.defs.onnx_opset_version():
            raise ProgramError(
                f"{self._path} has opset {opset}, which is newer than the `onnx` package",
                help="pip install --upgrade onnx, or export with an older opset",
            )
        graph = self.graph(proto.graph, opset)
        inputs = {x.name: self._input(x) for x in proto.graph.input if x.name in graph.inputs}
        functions = {
            _qualified(x.domain, x.name, x.overload): self.function(x, opset)
            for x in proto.functions
        }
        return Model(self._path, graph, inputs, functions, (*self._mapped,), self._has_doubles)

    def graph(self, proto: Any, opset: int) -> Graph:
        if proto.sparse_initializer:
            raise ProgramError(
                f"{self._path} has sparse weights", help="export the model with dense ones"
            )
        constants = {x.name: self._constant(x, x.name) for x in proto.initializer}
        inputs = tuple(x.name for x in proto.input if x.name not in constants)
        nodes = tuple(self._node(node, opset) for node in proto.node)
        return Graph(inputs, tuple(x.name for x in proto.output), nodes, constants, opset)

    def function(self, proto: Any, opset: int) -> Graph:
        opset = _opset(proto, opset)
        defaults = {x.name: self.attribute(x, x.name, opset) for x in proto.attribute_proto}
        nodes = tuple(self._node(node, opset) for node in proto.node)
        return Graph(tuple(proto.input), tuple(proto.output), nodes, {}, opset, defaults)

    def _input(self, proto: Any) -> Input:
        name, tensor = proto.name, proto.type.tensor_type
        if not tensor.HasField("shape"):
            raise ProgramError(
                f"the input `{name}` of {self._path} is not a tensor of known rank",
                help="export the model with tensors as inputs, each with a shape",
            )
        shape = tuple(
            size.dim_value
            if size.HasField("dim_value") and size.dim_value >= 0
            else _identifier(size.dim_param) or _identifier(f"{name}_{at}")
            for at, size in enumerate(tensor.shape.dim)
        )
        return Input(self._dtype(tensor.elem_type), shape)

    def _dtype(self, code: int) -> DType:
        self._has_doubles |= code == DOUBLE
        return dtype_of(code)

    def _node(self, proto: Any, opset: int) -> Node:
        op = _qualified(proto.domain, proto.op_type, proto.overload)
        inputs, outputs = tuple(proto.input), tuple(proto.output)
        first = next(iter(outputs), "")
        attrs = {x.name: self.attribute(x, first, opset) for x in proto.attribute}
        self._has_doubles |= DOUBLE in (attrs.get("to"), attrs.get("dtype"))
        text = f"{', '.join(outputs)} = {op}({', '.join(inputs)})"
        text += f"  # {proto.name}" if proto.name else ""
        scope, label = _place(proto)
        text = "".join(filter(str.isprintable, text)) if not text.isprintable() else text
        span = Span(str(self._path), next(self._lines), text=text, scope=scope)
        return Node(op, inputs, outputs, attrs, span, label)

    def attribute(self, proto: Any, name: str, opset: int) -> Any:
        if proto.ref_attr_name:
            return Reference(proto.ref_attr_name)
        value = onnx.helper.get_attribute_value(proto)
        if proto.type == proto.TENSOR:
            return self._constant(value, name)
        if proto.type == proto.GRAPH:
            return self.graph(value, opset)
        if proto.type == proto.STRINGS:
            return [text.decode(errors="replace") for text in value]
        return value.decode(errors="replace") if proto.type == proto.STRING else value

    def _constant(self, proto: Any, name: str) -> Constant:
        dtype = self._dtype(proto.data_type)
        if proto.data_location == proto.EXTERNAL:
            array = self._external(proto, dtype)
        else:
            array = onnx.numpy_helper.to_array(proto)
        with np.errstate(over="ignore"):
            array = array.astype(dtype.numpy, copy=False)
        return Constant(self._namer(object(), name) if self._path else "", dtype, array)

    def _external(self, proto: Any, dtype: DType) -> Array:
        """Mapped, and not read until it is used."""
        assert self._path
        fields = {entry.key: entry.value for entry in proto.external_data}
        path = self._path.parent / fields.get("location", "")
        problem = f"the weight `{proto.name}` of {self._path} is in {path}"
        folders = self._path.parent.resolve(), self._path.resolve().parent  # a hub's cache links
        if not any(map(path.resolve().is_relative_to, folders)):
            raise ProgramError(
                f"{problem}, which is outside the model's folder",
                help="a model may read only its own folder: save it with its data beside it",
            )
        if not path.is_file():
            raise ProgramError(
                f"{problem}, which is missing", help="keep that file beside the model"
            )
        stored = onnx.helper.tensor_dtype_to_np_dtype(proto.data_type)
        bits = 4 if dtype.bits == 4 else 8 * stored.itemsize
        start, size = int(fields.get("offset", 0)), -(-math.prod(proto.dims) * bits // 8)
        if int(fields.get("length", size)) != size or not 0 <= start <= path.stat().st_size - size:
            raise ProgramError(
                f"{problem}, which does not have its {size:,} bytes from {start:,} on", help=_AGAIN
            )
        if size and path not in self._mapped:
            try:
                self._mapped[path] = np.asarray(np.memmap(path, mode="r"))
            except OSError as error:
                raise ArgumentError(
                    f"{problem}, which cannot be read: {error.strerror}", help="check its mode"
                ) from None
        data = self._mapped[path][start : start + size] if size else np.empty(0, np.uint8)
        if bits == 4:
            fields = {"dims": proto.dims, "data_type": proto.data_type, "raw_data": data.tobytes()}
            return onnx.numpy_helper.to_array(onnx.TensorProto(**fields))
        return data.view(stored).reshape(proto.dims)


def _converted(proto: Any) -> Any:
    try:
        return onnx.version_converter.convert_version(proto, _OLDEST_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise ProgramError(
            f"the `onnx` package cannot bring opset {_opset(proto, 0)} up to {_OLDEST_OPSET}",
            notes=str(error).splitlines()[:1],
            help="export the model with a newer opset",
        ) from None


def _identifier(name: str) -> str:
    """A dimension's name as `--dim` can give it: `past + 1` is `past_1`, and `?` is none."""
    return "_".join(re.findall(r"\w+", name))


def _place(node: Any) -> tuple[str, str]:
    """The module that a node is in, and its own name there. PyTorch's exporter lists the modules
    beside the node. Others write a path, as in `/encoder/layer.0/query/MatMul`."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            *modules, _ = ["", "", *re.findall(r"'([\w.]*)'", entry.value)]
            return modules[-1], node.op_type.lower()
    *modules, own = (node.name or node.op_type).split("/")
    pairs = itertools.pairwise([*modules, ""])  # `/layers/layers.0/` names a list and its element
    path = (module for module, inner in pairs if not inner.startswith(f"{module}."))
    return ".".join(re.findall(r"\w+", " ".join(path))), _identifier(own)
