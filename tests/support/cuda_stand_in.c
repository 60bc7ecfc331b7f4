// A libcuda for one sm_90 that runs nothing. It appends a line of JSON to $STAND_IN_DIR/calls for each launch.
// Like the real one, it refuses a thread with no context, and more shared memory than a function has opted in to.
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>

static __thread CUcontext context;

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { return *count = 1, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *result) { return *result = context, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext next) { return context = next, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *device) { return *device = 0, context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *result, CUdevice device) { return *result = (CUcontext)8, CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult error, const char **text) { return *text = "refused by the stand-in", CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute name, CUfunction function) { return *value = 0, CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute name, CUdevice device) {
  *value = name == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR            ? 9
           : name == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? 232448
           : name == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT              ? 132
                                                                           : 0;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  int *shared_limit = malloc(sizeof *shared_limit);
  *shared_limit = 48 * 1024;
  return *module = (CUmodule)shared_limit, context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *symbol) {
  return *function = (CUfunction)module, CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute name, int value) {
  if (name == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) *(int *)function = value;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **values, void **extra) {
  if (!context) return CUDA_ERROR_INVALID_CONTEXT;
  if (c->sharedMemBytes > *(unsigned *)function) return CUDA_ERROR_INVALID_VALUE;
  int cluster = 1, cooperative = 0, early_start = 0;
  for (CUlaunchAttribute *a = c->attrs; a < c->attrs + c->numAttrs; a++) {
    if (a->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) cluster = a->value.clusterDim.x;
    if (a->id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE) cooperative = a->value.cooperative;
    if (a->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) early_start = 1;
  }
  char path[4096];
  snprintf(path, sizeof path, "%s/calls", getenv("STAND_IN_DIR"));
  FILE *calls = fopen(path, "a");
  fprintf(calls,
          "{\"call\": \"launch\", \"grid\": [%u, %u, %u], \"block\": [%u, %u, %u], \"lds\": %u, \"stream\": %zu, "
          "\"cluster\": %d, \"cooperative\": %d, \"early_start\": %d, \"first\": %zu}\n",
          c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ, c->sharedMemBytes,
          (size_t)c->hStream, cluster, cooperative, early_start, *(size_t *)values[0]);
  return fclose(calls), CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned bx, unsigned by, unsigned bz,
                        unsigned lds, CUstream stream, void **values, void **extra) {
  return cuLaunchKernelEx(&(CUlaunchConfig){x, y, z, bx, by, bz, lds, stream}, function, values, extra);
}
