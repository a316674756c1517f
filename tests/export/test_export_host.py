"""An exported library takes the cores that it may, the caller's float mode, and can be unloaded."""

import os
import sys

import pytest
from commands import tilewright
from exported import HERE, run

from tilewright.runtime.toolchain import find_compiler

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PROGRAM = """
from tilewright import Tensor, func

@func
def third(x: Tensor[(1 << 21,), "f32"]):
    return x / (x + 2)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The library reads /proc and /sys under the current directory."""
    folder = tmp_path_factory.mktemp("third")
    (folder / "third.py").write_text(PROGRAM)
    options = ("-o", folder, "--no-library", "--json")
    run(
        *tilewright("export", folder / "third.py", *options).json()["build"],
        '-DTILEWRIGHT_SYSROOT="."',
    )
    build = [*find_compiler(), HERE / "unloader.c", "-I", folder, "-pthread", "-ldl", "-lm"]
    run(*build, "-o", folder / "unloader")
    return folder


def threads_and_their_cpus(folder, root, **environment):
    printed = run(
        folder / "unloader", folder / "libthird.so", cwd=root, env=environment, timeout=99
    )
    return [*map(int, printed.split())]


@pytest.mark.parametrize(
    ("group", "files", "most"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "100000 100000"}, 1),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000"}, 1),
        ("0::/a", {"a/cpu.max": "150000 100000"}, 2),
        ("3:cpu:/a", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_a_quota_limits_the_threads(folder, tmp_path, group, files, most):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": group, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    expected = min(len(os.sched_getaffinity(0)), most or 4)
    assert threads_and_their_cpus(folder, tmp_path, OMP_NUM_THREADS="4")[0] == expected


def test_openmp_limits_the_threads_and_does_not_pin_them(folder, tmp_path):
    from ctypes.util import find_library

    assert threads_and_their_cpus(folder, tmp_path, OMP_NUM_THREADS="1") == [1, 0]
    if (cpus := len(os.sched_getaffinity(0))) < 2 or not find_library("gomp"):
        pytest.skip("needs two CPUs and libgomp")
    bound = {"LD_PRELOAD": find_library("gomp"), "OMP_PROC_BIND": "true", "OMP_NUM_THREADS": "2"}
    assert threads_and_their_cpus(folder, tmp_path, **bound) == [2, cpus]
