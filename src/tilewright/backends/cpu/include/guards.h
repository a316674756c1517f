/* Reads of the lanes from `first` up to `last` alone. */

/* How many of 0, step, 2 step, ... are below `distance`. */
TW_INLINE int64_t tw_steps_within(int64_t distance, int64_t step) {
  return distance > 0 ? (uint64_t)(distance + step - 1) / (uint64_t)step : 0;
}

#define tw_between(first, last) (tw_first(last) & ~tw_first(first))

#define tw_gather_between(type, address, first, last) \
  ({ type v_ = {0}; for (int lane = (first); lane < (last); lane++) v_[lane] = *(address); v_; })

TW_INLINE tw_v32 tw_load_between(const uint32_t *p, int64_t first, int64_t last) {
  tw_v32 v;
#if TW_AVX512
  const uint16_t mask = tw_mask(last) & ~tw_mask(first);
  __asm__("vmovups %1, %0%{%2%}%{z%}" : "=v"(v) : "m"(*(const tw_v32 *)p), "Yk"(mask));
#elif TW_AVX2
  const tw_vi mask = tw_between(first, last);
  __asm__("vmaskmovps %1, %2, %0" : "=x"(v) : "m"(*(const tw_v32 *)p), "x"(mask));
#else
  v = tw_gather_between(tw_v32, p + lane, first, last);
#endif
  return v;
}

#define tw_above32(v, last) ((tw_v32)(v) > tw_splat(tw_v32, (uint32_t)(last)))

#define tw_above64(v, last) tw_less_v64(tw_splat(tw_v64, (uint64_t)(last)), (tw_v64)(v))

/* The indices `v`, if the first `n` are from 0 to `last`. Otherwise the task fails. */
#define tw_checked(above, v, last, n, check, extent) ({                                         \
  if (__builtin_expect(tw_any_lane(above(v, last) & tw_first(n)) || (last) < 0, 0))             \
    for (int lane = 0; lane < (n); lane++)                                                      \
      if ((uint64_t)(v)[lane] >= (uint64_t)(extent))                                            \
        return tw_fail(cx, check, 2, (int64_t[]){(v)[lane], extent});                           \
  v; })

#define tw_checked_element(index, check, extent) ({                                              \
  const int64_t index_ = (index);                                                                \
  if (__builtin_expect((uint64_t)index_ >= (uint64_t)(extent), 0))                               \
    return tw_fail(cx, check, 2, (int64_t[]){index_, extent});                                   \
  index_; })
