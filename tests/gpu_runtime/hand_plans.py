"""Host programs written by hand, so that the runtime is tested apart from the compiler."""

import numpy as np

from tilewright import ConstTensor, DimVar, Tensor, frontend, func, sym, tf
from tilewright.backends.cuda.program import CudaCode, CudaKernel, Scalar
from tilewright.errors import Span
from tilewright.ir import DType
from tilewright.lower.buffers import Buffer, Frame, View
from tilewright.lower.host import Check, For, HostProgram, If, Launch, Read
from tilewright.runtime.arrays import NUMPY

N = DimVar("n", 0, 4096)
LINE = Span("model.py", 12, 4, 9, "    y = x")

SOURCE = """
#define KERNEL extern "C" __global__ void
#define EACH(n) int i = blockIdx.x * blockDim.x + threadIdx.x; if (i < (n))
extern __shared__ float shared[];
KERNEL add(int n, const float *a, const float *b, float *y) { EACH(n) y[i] = a[i] + b[i]; }
KERNEL twice(const float *a, long long n, float *y) { EACH(n) y[i] = 2 * a[i]; }
KERNEL staged(int n, const float *a, float *y) {
  EACH(n) shared[15000 + threadIdx.x] = a[i];
  __syncthreads();
  if (i < n) y[i] = shared[15000 + threadIdx.x];
}
KERNEL pick(int n, const float *a, const long long *at, float *y, long long *status) {
  if (*at < 0 || *at >= n) status[0] = 1, status[1] = *at, status[2] = n;
  else y[0] = a[*at];
}
"""
ADD_LINE = 5


class Require:
    """Stands for a `require` node."""

    span = LINE

    def __init__(self, message, condition=1, values=()):
        self.attrs = {"message": message, "help": "no", "condition": condition, "values": values}


@func
def binary(x: Tensor[(N,), "f32"], w: ConstTensor[(N,), "f32"]):
    return x + w


@func
def pair(x: Tensor[(N,), "f32"], w: ConstTensor[(N,), "f32"]):
    return x + w, x * 2.0


@func
def counted(x: Tensor[(N,), "f32"], count: Tensor[(), "i64"]):
    return x


@func
def indexed(x: Tensor[(N,), "f32"], at: Tensor[(), "i64"]):
    return tf.sum(x)


class Hand:
    """Gives a function's signature a body of launches."""

    def __init__(self, program):
        self.function = frontend.trace(program, None)
        (self.n,) = self.function.dims
        self.x, self.w, self.y, self.z, self.tmp, self.status = map(
            Buffer, ("x", "w", "y", "z", "tmp", "status")
        )
        self.tmp.sizes, self.status.sizes = [4 * self.n], [24]

    def launch(self, name, *arguments, shared=0, blocks=None, threads=64, line=3):
        kernel = CudaKernel(
            symbol=name,
            arguments=arguments,
            buffers=tuple(x for x in arguments if isinstance(x, Buffer)),
            blocks=blocks or sym.ceildiv(self.n, 64),
            threads=threads,
            shared_bytes=shared,
        )
        return Launch(kernel, name, LINE._replace(line=line), name)

    def add(self, a, b, y, extra=0):
        return self.launch("add", Scalar(self.n + extra, 32), a, b, y)

    def twice(self, a, y):
        return self.launch("twice", a, Scalar(self.n, 64), y)

    def code(self, body, architecture="sm_80", aliases=None, checks=()):
        buffers = (self.x, self.w, self.y, self.z)[: 2 + len(self.function.body.results)]
        parts = (
            buffers,
            (self.n,),
            Frame([self.tmp]),
            body,
            aliases or {},
            (),
            self.status,
            checks,
        )
        return CudaCode(HostProgram(*parts), SOURCE, architecture, {ADD_LINE: LINE})

    def finish(self, kind, body, weights=None, **options):
        donated = frozenset(options.get("aliases", {}).values())
        return kind(self.code(body, **options), self.function, weights or {}, NUMPY, donated)


def add(kind, **options):
    """x + w"""
    h = Hand(binary)
    return h.finish(kind, [h.add(h.x, h.w, h.y)], **options)


def chain(kind, **options):
    """2 * (x + w), through a temporary"""
    h = Hand(binary)
    return h.finish(kind, [h.add(h.x, h.w, h.tmp), h.twice(h.tmp, h.y)], **options)


def both(kind):
    """x + w and 2 * x"""
    h = Hand(pair)
    return h.finish(kind, [h.add(h.x, h.w, h.y), h.twice(h.x, h.z)])


def in_place(kind):
    """2 * x + w, in the memory of x, which is overwritten before w is read"""
    h = Hand(binary)
    return h.finish(kind, [h.twice(h.x, h.y), h.add(h.y, h.w, h.y)], aliases={0: 0})


def staged(kind, shared=61440):
    """x, through more than 48 KiB of shared memory"""
    h = Hand(binary)
    return h.finish(kind, [h.launch("staged", Scalar(h.n, 32), h.x, h.y, shared=shared)])


def repeated(kind):
    """2 * x, then `count` trips: an even one adds x, and an odd one doubles. At most 9."""
    h = Hand(counted)
    count, trip = (sym.Var(name, -99, 99, sym.VarKind.DATA) for name in ("count", "trip"))
    step = If(sym.mod(trip, 2), [h.twice(h.y, h.y)], [h.add(h.y, h.x, h.y)])
    body = [
        h.twice(h.x, h.y),
        Read(count, View(h.w, DType.i64, 0, ())),
        Check(Require("{} trips are too many", sym.less(count, 10), (count,))),
        For(trip, 0, count, 1, [step]),
    ]
    return h.finish(kind, body)


def picked(kind):
    """2 * x[at]"""
    h = Hand(indexed)
    pick = h.launch(
        "pick", Scalar(h.n, 32), h.x, h.w, h.tmp, h.status, blocks=1, threads=1, line=12
    )
    double = h.launch("twice", h.tmp, Scalar(1, 64), h.y)
    return h.finish(kind, [pick, double], checks=(Require("index {} is outside 0 to {}"),))


def ramp(n, start=0):
    return np.arange(start, start + n, dtype=np.float32)
