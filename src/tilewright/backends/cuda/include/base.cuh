#define TW_INLINE static __device__ __forceinline__

#define TW_EACH(i, count) _Pragma("unroll") for (int i = 0; i < count; i++)

#define TW_REPEAT(i, count) _Pragma("unroll 2") for (int i = 0; i < count; i++)

#define TW_ROLLED _Pragma("unroll 1")

#define TW_INFINITY __int_as_float(0x7f800000)

#define TW_NAN __int_as_float(0x7fffffff)

using tw_wide = __int128;

// Before CUDA 13.4, the assembler fuses a chain of integer minima and maxima with the comparison
// that follows into one wrong instruction on Hopper. It does not see through this identity.
template <class T> TW_INLINE T tw_unfused(T x) {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1304
  if constexpr (sizeof(T) <= 4) {
    int word = x;
    asm("prmt.b32 %0, %0, 0, 0x3210;" : "+r"(word));
    return word;
  }
#endif
  return x;
}

template <class A, class B> TW_INLINE auto tw_min(A a, B b) { return tw_unfused(a < b ? a : b); }

template <class A, class B> TW_INLINE auto tw_max(A a, B b) { return tw_unfused(a < b ? b : a); }

// Rounds down, as Python's does. Dividing by 0 gives 0.
template <class A, class B> TW_INLINE auto tw_floordiv(A a, B b) -> decltype(a + b) {
  if (b == 0) return 0;
  if (B(-1) < B(0) && b == B(-1)) return sizeof(a + b) > 8 ? -a : 0ULL - a;
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

template <class A, class B> TW_INLINE auto tw_mod(A a, B b) -> decltype(a + b) {
  if (b == 0 || (B(-1) < B(0) && b == B(-1))) return 0;
  const auto rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class To, class From> TW_INLINE To tw_bit_cast(const From& from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

TW_INLINE double tw_real(int bits) { return __int_as_float(bits); }

TW_INLINE void tw_order() { asm volatile("" ::: "memory"); }

// The first failure of a call leaves its check's number, and the values for its message.
template <class... Values>
TW_INLINE void tw_fail(char* status, int tid, unsigned long long check, Values... values) {
  unsigned long long* word = (unsigned long long*)status;
  if (tid == 0 && atomicCAS(word, 0ULL, check) == 0) ((*++word = values), ...);
}

// The same for the whole block, even if another fails meanwhile.
TW_INLINE bool tw_has_failed(char* status) {
  return __syncthreads_or(*(volatile unsigned long long*)status != 0);
}
