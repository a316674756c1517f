/* Loads each file that it is given, and prints the results or the failure. */
#include <stdio.h>

#include "model.h"

int main(int count, char **paths) {
  for (int at = 1; at < count; at++) {
    float in[2 * 24], out[2 * 40];
    tilewright_tensor x = {in, TILEWRIGHT_F32, 2, (int64_t[]){2, 24}};
    tilewright_tensor y = {out, TILEWRIGHT_F32, 2, (int64_t[]){2, 40}};
    model_handle *handle;
    for (int i = 0; i < 2 * 24; i++) in[i] = (float)(i % 5);
    int code = model_load(&handle, 0, paths[at]);
    if (!code) code = model_run(handle, &x, &y);
    if (code) printf("%d %s", code, model_error());
    for (int i = 0; !code && i < 2 * 40; i++) printf("%g ", out[i]);
    printf("\n");
    model_destroy(handle);
  }
  return 0;
}
