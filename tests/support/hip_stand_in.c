// A libamdhip64 that runs nothing and records its calls. Triton's and FlyDSL's launchers use it too.
//
// STAND_IN_ARCH lists the devices, separated by commas. Loads, launches and allocations append a line of JSON to
// $STAND_IN_DIR/calls, and each code object is saved beside it. Like the real library, it lays arguments out
// as the code object's metadata note says.
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>

#include <elf.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_ARGUMENTS = 256, MAX_BYTES = 4096 };

struct module {
  char file[64], symbol[512];
  const unsigned char *image;
  size_t bytes;
  int device, count;
  unsigned offset[MAX_ARGUMENTS], size[MAX_ARGUMENTS];
};

static __thread int current;
static int modules;

static FILE *open_in_folder(const char *name) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", getenv("STAND_IN_DIR"), name);
  return fopen(path, "a");
}

static void record(const char *format, ...) {
  char line[3 * MAX_BYTES];
  va_list values;
  va_start(values, format);
  int length = vsnprintf(line, sizeof line, format, values);
  va_end(values);
  FILE *calls = open_in_folder("calls");
  if (!calls || write(fileno(calls), line, length) != length) abort();
  fclose(calls);
}

static const char *architecture(int device) {
  const char *at = getenv("STAND_IN_ARCH");
  for (; at && device; device--) at = strchr(at, ',') ? strchr(at, ',') + 1 : NULL;
  return at && *at ? at : NULL;
}

// The MessagePack integer after the next `key`; moves `at` past the key.
static unsigned number_after(const unsigned char **at, const unsigned char *end, const char *key) {
  const unsigned char *value = *at = (unsigned char *)memmem(*at, end - *at, key, strlen(key)) + strlen(key);
  return value[0] == 0xcd ? value[1] << 8 | value[2] : value[0] == 0xcc ? value[1] : value[0];
}

hipError_t hipInit(unsigned flags) { return hipSuccess; }
hipError_t hipDeviceSynchronize(void) { return hipSuccess; }
hipError_t hipGetLastError(void) { return hipSuccess; }
const char *hipGetErrorString(hipError_t error) { return "refused by the stand-in"; }
const char *hipGetErrorName(hipError_t error) { return "refused by the stand-in"; }
hipError_t hipDriverGetVersion(int *version) { return *version = HIP_VERSION, hipSuccess; }
hipError_t hipGetDevice(int *device) { return *device = current, hipSuccess; }
hipError_t hipModuleUnload(hipModule_t module) { return hipSuccess; }

hipError_t hipSetDevice(int device) {
  if (!architecture(device)) return hipErrorInvalidDevice;
  return current = device, hipSuccess;
}

hipError_t hipGetDeviceCount(int *count) {
  for (*count = 0; architecture(*count);) ++*count;
  return *count ? hipSuccess : hipErrorNoDevice;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int device) {
  const char *name = architecture(device);
  if (!name) return hipErrorInvalidDevice;
  memset(properties, 0, sizeof *properties);
  memcpy(properties->gcnArchName, name, strcspn(name, ","));
  properties->warpSize = name[3] == '9' ? 64 : 32;
  properties->sharedMemPerBlock = !strncmp(name, "gfx950", 6) ? 163840 : !strncmp(name, "gfx1250", 7) ? 327680 : 65536;
  properties->regsPerBlock = 131072;
  properties->multiProcessorCount = 256;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->clockRate = 2100000;
  properties->memoryClockRate = 1300000;
  properties->memoryBusWidth = 8192;
  properties->cooperativeLaunch = 1;
  return hipSuccess;
}

hipError_t hipModuleLoadData(hipModule_t *handle, const void *image) {
  if (getenv("STAND_IN_FORBID_LOADS")) return hipErrorNotSupported;
  const Elf64_Ehdr *elf = image;
  if (memcmp(image, ELFMAG, SELFMAG) || elf->e_machine != EM_AMDGPU) return hipErrorInvalidImage;
  struct module *module = calloc(1, sizeof *module);
  module->bytes = elf->e_shoff + elf->e_shnum * elf->e_shentsize;
  module->image = memcpy(malloc(module->bytes), image, module->bytes);
  module->device = current;
  snprintf(module->file, sizeof module->file, "%d-%d.hsaco", getpid(), __sync_fetch_and_add(&modules, 1));
  FILE *copy = open_in_folder(module->file);
  fwrite(image, 1, module->bytes, copy);
  fclose(copy);
  record("{\"call\": \"load\", \"file\": \"%s\", \"device\": %d}\n", module->file, current);
  return *handle = (hipModule_t)module, hipSuccess;
}

hipError_t hipModuleLoadDataEx(hipModule_t *handle, const void *image, unsigned count, hipJitOption *options,
                               void **values) {
  return hipModuleLoadData(handle, image);
}

hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t handle, const char *symbol) {
  struct module *module = memcpy(malloc(sizeof *module), handle, sizeof *module);
  snprintf(module->symbol, sizeof module->symbol, "%s", symbol);
  // The note's keys are sorted, so a kernel's arguments lie between the symbol before it and its own.
  const unsigned char *at = module->image, *last = at + module->bytes, *end;
  for (; (end = memmem(at, last - at, "\xa7.symbol", 8)); at = end + 8) {
    const char *name = (const char *)end + (end[8] == 0xda ? 11 : end[8] == 0xd9 ? 10 : 9);
    if (!strncmp(name, symbol, strlen(symbol)) && !strncmp(name + strlen(symbol), ".kd", 3)) break;
  }
  if (!end) return hipErrorNotFound;
  while (memmem(at, end - at, "\xa7.offset", 8)) {
    module->offset[module->count] = number_after(&at, end, "\xa7.offset");
    module->size[module->count] = number_after(&at, end, "\xa5.size");
    number_after(&at, end, ".value_kind");
    module->count += memcmp(at + 1, "hidden", 6) != 0;
  }
  return *function = (hipFunction_t)module, hipSuccess;
}

hipError_t hipFuncGetAttribute(int *value, hipFunction_attribute attribute, hipFunction_t function) {
  return *value = attribute == HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0, hipSuccess;
}

hipError_t hipPointerGetAttribute(void *result, hipPointer_attribute attribute, hipDeviceptr_t pointer) {
  if (attribute != HIP_POINTER_ATTRIBUTE_DEVICE_POINTER || getenv("STAND_IN_NO_HOST_MEMORY"))
    return hipErrorInvalidValue;
  return *(hipDeviceptr_t *)result = pointer, hipSuccess;
}

hipError_t hipMallocAsync(void **pointer, size_t size, hipStream_t stream) {
  record("{\"call\": \"allocate\", \"device\": %d, \"size\": %zu, \"stream\": %zu}\n", current, size, (size_t)stream);
  return *pointer = (void *)0x7000000, hipSuccess;
}

hipError_t hipFreeAsync(void *pointer, hipStream_t stream) {
  record("{\"call\": \"free\", \"device\": %d, \"address\": %zu, \"stream\": %zu}\n", current, (size_t)pointer,
         (size_t)stream);
  return hipSuccess;
}

static hipError_t launch(hipFunction_t function, HIP_LAUNCH_CONFIG c, int cluster, int cooperative, void **values) {
  struct module *module = (struct module *)function;
  if (module->device != current) return hipErrorInvalidDevice;
  if (c.gridDimY > 65535) return hipErrorInvalidConfiguration;
  unsigned char segment[MAX_BYTES] = {0};
  char hex[2 * MAX_BYTES + 1] = "";
  unsigned end = 0;
  for (int i = 0; i < module->count; i++) {
    memcpy(segment + module->offset[i], values[i], module->size[i]);
    end = module->offset[i] + module->size[i];
  }
  for (unsigned i = 0; i < end; i++) sprintf(hex + 2 * i, "%02x", segment[i]);
  record("{\"call\": \"launch\", \"file\": \"%s\", \"symbol\": \"%s\", \"device\": %d, \"grid\": [%u, %u, %u], "
         "\"block\": [%u, %u, %u], \"lds\": %u, \"stream\": %zu, \"cluster\": %d, \"cooperative\": %d, "
         "\"arguments\": \"%s\"}\n",
         module->file, module->symbol, current, c.gridDimX, c.gridDimY, c.gridDimZ, c.blockDimX, c.blockDimY,
         c.blockDimZ, c.sharedMemBytes, (size_t)c.hStream, cluster, cooperative, hex);
  return hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z, unsigned bx, unsigned by,
                                 unsigned bz, unsigned lds, hipStream_t stream, void **values, void **extra) {
  return launch(function, (HIP_LAUNCH_CONFIG){x, y, z, bx, by, bz, lds, stream}, 1, 0, values);
}

hipError_t hipModuleLaunchCooperativeKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z, unsigned bx,
                                            unsigned by, unsigned bz, unsigned lds, hipStream_t stream,
                                            void **values) {
  return launch(function, (HIP_LAUNCH_CONFIG){x, y, z, bx, by, bz, lds, stream}, 1, 1, values);
}

hipError_t hipDrvLaunchKernelEx(const HIP_LAUNCH_CONFIG *config, hipFunction_t function, void **values, void **extra) {
  int cluster = 1, cooperative = 0;
  for (unsigned i = 0; i < config->numAttrs; i++) {
    // These headers have no name yet for the cluster attribute.
    if (config->attrs[i].id == 4) memcpy(&cluster, &config->attrs[i].val, sizeof cluster);
    if (config->attrs[i].id == hipLaunchAttributeCooperative) cooperative = config->attrs[i].val.cooperative;
  }
  return launch(function, *config, cluster, cooperative, values);
}

hipError_t hipGetProcAddress(const char *name, void **function, int version, uint64_t flags,
                             hipDriverProcAddressQueryResult *status) {
#define OFFER(symbol) \
  if (!strcmp(name, #symbol)) return *function = (void *)symbol, hipSuccess;
  OFFER(hipGetLastError) OFFER(hipGetErrorString) OFFER(hipGetDeviceProperties) OFFER(hipModuleLoadDataEx)
  OFFER(hipModuleUnload) OFFER(hipModuleGetFunction) OFFER(hipFuncGetAttribute) OFFER(hipPointerGetAttribute)
  OFFER(hipModuleLaunchKernel) OFFER(hipModuleLaunchCooperativeKernel) OFFER(hipDrvLaunchKernelEx)
  OFFER(hipGetDevicePropertiesR0600)
  return hipErrorNotFound;
}
