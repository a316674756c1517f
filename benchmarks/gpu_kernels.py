"""Runs each kernel of `tilewright.kernels` on the GPU, and matmul and attention as plain math too.
It checks each, and times it beside PyTorch (cuBLAS, fused attention) and, if installed, Triton.

Everything is f16, and is checked against PyTorch in f32. The sides take turns, each allocates its
result, and CUDA events time each call after a flush of the L2 cache. With --simulate there is no
GPU and no timing: the checks run at small sizes, Triton's in its own interpreter.
"""

import argparse
import functools
import importlib.util
import math
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from timing import duration, print_header, print_row

import tilewright as tw
from tilewright import backends, kernels, tf
from tilewright.backends.cuda.lowering.tile_sizes import attention_tiles, matmul_tile
from tilewright.backends.cuda.lowering.tiles import Chip
from tilewright.backends.cuda.runtime import timing
from tilewright.backends.cuda.runtime.device import current_device

M, N, K, BATCH, LENGTH = (tw.DimVar(name, 1, 1 << 16) for name in (*"mnk", "batch", "length"))
EPS = 1e-6
TOLERANCE = 5e-3
"""Ten roundings of f16, as a share of an element plus the root mean square of its row."""
SMALLEST_F16 = 2.0**-24

# Each list ends with the size that is simulated.
MATMULS = [(1024,) * 3, (4096,) * 3, (8192,) * 3, (999, 3999, 777), (130, 136, 72)]
BATCHED = [(100, 32, 32, 32), (64, 512, 512, 128), (3, 33, 40, 24)]
ROWS = [(16384, 1024), (8192, 4096), (5, 200)]
ATTENTION = [(4, 1024, 32, 8, 128), (2, 4096, 32, 8, 128), (1, 150, 2, 1, 64)]
DECODE = [(1, 32768, 32, 8, 128), (32, 4096, 32, 8, 128), (2, 150, 4, 2, 64)]


class Case(NamedTuple):
    name: str
    sizes: str
    program: Any
    dims: dict[str, int]
    shapes: list[tuple[int, ...]]
    pytorch: Callable[..., torch.Tensor]
    triton: Callable[..., torch.Tensor]
    """It takes the module of Triton kernels, then the tensors."""
    flops: int = 0
    """None are given for a kernel that memory bounds."""


def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """Causal, or for one query over the whole cache. There the heads that share keys become
    the rows of one head, so that the cache is read once."""
    batch, length, heads, width = q.shape
    k, v = k.transpose(1, 2), v.transpose(1, 2)
    if length == 1:
        rows = q.view(batch, k.shape[1], -1, width)
        return F.scaled_dot_product_attention(rows, k, v).reshape(q.shape)
    if q.dtype == torch.float32:  # only this way does f32 avoid holding every logit
        k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    options = {"is_causal": True, "enable_gqa": k.shape[1] != heads}
    return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, **options).transpose(1, 2)


@tw.func
def plain_matmul(a: tw.Tensor[(M, K), "f16"], b: tw.Tensor[(K, N), "f16"]):
    return a @ b


def plain_attention(heads: int, kv_heads: int, width: int) -> Any:
    queries, cache = (tw.Tensor[(BATCH, LENGTH, n, width), "f16"] for n in (heads, kv_heads))

    @tw.func
    def attention(q: queries, k: cache, v: cache):
        k, v = (tf.repeat_interleave(x, heads // kv_heads, 2) for x in (k, v))
        q, k, v = (tf.transpose(x, (0, 2, 1, 3)) for x in (q, k, v))
        scores = tf.matmul(q, k, b_layout="NK", out_dtype="f32") * width**-0.5
        scores = tf.where(tf.arange(LENGTH)[:, None] >= tf.arange(LENGTH), scores, -math.inf)
        return tf.transpose(tf.cast(tf.softmax(scores), "f16") @ v, (0, 2, 1, 3))

    return attention


def copy_bandwidth(seconds: float) -> float:
    """Bytes read and written in a second, by a copy of 1 GiB."""
    source, target = (torch.ones(1 << 29, device="cuda", dtype=torch.half) for _ in range(2))
    (times,) = timing.sample(current_device(), [lambda: target.copy_(source)], seconds)
    return 2 * source.nbytes / statistics.median(times)


def cases(are_small: bool, chip: Chip) -> Iterator[Case]:
    """A placed kernel gets the tiles that the compiler would pick for plain math."""

    def each(sizes: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
        return sizes[-1:] if are_small else sizes[:-1]

    for m, n, k in each(MATMULS):
        tiles = matmul_tile((m, n, k), 1, tw.DType.f16, chip)
        for name, program in (("matmul", kernels.matmul(tiles=tiles)), ("a @ b", plain_matmul)):
            yield Case(
                name,
                f"{m} × {n} × {k}",
                program,
                {"m": m, "n": n, "k": k},
                [(m, k), (k, n)],
                torch.matmul,
                lambda peers, a, b: peers.matmul(a, b),
                2 * m * n * k,
            )
    for batch, m, n, k in each(BATCHED):
        tiles = matmul_tile((m, n, k), batch, tw.DType.f16, chip)
        yield Case(
            "batched_matmul",
            f"{batch} × {m} × {n} × {k}, B transposed",
            kernels.batched_matmul(tiles=tiles, b_layout="NK"),
            {"batch": batch, "m": m, "n": n, "k": k},
            [(batch, m, k), (batch, n, k)],
            lambda a, b: a @ b.mT,
            lambda peers, a, b: peers.matmul(a, b.mT),
            2 * batch * m * n * k,
        )
    for rows, width in each(ROWS):
        yield Case(
            "softmax",
            f"{rows} × {width}",
            kernels.softmax(width),
            {"rows": rows},
            [(rows, width)],
            lambda x: torch.softmax(x, -1),
            lambda peers, x: peers.softmax(x),
        )
        yield Case(
            "rms_norm",
            f"{rows} × {width}",
            kernels.rms_norm(width, eps=EPS),
            {"rows": rows},
            [(rows, width), (width,)],
            lambda x, gain: F.rms_norm(x, gain.shape, gain, EPS),
            lambda peers, x, gain: peers.rms_norm(x, gain, EPS),
        )
    tiles = attention_tiles(chip, tw.DType.f16, 128)
    for name, make, sizes in (
        ("attention", functools.partial(kernels.attention, tiles=tiles), ATTENTION),
        ("attention as plain math", plain_attention, ATTENTION),
        ("decode", kernels.decode, DECODE),
    ):
        for batch, length, heads, kv_heads, width in each(sizes):
            is_decode = name == "decode"
            cache = (batch, length, kv_heads, width)
            options = {"splits": max(1, 2 * chip.units // (batch * kv_heads))} if is_decode else {}
            yield Case(
                name,
                f"{batch} × {length}, {heads}/{kv_heads} heads of {width}",
                make(heads, kv_heads, width, **options),
                {"batch": batch, "length": length},
                [(batch, 1 if is_decode else length, heads, width), cache, cache],
                attend,
                lambda peers, *tensors, name=name: getattr(peers, name.split()[0])(*tensors),
                0 if is_decode else 2 * batch * heads * length * (length + 1) * width,
            )


def error_of(result: torch.Tensor, exact: torch.Tensor) -> float:
    """The largest share of its tolerance that an element uses."""
    scale = exact.abs() + exact.square().mean(-1, keepdim=True).sqrt()
    shares = (result.float() - exact).abs() / (TOLERANCE * scale + SMALLEST_F16)
    return shares.nan_to_num(nan=torch.inf).max().item()


def measure(case: Case, args: argparse.Namespace, peers: Any) -> tuple[bool, list[str]]:
    """Whether our kernel is right, and the cells of its row."""
    where = "cpu" if args.simulate else "cuda"
    tensors = [torch.randn(shape, device=where).half() for shape in case.shapes]
    exact = case.pytorch(*(tensor.float() for tensor in tensors))
    ours = tw.compile(case.program, args.target, case.dims, simulate=args.simulate)
    sides = [ours, case.pytorch, *([functools.partial(case.triton, peers)] if peers else [])]
    calls = [functools.partial(side, *tensors) for side in sides]
    errors = [error_of(call(), exact) for call in calls]
    cells = [f"{'ok' if error <= 1 else 'WRONG'} ({error:.2f})" for error in errors]
    if args.simulate or errors[0] > 1:
        return errors[0] <= 1, cells
    times = [*map(statistics.median, timing.sample(current_device(), calls, args.seconds))]
    moved = sum(tensor.nbytes for tensor in tensors) + exact.nbytes // 2
    rate = f"{case.flops / times[0] / 1e12:.1f} TFLOP/s"
    cells[0] += f", {duration(times[0])}, "
    cells[0] += rate if case.flops else f"{moved / times[0] / 1e9:.0f} GB/s"
    for at, seconds in enumerate(times[1:], 1):
        cells[at] += f", {duration(seconds)}, {seconds / times[0]:.2f}×"
    return True, cells


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=kernels.__all__, help="one kernel")
    parser.add_argument("--target", default="cuda", help="default: the GPU that is present")
    parser.add_argument("--simulate", action="store_true", help="check on the CPU; time nothing")
    parser.add_argument("--seconds", type=float, default=1, help="to time each row (default: 1)")
    args = parser.parse_args()
    try:
        backend = backends.find(args.target, simulate=args.simulate)
        backend.require_device()
        args.target = backend.target
        place = "Simulated on the CPU" if args.simulate else f"On {current_device()}"
    except tw.TilewrightError as error:
        sys.exit(str(error))
    if args.simulate:
        os.environ["TRITON_INTERPRET"] = "1"
    elif not torch.cuda.is_available():
        sys.exit("error: this PyTorch cannot use the GPU\n  help: install a build for CUDA 13")
    peers = importlib.import_module("gpu_peers") if importlib.util.find_spec("triton") else None
    sides = [f"Tilewright {tw.__version__}", f"PyTorch {torch.__version__}"]
    sides += [f"Triton {peers.triton.__version__}"] if peers else []

    print(f"{place}, for the target {args.target.name}.")
    if not args.simulate:
        print(f"A copy moves {copy_bandwidth(args.seconds) / 1e9:.0f} GB/s.")
    print("In brackets is the largest share of its tolerance that an element uses.")
    print("" if args.simulate else "A ratio above 1 means that Tilewright is faster.\n")
    print_header(["Kernel", "Sizes", *sides])
    torch.manual_seed(0)
    failures = 0
    for case in cases(args.simulate, backend.chip):
        if not args.only or case.name.split()[0] in args.only:
            try:
                is_right, cells = measure(case, args, peers)
            except tw.TilewrightError as error:
                print(error, file=sys.stderr)
                is_right, cells = False, ["FAILED"]
            failures += not is_right
            print_row([case.name, case.sizes, *cells, *[""] * (len(sides) - len(cells))])
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
