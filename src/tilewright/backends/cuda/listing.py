"""What `emit` shows of code for a GPU: its launches, its machine code and its resources."""

from __future__ import annotations

from typing import Any

from tilewright.backends.cuda.program import CudaCode, kernel_of
from tilewright.backends.cuda.runtime import nvrtc
from tilewright.backends.cuda.runtime.resources import resources, sass
from tilewright.errors import plural
from tilewright.lower.printer import print_host
from tilewright.target import Target


def listing(code: CudaCode, target: Target, format: str) -> str | bytes:
    if format == "plan":
        return f"plan for {code.architecture}" + print_host(code.program, with_kernels=False)[4:]
    if format == "resources":
        return _resources(code, target)
    binary = nvrtc.compile(code.source, code.architecture)
    return sass(binary) if format == "sass" else binary.ptx if format == "ptx" else binary.cubin


def kernel_reports(code: CudaCode, target: Target) -> list[dict[str, Any]]:
    """One for each kernel, under the name of its first launch."""
    binary = nvrtc.compile(code.source, code.architecture)
    firsts = {kernel_of(launch): launch for launch in reversed(code.all_launches)}
    return [
        {
            "name": firsts[kernel].name,
            "symbol": kernel.symbol,
            "at": firsts[kernel].span and str(firsts[kernel].span),
            "summary": firsts[kernel].summary,
            "boundary": firsts[kernel].boundary,
            "notes": [*kernel.notes],
            **resources(binary, kernel, target)._asdict(),
        }
        for kernel in code.kernels
    ]


def _resources(code: CudaCode, target: Target) -> str:
    rows = [f"{target.description or target.name}, {code.architecture}"]
    for each in kernel_reports(code, target):
        spills = f"{each['spill_store_bytes']:,} bytes stored, {each['spill_load_bytes']:,} loaded"
        figures = {
            "threads": f"{each['threads']:,} in a block",
            "registers": f"{each['registers']} for each thread",
            "spills": spills if each["spill_store_bytes"] else "none",
            "stack": f"{each['stack_bytes']:,} bytes for each thread" * bool(each["stack_bytes"]),
            "shared": f"{each['shared_bytes']:,} bytes for each block",
            "occupancy": f"{each['occupancy']:.0%}: {plural(each['blocks_per_sm'], 'block')} "
            f"on an SM, limited by its {each['limited_by']}",
        }
        rows += ["", f"{each['name']}: {each['summary']}" + f", at {each['at']}" * bool(each["at"])]
        rows += [f"  {name:11}{text}" for name, text in figures.items() if text]
        rows += [f"  {'note':11}{note}" for note in each["notes"]]
    return "".join(f"{row}\n" for row in rows)
