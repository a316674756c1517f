/* `affine`, exported by Tilewright 0.1.0. */
/* Compile affine.c with -O2 -std=gnu11 -w -Wno-psabi -fwrapv -fno-strict-aliasing -fno-math-errno -ffp-contract=fast -mavx2 -mfma -mf16c -mtune=skylake -pthread, and link with -pthread -lm. */
#ifndef TILEWRIGHT_affine_H
#define TILEWRIGHT_affine_H

#include <stdint.h>

/* What all exported programs share. */
#ifndef TILEWRIGHT_ABI_VERSION
#define TILEWRIGHT_ABI_VERSION 1

/* What each function returns. */
enum {
  TILEWRIGHT_OK = 0,
  TILEWRIGHT_BAD_SHAPE = 1,    /* a wrong rank or size */
  TILEWRIGHT_BAD_DTYPE = 2,
  TILEWRIGHT_BAD_ARGUMENT = 3, /* a null, misaligned or overlapping pointer */
  TILEWRIGHT_BAD_DATA = 4,     /* a check failed as the program ran, such as that of an index */
  TILEWRIGHT_NO_MEMORY = 5,
  TILEWRIGHT_BAD_DEVICE = 6    /* the processor lacks an instruction, or CUDA failed */
};

/* An element of BOOL or F4E2M1 takes a byte. */
enum {
  TILEWRIGHT_F32 = 1, TILEWRIGHT_F16 = 2, TILEWRIGHT_BF16 = 3, TILEWRIGHT_BOOL = 4,
  TILEWRIGHT_I8 = 5, TILEWRIGHT_I16 = 6, TILEWRIGHT_I32 = 7, TILEWRIGHT_I64 = 8,
  TILEWRIGHT_U8 = 9, TILEWRIGHT_U16 = 10, TILEWRIGHT_U32 = 11, TILEWRIGHT_U64 = 12,
  TILEWRIGHT_FP8E4M3 = 13, TILEWRIGHT_FP8E5M2 = 14, TILEWRIGHT_F8E8M0 = 15, TILEWRIGHT_F4E2M1 = 16
};

/* A dense tensor in row-major order. `shape` has `rank` entries, and is always on the host. */
typedef struct {
  void *data;
  int32_t dtype, rank;
  const int64_t *shape;
} tilewright_tensor;

#elif TILEWRIGHT_ABI_VERSION != 1
#error "another header was exported with another version of the ABI: export both again"
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef struct affine_handle affine_handle;

/* The TILEWRIGHT_ABI_VERSION that the library was built with. */
int affine_abi_version(void);

/* Makes a handle. The weights' data must stay as it is until it is destroyed. */
int affine_create(
    affine_handle **handle,
    int threads, /* 0 for one on each core */
    const tilewright_tensor *w_ /* f32 [3, 2] */
);

/* Gives the shape of each result for these arguments, whose data is not read. */
int affine_shapes(
    const affine_handle *handle,
    const tilewright_tensor *x_, /* f32 [2, 3] */
    const tilewright_tensor *count_, /* i32 [2], updated in place to result 1 */
    int64_t *result_0_shape /* room for 2, or null */
);

/* Writes the results. Any number of threads may run one handle at once. */
int affine_run(
    const affine_handle *handle,
    const tilewright_tensor *x_, /* f32 [2, 3] */
    const tilewright_tensor *count_, /* i32 [2], updated in place to result 1 */
    const tilewright_tensor *result_0_ /* f32 [2, 2] */
);

/* Frees a handle, which may be null. */
void affine_destroy(
    affine_handle *handle
);

/* Why this thread's last failed call failed. */
const char *affine_error(void);

#ifdef __cplusplus
}
#endif
#endif
