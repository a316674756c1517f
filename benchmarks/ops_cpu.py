"""The ops beyond matmul and the norms, against PyTorch eager on as many threads.

They are in f32 unless they say otherwise, and both sides allocate their results.
"""

import argparse

import torch
from timing import duration, machine, print_header, print_row, race
from torch.nn import functional
from torch.utils._pytree import tree_map

import tilewright as tw
from tilewright import Tensor, func, tf
from tilewright.target.host import host_cpu

VOCABULARY = 151_936


def compiled(body, arguments, threads):
    """`body` of up to three tensors, at their shapes."""
    types = [Tensor[tuple(x.shape), str(x.dtype).removeprefix("torch.")] for x in arguments]
    first, second, third = (*types, types[0], types[0])[:3]

    @func
    def unary(x: first):
        return body(x)

    @func
    def binary(x: first, y: second):
        return body(x, y)

    @func
    def ternary(x: first, y: second, z: third):
        return body(x, y, z)

    return tw.compile((unary, binary, ternary)[len(types) - 1], threads=threads)


def rope(x, tables, ids):
    cos, sin = tables[:, ids, None]
    return x * cos + torch.cat([-x[..., 64:], x[..., :64]], -1) * sin


def quant(x):
    groups = x.view(len(x), -1, 128)
    scale = groups.abs().amax(-1) / 448
    return (groups / scale[..., None]).to(torch.float8_e4m3fn).view_as(x), scale


def pack(x):
    return functional.pad(x, (0, 97, 0, 25)).view(8, 128, 16, 256).transpose(1, 2).contiguous()


def unpack(x):
    return x.transpose(1, 2).reshape(1024, 4096)[:999, :3999].contiguous()


def convolution(name, image, filters, **options):
    arguments = torch.randn(image), torch.randn(filters), torch.randn(filters[0])
    sides = (lambda *xs, f=f: f(*xs, **options) for f in (tf.conv2d, torch.conv2d))
    return f"conv2d {name}", *sides, arguments


def rankings(x, logits):
    long = torch.randn(1, 131_072)
    tops = (8, torch.randn(512, 256)), (50, logits), (512, torch.randn(1, 8192)), (32_768, long)
    for k, scores in tops:
        name = f"top {k:,} of {len(scores)} × {scores.shape[1]:,}"
        yield name, lambda x, k=k: tf.topk(x, k)[0], lambda x, k=k: x.topk(k)[0], (scores,)
    integers = torch.randint(1 << 40, long.shape)
    for name, keys in (("", long), ("", x), ("", x.view(-1, 32)), ("i64, ", integers)):
        name = f"sort, {name}{len(keys):,} × {keys.shape[1]:,}"
        yield name, tf.sort, lambda x: (*x.sort(stable=True),), (keys,)


def cummax(x, axis):
    def later(best, new):
        wins = (new[0] >= best[0]) | tf.isnan(new[0])
        return tf.where(wins, new[0], best[0]), tf.where(wins, new[1], best[1])

    places = tf.arange(x.shape[axis])
    return tf.scan(later, (x, places if axis else places[:, None]), axis)


def scans(x):
    forms = {
        "cumsum": (tf.cumsum, torch.cumsum, x),
        "cumsum, i64": (tf.cumsum, torch.cumsum, x.long()),
        "cumprod": (lambda x, axis: tf.scan(tf.mul, x, axis), torch.cumprod, 1 + x / 64),
        "cummax": (cummax, lambda x, axis: (*x.cummax(axis),), x),
    }
    for name, (*sides, operand) in forms.items():
        for axis in (0, 1):
            along = (lambda x, f=f, axis=axis: f(x, axis) for f in sides)
            yield f"{name}, axis {axis} of 512 × 1024", *along, (operand,)


def by_rows(x):
    for table in (x, x.view(-1, 64), x.bfloat16()):
        rows, kind = torch.randint(len(table), (len(table),)), "bf16, " * (table.itemsize == 2)
        sizes = f"{kind}{len(table):,} rows of {table.shape[1]}"
        yield (
            f"index_select, {sizes}",
            tf.index_select,
            lambda x, i: x.index_select(0, i),
            (table, rows),
        )
        terms = torch.randint(-8, 8, table.shape).to(table.dtype)  # their sums are exact
        arguments = terms.flip(0), rows, terms
        yield f"index_add, {sizes}", tf.index_add, lambda x, i, y: x.index_add(0, i, y), arguments


def cases():
    """A name, our expression, PyTorch's, and the arguments."""
    x, logits = torch.randn(512, 1024), torch.randn(1, VOCABULARY)
    places = torch.randint(1024, (512, 1024))
    yield "sin, 512 × 1024", tf.sin, torch.sin, (100 * x,)
    yield "log1p, 512 × 1024", tf.log1p, torch.log1p, (x.abs(),)
    yield "pow, 512 × 1024", tf.pow, torch.pow, (x.abs(), x)
    fp8 = x.to(torch.float8_e4m3fn)
    yield "fp8e4m3 to f32, 512 × 1024", lambda x: tf.cast(x, "f32"), torch.Tensor.float, (fp8,)
    yield "quant, 512 × 1024", tf.quant, quant, (x,)
    yield (
        "rope, 128 × 32 × 128",
        lambda x, tables, ids: tf.rope(x, x, tables[0], tables[1], ids)[0],
        rope,
        (torch.randn(1, 128, 32, 128), torch.randn(2, 512, 128), torch.arange(128)),
    )
    yield f"argmax of {VOCABULARY:,}", tf.argmax, lambda x: x.argmax(-1), (logits,)
    yield from rankings(x, logits)
    yield from scans(x)
    narrow = torch.randint(9, (131_072, 4))
    sides = (lambda x, f=f: f(x, 0) for f in (tf.cumsum, torch.cumsum))
    yield "cumsum, i64, axis 0 of 131,072 × 4", *sides, (narrow,)
    sides = (lambda x, f=f: f(x, 1) for f in (tf.cumsum, torch.cumsum))
    yield "cumsum, i64, axis 1 of 131,072 × 4", *sides, (narrow,)
    yield from by_rows(x)
    yield (
        "take_along_axis, 512 × 1024",
        tf.take_along_axis,
        lambda x, i: x.gather(1, i),
        (x, places),
    )
    yield (
        "index_add, 524,288 scalars",
        tf.index_add,
        lambda x, i, y: x.index_add(0, i, y),
        (x[0], places.flatten(), x.flatten()),
    )
    yield "pack 999 × 3999", lambda x: tf.pack(x, (128, 256)), pack, (torch.randn(999, 3999),)
    tiles = torch.randn(8, 16, 128, 256)
    yield "unpack 999 × 3999", lambda x: tf.unpack(x, (999, 3999)), unpack, (tiles,)
    yield convolution("3 × 3, 64 × 56 × 56", (1, 64, 56, 56), (64, 64, 3, 3), padding=1)
    yield convolution("3 × 3, 8 of 256 × 14 × 14", (8, 256, 14, 14), (256, 256, 3, 3), padding=1)
    yield convolution(
        "7 × 7 by 2, 3 × 224 × 224", (1, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3
    )
    yield convolution(
        "depthwise, 144 × 56 × 56", (1, 144, 56, 56), (144, 1, 3, 3), padding=1, groups=144
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=host_cpu().cores)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="*", default=[""], help="words in the cases' names")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    print(f"{machine(args.threads)}; PyTorch {torch.__version__}\n")
    print_header(["Case", "Tilewright", "PyTorch", "Speed"])
    for name, body, peer, arguments in cases():
        if not any(word in name for word in args.only):
            continue
        f = compiled(body, arguments, args.threads)
        results = (tree_map(torch.Tensor.float, g(*arguments)) for g in (f, peer))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)
        rivals = {side: lambda g=g, xs=arguments: g(*xs) for side, g in enumerate((f, peer))}
        ours, theirs = race(rivals, args.rounds).values()
        print_row([name, duration(ours), duration(theirs), f"{theirs / ours:.2f}×"])


if __name__ == "__main__":
    main()
