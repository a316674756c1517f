"""What 0.1.0 wrote opens whole, and what it tuned is found and replayed. See stored.py."""

import json
import shutil
import sqlite3
import subprocess
import tomllib
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import stored_programs
from commands import tilewright
from lowering import code_of
from stored import CASES, CPU, TARGETS, arguments

import tilewright as tw
from tilewright import backends
from tilewright.pipeline.workload import prepare
from tilewright.runtime.toolchain import find_compiler
from tilewright.schedule.trace import parse
from tilewright.target import host, load_target
from tilewright.tuning.database import Database
from tilewright.tuning.lookup import filed_task, task_of, under_schedule

HERE = Path(__file__).parent
OLD = HERE / "0.1.0"
ENTRIES = [json.loads(line) for line in (OLD / "tuning.jsonl").read_text().splitlines()[1:]]
TASKS = dict(zip(CASES, (x for x in ENTRIES if x["kind"] == "task"), strict=True))

pytestmark = pytest.mark.filterwarnings("error::tilewright.TilewrightWarning")


@pytest.fixture
def stored_cpu(monkeypatch):
    for reader in ("from_linux", "from_sysctl"):
        monkeypatch.setattr(host, reader, lambda *_: CPU)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    host.host_cpu.cache_clear()
    yield
    host.host_cpu.cache_clear()


@pytest.fixture
def database(tmp_path, monkeypatch, stored_cpu):
    monkeypatch.setenv("TILEWRIGHT_DB", shutil.copy(OLD / "tuning.sqlite", str(tmp_path)))
    return tmp_path / "tuning.sqlite"


def rows(path):
    with closing(sqlite3.connect(path)) as sql:
        tables = ("tasks", "trials", "records")
        return [set(sql.execute(f"SELECT * FROM {table}")) for table in tables]


def workload_of(name, label):
    backend = backends.find(**TARGETS[label])
    return prepare(getattr(stored_programs, name), backend, weights=arguments(name)[0])


def expected(name):
    weights, given = arguments(name)
    x, *others = (array.astype(float) for array in given)
    if name == "Model":
        for at in range(3):
            normed = x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6)
            x = x + np.tanh(normed * weights[f"layers.{at}.gain"] @ weights[f"layers.{at}.w"])
        return x
    if name == "attention":
        powers = np.tril(np.exp(x @ others[0].swapaxes(1, 2) / 8))
        return powers / powers.sum(2, keepdims=True) @ others[1]
    if name == "linear":
        return np.maximum(x @ weights["w"], 0)
    return (x * x).sum(1) if name == "total" else x @ others[0]


def test_a_database_opens_whole_and_gives_the_same_export(database, tmp_path):
    assert tilewright("tune", "--export", tmp_path / "new.jsonl").status == 0
    assert (tmp_path / "new.jsonl").read_text() == (OLD / "tuning.jsonl").read_text()


def test_an_export_merges_whole(database, tmp_path):
    merged = tmp_path / "merged.sqlite"
    assert tilewright("tune", "--db", merged, "--merge", OLD / "tuning.jsonl").status == 0
    assert rows(merged) == rows(database)
    assert len(rows(merged)[2]) == len(CASES)


@pytest.mark.parametrize(("name", "label"), CASES)
def test_a_task_has_the_same_key_and_each_of_its_schedules_replays(name, label, stored_cpu):
    workload, task = workload_of(name, label), TASKS[name, label]
    assert {"kind": "task", **task_of(workload)._asdict()} == task
    for text in {x["schedule"] for x in ENTRIES if x["key"] == task["key"] and x is not task}:
        sites = workload.replay(schedule := parse(text)).sites
        picks = {question.label: value for site in sites for question, value in site.picks}
        assert {step.label: step.value for step in schedule.steps}.items() <= picks.items()


@pytest.mark.parametrize(("name", "label"), [case for case in CASES if case[1] != "avx2"])
def test_compile_finds_a_record_and_its_code_is_right(name, label, database, request):
    if "target" in TARGETS[label]:
        request.getfixturevalue("nvrtc")
    weights, given = arguments(name)
    f = tw.compile(getattr(stored_programs, name), weights=weights, **TARGETS[label])
    workload, schedule = workload_of(name, label), OLD / "schedules" / f"{name}.{label}.txt"
    assert f.source == code_of(workload, schedule).source != code_of(workload).source
    np.testing.assert_allclose(f(*given), expected(name), rtol=1e-3, atol=1e-3)


def test_a_record_of_the_command_is_found_for_a_mesh_in_a_loop(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_DB", shutil.copy(OLD / "looped.sqlite", str(tmp_path)))
    ((_, schedule, *_),) = rows(tmp_path / "looped.sqlite")[2]
    workload = prepare(stored_programs.looped, backends.find("nvidia.h200_sxm"))
    found = under_schedule(workload, None, lambda trace: trace)
    assert found.steps
    assert str(found) == str(parse(schedule))
    workload.replay(found)
    with Database(tmp_path / "looped.sqlite") as database:
        assert database.trials(filed_task(workload, database).key)


def test_a_search_goes_on_from_the_old_trials(database, nvrtc):
    weights = arguments("linear")[0]
    tuned = tw.tune(
        stored_programs.linear, weights=weights, trials=3, method="random", **TARGETS["a100"]
    )
    assert tuned.resumed == 3


def figures_of(path):
    content = tomllib.loads(path.read_text())
    tables = {name: x for name, x in content.items() if isinstance(x, dict) and name != "sources"}
    return {
        f"{name}.{key}": figure["value"] if isinstance(figure, dict) else figure
        for name, table in tables.items()
        for key, figure in table.items()
    }


@pytest.mark.parametrize("name", ["h200.toml", "derived.toml", "cpu"])
def test_a_target_or_a_calibration_keeps_every_figure(name, stored_cpu, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(OLD / "config"))
    (path,) = OLD.glob("config/tilewright/*.toml" if name == "cpu" else name)
    target, figures = load_target(name if name == "cpu" else path), figures_of(path)
    assert len(figures) >= 2
    for key, value in figures.items():
        assert np.array_equal(target.figures[key].value, value), key
    report = tw.analyze(stored_programs.linear, target=name if name == "cpu" else path)
    assert report.to_dict()["totals"]["predicted_ns"] > 0


def keys_of(document, path=""):
    """The path of each key. The items of a list share theirs."""
    if isinstance(document, list):
        return {key for item in document for key in keys_of(item, f"{path}[]")}
    items = document.items() if isinstance(document, dict) else ()
    return {path}.union(*(keys_of(value, f"{path}.{key}") for key, value in items))


@pytest.mark.parametrize(("name", "stage"), [("placed", "written"), ("linear", "scheduled")])
def test_an_analysis_has_every_key_that_it_had(name, stage):
    old = json.loads((OLD / f"{stage}.json").read_text())
    source = f"{HERE / 'stored_programs.py'}:{name}"
    new = tilewright(
        "analyze", source, "--target", old["target"], "--stage", stage, "--json"
    ).json()
    assert new["version"] == old["version"]
    assert not keys_of(old) - keys_of(new)
    assert new["totals"]["flops"] == old["totals"]["flops"]


def test_a_caller_of_an_old_header_links_a_new_library(tmp_path):
    source, caller = f"{HERE / 'stored_programs.py'}:affine", tmp_path / "caller"
    assert tilewright("export", source, "--donate", "count", "-o", tmp_path).status == 0
    libraries = ("-L", tmp_path, "-laffine", f"-Wl,-rpath,{tmp_path}")
    build = [*find_compiler(), HERE / "old_caller.c", "-I", OLD, *libraries, "-o", caller]
    subprocess.run(build, check=True)
    printed = subprocess.run([caller], check=True, capture_output=True, text=True).stdout
    assert printed == "31 302 64 605 8 9\nargument `count` must be i32\n"


def replayed(name):
    workload = prepare(getattr(stored_programs, name), backends.find("nvidia.a100_sxm"))
    return workload.replay(parse((OLD / f"{name}.txt").read_text()))


def test_a_listing_finds_its_last_kernel_where_those_before_it_have_changed():
    last = replayed("scanned").sites[-1]
    assert {question.name: value for question, value in last.picks}["warps"] == 2


def test_a_listing_replays_where_its_last_kernel_has_joined_the_one_before():
    assert {"topk", "reduce_max"} <= {*replayed("ranked").program.body[-1].summary.split(", ")}


def test_a_listing_follows_its_titles_to_a_kernel_that_has_moved_or_grown():
    workload = prepare(stored_programs.linear, backends.find("nvidia.a100_sxm"))
    title = workload.replay(parse("tilewright schedule 1")).sites[-1].title

    def picks(title, *steps):
        site = workload.replay(parse("\n".join(["tilewright schedule 1", title, *steps]))).sites[-1]
        return {question.name: value for question, value in site.picks}

    assert picks(f"# {title}", "matmul3.rows = 24")["rows"] == 24
    unfused = f"# {title.replace(', relu', '')}"
    assert picks(unfused, "matmul0.rows = 24", "matmul0.gone = 1")["rows"] == 24
    with pytest.raises(tw.ArgumentError, match="no choice `gone`"):
        picks(f"# {title}", "matmul0.rows = 24", "matmul0.gone = 1")
    with pytest.raises(tw.ArgumentError, match="no site `matmul3`"):
        picks("# matmul over 1 × 2 × 3", "matmul3.rows = 24")


def test_a_listing_whose_kernels_are_all_gone_gives_the_default_and_says_so():
    with pytest.warns(tw.TilewrightWarning, match="none of this schedule's kernels"):
        assert not any(site.wishes for site in replayed("running").sites)
