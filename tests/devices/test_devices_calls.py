"""Arguments, DTensors, and what the ranks do when they disagree or one of them fails."""

import os
import re
import signal
import time

import numpy as np
import pytest
import sharded_programs as programs
from on_ranks import call, interpreted, message
from programs import close, normal

import tilewright as tw

X, A, B = normal(11, 10), normal(10, 13), normal(13, 7)
Y = np.maximum(X @ A, 0) @ B


def strided(group):
    import torch

    f = tw.compile(programs.mlp(2), weights={"a": np.asfortranarray(A)}, devices=group)
    backwards = X[::-1].copy()[::-1]
    backwards.flags.writeable = False
    transposed = torch.from_numpy(X.T.copy()).T.requires_grad_()
    return (
        f(backwards, b=np.repeat(B, 2, 1)[:, ::2]),
        f(transposed, B).detach().numpy(),
        f(X[:0], B),
    )


def test_arrays_of_any_strides(ranks):
    for first, second, empty in ranks(2, strided):
        close(first, Y + 1)
        close(second, Y + 1)
        assert empty.shape == (0, 7)


def with_dtensors(group):
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (2, 2))
    x, a, b = map(torch.from_numpy, (X, A, B))
    weights = {
        "a": distribute_tensor(a, mesh, [Replicate(), Shard(1)]),
        "b": distribute_tensor(b, mesh, [Shard(1), Replicate()]),  # not as the program wants it
    }
    f = tw.compile(programs.data_by_tensor(4), weights=weights, devices=mesh)
    given = [
        distribute_tensor(x, mesh, own) for own in ([Shard(0), Replicate()], [Shard(1), Shard(0)])
    ]
    given += [x, DTensor.from_local(x / 2, mesh, [Replicate(), Partial()])]
    results = [f(each)[0] for each in given]
    assert all(y.placements == (Shard(0), Replicate()) for y in results)
    short = DTensor.from_local(x[:5], mesh, [Shard(0), Replicate()], shape=x.shape, stride=(10, 1))
    return [y.full_tensor().numpy() for y in results], message(f, short)


def test_dtensors_of_any_placement(ranks):
    for results, refusal in ranks(4, with_dtensors):
        for y in results:
            close(y, Y)
        assert re.search(r"must have shape \(6, 10\) on rank [01], but it has \(5, 10\)", refusal)


def own_memory(group):
    f = tw.compile(programs.mlp(3), weights={"a": A, "b": B}, devices=group)
    return [tensor.untyped_storage().nbytes() for tensor in f._variants.weights.values()]


def test_a_rank_keeps_only_its_shards(ranks):
    assert ranks(3, own_memory) == [[4 * 10 * n, 4 * n * 7] for n in (5, 5, 3)]


def updates(group):
    outcomes = []
    for donate in ((), ("cache",)):
        cache, f = (
            np.zeros((10, 3), "f"),
            tw.compile(programs.cache_write(2), devices=group, donate=donate),
        )
        ((shard, index, _),) = f.parts(cache, np.ones((3, 3), "f"))
        outcomes.append((shard.sum(), cache.sum(), np.shares_memory(shard, cache[index])))
    return outcomes


def test_only_a_donated_argument_is_written(ranks):
    assert ranks(2, updates, native=True) == [[(n, 0, False), (n, n, True)] for n in (3, 6)]


def scheduled(group):
    def compiled(packs):
        schedule = f"tilewright schedule 1\nmatmul0.packs_weights = {packs}\n"
        options = {"dims": {"n": 11}, "weights": {"a": A, "b": B}, "overlap": 3}
        return tw.compile(programs.mlp(2), devices=group, schedule=schedule, **options)

    f = compiled("no")
    return (
        f(X),
        "pack_weight(a" in f.host,
        f.host,
        message(compiled, ("no", "yes")[group.rank()]),
    )


def test_a_schedule_shapes_the_kernels_of_each_rank(ranks):
    for y, packs, host, refusal in ranks(2, scheduled, native=True):
        close(y, Y + 1)
        assert not packs and "start all_reduce along rank" in host
        assert "the schedule is matmul0.packs_weights = no on rank 0" in refusal


def mismatches(group):
    f, rank = tw.compile(programs.gathered(2), devices=group), group.rank()
    good = np.ones((2, 6), "f")
    f(good), f(good.reshape(3, 4))
    found = [
        message(f, good.reshape(3, 4) if rank else good),
        message(f, good.astype("i") if rank else good),
        message(f, *[good][: 1 - rank]),
        message(tw.compile, (programs.gathered, programs.statistics)[rank](2), devices=group),
        message(tw.compile, programs.mlp(2), weights={"a": A[: 10 - rank]}, devices=group),
    ]
    return found, f(good)


def test_ranks_that_disagree_are_all_told_and_can_go_on(ranks):
    for (shapes, dtypes, missing, program, weight), after in ranks(2, mismatches):
        assert "argument `x` is f32(2, 6) on rank 0, and f32(3, 4) on rank 1" in shapes
        assert "f32(2, 6) on rank 0, and i32(2, 6) on rank 1" in dtypes
        assert "got no argument for `x`" in missing
        assert "the program is `gathered`" in program and "and `statistics`" in program
        assert "must have size 10, but it has 9" in weight
        assert after.sum() == 12


def refusals(group):
    return [
        message(tw.compile, programs.mlp(3), devices=group),
        message(tw.compile, programs.mlp(2), devices=group, overlap=-1),
        message(tw.compile, programs.mlp(2), devices=2),
        message(tw.compile, tw.load(str(programs.EXAMPLES / "matmul.py")), devices=group),
    ]


def test_bad_options(ranks):
    count, overlap, devices, level = ranks(2, refusals)[0]
    assert "written for 3 devices, and there are 2 ranks" in count
    assert "`overlap` cannot be -1" in overlap
    assert "`devices` cannot be 2" in devices
    assert "has no `gpu` level" in level


def one_raises(group):
    import torch

    table, f = normal(5, 3), tw.compile(programs.lookup(4), devices=group)
    index = np.arange(8) % 5
    f(table, index)
    start = time.monotonic()
    said = message(f, table, np.where(np.arange(8) == 5, 77, index))
    seconds = time.monotonic() - start
    torch.distributed.barrier(group)  # the user's group still works
    return said, seconds, call(group, programs.lookup, table, index)[0]


def test_when_one_rank_raises_the_others_say_so(ranks):
    for rank, (said, seconds, after) in enumerate(ranks(4, one_raises)):
        assert "index 77 is out of range" in said and "sharded_programs.py" in said
        assert ("rank 2 failed" in said) == (rank != 2)
        assert seconds < 10, "it waited for the timeout"
        close(after, normal(5, 3)[np.arange(8) % 5].sum(0))


def one_is_killed():
    import torch.distributed as dist

    with interpreted():
        f = tw.compile(programs.mlp(3), devices=True)
        f(X, A, B)
        dist.barrier()
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return f(X, A, B)


def test_when_one_rank_is_killed_the_others_say_so_and_none_is_left(local_ranks, monkeypatch):
    monkeypatch.setattr("tilewright.cli.local_ranks.GRACE_SECONDS", 20)
    pool = local_ranks(3)
    first, killed, last = map(str, pool.outcomes(one_is_killed))
    assert "rank 1 was killed by SIGKILL" in killed
    assert "rank 1 is gone" in first and "rank 1 is gone" in last
    with pytest.raises(tw.ExecutionError, match="rank 1 was killed"):
        pool.each(os.getpid)
    assert not any(process.is_alive() for process in pool.processes)
    assert not pool.folder.exists()


def one_is_late():
    import torch.distributed as dist

    with interpreted():
        f = tw.compile(programs.gathered(2), devices=True)
        return None if dist.get_rank() else message(f, X)


def test_a_rank_that_never_calls_is_named(local_ranks, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_DEVICE_TIMEOUT", "3")
    with local_ranks(2) as pool:
        assert "rank 1 did not answer within 3 s" in pool.each(one_is_late)[0]


def on_nccl():
    import torch

    f = tw.compile(
        programs.mlp(torch.distributed.get_world_size()),
        "cuda",
        weights={"a": A, "b": B},
        devices=True,
        overlap=3,
    )
    with torch.cuda.stream(torch.cuda.Stream()):
        return f(torch.from_numpy(X).cuda()).cpu().numpy(), f(X)


def test_every_gpu_with_nccl(gpu, nvrtc, torch, local_ranks):
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    with local_ranks(torch.cuda.device_count(), on_gpu=True) as pool:
        for results in pool.each(on_nccl):
            close(results, [Y + 1, Y + 1], 1e-4)


def with_tensors(group):
    import torch
    from torch.distributed import _functional_collectives as collectives
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Replicate
    from torch.testing._internal.two_tensor import TwoTensor

    x, a, b = map(torch.tensor, (X, A, B))
    f = tw.compile(programs.mlp(2), weights={"a": a}, devices=group)
    y = f(collectives.all_reduce(x / 2, "sum", group), b)
    assert all(each.untyped_storage().resizable() for each in (f(x, b), y, x, a, b))
    refusals = [message(f, bad, b) for bad in (TwoTensor(x, x), x.to("meta"))]
    spread = DTensor.from_local(x.clone(), DeviceMesh.from_group(group, "cpu"), [Replicate()])
    gradients = [message(f(each.requires_grad_(), b).sum().backward) for each in (x, spread)]
    return y.numpy(), refusals, gradients


def test_the_contracts_of_pytorch_hold(ranks):
    for y, refusals, gradients in ranks(2, with_tensors):
        close(y, Y + 1)
        assert all("`x` cannot be read as an array" in each for each in refusals)
        assert all("pass them as arguments" in each for each in gradients)
