/* Narrow floats, and floats to integers. Rounding is to nearest, ties to even. */

TW_INLINE tw_vf tw_from_bf16(tw_v16 x) { return (tw_vf)(tw_widen16(x) << 16); }

/* `x` is a value of the narrow type already. */
TW_INLINE tw_v16 tw_to_bf16(tw_vf x) {
#if TW_AVX2 && !TW_AVX512
  tw_v16 narrow;
  __asm__("vextracti128 $1, %1, %0; vpackusdw %0, %x1, %0" : "=&x"(narrow) : "x"((tw_v32)x >> 16));
  return narrow;
#else
  return tw_narrow16((tw_v32)x >> 16);
#endif
}

TW_INLINE tw_vf tw_round_bf16(tw_vf x) {
  tw_v32 bits = (tw_v32)x, rounded = bits + 0x7fff + ((bits >> 16) & 1), quiet = bits | 0x400000;
  return (tw_vf)(tw_select(x == x, rounded, quiet) & 0xffff0000);
}

TW_INLINE tw_vf tw_from_f16(tw_v16 x) {
  tw_vf wide;
#if TW_AVX512 || TW_AVX2
  __asm__("vcvtph2ps %1, %0" : "=v"(wide) : tw_anywhere(x));
#elif TW_NEON
  __asm__("fcvtl %0.4s, %1.4h" : "=w"(wide) : "w"(x));
#else
  tw_v32 bits = tw_widen16(x), size = bits & 0x7fff;
  tw_vf tiny = tw_convert((tw_vi)size, tw_vf) * 0x1p-24f;
  tw_v32 normal = (size << 13) + (112 << 23) + ((tw_v32)(size >= 0x7c00) & (112 << 23));
  wide = (tw_vf)(tw_select(size < 0x400, (tw_v32)tiny, normal) | (bits & 0x8000) << 16);
#endif
  return wide;
}

TW_INLINE tw_v16 tw_to_f16(tw_vf x) {
  tw_v16 narrow;
#if TW_AVX512 || TW_AVX2
  __asm__("vcvtps2ph $0, %1, %0" : "=v"(narrow) : "v"(x));
#elif TW_NEON
  __asm__("fcvtn %0.4h, %1.4s" : "=w"(narrow) : "w"(x));
#else
  tw_v32 size = (tw_v32)x & 0x7fffffff;
  tw_v32 tiny = (tw_v32)((tw_vf)size + 0.5f) - (126 << 23); /* one ulp of 0.5 is 2^-24 */
  tw_v32 normal = (size - (112 << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
  tw_v32 special = 0x7c00 | ((tw_v32)(x != x) & 0x200);
  tw_v32 bits = tw_select(size < (113 << 23), tiny, normal);
  narrow = tw_narrow16(tw_select(size < (143 << 23), bits, special) | ((tw_v32)x >> 16 & 0x8000));
#endif
  return narrow;
}

TW_INLINE tw_vf tw_round_f16(tw_vf x) { return tw_from_f16(tw_to_f16(x)); }

/* `size`, finite and not negative, rounded to `digits` bits after the point. Below `least`, the
 * steps stay those of `least`. */
TW_INLINE tw_vf tw_round_digits(tw_vf size, int digits, float least) {
  tw_v32 binade = (tw_v32)tw_at_least(tw_float(least), size) & 0x7f800000;
  tw_vf large = (tw_vf)(binade + ((23 - digits) << 23));
  return size + large - large;
}

TW_INLINE tw_v16 tw_bytes_to_halves(tw_v8 x) {
  tw_v16 wide;
#if TW_AVX512
  __asm__("vpmovzxbw %1, %0" : "=v"(wide) : "v"(x));
#elif TW_AVX2
  typedef int64_t whole_register __attribute__((vector_size(16)));
  __asm__("vpmovzxbw %1, %0" : "=x"(wide) : "x"((whole_register){(int64_t)x}));
#else
  wide = tw_convert(x, tw_v16);
#endif
  return wide;
}

/* A signed float of a byte or less is an f16 with fewer digits and another bias. */
TW_INLINE tw_vf tw_from_fp8e4m3(tw_v8 x) {
  tw_v16 bits = tw_bytes_to_halves(x);
  bits = (bits << 7) + ((bits & 0x80) << 7);
  tw_v16 is_nan = ((bits & 0x3f80) + 0x80) & 0x4000;
  return tw_from_f16(bits | is_nan) * 0x1p8f;
}

TW_INLINE tw_v8 tw_to_fp8e4m3(tw_vf x) {
  tw_v32 bits = tw_widen16(tw_to_f16(x * 0x1p-8f));
  return tw_narrow8((bits >> 7 & 0x7f) | (bits >> 8 & 0x80) | ((tw_v32)(x != x) & 0x7f));
}

TW_INLINE tw_vf tw_round_fp8e4m3(tw_vf x) {
  return tw_with_sign(tw_round_digits(tw_at_most(tw_float(448), tw_abs(x)), 3, 0x1p-6f), x);
}

TW_INLINE tw_vf tw_from_fp8e5m2(tw_v8 x) { return tw_from_f16(tw_bytes_to_halves(x) << 8); }

TW_INLINE tw_v8 tw_to_fp8e5m2(tw_vf x) { return tw_narrow8(tw_widen16(tw_to_f16(x)) >> 8); }

TW_INLINE tw_vf tw_round_fp8e5m2(tw_vf x) {
  tw_vf size = tw_round_digits(tw_at_most(tw_float(0x1p16f), tw_abs(x)), 2, 0x1p-14f);
  return tw_with_sign(tw_select(size >= 0x1p16f, tw_float(__builtin_inff()), size), x);
}

TW_INLINE tw_vf tw_from_f4e2m1(tw_v8 x) {
  tw_v16 bits = tw_bytes_to_halves(x);
  return tw_from_f16((bits & 7) << 9 | (bits & 8) << 12) * 0x1p14f;
}

TW_INLINE tw_v8 tw_to_f4e2m1(tw_vf x) {
  tw_v32 bits = tw_widen16(tw_to_f16(x * 0x1p-14f));
  return tw_narrow8((bits >> 9 & 7) | (bits >> 12 & 8));
}

TW_INLINE tw_vf tw_round_f4e2m1(tw_vf x) {
  x = tw_at_most(x, tw_float(6));
  return tw_with_sign(tw_round_digits(tw_at_most(tw_float(6), tw_abs(x)), 1, 1.0f), x);
}

/* The top four bits of each lane. */
TW_INLINE tw_vi tw_nibble_u8(tw_v32 x) { return (tw_vi)(x >> 28); }

TW_INLINE tw_vi tw_nibble_i8(tw_v32 x) { return (tw_vi)x >> 28; }

TW_INLINE tw_vf tw_nibble_f4e2m1(tw_v32 x) {
  tw_vf size;
#if TW_AVX512
  const tw_vf values = {0, .5f, 1, 1.5f, 2, 3, 4, 6, -0.f, -.5f, -1, -1.5f, -2, -3, -4, -6};
  __asm__("vpermps %2, %1, %0" : "=v"(size) : "v"(x >> 28), "v"(values));
  return size;
#elif TW_AVX2
  const tw_vf sizes = {0, .5f, 1, 1.5f, 2, 3, 4, 6};
  __asm__("vpermps %2, %1, %0" : "=x"(size) : "x"(x >> 28), "x"(sizes));
#else
  size = (tw_vf)((x >> 6 & 7 << 22) + (126 << 23)); /* it has 0.5 and 0.75 for 0 and 0.5 */
  size = tw_at_most(size, size * 2 - 1);
#endif
  return (tw_vf)((tw_v32)size | (x & 0x80000000));
}

/* An exponent alone: 0 is 2^-127 and 255 is NaN. */
TW_INLINE tw_vf tw_power_of_two(tw_v32 exponent) {
  return (tw_vf)(exponent << 23 | ((tw_v32)((exponent == 0) | (exponent == 255)) & 0x400000));
}

TW_INLINE tw_vf tw_from_f8e8m0(tw_v8 x) { return tw_power_of_two(tw_widen8(x)); }

TW_INLINE tw_v8 tw_to_f8e8m0(tw_vf x) { return tw_narrow8((tw_v32)x >> 23); }

TW_INLINE tw_vf tw_round_f8e8m0(tw_vf x) {
  tw_vi size = (tw_vi)tw_abs(x);
  tw_v32 exponent = (tw_v32)(size + 0x3fffff - (size >= 0x800000)) >> 23;
  return tw_power_of_two(exponent - (exponent >> 8));
}

/* Truncates and saturates to `low` and `high`, which floats hold exactly. NaN gives 0. */
TW_INLINE tw_vi tw_saturate_narrow(tw_vf x, float low, float high) {
  if (low < 0) x = (tw_vf)((tw_vi)x & (x == x));
  return tw_convert(tw_at_most(tw_at_least(x, tw_float(low)), tw_float(high)), tw_vi);
}

/* Truncates and saturates to `low` and `high`, where `above` is `high + 1`. NaN gives 0. */
#define tw_saturate(type, select, x, low, above, high) ({                   \
  tw_vi over_ = x >= tw_float(above);                                       \
  tw_vf inside_ = tw_maximum(x, tw_float(low));                             \
  type whole_ = tw_convert((tw_vf)((tw_vi)inside_ & (x == x) & ~over_), type); \
  select(over_, tw_splat(type, high), whole_); })
