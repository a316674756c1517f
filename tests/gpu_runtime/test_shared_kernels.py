"""A kernel that many launches share gets each one's own numbers from the driver."""

import numpy as np

import tilewright as tw


def test_each_launch_has_its_own_arguments(mock, tmp_path):
    parts = ", ".join(f"x[:{at + 2}] + {at}.5" for at in range(20))
    path = tmp_path / "joined.py"
    path.write_text(
        "from tilewright import *\n@func\n"
        f'def joined(x: Tensor[(32,), "f32"]):\n    return tf.concat([{parts}], axis=0)\n'
    )
    f, x = tw.compile(tw.load(path), target="cuda"), np.arange(32, dtype=np.float32)
    expected = np.concatenate([x[: at + 2] + at + 0.5 for at in range(20)])
    for _ in range(4):  # the last calls replay a graph
        np.testing.assert_array_equal(f(x), expected)
    assert f.source.count("__global__") == 1
