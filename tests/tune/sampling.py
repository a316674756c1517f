"""Draws schedules, and holds each to the target's limits and to NumPy.

As a script, it runs the full counts for a batched matmul on a chip with 48 KiB of shared memory:
`PYTHONPATH=tests python tests/tune/sampling.py 1000 200 50 100`.
"""

import random
import sys
import tempfile
from pathlib import Path

import numpy as np
from lowering import code_of, workload_of
from programs import close, normal

import tilewright as tw
from tilewright import Tensor, func
from tilewright.backends.cuda.runtime.resources import resources
from tilewright.target import Figure, load_target
from tilewright.tuning.space import Space

SHARED_BYTES, THREADS = 49152, 1024


def small_chip(name="nvidia.rtx_4090"):
    target = load_target(name)
    return target._replace(figures={**target.figures, "smem.bytes": Figure(SHARED_BYTES, "test")})


def matmul(m, n, k, dtype="f32", batch=()):
    left, right = (*batch, m, k), (*batch, k, n)

    @func
    def product(a: Tensor[left, dtype], b: Tensor[right, dtype]):
        return a @ b

    return product


def batched():
    """The program, its arguments and its result."""
    a, b = (normal(100, 32, 32, seed=seed, dtype=np.float16) for seed in (1, 2))
    return matmul(32, 32, 32, "f16", (100,)), (a, b), a.astype(np.float64) @ b


def space_of(program, target=None, dims=None, weights=None):
    return Space(workload_of(program, target, dims, weights=weights))


def draw(space, count, seed=0):
    """Distinct schedules, as text."""
    rng, found = random.Random(seed), {}
    for _ in range(20 * count):
        if len(found) < count:
            found[str(space.sample(rng).trace)] = None
    return [*found]


def check_lowers(space, schedule):
    code, target = code_of(space.workload, schedule), space.workload.backend.target
    for kernel in code.kernels:
        assert kernel.shared_bytes <= target.get("smem.bytes"), schedule
        assert kernel.threads <= THREADS and kernel.threads % 32 == 0, schedule
    return code


def check_compiles(space, schedule):
    """Gives whether it spills."""
    code, backend = check_lowers(space, schedule), space.workload.backend
    used = [resources(backend.build(code), kernel, backend.target) for kernel in code.kernels]
    for own in used:
        assert own.registers <= 255 and own.registers * own.threads <= 65536, schedule
        assert own.blocks_per_sm >= 1, schedule
    return any(own.spill_store_bytes for own in used)


def check_is_right(program, target, schedule, arrays, expected, tolerance, **options):
    """The simulator raises an error for a race or a stray access."""
    f = tw.compile(program, target, schedule=schedule, simulate=target is not None, **options)
    try:
        close(f(*arrays), expected, tolerance)
    except (AssertionError, tw.ExecutionError) as error:
        error.add_note(schedule)
        raise


def check_search(program, target, seed, folder):
    database = Path(folder, f"{seed}.sqlite")
    tuned = tw.tune(program, target, simulate=True, trials=3, seed=seed, db=database)
    assert [trial.status for trial in tuned.trials] == ["ok"] * 3
    assert tuned.is_predicted and tuned.speedup >= 1
    return tuned


def main(lowered, compiled, simulated, seeds):
    (program, arrays, expected), target = batched(), small_chip()
    space = space_of(program, target)
    schedules = draw(space, lowered)
    sources = {check_lowers(space, schedule).source for schedule in schedules}
    print(f"{len(schedules)} schedules lower, to {len(sources)} sources", flush=True)
    spills = sum(check_compiles(space, schedule) for schedule in schedules[:compiled])
    print(f"{compiled} compile within the limits, and {spills} of them spill", flush=True)
    for schedule in schedules[:simulated]:
        check_is_right(program, target, schedule, arrays, expected, 2e-3)
    print(f"{simulated} are right and free of races under the simulator", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(seeds):
            check_search(program, target, seed, folder)
    print(f"a search of 3 trials succeeds on each of {seeds} seeds")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
