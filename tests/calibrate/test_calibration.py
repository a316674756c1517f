"""`calibrate` recovers a machine's figures, and stores them where `cpu` finds them."""

import itertools
import tomllib
from pathlib import Path

import pytest
from commands import LINEAR, tilewright, write_program

from tilewright.calibration import measure
from tilewright.calibration import timing as calibrate_timing
from tilewright.calibration.probes import REPEATS
from tilewright.calibration.timing import Settled
from tilewright.target import calibration_path, load_target
from tilewright.target.host import HostCpu, host_cpu

MIB = 1 << 20
CHIP = HostCpu('A "quoted" \\ CPU®\0', "avx2", frozenset(), 4, 32 << 10, MIB, 32 * MIB, 4e9)
CALL, LAUNCH, WAKE = 700, 20, 900


def ideal_ns(probe):
    """A machine of 4 cores and a 16 MiB share of its cache, in ns and bytes/ns."""
    size = 8 * probe.elements
    if probe.elements <= 16:
        return CALL + (REPEATS * LAUNCH if probe.program == "copy_repeatedly" else 0)
    if probe.program == "copy_repeatedly":
        return CALL + REPEATS * (LAUNCH + (size / 200 if size < 32 << 10 else WAKE + size / 400))
    if probe.program == "exp_repeatedly":
        return CALL + REPEATS * (LAUNCH + WAKE + probe.elements / 8)
    hits = min(1, (16 * MIB / size) ** 2)
    work = {
        "copy": size * (hits / 160 + (1 - hits) / 32),
        "read": size / 2 / 40,
        "round_to_bf16": probe.elements / 16,
        "matmul": probe.flops / (400 if probe.weight_columns > 512 else 500),
    }
    return CALL + WAKE + work[probe.program]


def test_it_recovers_the_figures_of_an_ideal_machine():
    target = measure.fit(CHIP, {p: ideal_ns(p) for p in measure.Probes(CHIP).all()})
    expected = {
        "chip.units": 4,
        "vector.f32": 500e9,
        "model.matrix_efficiency": 0.8,
        "per_clock.special": 8 / 4 / 4,
        "model.rounding_ns": 4 / 16,
        "smem.bytes_per_clock": 200 / 4,
        "cache.unit_bandwidth": 100e9,
        "cache.bytes": 16 * MIB,
        "cache.bandwidth": 160e9,
        "gmem.bandwidth": 40e9,
        "model.write_cost": 1.5,  # a copy's 2 bytes take as long as 2.5 that are read
        "model.call_ns": CALL,
        "model.launch_ns": LAUNCH,
        "model.wake_ns": WAKE,
    }
    assert {key: target.get(key) for key in expected} == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("cores", [1, 4, 192])
@pytest.mark.parametrize("timing", [ideal_ns, lambda _: 1000.0, lambda p: 1e9 / p.elements])
def test_any_timings_give_a_file_that_loads(tmp_path, cores, timing):
    chip = CHIP._replace(cores=cores, l2_bytes=2 * MIB, l3_bytes=0, clock_hz=0)
    target = measure.fit(chip, {p: timing(p) for p in measure.Probes(chip).all()})
    path = tmp_path / "chip.toml"
    path.write_text(measure.to_toml(target), "utf-8")
    loaded = load_target(path)
    assert (loaded.kind, loaded.figures) == ("cpu", target.figures)
    assert loaded.description.startswith('A "quoted" \\ CPU®,')


@pytest.mark.parametrize(("busy_calls", "expected"), [(200, (2e7, False)), (10**6, (9e7, True))])
def test_it_waits_a_while_for_the_cores(busy_calls, expected):
    clocks, counter = {"wall": 0, "cpu": 0}, itertools.count()

    def call():
        clocks["wall"] += 9e7 if next(counter) < busy_calls else 2e7
        clocks["cpu"] += 2e7 * host_cpu().cores

    assert calibrate_timing.settle([call], lambda: clocks["wall"], lambda: clocks["cpu"]) == [
        expected
    ]
    assert clocks["wall"] < 30e9


@pytest.fixture
def config(scratch, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(scratch / "config"))
    return scratch / "config"


@pytest.fixture
def ideal(monkeypatch):
    """Replaces the measurement with the ideal machine's, which is idle until a test says not."""
    machine = {"is_disturbed": False}
    monkeypatch.setattr(measure, "_calls", lambda chosen: chosen)
    monkeypatch.setattr(measure, "settle", lambda ps: [Settled(ideal_ns(p), **machine) for p in ps])
    return machine


def test_it_measures_this_machine_and_cpu_then_uses_that(config, monkeypatch):
    monkeypatch.setattr(calibrate_timing, "_LEAST_NS", 0)
    monkeypatch.setattr(calibrate_timing, "_PATIENCE_NS", 0)
    assert "measured by" not in tilewright("targets", "cpu").out
    outcome = tilewright("calibrate", "--json")
    assert outcome.status == 0
    (path,) = config.glob("tilewright/*")
    stored = tomllib.loads(path.read_text("utf-8"))
    assert (stored["version"], outcome.json()["file"]) == (1, str(path))
    assert tilewright("targets", "cpu", "--json").json()["figures"] == outcome.json()["figures"]
    report = tilewright("analyze", write_program(LINEAR), "--dim=n=64", "--json").json()
    assert report["target"] == "cpu"
    assert report["roofline"]["bandwidth"] == stored["gmem"]["bandwidth"]["value"]


def test_output_leaves_cpu_as_it_is(config, ideal):
    status, out, err = tilewright("calibrate", "--output", "my chip.toml")
    assert status == 0 and "Wrote my chip.toml" in out and "warning" not in err
    assert load_target("my chip.toml").get("model.call_ns") == CALL
    assert not config.exists()


def test_a_busy_machine_gets_a_warning(config, ideal):
    ideal["is_disturbed"] = True
    assert "held some of the cores" in tilewright("calibrate").err


def test_it_replaces_a_damaged_calibration(config, ideal):
    calibration_path().parent.mkdir(parents=True)
    calibration_path().write_text("version = ")
    assert tilewright("targets", "cpu").status == 1
    assert tilewright("calibrate").status == 0
    assert load_target("cpu").get("model.call_ns") == CALL


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 1, "XDG_CONFIG_HOME"),
        (["--output", "prog.py"], 2, ".toml"),
        (["--output", "absent/chip.toml"], 1, "no directory"),
    ],
)
def test_a_bad_path_is_refused_before_measuring(config, words, status, message):
    config.write_text("a file, where the folder should be")
    before = Path(write_program(LINEAR)).read_bytes()
    outcome = tilewright("calibrate", *words)
    assert outcome.status == status and message in outcome.err
    assert "Measuring" not in outcome.err
    assert Path("prog.py").read_bytes() == before
