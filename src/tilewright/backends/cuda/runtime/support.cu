// The kernels that a call may need around the program's own.

typedef long long i64;

// Copies `count` units of `width` bytes. Axis 0 varies fastest, and strides count bytes.
#define AXIS(n) i64 size##n, i64 to##n, i64 from##n
#define STEP(n)                       \
  if (size##n > 1) {                  \
    i64 outer = rest / size##n;       \
    i64 at = rest - outer * size##n;  \
    to += at * to##n;                 \
    from += at * from##n;             \
    rest = outer;                     \
  }

extern "C" __global__ void tw_copy(char *to, const char *from, i64 count, i64 width, AXIS(0),
                                   AXIS(1), AXIS(2), AXIS(3), AXIS(4)) {
  i64 rest = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  if (rest >= count) return;
  STEP(0) STEP(1) STEP(2) STEP(3) STEP(4)
  if (width == 16) *(int4 *)to = *(const int4 *)from;
  else if (width == 8) *(i64 *)to = *(const i64 *)from;
  else if (width == 4) *(int *)to = *(const int *)from;
  else if (width == 2) *(short *)to = *(const short *)from;
  else *to = *from;
}

// No host code runs when a caller's graph is replayed, so a failed check stops the device.
extern "C" __global__ void tw_trap_if_failed(const i64 *status) {
  if (*status) asm volatile("trap;");
}

// Leaves a failed check in the host's memory, unless one is still there. Its number goes last.
extern "C" __global__ void tw_report_if_failed(const i64 *status, volatile i64 *host, i64 count) {
  if (!*status || *host) return;
  for (i64 at = 1; at < count; at++) host[at] = status[at];
  __threadfence_system();
  *host = *status;
}
