/* Vectors of TW_LANES elements. Floats are held as f32, small integers as i32, and a bool as an
 * i32 of all ones or all zeros. A count `n` says how many lanes exist in memory. */

typedef float tw_vf __attribute__((vector_size(4 * TW_LANES)));

typedef double tw_vd __attribute__((vector_size(8 * TW_LANES)));

typedef int32_t tw_vi __attribute__((vector_size(4 * TW_LANES)));

typedef int64_t tw_vl __attribute__((vector_size(8 * TW_LANES)));

typedef uint8_t tw_v8 __attribute__((vector_size(TW_LANES)));

typedef uint16_t tw_v16 __attribute__((vector_size(2 * TW_LANES)));

typedef uint32_t tw_v32 __attribute__((vector_size(4 * TW_LANES)));

typedef uint64_t tw_v64 __attribute__((vector_size(8 * TW_LANES)));

#define tw_convert __builtin_convertvector

#define tw_splat(type, x) ((x) - (type){0})

#define tw_float(x) tw_splat(tw_vf, (float)(x))

#define tw_each(f, x) TW_EACH_LANE(f, x)

#define tw_lane_number(lane, unused) lane

#define tw_lanes ((tw_vi){tw_each(tw_lane_number, 0)})

#define tw_select(m, a, b) ((__typeof__(a))(((tw_vi)(a) & (m)) | ((tw_vi)(b) & ~(m))))

#define tw_select64(m, a, b) \
  ((__typeof__(a))((tw_vl)(b) ^ (((tw_vl)(a) ^ (tw_vl)(b)) & tw_convert(m, tw_vl))))

#define tw_first(n) (tw_lanes < tw_splat(tw_vi, (int32_t)(n)))

/* `f(lane, x)` names the source of each lane among the lanes of `a`, then of `b`. */
#if defined(__clang__) || __GNUC__ >= 12
#define tw_shuffle(a, b, f, x) __builtin_shufflevector(a, b, tw_each(f, x))
#else
#define tw_shuffle(a, b, f, x) \
  __builtin_shuffle(a, b, (__typeof__((a) < (b))){tw_each(f, x)})
#endif

#define tw_partner(lane, distance) ((lane) ^ (distance))

/* Interleaves half of each group of four lanes; and half of the groups. */
#define tw_zip(lane, half) ((lane) / 4 * 4 + (lane) % 4 / 2 + (half) * 2 + (lane) % 2 * TW_LANES)

#define tw_zip_groups(lane, half) \
  (((lane) / 8 * 4 + (lane) % 4 + (half) * TW_LANES / 2) % TW_LANES + (lane) / 4 % 2 * TW_LANES)

/* Compilers take apart a comparison of vectors wider than a register, so these use arithmetic. */
TW_INLINE tw_vi tw_top_bit(tw_v64 x) { return tw_convert(x >> 32, tw_vi) >> 31; }

TW_INLINE tw_vi tw_less_v64(tw_v64 a, tw_v64 b) { return tw_top_bit((~a & b) | ((~a | b) & (a - b))); }

TW_INLINE tw_vi tw_less_vl(tw_vl a, tw_vl b) {
  return tw_top_bit((tw_v64)((a - b) ^ ((a ^ b) & ((a - b) ^ a))));
}

TW_INLINE tw_vi tw_nonzero64(tw_v64 x) { return tw_top_bit(x | -x); }

/* With AVX2, a part of a vector moves in words and their pieces. A vector that is put together in
 * memory waits for those stores, and AMD's processors take twenty cycles for a masked store. */
typedef uint64_t tw_two_words __attribute__((vector_size(16)));

/* The first `bytes` of a word, which may be none or more than it has. */
TW_INLINE uint64_t tw_load_word(const void *p, int64_t bytes) {
  const uint8_t *from = p;
  uint64_t word = 0;
  uint32_t four;
  uint16_t two;
  if (bytes >= 8) return __builtin_memcpy(&word, p, 8), word;
  if (bytes <= 0) return 0;
  if (bytes & 1) word = from[bytes - 1];
  if (bytes & 2) __builtin_memcpy(&two, from + (bytes & 4), 2), word = word << 16 | two;
  if (bytes & 4) __builtin_memcpy(&four, from, 4), word = word << 32 | four;
  return word;
}

/* Fewer than 16 bytes. */
TW_INLINE void tw_store_bytes(void *p, tw_two_words v, int64_t bytes) {
  uint8_t *to = p;
  uint64_t word = v[0];
  if (bytes <= 0) return;
  if (bytes & 8) __builtin_memcpy(to, &word, 8), word = v[1], to += 8;
  if (bytes & 4) __builtin_memcpy(to, &(uint32_t){word}, 4), word >>= 32, to += 4;
  if (bytes & 2) __builtin_memcpy(to, &(uint16_t){word}, 2), word >>= 16, to += 2;
  if (bytes & 1) *to = word;
}

TW_INLINE tw_v8 tw_load8(const void *p, int64_t n) {
  tw_v8 v = {0};
  if (n >= TW_LANES) __builtin_memcpy(&v, p, sizeof v);
#if TW_AVX512
  else __asm__("vmovdqu8 %1, %0%{%2%}%{z%}" : "=v"(v) : "m"(*(const tw_v8 *)p), "Yk"(tw_mask(n)));
#elif TW_AVX2
  else v = (tw_v8)tw_load_word(p, n);
#else
  else for (int lane = 0; lane < n; lane++) v[lane] = ((const uint8_t *)p)[lane];
#endif
  return v;
}

TW_INLINE tw_v16 tw_load16(const void *p, int64_t n) {
  tw_v16 v = {0};
  if (n >= TW_LANES) __builtin_memcpy(&v, p, sizeof v);
#if TW_AVX512
  else __asm__("vmovdqu16 %1, %0%{%2%}%{z%}" : "=v"(v) : "m"(*(const tw_v16 *)p), "Yk"(tw_mask(n)));
#elif TW_AVX2
  else v = (tw_v16)(tw_two_words){tw_load_word(p, 2 * n), tw_load_word((const char *)p + 8, 2 * n - 8)};
#else
  else for (int lane = 0; lane < n; lane++) v[lane] = ((const uint16_t *)p)[lane];
#endif
  return v;
}

/* A vector at any address. Whole ones go by macros, which compile faster than inlined functions. */
typedef uint32_t tw_loose32 __attribute__((vector_size(4 * TW_LANES), aligned(1)));

TW_INLINE tw_v32 tw_load32_part(const void *p, int64_t n) {
  tw_v32 v = {0};
#if TW_AVX512
  __asm__("vmovups %1, %0%{%2%}%{z%}" : "=v"(v) : "m"(*(const tw_v32 *)p), "Yk"(tw_mask(n)));
#elif TW_AVX2
  __asm__("vmaskmovps %1, %2, %0" : "=x"(v) : "m"(*(const tw_v32 *)p), "x"(tw_first(n)));
#else
  for (int lane = 0; lane < n; lane++) v[lane] = ((const uint32_t *)p)[lane];
#endif
  return v;
}

#define tw_load32(p, n) ((n) >= TW_LANES ? (tw_v32)*(const tw_loose32 *)(p) : tw_load32_part(p, n))

#define tw_even(lane, unused) (2 * (lane) + (2 * (lane) >= TW_LANES))

/* Every other element. The second load stops at the last one that is wanted. */
TW_INLINE tw_v32 tw_load_even(const uint32_t *p) {
  return tw_shuffle(tw_load32(p, TW_LANES), tw_load32(p + TW_LANES - 1, TW_LANES), tw_even, 0);
}

#define tw_repeated(lane, times) ((lane) / (times))

/* Each element `times` times. A few narrow ones are one scalar load, which needs no mask. */
#define tw_load_repeated(type, p, times, n) ({                                \
  const int64_t count_ = ((n) + (times) - 1) / (times);                       \
  type v_ = {0};                                                              \
  if (sizeof v_[0] == 4) v_ = tw_convert(tw_load32(p, count_), type);         \
  else __builtin_memcpy(&v_, p, count_ * sizeof v_[0]);                       \
  tw_shuffle(v_, v_, tw_repeated, times); })

TW_INLINE tw_v64 tw_load64(const void *p, int64_t n) {
  tw_v64 v = {0};
  if (n >= TW_LANES) __builtin_memcpy(&v, p, sizeof v);
  else for (int lane = 0; lane < n; lane++) v[lane] = ((const uint64_t *)p)[lane];
  return v;
}

TW_INLINE void tw_store8(void *p, tw_v8 v, int64_t n) {
  if (n >= TW_LANES) __builtin_memcpy(p, &v, sizeof v);
#if TW_AVX512
  else __asm__("vmovdqu8 %1, %0%{%2%}" : "+m"(*(tw_v8 *)p) : "v"(v), "Yk"(tw_mask(n)));
#elif TW_AVX2
  else tw_store_bytes(p, (tw_two_words){(uint64_t)v}, n);
#else
  else for (int lane = 0; lane < n; lane++) ((uint8_t *)p)[lane] = v[lane];
#endif
}

TW_INLINE void tw_store16(void *p, tw_v16 v, int64_t n) {
  if (n >= TW_LANES) __builtin_memcpy(p, &v, sizeof v);
#if TW_AVX512
  else __asm__("vmovdqu16 %1, %0%{%2%}" : "+m"(*(tw_v16 *)p) : "v"(v), "Yk"(tw_mask(n)));
#elif TW_AVX2
  else tw_store_bytes(p, (tw_two_words)v, 2 * n);
#else
  else for (int lane = 0; lane < n; lane++) ((uint16_t *)p)[lane] = v[lane];
#endif
}

TW_INLINE void tw_store32_part(void *p, tw_v32 v, int64_t n) {
#if TW_AVX512
  __asm__("vmovups %1, %0%{%2%}" : "+m"(*(tw_v32 *)p) : "v"(v), "Yk"(tw_mask(n)));
#elif TW_AVX2
  typedef uint32_t half __attribute__((vector_size(16)));
  half rest = {v[0], v[1], v[2], v[3]};
  if (n >= 4) {
    __builtin_memcpy(p, &rest, 16);
    rest = (half){v[4], v[5], v[6], v[7]}, p = (char *)p + 16, n -= 4;
  }
  tw_store_bytes(p, (tw_two_words)rest, 4 * n);
#else
  for (int lane = 0; lane < n; lane++) ((uint32_t *)p)[lane] = v[lane];
#endif
}

#define tw_store32(p, v, n) \
  ((n) >= TW_LANES ? (void)(*(tw_loose32 *)(p) = (v)) : tw_store32_part(p, v, n))

TW_INLINE void tw_store64(void *p, tw_v64 v, int64_t n) {
  if (n >= TW_LANES) __builtin_memcpy(p, &v, sizeof v);
  else for (int lane = 0; lane < n; lane++) ((uint64_t *)p)[lane] = v[lane];
}

TW_INLINE void tw_copy(void *to, const void *from, int64_t bytes) {
  int64_t at = 0;
  for (; at + 64 <= bytes; at += 64) {
    __builtin_prefetch((char *)to + at + 1024, 1);
    TW_UNROLL for (int part = 0; part < 64; part += sizeof(tw_v32))
      *(tw_loose32 *)((char *)to + at + part) = tw_load32((const char *)from + at + part, TW_LANES);
  }
  if (at < bytes) __builtin_memcpy((char *)to + at, (const char *)from + at, bytes - at);
}

/* A store that neither fetches its line nor keeps it. `tw_end_streams` must follow. */
TW_INLINE void tw_stream(void *p, tw_v32 v, int streams) {
#if TW_AVX512 || TW_AVX2
  if (streams && (uintptr_t)p % sizeof v == 0)
    __asm__("vmovntps %1, %0" : "=m"(*(tw_v32 *)p) : "v"(v));
  else
#endif
    tw_store32(p, v, TW_LANES);
}

TW_INLINE void tw_end_streams(int streams) {
#if TW_AVX512 || TW_AVX2
  if (streams) __asm__ volatile("sfence" ::: "memory");
#endif
}

#define tw_mask(n) ((uint16_t)((1u << (n)) - 1))

/* Lanes that are not adjacent in memory. `address` may use `lane`. */
#define tw_gather(type, address, n) \
  ({ type v_ = {0}; for (int lane = 0; lane < (n); lane++) v_[lane] = *(address); v_; })

/* Unrolled, the lanes meet in registers. Through memory, the load would wait for the stores. */
#define tw_gather_whole(type, address, n) \
  ({ type v_ = {0}; TW_UNROLL for (int lane = 0; lane < (n); lane++) v_[lane] = *(address); v_; })

/* Whether a vector's worth of integers count up by one. */
#define tw_is_run(p) ({                                                                         \
  typedef __typeof__(*(p)) part_ __attribute__((vector_size(sizeof(tw_v32))));                  \
  part_ odd_ = {0}, own_, ramp_;                                                                \
  TW_UNROLL for (int at_ = 0; at_ < TW_LANES; at_ += sizeof own_ / sizeof *(p)) {               \
    TW_UNROLL for (int k_ = 0; k_ < (int)(sizeof own_ / sizeof *(p)); k_++) ramp_[k_] = at_ + k_; \
    __builtin_memcpy(&own_, (p) + at_, sizeof own_);                                            \
    odd_ |= (own_ - ramp_) ^ *(p);                                                              \
  }                                                                                             \
  !tw_any_lane((tw_vi)odd_ != 0); })

/* A gather that is one load where its `indices` count up. The ends have their checks. */
#define tw_gather_runs(type, load, address, indices) ({                                         \
  const __auto_type first_ = ({ const int lane = 0; address; });                                \
  ({ const int lane = TW_LANES - 1; address; }) - first_ == TW_LANES - 1 && tw_is_run(indices)  \
    ? (type)load(first_, TW_LANES) : tw_gather_whole(type, address, TW_LANES); })

#define tw_scatter(address, v, n) for (int lane = 0; lane < (n); lane++) *(address) = (v)[lane]

#define tw_scatter_whole(address, v, n) TW_UNROLL tw_scatter(address, v, n)

#define tw_spaced(lane, step) (lane < n_ ? p_[lane * (int64_t)(step)] : 0)

/* A constant number of elements that lie `step` apart. */
#define tw_load_spaced(type, p, step, n) \
  ({ enum { n_ = n }; const __auto_type p_ = p; (type){tw_each(tw_spaced, step)}; })

#define tw_mirrored(lane, unused) (TW_LANES - 1 - (lane))

#define tw_reversed(x) ({ const __auto_type x_ = x; tw_shuffle(x_, x_, tw_mirrored, 0); })

/* An operand that may stay in memory. Clang would always put it there. */
#if defined(__clang__)
#define tw_anywhere "v"
#else
#define tw_anywhere "vm"
#endif

TW_INLINE tw_v32 tw_widen16(tw_v16 x) {
#if TW_AVX512 || TW_AVX2
  tw_v32 wide;
  __asm__("vpmovzxwd %1, %0" : "=v"(wide) : tw_anywhere(x));
  return wide;
#else
  return tw_convert(x, tw_v32);
#endif
}

TW_INLINE tw_v16 tw_narrow16(tw_v32 x) { return tw_convert(x, tw_v16); }

/* Compilers widen bytes in several steps, where one instruction does it. */
#if TW_AVX512
#define tw_from_bytes(instruction, x) \
  ({ tw_v32 wide_; __asm__(instruction " %1, %0" : "=v"(wide_) : "vm"(x)); wide_; })
#else
#define tw_from_bytes(instruction, x) \
  ({ tw_v32 wide_; double raw_; __builtin_memcpy(&raw_, &(x), 8); \
     __asm__(instruction " %1, %0" : "=x"(wide_) : "xm"(raw_)); wide_; })
#endif

TW_INLINE tw_v32 tw_widen8(tw_v8 x) {
#if TW_AVX512 || TW_AVX2
  return tw_from_bytes("vpmovzxbd", x);
#else
  return tw_widen16(tw_convert(x, tw_v16));
#endif
}

TW_INLINE tw_vi tw_extend8(tw_v8 x) {
#if TW_AVX512 || TW_AVX2
  return (tw_vi)tw_from_bytes("vpmovsxbd", x);
#else
  typedef int8_t bytes __attribute__((vector_size(TW_LANES)));
  return tw_convert((bytes)x, tw_vi);
#endif
}

TW_INLINE tw_v8 tw_narrow8(tw_v32 x) { return tw_convert(tw_narrow16(x), tw_v8); }

/* Turns TW_LANES rows into as many columns. Shuffles within four lanes are the cheap ones. */
TW_INLINE void tw_transpose(tw_vf rows[TW_LANES]) {
  tw_vf zipped[TW_LANES];
  TW_UNROLL for (int round = 0; round < 2; round++) {
    TW_UNROLL for (int at = 0; at < TW_LANES; at += 2) {
      const int from = at / 4 * 4 + at % 4 / 2;
      zipped[at] = tw_shuffle(rows[from], rows[from + 2], tw_zip, 0);
      zipped[at + 1] = tw_shuffle(rows[from], rows[from + 2], tw_zip, 1);
    }
    TW_UNROLL for (int at = 0; at < TW_LANES; at++) rows[at] = zipped[at];
  }
  TW_UNROLL for (int round = 4; round < TW_LANES; round *= 2) {
    TW_UNROLL for (int at = 0; at < TW_LANES / 2; at++) {
      const int to = at / 4 * 8 + at % 4;
      zipped[to] = tw_shuffle(rows[at], rows[at + TW_LANES / 2], tw_zip_groups, 0);
      zipped[to + 4] = tw_shuffle(rows[at], rows[at + TW_LANES / 2], tw_zip_groups, 1);
    }
    TW_UNROLL for (int at = 0; at < TW_LANES; at++) rows[at] = zipped[at];
  }
}

TW_INLINE void tw_store_turned(void *to, int64_t pitch, tw_vf rows[TW_LANES]) {
  tw_transpose(rows);
  TW_UNROLL for (int at = 0; at < TW_LANES; at++) *(tw_vf *)((float *)to + at * pitch) = rows[at];
}

#define tw_own_lane(lane, distance) ((lane) + ((lane) & (distance) ? TW_LANES : 0))

#define tw_other_lane(lane, distance) (tw_own_lane(lane, distance) ^ (distance))

#define tw_add_pairs(rows, distance)                                              \
  TW_UNROLL for (int at_ = 0; at_ < (distance); at_++)                            \
    rows[at_] = tw_shuffle(rows[at_], rows[at_ + (distance)], tw_own_lane, distance) + \
                tw_shuffle(rows[at_], rows[at_ + (distance)], tw_other_lane, distance);

/* A vector whose lane i is the sum of the lanes of `rows[i]`. */
#define tw_sum_each(rows) ({                                                  \
  __typeof__(*(rows)) r_[TW_LANES];                                           \
  TW_UNROLL for (int at_ = 0; at_ < TW_LANES; at_++) r_[at_] = (rows)[at_];   \
  tw_add_pairs(r_, TW_LANES / 2) tw_add_pairs(r_, TW_LANES / 4)               \
  tw_add_pairs(r_, TW_LANES / 8) tw_add_pairs(r_, TW_LANES / 16)              \
  r_[0]; })

#define tw_earlier_lane(lane, distance) ((lane) < (distance) ? (lane) : (lane) - (distance))

#define tw_last_lane(lane, unused) (TW_LANES - 1)

/* A bit for each lane of a bool. */
TW_INLINE uint64_t tw_lane_bits(tw_vi x) {
#if TW_AVX512
  uint16_t bits;
  __asm__("vpmovd2m %1, %0" : "=k"(bits) : "v"(x));
#elif TW_AVX2
  uint32_t bits;
  __asm__("vmovmskps %1, %0" : "=r"(bits) : "x"(x));
#else
  uint32_t bits = 0;
  TW_UNROLL for (int lane = 0; lane < TW_LANES; lane++) bits |= x[lane] & 1 << lane;
#endif
  return bits;
}

/* Integers in the order of the floats, with both zeros equal and every NaN on top. */
TW_INLINE tw_vi tw_float_key(tw_vf x) {
  const tw_vi size = (tw_vi)x & INT32_MAX, sign = (tw_vi)x >> 31;
  return tw_select(size > 0x7f800000, tw_splat(tw_vi, INT32_MAX), (size ^ sign) - sign);
}
