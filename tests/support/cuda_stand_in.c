// A libcuda that runs nothing and records its calls. Triton's launcher can use it too.
//
// STAND_IN_CUDA_ARCH lists the devices, separated by commas (default: sm_90), and STAND_IN_CUDA_VERSION is the
// driver's version. Loads, launches, allocations and tensor maps each append a line of JSON to $STAND_IN_DIR/calls,
// and each cubin is saved beside it. Like the real library, it lays arguments out as the cubin's parameter table says,
// and rejects a thread with no context, and more shared memory than a function has opted in to.
#include <cuda.h>

#include <elf.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_PARAMETERS = 256, MAX_PARAMETER_BYTES = 4096, DEFAULT_SHARED = 48 * 1024, MAX_SHARED = 227 * 1024 };
// Records of a `.nv.info` section, as `cuobjdump -elf` names them.
enum { EIFMT_SVAL = 4, EIATTR_KPARAM_INFO = 0x17, EIATTR_KPARAM_INFO_V2 = 0x45 };

struct CUctx_st {
  char unused;
};

struct CUmod_st {
  char file[64];
  unsigned char *image;
  CUcontext context;
};

struct CUfunc_st {
  CUmodule module;
  char *symbol;
  unsigned count, shared_limit, cluster_limit;
  unsigned offset[MAX_PARAMETERS], size[MAX_PARAMETERS];
};

// A real tensor map is opaque. This one holds all the inputs, so two maps are equal only if their inputs were.
struct tensor_map {
  uint64_t address, flags, strides[4];
  uint32_t shape[5];
  uint16_t box[5];
  uint8_t steps[5], type, rank, interleave, swizzle, promotion, fill;
};

static struct CUctx_st primary_contexts[16];
static __thread CUcontext context;

#define NEED_CONTEXT \
  if (!context) return CUDA_ERROR_INVALID_CONTEXT

// The buffer holds a whole record, so the lines of several threads do not mix.
static FILE *append_to(const char *name) {
  static __thread char buffer[8 * MAX_PARAMETER_BYTES];
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", getenv("STAND_IN_DIR"), name);
  FILE *file = fopen(path, "a");
  if (!file || setvbuf(file, buffer, _IOFBF, sizeof buffer)) abort();
  return file;
}

static FILE *begin_record(const char *call) {
  FILE *log = append_to("calls");
  fprintf(log, "{\"call\": \"%s\", \"device\": %td", call, context - primary_contexts);
  return log;
}

static CUresult end_record(FILE *log) { return fputs("}\n", log), fclose(log), CUDA_SUCCESS; }

static void log_bytes(FILE *log, const char *key, const unsigned char *bytes, size_t count) {
  fprintf(log, ", \"%s\": \"", key);
  for (size_t i = 0; i < count; i++) fprintf(log, "%02x", bytes[i]);
  fputc('"', log);
}

#define LOG_LIST(log, key, items, count) \
  do { \
    fputs(", \"" key "\": [", log); \
    for (unsigned i = 0; i < (count); i++) fprintf(log, "%s%zu", i ? ", " : "", (size_t)(items)[i]); \
    fputc(']', log); \
  } while (0)

// The compute capability, such as 90, or 0 if there is no such device.
static int capability(int device) {
  const char *names = getenv("STAND_IN_CUDA_ARCH") ?: "sm_90";
  for (; (names = strstr(names, "sm_")); names += 3)
    if (!device--) return atoi(names + 3);
  return 0;
}

CUresult cuInit(unsigned flags) { return capability(0) ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
CUresult cuGetErrorString(CUresult error, const char **text) { return *text = "refused by the stand-in", CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *result) { return *result = context, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext next) { return context = next, CUDA_SUCCESS; }
CUresult cuCtxSynchronize(void) { return context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }

// Triton's launcher links against these, and does not call them in a launch.
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuDriverGetVersion(int *version) {
  return *version = atoi(getenv("STAND_IN_CUDA_VERSION") ?: "13000"), CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
  for (*count = 0; capability(*count);) ++*count;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  return *device = ordinal, capability(ordinal) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *result, CUdevice device) {
  return *result = primary_contexts + device, CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
  NEED_CONTEXT;
  return *device = context - primary_contexts, CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute name, CUdevice device) {
  if (!capability(device)) return CUDA_ERROR_INVALID_DEVICE;
  switch (name) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = capability(device) / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = capability(device) % 10; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = MAX_SHARED; break;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: *value = 65536; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 132; break;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: *value = 32; break;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: *value = 1980000; break;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: *value = 2619000; break;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: *value = 5120; break;
    default: *value = 0;
  }
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *result, const void *image) {
  static int loaded;
  NEED_CONTEXT;
  if (getenv("STAND_IN_FORBID_LOADS")) return CUDA_ERROR_NOT_SUPPORTED;
  const Elf64_Ehdr *elf = image;
  if (memcmp(image, ELFMAG, SELFMAG) || elf->e_machine != EM_CUDA) return CUDA_ERROR_INVALID_IMAGE;
  // Either table of headers may come last.
  size_t bytes = elf->e_phoff > elf->e_shoff ? elf->e_phoff + elf->e_phnum * elf->e_phentsize
                                             : elf->e_shoff + elf->e_shnum * elf->e_shentsize;
  CUmodule module = *result = malloc(sizeof *module);
  *module = (struct CUmod_st){.image = memcpy(malloc(bytes), image, bytes), .context = context};
  snprintf(module->file, sizeof module->file, "%d-%d.cubin", getpid(), __sync_fetch_and_add(&loaded, 1));
  FILE *saved = append_to(module->file);
  fwrite(image, bytes, 1, saved);
  fclose(saved);
  FILE *log = begin_record("load");
  fprintf(log, ", \"file\": \"%s\"", module->file);
  return end_record(log);
}

// The section `.nv.info.SYMBOL`, which describes that kernel, or NULL.
static const Elf64_Shdr *kernel_info(const unsigned char *image, const char *symbol) {
  const Elf64_Ehdr *elf = (const void *)image;
  const Elf64_Shdr *sections = (const void *)(image + elf->e_shoff);
  for (int i = 0; i < elf->e_shnum; i++) {
    const char *name = (const char *)image + sections[elf->e_shstrndx].sh_offset + sections[i].sh_name;
    if (!strncmp(name, ".nv.info.", 9) && !strcmp(name + 9, symbol)) return sections + i;
  }
  return NULL;
}

CUresult cuModuleGetFunction(CUfunction *result, CUmodule module, const char *symbol) {
  const Elf64_Shdr *info = kernel_info(module->image, symbol);
  if (!info) return CUDA_ERROR_NOT_FOUND;
  CUfunction function = *result = malloc(sizeof *function);
  *function = (struct CUfunc_st){module, strdup(symbol), .shared_limit = DEFAULT_SHARED, .cluster_limit = 8};
  for (size_t at = 0; at < info->sh_size;) {
    const struct {
      uint8_t format, attribute;
      uint16_t length;
      uint32_t index;
      uint16_t ordinal, offset;
      uint32_t bits;
    } *record = (const void *)(module->image + info->sh_offset + at);
    at += record->format == EIFMT_SVAL ? 4 + record->length : 4;
    int is_v2 = record->attribute == EIATTR_KPARAM_INFO_V2;
    if (record->attribute != EIATTR_KPARAM_INFO && !is_v2) continue;
    function->offset[record->ordinal] = record->offset;
    function->size[record->ordinal] = is_v2 ? record->bits & 0xffff : record->bits >> 18;
    function->count++;
  }
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute name, CUfunction function) {
  return *value = name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0, CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute name, int value) {
  if (name == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= MAX_SHARED) function->shared_limit = value;
  else if (name == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) function->cluster_limit = value ? 16 : 8;
  else return CUDA_ERROR_INVALID_VALUE;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *result, CUpointer_attribute name, CUdeviceptr pointer) {
  if (name != CU_POINTER_ATTRIBUTE_DEVICE_POINTER || getenv("STAND_IN_NO_HOST_MEMORY")) return CUDA_ERROR_INVALID_VALUE;
  return *(CUdeviceptr *)result = pointer, CUDA_SUCCESS;
}

CUresult cuMemAllocAsync(CUdeviceptr *pointer, size_t size, CUstream stream) {
  NEED_CONTEXT;
  *pointer = 0x7000000;
  FILE *log = begin_record("allocate");
  fprintf(log, ", \"size\": %zu, \"stream\": %zu", size, (size_t)stream);
  return end_record(log);
}

CUresult cuMemFreeAsync(CUdeviceptr pointer, CUstream stream) {
  NEED_CONTEXT;
  FILE *log = begin_record("free");
  fprintf(log, ", \"address\": %llu, \"stream\": %zu", pointer, (size_t)stream);
  return end_record(log);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *result, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *shape, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  NEED_CONTEXT;
  if ((size_t)result % 64 || (size_t)address % 16 || rank < 1 || rank > 5) return CUDA_ERROR_INVALID_VALUE;
  struct tensor_map *map = memset(result, 0, sizeof *result);
  for (unsigned i = 0; i < rank; i++) {
    if (!shape[i] || !box[i] || box[i] > 256 || (i && strides[i - 1] % 16)) return CUDA_ERROR_INVALID_VALUE;
    map->shape[i] = shape[i], map->box[i] = box[i], map->steps[i] = steps[i];
    if (i) map->strides[i - 1] = strides[i - 1];
  }
  map->address = (size_t)address, map->type = type, map->rank = rank;
  map->interleave = interleave, map->swizzle = swizzle, map->promotion = promotion, map->fill = fill;
  map->flags = 1 << 21;  // The bit that callers must clear for a small tensor, up to CUDA 13.1.
  FILE *log = begin_record("tensor_map");
  fprintf(log, ", \"address\": %zu, \"type\": %d, \"interleave\": %d, \"swizzle\": %d, \"promotion\": %d, \"fill\": %d",
          (size_t)address, type, interleave, swizzle, promotion, fill);
  LOG_LIST(log, "shape", shape, rank);
  LOG_LIST(log, "strides", strides, rank - 1);
  LOG_LIST(log, "box", box, rank);
  LOG_LIST(log, "steps", steps, rank);
  log_bytes(log, "bytes", (const void *)result, sizeof *result);
  return end_record(log);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **values, void **extra) {
  NEED_CONTEXT;
  if (function->module->context != context) return CUDA_ERROR_INVALID_HANDLE;
  if (c->sharedMemBytes > function->shared_limit || c->gridDimY > 65535) return CUDA_ERROR_INVALID_VALUE;
  unsigned cluster = 1, cluster_policy = 0, cooperative = 0, early_start = 0;
  for (CUlaunchAttribute *a = c->attrs; a < c->attrs + c->numAttrs; a++) {
    switch (a->id) {
      case CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION: cluster = a->value.clusterDim.x; break;
      case CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE:
        cluster_policy = a->value.clusterSchedulingPolicyPreference;
        break;
      case CU_LAUNCH_ATTRIBUTE_COOPERATIVE: cooperative = a->value.cooperative; break;
      case CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION:
        early_start = a->value.programmaticStreamSerializationAllowed;
        break;
      default: return CUDA_ERROR_INVALID_VALUE;
    }
  }
  if (cluster > function->cluster_limit || c->gridDimX % cluster) return CUDA_ERROR_INVALID_CLUSTER_SIZE;

  union {
    unsigned char bytes[MAX_PARAMETER_BYTES];
    size_t first;
  } arguments = {0};
  size_t end = 0;
  for (unsigned i = 0; i < function->count; i++) {
    end = function->offset[i] + function->size[i];
    memcpy(arguments.bytes + function->offset[i], values[i], function->size[i]);
  }
  FILE *log = begin_record("launch");
  fprintf(log, ", \"file\": \"%s\", \"symbol\": \"%s\", \"grid\": [%u, %u, %u], \"block\": [%u, %u, %u]",
          function->module->file, function->symbol, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY,
          c->blockDimZ);
  fprintf(log, ", \"lds\": %u, \"stream\": %zu, \"cluster\": %u, \"cluster_policy\": %u", c->sharedMemBytes,
          (size_t)c->hStream, cluster, cluster_policy);
  fprintf(log, ", \"cooperative\": %u, \"early_start\": %u, \"first\": %zu", cooperative, early_start, arguments.first);
  LOG_LIST(log, "offsets", function->offset, function->count);
  LOG_LIST(log, "sizes", function->size, function->count);
  log_bytes(log, "arguments", arguments.bytes, end);
  return end_record(log);
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned bx, unsigned by, unsigned bz,
                        unsigned lds, CUstream stream, void **values, void **extra) {
  return cuLaunchKernelEx(&(CUlaunchConfig){x, y, z, bx, by, bz, lds, stream}, function, values, extra);
}
