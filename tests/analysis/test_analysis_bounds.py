"""A verdict on memory is one verdict, and a figure marked "at most" is a bound."""

import pytest
from pricing import advice, report

GIB = 1 << 30


def on_eight(tmp_path, body, rows=320 << 10):
    """With the default, `w` has 160 GiB."""
    found = report(
        tmp_path,
        f"""
        R, C = {rows}, 256 << 10

        @func
        def split(w: Tensor[(R, C), "bf16"]):
            with Mesh(("gpu",), (8,), ("rank",)) as m:
                return tf.reshard(w, (R @ m.rank, C), "gmem")

        @func(topologies=(Topology("gpu", 8),))
        def main(x: Tensor[(C, 1), "bf16"], w: ConstTensor[(R, C), "bf16"]):
            with Mesh(("gpu",), (8,), ("rank",)) as m:
                return {body}
        """,
    )
    (peak,) = found["memory"]["peaks"]
    assert peak["peak_bytes"] == found["devices"]["peak_bytes"]
    assert peak["persistent_bytes"] == found["devices"]["argument_bytes"]
    assert peak["fits"] == (not advice(found, "overflow"))
    assert sum(tile["bytes"] for tile in peak["tiles"]) == peak["peak_bytes"]
    return peak["peak_bytes"] // GIB, peak["fits"]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('tf.reshard(w, (R @ m.rank, C), "gmem") @ x', (20, True)),
        ('tf.reshard(tf.reshard(w, (R, C @ m.rank), "gmem") @ x, (R, 1), "gmem")', (20, True)),
        ("split(w) @ x", (20, True)),
        ('tf.reshard(w, (R @ m.rank, C), "gmem") @ x + w[:, :1]', (160, False)),
        ('tf.reshard(split(w), (R, C), "gmem")', (180, False)),
    ],
)
def test_a_weight_takes_what_the_devices_hold_of_it(tmp_path, body, expected):
    assert on_eight(tmp_path, body) == expected


@pytest.mark.parametrize(
    ("body", "rows"),
    [
        ("return x[i]", 4096),
        ("return rows(x, i[:2048]), rows(x, i[2048:])", 4096),
        ("return row(x, i[0]) + row(x, i[1]) + row(x, i[2])", 3),
        ("return x[i[0]] + x[i[1]]", 2),
        ("return tf.index_select(x[:4096], i, 0)", 4096),
        ("for at in range(4096):\n    total = total + x[i[at]]\nreturn total", 4096),
        ("for at in range(4096):\n    total = total + row(x, i[at])\nreturn total", 4096),
        ("for at in tile(4096, 64):\n    total = total + tf.sum(x[i[at]], 0)\nreturn total", 4096),
        (
            'with Mesh(("cta",), (64,), ("b",)) as m:\n'
            "    for at in range(64):\n"
            "        total = total + x[i[m.b * 64 + at]]\n"
            '    out = tf.empty(Tensor[(64, 65536), "f32"])\n'
            "    return tf.insert_slice(out, total[None], (m.b, 0))",
            4096,
        ),
        (
            'with Mesh(("cta",), (64,), ("b",)) as m:\n'
            '    out = tf.empty(Tensor[(4096, 65536), "f32"])\n'
            "    return tf.insert_slice(out, rows(x, i[m.b * 64 : m.b * 64 + 64]), (m.b * 64, 0))",
            4096,
        ),
    ],
)
def test_every_gathered_row_may_be_another(tmp_path, body, rows):
    indented = body.replace("\n", "\n" + " " * 12)
    found = report(
        tmp_path,
        f"""
        @func
        def rows(x, i):
            return x[i]

        @func
        def row(x, at):
            return x[at] * 2.0

        @func(topologies=(Topology("cta", 64),))
        def main(x: Tensor[(8192, 65536), "f32"], i: Tensor[(4096,), "i32"]):
            total = tf.zeros(Tensor[(65536,), "f32"])
            {indented}
        """,
    )
    (table,) = (buffer for buffer in found["memory"]["buffers"] if buffer["name"] == "x")
    assert (table["distinct_bytes"], table["precision"]) == (rows * (256 << 10), "upper_bound")
