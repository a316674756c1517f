"""What this machine's processor is and has."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

_AVX2 = frozenset(("avx2", "fma", "f16c"))
_AVX512 = _AVX2 | {"avx512f", "avx512dq", "avx512bw", "avx512vl"}
_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
_USUAL_L1D, _USUAL_L2 = 32 << 10, 512 << 10


class HostCpu(NamedTuple):
    name: str
    isa: str
    """`avx512`, `avx2`, `neon` or `generic`."""
    flags: frozenset[str]
    """Features, in lower case and in Linux's spelling."""
    cores: int
    """How many threads this process should run: `usable_cores`, or fewer by OMP_NUM_THREADS."""
    l1d_bytes: int
    l2_bytes: int
    l3_bytes: int
    """0 if there is none. Each size is that of one cache, whoever shares it."""
    clock_hz: float = 0.0
    """0 if the system does not say."""
    usable_cores: int = 1
    """How many it could keep busy, given its affinity and its cgroup's quota."""


@functools.cache
def host_cpu() -> HostCpu:
    if sys.platform == "darwin":
        cpu = from_sysctl(_sysctl())
    elif sys.platform == "linux":
        cpu = from_linux(Path("/"), len(cpus_before_binding() or os.sched_getaffinity(0)))
    else:
        cpu = from_linux(Path("/"), os.cpu_count() or 1)
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    most = int(asked) if asked.isdecimal() else 0
    return cpu._replace(cores=min(cpu.cores, most or cpu.cores), usable_cores=cpu.cores)


@functools.cache
def cpus_before_binding() -> frozenset[int]:
    """The process's CPUs, if OpenMP is asked to bind threads. Once loaded, as by PyTorch, it pins
    the main thread to the first of its places, and new threads and processes inherit that."""
    if sys.platform != "linux" or not any(map(os.environ.get, _BINDING)):
        return frozenset()
    import ctypes

    cpus = os.sched_getaffinity(0)
    for path in set(re.findall(r"/.*/lib[gi]?omp\d*[-.][^/\n]*", _read(Path("/proc/self/maps")))):
        with contextlib.suppress(OSError, AttributeError):
            openmp = ctypes.CDLL(path, os.RTLD_NOLOAD)
            for place in range(openmp.omp_get_num_places()):
                members = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
                openmp.omp_get_place_proc_ids(place, members)
                cpus.update(members)
    return frozenset(cpus)


@contextlib.contextmanager
def unbound() -> Iterator[None]:
    """Lets the threads and the processes that are started within it use all the process's CPUs."""
    with contextlib.ExitStack() as restore:
        if sys.platform == "linux" and (cpus := cpus_before_binding()):
            restore.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
            os.sched_setaffinity(0, cpus)
        yield


def _isa(flags: frozenset[str]) -> str:
    if flags >= _AVX512:
        return "avx512"
    if flags >= _AVX2:
        return "avx2"
    return "neon" if "asimd" in flags else "generic"


def from_linux(root: Path, allowed_cores: int) -> HostCpu:
    """Reads `proc` and `sys` under `root`. What is missing gets a usual value."""
    info = _fields(_read(root / "proc/cpuinfo").partition("\n\n")[0])
    flags = frozenset((info.get("flags") or info.get("Features", "")).lower().split())
    cpu = root / "sys/devices/system/cpu/cpu0"
    caches = {
        _read(cache / "level"): _number(_read(cache / "size"))
        for cache in cpu.glob("cache/index*")
        if _read(cache / "type") != "Instruction"
    }
    top_khz = _number(_read(cpu / "cpufreq/cpuinfo_max_freq"))
    return HostCpu(
        name=info.get("model name") or ("AArch64 CPU" if "asimd" in flags else "unknown CPU"),
        isa=_isa(flags),
        flags=flags,
        cores=min([allowed_cores, *_quotas(root)]),
        l1d_bytes=int(caches.get("1") or _USUAL_L1D),
        l2_bytes=int(caches.get("2") or _USUAL_L2),
        l3_bytes=int(caches.get("3", 0)),
        clock_hz=top_khz * 1e3 or _number(info.get("cpu MHz", "")) * 1e6,
    )


def _quotas(root: Path) -> Iterator[int]:
    """The cores that this process's cgroup, and each one above it, may use."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            if controllers:
                quota, period = (_read(folder / f"cpu.cfs_{x}_us") for x in ("quota", "period"))
            else:
                quota, _, period = _read(folder / "cpu.max").partition(" ")
            if _number(quota) > 0 and _number(period) > 0:
                yield math.ceil(_number(quota) / _number(period))


def from_sysctl(values: Mapping[str, str]) -> HostCpu:
    """Reads macOS's `sysctl` values. Cache sizes are those of the performance cores."""
    listed = (values.get(f"machdep.cpu.{key}", "") for key in ("features", "leaf7_features"))
    flags = set(" ".join(listed).lower().split())
    for key, flag in (
        ("arm64", "asimd"),
        ("arm.FEAT_DotProd", "asimddp"),
        ("arm.FEAT_FP16", "asimdhp"),
        ("arm.FEAT_BF16", "bf16"),
        ("arm.FEAT_I8MM", "i8mm"),
    ):
        if values.get(f"hw.optional.{key}") == "1":
            flags.add(flag)

    def hardware(key: str) -> int:
        return int(_number(values.get(f"hw.perflevel0.{key}") or values.get(f"hw.{key}", "")))

    return HostCpu(
        name=values.get("machdep.cpu.brand_string", "unknown CPU"),
        isa=_isa(frozenset(flags)),
        flags=frozenset(flags),
        cores=int(_number(values.get("hw.logicalcpu", ""))) or 1,
        l1d_bytes=hardware("l1dcachesize") or _USUAL_L1D,
        l2_bytes=hardware("l2cachesize") or _USUAL_L2,
        l3_bytes=hardware("l3cachesize"),
        clock_hz=hardware("cpufrequency"),
    )


def _sysctl() -> dict[str, str]:
    import subprocess

    with contextlib.suppress(OSError):
        command = ["/usr/sbin/sysctl", "hw", "machdep.cpu"]
        return _fields(subprocess.run(command, capture_output=True, text=True, check=False).stdout)
    return {}


def _fields(text: str) -> dict[str, str]:
    pairs = (line.partition(":") for line in text.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _number(text: str) -> float:
    """A figure such as `48K`; 0 for anything else."""
    try:
        return float(text[:-1]) * _UNITS[text[-1]] if text[-1:] in _UNITS else float(text)
    except ValueError:
        return 0.0
