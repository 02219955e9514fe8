// Compiles the .cu templates with NVRTC, and launches them.
#pragma once

#include <memory>
#include <string>

#include "problem/problem.h"
#include "runtime/device.h"

namespace jcc {

void set_kernel_folder(std::string folder);
// Changes whenever a kernel's source does.
std::string kernel_sources_fingerprint();

using Table = std::vector<std::vector<int64_t>>;

// A translation unit: the constants that specialise a template, then the template.
class KernelSource {
 public:
  KernelSource(std::string file, Dtype dtype);
  KernelSource& define(const std::string& macro, const std::string& value = "");
  KernelSource& constant(const std::string& name, int64_t value);
  KernelSource& constants(std::initializer_list<std::pair<const char*, int64_t>> named);
  KernelSource& list(const std::string& name, const std::vector<int64_t>& values);
  KernelSource& table(const std::string& name, const Table& rows);
  std::string text() const;

 private:
  std::string file_, head_;
};

// Returns a cubin, or PTX for a card that NVRTC does not know, and keeps it on disk. Needs no GPU.
std::string compile(const std::string& source, int architecture, bool as_ptx = Device::imitating());
bool is_compiled(const KernelSource& source, int architecture);

class Kernel {
 public:
  explicit Kernel(CUfunction function) : function_(function) {}

  template <typename... Arguments>
  void launch(CUstream stream, int64_t blocks, int threads, const Arguments&... arguments) const {
    void* addresses[] = {const_cast<Arguments*>(&arguments)...};
    start(stream, blocks, threads, addresses);
  }
  // On Hopper its launch then overlaps the kernel before it. It must call wait_for_previous_kernel.
  void start_early(const Device& device);
  int blocks_per_multiprocessor(int threads) const;
  int registers() const;
  // Gives every launch this much dynamic shared memory.
  void use_shared_memory(int bytes);

 private:
  void start(CUstream stream, int64_t blocks, int threads, void** arguments) const;

  CUfunction function_;
  int shared_bytes_ = 0;
  bool early_ = false;
};

// Compiled code, loaded on the current device.
class Module {
 public:
  explicit Module(const std::string& code);
  Kernel kernel(const char* name) const;

  // For templates that do not depend on the shape: loaded once, and never unloaded.
  static const Module& shared(Device& device, const KernelSource& source);

 private:
  Owned<CUmodule> module_;
};

}  // namespace jcc
