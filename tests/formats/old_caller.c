/* Compiled against the header that 0.1.0 exported. */
#include <stdio.h>

#include "affine.h"

int main(void) {
  float x[] = {1, 2, 3, 4, 5, 6}, w[] = {1, 0, 0, 1, 10, 100}, y[4];
  int32_t count[] = {7, 8};
  int64_t shape[2];
  tilewright_tensor X = {x, TILEWRIGHT_F32, 2, (int64_t[]){2, 3}};
  tilewright_tensor W = {w, TILEWRIGHT_F32, 2, (int64_t[]){3, 2}};
  tilewright_tensor Count = {count, TILEWRIGHT_I32, 1, (int64_t[]){2}};
  tilewright_tensor Y = {y, TILEWRIGHT_F32, 2, shape};
  affine_handle *handle;
  if (affine_abi_version() != TILEWRIGHT_ABI_VERSION || affine_create(&handle, 1, &W)) return 1;
  if (affine_shapes(handle, &X, &Count, shape) || affine_run(handle, &X, &Count, &Y)) return 2;
  printf("%g %g %g %g %d %d\n", y[0], y[1], y[2], y[3], count[0], count[1]);
  Count.dtype = TILEWRIGHT_U32;
  if (affine_run(handle, &X, &Count, &Y) != TILEWRIGHT_BAD_DTYPE) return 3;
  puts(affine_error());
  affine_destroy(handle);
  return 0;
}
