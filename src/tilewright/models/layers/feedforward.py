"""The gated MLP, and a mixture of them."""

from tilewright.frontend import func, module, tf
from tilewright.models.layers.basic import ACTIVATIONS, linear

_BLOCK = 16
"""The tokens that share one pass over an expert's weights."""
_CROWD = 4
"""The tokens for each expert, on average, from which it pays to gather them in blocks."""


def gated_mlp(scope, m):
    width, activate = scope.config.width, ACTIVATIONS[scope.config.activation]

    @module
    class Mlp:
        gate_proj = linear(scope.child("gate_proj"), m.hidden, width, m.has_bias)
        up_proj = linear(scope.child("up_proj"), m.hidden, width, m.has_bias)
        down_proj = linear(scope.child("down_proj"), width, m.hidden, m.has_bias)

        @func
        def forward(x, n):
            return down_proj(activate(gate_proj(x, n)) * up_proj(x, n), n)

    return Mlp


@func
def into_blocks(chosen, count):
    """A row for each choice, such that each block of rows is for one expert; and those experts."""
    is_for = tf.cast(chosen[:, None] == tf.arange(count), "i32")
    room = (tf.sum(is_for, 0) + (_BLOCK - 1)) // _BLOCK * _BLOCK
    ends = tf.cumsum(room)
    rows = tf.sum(is_for * (tf.cumsum(is_for, 0) - 1 + (ends - room)), 1)
    firsts = tf.cast(tf.arange(chosen.shape[0] // _BLOCK + count) * _BLOCK, "i32")
    owners = tf.sum(tf.cast(ends <= firsts[:, None], "i32"), 1)
    return rows, tf.minimum(owners, count - 1)


def mixture(scope, e):
    width, activate = scope.config.width, ACTIVATIONS[scope.config.activation]
    inner = scope.child("experts")

    def each(name, rows, columns):
        return linear(inner.child(name, ""), {f"{{}}.{name}.": rows}, columns, experts=e.count)

    def scorer(name, rows):
        return linear(scope.child(name), rows, width, is_exact=True)

    @module
    class Experts:
        gate_proj = each("gate_proj", e.hidden, width)
        up_proj = each("up_proj", e.hidden, width)
        down_proj = each("down_proj", width, e.hidden)

        @func
        def forward(x, n, chosen):
            hidden = activate(gate_proj.routed(x, n, chosen)) * up_proj.routed(x, n, chosen)
            return down_proj.routed(hidden, n, chosen)

    @module
    class Mixture:
        gate = scorer("gate", e.count)
        experts = Experts
        shared_expert = gated_mlp(scope.child("shared_expert"), e.shared) if e.shared else None
        shared_expert_gate = scorer("shared_expert_gate", 1) if e.shared else None

        @func
        def forward(x, n):
            shares, best = tf.topk(tf.softmax(gate(x, n)), e.chosen)
            if e.is_normalized:
                shares /= tf.sum(shares, 1, True)
            choices = x.shape[0] * e.chosen
            chosen = tf.reshape(best, (choices,))
            if choices < _CROWD * e.count:
                y = experts(tf.repeat_interleave(x, e.chosen, 0)[:, None], n, chosen)[:, 0]
            else:
                rows, owners = into_blocks(chosen, e.count)
                blocks = owners.shape[0]
                tokens = tf.zeros((blocks * _BLOCK,), dtype="i64")
                tokens = tf.set_at(tokens, rows, tf.arange(choices) // e.chosen, unique=True)
                fed = experts(x[tf.reshape(tokens, (blocks, _BLOCK))], n, owners)
                y = tf.reshape(fed, (blocks * _BLOCK, width))[rows]
            mixed = tf.sum(tf.reshape(y, (*shares.shape, width)) * shares[..., None], 1)
            if e.shared:
                mixed += tf.sigmoid(shared_expert_gate(x, n)) * shared_expert(x, n)
            return mixed

    return Mixture
