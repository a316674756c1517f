"""The dense kernels, and matmul and attention as plain math: their sizes, and each in PyTorch."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright import kernels, tf
from tilewright.backends.cuda.lowering.tile_sizes import attention_tiles, matmul_tile
from tilewright.backends.cuda.lowering.tiles import Chip

M, N, K, BATCH, LENGTH = (tw.DimVar(name, 1, 1 << 16) for name in (*"mnk", "batch", "length"))
EPS = 1e-6

# Each list ends with the size that is simulated.
MATMULS = [(1024,) * 3, (4096,) * 3, (8192,) * 3, (999, 3999, 777), (130, 136, 72)]
BATCHED = [(100, 32, 32, 32), (64, 512, 512, 128), (3, 33, 40, 24)]
ROWS = [(16384, 1024), (8192, 4096), (5, 200)]
ATTENTION = [(4, 1024, 32, 8, 128), (2, 4096, 32, 8, 128), (1, 150, 2, 1, 64)]
DECODE = [(1, 32768, 32, 8, 128), (32, 4096, 32, 8, 128), (2, 150, 4, 2, 64)]


class Case(NamedTuple):
    name: str
    sizes: str
    program: Any
    dims: dict[str, int]
    inputs: Callable[[], Sequence[torch.Tensor]]
    pytorch: Callable[..., Any]
    triton: Callable[..., Any]
    """It takes the module of Triton kernels, then the tensors."""
    flops: int = 0
    """None are given for a kernel that memory bounds."""
    unread: int = 0
    """The bytes of its inputs that such a kernel has no need of."""
    ahead: Callable[..., Sequence[Any]] = lambda *tensors: tensors
    """Makes PyTorch's arguments from ours, and is not timed."""
    donate: tuple[str, ...] = ()
    is_cancelling: bool = False
    """A whole row of a result may be near 0, so errors are set against all of the result."""


def normals(*shapes: tuple[int, ...]) -> Callable[[], list[torch.Tensor]]:
    return lambda: [torch.randn(shape).half() for shape in shapes]


def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """Causal, or for one query over the whole cache. There the heads that share keys become
    the rows of one head, so that the cache is read once."""
    batch, length, heads, width = q.shape
    k, v = k.transpose(1, 2), v.transpose(1, 2)
    if length == 1:
        rows = q.view(batch, k.shape[1], -1, width)
        return F.scaled_dot_product_attention(rows, k, v).reshape(q.shape)
    if q.dtype == torch.float32:  # only this way does f32 avoid holding every logit
        k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    options = {"is_causal": True, "enable_gqa": k.shape[1] != heads}
    return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, **options).transpose(1, 2)


@tw.func
def plain_matmul(a: tw.Tensor[(M, K), "f16"], b: tw.Tensor[(K, N), "f16"]):
    return a @ b


def plain_attention(heads: int, kv_heads: int, width: int) -> Any:
    queries, cache = (tw.Tensor[(BATCH, LENGTH, n, width), "f16"] for n in (heads, kv_heads))

    @tw.func
    def attention(q: queries, k: cache, v: cache):
        k, v = (tf.repeat_interleave(x, heads // kv_heads, 2) for x in (k, v))
        q, k, v = (tf.transpose(x, (0, 2, 1, 3)) for x in (q, k, v))
        scores = tf.matmul(q, k, b_layout="NK", out_dtype="f32") * width**-0.5
        scores = tf.where(tf.arange(LENGTH)[:, None] >= tf.arange(LENGTH), scores, -math.inf)
        return tf.transpose(tf.cast(tf.softmax(scores), "f16") @ v, (0, 2, 1, 3))

    return attention


def cases(are_small: bool, chip: Chip) -> Iterator[Case]:
    """A placed kernel gets the tiles that the compiler would pick for plain math."""

    def each(sizes: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
        return sizes[-1:] if are_small else sizes[:-1]

    for m, n, k in each(MATMULS):
        tiles = matmul_tile((m, n, k), 1, tw.DType.f16, chip)
        for name, program in (("matmul", kernels.matmul(tiles=tiles)), ("a @ b", plain_matmul)):
            yield Case(
                name,
                f"{m} × {n} × {k}",
                program,
                {"m": m, "n": n, "k": k},
                normals((m, k), (k, n)),
                torch.matmul,
                lambda peers, a, b: peers.matmul(a, b),
                2 * m * n * k,
            )
    for batch, m, n, k in each(BATCHED):
        tiles = matmul_tile((m, n, k), batch, tw.DType.f16, chip)
        yield Case(
            "batched_matmul",
            f"{batch} × {m} × {n} × {k}, B transposed",
            kernels.batched_matmul(tiles=tiles, b_layout="NK"),
            {"batch": batch, "m": m, "n": n, "k": k},
            normals((batch, m, k), (batch, n, k)),
            lambda a, b: a @ b.mT,
            lambda peers, a, b: peers.matmul(a, b.mT),
            2 * batch * m * n * k,
        )
    for rows, width in each(ROWS):
        yield Case(
            "softmax",
            f"{rows} × {width}",
            kernels.softmax(width),
            {"rows": rows},
            normals((rows, width)),
            lambda x: torch.softmax(x, -1),
            lambda peers, x: peers.softmax(x),
        )
        yield Case(
            "rms_norm",
            f"{rows} × {width}",
            kernels.rms_norm(width, eps=EPS),
            {"rows": rows},
            normals((rows, width), (width,)),
            lambda x, gain: F.rms_norm(x, gain.shape, gain, EPS),
            lambda peers, x, gain: peers.rms_norm(x, gain, EPS),
        )
    tiles = attention_tiles(chip, tw.DType.f16, 128)[:2]
    for name, make, sizes in (
        ("attention", functools.partial(kernels.attention, tiles=tiles), ATTENTION),
        ("attention as plain math", plain_attention, ATTENTION),
        ("decode", kernels.decode, DECODE),
    ):
        for batch, length, heads, kv_heads, width in each(sizes):
            is_decode = name == "decode"
            cache = (batch, length, kv_heads, width)
            options = {"splits": max(1, 2 * chip.units // (batch * kv_heads))} if is_decode else {}
            yield Case(
                name,
                f"{batch} × {length}, {heads}/{kv_heads} heads of {width}",
                make(heads, kv_heads, width, **options),
                {"batch": batch, "length": length},
                normals((batch, 1 if is_decode else length, heads, width), cache, cache),
                attend,
                lambda peers, *tensors, name=name: getattr(peers, name.split()[0])(*tensors),
                0 if is_decode else 2 * batch * heads * length * (length + 1) * width,
            )
