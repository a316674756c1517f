"""Runs each kernel of `tilewright.kernels` on the GPU, and matmul and attention as plain math too.
It checks each, and times it beside PyTorch and, if installed, Triton.

Everything is f16 unless its row says otherwise, and is checked against PyTorch in f32. The sides
take turns, each allocates its result, and CUDA events time each call after a flush of the L2 cache.
With --simulate there is no GPU and no timing: the checks run at small sizes, Triton's in its own
interpreter.
"""

import argparse
import functools
import importlib.metadata
import importlib.util
import os
import statistics
import sys
from collections.abc import Iterator
from typing import Any

import gpu_cases
import gpu_model_cases
import torch
from gpu_cases import Case
from timing import duration, print_header, print_row

import tilewright as tw
from tilewright import backends, kernels
from tilewright.backends.cuda.lowering.tiles import Chip
from tilewright.backends.cuda.runtime import timing
from tilewright.backends.cuda.runtime.device import current_device
from tilewright.ir.trees import leaves

TOLERANCE = 5e-3
"""Ten roundings of f16, as a share of an element plus the root mean square of its row. A result
in bf16 has eight times that."""
SMALLEST_F16 = 2.0**-24
DEVICE = "cuda"


def copy_bandwidth(seconds: float) -> float:
    """Bytes read and written in a second, by a copy of 1 GiB."""
    source, target = (torch.ones(1 << 29, device="cuda", dtype=torch.half) for _ in range(2))
    (times,) = timing.sample(current_device(), [lambda: target.copy_(source)], seconds)
    return 2 * source.nbytes / statistics.median(times)


def cases(are_small: bool, chip: Chip) -> Iterator[Case]:
    yield from gpu_cases.cases(are_small, chip)
    yield from gpu_model_cases.cases(are_small)


def error_of(result: torch.Tensor, exact: torch.Tensor, is_cancelling: bool = False) -> float:
    """The largest share of its tolerance that an element uses. Integers must be equal."""
    if not exact.is_floating_point():
        return 0.0 if torch.equal(result.long(), exact.long()) else torch.inf
    scale = exact.abs() + exact.square().mean(None if is_cancelling else -1, keepdim=True).sqrt()
    tolerance = TOLERANCE * (8 if result.dtype is torch.bfloat16 else 1)
    shares = (result.float() - exact).abs() / (tolerance * scale + SMALLEST_F16)
    return shares.nan_to_num(nan=torch.inf).max().item()


def measure(case: Case, args: argparse.Namespace, peers: Any) -> tuple[bool, list[str]]:
    """Whether our kernel is right, and the cells of its row. No side waits for a check."""
    with torch.device("cpu" if args.simulate else DEVICE):
        tensors = case.inputs()
        widened = (x.float() if x.is_floating_point() else x for x in tensors)
        exact, prepared = leaves(case.pytorch(*case.ahead(*widened))), case.ahead(*tensors)
    options = {"donate": case.donate, "simulate": args.simulate, "checks": "deferred"}
    ours = tw.compile(case.program, args.target, case.dims, **options)
    calls = [
        functools.partial(ours, *map(torch.clone, tensors)),
        functools.partial(case.pytorch, *prepared),
        *([functools.partial(case.triton, peers, *map(torch.clone, tensors))] if peers else []),
    ]
    results = [leaves(call()) for call in calls]
    judge = functools.partial(error_of, is_cancelling=case.is_cancelling)
    errors = [max(map(judge, own, exact)) for own in results]
    cells = [f"{'ok' if error <= 1 else 'WRONG'} ({error:.2f})" for error in errors]
    if args.simulate or errors[0] > 1:
        return errors[0] <= 1, cells
    times = [*map(statistics.median, timing.sample(current_device(), calls, args.seconds))]
    moved = sum(tensor.nbytes for tensor in (*tensors, *results[0])) - case.unread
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
    sides += [f"Triton {importlib.metadata.version('triton')}"] if peers else []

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
