// cuDNN handles, which no two threads may use at once.
#pragma once

#include <cudnn.h>

#include <map>

#include "device.h"

namespace jcc {

class CudnnHandles {
 public:
  static CudnnHandles& of(Device& device) {
    static std::mutex mutex;
    static auto& all = *new std::map<Device*, CudnnHandles>;
    std::lock_guard lock(mutex);
    return all.try_emplace(&device).first->second;
  }

  CudnnHandles() : launcher_(create()) {}

  // Launches share one handle, made up front because making one cannot be captured. Its lock also
  // keeps a plan from being run by two threads at once.
  template <typename Launch>
  void launch(CUstream stream, Launch launch) {
    std::lock_guard lock(launching_);
    check(JCC_FUNCTION(kCudnn, cudnnSetStream)(launcher_, stream), "cudnnSetStream");
    launch(launcher_);
  }

  // A handle to build plans with. It outlives the loan, since those plans may refer to it.
  class Loan {
   public:
    explicit Loan(Device& device) : owner_(of(device)) {
      std::unique_lock lock(owner_.lending_);
      if (owner_.spare_.empty()) {
        lock.unlock();
        handle_ = create();
      } else {
        handle_ = owner_.spare_.back();
        owner_.spare_.pop_back();
      }
    }
    ~Loan() {
      std::lock_guard lock(owner_.lending_);
      owner_.spare_.push_back(handle_);
    }
    Loan(const Loan&) = delete;
    operator cudnnHandle_t() const { return handle_; }

   private:
    CudnnHandles& owner_;
    cudnnHandle_t handle_;
  };

 private:
  static void check(cudnnStatus_t status, const std::string& call) {
    if (status == CUDNN_STATUS_SUCCESS) return;
    throw std::runtime_error(call + ": " + JCC_FUNCTION(kCudnn, cudnnGetErrorString)(status));
  }

  static cudnnHandle_t create() {
    library_handle(Library::kNvrtc);
    cudnnHandle_t handle;
    check(JCC_FUNCTION(kCudnn, cudnnCreate)(&handle), "cudnnCreate");
    return handle;
  }

  cudnnHandle_t launcher_;
  std::vector<cudnnHandle_t> spare_;
  std::mutex launching_, lending_;
};

}  // namespace jcc
