template <int BYTES> struct tw_bits { unsigned word[(BYTES + 3) / 4]; };

// Every access is written as PTX, because the compiler would split some and widen others. Its kind
// follows from the address: a number is in shared memory, and a `char*` in a thread's own.
#define TW_ACCESS(BYTES, type, words, at, test, Address, constraint, space, keep, ...)            \
  template <class Stored> TW_INLINE void tw_get(tw_bits<BYTES>& bits, Address from, bool valid) { \
    asm keep("{ .reg .pred p; setp.ne.b32 p, " test ", 0; @p ld." space type " " words ", [" at "]; }" \
             : TW_WORDS_##BYTES("+r") : constraint(from), "r"((int)valid) __VA_ARGS__);           \
  }
#define TW_WRITE(BYTES, type, words, at, test, Address, constraint, space)                        \
  template <class Stored> TW_INLINE void tw_put(tw_bits<BYTES>& bits, Address to, bool valid) {   \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " test ", 0; @p st." space type " [" at "], " words "; }" \
                 :: TW_WORDS_##BYTES("r"), constraint(to), "r"((int)valid) : "memory");           \
  }
#define TW_ACCESSES(BYTES, ...)                                                                   \
  TW_ACCESS(BYTES, __VA_ARGS__, const Stored*, "l", "global.nc", )                                \
  TW_ACCESS(BYTES, __VA_ARGS__, Stored*, "l", "global", volatile, : "memory")                     \
  TW_ACCESS(BYTES, __VA_ARGS__, unsigned, "r", "shared", volatile, : "memory")                    \
  TW_WRITE(BYTES, __VA_ARGS__, Stored*, "l", "global")                                            \
  TW_WRITE(BYTES, __VA_ARGS__, unsigned, "r", "shared")
#define TW_WORDS_1(kind) kind(bits.word[0])
#define TW_WORDS_2(kind) kind(bits.word[0])
#define TW_WORDS_4(kind) kind(bits.word[0])
#define TW_WORDS_8(kind) kind(bits.word[0]), kind(bits.word[1])
#define TW_WORDS_16(kind) TW_WORDS_8(kind), kind(bits.word[2]), kind(bits.word[3])
TW_ACCESSES(1, ".u8", "%0", "%1", "%2")
TW_ACCESSES(2, ".u16", "%0", "%1", "%2")
TW_ACCESSES(4, ".b32", "%0", "%1", "%2")
TW_ACCESSES(8, ".v2.b32", "{%0, %1}", "%2", "%3")
TW_ACCESSES(16, ".v4.b32", "{%0, %1, %2, %3}", "%4", "%5")
template <class Stored, int BYTES> TW_INLINE void tw_get(tw_bits<BYTES>& bits, char* from, bool valid) {
  if (valid) memcpy(&bits, from, BYTES);
}
template <class Stored, int BYTES> TW_INLINE void tw_put(tw_bits<BYTES>& bits, char* to, bool valid) {
  if (valid) memcpy(to, &bits, BYTES);
}

// `N` elements in one access, or zeros.
template <int N, class Stored, class Held, class Address>
TW_INLINE void tw_load(Held* to, Address from, bool valid = true) {
  tw_bits<N * sizeof(Stored)> bits = {};
  tw_get<Stored>(bits, from, valid);
  Stored elements[N];
  memcpy(elements, &bits, sizeof elements);
  TW_EACH(i, N) to[i] = elements[i];
}

template <int N, class Stored, class Held, class Address>
TW_INLINE void tw_store(Address to, const Held* from, bool valid = true) {
  tw_bits<N * sizeof(Stored)> bits = {};
  if constexpr (sizeof(Stored) < 4 && N * sizeof(Stored) >= 4) {
    TW_EACH(i, (int)sizeof bits / 4) bits.word[i] = tw_pack<Stored>(from + i * 4 / sizeof(Stored));
  } else {
    Stored elements[N];
    TW_EACH(i, N) elements[i] = from[i];
    memcpy(&bits, elements, sizeof elements);
  }
  tw_put<Stored>(bits, to, valid);
}

template <class Stored> TW_INLINE Stored* tw_as(char* buffer) { return (Stored*)buffer; }
template <class Stored> TW_INLINE const Stored* tw_as(const char* buffer) { return (const Stored*)buffer; }

template <class Integer> TW_INLINE int tw_count(Integer left, int most) {
  return tw_max(0, tw_min(left, most));
}

template <class Stored, class T> TW_INLINE T* tw_onward(T* at, int i) {
  return at + i * int(sizeof(Stored) / sizeof(T));
}
template <class Stored> TW_INLINE unsigned tw_onward(unsigned at, int i) { return at + i * sizeof(Stored); }

// The first `count` of `N` elements, at the ragged end of an axis.
template <int N, class Stored, class Held, class Address>
TW_INLINE void tw_load_part(Held* to, Address from, int count) {
  if (count >= N) return tw_load<N, Stored>(to, from);
  TW_EACH(i, N) tw_load<1, Stored>(to + i, tw_onward<Stored>(from, i), i < count);
}

template <int N, class Stored, class Held, class Address>
TW_INLINE void tw_store_part(Address to, const Held* from, int count) {
  if (count >= N) return tw_store<N, Stored>(to, from);
  TW_EACH(i, N - 1) tw_store<1, Stored>(tw_onward<Stored>(to, i), from + i, i < count);
}

// Where byte `own + fixed` of a tile lies in shared memory. The two have no low bit in common, and
// `fixed` is a constant once the loops are unrolled, so all but one XOR becomes an immediate.
TW_INLINE int tw_swizzle(int mask, int own, int fixed) {
  return (own ^ (own >> 3 & mask) ^ ((fixed ^ fixed >> 3) & mask)) + (fixed & ~mask);
}

// Starts a copy to shared memory. Only `valid` bytes are read, and the rest become zeros.
template <int BYTES> TW_INLINE void tw_copy(unsigned to, const void* from) {
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(BYTES) : "memory");
}
template <int BYTES> TW_INLINE void tw_copy(unsigned to, const void* from, int valid) {
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(BYTES), "r"(valid) : "memory");
}

TW_INLINE void tw_prefetch(const char* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// Waits until the kernel before has ended and its writes are visible, then lets the next one start.
TW_INLINE void tw_follow() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

TW_INLINE void tw_commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for this thread's copies: all of them, or all but the last `PENDING` committed groups.
TW_INLINE void tw_wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
template <int PENDING> TW_INLINE void tw_wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

template <class T> TW_INLINE T tw_shuffle(T x, int distance) {
  return (T)__shfl_xor_sync(0xffffffff, +x, distance);
}

// The parts that the first of four neighbouring threads hold, end to end. They move as words.
template <int PARTS, class T, int N> TW_INLINE void tw_gather_quad(T* whole, const T (&part)[N]) {
  constexpr int WORDS = (sizeof part + 3) / 4;
  unsigned own[WORDS] = {}, other[WORDS];
  memcpy(own, part, sizeof part);
  TW_EACH(lane, PARTS) {
    TW_EACH(i, WORDS) other[i] = __shfl_sync(0xffffffff, own[i], lane, 4);
    memcpy(whole + lane * N, other, sizeof part);
  }
}
