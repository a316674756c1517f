"""Programs on real gloo ranks, against NumPy. No size divides."""

import numpy as np
import pytest
import sharded_programs as programs
from on_ranks import call
from programs import close, normal

import tilewright as tw


def softmax(x, axis=-1):
    mass = np.exp(x - x.max(axis, keepdims=True))
    return mass / mass.sum(axis, keepdims=True)


def all_close(outcomes, *expected):
    for results, _ in outcomes:
        results = results if isinstance(results, tuple) else (results,)
        for actual, wanted in zip(results, expected, strict=True):
            close(actual, wanted, 2e-4)


def example_mlp(group):
    x, a, b = (
        (normal(*shape) / scale).astype(tw.DType.bf16.numpy)
        for shape, scale in (((7, 1024), 1), ((1024, 4096), 32), ((4096, 1024), 64))
    )
    f = tw.compile(programs.example_mlp(4), weights={"w_in": a, "w_out": b}, devices=group)
    x32, a32, b32 = (array.astype(np.float32) for array in (x, a, b))
    return f(x), np.maximum(x32 @ a32, 0) @ b32


def test_the_tensor_parallel_example(ranks):
    outcomes = ranks(4, example_mlp)
    for actual, expected in outcomes:
        close(actual, expected, 2e-2)
        assert actual.tobytes() == outcomes[0][0].tobytes()


@pytest.mark.parametrize(
    ("count", "options"),
    [(1, {}), (2, {"overlap": 3}), (3, {"overlap": 3}), (3, {"overlap": 3, "batched": True})],
)
def test_an_mlp_adds_its_bias_once(ranks, count, options):
    x, a, b = normal(11, 10), normal(10, 13), normal(13, 7)
    outcomes = ranks(count, call, programs.mlp, x, a, b, **options)
    all_close(outcomes, np.maximum(x @ a, 0) @ b + 1)


@pytest.mark.parametrize(("count", "overlap"), [(2, False), (2, 3), (3, 2)])
def test_a_sequence_parallel_block(ranks, count, overlap):
    x, norm = normal(13, 20), normal(20)
    wq, wk, wv, wo = (normal(20, 20, seed=seed) / 4 for seed in range(4))
    up, down = normal(20, 23), normal(23, 20)

    def rms(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * norm

    q, k, v = ((rms(x) @ w).reshape(13, 5, 4).transpose(1, 0, 2) for w in (wq, wk, wv))
    y = x + (softmax(q @ k.transpose(0, 2, 1) / 2) @ v).transpose(1, 0, 2).reshape(13, 20) @ wo
    arrays = (x, norm, wq, wk, wv, wo, up, down)
    options = {"overlap": overlap, "dims": {"tokens": 13}, "native": overlap == 3}
    outcomes = ranks(count, call, programs.block, *arrays, **options)
    all_close(outcomes, y + np.maximum(rms(y) @ up, 0) @ down)


@pytest.mark.parametrize("batched", [False, True])
def test_a_mesh_of_data_by_tensor(ranks, batched):
    x, a, b = normal(11, 10), normal(10, 13), normal(13, 7)
    y = np.maximum(x @ a, 0) @ b
    outcomes = ranks(4, call, programs.data_by_tensor, x, a, b, overlap=2, batched=batched)
    all_close(outcomes, y, (y * y).mean())


@pytest.mark.parametrize("count", [2, 3])
def test_each_gathered_chunk_has_its_own_values(ranks, count):
    a, w = normal(3, 7, 6), normal(6, 5)
    all_close(ranks(count, call, programs.written_chunks, a, w, native=count == 2), a @ w)


def test_a_pipelined_loop_and_a_view_that_run_backwards(ranks):
    a, w = normal(5, 7, 6), normal(6, 4)
    even = np.exp(a) @ w * (np.arange(5) % 2 == 0)[:, None, None]
    all_close(ranks(2, call, programs.backwards, a, w, native=True), even, a[:, :, ::-1])


@pytest.mark.parametrize("rows", [0, 3, 10])
def test_a_pipelined_loop_of_any_length(ranks, rows):
    x, w = normal(rows, 9), normal(9, 5)
    all_close(ranks(2, call, programs.written_tiles, x, w), x @ w, x * x)


def test_the_mean_of_ten_numbers_split_3_3_3_1(ranks):
    x = np.arange(1, 11, dtype=np.float32)
    outcomes = ranks(4, call, programs.statistics, x)
    assert [float(results[0]) for results, _ in outcomes] == [5.5] * 4
    all_close(outcomes, 5.5, 10, softmax(x), 9)


def test_empty_shards_change_no_reduction(ranks):
    x = np.float32([-3, -1])
    all_close(ranks(4, call, programs.statistics, x), -2, -1, softmax(x), 1)


def test_work_by_coordinates(ranks):
    x, places = normal(11, 4), np.int64([7, 0, 4])
    scaled, moved = x.copy(), x.copy()
    for rank in range(3):
        scaled[3 * rank : 3 * rank + 2] *= rank + 2
        moved[places[rank]] = x[: rank + 1].sum(0)
    all_close(ranks(3, call, programs.by_coordinates, x, places), scaled, moved)


@pytest.mark.parametrize("at", [0, 3, 7])
def test_a_write_across_shards(ranks, at):
    cache, new = normal(10, 3), normal(3, 3)
    updated = cache.copy()
    updated[at : at + 3] = new
    outcomes = ranks(3, call, programs.cache_update, cache, new, np.int64(at))
    all_close(outcomes, updated, updated.sum(0) * new[0])


def test_ops_along_another_axis_stay_on_their_shards(ranks):
    x, index = normal(5, 6), np.int64([5, 0, 0, 2])
    places = np.argsort(-x, 1)[:, :2]
    expected = (np.take_along_axis(x, places, 1), places, np.hstack([x, x.cumsum(1)]), x[:, index])
    all_close(ranks(2, call, programs.lanewise, x, index), *expected, x.ravel())
    report = tw.analyze(programs.lanewise(2), target="nvidia.h100_sxm").to_dict()
    (evening,) = report["devices"]["collectives"]  # the reshape's 18 and 12 become 15 and 15
    assert (evening["kind"], evening["sent_bytes"]) == ("all_to_all", 3 * 4)


def test_blocks_inside_devices(ranks):
    x, w = normal(21, 32), normal(32, 16)
    all_close(ranks(2, call, programs.with_blocks, x, w), softmax(x @ w))


def test_cuda_code_between_the_collectives(ranks, nvrtc):
    x, w = normal(21, 32), normal(32, 16)
    outcomes = ranks(
        2, call, programs.with_blocks, x, w, simulate=True, overlap=2, batched=True, native=True
    )
    all_close(outcomes, softmax(x @ w))


def test_devices_scatter_into_one_tensor(ranks):
    x, at = normal(3, 2, 4), np.array([[0, 4], [4, 4], [2, 0]])
    total, placed = np.ones((5, 4)), np.ones((7, 4))
    np.add.at(total, at, x)
    placed[:3], placed[4:] = x[:, 0], x[:, 1]
    all_close(ranks(3, call, programs.scattered, x, at), total, placed)
