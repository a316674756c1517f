"""Calls on arrays that are on a GPU, against the mock driver."""

import gc
import itertools
from concurrent.futures import ThreadPoolExecutor

import hand_plans as hand
import numpy as np
import pytest
from device_arrays import Interfaced, Packed, on_device, relabel
from hand_plans import ramp
from numpy.testing import assert_array_equal

import tilewright as tw
from tilewright.backends.cuda.compiled import OnGpu
from tilewright.backends.cuda.runtime import exchange, transfer
from tilewright.backends.cuda.runtime.arrays import DeviceView
from tilewright.backends.cuda.runtime.device import current_device
from tilewright.ir import DType

STREAM = 0x77000


@pytest.fixture
def array(mock):
    """Puts values on the device, as an array whose library works on STREAM."""
    return lambda values: Interfaced(on_device(mock, values), STREAM)


def names(mock):
    return [launch.name for launch in mock.ran]


def test_torch_tensors_are_used_where_they_lie_on_the_current_stream(mock, fake_torch, torch):
    x, w = (fake_torch.cuda(torch.arange(100.0) + k) for k in (0, 7))
    f = hand.add(OnGpu)
    assert not mock.calls
    for fake_torch.stream, stream in ((STREAM, STREAM), (0, 1)):
        y = f(x, w=w)
        assert y.is_cuda and (y == 99).all()
        mock.wait(stream)
        assert_array_equal(y.numpy(), 2 * ramp(100) + 7)
        assert mock.ran[-1].words == [100, x.data_ptr(), w.data_ptr(), y.data_ptr()]
    assert names(mock) == ["add", "add"]
    assert not {"cuStreamSynchronize", "cuMemAlloc", "cuMemAllocAsync"} & set(mock.calls)


def test_a_familiar_shape_is_no_reason_to_check_less(mock, fake_torch, torch):
    whole, out = (fake_torch.cuda(torch.arange(n * 1.0)) for n in (200, 80))
    f = hand.add(OnGpu, weights={0: ramp(80)})
    for x in (whole[:80], whole[4:84], whole[1:81], whole[:160:2], whole[:80]._neg_view()):
        expected = x.resolve_neg().numpy() + ramp(80)
        results = f(x), f(x, out=out)
        mock.wait()
        assert_array_equal([result.numpy() for result in results], [expected] * 2)
    f(whole[:80], out=whole[4:84])
    mock.wait()
    assert_array_equal(whole[4:84].numpy(), 2 * ramp(80))
    for wrong in ((), (out, out), out[:79], out.int(), torch.zeros(80), out.requires_grad_()):
        with pytest.raises(tw.ArgumentError):
            f(whole[:80], out=wrong)


def test_torch_learns_of_writes_and_refuses_some(mock, fake_torch, torch):
    x, out = (fake_torch.cuda(torch.arange(10.0)) for _ in range(2))
    f, version = hand.add(OnGpu), out._version
    assert f(x, x, out=out) is out
    assert out._version > version
    with pytest.raises(tw.ArgumentError, match="requires a gradient"):
        f(x, x, out=out.requires_grad_())
    with pytest.raises(tw.ArgumentError, match="`w` must be f32, but it is bf16"):
        f(x, fake_torch.cuda(torch.ones(10, dtype=torch.bfloat16)))
    with pytest.raises(tw.ArgumentError, match="`w` must be f32, but it is float64"):
        f(x, fake_torch.cuda(torch.ones(10, dtype=torch.float64)))


@pytest.mark.parametrize("versioned", [True, False])
def test_dlpack_arrays_come_back_as_their_own_kind(mock, versioned):
    mock.capabilities = (80, 80)
    x, w = (Packed(on_device(mock, ramp(80, k), 1)[::k], 1, versioned) for k in (1, -1))
    y = hand.add(OnGpu)(x, w)
    assert (type(y), y.device, x.streams) == (Packed, 1, [1])
    assert_array_equal(y.host, x.host + w.host)
    assert {launch.device for launch in mock.ran} == {1}
    address = y.host.ctypes.data
    assert address in mock.memory
    del y
    assert address not in mock.memory


@pytest.mark.parametrize("name", ["bf16", "f16", "i8", "u32", "i64", "bool", "fp8e4m3", "f8e8m0"])
def test_dlpack_types_agree_with_torch(torch, name):
    dtype = DType[name]
    theirs = torch.zeros((3, 5), dtype=getattr(torch, dtype.numpy_name)).T[1:]

    class Producer:
        def __dlpack__(self, *, stream, **options):
            return theirs.__dlpack__(**options)

    address, shape, strides, found, *_ = exchange.describe(Producer(), 1)
    size = dtype.itemsize
    assert (address, shape, found) == (theirs.data_ptr(), (4, 3), dtype.numpy)
    assert strides == (size, 5 * size)
    outline = DeviceView(address, shape, strides, found).outline()
    capsule = exchange.capsule_of(outline, found, 0, None)

    back = torch.from_dlpack(relabel(capsule, 1))
    assert (back.dtype, back.data_ptr(), back.stride()) == (theirs.dtype, address, (1, 5))


@pytest.mark.parametrize("part", [slice(1, 51), slice(0, 100, 2), slice(99, 49, -1), None])
def test_other_layouts_are_copied_on_the_device(mock, array, part):
    whole = on_device(mock, ramp(100))
    x = whole[part] if part else np.broadcast_to(whole[4:5], 50)
    out = array(np.zeros(50, np.float32))
    hand.add(OnGpu)(Interfaced(x, STREAM), array(ramp(50)), out=out)
    mock.wait(STREAM)
    assert_array_equal(out.host, x + ramp(50))
    assert names(mock) == ["tw_copy", "add"]
    assert "cuMemcpyDtoHAsync" not in mock.calls


def test_copies_match_numpy_for_any_strides(mock):
    random = np.random.default_rng(0)
    for dtype, rank in itertools.product(("u1", "i2", "f4", "i8"), (0, 1, 2, 3, 7)):
        shape = random.integers(2, 4 if rank > 3 else 9, rank)
        whole = on_device(mock, random.integers(0, 99, shape).astype(dtype))
        cuts = [slice(random.integers(n - 1), None, random.choice([1, 1, 2, -1])) for n in shape]
        for view in (whole[(*cuts, ...)], whole.transpose(random.permutation(rank)), whole.T):
            assert_array_equal(transfer.to_host(Interfaced(view), "x"), view, strict=True)
    rows = on_device(mock, ramp(64).reshape(4, 16))[:, 4:12]
    assert_array_equal(transfer.to_host(Interfaced(rows), "x"), rows)
    assert mock.ran[-1].words[2:4] == [8, 16]


def test_out_may_be_strided_or_overlap_an_argument(mock, array):
    whole, f = on_device(mock, ramp(200)), hand.both(OnGpu)
    x = Interfaced(whole[:64], STREAM)
    sums, doubled = f(x, array(ramp(64)), out=(x, Interfaced(whole[72::2], STREAM)))
    mock.wait()
    assert sums is x
    assert_array_equal(sums.host, 2 * ramp(64))
    assert_array_equal(doubled.host, 2 * ramp(64))
    assert_array_equal(whole[73::2], ramp(200)[73::2])
    fresh, _ = f(x, x, out=(None, doubled))
    assert_array_equal(transfer.to_host(fresh, "x"), 4 * ramp(64))


def test_arrays_that_cannot_be_written_are_refused(mock, array):
    x, f = array(ramp(8)), hand.both(OnGpu)
    frozen = on_device(mock, ramp(8))
    frozen.flags.writeable = False
    repeated = np.lib.stride_tricks.as_strided(x.host, (8,), (0,))
    for out, words in [
        ((x, x), "share memory"),
        ((x,), "2, not 1"),
        ((array(ramp(9)), None), r"must have shape \(8,\)"),
        ((None, array(np.zeros(8, "i4"))), "must be f32"),
        ((Interfaced(frozen), None), "read-only"),
        ((Packed(frozen), None), "read-only"),
        ((Interfaced(repeated), None), "broadcast"),
        ((ramp(8), None), "is not on the GPU"),
    ]:
        with pytest.raises(tw.ArgumentError, match=words):
            f(x, x, out=out)
    assert not mock.ran


@pytest.mark.parametrize(("part", "copies"), [(slice(0, 64), 0), (slice(1, 129, 2), 2)])
def test_donation(mock, array, part, copies):
    whole, f = on_device(mock, ramp(130)), hand.in_place(OnGpu)
    x = Interfaced(whole[part], STREAM)
    assert f(x, array(ramp(64))) is x
    mock.wait()
    assert names(mock).count("tw_copy") == copies
    expected = ramp(130)
    expected[part] = 2 * expected[part] + ramp(64)
    assert_array_equal(whole, expected)
    f(x, x)
    mock.wait()
    assert_array_equal(x.host, 3 * expected[part])


def test_weights_go_to_each_device_once(mock):
    mock.capabilities = (80, 86)
    f = hand.add(OnGpu, weights={1: ramp(30)})
    for device in (0, 1, 0, 1):
        y = f(Packed(on_device(mock, ramp(30), device), device))
        assert_array_equal(y.host, 2 * ramp(30))
    assert mock.calls["cuMemcpyHtoDAsync"] == 2
    weights = {launch.words[2] for launch in mock.ran}
    assert [mock.memory[address].device for address in weights] in ([0, 1], [1, 0])
    del f
    assert not weights & set(mock.memory)


def test_arrays_on_two_devices_are_refused(mock):
    mock.capabilities = (80, 80)
    x, w = (Interfaced(on_device(mock, ramp(4), device)) for device in (0, 1))
    with pytest.raises(tw.ArgumentError, match="`x` is on GPU 0, but argument `w` is on GPU 1"):
        hand.add(OnGpu)(x, w)


def test_a_call_waits_for_the_other_streams_of_its_arrays(mock, array):
    x, w, out = array(ramp(8)), Interfaced(on_device(mock, ramp(8)), 0x88000), array(ramp(8))
    mock.enqueue(0x88000, lambda _: w.host.fill(1), device=0)
    hand.add(OnGpu)(x, w, out=out)
    assert_array_equal(out.host, ramp(8, 1))


def test_host_arrays_among_device_arrays(mock, array):
    w, out = ramp(40), array(ramp(40))
    hand.add(OnGpu)(array(ramp(40)), w, out=out)
    w[:] = 0
    mock.wait()
    assert_array_equal(out.host, 2 * ramp(40))


def test_threads_and_streams_never_share_a_workspace(mock):
    f = hand.chain(OnGpu)

    def work(k):
        x, out = (Interfaced(on_device(mock, ramp(64, k)), STREAM + 16 * k) for _ in range(2))
        return [f(x, x, out=out) for _ in range(4)][-1]

    with ThreadPoolExecutor(4) as pool:
        outs = [*pool.map(work, range(4))]
    before = len(mock.memory)
    mock.wait()
    for k, out in enumerate(outs):
        assert_array_equal(out.host, 4 * ramp(64, k))
    assert len({launch.words[3] for launch in mock.ran if launch.name == "add"}) == 16
    assert len(mock.memory) == before - 16
    assert mock.count("ptx") == 2  # the program's module, and that of the copies


def test_a_repeated_call_becomes_one_graph(mock, fake_torch, torch):
    f = hand.chain(OnGpu)
    x, other, out = (fake_torch.cuda(torch.arange(70.0)) for _ in range(3))
    fake_torch.reuses_memory = True
    for k in range(6):
        x += 1
        f(x, x, out=out)
        mock.wait()
        assert_array_equal(out.numpy(), 4 * ramp(70, k + 1))
    assert (mock.calls["cuLaunchKernel"], mock.calls["cuGraphLaunch"]) == (4, 4)
    f(other, other, out=out)
    f(x[:9], x[:9], out=out[:9])
    mock.wait()
    assert_array_equal(out.numpy(), 4 * np.r_[ramp(9, 6), ramp(61, 9)])
    assert (mock.count("executable"), mock.count("nodes")) == (1, 0)
    del f
    hand.add(OnGpu)(x, x)
    assert mock.count("executable") == 0


def capture(mock, call):
    """The call's result, and a function that replays it."""
    mock.captures[STREAM] = []
    try:
        result = call()
    finally:
        nodes = mock.captures.pop(STREAM)

    def replay():
        for work in nodes:
            mock.enqueue(STREAM, work, device=0)
        mock.wait()

    replay.destroy = lambda: mock.destroy_captured(nodes)
    assert not mock.ruined
    return result, replay


def test_the_callers_own_graph(mock, fake_torch, torch):
    fake_torch.stream = STREAM
    f, x = hand.chain(OnGpu, weights={1: ramp(35)}), fake_torch.cuda(torch.arange(70.0))
    with pytest.raises(tw.ArgumentError, match="call the function once before the capture"):
        capture(mock, lambda f=f: f(x[::2]))
    fake_torch.reuses_memory = False
    for _ in range(4):
        f(x[::2])
    y, replay = capture(mock, lambda f=f: f(x[::2]))
    del f
    gc.collect()
    x += 1
    replay()
    assert_array_equal(y.numpy(), 2 * (ramp(70, 1)[::2] + ramp(35)))


@pytest.mark.parametrize("dropped_first", ["function", "graph"])
def test_a_captured_function_goes_with_the_graph(mock, fake_torch, torch, dropped_first):
    fake_torch.stream = STREAM
    held, x = [hand.chain(OnGpu, weights={1: ramp(70)})], fake_torch.cuda(torch.arange(70.0))
    held[0](x)
    _, replay = capture(mock, lambda: (held[0](x), held[0](x)))
    assert mock.calls["cuUserObjectCreate"] == 1
    if dropped_first == "function":
        held.clear()
        hand.add(OnGpu)(x, x)
        assert not mock.calls["cuMemFree"]
        replay.destroy()
        hand.add(OnGpu)(x, x)
    else:
        replay.destroy()
        held.clear()
    assert mock.calls["cuMemFree"] == 1


@pytest.mark.parametrize("capturer", ["torch", "another library", "another thread"])
def test_a_function_that_is_dropped_during_a_capture(mock, fake_torch, torch, capturer):
    x, out = (fake_torch.cuda(torch.arange(70.0)) for _ in range(2))
    kept, held = hand.add(OnGpu), [hand.chain(OnGpu, weights={1: ramp(70)})]
    kept(x, x)
    fake_torch.reuses_memory = True
    for _ in range(4):
        held[0](x, out=out)
    held.append(transfer.to_device(ramp(9), current_device()))
    fake_torch.stream = STREAM * (capturer == "torch")
    with ThreadPoolExecutor(1) as pool:
        in_thread = capturer == "another thread"
        capture(mock, lambda: pool.submit(held.clear).result() if in_thread else held.clear())
    assert mock.calls["cuMemFree"] == (0 if capturer == "torch" else 2)
    kept(x, x)
    assert [mock.calls[f"cu{x}"] for x in ("MemFree", "ModuleUnload", "GraphExecDestroy")] == [
        2,
        1,
        1,
    ]
    assert_array_equal(out.numpy(), 4 * ramp(70))


def test_a_graph_is_built_while_others_synchronize_or_capture(mock, fake_torch, torch, monkeypatch):
    f, x, out = hand.chain(OnGpu), *(fake_torch.cuda(torch.arange(70.0)) for _ in range(2))
    fake_torch.reuses_memory = True
    f(x, x, out=out), f(x, x, out=out)
    add_node = mock.cuGraphAddKernelNode
    with monkeypatch.context() as patch:
        patch.setattr(
            mock, "cuGraphAddKernelNode", lambda *x: (mock.cuCtxSynchronize(), add_node(*x))
        )
        f(x, x, out=out)
    capture(mock, lambda: [f(x[:9], x[:9], out=out[:9]) for _ in range(3)])
    mock.wait()
    assert mock.count("executable") == 2
    assert_array_equal(out.numpy(), 4 * ramp(70))


def test_a_deferred_check_is_raised_later_and_no_call_waits(mock, fake_torch, torch):
    square, pair = tw.Tensor[(3, 3), "f32"], tw.Tensor[(2,), "i64"]

    @tw.func
    def chained(x: square, i: pair):
        best = tw.tf.argmax(x * x[i[0]], 0)  # it is left unwritten if `i[0]` is out of range
        return best, x[best], x[i, 1]

    fake_torch.stream = STREAM
    f = tw.compile(chained, target="cuda", checks="deferred")
    x, good = fake_torch.cuda(torch.arange(9.0).view(3, 3)), fake_torch.cuda(torch.tensor([1, 2]))
    *_, column = f(x, good)
    f(x, fake_torch.cuda(torch.tensor([1, 1 << 40])))
    f(x, good)
    assert not mock.ran
    mock.wait()
    assert column.tolist() == [4, 7]
    with pytest.raises(tw.ExecutionError, match=r"(?s)index 1099511627776 is out.*earlier call"):
        f(x, good)
    _, replay = capture(mock, lambda: f(x, good))
    replay()
    f.synchronize()
    good[0] = 5
    replay()
    with pytest.raises(tw.ExecutionError, match="index 5 is out of range"):
        f.synchronize()
    with pytest.raises(tw.ArgumentError, match="checks"):
        tw.compile(chained, checks="later")


def test_a_check_that_fails_in_a_replay_stops_the_device(mock, fake_torch, torch):
    from mock_driver import Refusal

    fake_torch.stream = STREAM
    f, x = hand.picked(OnGpu), fake_torch.cuda(torch.arange(9.0))
    at = fake_torch.cuda(torch.tensor([3]))
    f(x, at[0])
    y, replay = capture(mock, lambda: (f(x, at[0]), f(x, 5)))
    replay()
    assert (y[0].item(), y[1].item()) == (6, 10)
    at += 6
    with pytest.raises(Refusal, match="LAUNCH_FAILED"):
        replay()


def test_what_cannot_be_captured_says_why(mock, array):
    x, add, repeated = array(ramp(8)), hand.add(OnGpu), hand.repeated(OnGpu)
    for call, words in [
        (lambda: repeated(x, 2, out=x), "the host must read"),
        (lambda: add(x, ramp(8), out=x), "`w` is in the CPU's memory"),
        (lambda: add(x, x), "needs new memory"),
        (lambda: add(x, Packed(x.host), out=x), "do not all name the stream"),
    ]:
        call()
        with pytest.raises(tw.ArgumentError, match=words):
            capture(mock, call)


def test_results_pass_from_call_to_call_on_the_device(mock):
    x, f = transfer.to_device(ramp(50), current_device()), hand.add(OnGpu)
    waits = mock.calls["cuStreamSynchronize"]
    y = f(x, x)
    z = f(y, x)
    assert mock.calls["cuStreamSynchronize"] == waits
    assert_array_equal(transfer.to_host(z, "z"), 3 * ramp(50))
