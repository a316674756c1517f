"""The host program and its analysis. Nothing here starts a rank."""

import re

import pytest
import sharded_programs as programs
from commands import tilewright

import tilewright as tw
from tilewright import Mesh, Tensor, func, tf
from tilewright.distributed.chunks import Chunking
from tilewright.distributed.program import build
from tilewright.frontend import trace
from tilewright.ir import LOOP

BLOCK = f"{programs.EXAMPLES / 'parallel_block.py'}:block"
MLP = programs.EXAMPLES / "tp_mlp.py"


def host(program, count, chunks=1, **dims):
    return build(trace(program, dims), count, Chunking(chunks)).host.body


def outline(region):
    """Its calls, starts and waits in order, with a loop as a list."""
    steps = []
    for node in region.nodes:
        if node.op is LOOP:
            steps.append(outline(node.regions[0]))
        elif node.regions:
            steps += outline(node.regions[0])
        elif node.op.name in ("call", "start", "wait"):
            steps.append(node.attrs.get("kind", node.op.name))
    return steps


def devices(program, target="nvidia.h100_sxm", stage="written", **dims):
    return tw.analyze(program, dims, target, stage).to_dict()["devices"]


def test_a_trip_starts_the_gather_of_the_next():
    steps = outline(host(programs.written_chunks(2), 2))
    assert steps == ["all_gather", "call", ["all_gather", "wait", "call"]]


def test_a_sum_ends_during_the_next_trip_and_lands_in_the_result():
    body = host(programs.example_mlp(4), 4, chunks=4, tokens=100)
    assert outline(body) == [["call", "wait", "all_reduce"], "wait"]


def test_a_gather_an_mlp_and_a_scatter_share_one_loop():
    steps = outline(host(programs.block(5), 5, chunks=2, devices=5, tokens=40))
    assert ["all_gather", "wait", "call", "wait", "reduce_scatter"] in steps


def test_independent_work_runs_while_a_collective_does():
    @func
    def two(x: Tensor[(8, 8), "f32"], y: Tensor[(8, 8), "f32"]):
        with programs.line(2) as m:
            other = tf.exp(y)
            return tf.reshard(tf.reshard(x, (8 @ m.rank, 8)), (8, 8)) + other

    assert outline(host(two, 2)) == ["all_gather", "call", "wait", "call"]


def test_a_unit_reads_its_own_row_with_no_collective():
    @func
    def own(x: Tensor[(3, 8), "f32"]):
        with programs.line(3) as m:
            rows = tf.reshard(x, (3 @ m.rank, 8))
            return rows * rows[m.rank]

    assert outline(host(own, 3)) == ["call"]


def test_what_devices_cannot_do_is_refused_at_its_line():
    @func
    def diverging(x: Tensor[(4, 4), "f32"]):
        with programs.line(2) as m:
            for i in range(m.rank, 4, 2):
                x = tf.insert_slice(x, tf.ones((1, 4)), (i, 0))
            return x

    with pytest.raises(tw.ProgramError, match=r"(?s)different paths.*range\(m.rank"):
        host(diverging, 2)
    assert "different paths" in devices(diverging)["refused"]
    with pytest.raises(tw.ProgramError, match="spans 2 devices, which does not divide the 3"):
        host(programs.mlp(2), 3)


def test_the_example_sends_its_result_twice_round_the_ring():
    analysis = tw.analyze(programs.example_mlp(4), {"tokens": 4096}).to_dict()
    report, result = analysis["devices"], 4096 * 1024 * 2
    assert report["sent_bytes"] == 2 * 3 * result == analysis["memory"]["communication"]["gpu"]
    assert report["argument_bytes"] == result + 2 * 1024 * 1024 * 2
    assert report["peak_bytes"] > report["argument_bytes"] + result
    assert report["predicted_ns"] == pytest.approx(
        report["compute_ns"] + report["exposed_ns"], abs=2
    )


@pytest.mark.parametrize("stage", ["written", "scheduled"])
def test_chunks_hide_all_but_the_first_and_the_last(stage):
    report = devices(tw.load(BLOCK), stage=stage, devices=8, tokens=32768)
    assert [each["runs"] for each in report["collectives"]] == [4] * 4
    assert report["hidden_ns"] / report["communication_ns"] == pytest.approx(3 / 4, abs=0.01)
    assert {span["lane"] for span in report["timeline"]} == {"compute", "link"}


def test_a_thousand_devices_talk_over_the_network():
    @func
    def gather(x: Tensor[(1 << 20, 1024), "bf16"]):
        with Mesh(("gpu",), layout=(128, 8), names=("host", "local")) as m:
            x = tf.reshard(x, ((1 << 20) @ (m.host, m.local), 1024))
            x = tf.reshard(x, ((1 << 20) @ m.host, 1024))
            return tf.reshard(x, (1 << 20, 1024))

    near, far = devices(gather)["collectives"]
    assert (near["over"], near["sent_bytes"]) == ("link", 7 * 2**31)
    assert (far["over"], far["sent_bytes"]) == ("network", 127 * 8 * 2**31)
    assert far["ns"] == pytest.approx(127 / 128 * 2**31 / (50 * 0.75), rel=0.01)


def test_the_written_timeline_has_a_lane_for_the_link():
    timeline = tw.analyze(programs.example_mlp(4), {"tokens": 64}).to_dict()["performance"][
        "timeline"
    ]
    assert [span["lane"] for span in timeline["children"][0]["children"]] == [
        *["compute"] * 3,
        "link",
    ]


def test_analyze_prints_the_collectives():
    out = tilewright("analyze", MLP, "--dim", "tokens=64").out
    assert re.search(r"all_reduce +29 +rank +4 +link +1 +196,608", out)
    assert "exposed communication" in out


def test_emit_prints_the_host_program():
    out = tilewright("emit", MLP, "--devices", 4, "--chunks", 2).out
    assert re.search(r"(?s)for chunk in .*call mlp_1.*start\(.*all_reduce.*= wait\(", out)
    assert "collective(" in tilewright("emit", MLP, "--devices", 4, "--after", "partition").out
    status, _, err = tilewright("emit", MLP, "--devices", 3)
    assert status == 1 and "written for 4 devices" in err
    assert tilewright("emit", MLP, "--devices", 4, "--dispatches").status == 2
