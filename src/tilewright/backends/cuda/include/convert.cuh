// Each type below is how a dtype lies in memory. In a register it is a float, or a bool.

struct tw_bool {
  unsigned char bits;
  tw_bool() = default;
  __device__ tw_bool(bool x) : bits(x) {}
  __device__ operator bool() const { return bits != 0; }
};

struct tw_f16 {
  unsigned short bits;
  tw_f16() = default;
  __device__ tw_f16(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  __device__ operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
  static __device__ unsigned pair(float low, float high) {
    unsigned word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
  }
};

struct tw_bf16 {
  unsigned short bits;
  tw_bf16() = default;
  __device__ tw_bf16(float x) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  __device__ operator float() const { return __uint_as_float((unsigned)bits << 16); }
  static __device__ unsigned pair(float low, float high) {
    unsigned word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
  }
};

// A float of `FRACTION` bits and this bias, with its sign in bit `SIGN`. Codes stop at `LAST`, and
// those above are NaN. `LAST` is infinity if `INFINITE`, and else large values saturate to it.
template <int SIGN, int FRACTION, int BIAS, unsigned LAST, bool INFINITE> struct tw_tiny {
  unsigned char bits;
  tw_tiny() = default;
  __device__ tw_tiny(float x) {
    constexpr int dropped = 23 - FRACTION;
    const unsigned word = __float_as_uint(x), size = word & 0x7fffffff;
    unsigned code = (size + (1 << (dropped - 1)) - 1 + (size >> dropped & 1)) >> dropped;
    code = min(code - ((127 - BIAS) << FRACTION), LAST);
    if (size < (128u - BIAS) << 23) code = __float2uint_rn(fabsf(x) * (1 << (BIAS + FRACTION - 1)));
    bits = x != x ? (1 << SIGN) - 1 : code | word >> 31 << SIGN;
  }
  __device__ operator float() const {
#if __CUDA_ARCH__ >= 890
    if constexpr (FRACTION == 3) {
      unsigned pair;
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)bits));
      return tw_bit_cast<tw_f16>((unsigned short)pair);
    }
#endif
    const unsigned code = bits & ((1 << SIGN) - 1);
    float size = __uint_as_float(code << (23 - FRACTION)) * __uint_as_float((254 - BIAS) << 23);
    if (code > LAST) size = TW_NAN;
    if (INFINITE && code == LAST) size = TW_INFINITY;
    return bits >> SIGN & 1 ? -size : size;
  }
};

using tw_fp8e4m3 = tw_tiny<7, 3, 7, 0x7e, false>;

using tw_fp8e5m2 = tw_tiny<7, 2, 15, 0x7c, true>;

using tw_f4e2m1 = tw_tiny<3, 1, 1, 7, false>;

struct tw_f8e8m0 {
  unsigned char bits;
  tw_f8e8m0() = default;
  __device__ tw_f8e8m0(float x) {
    const unsigned size = __float_as_uint(x) & 0x7fffffff;
    bits = min((size + 0x3fffff + (size >= 0x800000)) >> 23, 255u);
  }
  __device__ operator float() const {
    const float power = __uint_as_float(max((unsigned)bits << 23, 0x400000u));
    return fmaf(power, 0.0f, power);  // an infinity becomes NaN
  }
};

template <class Stored> TW_INLINE float tw_round(float x) { return Stored(x); }

// The instructions that convert one bf16 or one byte have a quarter of the rate of these, or less.
TW_INLINE float tw_to_bf16(float x) { return __uint_as_float(tw_bf16::pair(0.0f, x)); }

TW_INLINE float tw_from_byte(int x) { return __int_as_float(0x4B400000 + x) - 12582912.0f; }

// Truncates, and stops at the ends of the range. NaN becomes 0.
template <class Integer> TW_INLINE Integer tw_saturate(float x) {
  constexpr bool is_signed = Integer(-1) < Integer(0);
  constexpr Integer highest = ~0ULL >> (64 - 8 * sizeof(Integer) + is_signed);
  constexpr Integer lowest = is_signed ? -highest - 1 : 0;
  if (x >= 2.0f * (highest / 2 + 1)) return highest;
  return x > lowest ? (Integer)x : x != x ? 0 : lowest;
}

// The elements that make up one 32-bit word.
template <class Stored, class Held> TW_INLINE unsigned tw_pack(const Held* from) {
  if constexpr (sizeof(Stored) == 2 && sizeof(Held) == 4) {
    return Stored::pair(from[0], from[1]);
  } else {
    Stored elements[4 / sizeof(Stored)];
    TW_EACH(i, 4 / (int)sizeof(Stored)) elements[i] = from[i];
    return tw_bit_cast<unsigned>(elements);
  }
}
