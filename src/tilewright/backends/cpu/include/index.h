/* Index arithmetic, checks and launch sizes. */

TW_INLINE int64_t tw_min(int64_t a, int64_t b) { return a < b ? a : b; }

TW_INLINE int64_t tw_max(int64_t a, int64_t b) { return a > b ? a : b; }

TW_INLINE int64_t tw_ceildiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

/* Division rounds down, and a divisor of 0 gives 0. */
TW_INLINE int64_t tw_floordiv(int64_t a, int64_t b) {
  return b == 0 ? 0 : b == -1 ? -a : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

TW_INLINE int64_t tw_mod(int64_t a, int64_t b) { return b ? a - tw_floordiv(a, b) * b : 0; }

/* An index read from a 64-bit tensor may be any number, so sums with it must not wrap. */
typedef __int128 tw_wide;

TW_INLINE tw_wide tw_min_wide(tw_wide a, tw_wide b) { return a < b ? a : b; }

TW_INLINE tw_wide tw_max_wide(tw_wide a, tw_wide b) { return a > b ? a : b; }

TW_INLINE tw_wide tw_floordiv_wide(tw_wide a, tw_wide b) {
  return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

TW_INLINE tw_wide tw_mod_wide(tw_wide a, tw_wide b) {
  return b ? a - tw_floordiv_wide(a, b) * b : 0;
}

/* Where part `part` of `parts` nearly equal ones begins. */
TW_INLINE int64_t tw_share(int64_t whole, int64_t part, int64_t parts) {
  return whole * part / parts;
}

/* Charges a kernel's work to the credit. A thread is worth waking for `least` cycles of it. */
TW_INLINE int tw_threads(tw_context *cx, double cycles, double least) {
  cx->credit -= (int64_t)(cycles < 1e18 ? cycles : 1e18);
  return cycles >= least * cx->threads ? cx->threads : cycles < 2 * least ? 1 : (int)(cycles / least);
}

/* Cuts each of `rows` rows into strips of at most `most` elements, and enough for every thread. */
TW_INLINE int64_t tw_strip_width(int64_t length, int64_t most, int64_t rows, int threads) {
  int64_t strips = tw_ceildiv(length, most);
  if (rows < 2 * threads) strips = tw_ceildiv(strips * rows, threads) * threads / rows;
  return tw_ceildiv(tw_ceildiv(length, strips), 64) * 64;
}

/* Fetches a line of the next 16 KiB. A walk through memory that calls this on each line fetches them
 * all, from four pages in turn: a processor streams several pages faster than one. */
TW_INLINE void tw_fan_out(const void *p) {
  const uintptr_t at = (uintptr_t)p, next = (at | 16383) + 1;
  __builtin_prefetch((const void *)(next + at / 64 % 4 * 4096 + at % 16384 / 256 * 64), 0, 3);
}

/* Records the first check to fail, on whichever thread. */
static int tw_fail(tw_context *cx, int64_t check, int count, const int64_t *values) {
  int64_t none = 0;
  if (__atomic_compare_exchange_n(cx->status, &none, check, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
    for (int at = 0; at < count; at++) cx->status[at + 1] = values[at];
  return 1;
}

/* The room for a temporary: whole cache lines, and a few more, so that equal indices of two
 * tensors do not fall in one cache set. */
TW_INLINE int64_t tw_slot(int64_t bytes) { return (bytes + 127) / 128 * 128 + (bytes >= 4096) * 384; }

#include <stdio.h>
#define tw_print(...) (printf(__VA_ARGS__), fflush(stdout))

#define tw_real(bits) ((union { int32_t i; float f; }){bits}.f)
