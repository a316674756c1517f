"""The node tests of the `onnx` package pass for each op that we claim."""

import functools
import random
import re
from pathlib import Path

import onnx
import pytest
from mutants import graph_cases, verdicts
from onnx_cases import node_cases, run_case, run_combined

import tilewright as tw
from tilewright.onnx.rules import BY_BODY, RULES

PAGE = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text("utf-8")
LACKING_TYPE = re.compile(
    "no dtype for ONNX's|which no array holds|not a tensor of known rank|BitCast of doubles"
)
UNCLAIMED = {
    "DFT": "dft_inverse",
    "Dropout": "training_dropout(?!_zero)",
    "Log1p": "log1p_near_negative_one_float64",
}
"""The ops that we take and do not claim, and the tests that they fail. The page says why."""
SAMPLE = """
    asin mod_mixed_sign_float32 loop11 qlinearmatmul_2D_uint8_float32 pow_types_int64_int64
    reflect_pad resize_upsample_scales_linear scatter_elements_mean_integer lstm_with_peepholes
    scatter_elements_with_reduction_max convinteger_with_padding scan9_sum
    logsoftmax_small_log_probability_float32_axis_0 convtranspose_autopad_same
"""


def test_the_page_lists_exactly_the_ops_that_we_take():
    claimed, unclaimed, contrib = (
        set(re.findall(r"`([A-Z]\w+)`", section))
        for section in PAGE.split("## Ops")[1].split("\n## ")[0].split("\n### ")
    )
    assert unclaimed == {*UNCLAIMED}
    assert {x.removeprefix("com.microsoft.") for x in RULES if not onnx.defs.has(x)} == contrib
    assert claimed == {*filter(onnx.defs.has, (*RULES, *BY_BODY))} - unclaimed
    assert f"these {len(claimed)} ops" in PAGE


def test_each_case_of_each_op(tmp_path):
    failed, passed = {}, set()
    for case in node_cases():
        ops = {node.op_type for node in case.model.graph.node}
        is_ours = ops <= {*RULES, *BY_BODY} and not re.search("_expanded|if_opt", case.name)
        if is_ours and not any(re.search(UNCLAIMED[op], case.name) for op in ops & {*UNCLAIMED}):
            try:
                run_case(case, tmp_path)
                passed |= ops
            except (tw.TilewrightError, AssertionError) as error:
                if not LACKING_TYPE.search(str(error)):
                    failed[case.name] = str(error)
    assert not failed
    assert len(passed) >= 130


@pytest.mark.parametrize(("target", "count"), [("cpu", None), ("nvidia.a100_sxm", 4)])
def test_a_sample_compiled(tmp_path, request, target, count):
    if target != "cpu":
        request.getfixturevalue("nvrtc")
    named = {case.name: case for case in node_cases()}
    make = functools.partial(tw.compile, target=target, simulate=target != "cpu")
    run_combined([named[f"test_{name}"] for name in SAMPLE.split()[:count]], tmp_path, make)


def test_their_mutants_end_in_success_or_a_located_error(scratch):
    found = [verdicts.judge(graph_cases.nodes(random.Random(seed))) for seed in range(60)]
    assert {verdict.outcome for verdict in found} == {"success", "located"}
