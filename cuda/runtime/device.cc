#include "runtime/device.h"

#include <algorithm>
#include <map>
#include <memory>

namespace jcc {

namespace {

constexpr int64_t kReserveBytes = 512 << 20;

struct {
  int architecture, shared_bytes;
} imitated;

void take_imitated_limits(Device& device) {
  if (imitated.architecture > device.architecture) {
    throw std::runtime_error("JAX_CUDNN_CONV_ARCHITECTURE is " +
                             std::to_string(imitated.architecture) + ", but " + device.name +
                             " is sm_" + std::to_string(device.architecture) +
                             " and cannot run a later architecture's code");
  }
  device.architecture = imitated.architecture;
  device.shared_bytes = std::min(device.shared_bytes, imitated.shared_bytes);
}

}  // namespace

void Device::imitate(int architecture, int shared_bytes) {
  imitated = {architecture, shared_bytes};
}

bool Device::imitating() { return imitated.architecture > 0; }

int64_t Device::free_memory() const {
  size_t free, total;
  JCC_DRIVER(cuMemGetInfo, &free, &total);
  return free;
}

bool Device::has_free_memory(int64_t bytes) const { return free_memory() >= bytes + kReserveBytes; }

void Device::require_free_memory(int64_t bytes) const {
  if (!has_free_memory(bytes))
    throw OutOfMemory(std::to_string(free_memory() >> 20) + " MiB are free");
}

Device& Device::of(CUcontext context) {
  static std::mutex mutex;
  static auto& devices = *new std::map<CUcontext, std::unique_ptr<Device>>;
  std::lock_guard lock(mutex);
  if (auto found = devices.find(context); found != devices.end()) return *found->second;

  auto device = std::make_unique<Device>();
  device->context = context;
  DeviceScope scope(*device);
  CUdevice id;
  JCC_DRIVER(cuCtxGetDevice, &id);
  auto attribute = [&](CUdevice_attribute which) {
    int value;
    JCC_DRIVER(cuDeviceGetAttribute, &value, which, id);
    return value;
  };
  char name[256];
  JCC_DRIVER(cuDeviceGetName, name, sizeof name, id);
  device->name = name;
  device->architecture = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                         attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  device->multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  device->shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  // The clock is in kHz, and the bus moves its bits twice in a cycle.
  device->bytes_per_microsecond = attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) / 1e3 * 2 *
                                  attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8;
  device->actual_architecture = device->architecture;
  if (imitating()) take_imitated_limits(*device);
  JCC_DRIVER(cuStreamCreate, &device->trial_stream, CU_STREAM_NON_BLOCKING);
  return *(devices[context] = std::move(device));
}

Device& Device::of(CUstream stream) {
  CUcontext context;
  JCC_DRIVER(cuStreamGetCtx, stream, &context);
  return of(context);
}

Device& Device::of_ordinal(int ordinal) {
  JCC_DRIVER(cuInit, 0);
  CUdevice id;
  JCC_DRIVER(cuDeviceGet, &id, ordinal);
  CUcontext context;
  JCC_DRIVER(cuDevicePrimaryCtxRetain, &context, id);
  return of(context);
}

}  // namespace jcc
