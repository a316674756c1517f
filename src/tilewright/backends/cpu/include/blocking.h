/* How a matmul is cut into tasks. Sizes count register tiles, but for `depth`. */

typedef struct { int64_t depth, row_blocks, column_blocks; } tw_blocking;

/* The cut that finishes soonest among those whose blocks fit the caches. Each task packs its own
 * rows and columns, which costs about as much as `row_cost` or `column_cost` more tiles each.
 * `by_rows` gives each thread the same share of the rows as in the kernels around this one, if there
 * are enough of them, so that the left operand and the result stay in one core's caches. */
static tw_blocking tw_block(int64_t batch, int64_t rows, int64_t columns, int64_t depth, int threads,
                            int64_t most_rows, int64_t most_depth, int64_t granule,
                            int64_t panel_budget, int64_t row_cost, int64_t column_cost,
                            int by_rows) {
  int64_t steps = tw_max(1, tw_ceildiv(depth, most_depth));
  tw_blocking best = {tw_max(1, tw_ceildiv(tw_ceildiv(depth, steps), granule)) * granule, 1, 1};
  int64_t least_rows = tw_ceildiv(rows, most_rows);
  int64_t least_columns = tw_ceildiv(columns, tw_max(1, panel_budget / best.depth)), soonest = -1;
  if (by_rows && batch * rows >= 6 * threads) {
    for (best.row_blocks = least_rows; batch * best.row_blocks % threads && best.row_blocks < rows;) best.row_blocks++;
    best.column_blocks = least_columns;
    return best;
  }
  for (int64_t across = least_columns; across < least_columns + threads && across <= columns; across++) {
    int64_t waves = tw_ceildiv(batch * across * least_rows, threads);
    for (int64_t more = 0; more < 2; more++) {
      int64_t down = tw_min(rows, tw_max(least_rows, (waves + more) * threads / (batch * across)));
      int64_t high = tw_ceildiv(rows, down), wide = tw_ceildiv(columns, across);
      int64_t time = tw_ceildiv(batch * down * across, threads) *
                     (high * wide + high * row_cost + wide * column_cost);
      if (soonest < 0 || time < soonest) soonest = time, best.row_blocks = down, best.column_blocks = across;
    }
  }
  return best;
}

/* The rows of the next tile. A last tile that would be very short takes some from the one before,
 * unless that has none to spare. */
TW_INLINE int64_t tw_tile_height(int64_t rest, int64_t most, int64_t third) {
  return rest <= most ? rest : rest <= most + third && third < most ? most - third : most;
}

/* For tasks that each copy their rows. Threads share the rows while that leaves each enough of
 * them, and then the `columns`: in spare parts too, if each is `wide_enough` to pay for its copy. */
static tw_blocking tw_block_rows(int64_t batch, int64_t rows, int64_t columns, int64_t most_rows,
                                 int64_t wide_enough, int threads) {
  tw_blocking cut = {0, tw_ceildiv(rows, most_rows), 1};
  while (batch * cut.row_blocks % threads && rows >= 48 * (cut.row_blocks + 1)) cut.row_blocks++;
  const int64_t tasks = batch * cut.row_blocks;
  while (tasks * cut.column_blocks % threads && tasks * cut.column_blocks < 8 * threads) cut.column_blocks++;
  while (tasks * cut.column_blocks < 4 * threads && threads > 1 && columns >= 2 * cut.column_blocks * wide_enough)
    cut.column_blocks *= 2;
  cut.column_blocks = tw_min(columns, cut.column_blocks);
  return cut;
}
