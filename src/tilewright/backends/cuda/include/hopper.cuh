using tw_matrix = unsigned long long;

struct __align__(64) tw_tensor_map { char opaque[128]; };

#define TW_EIGHT(c) "+f"((c)[0]), "+f"((c)[1]), "+f"((c)[2]), "+f"((c)[3]), "+f"((c)[4]), "+f"((c)[5]), "+f"((c)[6]), "+f"((c)[7])

// A swizzled matrix for wgmma. Eight rows of a panel follow each other, and panels are `ACROSS` apart.
template <int PANEL, int ACROSS> TW_INLINE tw_matrix tw_describe(unsigned shared, int moved, int fixed) {
  constexpr unsigned swizzle = PANEL == 128 ? 1 : PANEL == 64 ? 2 : 3;
  const unsigned low = (shared >> 4 & 0x3fff) + ((unsigned)moved >> 4) + (fixed >> 4 | ACROSS >> 4 << 16);
  return (tw_matrix)(swizzle << 30 | 8 * PANEL >> 4) << 32 | low;
}

// Keeps the compiler from moving a register's use across the instruction beside it.
template <int N> TW_INLINE void tw_pin(float (&x)[N]) { TW_EACH(i, N) asm volatile("" : "+f"(x[i])::"memory"); }
template <int N> TW_INLINE void tw_pin(unsigned (&x)[N]) { TW_EACH(i, N) asm volatile("" : "+r"(x[i])::"memory"); }

TW_INLINE void tw_wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

TW_INLINE void tw_wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> TW_INLINE void tw_wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Shows this thread's writes to wgmma and to the copy engine.
TW_INLINE void tw_publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int THREADS> TW_INLINE void tw_sync_consumers() {
  asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory");
}

TW_INLINE void tw_take_turn(int warpgroup) { asm volatile("bar.sync %0, 256;" ::"r"(2 + warpgroup) : "memory"); }

TW_INLINE void tw_give_turn(int warpgroup) { asm volatile("bar.arrive %0, 256;" ::"r"(2 + warpgroup) : "memory"); }

TW_INLINE void tw_sync_cluster() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

template <int N> TW_INLINE void tw_give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N)); }

template <int N> TW_INLINE void tw_claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N)); }

TW_INLINE void tw_wait_for_phase(unsigned barrier, unsigned parity) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
               ::"r"(barrier), "r"(parity) : "memory");
}

// One thread's place in the ring. Each stage has its `full` barrier, and then its `empty` one.
template <int STAGES, int BLOCKS> struct tw_ring {
  unsigned barriers;
  int slot = 0;
  unsigned phase = 0, held = 0;
  __device__ unsigned full() const { return barriers + 16 * slot; }
  __device__ int rank() const { return blockIdx.x % BLOCKS; }
  __device__ void set_up(int warps) const {
    TW_EACH(i, 2 * STAGES) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barriers + 8 * i), "r"(i % 2 ? warps * BLOCKS : 1) : "memory");
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    tw_publish();
  }
  __device__ void advance() {
    const bool wraps = slot == STAGES - 1;
    slot = wraps ? 0 : slot + 1, phase ^= wraps;
  }
  // In the first round, the phase before the first counts as complete.
  __device__ void wait_until_empty(int bytes) const {
    tw_wait_for_phase(full() + 8, phase ^ 1);
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full()), "r"(bytes) : "memory");
  }
  __device__ void wait_until_full() const { tw_wait_for_phase(full(), phase); }
  __device__ void hold() { held = full() + 8, advance(); }
  __device__ void release_held(int tid) {
    __syncwarp();
    const int lane = tid % 32, signals = held && lane < BLOCKS;
    if constexpr (BLOCKS == 1) {
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
                   ::"r"(held), "r"(signals) : "memory");
    } else {
      asm volatile("{ .reg .pred p; .reg .b32 far; setp.ne.b32 p, %1, 0; @p mapa.shared::cluster.u32 far, %0, %2; "
                   "@p mbarrier.arrive.shared::cluster.b64 _, [far]; }" ::"r"(held), "r"(signals), "r"(lane) : "memory");
    }
    held = 0;
  }
};

// Where a box lands: in this block, on a chip without clusters or with them; in both blocks of a
// cluster; or in this block, with its bytes counted on a barrier that may be the other block's.
enum { TW_NO_CLUSTERS, TW_OWN, TW_BOTH, TW_PAIRED };
#define TW_LOAD_BOX(to_where, how, places, mask, ...)                                      \
  asm volatile("cp.async.bulk.tensor." to_where ".global.mbarrier::complete_tx::bytes" how \
               " [%0], [%1, " places "], [%2]" mask ";" ::"r"(to), "l"(&map), "r"(barrier), __VA_ARGS__ : "memory")
#define TW_BOX(rank, places, parameters, ...)                                                                    \
  template <int MODE>                                                                                            \
  TW_INLINE void tw_load_box(unsigned to, unsigned barrier, const tw_tensor_map& map, TW_SPREAD parameters) {    \
    if constexpr (MODE == TW_NO_CLUSTERS) TW_LOAD_BOX(rank ".shared::cta", "", places, "", "n"(0), __VA_ARGS__); \
    if constexpr (MODE == TW_OWN) TW_LOAD_BOX(rank ".shared::cluster", "", places, "", "n"(0), __VA_ARGS__);     \
    if constexpr (MODE == TW_BOTH)                                                                               \
      TW_LOAD_BOX(rank ".shared::cluster", ".multicast::cluster", places, ", %3", "h"((short)3), __VA_ARGS__);   \
    if constexpr (MODE == TW_PAIRED)                                                                             \
      TW_LOAD_BOX(rank ".shared::cluster", ".cta_group::2", places, "", "n"(0), __VA_ARGS__);                    \
  }                                                                                                              \
  TW_INLINE void tw_store_box(unsigned from, const tw_tensor_map& map, TW_SPREAD parameters) {                   \
    asm volatile("cp.async.bulk.tensor." rank ".global.shared::cta.bulk_group [%1, " places "], [%0];"           \
                 ::"r"(from), "l"(&map), "n"(0), "n"(0), __VA_ARGS__ : "memory");                                \
  }
#define TW_SPREAD(...) __VA_ARGS__
TW_BOX("2d", "{%4, %5}", (int a, int b), "r"(a), "r"(b))
TW_BOX("3d", "{%4, %5, %6}", (int a, int b, int c), "r"(a), "r"(b), "r"(c))
TW_BOX("4d", "{%4, %5, %6, %7}", (int a, int b, int c, int d), "r"(a), "r"(b), "r"(c), "r"(d))
TW_BOX("5d", "{%4, %5, %6, %7, %8}", (int a, int b, int c, int d, int e), "r"(a), "r"(b), "r"(c), "r"(d), "r"(e))

TW_INLINE void tw_wait_until_boxes_are_read() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}
