"""One runner over both devices, on arrays in the host's memory."""

import hand_plans as hand
import numpy as np
import pytest
from hand_plans import LINE, ramp

import tilewright as tw
from tilewright.backends.cuda.compiled import OnGpu, Simulated
from tilewright.backends.cuda.program import Scalar
from tilewright.backends.cuda.runtime import packing


@pytest.fixture(params=[Simulated, OnGpu])
def kind(request):
    if request.param is OnGpu:
        request.getfixturevalue("mock")
    return request.param


def test_each_size_gets_its_own_grid_and_workspace(kind):
    f = hand.chain(kind)
    for n in (1, 200, 0, 65, 200, 200, 200):
        np.testing.assert_array_equal(f(ramp(n), ramp(n, 5)), 2 * (ramp(n) + ramp(n, 5)))


def test_views_weights_and_out(kind):
    x, out = ramp(141), np.zeros(140, np.float32)
    f = hand.add(kind, weights={1: ramp(70)})
    np.testing.assert_array_equal(f(x[1:71]), x[1:71] + ramp(70))
    f(x[:0:-2], out=out[::2])
    np.testing.assert_array_equal(out[::2], x[:0:-2] + ramp(70))
    assert not out[1::2].any()


def test_a_donated_argument_is_updated_once(kind):
    x = ramp(100)
    assert hand.in_place(kind)(x, x) is x
    np.testing.assert_array_equal(x, 3 * ramp(100))


def test_loops_and_branches_follow_a_scalar_on_the_device(kind):
    f = hand.repeated(kind)
    for count, factor in ((0, 2), (1, 3), (2, 6), (5, 15), (-3, 2)):
        np.testing.assert_array_equal(f(ramp(70), count), factor * ramp(70))
    with pytest.raises(tw.ExecutionError, match="12 trips are too many"):
        f(ramp(70), 12)


def test_a_failed_check_is_reported_and_then_forgotten(kind):
    f = hand.picked(kind)
    with pytest.raises(tw.ExecutionError, match="index -4 is outside 0 to 9") as caught:
        f(ramp(9), -4)
    assert caught.value.span == LINE
    assert f(ramp(9), 4) == 8


def test_more_than_48_kib_of_shared_memory(kind):
    np.testing.assert_array_equal(hand.staged(kind)(ramp(99), ramp(99)), ramp(99))


def test_arguments_are_packed_as_c_lays_them_out():
    h = hand.Hand(hand.binary)
    launch = h.launch("any", Scalar(-2, 32), h.x, Scalar(h.n, 32), Scalar(7, 32), Scalar(-h.n, 64))
    dispatch = packing.resolve(launch, {h.n: 130}, {h.x: 1})
    layout = np.dtype("i4,u8,i4,i4,i8", align=True)
    assert np.frombuffer(dispatch.pack([0, 2**63 + 16], bytes), layout).tolist() == [
        (-2, 2**63 + 16, 130, 7, -130)
    ]
    assert (dispatch.blocks, dispatch.offsets) == (3, (0, 8, 16, 20, 24))
    with pytest.raises(tw.ArgumentError, match="2,147,483,648 blocks"):
        packing.resolve(h.launch("any", blocks=2**31), {h.n: 1}, {h.x: 0})


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda h: [h.add(h.x, h.w, h.y, extra=1)], "200 bytes"),
        (lambda h: [h.add(h.tmp, h.w, h.y)], "`tmp`"),
        (lambda h: [h.add(h.y, h.w, h.y)], "result 0"),
        (lambda h: [h.add(h.x, h.x, h.w)], "`w`"),
    ],
    ids=["out of bounds", "fresh workspace", "fresh result", "write to an input"],
)
def test_the_simulator_reports_a_fault_at_the_users_line(body, words):
    h = hand.Hand(hand.binary)
    with pytest.raises(tw.ExecutionError) as caught:
        h.finish(Simulated, body(h))(ramp(50), ramp(50))
    assert caught.value.span == LINE
    assert words in caught.value.message


def test_the_simulator_reports_a_result_that_was_not_all_written():
    h = hand.Hand(hand.binary)
    with pytest.raises(tw.ExecutionError, match="no kernel wrote element 49 of `result 0`"):
        h.finish(Simulated, [h.add(h.x, h.w, h.y, extra=-1)])(ramp(50), ramp(50))


def test_counts_are_those_of_the_last_call():
    f = hand.chain(Simulated)
    assert f.counts is None
    f(ramp(8), ramp(8))
    f(ramp(256), ramp(256))
    report = f.counts.to_dict()
    assert [(each["kernel"], each["blocks"]) for each in report["launches"]] == [
        ("add", 4),
        ("twice", 4),
    ]
    assert [each.counts.global_read_bytes for each in f.counts.launches] == [2048, 1024]
    assert (f.counts.global_read_bytes, f.counts.global_write_bytes) == (3072, 2048)
    assert report["total"]["global_read_bytes"] == 3072
