"""A bad program gets its line, the cause and a remedy."""

import pytest
from sources import load_text, refusal

import tilewright as tw
from tilewright.frontend import trace

MESH = 'with Mesh(("cta",), (4,), ("i",)) as m:'

BODIES = [
    # Shapes and dtypes
    ("return x + x.T  # here", "(8, 4)", "(4, 8)"),
    ("return x @ x  # here", "(8, 4)", "matmul"),
    ('return x + tf.cast(x, "bf16")  # here', "bf16", "cast"),
    ('return tf.exp(tf.cast(x, "i32"))  # here', "i32", "exp"),
    ('return tf.cast(x, "i32") * 0.5  # here', "0.5", "cast"),
    ('return tf.cast(x, "float")  # here', "unknown dtype", "f32"),
    ("return tf.reshape(x, (5, 5))  # here", "(8, 4)", "(5, 5)"),
    ("return tf.sum(x, 2)  # here", "axis 2", "-2 to 1"),
    ("return x[8]  # here", "index 8", "8 elements"),
    ("return x[0, 0, 0]  # here", "too many indices", "rank 2"),
    ("return x[0.5]  # here", "must be an integer", "//"),
    ("x[0] = x  # here\nreturn x", "(8, 4)", "window"),
    ("a, b = x, x, x  # here\nreturn a", "3 values", "2 variables"),
    # Names
    ("return tf.matmull(x, x)  # here", "unknown op `tf.matmull`", "did you mean `tf.matmul`?"),
    ("return tf.rmsnorm(x, x)  # here", "unknown op", "`tf.rms_norm`"),
    ("return exp(x)  # here", "`exp` is not defined", "`tf.exp`"),
    ("total = x\nreturn totl  # here", "`totl` is not defined", "`total`"),
    ("return x.sum()  # here", "no attribute `sum`", "tf.sum"),
    ("return tf.softmax(x, dim=1)  # here", "`tf.softmax`", "axis"),
    ("return tf.max(x, axis=1)  # here", "`tf.max`", "`tf.amax`"),
    ('return tf.zeros(Tensor((4,), "f32"))  # here', "cannot be called", "`Tensor[(M, N)"),
    ("return tf.zeros((None, 4))  # here", "not a size", '`DimVar("n"'),
    ("y = y + x  # here\nreturn y", "read before it is assigned", "assign"),
    ('return tf.reduce(x, (0,), kind="total")  # here', "total", "sum"),
    # Python that has no meaning here
    ("while x:  # here\n    x = x\nreturn x", "must be one value", "tf.where"),
    ("while True:  # here\n    x = x\nreturn x", "never ends", "`break`"),
    ("while x[0, 0]:  # here\n    x = x\nelse:\n    x = x\nreturn x", "`else`", "after the loop"),
    (
        "for w in (1, 2):\n    if x[0, 0] > w:\n        break\nreturn x * w  # here",
        "where the loop on line",
        "another variable",
    ),
    ("for i in range(4):\n    return x  # here", "`return` inside a loop", "after the loop"),
    ("g = lambda y: y  # here\nreturn x", "`lambda`", "outside"),
    ("import math  # here\nreturn x", "`import`", "top of the file"),
    ("try:  # here\n    return x\nfinally:\n    pass", "`try`", "`if`"),
    ("del x  # here", "`del`", "last use"),
    ("tf.exp(x)  # here\nreturn x", "never used", "assign the result"),
    ("return  # here", "returns nothing", "`return`"),
    ('return "x"  # here', "must be a tensor", "'x'"),
    ("return x * (1 // 0)  # here", "ZeroDivisionError", "correct"),
    ("return f(x)  # here", "calls itself", "loop"),
    ("for row in x:  # here\n    pass\nreturn x", "cannot be iterated", "range"),
    ("a = b = [x]\na.append(x)  # here\nreturn b", "a list that `b` holds", "list(...)"),
    ("a = b = [x]\na += [x]  # here\nreturn b", "a list that `b` holds", "of its own"),
    ("a = b = {0: x}\na[0] = -x  # here\nreturn b[0]", "a dict that `b` holds", "dict(...)"),
    ("a = [[x]]\nfor b in a:\n    b[0] = -x  # here\nreturn a", "that `a` holds", "of its own"),
    ("for i in range(4):\n    x *= {1: 2}.get(i, 1)  # here\nreturn x", "as a key", "a list"),
    # Control flow
    ("if x > 0:  # here\n    x = -x\nreturn x", "one value", "tf.where"),
    ("if x[0, 0] > 0:\n    y = x\nreturn y  # here", "only one branch", "both branches"),
    ("if x[0, 0] > 0:  # here\n    x = x[0]\nreturn x", "f32(4,)", "f32(8, 4)"),
    ("for i in range(4):\n    y = x\nreturn y  # here", "only once the loop", "before the loop"),
    ('for i in range(4):  # here\n    x = tf.cast(x, "f16")\nreturn x', "f16", "keeps its dtype"),
    ("for t in tile(8, 0):  # here\n    x = x\nreturn x", "step", "at least 1"),
    ("for t in tile(8):  # here\n    x = x\nreturn x", "2 or 3 arguments", "tile(size, step)"),
    # Meshes
    (f"{MESH}\n    return tf.reshard(x, (8 @ m.j, 4))  # here", "no axis `j`", "i"),
    (f"{MESH}\n    return tf.reshard(x, (2 @ m.i, 4))  # here", "(2, 4)", "global shape"),
    (f"{MESH}\n    return tf.reshard(x, (8 @ m.i, 4 @ m.i))  # here", "twice", "once"),
    (f'{MESH}\n    return tf.reshard(x, (8, 4), "shared")  # here', "unknown storage", "smem"),
    (f"{MESH}\n    return x[m.i]  # here", "differs from unit to unit", "insert_slice"),
    (f"{MESH}\n    with m[2:9]:  # here\n        return x", "units 2 to 9", "adjacent"),
    ('with Mesh(("block",), (4,)):  # here\n    return x', "unknown level", "cta"),
    ("with x:  # here\n    return x", "needs a mesh", "Mesh("),
]


@pytest.mark.parametrize(("body", "cause", "detail"), BODIES, ids=[row[1] for row in BODIES])
def test_a_bad_body(tmp_path, body, cause, detail):
    text = "@func\ndef f(x: X):\n" + "".join(f"    {line}\n" for line in body.splitlines())
    error = refusal(tmp_path, text)
    assert cause in error.message
    assert detail in f"{error.message} {error.help}"


FILES = [
    ("@func\ndef f(x):  # here\n    return x", "has no tensor type"),
    ("@func\ndef f(x: Tensor[8, 'f32']):  # here\n    return x", "takes a shape"),
    ("@func\ndef f(x: Tensor[(8 / 2,), 'f32']):  # here\n    return x", "is not a size"),
    ("@func\ndef f(x: 'Tensor[(M,), \"f32\"]'):  # here\n    return x", "'M' is not defined"),
    ("@func\ndef f(x: X) -> X:\n    return x[0]  # here", "its annotation says f32(8, 4)"),
    ("@func\ndef f(x: X) -> tuple[X, X]:\n    return x  # here", "a tuple of 2"),
    ("@module\nclass M:\n    @func\n    def f(self, x: X):  # here\n        return x", "`self`"),
    ("@module(entry='g')  # here\nclass M:\n    @func\n    def f(x: X): return x", "no @func `g`"),
    ("M = DimVar('m', 9, 3)  # here", "cannot range from 9 to 3"),
    ("y = tf.exp(1.0)  # here", "outside a @func"),
    ("@func\ndef f(x: X:  # here\n    return x", "invalid Python"),
    ("import no_such_package  # here", "no_such_package"),
    ("raise SystemExit(0)  # here", "exits while it is loaded"),
    (
        "@func(topologies=[Topology('cta', 2)])\ndef f(x: X):\n"
        f"    {MESH}  # here\n        return x",
        "needs 4 cta units, and the program declares 2",
    ),
]


@pytest.mark.parametrize(("text", "cause"), FILES, ids=[row[1] for row in FILES])
def test_a_bad_declaration(tmp_path, text, cause):
    assert cause in refusal(tmp_path, text).message


def test_an_error_in_a_callee_names_the_call(tmp_path):
    text = """
    def helper(y):
        return y @ y  # here

    @func
    def inner(y):
        return helper(y)

    @func
    def outer(x: X):
        return inner(x)
    """
    notes = refusal(tmp_path, text, "outer").notes
    assert [note.rpartition(": ")[2] for note in notes] == ["return helper(y)", "return inner(x)"]


def test_an_argument_must_fit_its_annotation(tmp_path):
    text = """
    @func
    def inner(y: X):
        return y

    @func
    def outer(x: X):
        return inner(x.T)  # here
    """
    assert "`y` of `inner` must be f32(8, 4), not f32(4, 8)" in str(
        refusal(tmp_path, text, "outer")
    )


@pytest.mark.parametrize(
    ("dims", "cause", "remedy"),
    [
        ({"n": 65}, "n=65 is out of range", "from 1 to 64"),
        ({"n": 2.5}, "not an integer", "from 1 to 64"),
        ({"m": 3}, "no dimension `m`", "choose from n"),
    ],
)
def test_a_bad_size(tmp_path, dims, cause, remedy):
    program = load_text(tmp_path, "@func\ndef f(x: Tensor[(N,), 'f32']):\n    return x")
    with pytest.raises(tw.ArgumentError) as caught:
        trace(program, dims)
    assert cause in caught.value.message and remedy in caught.value.help
