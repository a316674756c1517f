/* The codes of quantized weights, several to a lane. */

/* With an exponent of all ones. A compiler that saw this would set them again for each code. */
#define tw_topped(x) ((tw_v32)tw_keep((tw_vf)((x) | 0x7f800000)))

/* 2^(23 - shift) plus the `bits` of `x` from `shift` on, where `x` is from `tw_topped`. One mask
 * leaves that, and one subtraction then converts the code and takes its zero away, exactly. */
#define tw_above_power(x, shift, bits) ((tw_vf)((x) & ((150 - (shift)) << 23 | ((1 << (bits)) - 1) << (shift))))

/* Each index is below 16. */
TW_INLINE tw_vf tw_look_up(const float *table, tw_vi index) {
  tw_vf low, high;
#if TW_AVX512
  __asm__("vpermps %2, %1, %0" : "=v"(low) : "v"(index), "v"(*(const tw_vf *)table));
#elif TW_AVX2
  __asm__("vpermps %2, %1, %0" : "=x"(low) : "x"(index), "x"(((const tw_vf *)table)[0]));
  __asm__("vpermps %2, %1, %0" : "=x"(high) : "x"(index), "x"(((const tw_vf *)table)[1]));
  __asm__("vblendvps %2, %1, %0, %0" : "+x"(low) : "x"(high), "x"(index << 28));
#else
  low = tw_gather_whole(tw_vf, table + index[lane], TW_LANES);
#endif
  return low;
}

#define tw_add_partner(x, distance) x += (distance) ? tw_shuffle(x, x, tw_partner, distance) : (__typeof__(x)){0};

/* The sum of the lanes. */
#define tw_total(x) ({                                                  \
  __typeof__(x) t_ = x;                                                 \
  tw_add_partner(t_, TW_LANES / 2) tw_add_partner(t_, TW_LANES / 4)     \
  tw_add_partner(t_, TW_LANES / 8) tw_add_partner(t_, TW_LANES / 16)    \
  t_[0]; })

/* `words` vectors, whose lanes come from `count` rows that are `pitch` bytes apart. */
TW_INLINE void tw_turn_words(char *to, const char *from, int64_t pitch, int words, int64_t count) {
  tw_vf rows[TW_LANES];
  TW_UNROLL for (int at = 0; at < TW_LANES; at++) {
    const char *const row = from + tw_min(at, count - 1) * pitch;
    __builtin_prefetch(row + TW_LANES * pitch);
    rows[at] = (tw_vf)tw_load32(row, words);
  }
  tw_transpose(rows);
  TW_UNROLL for (int at = 0; at < words; at++) ((tw_loose32 *)to)[at] = (tw_v32)rows[at];
}

/* Adds `width` bits of each code less `low`, from bit `from` on, to words of `slots` slots. */
TW_INLINE void tw_pack_plane(tw_v32 *words, const tw_v32 *codes, unsigned width, unsigned slots,
                             unsigned length, uint32_t low, int from) {
  for (unsigned at = 0; at < length; at++) {
    const unsigned rest = at % (32 / width), shift = rest % slots * (32 / slots) + rest / slots * width;
    words[at / (32 / width)] |= ((codes[at] - low) >> from & (1u << width) - 1) << shift;
  }
}
