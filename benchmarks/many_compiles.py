"""Compiles, calls and drops many distinct programs in one process, and shows what it keeps.

    python benchmarks/many_compiles.py --count 20000

The programs differ in their constants, their sizes and the ranges of their dimensions, and some are
loaded from files of their own. It exits with 1 if the maps or the memory grew after the first
quarter. It needs Linux, and uses a cache directory of its own.
"""

import argparse
import gc
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from timing import machine, print_header, print_row

import tilewright as tw
from tilewright import ConstTensor, DimVar, Mesh, Tensor, Topology, func, tf, tile

_ROWS = 8
_MOST_MAPS, _MOST_MIB = 16, 4
_FILE = """
from tilewright import DimVar, Tensor, func

@func
def shifted(x: Tensor[(DimVar("n", 1, {0} + 8), 16), "f32"]):
    return x + {0}.0
"""


def elementwise(k: int, x: np.ndarray, folder: Path) -> bool:
    n = DimVar(f"n{k}", 1, 64 + k)

    @func
    def scale(x: Tensor[(n, 16), "f32"]):
        return x[1:] * float(k)

    return np.allclose(tw.compile(scale)(x), x[1:] * k)


def looped(k: int, x: np.ndarray, folder: Path) -> bool:
    n = DimVar("n", 1, 64 + k)

    @func
    def total(x: Tensor[(n, 16), "f32"]):
        sums = tf.zeros((16,)) + float(k)
        for rows in tile(n, 3):
            sums = sums + tf.sum(x[rows], 0)
        return sums

    return np.allclose(tw.compile(total)(x), x.sum(0) + k)


def weighted(k: int, x: np.ndarray, folder: Path) -> bool:
    @func
    def layer(x: Tensor[(8, 16), "f32"], w: ConstTensor[(16, 8), "f32"]):
        return x @ w + float(k)

    return np.allclose(tw.compile(layer, weights={"w": x.T})(x), x @ x.T + k)


def placed(k: int, x: np.ndarray, folder: Path) -> bool:
    @func(topologies=(Topology("cta", 8),))
    def by_rows(x: Tensor[(8, 16), "f32"]):
        with Mesh(("cta",), layout=(8,), names=("row",)) as mesh:
            x[mesh.row, :] = x[mesh.row, :] + float(k)
        return x

    return np.allclose(tw.compile(by_rows)(x), x + k)


def loaded(k: int, x: np.ndarray, folder: Path) -> bool:
    (path := folder / f"program{k}.py").write_text(_FILE.format(k))
    program = tw.load(path)
    path.unlink()
    return np.allclose(tw.compile(program)(x), x + k)


KINDS = (elementwise, looped, weighted, placed, loaded)


def held() -> tuple[int, float, int]:
    """The process's maps, its resident MiB and its Python objects."""
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    maps = len(Path("/proc/self/maps").read_text().splitlines())
    return maps, pages * os.sysconf("SC_PAGESIZE") / 2**20, sys.getallocatedblocks()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--count", type=int, default=1000)
    step = max(1, parser.parse_args().count // _ROWS)
    x, rows, start = np.arange(128, dtype=np.float32).reshape(8, 16), [], time.perf_counter()
    print(f"{machine(1)}\n")
    print_header(["Compiles", "Maps", "Resident MiB", "Python objects", "Seconds"])
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TILEWRIGHT_CACHE_DIR"] = folder
        for k in range(1, step * _ROWS + 1):
            assert KINDS[k % len(KINDS)](k, x, Path(folder))
            if k % step == 0:
                rows.append(held())
                maps, mib, objects = rows[-1]
                print_row([k, maps, f"{mib:.1f}", objects, round(time.perf_counter() - start)])
    (maps, mib, _), (last_maps, last_mib, _) = rows[_ROWS // 4 - 1], rows[-1]
    return int(last_maps - maps > _MOST_MAPS or last_mib - mib > _MOST_MIB)


if __name__ == "__main__":
    sys.exit(main())
