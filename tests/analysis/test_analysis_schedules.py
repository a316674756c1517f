"""The scheduled stage under the options of `compile`, and the one model behind it and the tuner."""

import json
import random

import pytest
from gpus import A100
from lowering import workload_of
from pricing import H200, advice, program

import tilewright as tw
from tilewright import kernels
from tilewright.backends.cuda.backend import CudaBackend
from tilewright.cost import gpu
from tilewright.cost.usage import Usage
from tilewright.target import load_target
from tilewright.tuning.space import Space

BOTH = ["cpu", H200]


def plain(folder, expression, dtype="f32", **shapes):
    params = ", ".join(f'{name}: Tensor[{shape}, "{dtype}"]' for name, shape in shapes.items())
    return program(folder, f"@func\ndef main({params}):\n    return {expression}\n")


def scheduled(source, target, **options):
    return tw.analyze(source, target=target, stage="scheduled", **options).to_dict()


def predicted(source, target, site="", **choices):
    steps = (f"{site}.{name} = {value}" for name, value in choices.items())
    schedule = "\n".join(["tilewright schedule 1", *steps])
    return scheduled(source, target, schedule=schedule)["totals"]["predicted_ns"]


def ranked(source, target, site="", **choices):
    wishes = {f"{site}.{name}": value for name, value in choices.items()}
    return Space(workload_of(source, target)).fitted(wishes).estimate * 1e9


@pytest.mark.parametrize(
    ("threads", "registers", "shared", "limit", "blocks"),
    [
        (128, 252, 49152, "rmem", 2),  # 8,192 for a warp, and two warps in each quarter
        (96, 168, 0, "rmem", 4),  # 5,376 for a warp, and three in each quarter
        (256, 32, 82944, "smem", 2),  # with the driver's 1,024, exactly half
        (256, 32, 82945, "smem", 1),
        (32, 16, 0, "blocks", 32),
        (650, 16, 0, "threads", 3),  # 21 of 64 warps
        (1024, 72, 0, "rmem", 0),
    ],
)
def test_resident_blocks(threads, registers, shared, limit, blocks):
    usage = Usage(threads=threads, held={"rmem": 4 * registers * threads, "smem": shared})
    found = gpu.occupancy(usage, load_target(A100))
    assert (found.limited_by, found.resident) == (limit, blocks)


@pytest.mark.parametrize("price", [predicted, ranked])
@pytest.mark.parametrize(
    "worse",
    [
        {"rows": 16, "columns": 16, "warps": 1},
        {"stages": 1},
        {"rows": 64, "columns": 64, "depth": 256, "stages": 2, "warps": 1},
        {"swizzle": "no"},
    ],
    ids=str,
)
def test_a_gpus_time_follows_the_choices(tmp_path, price, worse):
    source = plain(tmp_path, "x @ y", "f16", x=(4096, 2048), y=(2048, 3456))
    assert price(source, A100, "matmul0", **worse) > 1.1 * price(source, A100)


def test_each_scheduler_needs_a_warp(tmp_path):
    source = plain(tmp_path, "x @ y", "f16", x=(64, 65536), y=(65536, 64 * 108))
    tile = {"rows": 64, "columns": 64, "depth": 64}
    one, two, four = (predicted(source, A100, "matmul0", **tile, warps=n) for n in (1, 2, 4))
    assert one > two > four


def test_a_tile_across_rows_wastes_sectors(tmp_path):
    source = plain(tmp_path, "x + y", x=(2048, 1024), y=(1024,))
    assert predicted(source, A100, "map0", loop1=1, loop0=1024) > 3 * predicted(source, A100)


@pytest.mark.parametrize("target", ["cpu", A100, H200])
def test_the_closed_form_is_near_the_counted_time(tmp_path, target):
    source = plain(tmp_path, "x @ y", "f16", x=(2000, 2048), y=(2048, 3000))
    assert ranked(source, target) == pytest.approx(predicted(source, target), rel=0.2)


@pytest.mark.parametrize("price", [predicted, ranked])
def test_a_cpus_time_follows_the_choices(tmp_path, price):
    product = plain(tmp_path, "x @ y", x=(512, 512), y=(512, 512))
    assert price(product, "cpu", "matmul0", tile_vectors=1, tile_rows=1) > 2 * price(product, "cpu")
    sweep = plain(tmp_path, "x * y + x", x=(512, 256), y=(256,))
    assert price(sweep, "cpu", "map0", vector_loop=0) > 1.2 * price(sweep, "cpu")


def test_one_thread_takes_every_cores_share(tmp_path):
    source, cores = plain(tmp_path, "x @ y", x=(2048, 512), y=(512, 512)), load_target("cpu").units
    alone, shared = (scheduled(source, "cpu", threads=n)["totals"] for n in (1, None))
    assert alone["predicted_ns"] == pytest.approx(cores * shared["predicted_ns"], rel=0.1)


def test_the_tuner_and_the_analysis_give_one_time(nvrtc, tmp_path):
    source = plain(tmp_path, "tf.relu(x @ y)", "f16", x=(48, 96), y=(96, 40))
    tuned = tw.tune(source, A100, simulate=True, trials=3, db=tmp_path / "db.sqlite")
    times = [(tuned.schedule, tuned.seconds), ("default", tuned.default_seconds)]
    times += [(trial.schedule, trial.seconds) for trial in tuned.trials]
    assert tuned.is_predicted and len({seconds for _, seconds in times}) > 1
    for schedule, seconds in times:
        assert seconds == scheduled(source, A100, schedule=schedule)["totals"]["predicted_ns"] / 1e9


def test_a_predicted_trial_that_spills_cannot_win(nvrtc, tmp_path, monkeypatch):
    spills = iter(range(0, 1000, 8))
    monkeypatch.setattr(CudaBackend, "spilled_bytes", lambda *_: next(spills))
    source = plain(tmp_path, "x @ y", "f16", x=(48, 96), y=(96, 40))
    tuned = tw.tune(source, A100, simulate=True, trials=2, db=tmp_path / "db.sqlite")
    assert tuned.speedup == 1 and "spills 8 bytes" in tuned.trials[1].note


def test_a_placed_kernels_choices_are_ranked_without_lowering():
    sizes = {"m": 4096, "n": 4096, "k": 4096}
    space = Space(workload_of(kernels.matmul(tiles=(128, 128, 32)), A100, sizes))
    assert space.fitted({"mesh0.stages": 1}).estimate > space.fitted({"mesh0.stages": 3}).estimate
    assert len({space.sample(random.Random(seed)).estimate for seed in range(8)}) > 3


GATHERS = {
    "plain": "return tf.index_select(table, rows)",
    "fused": "return table[rows] * 2.0",
    "reduced": "return tf.sum(table[rows], 1)",
    "a row to a block": """
        out = tf.empty(Tensor[(4096, 65536), "f32"])
        with Mesh(("cta",), (4096,), ("b",)) as m:
            for part in tile(65536, 1024):
                out[m.b, part] = table[rows[m.b], part]
        return out""",
    "rows in a loop": """
        out = tf.empty(Tensor[(4096, 65536), "f32"])
        with Mesh(("cta",), (64, 64), ("b", "c")) as m:
            for r in range(64):
                at = m.c * 1024
                out[m.b * 64 + r, at : at + 1024] = table[rows[m.b * 64 + r], at : at + 1024]
        return out""",
}


@pytest.mark.parametrize("target", BOTH)
@pytest.mark.parametrize("name", GATHERS)
def test_the_distinct_bytes_of_a_gather_are_a_bound(tmp_path, name, target):
    text = f"""
    @func(topologies=(Topology("cta", 4096),))
    def main(table: Tensor[(16384, 65536), "f32"], rows: Tensor[(4096,), "i32"]):
        {GATHERS[name].strip()}
    """
    report = scheduled(program(tmp_path, text), target)
    (table,) = (buffer for buffer in report["memory"]["buffers"] if buffer["name"] == "table")
    assert (table["distinct_bytes"], table["precision"]) == (4096 * 65536 * 4, "upper_bound")
    assert not [item for item in advice(report, "bound") if "branch" in item["message"]]


@pytest.mark.parametrize("target", BOTH)
@pytest.mark.parametrize(
    "body",
    [
        """
        if n[0] > 0:
            x = x @ x""",
        """
        with Mesh(("cta",), (64,), ("b",)) as m:
            if n[m.b] > 0:
                x[m.b] = x[m.b] * 2.0""",
    ],
    ids=["on the host", "in a block"],
)
def test_the_users_own_branch_is_remarked_on(tmp_path, target, body):
    text = f"""
    @func(topologies=(Topology("cta", 64),))
    def main(x: Tensor[(64, 64), "f32"], n: Tensor[(64,), "i32"]):{body}
        return x + 1.0
    """
    assert "branch" in advice(scheduled(program(tmp_path, text), target), "bound")[0]["message"]


@pytest.mark.parametrize("target", BOTH)
def test_a_temporary_has_the_users_name(tmp_path, target):
    text = """
    @func
    def main(x: Tensor[(512, 512), "f32"], w: Tensor[(512, 512), "f32"]):
        hidden = x @ w
        gated = hidden @ w
        scores = gated @ w
        return scores @ w
    """
    report = tw.analyze(program(tmp_path, text), target=target, stage="scheduled")
    report = report.to_dict(operands=True)
    names = {buffer["name"] for buffer in report["memory"]["buffers"]}
    assert names == {
        "x",
        "w",
        "main.hidden",
        "main.gated",
        "main.scores",
    } and '"tmp' not in json.dumps(report)


@pytest.mark.parametrize("target", BOTH)
def test_a_donated_result_counts_once(tmp_path, target):
    text = """
    @func
    def main(cache: Tensor[(1024, 256), "f32"], row: Tensor[(256,), "f32"]):
        cache[7] = row
        return cache
    """
    source, row, whole = program(tmp_path, text), 4 * 256, 4 * 256 * 1024
    kept, given = (scheduled(source, target, donate=names)["totals"] for names in ((), ["cache"]))
    assert kept["peak_bytes"]["gmem"] == 2 * whole + row
    assert (given["peak_bytes"]["gmem"], given["gmem_write_bytes"]) == (whole + row, row)
    assert given["predicted_ns"] < kept["predicted_ns"]


def test_bound_weights_are_prepared_once_and_kept(tmp_path):
    source = plain(tmp_path, "x * tf.sum(tf.exp(w), 0)", x=(16, 768), w=(512, 768))
    free, bound = (scheduled(source, "cpu", weights=names) for names in (None, ["w"]))
    arguments, sums = 4 * (16 + 512 + 16) * 768, 4 * 768
    assert free["compute-cost"]["other_ops"] and not bound["compute-cost"]["other_ops"]
    assert bound["memory"]["workspace_bytes"] == 0
    assert bound["totals"]["peak_bytes"]["gmem"] == arguments + sums
    assert bound["totals"]["predicted_ns"] < free["totals"]["predicted_ns"]


def test_a_packed_weight_takes_memory_and_saves_the_packing(tmp_path):
    source = plain(tmp_path, "x @ w", x=(16, 512), w=(512, 768))
    free, bound = (scheduled(source, "cpu", weights=names)["totals"] for names in (None, ["w"]))
    assert bound["peak_bytes"]["gmem"] - free["peak_bytes"]["gmem"] == 4 * 512 * 768
    assert bound["flops"] == free["flops"] and bound["predicted_ns"] < free["predicted_ns"]
