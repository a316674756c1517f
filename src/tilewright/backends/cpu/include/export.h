/* Runs the program on this file's own pool of threads. */

#include <string.h>

static int abi_enter(int (*entry)(int64_t *), const abi_state *state,
                     const tilewright_tensor *const *x, const abi_int *dims) {
  int64_t words[2 + ABI_STATUS_WORDS + ABI_TENSORS + ABI_PACKED + ABI_DIMS] = {
      (intptr_t)tw_launch, state->threads};
  int64_t *const status = words + 2, *next = status + ABI_STATUS_WORDS;
  for (int at = 0; at < ABI_TENSORS; at++) {
    const tilewright_tensor *const home = x[abi_homes[at]];
    *next++ = home ? (intptr_t)home->data : 0;
  }
  for (int at = 0; at < ABI_PACKED; at++) *next++ = (intptr_t)state->packed[at];
  for (int at = 0; at < ABI_DIMS; at++) *next++ = dims ? (int64_t)dims[at] : 0;
  if (!entry(words)) return 0;
  if (*status > 0) return abi_explain(status);
  return abi_fail(TILEWRIGHT_NO_MEMORY, "there is not enough memory for intermediate tensors");
}

#ifdef ABI_WEIGHTS
static int abi_place(abi_state *state) {
  state->placed = state->file;
  return 0;
}
#endif

static void abi_close(abi_state *state) {
  for (int at = 0; at < ABI_PACKED && !state->is_mapped; at++) free(state->packed[at]);
  tw_trim();
}

static int abi_open(abi_state *state, int threads, const tilewright_tensor *const *x) {
  if (threads < 0) return abi_fail(TILEWRIGHT_BAD_ARGUMENT, "there cannot be %d threads", threads);
  const int cores = abi_cores();
  state->threads = threads ? threads : cores;
#if defined ABI_WEIGHTS && ABI_FILE_IS_PACKED
  if ((state->is_mapped = state->file != NULL)) {
    for (int at = 0; at < ABI_PACKED; at++)
      state->packed[at] = state->file + abi_sections[ABI_WEIGHTS + at];
    return 0;
  }
#endif
  for (int at = 0; at < ABI_PACKED; at++) {
    const size_t unit = abi_packed_bytes[at] >= HUGE_PAGE ? HUGE_PAGE : 64;
    const size_t size = (abi_packed_bytes[at] / unit + 1) * unit;
    if (!(state->packed[at] = aligned_alloc(unit, size)))
      return abi_fail(TILEWRIGHT_NO_MEMORY, "there is not enough memory to pack the weights");
#ifdef MADV_HUGEPAGE
    if (unit == HUGE_PAGE) madvise(state->packed[at], size, MADV_HUGEPAGE);
#endif
    memset(state->packed[at], 0, size); /* a last panel may be partly unused */
  }
#if ABI_PACKED
  return abi_enter(tw_prepare, state, x, NULL);
#else
  return 0;
#endif
}

static int abi_execute(const abi_state *state, const tilewright_tensor *const *x,
                       const abi_int *dims) {
  return abi_enter(tw_entry, state, x, dims);
}
