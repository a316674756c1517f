/* Launches the program's kernels through the CUDA runtime. */

#include <cuda.h>
#include <cuda_runtime.h>

static int abi_cuda(cudaError_t error) {
  if (error == cudaSuccess) return 0;
  cudaGetLastError();
  return abi_fail(error == cudaErrorMemoryAllocation ? TILEWRIGHT_NO_MEMORY : TILEWRIGHT_BAD_DEVICE,
                  "CUDA failed: %s", cudaGetErrorString(error));
}

/* The memory of one call: a place for each tensor, each temporary, and last the status. */
struct abi_call {
  cudaStream_t stream;
  char *buffers[ABI_TENSORS + ABI_TEMPORARIES + 1] = {};
  char *prepared[ABI_PREPARED + 1] = {};
  void *workspace = nullptr;

  ~abi_call() {
    if (workspace) cudaFreeAsync(workspace, stream);
  }

  char *status() const { return buffers[ABI_TENSORS + ABI_TEMPORARIES]; }

  /* For the launches that a handle makes once. Any stream may still be writing the weights. */
  int open(abi_state *state, const tilewright_tensor *const *x, const size_t *sizes) {
    int device;
    ABI_TRY(abi_cuda(cudaGetDevice(&device)));
    for (int at = 0; at < ABI_TENSORS; at++) buffers[at] = x[at] ? (char *)x[at]->data : nullptr;
    for (int at = 0; at < ABI_PREPARED; at++) {
      ABI_TRY(abi_cuda(cudaMalloc(&state->prepared[at], sizes[at])));
      prepared[at] = (char *)state->prepared[at];
    }
    return ABI_PREPARED ? abi_cuda(cudaDeviceSynchronize()) : 0;
  }

  int begin(const abi_state *state, const tilewright_tensor *const *x, const abi_int *sizes) {
    for (int at = 0; at < ABI_PREPARED; at++) prepared[at] = (char *)state->prepared[at];
    for (int at = 0; at < ABI_TENSORS; at++) buffers[at] = (char *)x[abi_homes[at]]->data;
    abi_int starts[ABI_TEMPORARIES + 2] = {0};
    for (int at = 0; at <= ABI_TEMPORARIES; at++)
      starts[at + 1] = starts[at] + (abi_max(0, sizes[at]) + 255) / 256 * 256;
    if (const abi_int total = starts[ABI_TEMPORARIES + 1])
      ABI_TRY(abi_cuda(cudaMallocAsync(&workspace, (size_t)abi_min(total, INT64_MAX), stream)));
    for (int at = 0; at <= ABI_TEMPORARIES; at++)
      buffers[ABI_TENSORS + at] = (char *)workspace + (size_t)starts[at];
    const size_t bytes = (size_t)sizes[ABI_TEMPORARIES];
    return bytes ? abi_cuda(cudaMemsetAsync(status(), 0, bytes, stream)) : 0;
  }

  int launch(const void *kernel, abi_int blocks, int threads, int shared, bool dependent,
             void **arguments) const {
    if (blocks > INT32_MAX)
      return abi_fail(TILEWRIGHT_BAD_SHAPE, "at these sizes a kernel needs too many blocks");
    if (shared > 48 * 1024)
      ABI_TRY(abi_cuda(
          cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared)));
    cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config = {dim3((unsigned)blocks), dim3(threads), (size_t)shared,
                                       stream, &early, dependent};
    return abi_cuda(cudaLaunchKernelExC(&config, kernel, arguments));
  }

  /* Waits for the stream. */
  int read(void *to, const char *from, size_t bytes) const {
    ABI_TRY(abi_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream)));
    return abi_cuda(cudaStreamSynchronize(stream));
  }

  int check() const {
    int64_t words[ABI_STATUS_WORDS];
    ABI_TRY(read(words, status(), sizeof words));
    return words[0] ? abi_explain(words) : 0;
  }
};

/* Describes a tensor to the copy engine. The driver is found at run time, and need not be linked. */
static inline int abi_map(CUtensorMap *map, CUtensorMapDataType type, int rank, char *address,
                          const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                          const cuuint32_t *steps, CUtensorMapSwizzle swizzle) {
  static const auto encode = [] {
    void *found = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault);
    return (decltype(&cuTensorMapEncodeTiled))found;
  }();
  if (encode && !encode(map, type, rank, address, sizes, strides, box, steps,
                        CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE))
    return 0;
  return abi_fail(TILEWRIGHT_BAD_DEVICE, "the driver cannot describe a tensor to the copy engine");
}

#ifdef ABI_WEIGHTS
static int abi_place(abi_state *state) {
  ABI_TRY(abi_cuda(cudaMalloc(&state->placed, ABI_FILE_BYTES)));
  ABI_TRY(abi_cuda(cudaMemcpy(state->placed, state->file, ABI_FILE_BYTES, cudaMemcpyHostToDevice)));
  munmap(state->file, ABI_FILE_BYTES);
  state->file = nullptr;
  return abi_cuda(cudaStreamSynchronize(nullptr)); /* a copy from pageable memory may be in flight */
}
#endif

static void abi_close(abi_state *state) {
#ifdef ABI_WEIGHTS
  if (state->placed) cudaFree(state->placed);
#endif
  for (void *each : state->prepared)
    if (each) cudaFree(each);
}
