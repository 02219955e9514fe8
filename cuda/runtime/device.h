// One GPU, and owners for what the driver hands out on it.
#pragma once

#include <atomic>
#include <mutex>
#include <string>

#include "runtime/libraries.h"

namespace jcc {

// Devices live until the process ends, since the driver may be gone by the time statics are
// destroyed.
struct Device {
  CUcontext context;
  std::string name;
  int architecture;         // 90 for sm_90. Our kernels are written for this one,
  int actual_architecture;  // and cuDNN's for this. They differ only under `imitate`.
  int multiprocessors;
  int shared_bytes;  // The most that one block can have.
  double bytes_per_microsecond;
  std::mutex timing;      // Held while engines are timed, so that trials do not disturb each other.
  CUstream trial_stream;  // Never destroyed: a cuDNN handle keeps the last stream that it ran on.
  std::atomic<bool> has_cudnn_plans = false;

  // These need the device to be current. Both keep a reserve, since cuDNN loads its kernels late
  // and can crash when they do not fit.
  bool has_free_memory(int64_t bytes) const;
  void require_free_memory(int64_t bytes) const;  // Throws OutOfMemory.

  // Libraries report a lack of memory in many ways, so any failure without it counts as one.
  template <typename Work>
  auto blaming_memory(const Work& work) const {
    try {
      return work();
    } catch (const OutOfMemory&) {
      throw;
    } catch (const std::runtime_error& error) {
      if (free_memory() < kExhaustedBytes) throw OutOfMemory(error.what());
      throw;
    }
  }

  // The developer's switch: devices opened from now on take an earlier architecture's limits, and
  // our kernels reach them as its PTX.
  static void imitate(int architecture, int shared_bytes);
  static bool imitating();

  static Device& of(CUcontext context);
  static Device& of(CUstream stream);
  static Device& of_ordinal(int ordinal);

 private:
  static constexpr int64_t kExhaustedBytes = 64 << 20;
  int64_t free_memory() const;
};

// Makes a device current on this thread for the scope.
class DeviceScope {
 public:
  explicit DeviceScope(const Device& device) { JCC_DRIVER(cuCtxPushCurrent, device.context); }
  ~DeviceScope() {
    CUcontext popped;
    JCC_FUNCTION(kDriver, cuCtxPopCurrent)(&popped);
  }
  DeviceScope(const DeviceScope&) = delete;
};

// Releases a driver object when it goes out of scope.
template <typename Handle>
class Owned {
 public:
  explicit Owned(CUresult (*release)(Handle)) : release_(release) {}
  ~Owned() {
    if (handle_) release_(handle_);
  }
  Owned(const Owned&) = delete;

  Handle* address() { return &handle_; }
  operator Handle() const { return handle_; }

 private:
  Handle handle_{};
  CUresult (*release_)(Handle);
};

}  // namespace jcc
