// Takes the place of the CUDA driver, with eight like cards whose kernels do nothing. Every output
// reads as zeros, so every engine is right, and times are random, so no two tunings need agree.
//
// CAPABILITY sets the cards' architecture, LAP_MICROSECONDS how long each timing takes, and
// RUN_MICROSECONDS what it reads. Their memory is as fast as an H100's.
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <random>
#include <vector>

namespace {

constexpr int kCards = 8;
thread_local std::vector<intptr_t> contexts;  // A card's ordinal, plus one.
std::atomic<int> laps[kCards], allocations, cubins, ptx_modules;

int setting(const char* name, int otherwise) {
  const char* value = getenv(name);
  return value ? atoi(value) : otherwise;
}

template <typename T, typename Value>
int give(T* result, Value value) {
  *result = value;
  return 0;
}

}  // namespace

extern "C" {

int laps_on(int card) { return laps[card]; }
int allocated() { return allocations; }
int loaded_cubins() { return cubins; }
int loaded_ptx() { return ptx_modules; }

int cuDriverGetVersion(int* version) { return give(version, 13000); }
int cuDeviceGet(int* card, int ordinal) { return give(card, ordinal); }
int cuDevicePrimaryCtxRetain(intptr_t* context, int card) { return give(context, card + 1); }
int cuCtxPushCurrent_v2(intptr_t context) { return contexts.push_back(context), 0; }
int cuCtxPopCurrent_v2(intptr_t*) { return contexts.pop_back(), 0; }
int cuCtxGetDevice(int* card) { return give(card, contexts.back() - 1); }
int cuDeviceGetName(char* name, int, int) { return strcpy(name, "Stand-in"), 0; }
int cuMemGetInfo_v2(size_t* free, size_t*) { return give(free, size_t{1} << 34); }
int cuMemAlloc_v2(intptr_t* memory, size_t) { return give(memory, 256 * ++allocations); }
int cuMemcpyDtoHAsync_v2(void* to, intptr_t, size_t bytes) { return memset(to, 0, bytes), 0; }
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks) { return give(blocks, 4); }

int cuDeviceGetAttribute(int* value, int attribute) {
  constexpr int kMajor = 75, kMinor = 76, kSharedBytes = 97, kMemoryKilohertz = 36, kBusBits = 37;
  int capability = setting("CAPABILITY", 90);
  if (attribute == kMajor) return give(value, capability / 10);
  if (attribute == kMinor) return give(value, capability % 10);
  if (attribute == kMemoryKilohertz) return give(value, 2619000);
  if (attribute == kBusBits) return give(value, 5120);
  return give(value, attribute == kSharedBytes ? 227 << 10 : 128);
}

int cuModuleLoadData(intptr_t* module, const char* code) {
  return give(module, strncmp(code, "\177ELF", 4) ? ++ptx_modules : ++cubins);
}

int cuEventElapsedTime(float* milliseconds) {
  ++laps[contexts.back() - 1];
  usleep(setting("LAP_MICROSECONDS", 0));
  return give(milliseconds,
              setting("RUN_MICROSECONDS", 100 + std::random_device()() % 500) / 1000.0);
}

#define SUCCEEDS(function) \
  int function() { return 0; }
SUCCEEDS(cuInit)
SUCCEEDS(cuStreamCreate)
SUCCEEDS(cuStreamSynchronize)
SUCCEEDS(cuEventCreate)
SUCCEEDS(cuEventDestroy_v2)
SUCCEEDS(cuEventRecord)
SUCCEEDS(cuMemFree_v2)
SUCCEEDS(cuMemsetD8Async)
SUCCEEDS(cuModuleGetFunction)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuLaunchKernel)
SUCCEEDS(cuLaunchKernelEx)

// cuDNN's heuristics leave out the engines that compile unless the driver has these.
#define UNSUPPORTED(function) \
  int function() { return 801; }
UNSUPPORTED(cuGetErrorName)
UNSUPPORTED(cuGetErrorString)
UNSUPPORTED(cuCtxGetCurrent)
UNSUPPORTED(cuCtxGetLimit)
UNSUPPORTED(cuCtxPopCurrent)
UNSUPPORTED(cuCtxPushCurrent)
UNSUPPORTED(cuStreamGetCtx)
UNSUPPORTED(cuLinkCreate)
UNSUPPORTED(cuLinkAddData)
UNSUPPORTED(cuLinkComplete)
UNSUPPORTED(cuLinkDestroy)
UNSUPPORTED(cuLaunchCooperativeKernel)
UNSUPPORTED(cuDeviceGetCount)
UNSUPPORTED(cuLibraryLoadData)
UNSUPPORTED(cuLibraryLoadFromFile)
UNSUPPORTED(cuLibraryGetKernel)
UNSUPPORTED(cuLibraryUnload)
UNSUPPORTED(cuKernelSetAttribute)
UNSUPPORTED(cuKernelGetAttribute)
UNSUPPORTED(cuKernelGetFunction)
UNSUPPORTED(cuOccupancyMaxPotentialClusterSize)
// NVRTC calls this one if there is a driver.
UNSUPPORTED(cuGetExportTable)
}
