"""Reads the protobuf of an ONNX file.

`import onnx` takes over a second, most of it in `ml_dtypes`. So its messages are loaded by
themselves, and the rest only for a file that needs it.
"""

from __future__ import annotations

import functools
import importlib.util
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from tilewright.errors import ProgramError, Span
from tilewright.ir import DType
from tilewright.ir.printer import Namer
from tilewright.onnx.model import (
    DOUBLE,
    Constant,
    External,
    Graph,
    Input,
    Model,
    Node,
    Reference,
    dtype_of,
)

_OLDEST_OPSET, _NEWEST_OPSET = 7, 29
"""In older ones, broadcasting was an attribute. The `onnx` package converts such files."""
_ATTRIBUTE_FIELDS = {1: "f", 2: "i", 6: "floats", 7: "ints"}
"""By their numbers in `AttributeProto`, where the types of numbers are held."""


@functools.cache
def _messages() -> Any:
    package = importlib.util.find_spec("onnx")
    assert package and package.origin
    path = Path(package.origin).with_name("onnx_ml_pb2.py")
    spec = importlib.util.spec_from_file_location("onnx_messages", path)
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def read_model(path: Path, file: BinaryIO) -> Model:
    try:
        proto = _messages().ModelProto.FromString(file.read())
    except DecodeError:
        raise _damaged(path, "it does not parse") from None
    if not proto.graph.output or not proto.opset_import:
        raise _damaged(path, "it has no graph with outputs, or no opset")
    try:
        return Reader(path).model(proto)
    except ProgramError as error:
        error.span = Span(str(path), 0)
        raise
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise _damaged(path, str(error).partition("\n")[0]) from error


def _damaged(path: Path, reason: str) -> ProgramError:
    return ProgramError(
        f"{path} is cut short or damaged, or is not an ONNX file: {reason}",
        help="export or download it again; if it is a pointer of Git LFS, run `git lfs pull`",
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
        self._has_doubles = False

    def model(self, proto: Any) -> Model:
        assert self._path
        if _opset(proto, _OLDEST_OPSET) < _OLDEST_OPSET:
            proto = _converted(proto)
        opset = _opset(proto, _NEWEST_OPSET)
        if opset > _NEWEST_OPSET:
            raise ProgramError(
                f"it has opset {opset}, and Tilewright knows those up to {_NEWEST_OPSET}",
                help="export the model with an older opset",
            )
        graph = self.graph(proto.graph, opset)
        inputs = {x.name: self._input(x) for x in proto.graph.input if x.name in graph.inputs}
        functions = {
            _qualified(x.domain, x.name, x.overload): self.function(x, opset)
            for x in proto.functions
        }
        return Model(self._path, graph, inputs, functions, self._has_doubles)

    def graph(self, proto: Any, opset: int) -> Graph:
        if proto.sparse_initializer:
            raise ProgramError("it has sparse weights", help="export the model with dense ones")
        constants = {x.name: self._constant(x, x.name) for x in proto.initializer}
        inputs = tuple(x.name for x in proto.input if x.name not in constants)
        nodes = _in_order([self._node(node, opset) for node in proto.node])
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
                f"the input `{name}` is not a tensor of known rank",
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
        if proto.type == proto.TENSOR:
            return self._constant(proto.t, name)
        if proto.type == proto.GRAPH:
            return self.graph(proto.g, opset)
        if proto.type == proto.STRINGS:
            return [text.decode(errors="replace") for text in proto.strings]
        if proto.type == proto.STRING:
            return proto.s.decode(errors="replace")
        if field := _ATTRIBUTE_FIELDS.get(proto.type):
            return [*getattr(proto, field)] if field.endswith("s") else getattr(proto, field)
        return NotImplemented  # for the rule to refuse, if the op has one

    def _constant(self, proto: Any, name: str) -> Constant:
        dtype = self._dtype(proto.data_type)
        array: Any
        if proto.data_location == proto.EXTERNAL:
            fields = {entry.key: entry.value for entry in proto.external_data}
            array = External(name, fields, proto.data_type, tuple(proto.dims))
        elif proto.HasField("raw_data") and dtype.bits >= 8 and proto.data_type != DOUBLE:
            array = np.frombuffer(proto.raw_data, dtype.numpy).reshape(proto.dims)
        else:
            from onnx.numpy_helper import to_array

            with np.errstate(over="ignore"):
                array = to_array(proto).astype(dtype.numpy, copy=False)
        return Constant(self._namer(object(), name) if self._path else "", dtype, array)


def _in_order(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Each after those that it reads, and else as they were. ONNX Runtime needs no order, and its
    tools append nodes at the end. A cycle is left for the translator to report."""
    makers = {name: at for at, node in enumerate(nodes) for name in node.outputs if name}
    order, seen, pending = dict[int, None](), set[int](), [*range(len(nodes))][::-1]
    while pending:
        if (at := pending[-1]) in seen:
            order[pending.pop()] = None
            continue
        seen.add(at)
        needed = {makers[name] for name in nodes[at].reads if name in makers}
        pending += sorted(needed - seen, reverse=True)
    return tuple(nodes[at] for at in order)


def _converted(proto: Any) -> Any:
    import onnx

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
