"""Ops as functions of other ops, as the `onnx` package defines them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from tilewright.errors import ProgramError
from tilewright.onnx.model import DTYPES, Graph, Input
from tilewright.onnx.reader import Reader


def definition(
    op: str, opset: int, attrs: Mapping[str, Any], inputs: Sequence[Any], outputs: Sequence[bool]
) -> Graph:
    """An op as a function of others, for inputs of these dtypes and shapes, and for the outputs
    that are wanted. An op whose older versions have no definition means the same there."""
    schema = _schema(op, opset)
    if schema.has_context_dependent_function:
        names = [
            [f"{side}{at}" * bool(x) for at, x in enumerate(each)]
            for side, each in (("x", inputs), ("y", outputs))
        ]
        node = onnx.helper.make_node(op, *names, **attrs).SerializeToString()
        types = [_type(x).SerializeToString() for x in inputs]
        version = min(schema.context_dependent_function_opset_versions)
        try:
            text = schema.get_context_dependent_function_with_opset_version(version, node, types)
        except (onnx.shape_inference.InferenceError, RuntimeError) as error:
            raise ValueError(error) from None
    else:
        version = min(schema.function_opset_versions)
        text = schema.get_function_with_opset_version(version)
    if not text:
        raise ValueError("the `onnx` package has no definition of it for these")
    reader, attributes = Reader(), schema.attributes.items()
    given = {name: x.default_value for name, x in attributes if x.default_value.type}
    defaults = {name: reader.attribute(x, name, version) for name, x in given.items()}
    return reader.function(onnx.FunctionProto.FromString(text), version)._replace(defaults=defaults)


def _schema(op: str, least: int) -> Any:
    for opset in range(least, onnx.defs.onnx_opset_version() + 1):
        if onnx.defs.has(op, opset):
            schema = onnx.defs.get_schema(op, opset)
            if schema.has_function or schema.has_context_dependent_function:
                return schema
    raise ProgramError(f"the `onnx` package does not define `{op}`", help="upgrade it")


def _type(x: Input | None) -> Any:
    if x is None:
        return onnx.TypeProto()
    code = next(code for code, dtype in DTYPES.items() if dtype is x.dtype)
    return onnx.helper.make_tensor_type_proto(code, x.shape)
