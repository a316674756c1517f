"""Finding a C compiler, and the cache in front of it."""

import os
import shutil
import subprocess
import sys

import pytest

from tilewright.backends.cpu.pieces import deal
from tilewright.errors import InternalError, ToolchainError
from tilewright.runtime import cache, toolchain

SOURCE = "int answer(void) { return VALUE; }"


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """An empty cache, and no trace of the entries that other tests kept for this process."""
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "my caché"))
    cache.private_directory.cache_clear()
    return tmp_path / "my caché"


def answer(value):
    return toolchain.load_library(SOURCE, [f"-DVALUE={value}"]).answer()


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def test_source_and_flags_each_make_a_new_entry(store):
    assert [answer(1), answer(2), answer(1)] == [1, 2, 1]
    assert toolchain.load_library(SOURCE.replace("VALUE", "-VALUE"), ["-DVALUE=1"]).answer() == -1
    assert len([*store.glob("v1/*/*")]) == 3


def test_a_hit_starts_no_process(monkeypatch):
    answer(3)
    monkeypatch.setattr(subprocess, "Popen", None)
    assert answer(3) == 3


def test_a_replaced_compiler_is_a_miss(tmp_path, monkeypatch):
    real = toolchain.find_compiler()[0]
    for value in (4, 55):
        wrapper = script(tmp_path / "my cc", f'exec "{real}" -DVALUE={value} "$@"')
        monkeypatch.setenv("TILEWRIGHT_CC", wrapper)
        assert toolchain.load_library(SOURCE, []).answer() == value


def test_the_compiler_may_come_with_arguments(monkeypatch):
    monkeypatch.setenv("CC", f"{toolchain.find_compiler()[0]} -DVALUE=6")
    monkeypatch.delenv("TILEWRIGHT_CC", raising=False)
    assert toolchain.load_library(SOURCE, []).answer() == 6


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:4096], lambda data: data[:-1] + b"\xff"]
)
def test_a_damaged_entry_is_rebuilt(damage):
    path = toolchain.build_library(SOURCE, ["-DVALUE=7"])
    damaged = damage(path.read_bytes())
    path.write_bytes(damaged)
    assert answer(7) == 7
    assert toolchain.build_library(SOURCE, ["-DVALUE=7"]).read_bytes() != damaged


def test_a_cache_that_cannot_be_made_is_passed_over(store, monkeypatch):
    store.write_text("a file, where the directory should be")
    assert answer(8) == 8
    monkeypatch.setattr(subprocess, "Popen", None)
    assert answer(8) == 8


def test_a_read_only_cache_serves_hits_and_survives_misses(store, monkeypatch):
    kept = toolchain.build_library(SOURCE, ["-DVALUE=9"])
    replace = os.replace

    def refuse(draft, path):  # permissions would not stop root
        if store in path.parents:
            raise PermissionError(13, "Read-only file system")
        replace(draft, path)

    monkeypatch.setattr(os, "replace", refuse)
    assert answer(10) == 10
    assert toolchain.build_library(SOURCE, ["-DVALUE=9"]) == kept
    assert [*store.glob("v1/*/*")] == [kept]


def test_the_cache_may_be_deleted_at_any_time(store):
    answer(11)
    shutil.rmtree(store)
    assert answer(11) == 11


def stored_long_ago(number):
    path = cache.store(cache.key_of(number), ".bin", bytes(100_000))
    os.utime(path.parent, (number, number))
    return path


def test_the_entries_that_were_used_longest_ago_are_evicted(store, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MIB", "2")
    loaded = toolchain.load_library(SOURCE, ["-DVALUE=12"])
    os.utime(os.path.dirname(loaded._name), (0, 0))
    others = [store / "tuning.sqlite", store / "v1" / "notes"]
    for path in others:
        path.touch()
    paths = [stored_long_ago(1)]
    assert cache.find(cache.key_of(1)) == paths[0]
    for number in range(2, 60):
        paths.append(stored_long_ago(number))
        assert sum(path.stat().st_size for path in store.rglob("*.*")) <= 2 << 20
    kept = [path for path in paths if path.exists()]
    assert len(kept) > 12 and kept == [paths[0], *paths[1 - len(kept) :]]
    assert all(path.exists() for path in others)
    assert not os.path.exists(loaded._name) and loaded.answer() == 12


def test_a_cache_that_had_no_limit_is_cut_down_at_once(store, monkeypatch):
    paths = [*map(stored_long_ago, range(30))]
    (store / "v1.tally").unlink()
    monkeypatch.setenv("TILEWRIGHT_CACHE_MIB", "1")
    assert answer(13) == 13 and 4 < sum(path.exists() for path in paths) < 10
    monkeypatch.setenv("TILEWRIGHT_CACHE_MIB", "0")
    assert answer(14) == 14 and not any(path.exists() for path in paths)
    monkeypatch.setenv("TILEWRIGHT_CACHE_MIB", "1G")
    with pytest.raises(ToolchainError, match="whole number of MiB, not `1G`"):
        answer(15)


def test_the_default_directory_follows_xdg(tmp_path, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.directory() == tmp_path / "tilewright"


def test_the_compiler_of_the_extra_serves_a_machine_that_has_none(tmp_path, monkeypatch):
    real, path = toolchain.find_compiler()[0], os.environ["PATH"]
    (wheel := tmp_path / "ziglang").mkdir()
    (wheel / "__init__.py").touch()
    script(wheel / "zig", f'shift 2; PATH="{path}" exec {real} -DVALUE=8 "$@"')
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("TILEWRIGHT_CC", "CC"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert (
        toolchain.load_library("int value = VALUE; int get(void) { return value; }", []).get() == 8
    )


def test_zig_takes_a_version_of_arm_as_a_feature():
    flags = ["-O2", "-march=armv8.2-a+dotprod"]
    assert toolchain._spelled(["/bin/zig", "cc"], flags) == ["-O2", "-mcpu=baseline+v8_2a+dotprod"]
    assert toolchain._spelled(["/bin/cc"], flags) == flags


def test_no_compiler(tmp_path, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_CC", raising=False)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(ToolchainError, match=r"(?s)no C compiler.*help: install GCC or Clang"):
        answer(0)
    monkeypatch.setenv("CC", "gcc-99")
    with pytest.raises(ToolchainError, match=r"(?s)CC names.*gcc-99.*help: correct CC"):
        answer(0)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("echo 'cc1: not installed' >&2; exit 1", "cc1: not installed"),
        ("exit 0", "wrote no library"),
        ("echo rubbish > kernel.so", "cannot be loaded"),
    ],
)
def test_a_broken_compiler(tmp_path, monkeypatch, body, message):
    monkeypatch.setenv("TILEWRIGHT_CC", script(tmp_path / "cc", body))
    with pytest.raises(ToolchainError, match=f"(?s){message}.*TILEWRIGHT_CC"):
        answer(0)


def test_bad_c_is_our_fault_and_is_not_cached(store):
    with pytest.raises(InternalError, match="refused the generated C"):
        toolchain.build_library("int broken(", [])
    assert not store.exists()


def test_each_part_is_compiled_after_its_own_prefix():
    source = """
    int half(void);
    #if FIRST
    int half(void) { return 21; }
    #else
    int answer(void) { return 2 * half(); }
    #endif
    """
    assert toolchain.load_library(source, [], ["#define FIRST 1", ""]).answer() == 42


@pytest.mark.parametrize(
    ("costs", "compilers", "shares"),
    [
        ((3, 9, 2, 4), 2, [[1], [0, 2, 3]]),
        ((5, 5, 1), 4, [[0], [1], [2]]),
        ((5, 5, 1), 1, [[0, 1, 2]]),
        ((), 2, []),
    ],
)
def test_each_piece_goes_to_one_compiler_and_the_loads_are_even(costs, compilers, shares):
    pieces = range(len(costs))
    dealt = [[n for n in pieces if f"TW_PIECE_{n} " in prefix] for prefix in deal(costs, compilers)]
    assert dealt == shares
