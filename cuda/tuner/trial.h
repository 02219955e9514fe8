// Times and checks engines on private buffers of random data: XLA's may alias live inputs.
#pragma once

#include <cmath>
#include <list>

#include "engines/engine.h"
#include "runtime/kernel.h"

namespace jcc {

class Trial {
 public:
  struct Verdict {
    std::string fault;   // Empty if the engine is right.
    bool wrong = false;  // It fails on finite data, which is worth a warning.
  };

  // Throws OutOfMemory unless there is room for a trial, which makes its candidates worth building.
  static void require_room(Device& device, const Problem& problem);
  static std::vector<KernelSource> kernels(const Problem& problem);
  // Compiles what a trial needs, and must come first: planning a reference takes turns on the
  // device.
  static void prepare(Device& device, const Problem& problem);

  // Waits for its turn on the device. Throws OutOfMemory if the buffers are not to be had.
  Trial(Device& device, const Problem& problem);
  ~Trial();

  // Microseconds a run on the device. Beyond `hopeless`, they are only rough.
  double time(const Engine& engine, int repeats, double hopeless = INFINITY);
  // Compares outputs, poisoned beforehand, with an independent engine's: all of a small problem's
  // and a sample of a large one's.
  Verdict check(const Engine& engine);

 private:
  using Values = std::vector<std::vector<double>>;  // By output.
  struct Lap {
    double running, queuing;  // Microseconds on the device and on the host.
  };

  CUdeviceptr allocate(int64_t bytes);
  // From element `first` on, with a NaN every `nan_period` elements unless that is 0.
  void fill(const Operand& input, int64_t first = 0, int64_t nan_period = 0);
  bool handles_nan_in(const Engine& engine, const Operand& input, int64_t channel);
  void poison_outputs(Role spared = kRoleCount);
  Lap lap(const Engine& engine, int repeats, double head_start);
  Values read_outputs();
  Values outputs_of(const Engine& engine);
  Values reference();
  // The largest error, over the one allowed. NaN if an output is.
  double excess(const Values& found, const Values& expected) const;
  bool same_nans(const Values& found, const Values& expected) const;

  Device& device_;
  Problem problem_;
  std::lock_guard<std::mutex> turn_;
  const Module& module_;
  CUstream stream_;
  Owned<CUevent> start_, stop_;
  std::list<Owned<CUdeviceptr>> memory_;
  Buffers buffers_{};
  CUdeviceptr gathered_;
};

}  // namespace jcc
