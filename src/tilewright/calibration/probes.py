# mypy: ignore-errors
# ruff: noqa: F821
"""The programs that `calibrate` times. Each is limited by one resource."""

from tilewright.frontend import ConstTensor, DimVar, Tensor, func, tf

ROWS, COLUMNS, DEPTH = (DimVar(name, 1, 1 << 20) for name in ("rows", "columns", "depth"))
REPEATS = 128
Floats = Tensor[(ROWS, COLUMNS), "f32"]


@func
def read(x: Floats):
    return tf.reduce(x, (1,), True, "sum")


@func
def copy(x: Floats):
    return -x


@func
def copy_repeatedly(x: Floats):
    for _ in range(REPEATS):
        x = -x
    return x


@func
def exp_repeatedly(x: Floats):
    for _ in range(REPEATS):
        x = tf.exp(-x)
    return x


@func
def round_to_bf16(x: Tensor[(ROWS, COLUMNS), "bf16"]):
    return x * x


@func
def matmul(a: Tensor[(ROWS, DEPTH), "f32"], b: ConstTensor[(DEPTH, COLUMNS), "f32"]):
    return a @ b
