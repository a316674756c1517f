"""What the kernels of language models compile to on sm_90a, and four of them beside Triton's. No
GPU is needed, and nothing is timed. It needs PyTorch and Triton.

    python benchmarks/gpu_model_code.py [resources] [loops] [bytes] [--only NAME]

`resources` and `loops` are at the sizes that gpu_kernels.py times. `bytes` runs fewer sequences or
experts with the same tiles: ours under the simulator, and Triton's in its interpreter.
"""

import argparse
import importlib
import os
import re
import subprocess
import sys
import types

import gpu_model_cases as models
import torch
from gpu_code import function_of, matrix_loops
from timing import print_header, print_row

import tilewright as tw
from tilewright import backends
from tilewright.backends.cuda.runtime import nvrtc, resources
from tilewright.ir.trees import leaves
from tilewright.pipeline.workload import prepare
from tilewright.schedule.trace import Trace

TARGET = "nvidia.h200_sxm"
_WIDE = (128, 256, 64, 8, 3)
RIVALS = [
    (models.paged, (64, 4096, 32, 8, 128), (2, 4096, 8, 2, 128), (8, 64, 4, 3)),
    (models.four_bit, (1, 14336, 4096), (1, 14336, 4096), (16, 64, 128, 1, 4, 4)),
    (models.four_bit, (4096, 4096, 4096), (768, 256, 512), (256, 128, 64, 1, 8, 3)),
    (models.grouped, (128, 1024, 1536, 2048, "f16"), (4, 400, 256, 512, "f16"), _WIDE),
    (models.backward, (4, 4096, 32, 8, 128), (1, 512, 4, 1, 128), (128, 64, 8, 3)),
]
"""The sizes that are compiled, those that are run, and Triton's tiles, warps and stages."""
STREAMS = [
    (models.paged, (1, 4096, 64, 1, 576, 512, 1)),  # in one split, as a large batch is
    (models.four_bit, (16, 4096, 4096)),
    (models.delta, (2, 1, 32, 16, 128)),
    (models.selective, (1, 256, 256)),
    (models.routing, (8192, 128, 8)),
    (models.sampling, (4, 151_936, 50)),
]
"""Other kernels that memory bounds, at the sizes that are run."""
_SHAPE = re.compile(r"HGMMA\.64x(\d+)x16|HMMA\.16816")


def built(case):
    backend = backends.find(TARGET)
    code = prepare(case.program, backend, case.dims, donate=case.donate).code(Trace())
    return backend, code


def print_resources(cases):
    print_header(
        ["Kernel", "Sizes", "Launches", "Registers", "Spills", "Stages", "Loads", "Products"]
    )
    for case in cases:
        backend, code = built(case)
        reports, sass = backend.report(code)["kernels"], backend.listing(code, "sass")
        uses = [
            ", ".join(name for name, opcode in group if opcode in sass)
            for group in (
                (("TMA", "UTMALDG"), ("`cp.async`", "LDGSTS")),
                (("`wgmma`", "GMMA"), ("`mma.sync`", " HMMA")),
            )
        ]
        registers = max(report["registers"] for report in reports)
        spills = sum(report["spill_store_bytes"] for report in reports)
        stages = ", ".join(str(kernel.stages) for kernel in code.kernels)
        print_row([case.name, case.sizes, len(code.launches), registers, spills, stages, *uses])


def densities(sass):
    """For each loop, its instructions for each 65,536 multiply-adds of a warp's tensor cores."""
    for loop in matrix_loops(sass):
        work = sum(16 * 16 * int(n or 8) for n in _SHAPE.findall("\n".join(loop)))
        yield round(len(loop) * 65536 / work)


def triton_listings(case, choice):
    """Triton is told that the GPU is an sm_90, and each launch only compiles."""
    import triton
    from triton.backends.compiler import GPUTarget

    chip = {"get_current_target": lambda: GPUTarget("cuda", 90, 32)}
    calls = dict.fromkeys(("get_current_device", "get_current_stream"), lambda *_: 0)
    triton.runtime.driver.set_active(types.SimpleNamespace(**chip, **calls))
    cubins = []

    def launcher(kernel, grid):
        return lambda *args, **options: cubins.append(
            kernel.run(*args, grid=grid, warmup=True, **options).asm["cubin"]
        )

    triton.JITFunction.__getitem__ = launcher
    with torch.device("meta"):
        case.triton(importlib.import_module("gpu_peers"), *case.inputs(), choice=choice)
    return [resources.sass(nvrtc.Binary("", cubin, "")) for cubin in cubins]


def print_loops(rivals):
    print_header(["Kernel", "Sizes", "Launches", "Main loops", "Spill instructions"])
    for case, _, choice in rivals:
        backend, code = built(case)
        sass = backend.listing(code, "sass")
        sides = [function_of(sass, x.symbol) for x in code.kernels], triton_listings(case, choice)
        figures = (
            (
                len(side),
                ", ".join(str(n) for listing in side for n in densities(listing)),
                len(re.findall(r"\b(?:STL|LDL)\b", "".join(side))),
            )
            for side in sides
        )
        print_row([case.name, case.sizes, *(f"{a} / {b}" for a, b in zip(*figures, strict=True))])


def triton_bytes(case, tensors, choice):
    from triton.runtime import interpreter

    memory, moved = interpreter._interpreter, []

    def load(addresses, mask, other, dtype):
        loaded = memory.load(addresses, mask, other, dtype)
        moved.append(len(set(addresses[mask.astype(bool)].tolist())) * loaded.itemsize)
        return loaded

    def store(addresses, values, mask):
        moved.append(int(mask.sum()) * values.itemsize)
        memory.store(addresses, values, mask)

    interpreter._interpreter = types.SimpleNamespace(
        **vars(memory) | {"load": load, "store": store}
    )
    case.triton(importlib.import_module("gpu_peers"), *tensors, choice=choice)
    interpreter._interpreter = memory
    return sum(moved)


def print_bytes(runs):
    print_header(["Kernel", "Sizes", "Least bytes", "Ours over that", "Triton's"])
    for case, choice in runs:
        tensors = case.inputs()
        f = tw.compile(case.program, TARGET, case.dims, donate=case.donate, simulate=True)
        least = sum(x.nbytes for x in (*tensors, *leaves(f(*tensors)))) - case.unread
        ours = f.counts.global_read_bytes + f.counts.global_write_bytes
        theirs = f"{triton_bytes(case, tensors, choice) / least:.3f}" if choice else ""
        print_row([case.name, case.sizes, f"{least:,}", f"{ours / least:.3f}", theirs])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("tables", nargs="*", default=["resources", "loops", "bytes"])
    parser.add_argument("--only", default="", help="the kernels whose name holds this text")
    args = parser.parse_args()
    rivals = [(make(*large), make(*small), choice) for make, large, small, choice in RIVALS]
    rivals = [rival for rival in rivals if args.only in rival[0].name]
    if "resources" in args.tables:
        print_resources(case for case in models.cases(False) if args.only in case.name)
    if "loops" in args.tables:
        print_loops(rivals)
    if args.tables == ["bytes"]:
        os.environ["TRITON_INTERPRET"] = "1"  # it counts only before Triton is imported
        streams = (make(*sizes) for make, sizes in STREAMS)
        others = ((case, None) for case in streams if args.only in case.name)
        print_bytes([*(rival[1:] for rival in rivals), *others])
    elif "bytes" in args.tables:
        subprocess.run([sys.executable, __file__, "bytes", "--only", args.only], check=True)


if __name__ == "__main__":
    main()
