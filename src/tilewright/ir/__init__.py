"""The program as data: types, nodes, regions, and the tools that build, print and check them."""

from tilewright.ir.builder import Builder
from tilewright.ir.control import BRANCH, CALL, LOOP, MESH, PRINT, READ_INDEX, REQUIRE
from tilewright.ir.dtypes import DType
from tilewright.ir.interface import Interface
from tilewright.ir.nodes import Attrs, Evaluate, Function, Node, Op, Param, Region, Value
from tilewright.ir.printer import print_function
from tilewright.ir.types import Storage, TensorType
from tilewright.ir.verifier import verify
from tilewright.ir.work import Count, Work
from tilewright.sym.functions import trip_count

__all__ = [
    "BRANCH",
    "CALL",
    "LOOP",
    "MESH",
    "PRINT",
    "READ_INDEX",
    "REQUIRE",
    "Attrs",
    "Builder",
    "Count",
    "DType",
    "Evaluate",
    "Function",
    "Interface",
    "Node",
    "Op",
    "Param",
    "Region",
    "Storage",
    "TensorType",
    "Value",
    "Work",
    "print_function",
    "trip_count",
    "verify",
]
