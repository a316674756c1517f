// Signed integers in the order of the elements. Both zeros are equal, and every NaN is on top.
TW_INLINE int tw_key(float x) {
  const int size = __float_as_int(x) & 0x7fffffff;
  return size > 0x7f800000 ? 0x7fffffff : __float_as_int(x) < 0 ? -size : size;
}
TW_INLINE int tw_key(int x) { return x; }
TW_INLINE int tw_key(unsigned x) { return x ^ 1u << 31; }
TW_INLINE long long tw_key(long long x) { return x; }
TW_INLINE long long tw_key(unsigned long long x) { return x ^ 1ULL << 63; }

// What breaks ties between keys: the position, above the sign bit that a float's key may lose.
template <class T> TW_INLINE unsigned tw_place(T, int at) { return 2 * at; }
TW_INLINE unsigned tw_place(float x, int at) { return 2 * at + (__float_as_uint(x) >> 31); }

template <class T, class Key> TW_INLINE void tw_unkey(T& x, Key key, unsigned) { x = tw_key(T(key)); }
TW_INLINE void tw_unkey(float& x, int key, unsigned place) {
  x = __uint_as_float((key < 0 ? -key : key) | place << 31);
}

// Keeps the lesser of two entries, or the greater.
template <class Key>
TW_INLINE void tw_choose(bool greater, Key& key, unsigned& place, Key other_key, unsigned other_place) {
  bool is_less;
  if constexpr (sizeof(Key) == 4)
    is_less = ((long long)other_key << 32 | other_place) < ((long long)key << 32 | place);
  else
    is_less = (other_key < key) | ((other_key == key) & (other_place < place));
  key = is_less != greater ? other_key : key;
  place = is_less != greater ? other_place : place;
}
