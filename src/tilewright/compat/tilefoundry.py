"""TileFoundry's modules, old and new, made of our own objects."""

from __future__ import annotations

import builtins
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any, cast

from tilewright import frontend
from tilewright.compat import peripheral
from tilewright.compat.peripheral import Placeholder
from tilewright.frontend import layouts
from tilewright.frontend.namespace import OPS
from tilewright.frontend.programs import DeclaredTarget
from tilewright.ir import DType, Storage
from tilewright.ops.catalog import BinaryKind, UnaryKind

_PACKAGE = "tilefoundry"


def _cuda_target(name: str = "nvidia.h200_sxm", device_count: int = 1) -> DeclaredTarget:
    return DeclaredTarget(name, device_count)


def _half_open_range(name: str, lo: int, hi: int) -> frontend.RangePattern:
    return frontend.RangePattern(name, lo, hi - 1, excludes_end=True)


def _to_torch_dtype(dtype: object) -> Any:
    return getattr(importlib.import_module("torch"), DType.from_name(dtype).numpy_name)


_OURS: dict[str, Any] = {
    **{name: getattr(frontend, name) for name in frontend.__all__},
    **Storage.__members__,
    **{name: getattr(layouts, name) for name in ("Layout", "ComposedLayout", "ShardLayout")},
    **{name: getattr(layouts, name) for name in ("Split", "Broadcast", "Partial", "Swizzle")},
    "S": layouts.Split,
    "B": layouts.Broadcast,
    "P": layouts.Partial,
    "BinaryKind": BinaryKind,
    "UnaryKind": UnaryKind,
    "StorageKind": SimpleNamespace(**{storage.upper(): storage for storage in Storage}),
    "CudaTarget": _cuda_target,
    "CpuTarget": lambda: DeclaredTarget("cpu"),
    "AmxTarget": lambda name="apple.m2_pro": DeclaredTarget(name),
    "to_torch_dtype": _to_torch_dtype,
    "DimVarRangePat": _half_open_range,
    "shape_of": OPS["shape_of"],
    "T": Placeholder("T", is_inert=True),
    "prim_func": peripheral.prim_func,
    "runtime_module": peripheral.runtime_module,
    "runtime_func": peripheral.runtime_func,
    "RuntimeModule": peripheral.RuntimeModule,
}
_SHARDING = "Topology Mesh Layout ShardLayout ComposedLayout Split Broadcast Partial S B P"
_STAR_OPS = """
    abs add arange argmax binary bitcast cache_update cast ceil clamp cmp_eq cmp_ge cmp_gt cmp_le
    cmp_lt cmp_ne concat conv2d div empty exp exp2 floor_div full_like gelu index_add index_copy
    index_select insert_slice layer_norm local log log2 logical_and logical_not logical_or matmul
    max maximum meshcoord min minimum mma_sm80_16x8x16 mod mul neg quant rank reduce relu
    repeat_interleave reshape reshard rms_norm rope round rsqrt schedule shape_of sigmoid silu slice
    softmax softplus split square stack sub tanh tile topk transpose tuple_get_item unary
    wgmma_sm90_64x128x16 where zeros
"""
"""What `import *` takes from `tf`. Our other ops would hide builtins that such files use."""
_EXPORTS = {
    "": f"{_SHARDING} module func prim_func DType DimVar RangePattern Swizzle compile jit build",
    ".dsl": f"{_SHARDING} tf T Tensor ConstTensor func module prim_func DimVar ceildiv DType "
    "ReduceKind UnaryKind BinaryKind StorageKind Swizzle ModuleList DimVarRangePat RangePattern "
    "shape_of",
    ".dsl.tf": _STAR_OPS,
    ".dsl.storage": " ".join(Storage.__members__),
    ".target": "CudaTarget CpuTarget AmxTarget",
    ".ir": "",
    ".ir.pattern": "RangePattern",
    ".ir.types": f"{_SHARDING} DType StorageKind Swizzle",
    ".ir.types.dim": "DimVar ceildiv",
    ".ir.types.shard": _SHARDING,
    ".ir.core": "",
    ".ir.core.kinds": "ReduceKind UnaryKind BinaryKind",
    ".ir.core.module": "ModuleList",
    ".ir.core.pattern": "DimVarRangePat",
    ".evaluator": "to_torch_dtype",
    ".evaluator.value": "to_torch_dtype",
    ".runtime": "runtime_module runtime_func RuntimeModule",
}


def _modules() -> dict[str, ModuleType]:
    modules: dict[str, ModuleType] = {}
    for suffix, listed in _EXPORTS.items():
        own = OPS if suffix == ".dsl.tf" else {}
        names = {n: _OURS[n] if n in _OURS else Placeholder(n) for n in listed.split()} | own
        module = modules[_PACKAGE + suffix] = ModuleType(_PACKAGE + suffix)
        vars(module).update(names, __all__=listed.split(), __path__=[])
        if suffix and not suffix.startswith(".dsl"):  # in those, an unknown name is a misspelling
            _supply_the_rest(module)
        parent, _, child = module.__name__.rpartition(".")
        if parent:
            vars(modules[parent]).setdefault(child, module)
    return modules


def _supply_the_rest(module: ModuleType) -> None:
    vars(module)["__getattr__"] = Placeholder(module.__name__).__getattr__


class _Internals:
    """Finds TileFoundry's other modules, which scripts import beside their programs."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        is_ours = name.startswith(f"{_PACKAGE}.") and not name.startswith(f"{_PACKAGE}.dsl")
        return ModuleSpec(name, cast(Any, self), is_package=True) if is_ours else None

    def create_module(self, spec: ModuleSpec) -> None:
        """Asks for a plain module."""

    def exec_module(self, module: ModuleType) -> None:
        _supply_the_rest(module)


_INTERNALS = _Internals()


def _take_modules() -> dict[str, ModuleType]:
    names = [name for name in sys.modules if name.startswith(_PACKAGE)]
    return {name: sys.modules.pop(name) for name in names if name.partition(".")[0] == _PACKAGE}


@contextmanager
def aliases() -> Iterator[None]:
    """Resolves `import tilefoundry` to us, and then puts back whatever it meant before."""
    before = _take_modules()
    sys.modules.update(_modules())
    sys.meta_path.insert(0, _INTERNALS)
    try:
        yield
    finally:
        sys.meta_path.remove(_INTERNALS)
        _take_modules()
        sys.modules.update(before)


def builtins_with_aliases() -> dict[str, Any]:
    """The builtins of a loaded file, whose methods may import `tilefoundry` long after the load."""

    def import_(name: str, *args: Any, **kwargs: Any) -> ModuleType:
        is_due = name.partition(".")[0] == _PACKAGE and _INTERNALS not in sys.meta_path
        with aliases() if is_due else nullcontext():
            return builtins.__import__(name, *args, **kwargs)

    return {**vars(builtins), "__import__": import_}
