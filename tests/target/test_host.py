import os

import pytest

from tilewright.target.host import from_linux, from_sysctl, host_cpu

CACHE = "sys/devices/system/cpu/cpu0/cache"


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


def test_this_machine():
    cpu = host_cpu()
    assert 1 <= cpu.cores <= os.cpu_count()
    assert 0 < cpu.l1d_bytes <= cpu.l2_bytes


@pytest.mark.parametrize(
    ("line", "isa"),
    [
        ("flags\t: avx2 fma f16c avx512f avx512dq avx512bw avx512vl", "avx512"),
        ("flags\t: avx2 fma f16c avx512f", "avx2"),
        ("flags\t: sse2 avx", "generic"),
        ("Features\t: fp asimd", "neon"),
    ],
)
def test_instruction_set(tmp_path, line, isa):
    assert from_linux(machine(tmp_path, {"proc/cpuinfo": line}), 4).isa == isa


def test_caches_leave_out_the_instruction_cache(tmp_path):
    files = {}
    caches = [(1, "Data", "48K"), (1, "Instruction", "32K"), (2, "Unified", "2M")]
    for index, cache in enumerate(caches):
        for name, value in zip(("level", "type", "size"), cache, strict=True):
            files[f"{CACHE}/index{index}/{name}"] = str(value)
    cpu = from_linux(machine(tmp_path, files), 4)
    assert (cpu.l1d_bytes, cpu.l2_bytes, cpu.l3_bytes) == (49152, 2097152, 0)


@pytest.mark.parametrize(
    ("group", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_a_quota_limits_the_cores(tmp_path, group, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    assert from_linux(machine(tmp_path, {"proc/self/cgroup": group, **files}), 16).cores == cores


def test_apple_silicon():
    cpu = from_sysctl(
        {
            "machdep.cpu.brand_string": "Apple M2 Pro",
            "hw.optional.arm64": "1",
            "hw.logicalcpu": "12",
            "hw.l1dcachesize": "65536",
            "hw.perflevel0.l1dcachesize": "131072",
        }
    )
    assert (cpu.name, cpu.isa, cpu.cores, cpu.l1d_bytes) == ("Apple M2 Pro", "neon", 12, 131072)


@pytest.mark.parametrize(("text", "most"), [("1", 1), (" 1,4", 1), ("9999", 0), ("0", 0), ("x", 0)])
def test_omp_num_threads_limits_the_cores(monkeypatch, text, most):
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    cpu = host_cpu.__wrapped__()
    assert cpu.cores == (most or cpu.usable_cores) and cpu.usable_cores == host_cpu().usable_cores
