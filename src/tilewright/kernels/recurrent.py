"""Mamba's selective scan. Each channel has a few states, which decay at rates that the input sets.

    state = exp(delta[t] * a) * state + delta[t] * u[t] * b[t]
    y[t] = state @ c[t] + d * u[t]

A block takes a few positions at a time, and composes their steps by a scan.
"""

from typing import Any

from tilewright.frontend import Mesh, Tensor, ceildiv, func, tf, tile
from tilewright.kernels.attention import _LOG2_E, BATCH, LENGTH


def _then(first: Any, second: Any) -> Any:
    """Two steps `state -> decay * state + gain` as one."""
    return first[0] * second[0], first[1] * second[0] + second[1]


@func
def _advance(state, rate, u, delta, b, c):
    """The outputs at a few positions, and the state after them. Axes are position, channel and
    state."""
    decay, gain = tf.exp2(delta * rate), delta * u * b
    at = tf.arange(Tensor[(u.shape[0],), "i32"])[:, None, None]
    gain = tf.where(at == 0, decay * state + gain, gain)
    _, history = tf.scan(_then, (decay, gain), 0)
    return tf.sum(history * c, 2), tf.sum(tf.where(at == u.shape[0] - 1, history, 0), 0)


def selective_scan(
    channels: int = 4096,
    states: int = 16,
    dtype: str = "bf16",
    *,
    tiles: tuple[int, int] = (8, 128),
) -> Any:
    """`(y, state)` after a whole sequence. `delta` has been through its softplus. `tiles` are the
    positions that a block scans at a time, and its channels."""
    step, width = tiles
    signal, mixers = (Tensor[(BATCH, LENGTH, n), dtype] for n in (channels, states))
    rates, skips = Tensor[(channels, states), "f32"], Tensor[(channels,), "f32"]
    memory = Tensor[(BATCH, channels, states), "f32"]

    @func
    def selective_scan(
        u: signal, delta: signal, a: rates, b: mixers, c: mixers, d: skips, state: memory
    ):
        y, final = tf.empty(signal), tf.empty(memory)
        with Mesh(("cta",), (BATCH, ceildiv(channels, width)), ("item", "slab")) as g:
            own = slice(g.slab * width, g.slab * width + width)
            rate, held = (
                tf.reshard(a[own], "rmem") * _LOG2_E,
                tf.reshard(state[g.item, own], "rmem"),
            )
            skip = tf.reshard(d[own], "rmem")
            for seen in tile(LENGTH, step):
                loaded = [tf.reshard(x[g.item, seen, own], "smem")[:, :, None] for x in (u, delta)]
                loaded += [tf.reshard(x[g.item, seen], "smem")[:, None] for x in (b, c)]
                x, *others = (tf.cast(each, "f32") for each in loaded)
                mixed, held = _advance(held, rate, x, *others)
                y[g.item, seen, own] = tf.cast(mixed + skip * x[:, :, 0], dtype)
            final[g.item, own] = held
        return y, final

    return selective_scan
