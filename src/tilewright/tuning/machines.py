"""What the search needs to know of a target: its model, and the form that code travels in."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Protocol

from tilewright.backends.cpu import estimate
from tilewright.backends.cpu.isa import find_isa
from tilewright.errors import ArgumentError
from tilewright.pipeline.workload import Workload
from tilewright.schedule.decisions import Site
from tilewright.target import Target, load_target
from tilewright.target.host import host_cpu
from tilewright.tuning.harness import Code, CpuCode
from tilewright.tuning.space import Candidate
from tilewright.tuning.worker import Failure


class Machine(Protocol):
    is_predicted: bool

    def cost(self, site: Site) -> float: ...

    def code(self, lowered: Any) -> Code: ...

    def predict(self, candidate: Candidate, lowered: Any, built: Any) -> float:
        """The seconds, given what its build gave. It fails if that exceeds the target's limits."""


def machine_for(workload: Workload, simulate: bool) -> Machine:
    return _Gpu(workload.gpu, simulate) if workload.gpu else _Cpu(workload)


class _Cpu:
    is_predicted = False

    def __init__(self, workload: Workload) -> None:
        self._target, self._isa = load_target("cpu"), find_isa(workload.isa)
        self._threads = workload.cores
        if host_cpu().isa not in self._isa.runs_on:
            raise ArgumentError(
                f"this processor ({host_cpu().name}) cannot time {self._isa.name} code",
                help="tune on one that can, and merge its export",
            )

    def cost(self, site: Site) -> float:
        return estimate.seconds(site, self._target, self._isa, self._threads)

    def code(self, lowered: Any) -> Code:
        program = replace(lowered.code, kernels=())
        return CpuCode(program, lowered.flags, self._threads, lowered.aliases)

    def predict(self, candidate: Candidate, lowered: Any, built: Any) -> float:
        return candidate.estimate


class _Gpu:
    def __init__(self, target: Target, simulate: bool) -> None:
        from tilewright.backends.cuda.backend import chip_of

        self._target, self._chip = target, chip_of(target)
        self.is_predicted = simulate or not _is_present(target)

    def cost(self, site: Site) -> float:
        from tilewright.backends.cuda import estimate

        return estimate.seconds(site, self._target, self._chip)

    def code(self, lowered: Any) -> Code:
        from tilewright.backends.cuda.trial import GpuCode

        return GpuCode(lowered, self.is_predicted)

    def predict(self, candidate: Candidate, lowered: Any, built: Any) -> float:
        from tilewright.backends.cuda import estimate
        from tilewright.backends.cuda.runtime.resources import resources

        used = {kernel: resources(built, kernel, self._target) for kernel in lowered.kernels}
        for kernel, own in used.items():
            if own.blocks_per_sm < 1:
                raise Failure("failed", f"no SM can hold `{kernel.name}`, for its {own.limited_by}")
        total = 1e-9
        for site in (site for site in candidate.sites if site.subject is not None):
            kind = site.name.rstrip("0123456789")
            same = [used[k] for k in used if k.span == site.span and k.name.startswith(kind)]
            compiled = same[0] if len(same) == 1 else None
            total += estimate.seconds(site, self._target, self._chip, compiled)
        return total


def _is_present(target: Target) -> bool:
    """Whether this machine's GPU is the chip that the target describes."""
    from tilewright.backends.cuda.runtime.api import has_gpu
    from tilewright.backends.cuda.runtime.device import current_device
    from tilewright.backends.cuda.runtime.present import target_of

    if not has_gpu():
        return False
    present = target_of(current_device())
    return all(present.get(key) == target.get(key) for key in ("chip.capability", "chip.units"))
