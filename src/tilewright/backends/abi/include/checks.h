/* Checks the caller's tensors. This is both C and C++. */

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef __FAST_MATH__
#error "-ffast-math would change this program's results"
#endif

#define ABI_TRY(call)         \
  do {                        \
    const int code = (call);  \
    if (code) return code;    \
  } while (0)

/* Sizes come from the caller and indices from data, so sums with them must not wrap. */
typedef __int128 abi_int;

static inline abi_int abi_min(abi_int a, abi_int b) { return a < b ? a : b; }
static inline abi_int abi_max(abi_int a, abi_int b) { return a > b ? a : b; }
static inline abi_int abi_floordiv(abi_int a, abi_int b) {
  return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0));
}
static inline abi_int abi_mod(abi_int a, abi_int b) { return b ? a - abi_floordiv(a, b) * b : 0; }

static inline double abi_real(int32_t bits) {
  float real;
  memcpy(&real, &bits, sizeof real);
  return real;
}

enum { ABI_MOST_AXES = 32 };

typedef struct {
  const char *label;
  int dtype;
  const char *dtype_name;
  int itemsize, alignment, rank, is_written;
} abi_declared;

static __thread char abi_message[512];

static int abi_fail(int code, const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(abi_message, sizeof abi_message, format, values);
  va_end(values);
  return code;
}

static inline int abi_check_type(const tilewright_tensor *x, const abi_declared *is) {
  if (!x || (x->rank > 0 && !x->shape))
    return abi_fail(TILEWRIGHT_BAD_ARGUMENT, "%s or its shape is a null pointer", is->label);
  if (x->dtype != is->dtype)
    return abi_fail(TILEWRIGHT_BAD_DTYPE, "%s must be %s", is->label, is->dtype_name);
  if (x->rank != is->rank)
    return abi_fail(TILEWRIGHT_BAD_SHAPE, "%s must have rank %d, but it has rank %d", is->label,
                    is->rank, (int)x->rank);
  return 0;
}

static inline int abi_check_size(const tilewright_tensor *x, const abi_declared *is, int axis,
                                 abi_int size) {
  if (x->shape[axis] == size) return 0;
  return abi_fail(TILEWRIGHT_BAD_SHAPE, "axis %d of %s must have size %lld, but it has %lld", axis,
                  is->label, (long long)size, (long long)x->shape[axis]);
}

/* Finds the dimension for which an axis has the size `slope * dimension + offset`. */
static inline int abi_solve(const tilewright_tensor *x, const abi_declared *is, int axis,
                            abi_int slope, abi_int offset, const char *name, abi_int lo, abi_int hi,
                            abi_int *dimension) {
  *dimension = (x->shape[axis] - offset) / slope;
  if (*dimension * slope + offset == x->shape[axis] && lo <= *dimension && *dimension <= hi) return 0;
  return abi_fail(TILEWRIGHT_BAD_SHAPE,
                  "axis %d of %s has size %lld, which no `%s` from %lld to %lld gives", axis,
                  is->label, (long long)x->shape[axis], name, (long long)lo, (long long)hi);
}

/* The data of a weight that the file holds only in its packed form. */
static char abi_nowhere[1];

/* It stops growing where no memory could hold the tensor. */
static inline abi_int abi_bytes(const tilewright_tensor *x, const abi_declared *is) {
  abi_int bytes = x->data == abi_nowhere ? 0 : is->itemsize;
  for (int axis = 0; axis < is->rank; axis++) bytes = abi_min(bytes * x->shape[axis], INT64_MAX);
  return bytes;
}

/* For tensors whose shapes are right. */
static inline int abi_check_memory(const tilewright_tensor *const *x, const abi_declared *is,
                                   int count) {
  for (int at = 0; at < count; at++) {
    const abi_int bytes = x[at] ? abi_bytes(x[at], is + at) : 0;
    if (!bytes) continue;
    const abi_int start = (uintptr_t)x[at]->data;
    if (bytes < 0 || bytes == INT64_MAX)
      return abi_fail(TILEWRIGHT_BAD_SHAPE, "no memory holds the shape of %s", is[at].label);
    if (!start || start % is[at].alignment)
      return abi_fail(TILEWRIGHT_BAD_ARGUMENT, "the data of %s is null, or not aligned to %d bytes",
                      is[at].label, is[at].alignment);
    for (int other = 0; is[at].is_written && other < count; other++) {
      if (other == at || !x[other]) continue;
      const abi_int from = (uintptr_t)x[other]->data, to = from + abi_bytes(x[other], is + other);
      if (abi_max(start, from) < abi_min(start + bytes, to))
        return abi_fail(TILEWRIGHT_BAD_ARGUMENT, "%s is written, and overlaps %s", is[at].label,
                        is[other].label);
    }
  }
  return 0;
}

static inline void abi_keep(tilewright_tensor *copy, int64_t *shape, const tilewright_tensor *x) {
  *copy = *x;
  for (int axis = 0; axis < x->rank; axis++) shape[axis] = x->shape[axis];
  copy->shape = shape;
}
