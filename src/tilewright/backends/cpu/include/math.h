/* Float functions, within a few units in the last place. Each polynomial is a minimax fit of the
 * relative error over the stated range. */

/* Stops a product from being fused into a sum, where two uses must see one rounding of it. */
TW_INLINE tw_vf tw_keep(tw_vf x) {
#if TW_AVX512 || TW_AVX2
  __asm__("" : "+v"(x));
#elif TW_NEON
  __asm__("" : "+w"(x));
#else
  __asm__("" : "+m"(x));
#endif
  return x;
}

/* The larger of the two; `b` if either is NaN. */
TW_INLINE tw_vf tw_at_least(tw_vf a, tw_vf b) {
#if TW_AVX512 || TW_AVX2
  __asm__("vmaxps %2, %1, %0" : "=v"(b) : "v"(a), "v"(b));
  return b;
#else
  return tw_select(a > b, a, b);
#endif
}

TW_INLINE tw_vf tw_at_most(tw_vf a, tw_vf b) {
#if TW_AVX512 || TW_AVX2
  __asm__("vminps %2, %1, %0" : "=v"(b) : "v"(a), "v"(b));
  return b;
#else
  return tw_select(a < b, a, b);
#endif
}

/* NaN if either is. `a` is the one to pass an accumulator in. */
TW_INLINE tw_vf tw_maximum(tw_vf a, tw_vf b) {
#if TW_NEON
  __asm__("fmax %0.4s, %1.4s, %2.4s" : "=w"(a) : "w"(a), "w"(b));
  return a;
#else
  return (tw_vf)((tw_vi)tw_at_least(b, a) | (b != b));
#endif
}

TW_INLINE tw_vf tw_minimum(tw_vf a, tw_vf b) {
#if TW_NEON
  __asm__("fmin %0.4s, %1.4s, %2.4s" : "=w"(a) : "w"(a), "w"(b));
  return a;
#else
  return (tw_vf)((tw_vi)tw_at_most(b, a) | (b != b));
#endif
}

/* The larger 64-bit integers, where `flip` is the top bit if they are unsigned. It compares by the
 * sign of the difference, corrected for overflow: compilers take apart a comparison of a vector
 * that is wider than a register, and GCC 12 crashes on one that is cut in halves. */
TW_INLINE tw_vl tw_maximum64(tw_vl a, tw_vl b, int64_t flip) {
  const tw_v64 x = (tw_v64)(a ^ flip), y = (tw_v64)(b ^ flip), gap = x - y;
  const tw_vl is_less = -(tw_vl)((gap ^ ((x ^ y) & (gap ^ x))) >> 63);
  return a ^ ((a ^ b) & is_less);
}

TW_INLINE tw_vl tw_minimum64(tw_vl a, tw_vl b, int64_t flip) { return tw_maximum64(a, b, ~flip); }

TW_INLINE tw_vf tw_abs(tw_vf x) { return (tw_vf)((tw_v32)x & 0x7fffffff); }

TW_INLINE tw_vf tw_with_sign(tw_vf size, tw_vf x) {
  return (tw_vf)((tw_v32)tw_abs(size) | ((tw_v32)x & 0x80000000));
}

TW_INLINE tw_vf tw_relu(tw_vf x) { return tw_at_least(tw_float(0), x); }

TW_INLINE tw_vf tw_sqrt(tw_vf x) {
#if TW_AVX512 || TW_AVX2
  __asm__("vsqrtps %1, %0" : "=v"(x) : "v"(x));
#elif TW_NEON
  __asm__("fsqrt %0.4s, %1.4s" : "=w"(x) : "w"(x));
#else
  for (int lane = 0; lane < TW_LANES; lane++) x[lane] = __builtin_sqrtf(x[lane]);
#endif
  return x;
}

TW_INLINE tw_vf tw_rsqrt(tw_vf x) { return 1.0f / tw_sqrt(x); }

TW_INLINE tw_vf tw_round(tw_vf x) {
#if TW_AVX512
  __asm__("vrndscaleps $8, %1, %0" : "=v"(x) : "v"(x));
#elif TW_AVX2
  __asm__("vroundps $8, %1, %0" : "=x"(x) : "x"(x));
#elif TW_NEON
  __asm__("frintn %0.4s, %1.4s" : "=w"(x) : "w"(x));
#else
  tw_vf size = tw_abs(x), whole = size + 0x1p23f - 0x1p23f;
  x = tw_with_sign(tw_select(size < 0x1p23f, whole, size), x);
#endif
  return x;
}

TW_INLINE tw_vf tw_floor(tw_vf x) {
  tw_vf near = tw_round(x);
  return tw_with_sign(near + tw_convert(near > tw_keep(x), tw_vf), x);
}

TW_INLINE tw_vf tw_ceil(tw_vf x) { return -tw_floor(-x); }

TW_INLINE tw_vf tw_trunc(tw_vf x) { return tw_with_sign(tw_floor(tw_abs(x)), x); }

TW_INLINE tw_vf tw_sign(tw_vf x) {
  return tw_select(x == x, tw_convert((x < 0.0f) - (x > 0.0f), tw_vf), x);
}

/* exp(r) - 1, for |r| <= log(2) / 2. */
TW_INLINE tw_vf tw_expm1_near_zero(tw_vf r) {
  tw_vf p = (0.00138825178f * r + 0.00836653821f) * r + 0.0416672006f;
  return ((p * r + 0.166665435f) * r + 0.49999997f) * (r * r) + r;
}

/* s exp(r), for such an r and a power of two s. */
TW_INLINE tw_vf tw_exp_near_zero(tw_vf r, float s) {
  const tw_vf p = (s * 0.00138825178f * r + s * 0.00836653821f) * r + s * 0.0416672006f;
  return (((p * r + s * 0.166665435f) * r + s * 0.49999997f) * r + s) * r + s;
}

/* 2^(f - 24), for |f| <= 1/2. */
TW_INLINE tw_vf tw_exp2_near_zero(tw_vf f) {
  const float s = 0x1p-24f;
  const tw_vf p = (s * 0.000153533751f * f + s * 0.00133988785f) * f + s * 0.00961843692f;
  return (((p * f + s * 0.0555033237f) * f + s * 0.240226477f) * f + s * 0.693147182f) * f + s;
}

/* Adding this rounds a float to a whole n, and leaves n + 151 in its low bits. As an exponent field,
 * those make 2^(n + 24) for n from -150 to 103, and 0 for -151: processors are slow to underflow. */
#define tw_rounder (0x1.8p23f + 151)

/* x 2^(n + 24) for n from -151 to 129, given as n + tw_rounder. */
TW_INLINE tw_vf tw_scale(tw_vf x, tw_vf rounded) {
#if TW_AVX512
  const tw_vf n = rounded - (tw_rounder - 24);
  x = (tw_vf)((tw_vi)x & ~(n < -126.0f));
  __asm__("vscalefps %2, %1, %0" : "=v"(x) : "v"(x), "v"(n));
  return x;
#else
  const tw_vi excess = (rounded > tw_rounder + 103) & 32 << 23;
  return (tw_vf)((tw_vi)x + excess) * (tw_vf)(((tw_vi)rounded << 23) - excess);
#endif
}

/* 2^(x + shift), where that exponent is known to be from -151 to 103. */
TW_INLINE tw_vf tw_exp2_bounded(tw_vf x, int shift) {
  const tw_vf rounded = x + (tw_rounder + shift);
  return tw_exp2_near_zero(x - (rounded - (tw_rounder + shift))) * (tw_vf)((tw_vi)rounded << 23);
}

TW_INLINE tw_vf tw_exp2_nonpositive(tw_vf x) { return tw_exp2_bounded(tw_at_least(tw_float(-151), x), 0); }

/* Splits x into n log(2) + r, and gives n + tw_rounder. */
TW_INLINE tw_vf tw_reduce_by_log2(tw_vf x, tw_vf *rounded) {
  const tw_vf n = (*rounded = x * 1.44269504f + tw_rounder) - tw_rounder;
  return x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f;
}

TW_INLINE tw_vf tw_exp(tw_vf x) {
  tw_vf n, r = tw_reduce_by_log2(tw_at_most(tw_float(89), tw_at_least(tw_float(-104.5f), x)), &n);
  return tw_scale(tw_exp_near_zero(r, 0x1p-24f), n);
}

TW_INLINE tw_vf tw_exp2(tw_vf x) {
  x = tw_at_most(tw_float(129), tw_at_least(tw_float(-151), x));
  tw_vf n = x + tw_rounder;
  return tw_scale(tw_exp2_near_zero(x - (n - tw_rounder)), n);
}

/* Half of the power of two is applied last, so that 2^128 is never formed. */
TW_INLINE tw_vf tw_expm1(tw_vf x) {
  tw_vf n, r = tw_reduce_by_log2(tw_at_most(tw_float(89), tw_at_least(tw_float(-20), x)), &n);
  tw_vf half = (tw_vf)(((tw_vi)n - 25) << 23);
  tw_vf grown = 2.0f * (half * tw_expm1_near_zero(r) + (half - 0.5f));
  return tw_select(tw_abs(x) < 0x1p-25f, x, grown);
}

/* log(1 + f) for f from -1/2 to 1, as 2 atanh(f / (2 + f)). */
TW_INLINE tw_vf tw_log1p_near_zero(tw_vf f) {
  tw_vf s = f / (2.0f + f), z = s * s;
  tw_vf p = ((0.280244589f * z + 0.279991418f) * z + 0.400216997f) * z + 0.666664124f;
  return f - s * (f - p * z);
}

/* The logarithm of x's significand, taken from sqrt(1/2) to sqrt(2), and its exponent. */
TW_INLINE tw_vf tw_log_parts(tw_vf x, tw_vf *exponent) {
  tw_vi tiny = x < 0x1p-126f;
  tw_vf scaled = x * tw_select(tiny, tw_float(0x1p24f), tw_float(1));
  tw_vi power = ((tw_vi)scaled - 0x3f3504f3) >> 23;
  tw_vf special = tw_select(x == 0.0f, tw_float(-__builtin_inff()), (tw_vf)((tw_vi)x | (x < 0.0f)));
  tw_vf usual = tw_convert(power - (tiny & 24), tw_vf);
  *exponent = tw_select((x > 0.0f) & (x < __builtin_inff()), usual, special);
  return tw_log1p_near_zero((tw_vf)((tw_vi)scaled - (power << 23)) - 1.0f);
}

TW_INLINE tw_vf tw_log(tw_vf x) {
  tw_vf exponent, rest = tw_log_parts(x, &exponent);
  return exponent * 0x1.62e4p-1f + (exponent * 0x1.7f7d1cp-20f + rest);
}

TW_INLINE tw_vf tw_log2(tw_vf x) {
  tw_vf exponent, rest = tw_log_parts(x, &exponent);
  return rest * 1.44269504f + exponent;
}

/* The second term puts back what rounding 1 + x lost. */
TW_INLINE tw_vf tw_log1p(tw_vf x) {
  x = tw_keep(x);
  tw_vf sum = 1.0f + x, lost = (x - (sum - 1.0f)) / sum;
  return tw_with_sign(tw_log(sum) + tw_select(lost == lost, lost, tw_float(0)), x);
}

/* log2(x) for a finite x > 0, to 33 bits. */
TW_INLINE tw_vd tw_log2_wide(tw_vf x) {
  tw_vi tiny = x < 0x1p-126f;
  tw_vf scaled = x * tw_select(tiny, tw_float(0x1p24f), tw_float(1));
  tw_vi power = ((tw_vi)scaled - 0x3f3504f3) >> 23;
  tw_vd m = tw_convert((tw_vf)((tw_vi)scaled - (power << 23)), tw_vd);
  tw_vd s = (m - 1.0) / (m + 1.0), z = s * s;
  tw_vd p = ((((z * (1.0 / 11) + 1.0 / 9) * z + 1.0 / 7) * z + 1.0 / 5) * z + 1.0 / 3) * z + 1.0;
  return s * p * 2.8853900817779268 + tw_convert(tw_convert(power - (tiny & 24), tw_vf), tw_vd);
}

/* As C's powf. For a base of 0 or infinity, only the sign of the exponent counts. */
TW_INLINE tw_vf tw_pow(tw_vf x, tw_vf y) {
  tw_vf size = tw_abs(x), inf = tw_float(__builtin_inff());
  tw_vi is_extreme = (size == 0.0f) | (size == inf);
  tw_vd exponent = tw_log2_wide(size) * tw_convert(tw_select(is_extreme, y * inf, y), tw_vd);
  tw_vf near = tw_convert(exponent, tw_vf);
  tw_vf n = tw_at_most(tw_float(129), tw_at_least(tw_float(-151), near)) + 0x1.8p23f - 0x1.8p23f;
  tw_vf r = tw_convert(exponent - tw_convert(n, tw_vd), tw_vf);
  r = tw_at_most(tw_float(0.5f), tw_at_least(tw_float(-0.5f), r));
  tw_vf result = tw_scale(tw_exp2_near_zero(r), n + tw_rounder);
  tw_vi is_whole = tw_round(y) == y, is_odd = is_whole & (tw_round(y * 0.5f) != y * 0.5f);
  tw_vi is_nan = (x != x) | (y != y) | ((x < 0.0f) & ~is_extreme & ~is_whole);
  result = (tw_vf)((tw_vi)result | ((tw_vi)x & is_odd & INT32_MIN) | is_nan);
  return tw_select((y == 0.0f) | (x == 1.0f) | ((size == 1.0f) & (tw_abs(y) == inf)), tw_float(1), result);
}

TW_INLINE int tw_any_lane(tw_vi mask) {
  int any = 0;
#if TW_AVX2
  __asm__("vmovmskps %1, %0" : "=r"(any) : "x"(mask));
#else
  for (int lane = 0; lane < TW_LANES; lane++) any |= mask[lane];
#endif
  return any;
}

/* The number of quarter turns nearest to an x of 2^24 or more, and the angle left over. Only 128
 * digits of 2 / pi matter: those before them add whole turns. */
static float tw_far_turns(float x, int32_t *turns) {
  static const uint64_t digits[] = {
    0, 0xa2f9836e4e441529, 0xfc2757d1f534ddc0, 0xdb6295993c439041, 0xfe5163abdebbc561};
  uint32_t bits;
  __builtin_memcpy(&bits, &x, sizeof bits);
  const int skipped = (bits >> 23) - 152 + 64, word = skipped / 64, shift = skipped % 64;
  unsigned __int128 window = ((unsigned __int128)digits[word] << 64 | digits[word + 1]) << shift;
  window |= digits[word + 2] >> 1 >> (63 - shift);
  const uint64_t turn = window * ((bits & 0x7fffff) | 0x800000) >> 64;
  *turns = (turn + (1ULL << 61)) >> 62;
  return (int64_t)(turn << 2) * 0x1.921fb54442d18p-64 + (x - x);
}

/* sin(|x| + quarters * pi / 2). The first two parts of pi / 2 give exact products. */
TW_INLINE tw_vf tw_sine(tw_vf x, int quarters) {
  tw_vf size = tw_abs(x);
  tw_vd wide = tw_convert(size, tw_vd), n = wide * 0.63661977236758134 + 0x1.8p52 - 0x1.8p52;
  wide = wide - n * 0x1.921fb6p0 + n * 0x1.777a5cp-25 + n * 0x1.ee59d9cceba4p-50;
  tw_vf r = tw_convert(wide, tw_vf);
  tw_vi turns = (tw_vi)(tw_convert(n - (n * 0.25 + 0x1.8p52 - 0x1.8p52) * 4.0, tw_vf) + 0x1.8p23f);
  if (__builtin_expect(tw_any_lane(size >= 0x1p24f), 0))
    for (int lane = 0; lane < TW_LANES; lane++) {
      int32_t far;
      if (size[lane] >= 0x1p24f) r[lane] = tw_far_turns(size[lane], &far), turns[lane] = far;
    }
  turns += quarters;
  tw_vf z = r * r;
  tw_vf sine = ((-0.000195069646f * z + 0.00833209697f) * z - 0.166666538f) * (z * r) + r;
  tw_vf p = (2.44225921e-05f * z - 0.00138872198f) * z + 0.0416666418f;
  tw_vf cosine = (p * z - 0.5f) * z + 1.0f;
  return (tw_vf)((tw_vi)tw_select((turns & 1) != 0, cosine, sine) ^ (turns & 2) << 30);
}

TW_INLINE tw_vf tw_sin(tw_vf x) { return (tw_vf)((tw_vi)tw_sine(x, 0) ^ ((tw_vi)x & INT32_MIN)); }

TW_INLINE tw_vf tw_cos(tw_vf x) { return tw_sine(x, 1); }

/* 1 + exp(-x). No exponential under 2^-29 counts in that sum, so one exponent field holds half of
 * every power of two that does. */
TW_INLINE tw_vf tw_one_plus_decay(tw_vf x) {
  x = tw_at_most(tw_float(20), tw_at_least(tw_float(-89), x));
  const tw_vf rounded = x * -1.44269504f + (tw_rounder - 25), n = rounded - (tw_rounder - 25);
  const tw_vf r = n * -0x1.62e4p-1f - x - n * 0x1.7f7d1cp-20f;
  return tw_exp_near_zero(r, 2) * (tw_vf)((tw_vi)rounded << 23) + 1.0f;
}

TW_INLINE tw_vf tw_sigmoid(tw_vf x) { return 1.0f / tw_one_plus_decay(x); }

TW_INLINE tw_vf tw_silu(tw_vf x) { return x / tw_one_plus_decay(x); }

TW_INLINE tw_vf tw_softplus(tw_vf x) { return tw_relu(x) + tw_log1p_near_zero(tw_exp(-tw_abs(x))); }

TW_INLINE tw_vf tw_tanh(tw_vf x) {
  tw_vf n, r = tw_reduce_by_log2(2.0f * tw_at_most(tw_float(10), tw_abs(x)), &n);
  tw_vf power = (tw_vf)(((tw_vi)n - 24) << 23);
  tw_vf grown = power * tw_expm1_near_zero(r) + (power - 1.0f);
  return tw_with_sign(grown / (grown + 2.0f), x);
}

TW_INLINE tw_vf tw_gelu_tanh(tw_vf x) {
  return x / tw_one_plus_decay(x * (0.0713548163f * (x * x) + 1.59576912f));
}

/* Beyond 3/4, the polynomial is a fit of log2(erfc) for the least absolute error. */
TW_INLINE tw_vf tw_erf(tw_vf x) {
  const tw_vf size = tw_at_most(tw_float(4.2f), tw_abs(x)), z = size * size;
  tw_vf q = 0.0329040438f - 0.00460831961f * size + 0.000305659516f * z;
  q = ((q * z - 0.151612282f * size - 0.917433321f) * size - 1.62793016f) * size - 4.23092933e-05f;
  tw_vf p = ((-0.000674951356f * z + 0.00511434581f) * z - 0.0268346239f) * z + 0.112833768f;
  tw_vf near = ((p * z - 0.3761262f) * z + 1.12837911f) * size;
  return tw_with_sign(tw_select(size < 0.75f, near, 1.0f - tw_exp2_bounded(q, 0)), x);
}

/* The polynomial is log2 of twice the normal distribution's tail. Its error is relative up to 2, and
 * absolute from there. At the limit, the tail is 0. */
TW_INLINE tw_vf tw_gelu_erf(tw_vf x) {
  const tw_vf limit = tw_float(11.559f), size = tw_abs(tw_at_most(limit, x));
  const tw_vf s = tw_at_most(limit, size), z = s * s;
  const tw_vf high = -9.50601097e-05f + 1.97956451e-05f * s - 1.1651739e-06f * z;
  const tw_vf middle = 0.00733905984f - 0.000352596253f * s + high * z;
  const tw_vf low = -0.459150106f - 0.0526814684f * s + middle * z;
  const tw_vf tail = tw_exp2_bounded((low * s - 1.15111125f) * s, -1);
  return tw_relu(x) - size * tail;
}

/* Processors divide integers one at a time. */
#define tw_by_lane(f, a, b) ({                                                   \
  __typeof__((a) + 0) v_ = a;                                                    \
  for (int lane = 0; lane < TW_LANES; lane++) v_[lane] = f(v_[lane], (b)[lane]); \
  v_; })

/* In f64, a quotient below 2^24 has the right whole part, whose product is exact. */
TW_INLINE tw_vf tw_fmod(tw_vf x, tw_vf y) {
  const tw_vf size = tw_abs(x), by = tw_abs(y);
  if (tw_any_lane(~((size * 0x1p-24f < by) & (by < __builtin_inff()))))
    return tw_by_lane(__builtin_fmodf, x, y);
  const tw_vd top = tw_convert(size, tw_vd), bottom = tw_convert(by, tw_vd);
  const tw_vd whole = tw_convert(tw_convert(top / bottom, tw_vi), tw_vd);
  return (tw_vf)((tw_vi)tw_convert(top - whole * bottom, tw_vf) | ((tw_vi)x & INT32_MIN));
}

TW_INLINE uint64_t tw_floordiv_unsigned(uint64_t a, uint64_t b) { return b ? a / b : 0; }

TW_INLINE uint64_t tw_mod_unsigned(uint64_t a, uint64_t b) { return b ? a % b : 0; }

/* A word of the generator is the low half of a 64-bit lane, and the high half may hold anything. */

typedef uint64_t tw_words __attribute__((vector_size(4 * TW_LANES)));

TW_INLINE tw_words tw_wide_product(tw_words x, uint32_t factor) {
#if TW_AVX512 || TW_AVX2
  tw_words product;
  __asm__("vpmuludq %2, %1, %0" : "=v"(product) : "v"(x), "v"(factor + (tw_words){0}));
  return product;
#else
  return (x & 0xffffffff) * factor;
#endif
}

/* The first two words of Philox4x32-10. */
TW_INLINE tw_v64 tw_philox(tw_v64 seed, tw_v64 counter) {
  union { tw_v64 whole; tw_words half[2]; } key = {seed}, x = {counter};
  TW_UNROLL for (int at = 0; at < 2; at++) {
    tw_words a = x.half[at], b = a >> 32, c = {0}, d = {0};
    TW_UNROLL for (uint32_t round = 0; round < 10; round++) {
      const tw_words p = tw_wide_product(a, 0xD2511F53), q = tw_wide_product(c, 0xCD9E8D57);
      a = q >> 32 ^ b ^ (key.half[at] + round * 0x9E3779B9u), b = q;
      c = p >> 32 ^ d ^ ((key.half[at] >> 32) + round * 0xBB67AE85u), d = p;
    }
    x.half[at] = b << 32 | (a & 0xffffffff);
  }
  return x.whole;
}
