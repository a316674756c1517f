"""The matmul of a mixture of experts, whose rows are sorted by expert."""

from typing import Any

from tilewright.frontend import DimVar, Mesh, Tensor, ceildiv, func, tf, tile

ROWS = DimVar("rows", 1, 1 << 24)


@func
def _owner(offsets, number, height, last, bits):
    """The group, up to `last`, that has the tile of this number, and how many of its tiles come
    before that. The offsets must rise from 0, and `last` must fit in `bits`.

    The tiles of group `g` are numbered from `offsets[g] // height + g`. That leaves room for each
    ragged end, so a block finds its group by a binary search, with no pass before it.
    """
    pair = number % (offsets.shape[0] - 1)  # between them, the blocks check every pair
    assert offsets[pair] <= offsets[pair + 1], "the offsets must not fall"
    assert offsets[pair] == 0 or pair != 0, "the offsets must start at 0"
    found = tf.zeros((), "i32")
    for leap in [1 << bit for bit in reversed(range(bits))]:
        probe = tf.minimum(found + leap, last)
        found = tf.where(offsets[probe] // height + probe <= number, probe, found)
    return found, tf.clamp(number - found - offsets[found] // height, 0, number)


def grouped_matmul(
    experts: int = 128,
    n: int = 1536,
    k: int = 2048,
    dtype: str = "bf16",
    tiles: tuple[int, int, int] = (128, 256, 64),
) -> Any:
    """`x[offsets[e] : offsets[e + 1]] @ w[e].T` for each expert `e`, in one launch. The offsets
    rise from 0, and any rows past the last are 0."""
    height, width, depth = tiles
    grid = (ROWS // height + experts + 1, ceildiv(n, width))

    rows, weights = Tensor[(ROWS, k), dtype], Tensor[(experts, n, k), dtype]
    starts = Tensor[(experts + 1,), "i32"]

    @func
    def grouped_matmul(x: rows, w: weights, offsets: starts):
        y = tf.empty(Tensor[(ROWS, n), dtype], zeroed=False)
        with Mesh(("cta",), grid, ("row", "column")) as g:
            expert, skipped = _owner(offsets, g.row, height, experts, experts.bit_length())
            first = offsets[expert]
            end = tf.where(expert < experts, offsets[tf.minimum(expert + 1, experts)], ROWS)
            assert 0 <= first <= ROWS and 0 <= end <= ROWS, "the offsets must be within the rows"
            top, side = first + skipped * height, g.column * width
            if top < end:
                own = x[:end][top : top + height]
                total = tf.zeros(Tensor[(height, width), "f32", "rmem"])
                if expert < experts:
                    for at in tile(k, depth):
                        left = tf.reshard(own[:, at], "smem")
                        right = tf.reshard(w[expert, side : side + width, at], "smem")
                        total += tf.matmul(left, right, b_layout="NK", out_dtype="f32")
                y = tf.insert_slice(y, tf.cast(total, dtype)[: end - top], (top, side))
            return y

    return grouped_matmul
