"""A choice that a kernel cannot honour is refused with the reason, and costs the tuner no trial."""

import pytest
from commands import tilewright
from lowering import code_of, workload_of
from sampling import matmul

import tilewright as tw
from tilewright import Mesh, Tensor, func, kernels, tf, tile
from tilewright.schedule.trace import Trace, parse

A100, H200 = "nvidia.a100_sxm", "nvidia.h200_sxm"


def placed(m=256, n=256, k=512, dtype="f16", tiles=(128, 128, 64)):
    return kernels.matmul(dtype, tiles), {"m": m, "n": n, "k": k}


@func
def small_steps(x: Tensor[(4, 64), "f32"]):
    y = tf.empty(Tensor[(4, 8), "f32"])
    with Mesh(("cta",), (4,), ("b",)) as m:
        total = tf.zeros((8,))
        for at in tile(64, 8):
            total += x[m.b, at]
        y[m.b] = total
    return y


@func
def by_threads(x: Tensor[(64,), "f32"]):
    y = tf.empty(Tensor[(64,), "f32"])
    with Mesh(("thread",), (64,), ("t",)) as m:
        y[m.t] = x[m.t] * 2
    return y


@func
def halved(x: Tensor[(512, 1024), "f16"]):
    return x * 0.5


@func
def mass(x: Tensor[(8, 1024), "f32"]):
    return tf.sum(tf.exp(x), 1)


def lowered(case, target, *steps):
    program, dims = case if isinstance(case, tuple) else (case, None)
    text = "\n".join(["tilewright schedule 1", *steps, ""])
    return code_of(workload_of(program, target, dims), text)


@pytest.mark.parametrize(
    ("case", "target", "step", "reason"),
    [
        (placed(), A100, "mesh0.stages = 8", "shared memory can fill no more than 5"),
        (placed(k=128), A100, "mesh0.stages = 5", "trips can fill no more than 3"),
        (small_steps, A100, "mesh0.stages = 2", "no loop has tiles that can be loaded ahead"),
        (by_threads, A100, "mesh0.warps = 4", "each unit is one thread"),
        (placed(tiles=(16, 64, 32)), H200, "mesh0.instruction = wgmma", "it needs 64 rows"),
        (placed(dtype="f32", tiles=(32, 32, 16)), H200, "mesh0.instruction = mma", "take none"),
        (placed(k=77), H200, "mesh0.tma = yes", "16-byte boundar"),
        (placed(), H200, "mesh0.persistent = yes", "no more blocks than the chip has SMs"),
        (placed(384, 384), H200, "mesh0.cluster = yes", "even number of blocks"),
        (matmul(2048, 2048, 512, "f16"), H200, "matmul0.swizzle = no", "needs swizzled tiles"),
        (halved, None, "map0.streams = yes", "a whole result of f32"),
        (mass, None, "reduce0.accumulators = 8", "leaves registers for 2"),
        (matmul(100, 301, 64), None, "matmul0.packs_right = no", "not whole vectors"),
    ],
)
def test_a_choice_that_cannot_be_honoured_is_refused(case, target, step, reason):
    with pytest.raises(tw.ArgumentError, match=f"step 1 of the schedule, `{step}`, .*{reason}"):
        lowered(case, target, step)


def test_choices_that_can_be_are_honoured():
    steps = ["stages = 5", "instruction = wgmma", "tma = yes", "persistent = yes", "cluster = yes"]
    (kernel,) = lowered(placed(2048, 2048), H200, *(f"mesh0.{step}" for step in steps)).kernels
    assert kernel.stages == 5
    assert {"persistent blocks", "a producer warp loads by TMA, for clusters of 2"} < {
        *kernel.notes
    }


def test_only_a_whole_listing_of_the_first_release_gives_way():
    source = f"{__file__}:small_steps"
    listing = tilewright("emit", source, "--target", A100, "--format", "schedule").out
    edited, workload = (
        listing.replace("stages = auto", "stages = 3"),
        workload_of(small_steps, A100),
    )
    assert code_of(workload, listing).source == code_of(workload).source
    with pytest.raises(tw.ArgumentError, match="no loop has tiles"):
        code_of(workload, edited)
    assert code_of(workload, str(Trace(parse(edited).steps))).source == code_of(workload).source


def test_every_trial_of_a_search_is_honoured(nvrtc, tmp_path):
    tuned = tw.tune(small_steps, A100, trials=4, method="random", db=tmp_path / "tuning.sqlite")
    assert not tuned.failures
    assert all("stages = auto" in trial.schedule for trial in tuned.trials)
    assert parse(tuned.schedule).is_strict


def test_a_listing_of_the_first_release_may_name_a_kernel_that_is_fused_away():
    @func
    def scaled(x: Tensor[(4, 64), "f32"], w: Tensor[(64,), "f32"]):
        y = tf.empty(Tensor[(4, 64), "f32"])
        with Mesh(("cta",), (4,), ("b",)) as m:
            y[m.b] = x[m.b] * (w + 1)
        return y

    steps = ["# add over 64, line 6", "map0.loop0 = 64", "map0.warps = auto"]
    steps += ["# a grid of blocks, line 6", "mesh0.warps = 2", "mesh0.vector_bytes = 16"]
    (kernel,) = lowered(scaled, A100, *steps).kernels
    assert kernel.threads == 64
    with pytest.raises(tw.ArgumentError, match="has no site `map0`"):
        lowered(scaled, A100, "# strict", *steps)
