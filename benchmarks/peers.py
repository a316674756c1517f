"""The compilers and engines that we are measured against on the CPU. Each gives a call, ready to
time. PyTorch is imported only where it is needed, since that takes seconds."""

from __future__ import annotations

import importlib.util
import os
import sys
import tempfile
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import torch

# Both engines report their use by default. Without this module, OpenVINO takes a stub.
sys.modules["openvino_telemetry"] = None
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def to_onnx(function: Callable, tensors: Sequence[torch.Tensor], path: Path) -> Path:
    """By PyTorch's exporter, with its defaults. The weights go in the file."""
    import torch

    module, partial = as_module(function).eval(), path.with_suffix(f".{os.getpid()}.onnx")
    torch.onnx.export(module, tuple(tensors), partial, external_data=False, verbose=False)
    return partial.rename(path)


def with_onnxruntime(path: Path, arrays: Sequence[np.ndarray], threads: int) -> Callable[[], list]:
    """Its threads spin between the ops of a run, and stop when it ends."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {each.name: x for each, x in zip(session.get_inputs(), arrays, strict=True)}
    return lambda: session.run(None, feed)


def with_openvino(path: Path, arrays: Sequence[np.ndarray], threads: int) -> Callable[[], list]:
    """In f32, for latency, and with no copy of its inputs or its results."""
    import openvino

    config = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
    }
    request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
    return lambda: [*request.infer([*arrays], share_inputs=True, share_outputs=True).values()]


ENGINES = {"onnxruntime": with_onnxruntime, "openvino": with_openvino}


def with_engines(
    function: Callable, tensors: Sequence[torch.Tensor], threads: int
) -> dict[str, Callable[[], list]]:
    """Those that are installed, if the exporter is."""
    names = [*filter(importlib.util.find_spec, ENGINES)]
    if not names or not importlib.util.find_spec("onnxscript"):
        return {}
    with tempfile.TemporaryDirectory() as folder:
        path = to_onnx(function, tensors, Path(folder, "workload.onnx"))
        return {name: ENGINES[name](path, [x.numpy() for x in tensors], threads) for name in names}


def with_inductor(function: Callable, tensors: Sequence[torch.Tensor]) -> Callable[[], object]:
    import torch

    def forward(*arguments: torch.Tensor) -> object:
        return function(*arguments)

    forward.__code__ = forward.__code__.replace()  # Dynamo keeps its entries on the code object
    compiled = torch.compile(forward, dynamic=False, fullgraph=True)
    compiled(*tensors)
    return lambda: compiled(*tensors)


def has_iree() -> bool:
    return importlib.util.find_spec("iree") is not None


def with_iree(
    function: Callable, tensors: Sequence[torch.Tensor], threads: int
) -> Callable[[], object]:
    """The faster of its builds with and without data tiling."""
    builds = [_iree_build(function, tensors, threads, tiles) for tiles in ("true", "false")]

    def seconds(call: Callable[[], object]) -> float:
        first = timeit.timeit(call, number=1)
        return first if first > 1 else min(timeit.repeat(call, number=1, repeat=3))

    return min(builds, key=seconds)


def _iree_build(
    function: Callable, tensors: Sequence[torch.Tensor], threads: int, data_tiling: str
) -> Callable[[], object]:
    """The arguments are on IREE's device beforehand, and the results stay there."""
    import torch
    from iree import compiler, runtime
    from iree.compiler.extras.fx_importer import FxImporter

    importer = FxImporter()
    importer.import_frozen_program(torch.export.export(as_module(function), tuple(tensors)))
    flags = [
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        "--iree-llvmcpu-target-cpu=host",
        "--iree-opt-level=O3",
        f"--iree-opt-data-tiling={data_tiling}",
    ]
    binary = compiler.compile_str(str(importer.module), input_type="torch", extra_args=flags)
    runtime.flags.parse_flags(f"--task_topology_group_count={threads}")
    config = runtime.Config("local-task")
    module = runtime.load_vm_module(
        runtime.VmModule.copy_buffer(config.vm_instance, binary), config
    )
    arguments = [runtime.asdevicearray(config.device, np.asarray(x)) for x in tensors]
    main = module["main"]
    return lambda: main(*arguments)


def as_module(function: Callable) -> torch.nn.Module:
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.function = function

        def forward(self, *tensors: torch.Tensor) -> object:
            return self.function(*tensors)

    return function if isinstance(function, torch.nn.Module) else Wrapper()
