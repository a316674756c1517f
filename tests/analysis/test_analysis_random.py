"""On random nests of loops, calls and meshes, the analysis equals what the interpreter counts."""

import json
import re

import pytest
from counting import count
from pricing import H200, spans
from programs import normal
from random_programs import random_program

import tilewright as tw
from tilewright.frontend import trace

SEEDS = range(45)
SLACK_NS = 0.01


def counted(program, dims):
    function = trace(program, dims)
    arrays = [normal(*param.type.shape, seed=at) for at, param in enumerate(function.body.params)]
    return count(function, arrays, {})


def without_data_branches(seed, folder):
    """The same program, with each branch on data turned into a branch on a size."""
    random_program(seed, folder)
    (path,) = folder.glob("*.py")
    text = path.read_text()
    for at in range(4):
        text = text.replace(f"signs[{at}] > 0", f"W % 2 == {at % 2}")
    text = re.sub(r"while (\w+) .*:", r"while \1 < 3:", text.replace("break", "continue"))
    text = re.sub(r"signs\[(.*?) % 4\] > 0", r"\1 % 2 == 0", text)
    path.with_name("decided.py").write_text(text)
    return tw.load(path.with_name("decided.py"))


def pairs(report, counts):
    """Each analyzed figure beside the counted one."""
    traffic = report["memory"]["traffic"]
    calls = {f["function"].split(".")[-1]: f["call_count"] for f in report["functions"][1:]}
    tables = {
        "flops": (report["compute-cost"]["flops"], counts.flops),
        "other": (report["compute-cost"]["other_ops"], counts.other_ops),
        "read": ({name: moved["read"] for name, moved in traffic.items()}, counts.read_bytes),
        "write": ({name: moved["write"] for name, moved in traffic.items()}, counts.write_bytes),
        "peak": (report["totals"]["peak_bytes"], counts.peak_bytes),
        "calls": (calls, counts.calls),
    }
    return {
        (table, key): (analyzed.get(key, 0), measured.get(key, 0))
        for table, (analyzed, measured) in tables.items()
        for key in {*analyzed, *measured}
    }


@pytest.mark.parametrize("seed", SEEDS)
def test_counts_and_peaks_equal_the_interpreters(seed, tmp_path):
    program = without_data_branches(seed, tmp_path)
    dims = {"n": 1 + seed * 7 % 26}
    report = tw.analyze(program, dims, H200).to_dict()
    assert report["precision"] == "exact"
    figures = pairs(report, counted(program, dims))
    assert {key: pair for key, pair in figures.items() if pair[0] != pair[1]} == {}


@pytest.mark.parametrize("seed", SEEDS)
def test_bounds_hold_and_the_timeline_is_consistent(seed, tmp_path):
    program, dims = random_program(seed, tmp_path)
    report = tw.analyze(program, dims, (H200, "apple.m2_pro")[seed % 3 == 0]).to_dict()
    figures = pairs(report, counted(program, dims))
    is_estimate = report["precision"] == "estimate"  # a `while` with no bound counts one trip
    assert is_estimate or {key: pair for key, pair in figures.items() if pair[0] < pair[1]} == {}
    json.dumps(report, allow_nan=False)

    totals, memory = report["totals"], report["memory"]
    assert totals["predicted_ns"] >= totals["roofline_ns"]
    assert memory["distinct_read_bytes"] <= totals["gmem_read_bytes"]
    for kernel in report["kernels"]:
        assert kernel["launch_time_ns"] + 1 >= kernel["roofline"]["ideal_ns"]
    for key in ("flops", "gmem_read_bytes", "gmem_write_bytes"):
        assert sum(line[key] for line in report["lines"]) == totals[key]
    by_line = sum(line["predicted_ns"] for line in report["lines"])
    assert by_line == pytest.approx(totals["predicted_ns"], rel=1e-8, abs=1.5)
    for parent in spans(report["performance"]["timeline"]):
        children = parent.get("children", ())
        for child in children:
            assert parent["start_ns"] - SLACK_NS <= child["start_ns"] <= child["end_ns"]
            assert child["end_ns"] <= parent["end_ns"] * (1 + 1e-8) + SLACK_NS
        for at, region in enumerate(children):
            if "children" in region:
                later = [child["start_ns"] for child in children[at + 1 :]]
                assert min(later, default=region["end_ns"]) >= region["end_ns"] - SLACK_NS


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_a_formula_gives_the_count_at_each_size(seed, tmp_path):
    program = without_data_branches(seed, tmp_path)
    formulas = tw.analyze(program, None, H200).to_dict(["compute-cost"])
    for n in (2, 7, 24):
        totals = tw.analyze(program, {"n": n}, H200).totals
        for key, formula in formulas["formulas"].items():
            value = eval(formula, {"n": n, "ceildiv": tw.ceildiv})
            assert (
                value == totals[key] if formulas["precision"] == "exact" else value >= totals[key]
            )
