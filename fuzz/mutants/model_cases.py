"""Cases in which an ONNX file is the mutant."""

import functools

from mutants import raw
from mutants.verdicts import Case

_GRAPHS = (
    """(float[n, 2, 6, 6] x, float[4, 2, 3, 3] w) => (float y) {
        a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w) b = HardSwish(a)
        c = MaxPool<kernel_shape = [2, 2]>(b) y = Flatten(c)
    }""",
    """(float[n, 8] x) => (float y) <int64[2] cut = {-1, 4}, float[4] w = {1, 2, 3, 4}> {
        a = Reshape(x, cut) b = Mul(a, w) c = Transpose<perm = [1, 0]>(b) d = MatMul(b, c)
        y = Softmax<axis = -1>(d)
    }""",
    """(float[n, 3] x, float[3] first) => (float last, float rows) {
        last, rows = Scan<num_scan_inputs = 1, body = b (float s, float r) => (float t, float u) {
            t = Add(s, r) u = Cast<to = 10>(t)
        }>(first, x)
    }""",
)


@functools.cache
def models():
    from onnx.parser import parse_model

    head = '<ir_version: 8, opset_import: ["" : 20]> g '
    return [parse_model(head + graph).SerializeToString() for graph in _GRAPHS]


def model(random):
    content = raw.in_bytes(random, random.choice(models()))
    words = [random.choice(("analyze", "emit")), "model.onnx", "--dim", "n=2"]
    return Case(words, {"model.onnx": content}, (r"model\.onnx",))
