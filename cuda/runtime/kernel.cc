#include "runtime/kernel.h"

#include <nvrtc.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

#include "runtime/compile_slot.h"
#include "runtime/disk_cache.h"

namespace jcc {
namespace {

std::string kernel_folder;

const std::map<std::string, std::string>& kernel_files() {
  static const auto& files = *[] {
    auto texts = std::make_unique<std::map<std::string, std::string>>();
    std::error_code error;
    for (const auto& entry : std::filesystem::directory_iterator(kernel_folder, error)) {
      std::ostringstream text;
      text << std::ifstream(entry.path()).rdbuf();
      (*texts)[entry.path().filename()] = text.str();
    }
    if (texts->empty()) {
      throw std::runtime_error("no kernel sources in " + kernel_folder + ": reinstall the package");
    }
    return texts.release();
  }();
  return files;
}

void check_nvrtc(nvrtcResult result, const std::string& detail = "") {
  if (result == NVRTC_SUCCESS) return;
  throw std::runtime_error(JCC_FUNCTION(kNvrtc, nvrtcGetErrorString)(result) + detail);
}

struct Target {
  bool ptx;  // Which the driver compiles as it loads it, for any card since that architecture.
  std::vector<std::string> options;
};

Target target_for(int architecture, bool as_ptx) {
  int count;
  check_nvrtc(JCC_FUNCTION(kNvrtc, nvrtcGetNumSupportedArchs)(&count));
  std::vector<int> known(count);
  check_nvrtc(JCC_FUNCTION(kNvrtc, nvrtcGetSupportedArchs)(known.data()));
  int nearest = 0;
  for (int one : known) {
    if (one <= architecture) nearest = std::max(nearest, one);
  }
  if (!nearest) {
    throw std::runtime_error("NVRTC " + library_version(Library::kNvrtc) +
                             " cannot compile for sm_" + std::to_string(architecture) +
                             ". Install the cuda12 extra.");
  }
  bool ptx = nearest != architecture || as_ptx;
  std::string name = (ptx ? "compute_" : "sm_") + std::to_string(nearest);
  if (architecture == 90) name += "a";  // With the instructions that only Hopper has.
  return {ptx,
          {"--gpu-architecture=" + name, "--std=c++17", "--device-as-default-execution-space"}};
}

std::string run_nvrtc(const std::string& source, const Target& target) {
  std::vector<const char*> names, texts;
  for (const auto& [file, text] : kernel_files()) {
    names.push_back(file.c_str());
    texts.push_back(text.c_str());
  }
  CompileSlot slot;
  nvrtcProgram program;
  check_nvrtc(JCC_FUNCTION(kNvrtc, nvrtcCreateProgram)(&program, source.c_str(), "specialised.cu",
                                                       names.size(), texts.data(), names.data()));
  std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> owner(
      &program, JCC_FUNCTION(kNvrtc, nvrtcDestroyProgram));

  std::vector<const char*> options;
  for (const std::string& option : target.options) options.push_back(option.c_str());
  nvrtcResult result =
      JCC_FUNCTION(kNvrtc, nvrtcCompileProgram)(program, options.size(), options.data());
  size_t size;
  if (result != NVRTC_SUCCESS) {
    check_nvrtc(JCC_FUNCTION(kNvrtc, nvrtcGetProgramLogSize)(program, &size));
    std::string log(size, '\0');
    check_nvrtc(JCC_FUNCTION(kNvrtc, nvrtcGetProgramLog)(program, log.data()));
    check_nvrtc(result, std::string("\n") + log.c_str());
  }
  auto* get_size =
      target.ptx ? JCC_FUNCTION(kNvrtc, nvrtcGetPTXSize) : JCC_FUNCTION(kNvrtc, nvrtcGetCUBINSize);
  auto* get = target.ptx ? JCC_FUNCTION(kNvrtc, nvrtcGetPTX) : JCC_FUNCTION(kNvrtc, nvrtcGetCUBIN);
  check_nvrtc(get_size(program, &size));
  std::string code(size, '\0');
  check_nvrtc(get(program, code.data()));
  return code;
}

std::string cache_key(const std::string& source, int architecture, const Target& target) {
  std::string key =
      "kernel sm_" + std::to_string(architecture) + " nvrtc " + library_version(Library::kNvrtc);
  for (const std::string& option : target.options) key += " " + option;
  return key + " sources " + kernel_sources_fingerprint() + "\n" + source;
}

std::string braced(const std::vector<int64_t>& values) {
  std::string text = "{";
  for (int64_t value : values) text += std::to_string(value) + ",";
  return text + "}";
}

}  // namespace

void set_kernel_folder(std::string folder) { kernel_folder = std::move(folder); }

std::string kernel_sources_fingerprint() {
  static const uint64_t fingerprint = [] {
    std::string all;
    for (const auto& [file, text] : kernel_files()) all += file + text;
    return disk_cache::fingerprint(all);
  }();
  return std::to_string(fingerprint);
}

KernelSource::KernelSource(std::string file, Dtype dtype) : file_(std::move(file)) {
  define("ELEMENT", name(dtype));
}

KernelSource& KernelSource::define(const std::string& macro, const std::string& value) {
  head_ += "#define " + macro + " " + value + "\n";
  return *this;
}

KernelSource& KernelSource::constant(const std::string& name, int64_t value) {
  head_ += "constexpr int " + name + " = " + std::to_string(value) + ";\n";
  return *this;
}

KernelSource& KernelSource::constants(
    std::initializer_list<std::pair<const char*, int64_t>> named) {
  for (auto [name, value] : named) constant(name, value);
  return *this;
}

KernelSource& KernelSource::list(const std::string& name, const std::vector<int64_t>& values) {
  head_ += "__device__ constexpr int " + name + "[] = " + braced(values) + ";\n";
  return *this;
}

KernelSource& KernelSource::table(const std::string& name, const Table& rows) {
  head_ += "__device__ constexpr int " + name + "[][" + std::to_string(rows[0].size()) + "] = {";
  for (const auto& row : rows) head_ += braced(row) + ",";
  head_ += "};\n";
  return *this;
}

std::string KernelSource::text() const { return head_ + "#include \"" + file_ + "\"\n"; }

std::string compile(const std::string& source, int architecture, bool as_ptx) {
  Target target = target_for(architecture, as_ptx);
  std::string key = cache_key(source, architecture, target);
  if (auto code = disk_cache::load(key)) return *code;
  disk_cache::Claim claim(key);
  if (auto code = disk_cache::load(key)) return *code;  // Another thread has just compiled it.
  std::string code = run_nvrtc(source, target);
  disk_cache::store(key, code);
  return code;
}

bool is_compiled(const KernelSource& source, int architecture) {
  Target target = target_for(architecture, Device::imitating());
  return disk_cache::load(cache_key(source.text(), architecture, target)).has_value();
}

void Kernel::start_early(const Device& device) { early_ = device.architecture == 90; }

void Kernel::start(CUstream stream, int64_t blocks, int threads, void** arguments) const {
  CUlaunchAttribute overlap{CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  overlap.value.programmaticStreamSerializationAllowed = 1;
  CUlaunchConfig config{
      unsigned(blocks), 1,        1,     unsigned(threads), 1, 1, unsigned(shared_bytes_),
      stream,           &overlap, early_};
  JCC_DRIVER(cuLaunchKernelEx, &config, function_, arguments, nullptr);
}

int Kernel::blocks_per_multiprocessor(int threads) const {
  int blocks;
  JCC_DRIVER(cuOccupancyMaxActiveBlocksPerMultiprocessor, &blocks, function_, threads, 0);
  return std::max(blocks, 1);
}

int Kernel::registers() const {
  int count;
  JCC_DRIVER(cuFuncGetAttribute, &count, CU_FUNC_ATTRIBUTE_NUM_REGS, function_);
  return count;
}

void Kernel::use_shared_memory(int bytes) {
  JCC_DRIVER(cuFuncSetAttribute, function_, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes);
  shared_bytes_ = bytes;
}

Module::Module(const std::string& code) : module_(JCC_FUNCTION(kDriver, cuModuleUnload)) {
  JCC_DRIVER(cuModuleLoadData, module_.address(), code.data());
}

Kernel Module::kernel(const char* name) const {
  CUfunction function;
  JCC_DRIVER(cuModuleGetFunction, &function, module_, name);
  return Kernel(function);
}

const Module& Module::shared(Device& device, const KernelSource& source) {
  struct Entry {
    std::mutex loading;
    std::unique_ptr<Module> module;
  };
  static std::mutex mutex;
  static auto& entries = *new std::map<std::pair<Device*, std::string>, Entry>;
  std::string text = source.text();
  std::unique_lock lock(mutex);
  Entry& entry = entries[{&device, text}];
  lock.unlock();

  std::lock_guard loading(entry.loading);
  if (!entry.module) {
    entry.module = std::make_unique<Module>(compile(text, device.architecture));
  }
  return *entry.module;
}

}  // namespace jcc
