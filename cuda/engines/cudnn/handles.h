// cuDNN handles, which no two threads may use at once.
#pragma once

#include <cudnn.h>

#include <condition_variable>
#include <map>

#include "runtime/device.h"

namespace jcc {

class CudnnHandles {
 public:
  static CudnnHandles& of(Device& device) {
    static std::mutex mutex;
    static auto& all = *new std::map<Device*, CudnnHandles>;
    std::lock_guard lock(mutex);
    return all.try_emplace(&device, device).first->second;
  }

  // cuDNN asks that the first handle be made alone.
  explicit CudnnHandles(Device& device) { spare_[kBuilding] = {create(device)}; }

  // Kept apart, since a handle that has launched still names a stream of XLA's.
  enum Use { kBuilding, kLaunching };

  // The handle outlives the loan, since plans built with it may refer to it.
  class Loan {
   public:
    explicit Loan(Device& device, Use use = kBuilding)
        : owner_(of(device)), spare_(owner_.spare_[use]) {
      std::unique_lock lock(owner_.lending_);
      // Builders take turns rather than spend the last memory on handles.
      if (use == kBuilding && spare_.empty() && !device.has_free_memory(0))
        owner_.returned_.wait(lock, [&] { return !spare_.empty(); });
      if (spare_.empty()) {
        lock.unlock();
        handle_ = create(device);
      } else {
        handle_ = spare_.back();
        spare_.pop_back();
      }
    }
    ~Loan() {
      std::lock_guard lock(owner_.lending_);
      spare_.push_back(handle_);
      owner_.returned_.notify_all();
    }
    Loan(const Loan&) = delete;
    operator cudnnHandle_t() const { return handle_; }

   private:
    CudnnHandles& owner_;
    std::vector<cudnnHandle_t>& spare_;
    cudnnHandle_t handle_;
  };

  static cudnnHandle_t launching_on(Device& device, CUstream stream) {
    cudnnHandle_t handle = of_this_thread(device);
    check(JCC_FUNCTION(kCudnn, cudnnSetStream)(handle, stream), "cudnnSetStream");
    return handle;
  }

  // Call it before a capture, which making a handle would spoil.
  static void prepare_thread(Device& device) {
    if (!device.has_cudnn_plans) return;
    DeviceScope scope(device);
    of_this_thread(device);
  }

  // For a thread that never captures, so that all the trials need only one handle.
  static void release_thread(Device& device) { loans().erase(&device); }

 private:
  static std::map<Device*, Loan>& loans() {
    thread_local std::map<Device*, Loan> of_this_thread;
    return of_this_thread;
  }

  // A handle's own events and streams stay in a capture until that ends, and the driver crashes if
  // another thread uses them meanwhile. So a lock around each launch would not do.
  static cudnnHandle_t of_this_thread(Device& device) {
    return loans().try_emplace(&device, device, kLaunching).first->second;
  }

  static void check(cudnnStatus_t status, const std::string& call) {
    if (status == CUDNN_STATUS_SUCCESS) return;
    std::string message = call + ": " + JCC_FUNCTION(kCudnn, cudnnGetErrorString)(status);
    if (status == CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED) throw OutOfMemory(message);
    throw std::runtime_error(message);
  }

  static cudnnHandle_t create(Device& device) {
    library_handle(Library::kNvrtc);
    cudnnHandle_t handle;
    cudnnStatus_t status = JCC_FUNCTION(kCudnn, cudnnCreate)(&handle);
    // It calls a lack of memory an internal error.
    if (status != CUDNN_STATUS_SUCCESS) device.require_free_memory(0);
    check(status, "cudnnCreate");
    return handle;
  }

  std::vector<cudnnHandle_t> spare_[2];  // By use.
  std::mutex lending_;
  std::condition_variable returned_;
};

}  // namespace jcc
