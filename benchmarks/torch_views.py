"""Writes of a row and reads of a view through `torch.compile`: Tilewright against Inductor.

Each should cost what it touches, whatever the size of the tensor around it.
"""

import argparse

import torch
from timing import duration, machine, print_header, print_row, race

SHAPE = (1, 8, 8192, 128)


def _put(cache, row, at):
    cache[:, :, at] = row


def _index_copy(cache, row, at):
    cache.index_copy_(2, at, row)


def _slice(cache, row, at):
    cache[:, :, at : at + 1] = row


def _each_sequence(cache, row, sequence, at):
    cache[sequence, :, at] = row


def cases():
    """A name, a function, its arguments, and whether its sizes and integers are left open."""
    cache, row, at = torch.zeros(SHAPE), torch.randn(1, 8, 1, 128), torch.tensor([77])
    transposed = torch.zeros(1, 8192, 8, 128).transpose(1, 2)
    matrix = torch.randn(4096, 4096)
    return [
        ("`cache[:, :, at] = row`, a tensor", _put, (cache, row, at), False),
        ("The same in `bf16`", _put, (cache.bfloat16(), row.bfloat16(), at), False),
        ("The same, a transposed cache", _put, (transposed, row, at), False),
        ("The same, a sliced cache", _put, (cache[:, :, :8000], row, at), False),
        ("`cache[:, :, 77] = row`", _put, (cache, row[:, :, 0], 77), False),
        ("`cache.index_copy_(2, at, row)`", _index_copy, (cache, row, at), False),
        ("`cache[:, :, n : n + 1] = row`, open sizes", _slice, (cache, row, 77), True),
        ("`cache[b, :, at] = row`", _each_sequence, (cache, row[:, :, 0], at * 0, at), False),
        ("`t[:, -1] * 2` of a sliced `t`", lambda t: t[:, -1] * 2, (matrix[:, :4000],), False),
        ("`t[at] * 2` of a sliced `t`", lambda t, at: t[at] * 2, (matrix[:, :4000], at), False),
        ("`t[5] * 2` of an `expand`", lambda t: t[5] * 2, (matrix[0].expand(4096, -1),), False),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    print(f"{machine(args.threads)}, PyTorch {torch.__version__}")
    print_header(["Case", "Inductor", "Ours", "Against Inductor"])
    for name, function, inputs, dynamic in cases():
        torch.compiler.reset()
        calls = {}
        for backend in ("inductor", "tilewright"):
            form = torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)
            form(*inputs)
            calls[backend] = lambda form=form, inputs=inputs: form(*inputs)
        times = race(calls, args.rounds)
        ratio = times["inductor"] / times["tilewright"]
        print_row([name, *map(duration, times.values()), f"{ratio:.2f}×"])


if __name__ == "__main__":
    main()
