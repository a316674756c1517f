typedef struct { int@_t key; uint@_t at; } tw_entry@;
/* A stable sort of signed keys of @ bits, and the least few of them, both in linear time. */
typedef int@_t tw_keys@ __attribute__((vector_size(4 * TW_LANES)));

/* Each of a few entries counts those that precede it. More take a radix sort of the bits in which
 * the keys differ. Gives the array that the entries end in, or null after an interrupt. */
static tw_entry@ *tw_order@(tw_context *cx, tw_entry@ *from, tw_entry@ *to, int64_t n) {
  const int lanes = sizeof(tw_keys@) / (@ / 8);
  if (n <= 12 * lanes) {
    for (int first = 0; first < n; first += lanes) {
      tw_keys@ own, later, ranks = {0};
      TW_UNROLL for (int at = 0; at < lanes; at++) own[at] = from[first + at].key, later[at] = first + at;
      for (int at = 0; at < n; at++, later -= 1)
        ranks -= (own > from[at].key) | ((own == from[at].key) & (later > 0));
      for (int at = 0; at < tw_min(lanes, n - first); at++) to[ranks[at]] = from[first + at];
    }
    return to;
  }
  int@_t least = from->key, most = least, differing = 0;
  for (int64_t at = 0; at < n; at++) {
    const int@_t key = from[at].key;
    least = tw_min(least, key), most = tw_max(most, key), differing |= key ^ from->key;
  }
  if (!differing) return from;
  const int low = __builtin_ctzll(differing), high = 64 - __builtin_clzll((uint@_t)(most - least));
  const int widest = tw_min(tw_max(63 - __builtin_clzll(n), 8), 11);
  const int width = tw_ceildiv(high - low, tw_ceildiv(high - low, widest)), mask = (1 << width) - 1;
  uint@_t starts[1 << 11], counts[1 << 11];
  __builtin_memset(counts, 0, sizeof *counts << width);
  for (int64_t at = 0; at < n; at++) counts[(uint@_t)(from[at].key - least) >> low & mask]++;
  for (int shift = low; shift < high; shift += width) {
    if (TW_POLL(cx, 4 * n)) return 0;
    for (uint@_t digit = 0, start = 0; digit <= mask; digit++)
      starts[digit] = start, start += counts[digit], counts[digit] = 0;
    const int is_last = shift + width >= high;
    for (int64_t at = 0; at < n; at++) { /* it counts the next digits on the way */
      const tw_entry@ entry = from[at];
      const uint@_t digits = (uint@_t)(entry.key - least) >> shift;
      to[starts[digits & mask]++] = entry;
      if (!is_last) counts[digits >> width & mask]++;
    }
    tw_entry@ *const sorted = to;
    to = from, from = sorted;
  }
  return from;
}

/* A key that at least `k` keys do not exceed, and seldom many more. The keys are dealt into twice
 * as many groups, and bisection finds one that `k` of the groups' minima do not exceed. */
static int@_t tw_bar@(const tw_keys@ *keys, int64_t vectors, int64_t k, tw_keys@ *minima) {
  const int lanes = sizeof *keys / (@ / 8);
  const int64_t groups = tw_min(vectors, tw_max(8, tw_ceildiv(2 * k, lanes)));
  for (int64_t at = 0; at < groups; at++) minima[at] = keys[at];
  for (int64_t first = groups; first < vectors; first += groups)
    for (int64_t at = 0, count = tw_min(groups, vectors - first); at < count; at++)
      minima[at] = tw_select((tw_vi)(keys[first + at] < minima[at]), keys[first + at], minima[at]);
  int@_t low = INT@_MIN, high = INT@_MAX;
  while (low < high) {
    const int@_t middle = low + (int@_t)((uint@_t)(high - low) / 2);
    tw_keys@ above = {0};
    for (int64_t at = 0; at < groups; at++) above += minima[at] > middle;
    int64_t count = groups * lanes;
    TW_UNROLL for (int lane = 0; lane < lanes; lane++) count += above[lane];
    if (k <= count && count <= k + k / 8) return middle;
    if (count < k) low = middle + 1;
    else high = middle;
  }
  return high;
}

/* Entries that start with those of the `k` least keys, in order. The keys have room up to a
 * multiple of 64, and `from` and `to` for as many entries. */
static tw_entry@ *tw_rank@(tw_context *cx, int@_t *keys, int64_t n, int64_t k, tw_entry@ *from, tw_entry@ *to) {
  int64_t count = 0;
  if (2 * k > n || n <= 24) {
    for (; count < n; count++) from[count] = (tw_entry@){keys[count], count};
    return tw_order@(cx, from, to, n);
  }
  const int words = @ / 32, lanes = TW_LANES / words;
  for (int64_t at = n; at % 64; at++) keys[at] = INT@_MAX;
  const int@_t bar = tw_bar@((tw_keys@ *)keys, tw_ceildiv(n, lanes), k, (tw_keys@ *)to);
  for (int64_t first = 0; first < n; first += 64 / words) {
    uint64_t above = words > 1 ? 0xaaaaaaaaaaaaaaaa : 0;
    TW_UNROLL for (int at = 0; at < 64 / TW_LANES; at++)
      above |= tw_lane_bits((tw_vi)(((tw_keys@ *)(keys + first))[at] > bar)) << at * TW_LANES;
    for (uint64_t hits = ~above; hits; hits &= hits - 1) {
      const int64_t at = first + __builtin_ctzll(hits) / words;
      from[count] = (tw_entry@){keys[at], at};
      count += at < n;
    }
  }
  return tw_order@(cx, from, to, count);
}
