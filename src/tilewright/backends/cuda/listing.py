"""What the commands say about code for a GPU: its plan, its resources, its simulated counts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tilewright.backends.cuda import plan as steps
from tilewright.errors import plural
from tilewright.lower.buffers import Buffer
from tilewright.lower.host import Check
from tilewright.report.table import percent, table

if TYPE_CHECKING:
    from tilewright.backends.cuda.compiled import GpuCode

_COLUMNS = {
    "blocks": "blocks",
    "global_read_bytes": "bytes read",
    "global_read_sectors": "sectors",
    "global_write_bytes": "written",
    "global_write_sectors": "sectors",
    "bank_conflicts": "bank conflicts",
    "tensor_core_instructions": "tensor-core",
    "instructions": "instructions",
}


def plan_text(plan: steps.Plan) -> str:
    names: dict[Buffer, str] = {}
    for buffer in (*plan.arguments, *plan.workspace, plan.status):
        is_taken = buffer.name in names.values()
        names[buffer] = f"{buffer.name}#{len(names)}" if is_taken else buffer.name
    rows = [f"plan for {plan.architecture}({', '.join(names[b] for b in plan.arguments)})"]
    rows += [f"  temporary {names[b]}: {size} bytes" for b, size in plan.workspace.items()]
    rows += [
        f"  result {result} is left in {names[plan.arguments[parameter]]}"
        for result, parameter in plan.aliases.items()
    ]
    return "".join(f"{row}\n" for row in (*rows, *_steps(plan.body, names, "  ")))


def _argument(given: steps.Argument, names: Mapping[Buffer, str]) -> str:
    if isinstance(given, steps.TensorMap):
        return f"boxes({names[given.buffer]}, {' x '.join(map(str, reversed(given.box)))})"
    return names[given] if isinstance(given, Buffer) else str(given.value)


def _steps(body: Sequence[steps.Step], names: Mapping[Buffer, str], indent: str) -> Iterator[str]:
    for step in body:
        if isinstance(step, steps.Launch):
            kernel = step.kernel
            given = (_argument(x, names) for x in step.arguments)
            sizes = f"{step.blocks}, {kernel.threads}, {kernel.shared_bytes}"
            yield f"{indent}{kernel.name}<<<{sizes}>>>({', '.join(given)})"
        elif isinstance(step, steps.For):
            yield f"{indent}for {step.var} in range({step.start}, {step.stop}, {step.step}):"
            yield from _steps(step.body, names, indent + "  ")
        elif isinstance(step, steps.If):
            yield f"{indent}if {step.condition}:"
            yield from _steps(step.then, names, indent + "  ")
            if step.otherwise:
                yield f"{indent}else:"
                yield from _steps(step.otherwise, names, indent + "  ")
        elif isinstance(step, Check):
            yield f"{indent}require {step.require.attrs['condition']}"
        else:
            source = f"{names[step.source.buffer]}[{step.source.offset}]"
            yield f"{indent}{step.var} = {source}  # waits for the device"


def kernel_records(code: GpuCode) -> list[dict[str, Any]]:
    """One for each kernel, however often it is launched."""
    return [
        {
            "name": kernel.name,
            "at": kernel.span and str(kernel.span),
            "summary": kernel.summary,
            "boundary": kernel.boundary,
            "notes": [*kernel.notes],
            **code.resources[kernel.name]._asdict(),
        }
        for kernel in dict.fromkeys(code.plan.kernels)
    ]


def resources_text(code: GpuCode) -> str:
    rows = [f"{code.target.description or code.target.name}, {code.plan.architecture}"]
    for each in kernel_records(code):
        spills = f"{each['spill_store_bytes']:,} bytes stored, {each['spill_load_bytes']:,} loaded"
        figures = {
            "threads": f"{each['threads']:,} in a block",
            "registers": f"{each['registers']} for each thread",
            "spills": spills if each["spill_store_bytes"] else "none",
            "stack": f"{each['stack_bytes']:,} bytes for each thread" * bool(each["stack_bytes"]),
            "shared": f"{each['shared_bytes']:,} bytes for each block",
            "occupancy": f"{percent(each['occupancy'])}: {plural(each['blocks_per_sm'], 'block')} "
            f"on an SM, limited by its {each['limited_by']}",
        }
        rows += ["", f"{each['name']}: {each['summary']}" + f", at {each['at']}" * bool(each["at"])]
        rows += [f"  {name:11}{text}" for name, text in figures.items() if text]
        rows += [f"  {'note':11}{note}" for note in each["notes"]]
    return "".join(f"{row}\n" for row in rows)


def counts_text(counts: Mapping[str, Any]) -> str:
    """A row for each kernel, over all its launches."""
    groups: dict[str, list[Mapping[str, Any]]] = {}
    for launch in counts["launches"]:
        groups.setdefault(launch["kernel"], []).append(launch)
    if len(groups) > 1:
        groups["all"] = counts["launches"]
    rows = [
        [name, len(launches), *(sum(each[key] for each in launches) for key in _COLUMNS)]
        for name, launches in groups.items()
    ]
    header = ["kernel", ">launches", *(f">{heading}" for heading in _COLUMNS.values())]
    title = "  simulated, with no race and no stray access" if rows else "  nothing was launched"
    return "".join(f"{row}\n" for row in (title, *table(header, rows, "    ")))
