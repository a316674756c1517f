"""`calibrate`: this machine as a target, measured with kernels that Tilewright compiles."""

from __future__ import annotations

import functools
import json
import math
import re
import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tilewright._version import __version__
from tilewright.calibration import probes
from tilewright.calibration.timing import settle
from tilewright.cost.cpu import cached_share
from tilewright.cost.rates import NS
from tilewright.driver.compile import compile
from tilewright.errors import TilewrightWarning, render
from tilewright.ir import DType
from tilewright.lazy import np
from tilewright.runtime.memory import allocate
from tilewright.target import Figure, Target
from tilewright.target.cpu import estimated_target
from tilewright.target.host import HostCpu, host_cpu
from tilewright.target.spec import VERSION, field_of

_MIB = 1 << 20
_ROW = 1024
_LEAST_MEMORY, _MOST_MEMORY = 256 * _MIB, 1024 * _MIB


class Probe(NamedTuple):
    """A program of `calibrate_probes`, on an operand of this shape."""

    program: str
    rows: int
    columns: int = _ROW
    weight_columns: int = 0

    @property
    def elements(self) -> int:
        return self.rows * self.columns

    @property
    def copied_bytes(self) -> int:
        """Read and written."""
        return 8 * self.elements

    @property
    def flops(self) -> int:
        return 2 * self.elements * self.weight_columns


def _copying(size: float, program: str = "copy") -> Probe:
    return Probe(program, max(1, int(size) // (8 * _ROW)))


class Probes:
    """What to time on a processor, with sizes that follow its cores and caches."""

    def __init__(self, cpu: HostCpu) -> None:
        cores, own_caches = cpu.cores, cpu.l2_bytes * cpu.cores
        self.call = Probe("copy", 1, 16)
        self.launches = Probe("copy_repeatedly", 1, 16)
        self.first_level = Probe("copy_repeatedly", 1, cpu.l1d_bytes // 16)
        self.own_cache = _copying(own_caches / 2, "copy_repeatedly")
        self.exps = [Probe("exp_repeatedly", rows * cores) for rows in (8, 24)]
        self.rounding = Probe("round_to_bf16", 128 * cores)
        self.small_matmuls = [
            Probe("matmul", 384 * cores, 256, 192),
            Probe("matmul", 192 * cores, 512, 768),
        ]
        self.large_matmul = Probe("matmul", 768 * cores, 1024, 1024)
        top = min(_MOST_MEMORY, max(_LEAST_MEMORY, 8 * (cpu.l3_bytes + own_caches)))
        steps = range(max(1, int(math.log2(top / own_caches)) - 1), -1, -1)
        self.ladder = [_copying(top / 2**step) for step in steps]
        """From beyond the cores' own caches to far beyond the shared one."""
        self.read = Probe("read", 2 * self.ladder[-1].rows)

    def all(self) -> list[Probe]:
        groups = (own if isinstance(own, list) else [own] for own in vars(self).values())
        return [probe for group in groups for probe in group]


def calibrate() -> Target:
    cpu = host_cpu()
    chosen = Probes(cpu).all()
    times = dict(zip(chosen, settle(_calls(chosen)), strict=True))
    if any(time.is_disturbed for time in times.values()):
        message = "other work held some of the cores, so the figures may be too low"
        help = "calibrate again while nothing else runs"
        warnings.warn(render("warning", message, None, (), help), TilewrightWarning, 2)
    return fit(cpu, {probe: time.ns for probe, time in times.items()})


def _calls(chosen: list[Probe]) -> list[Callable[[], object]]:
    """All work in one block of memory, each with its result after its operand."""
    memory = allocate((max(probe.elements for probe in chosen) + _MIB,), np.dtype(np.float32))
    memory[...] = 1
    compiled = functools.cache(lambda name: compile(getattr(probes, name)))
    calls: list[Callable[[], object]] = []
    for probe in chosen:
        shape = (probe.rows, probe.columns)
        if probe.program in ("copy", "read"):
            x, run = memory[: probe.elements].reshape(shape), compiled(probe.program)
            is_copy = probe.program == "copy"
            out = memory[probe.elements : 2 * probe.elements].reshape(shape) if is_copy else run(x)
        else:
            x = np.ones(shape, DType.bf16.numpy if "bf16" in probe.program else np.float32)
            if probe.weight_columns:
                weight = np.ones((probe.columns, probe.weight_columns), np.float32)
                run = compile(probes.matmul, dims={"rows": probe.rows}, weights={"b": weight})
            else:
                run = compiled(probe.program)
            out = run(x)
        calls.append(functools.partial(run, x, out=out))
    return calls


def fit(cpu: HostCpu, times: Mapping[Probe, float]) -> Target:
    """The target whose figures explain the nanoseconds of each probe's call."""
    estimate, chosen = estimated_target(cpu), Probes(cpu)
    clocks_per_ns = estimate.get("chip.clock_hz") / NS
    call = times[chosen.call]

    def net(probe: Probe, overhead: float = 0.0) -> float:
        """Without the call and `overhead`, for each launch. Noise never makes it vanish."""
        launches = probes.REPEATS if probe.program.endswith("_repeatedly") else 1
        return max((times[probe] - call) / launches - overhead, times[probe] / launches / 20)

    launch = net(chosen.launches)
    few, many = chosen.exps
    exp = max(net(many) - net(few), net(many) / 2) / (many.elements - few.elements)
    wake = max(0.0, net(few, launch) - exp * few.elements)
    matmuls = (*chosen.small_matmuls, chosen.large_matmul)
    flops = [probe.flops / net(probe, wake) for probe in matmuls]
    copying = {p.copied_bytes: net(p, wake) / p.copied_bytes for p in chosen.ladder}
    cached, uncached = min(copying.values()), copying[max(copying)]
    reading = min(uncached, net(chosen.read) / (4 * chosen.read.elements))
    own_cache = max(1 / cached, chosen.own_cache.copied_bytes / net(chosen.own_cache, wake))
    first_level = chosen.first_level.copied_bytes / net(chosen.first_level, launch)
    measured = {
        "vector.f32": max(flops) * NS,
        "model.matrix_efficiency": flops[-1] / max(flops),
        "per_clock.special": 1 / (exp * cpu.cores * clocks_per_ns),
        "model.rounding_ns": net(chosen.rounding, wake) * cpu.cores / chosen.rounding.elements,
        "smem.bytes_per_clock": max(first_level, own_cache / cpu.cores) / clocks_per_ns,
        "cache.unit_bandwidth": own_cache / cpu.cores * NS,
        "cache.bytes": _cache_bytes(copying, cached, uncached),
        "cache.bandwidth": NS / cached,
        "cache.bytes_per_clock": 1 / (cached * cpu.cores * clocks_per_ns),
        "gmem.bandwidth": NS / reading,
        "model.gmem_efficiency": 1,
        "model.write_cost": 2 * uncached / reading - 1,
        "model.call_ns": call,
        "model.launch_ns": launch,
        "model.wake_ns": wake,
    }
    source = f"measured by `tilewright calibrate`, version {__version__}"
    figures = {key: Figure(_rounded(value), source) for key, value in measured.items()}
    return estimate._replace(figures={**estimate.figures, **figures})


def _cache_bytes(copying: Mapping[int, float], cached: float, uncached: float) -> int:
    """The capacity that best explains the time per byte at each size. A machine's share of a
    shared cache is often far from the size that the system reports."""

    def misfit(capacity: float) -> float:
        return sum(
            math.log(ns / (uncached + (cached - uncached) * cached_share(capacity, size))) ** 2
            for size, ns in copying.items()
        )

    steps = round(16 * math.log2(max(copying) / min(copying)))
    return round(min((min(copying) * 2 ** (step / 16) for step in range(steps + 1)), key=misfit))


def _rounded(value: float) -> float:
    return value if isinstance(value, int) else float(f"{value:.4g}")


def to_toml(target: Target) -> str:
    """A file that stands alone, and so can be carried to another machine."""
    sources = dict.fromkeys(figure.source for figure in target.figures.values())
    names = {source: re.findall(r"[a-z]{4,}", source)[0] for source in sources}
    lines = [f"version = {VERSION}", f"description = {_quoted(target.description)}"]
    lines += [f"kind = {_quoted(target.kind)}", "", "[sources]"]
    lines += [f"{name} = {_quoted(source)}" for source, name in names.items()]
    for key, (value, source) in sorted(target.figures.items()):
        section, _, name = key.partition(".")
        if f"[{section}]" not in lines:
            lines += ["", f"[{section}]"]
        field = field_of(key)
        assert field is not None
        lines.append(
            f'{name} = {{ value = {value!r}, source = "{names[source]}" }}  # {field.meaning}'
        )
    return "\n".join(lines) + "\n"


def _quoted(text: str) -> str:
    return json.dumps("".join(filter(str.isprintable, text)), ensure_ascii=False)
