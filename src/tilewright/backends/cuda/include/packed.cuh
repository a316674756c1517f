template <class A, class B> constexpr bool tw_is = false;
template <class A> constexpr bool tw_is<A, A> = true;

// Nibble `position` of a word, counted round and round, as the dtype that is stored as `Stored`.
template <class Stored, class Word> TW_INLINE Stored tw_nibble(int position, Word word) {
  const int top = (unsigned)word << (28 - 4 * (position & (2 * sizeof word - 1)));
  if constexpr (tw_is<Stored, signed char>) return top >> 28;
  return tw_bit_cast<Stored>((unsigned char)((unsigned)top >> 28));
}

template <class Whole, class Stored, class Held> TW_INLINE Whole tw_join(const Held* from) {
  Stored parts[sizeof(Whole) / sizeof(Stored)];
  TW_EACH(i, int(sizeof(Whole) / sizeof(Stored))) parts[i] = from[i];
  return tw_bit_cast<Whole>(parts);
}

template <class Half> TW_INLINE void tw_set_pair(Half* to, unsigned pair) { memcpy(to, &pair, 4); }

// Two 16-bit floats at once. Before sm_90, this is all the arithmetic that bf16 has.
template <class Half> TW_INLINE unsigned tw_pair_fma(unsigned a, unsigned b, unsigned c) {
  unsigned sum;
  if constexpr (tw_is<Half, tw_f16>)
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(c));
  else
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(c));
  return sum;
}

template <class Half> TW_INLINE unsigned tw_pair_mul(unsigned a, unsigned b) {
  return tw_pair_fma<Half>(a, b, 0x80008000);
}

template <class Half> TW_INLINE unsigned tw_pair_add(unsigned a, unsigned b) {
  return tw_pair_fma<Half>(b, tw_is<Half, tw_f16> ? 0x3c003c00 : 0x3f803f80, a);
}

template <class Half> TW_INLINE unsigned tw_pair_sub(unsigned a, unsigned b) {
  return tw_pair_fma<Half>(b, tw_is<Half, tw_f16> ? 0xbc00bc00 : 0xbf80bf80, a);
}

// The byte of a word that holds nibble `position`.
struct tw_byte {
  unsigned word, at;
  template <class Word> __device__ tw_byte(int position, Word word) : word(word), at(position >> 1 & (sizeof word - 1)) {}
  // A 0 in `places` puts it in that byte of the result, and a 4 a zero.
  __device__ unsigned in(unsigned places) const {
    unsigned bytes;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(bytes) : "r"(word), "r"(places | at * 0x1111));
    return bytes;
  }
};

TW_INLINE unsigned tw_and_xor(unsigned a, unsigned b, unsigned c) {
  unsigned bits;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(bits) : "r"(a), "r"(b), "r"(c));
  return bits;
}

// A byte's nibbles as a pair of floats. Each goes into the last bits of a float whose steps are 1,
// and that float is then taken away. With a `SIGN` of 8, they are in two's complement.
template <class Half, unsigned SIGN = 0> TW_INLINE unsigned tw_unpack_u8(tw_byte byte) {
  if constexpr (tw_is<Half, tw_f16>) {  // the high one stays where it is, in steps of 1 / 16
    constexpr unsigned bias = 0x54006400 + SIGN * 0x100001;
    return tw_pair_sub<Half>(tw_and_xor(byte.in(0x4040), 0x00f0000f, bias), bias);
  } else {
    constexpr unsigned bias = 0x43004300 + SIGN * 0x10001;
    return tw_pair_sub<Half>(tw_and_xor(byte.in(0x4440) * 0x1001, 0x000f000f, bias), bias);
  }
}

template <class Half> TW_INLINE unsigned tw_unpack_i8(tw_byte byte) { return tw_unpack_u8<Half, 8>(byte); }

// The exponent and the fraction go to either side of the point, and a power of two mends the bias.
template <class Half> TW_INLINE unsigned tw_unpack_f4e2m1(tw_byte byte) {
  constexpr int point = tw_is<Half, tw_f16> ? 9 : 6;
  const unsigned bits = byte.in(0x4440), signs = bits * 0x01001000 & 0x80008000;
  const unsigned tiny = tw_and_xor(bits * (0x1001 << point), 0x00070007 << point, signs);
  return tw_pair_mul<Half>(tiny, tw_is<Half, tw_f16> ? 0x74007400 : 0x7e807e80);
}
