/* The codes of quantized weights, several to a lane. */

/* With an exponent of all ones. A compiler that saw this would set them again for each code. */
#define tw_topped(x) ((tw_v32)tw_keep((tw_vf)((x) | 0x7f800000)))

/* 2^(23 - shift) plus the `bits` of `x` from `shift` on, where `x` is from `tw_topped`. One mask
 * leaves that, and one subtraction then converts the code and takes its zero away, exactly. */
#define tw_above_power(x, shift, bits) ((tw_vf)((x) & ((150 - (shift)) << 23 | ((1 << (bits)) - 1) << (shift))))

typedef struct tw_four tw_four;
struct tw_four { tw_vf of[4]; };

/* From 16 floats, with room for 32. AVX2 shuffles bytes faster than floats, so there each of the
 * four bytes of a float gets a table of its own. */
static void tw_arrange_table(uint32_t *table) {
#if TW_AVX2
  uint8_t bytes[64];
  __builtin_memcpy(bytes, table, 64);
  for (int at = 0; at < 128; at++) ((uint8_t *)table)[at] = bytes[at % 16 * 4 + at / 32];
#endif
}

#define tw_binary(instruction, a, b) \
  ({ tw_vi r_; __asm__(instruction " %2, %1, %0" : "=x"(r_) : "x"(a), "x"(b)); r_; })

/* The values for each byte of `codes`, which are all below 16. */
TW_INLINE tw_four tw_look_up(const float *table, tw_vi codes) {
  tw_four found;
#if TW_AVX2
  tw_vi bytes[4];
  codes = tw_binary("vpshufb", codes, tw_lanes % 4 * 0x01010101 + 0x0c080400);
  TW_UNROLL for (int at = 0; at < 4; at++) bytes[at] = tw_binary("vpshufb", ((const tw_vi *)table)[at], codes);
  const tw_vi a = tw_binary("vpunpcklbw", bytes[0], bytes[1]), b = tw_binary("vpunpcklbw", bytes[2], bytes[3]);
  const tw_vi c = tw_binary("vpunpckhbw", bytes[0], bytes[1]), d = tw_binary("vpunpckhbw", bytes[2], bytes[3]);
  found.of[0] = (tw_vf)tw_binary("vpunpcklwd", a, b), found.of[1] = (tw_vf)tw_binary("vpunpckhwd", a, b);
  found.of[2] = (tw_vf)tw_binary("vpunpcklwd", c, d), found.of[3] = (tw_vf)tw_binary("vpunpckhwd", c, d);
#else
  TW_UNROLL for (int at = 0; at < 4; at++) {
#if TW_AVX512
    __asm__("vpermps %2, %1, %0" : "=v"(found.of[at]) : "v"(codes >> 8 * at), "v"(*(const tw_vf *)table));
#else
    found.of[at] = tw_gather_whole(tw_vf, table + (codes[lane] >> 8 * at & 15), TW_LANES);
#endif
  }
#endif
  return found;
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
