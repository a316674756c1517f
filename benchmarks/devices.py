"""Two gloo ranks on this machine, one core each, against PyTorch's DTensor; and how much of a slow
link's time overlap hides.

    python benchmarks/devices.py mlp
    python benchmarks/devices.py overlap [--mbit RATE]

`overlap` needs `unshare`, `nsenter`, `ip` and `tc`. It puts each rank in a network namespace
of its own, joined by a veth pair with a rate limit each way. The namespaces end with the ranks.
"""

import argparse
import ctypes
import itertools
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from timing import duration, machine, print_header, print_row

import tilewright as tw
from tilewright import ConstTensor, Mesh, Tensor, func, tf
from tilewright.cli.local_ranks import LocalRanks

RANKS, MODEL, HIDDEN = 2, 1024, 4096
CLONE_NEWNET = 0x40000000
IN_NAMESPACE = "TILEWRIGHT_IN_NAMESPACE"


def mlp(tokens, dtype, sequence_parallel=False):
    """The MLP of examples/tp_mlp.py. With `sequence_parallel`, its tokens come and go split."""

    @func
    def mlp(
        x: Tensor[(tokens, MODEL), dtype],
        w_in: ConstTensor[(MODEL, HIDDEN), dtype],
        w_out: ConstTensor[(HIDDEN, MODEL), dtype],
    ):
        with Mesh(("gpu",), layout=(RANKS,), names=("rank",)) as m:
            ends = (tokens @ m.rank, MODEL) if sequence_parallel else (tokens, MODEL)
            everywhere = tf.reshard(tf.reshard(x, ends), (tokens, MODEL))
            hidden = tf.relu(everywhere @ tf.reshard(w_in, (MODEL, HIDDEN @ m.rank)))
            return tf.reshard(hidden @ tf.reshard(w_out, (HIDDEN @ m.rank, MODEL)), ends)

    return mlp


def tensors(tokens, dtype):
    import torch

    torch.manual_seed(0)
    shapes = ((tokens, MODEL), (MODEL, HIDDEN), (HIDDEN, MODEL))
    scales = (1, MODEL**-0.5, HIDDEN**-0.5)
    kind = {"f32": torch.float32, "bf16": torch.bfloat16}[dtype]
    return [
        (torch.randn(shape) * scale).to(kind) for shape, scale in zip(shapes, scales, strict=True)
    ]


def race(rivals, seconds):
    """The median seconds of a call of each, on this rank. They take turns, after a barrier. One
    that is hopelessly slow takes only the first two."""
    import torch
    import torch.distributed as dist

    def turn(call, count):
        dist.barrier()
        times = []
        for _ in range(count):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        return times

    first = torch.tensor([min(turn(call, 2)) for call in rivals.values()])
    dist.all_reduce(first, dist.ReduceOp.MAX)
    times = {name: [each] for name, each in zip(rivals, first.tolist(), strict=True)}
    near = [name for name in rivals if times[name][0] < max(1.5, 10 * first.min())]
    rounds = 5
    count = max(1, int(seconds / rounds / sum(times[name][0] for name in near)))
    for _, name in itertools.product(range(rounds), near):
        times[name] += turn(rivals[name], count)
    return {name: statistics.median(own) for name, own in times.items()}


def pin():
    import torch.distributed as dist

    cores = sorted(os.sched_getaffinity(0))
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {cores[dist.get_rank() % len(cores)]})


def against_dtensor(tokens, dtype, seconds):
    """The peer is the quicker of DTensor's own operators and `parallelize_module`."""
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    mesh = init_device_mesh("cpu", (RANKS,))
    x, w_in, w_out = tensors(tokens, dtype)
    placements = ([Replicate()], [Shard(1)], [Shard(0)])
    dx, d_in, d_out = map(distribute_tensor, (x, w_in, w_out), [mesh] * 3, placements)
    layers = [torch.nn.Linear(*w.shape, bias=False, dtype=w.dtype) for w in (w_in, w_out)]
    for layer, weight in zip(layers, (w_in, w_out), strict=True):
        layer.weight.data = weight.T.contiguous()
    module = torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1])
    parallelize_module(module, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    ours = tw.compile(
        mlp(tokens, dtype), weights={"w_in": d_in, "w_out": d_out}, devices=mesh, threads=1
    )

    def waited(local):
        return local.wait() if hasattr(local, "wait") else local

    rivals = {
        "operators": lambda: waited(
            (torch.relu(dx @ d_in) @ d_out).redistribute(mesh, [Replicate()]).to_local()
        ),
        "module": lambda: waited(module(x)),
        "ours": lambda: ours(dx).to_local(),
    }
    with torch.no_grad():
        tolerance = 1e-4 if dtype == "f32" else 5e-2
        torch.testing.assert_close(
            rivals["ours"](), rivals["module"](), atol=tolerance, rtol=tolerance
        )
        return race(rivals, seconds)


def run_mlp(args):
    print_header(
        ["Tokens", "dtype", "Tilewright", "DTensor operators", "`parallelize_module`", "Speed-up"]
    )
    with LocalRanks(RANKS) as ranks:
        ranks.each(pin)
        for dtype, tokens in itertools.product(args.dtypes, args.tokens or (1, 16, 128, 1024)):
            found = ranks.each(against_dtensor, tokens, dtype, args.seconds)
            ours, *peers = (
                max(own[name] for own in found) for name in ("ours", "operators", "module")
            )
            print_row([tokens, dtype, *map(duration, (ours, *peers)), f"{min(peers) / ours:.2f}×"])


def leave_network():
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot make a network namespace")


def inside(pid, command):
    subprocess.run(["nsenter", f"--net=/proc/{pid}/ns/net", *command.split()], check=True)


def limit(pids, mbit):
    for pid in pids:
        inside(
            pid, f"tc qdisc replace dev wire root tbf rate {mbit:.0f}mbit burst 128kb latency 2s"
        )


def join(pids):
    inside(
        pids[0], f"ip link add name wire mtu 9000 type veth peer name wire mtu 9000 netns {pids[1]}"
    )
    for host, pid in enumerate(pids, 1):
        inside(pid, f"ip address add 10.0.0.{host}/24 dev wire")
        inside(pid, "ip link set wire up")


def sent_on_wire():
    lines = Path("/proc/thread-self/net/dev").read_text().splitlines()
    return next(int(line.split()[9]) for line in lines if line.split()[0] == "wire:")


_CASES = {}


def prepare(tokens, dtype, sequence_parallel):
    """Compiles over the veth pair. Gives the bytes sent in a call: as counted, and on the wire."""
    import torch

    os.environ["GLOO_SOCKET_IFNAME"] = "wire"
    x, w_in, w_out = tensors(tokens, dtype)
    program, weights = mlp(tokens, dtype, sequence_parallel), {"w_in": w_in, "w_out": w_out}
    serial, overlapped = (
        tw.compile(program, weights=weights, devices=True, threads=1, overlap=overlap)
        for overlap in (False, True)
    )
    _CASES.update(serial=lambda: serial.parts(x), overlapped=lambda: overlapped.parts(x))
    tolerance = 1e-4 if dtype == "f32" else 5e-2
    first, second = (case()[0].array for case in (_CASES["serial"], _CASES["overlapped"]))
    torch.testing.assert_close(first, second, atol=tolerance, rtol=tolerance)
    half = {"w_in": w_in[:, : HIDDEN // RANKS], "w_out": w_out[: HIDDEN // RANKS]}

    @func
    def local(
        x: Tensor[(tokens, MODEL), dtype],
        w_in: ConstTensor[(MODEL, HIDDEN // RANKS), dtype],
        w_out: ConstTensor[(HIDDEN // RANKS, MODEL), dtype],
    ):
        return tf.relu(x @ w_in) @ w_out

    alone = tw.compile(local, weights=half, threads=1)
    _CASES["compute"] = lambda: alone(x)
    torch.distributed.barrier()
    before = sent_on_wire()
    _CASES["overlapped"]()
    torch.distributed.barrier()
    return overlapped.sent_bytes, sent_on_wire() - before


def time_cases(names, seconds):
    return race({name: _CASES[name] for name in names}, seconds)


def run_overlap(args):
    header = ["Collectives", "Link", "Compute alone", "No overlap", "Overlapped", "Hidden"]
    print_header([*header, "Bytes counted", "Bytes on the wire"])
    with LocalRanks(RANKS) as ranks:
        pids = [process.pid for process in ranks.processes]
        ranks.each(pin)
        ranks.each(leave_network)
        join(pids)
        cases = itertools.product(args.dtypes, args.tokens or (2048,), (False, True))
        for dtype, tokens, sequence_parallel in cases:
            limit(pids, 100_000)
            (counted, on_wire), _ = ranks.each(prepare, tokens, dtype, sequence_parallel)
            compute = max(own["compute"] for own in ranks.each(time_cases, ["compute"], 0))
            mbit = args.mbit or 8e-6 * counted / compute
            limit(pids, mbit)
            names = ("compute", "serial", "overlapped")
            found = ranks.each(time_cases, names, args.seconds)
            compute, serial, overlapped = times = [
                max(own[name] for own in found) for name in names
            ]
            kinds = "all-gather, reduce-scatter" if sequence_parallel else "all-reduce"
            hidden = f"{(serial - overlapped) / (serial - compute):.0%}"
            cells = [
                f"{kinds}; {tokens} tokens, {dtype}",
                f"{mbit:.0f} Mbit/s",
                *map(duration, times),
            ]
            print_row([*cells, hidden, f"{counted:,}", f"{on_wire:,}"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.split("\n\n")[0])
    parser.add_argument("what", choices=("mlp", "overlap"))
    parser.add_argument("--tokens", type=int, nargs="+")
    parser.add_argument("--dtypes", choices=("bf16", "f32"), nargs="+", default=["bf16", "f32"])
    parser.add_argument("--seconds", type=float, default=2.0, help="for each row")
    parser.add_argument(
        "--mbit", type=float, help="default: so that sending takes as long as computing"
    )
    args = parser.parse_args()
    if args.what == "overlap" and not os.environ.get(IN_NAMESPACE):
        os.environ[IN_NAMESPACE] = "1"  # a namespace of users lets anyone make those of networks
        os.execvp("unshare", ["unshare", "--map-root-user", sys.executable, *sys.argv])
    print(f"{machine(1)} for each of {RANKS} ranks\n", flush=True)
    (run_mlp if args.what == "mlp" else run_overlap)(args)


if __name__ == "__main__":
    main()
