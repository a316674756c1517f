// These order a thread's asynchronous work on tensor memory with its barriers.
TW_INLINE void tw_before_sync() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }

TW_INLINE void tw_after_sync() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

// True for one thread of the warp. The assembler then keeps its values in uniform registers.
TW_INLINE bool tw_is_elected() {
  int is_elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(is_elected));
  return is_elected;
}

// The same address in the first block of a pair.
TW_INLINE unsigned tw_in_leader(unsigned address) {
  asm("mapa.shared::cluster.u32 %0, %0, 0;" : "+r"(address));
  return address;
}

// Arrives once this thread's products so far have ended; for a pair, in both blocks.
template <int BLOCKS> TW_INLINE void tw_commit(unsigned barrier) {
  if constexpr (BLOCKS == 1)
    asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(barrier) : "memory");
  else
    asm volatile("tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], %1;"
                 ::"r"(barrier), "h"((short)3) : "memory");
}

// A ring between the threads that compute and one that issues products. Its stages are in tensor memory.
template <int STAGES, int BLOCKS> struct tw_channel : tw_ring<STAGES, 1> {
  __device__ unsigned empty() const { return this->full() + 8; }
  __device__ void set_up(int fillers, int emptiers) const {
    TW_EACH(i, 2 * STAGES) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(this->barriers + 8 * i), "r"(i % 2 ? emptiers : fillers) : "memory");
    }
  }
  __device__ void wait_until_full() const { tw_wait_for_phase(this->full(), this->phase), tw_after_sync(); }
  __device__ void wait_until_empty() const {
    if constexpr (BLOCKS == 1)
      tw_wait_for_phase(empty(), this->phase ^ 1);
    else
      asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1; "
                   "@!done bra again; }" ::"r"(empty()), "r"(this->phase ^ 1) : "memory");
    tw_after_sync();
  }
  __device__ void signal(unsigned barrier) {
    tw_before_sync();
    if constexpr (BLOCKS == 1)
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
    else
      asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(tw_in_leader(barrier)) : "memory");
    this->advance();
  }
  __device__ void commit(unsigned barrier) { tw_commit<BLOCKS>(barrier), this->advance(); }
};

// The block's columns of tensor memory. Whichever way its `THREADS` leave the kernel, they free them.
template <int COLUMNS, int THREADS, int BLOCKS> struct tw_tensor_memory {
  unsigned base;
  static __device__ void allocate(unsigned to) {
    __syncwarp();
    asm volatile("tcgen05.alloc.cta_group::%2.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(to), "n"(COLUMNS), "n"(BLOCKS) : "memory");
    asm volatile("tcgen05.relinquish_alloc_permit.cta_group::%0.sync.aligned;" ::"n"(BLOCKS) : "memory");
  }
  __device__ ~tw_tensor_memory() {
    tw_before_sync(), tw_sync_consumers<THREADS>(), tw_after_sync();
    if (threadIdx.x < 32)
      asm volatile("tcgen05.dealloc.cta_group::%2.sync.aligned.b32 %0, %1;" ::"r"(base), "n"(COLUMNS), "n"(BLOCKS) : "memory");
  }
};

TW_INLINE void tw_wait_for_stores() { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }

// The descriptors of `tcgen05` are those of `wgmma`, with a version.
TW_INLINE tw_matrix tw_versioned(tw_matrix matrix) { return matrix | 1ULL << 46; }

// 32 rows of 16 bytes go to four columns of every warp's lanes. The products that follow wait for it.
TW_INLINE void tw_copy_scales(unsigned to, unsigned from) {
  const tw_matrix rows = tw_versioned((tw_matrix)(128 >> 4) << 32 | (from >> 4 & 0x3fff));
  asm volatile("tcgen05.cp.cta_group::1.32x128b.warpx4 [%0], %1;" ::"r"(to), "l"(rows) : "memory");
}

// A barrier of the first `THREADS`, which tells each whether any has it.
template <int THREADS> TW_INLINE bool tw_any(unsigned has) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; bar.red.or.pred p, 1, %1, p; selp.b32 %0, 1, 0, p; }"
               : "+r"(has) : "n"(THREADS) : "memory");
  return has;
}

// Each scale of the first word gives its sign to its 16 codes, if this thread `owns` them. That word
// then goes last, so a loop over the words indexes no register.
template <int N> TW_INLINE void tw_move_signs(unsigned (&words)[N], unsigned codes, bool owns) {
  const unsigned scales = words[0];
  TW_ROLLED for (int i = 0; owns && i < 8; i++) {
    if (scales >> (i / 2 * 8 + 7) & 1) {
      unsigned word;
      tw_load<1, unsigned>(&word, codes ^ 4 * i);
      word ^= 0x88888888;
      tw_store<1, unsigned>(codes ^ 4 * i, &word);
    }
  }
  TW_EACH(i, N - 1) words[i] = words[i + 1];
  words[N - 1] = scales & 0x7f7f7f7f;
}

// Of each four lanes, two hold the scales of a block: of its first eight rows or columns, and its last.
struct tw_scales { unsigned word; short holders; };

// As `TW_MMA`. It takes the scales from `byte` on.
#define TW_SCALED_MMA(name, form)                                                                        \
  TW_INLINE void name(float* c, const unsigned* a, const unsigned* b, tw_scales of_a, tw_scales of_b, short byte) { \
    TW_EACH(half, 2) {                                                                                   \
      asm volatile("mma.sync.aligned." form " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "            \
                   "{%0, %1, %2, %3}, %10, {%12, %13}, %11, {%12, %14};"                                 \
                   : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                      \
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(of_a.word),   \
                     "r"(of_b.word), "h"(byte), "h"(of_a.holders), "h"((short)(2 * of_b.holders + half))); \
      c += 4, b += 2;                                                                                    \
    }                                                                                                    \
  }
