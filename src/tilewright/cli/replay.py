"""What `emit` shows of a schedule: all of its choices, or what each step does."""

from __future__ import annotations

import difflib

from tilewright.ir import Function, print_function
from tilewright.pipeline.workload import Workload
from tilewright.schedule.decisions import Replay, trace_of, unmet_wishes
from tilewright.schedule.trace import Trace


def in_full(workload: Workload, trace: Trace) -> str:
    sites = workload.replay(trace).sites
    return str(trace_of(sites, is_strict=not unmet_wishes(sites)))


def step_by_step(workload: Workload, trace: Trace) -> str:
    """Starts from the defaults, and takes the steps in the order in which they are decided."""
    numbered = {step.label: (at, step) for at, step in enumerate(trace.steps, 1)}
    asked = (question.label for site in workload.replay(trace).sites for question, _ in site.picks)
    order = [numbered[label] for label in asked if label in numbered]
    ir, code = _after(workload, Trace())
    sections = [f"# the default schedule\n## IR\n{ir}## code\n{code}"]
    for count, (number, step) in enumerate(order, 1):
        earlier_ir, earlier_code = ir, code
        ir, code = _after(workload, Trace(step for _, step in order[:count]))
        old, new = [text.splitlines(keepends=True) for text in (earlier_code, code)]
        changes = "".join([*difflib.unified_diff(old, new, n=1)][2:])
        parts = {"IR": ir * (ir != earlier_ir), "code": changes}
        body = (
            f"## {name}\n{text}" if text else f"## {name}: no change\n"
            for name, text in parts.items()
        )
        sections.append(f"# step {number}: {step}\n{''.join(body)}")
    return "\n".join(sections)


def _after(workload: Workload, trace: Trace) -> tuple[str, str]:
    """The tensor IR after its last pass, and the generated source. A step may need later ones."""
    stages: list[object] = []
    program = workload.lower(Replay(trace), lambda _, stage: stages.append(stage)).program
    last = next(stage for stage in reversed(stages) if isinstance(stage, Function))
    return print_function(last), workload.backend.generate(program).source
