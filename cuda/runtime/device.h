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
  int architecture;  // 90 for sm_90.
  int multiprocessors;
  int shared_bytes;       // The most that one block can have.
  std::mutex timing;      // Held while engines are timed, so that trials do not disturb each other.
  CUstream trial_stream;  // Never destroyed: a cuDNN handle keeps the last stream that it ran on.
  std::atomic<bool> has_cudnn_plans = false;

  static Device& of(CUcontext context);
  static Device& of(CUstream stream);
  static Device& of_ordinal(int ordinal);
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
