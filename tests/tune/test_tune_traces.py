"""Schedules as text: what they may say, and how a bad one is refused."""

from pathlib import Path

import numpy as np
import pytest
from commands import tilewright, write_program
from lowering import code_of
from programs import close, normal
from sampling import matmul, small_chip, space_of

import tilewright as tw
from tilewright import Choice, Tensor, func, kernels, tf, tile
from tilewright.schedule import trace

PRODUCT = matmul(100, 48, 64)
HALVES = matmul(100, 48, 64, "f16")


def schedule(*steps):
    return "\n".join(["tilewright schedule 1", *steps, ""])


def lowered(program, text, target=None, dims=None):
    return code_of(space_of(program, target, dims).workload, text)


def test_a_schedule_by_hand_changes_the_code_and_not_the_result():
    a, b = normal(100, 64), normal(64, 48)
    f = tw.compile(PRODUCT, schedule=schedule("matmul0.tile_rows = 20 x 5", "matmul0.unroll=2"))
    choices = f.kernels[0].choices
    assert (choices.tile_rows, choices.unroll) == (5, 2)
    close(f(a, b), a.astype(np.float64) @ b, 1e-4)


@pytest.mark.parametrize("target", [None, "nvidia.a100_sxm", "nvidia.h200_sxm"])
@pytest.mark.parametrize("program", [PRODUCT, HALVES, matmul(512, 512, 1024, "bf16")])
def test_the_default_written_out_replays_to_the_default_code(program, target):
    text = str(space_of(program, target).default.trace)
    assert str(trace.parse(text)).split() == [
        word for line in text.splitlines() for word in line.partition("#")[0].split()
    ]
    assert lowered(program, text, target).source == lowered(program, "default", target).source


@pytest.mark.parametrize(
    ("target", "step", "reason"),
    [
        (None, "matmul0.tile_rows = 11 x 35 x 3", "11 tiles of 105 cover 1155, .* extent is 100"),
        ("gpu", "matmul0.rows = 11 × 35 × 3", "11 tiles of 105 cover 1155, .* extent is 100"),
        ("gpu", "matmul0.rows = 1 x 64", "which takes 2"),
        ("gpu", "matmul0.rows = 0 x 64", "a factor is below 1"),
        ("gpu", "matmul0.rows = 256", "the loop's extent is 100"),
        ("gpu", "matmul0.warps = 33", "each warp must have a part"),
        ("gpu", "matmul0.warps = 2 x 2", "it cuts no loop"),
        (None, "matmul0.tile_rows = 40", "registers hold"),
        (None, "matmul0.form = thin", "at most 32 rows, and this has 100"),
        (None, "matmul0.unroll = many", "not a legal value"),
        (None, "matmul0.unrol = 2", "has no choice `unrol`"),
        (None, "matmul7.unroll = 2", "has no site `matmul7`"),
    ],
)
def test_a_bad_step_is_refused_with_its_number_and_reason(target, step, reason):
    text = schedule("edges.strategy = mask", "", step)
    with pytest.raises(tw.ArgumentError, match=f"step 2 of the schedule, .*{reason}") as caught:
        lowered(HALVES, text, target and small_chip())
    assert caught.value.span.line == 4
    assert caught.value.help


def test_stages_must_fit_in_shared_memory():
    steps = ["rows = 128", "columns = 128", "warps = 8", "depth = 64", "stages = 2"]
    text = schedule(*(f"matmul0.{step}" for step in steps))
    with pytest.raises(tw.ArgumentError, match=r"step 5 .* each takes 32,768 of 49,152 bytes"):
        lowered(matmul(512, 512, 512, "f16"), text, small_chip())


def test_auto_warps_are_refused_for_the_sake_of_the_tile():
    text = schedule("matmul0.rows = 48", "matmul0.warps = auto")
    with pytest.raises(tw.ArgumentError, match=r"step 2 .*`auto` suits only the default tile"):
        lowered(HALVES, text, small_chip())


def test_a_kernel_has_one_thread_count():
    """A 48 × 64 tile has twelve 16 × 16 blocks, and its 48 × 16 operand would take four warps."""
    tiles = ["matmul0.rows = 64", "matmul0.columns = 48", "matmul0.warps = 12"]
    (kernel,) = lowered(HALVES, schedule(*tiles, "matmul0.depth = 16"), small_chip()).kernels
    assert kernel.threads == 12 * 32
    with pytest.raises(tw.ArgumentError, match=r"`matmul0.warps` is chosen twice"):
        lowered(HALVES, schedule(*tiles, "matmul0.warps = 4"), small_chip())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "not a schedule"),
        ("matmul0.unroll = 2\n", "not a schedule"),
        ("tilewright schedule 2\n", "has version 2"),
        (schedule("unroll = 2"), "expected SITE.NAME = VALUE"),
        (schedule("matmul0.unroll = __import__('os')"), "expected SITE.NAME = VALUE"),
        (schedule("matmul0.unroll = " + "9" * 5000), "expected SITE.NAME = VALUE"),
        ("no such file", "cannot read the schedule"),
        (7, "text or a path"),
    ],
)
def test_what_is_not_a_schedule_is_an_error(text, message):
    with pytest.raises(tw.ArgumentError, match=message):
        tw.compile(PRODUCT, schedule=text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_people_save_it(scratch, encoding):
    text = "# à la main\r\ntilewright schedule 1\r\n\r\n\tmatmul0.tile_rows\t= 25×4  # é\r\n"
    Path("mon plan.txt").write_bytes(text.encode(encoding))
    assert trace.load("mon plan.txt") == trace.parse(schedule("matmul0.tile_rows = 25 x 4"))


def test_a_program_declares_a_choice():
    step = Choice("step", (16, 8, 40))

    @func
    def chunks(x: Tensor[(100,), "f32"]):
        best = tf.zeros(Tensor[(), "f32"])
        for window in tile(100, step):
            best = tf.maximum(best, tf.sum(x[window]))
        return best

    x = np.ones(100, np.float32)
    assert tw.interpret(chunks)(x) == 16
    assert tw.interpret(chunks, dims={"step": 8})(x) == 8
    assert tw.compile(chunks, schedule=schedule("program.step = 40"))(x) == 40
    with pytest.raises(tw.ArgumentError, match="the program does not list it"):
        tw.compile(chunks, schedule=schedule("program.step = 20"))


def test_a_choice_sizes_a_placed_tile():
    program = kernels.matmul(tiles=(Choice("rows", (64, 128)), 64, 32))
    dims, chip = {"m": 256, "n": 64, "k": 64}, small_chip()
    plans = [lowered(program, schedule(f"program.rows = {n}"), chip, dims) for n in (64, 128)]
    assert [plan.program.body[0].blocks for plan in plans] == [4, 2]


def test_a_choice_cannot_size_an_argument():
    size = Choice("size", (4, 8))

    @func
    def double(x: Tensor[(size,), "f32"]):
        return x + x

    with pytest.raises(tw.ArgumentError, match="changes the parameters or the results"):
        tw.compile(double, schedule=schedule("program.size = 8"))


@pytest.mark.parametrize(("name", "values"), [("a b", (1,)), ("a", ()), ("a", 4), ("a", (1.5,))])
def test_a_bad_choice_is_an_error(name, values):
    with pytest.raises(tw.ProgramError, match="a Choice needs"):
        Choice(name, values)


def test_emit_shows_each_step(scratch):
    source = write_program("""
    def product(a: Tensor[(100, 64), "f32"], b: Tensor[(64, 48), "f32"]):
        return a @ b
    """)
    Path("own").write_text(schedule("matmul0.unroll = 2", "edges.strategy = pad"))
    status, out, _ = tilewright("emit", source, "--schedule", "own", "--steps")
    start, padded, unrolled = out.split("\n# step ")
    assert status == 0 and "func product(" in start
    assert padded.startswith("2: edges.strategy = pad\n## IR\nfunc") and "f32[128" in padded
    assert unrolled.startswith("1: matmul0.unroll = 2\n## IR: no change\n## code\n@@")

    full = tilewright("emit", source, "--schedule", "own", "--format", "schedule").out
    assert "matmul0.unroll = 2\n" in full and "matmul0.tile_rows" in full
    assert tilewright("emit", source, "--schedule", "own", "-o", "own").status == 1
