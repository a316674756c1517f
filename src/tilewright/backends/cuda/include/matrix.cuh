// Four 8 x 8 matrices of 16-bit elements. Each lane gives the address of one row.
TW_INLINE void tw_load_matrices(unsigned* to, unsigned row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
}

TW_INLINE void tw_load_matrices_transposed(unsigned* to, unsigned row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
}

// Defines a function that adds a warp's product onto a 16 x 16 block, in two halves of 8 columns.
#define TW_MMA(name, Total, constraint, form)                                                  \
  TW_INLINE void name(Total* c, const unsigned* a, const unsigned* b) {                        \
    TW_EACH(half, 2) {                                                                         \
      asm volatile("mma.sync.aligned." form                                                    \
                   " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"          \
                   : constraint(c[0]), constraint(c[1]), constraint(c[2]), constraint(c[3])    \
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));        \
      c += 4, b += 2;                                                                          \
    }                                                                                          \
  }
