/* Scratch memory. It outlives a call, because fresh pages cost more than most kernels.
 *
 * A thread claims a slot for as long as it works, so any other slot can be emptied at any time.
 */
enum {
  DEPTH = 3, /* the entry function, a parallel loop, a kernel */
  SLOTS = 2048,
  HUGE_PAGE = 2 << 20,
};
enum { SLOT_EMPTY, SLOT_FILLED, SLOT_CLAIMED };

typedef struct {
  char *mapping, *start;
  size_t mapped, bytes;
} area_t;

typedef struct {
  _Alignas(128) atomic_int state;
  int depth;
  unsigned trims; /* how many there had been when it was claimed */
  area_t areas[DEPTH];
} scratch_t;

static scratch_t slots[SLOTS];
static atomic_uint trims;

static void unmap(area_t *area) {
  if (area->mapping) munmap(area->mapping, area->mapped);
  *area = (area_t){0};
}

/* The first free slot from `first` on: the same one each time, unless there are other callers. */
static scratch_t *claim(int first) {
  for (int at = first;; at = (at + 1) % SLOTS)
    if (slots[at].state != SLOT_CLAIMED && atomic_exchange(&slots[at].state, SLOT_CLAIMED) != SLOT_CLAIMED)
      return slots[at].trims = trims, slots + at;
}

static void empty_slot(scratch_t *slot) {
  for (int depth = 0; depth < DEPTH; depth++) unmap(slot->areas + depth);
  slot->state = SLOT_EMPTY;
}

static void unclaim(scratch_t *slot) {
  if (slot->trims != trims) empty_slot(slot);
  else atomic_store_explicit(&slot->state, SLOT_FILLED, memory_order_release);
}

/* Makes room at the slot's present depth. */
static int reserve(scratch_t *slot, int64_t bytes) {
  area_t *area = slot->areas + slot->depth;
  if (bytes < 0) return 0;
  if ((size_t)bytes <= area->bytes) return 1;
  const size_t unit = bytes >= HUGE_PAGE / 8 ? HUGE_PAGE : 4096, size = (bytes + unit - 1) / unit * unit;
  unmap(area);
  char *mapping = mmap(NULL, size + unit, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (mapping == MAP_FAILED) return 0;
  *area = (area_t){mapping, mapping + -(uintptr_t)mapping % unit, size + unit, size};
#ifdef MADV_HUGEPAGE
  if (unit == HUGE_PAGE) madvise(area->start, size, MADV_HUGEPAGE);
#endif
  return 1;
}

/* Gives all scratch back to the system: at once, or when the thread that is using it is done. */
void tw_trim(void) {
  trims++;
  for (scratch_t *slot = slots; slot < slots + SLOTS; slot++) {
    int filled = SLOT_FILLED;
    if (slot->state == filled && atomic_compare_exchange_strong(&slot->state, &filled, SLOT_CLAIMED))
      empty_slot(slot);
  }
}
