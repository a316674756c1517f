"""Python source to IR: the names that programs use, and `trace`."""

from tilewright.frontend import pickling
from tilewright.frontend.declarations import ProgramInfo, describe, func, module
from tilewright.frontend.dims import Choice, DimVar, RangePattern
from tilewright.frontend.entry import trace
from tilewright.frontend.mesh import Mesh
from tilewright.frontend.namespace import ceildiv, tf
from tilewright.frontend.programs import Func, Module, ModuleList, Program
from tilewright.frontend.ranges import tile
from tilewright.frontend.tensor_types import ConstTensor, Tensor
from tilewright.ir import DType
from tilewright.layout import Topology
from tilewright.ops.catalog import ReduceKind

pickling.register()

__all__ = [
    "Choice",
    "ConstTensor",
    "DType",
    "DimVar",
    "Func",
    "Mesh",
    "Module",
    "ModuleList",
    "Program",
    "ProgramInfo",
    "RangePattern",
    "ReduceKind",
    "Tensor",
    "Topology",
    "ceildiv",
    "describe",
    "func",
    "module",
    "tf",
    "tile",
    "trace",
]
