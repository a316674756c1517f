// Integer arithmetic wraps, so it is done without a sign.
template <class T> TW_INLINE auto tw_unsigned(T x) {
  if constexpr (sizeof(T) == 8) return (unsigned long long)x; else return (unsigned)x;
}

template <class T> TW_INLINE T tw_add(T a, T b) { return tw_unsigned(a) + tw_unsigned(b); }

template <class T> TW_INLINE T tw_sub(T a, T b) { return tw_unsigned(a) - tw_unsigned(b); }

template <class T> TW_INLINE T tw_mul(T a, T b) { return tw_unsigned(a) * tw_unsigned(b); }

template <class T> TW_INLINE T tw_floor_div(T a, T b) { return tw_floordiv(a, b); }

template <class T> TW_INLINE T tw_square(T x) { return tw_mul(x, x); }
TW_INLINE float tw_square(float x) { return x * x; }

template <class T> TW_INLINE T tw_neg(T x) { return 0 - tw_unsigned(x); }
TW_INLINE float tw_neg(float x) { return -x; }

template <class T> TW_INLINE T tw_abs(T x) { return tw_unfused(x < 0 ? tw_neg(x) : x); }
TW_INLINE float tw_abs(float x) { return fabsf(x); }

template <class T> TW_INLINE T tw_sign(T x) { return x > 0 ? T(1) : x < 0 ? T(-1) : x; }

template <class T> TW_INLINE T tw_bitwise_left_shift(T x, T by) {
  return tw_unsigned(by) < 8 * sizeof(T) ? tw_unsigned(x) << by : 0;
}

template <class T> TW_INLINE T tw_bitwise_right_shift(T x, T by) {
  return tw_unsigned(by) < 8 * sizeof(T) ? x >> by : -(x < 0);
}

// NaN if either is.
template <class T> TW_INLINE T tw_maximum(T a, T b) { return tw_max(a, b); }
TW_INLINE float tw_maximum(float a, float b) {
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
  return a;
}

template <class T> TW_INLINE T tw_minimum(T a, T b) { return tw_min(a, b); }
TW_INLINE float tw_minimum(float a, float b) {
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
  return a;
}

template <class T> TW_INLINE T tw_relu(T x) { return tw_maximum(x, T(0)); }

template <class T> TW_INLINE T tw_clamp(T x, T low, T high) {
  return tw_minimum(tw_maximum(x, low), high);
}

TW_INLINE float tw_softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

TW_INLINE float tw_gelu_erf(float x) { return x * (0.5f * erfcf(-0.70710678f * x)); }

TW_INLINE float tw_gelu_argument(float x) { return x * (1.5957691f + 0.071354816f * x * x); }

// Within one unit in the last place, for a normal result.
TW_INLINE float tw_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
}

TW_INLINE float tw_sigmoid(float x) {
  const float small = expf(-fabsf(x));
  return (x < 0 ? small : 1) * tw_reciprocal(1 + small);
}

TW_INLINE float tw_silu(float x) { return x * tw_sigmoid(x); }

TW_INLINE float tw_gelu_tanh(float x) { return x * tw_sigmoid(tw_gelu_argument(x)); }

// The quick forms flush subnormal results to 0, and lose about one bit for each doubling of `x`.
TW_INLINE float tw_quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
}

TW_INLINE float tw_quick_exp(float x) { return tw_quick_exp2(x * 1.44269504f); }

TW_INLINE float tw_quick_sigmoid(float x) { return tw_reciprocal(1 + tw_quick_exp(-x)); }

TW_INLINE float tw_quick_silu(float x) { return x * tw_quick_sigmoid(x); }

TW_INLINE float tw_quick_gelu_tanh(float x) { return x * tw_quick_sigmoid(tw_gelu_argument(x)); }

// The first two words of Philox4x32-10.
TW_INLINE unsigned long long tw_philox(unsigned long long seed, unsigned long long offset,
                                       unsigned long long position) {
  unsigned a = offset + position, b = (offset + position) >> 32, c = 0, d = 0;
  TW_EACH(round, 10) {
    const unsigned long long p = a * 0xD2511F53ULL, q = c * 0xCD9E8D57ULL;
    a = (unsigned)(q >> 32) ^ b ^ ((unsigned)seed + round * 0x9E3779B9u), b = q;
    c = (unsigned)(p >> 32) ^ d ^ ((unsigned)(seed >> 32) + round * 0xBB67AE85u), d = p;
  }
  return (unsigned long long)b << 32 | a;
}
