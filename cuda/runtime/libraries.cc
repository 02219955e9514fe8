#include "runtime/libraries.h"

#include <cudnn.h>
#include <dlfcn.h>
#include <link.h>
#include <nvrtc.h>

#include <filesystem>

namespace jcc {
namespace {

// cuDNN 9.8 to 9.10 were reported to return wrong convolutions without an error.
constexpr size_t kOldestCudnn = 91100;
constexpr const char* kInstallHint =
    "Install this package with its cuda12 or cuda13 extra, whichever matches JAX's CUDA plugin";

std::vector<std::string> library_folders;

// JAX's own copy comes first: a machine may have a second, older one on the system path.
void* open_any(const std::vector<std::string>& sonames, const std::string& hint) {
  for (const auto& soname : sonames) {
    if (void* handle = dlopen(soname.c_str(), RTLD_NOW | RTLD_NOLOAD)) return handle;
  }
  std::vector<std::string> paths;
  for (const auto& soname : sonames) {
    for (const auto& folder : library_folders) {
      std::error_code ignored;
      std::string path = folder + "/" + soname;
      if (std::filesystem::exists(path, ignored)) paths.push_back(path);
    }
  }
  paths.insert(paths.end(), sonames.begin(), sonames.end());
  std::string reasons;
  for (const auto& path : paths) {
    if (void* handle = dlopen(path.c_str(), RTLD_NOW)) return handle;
    reasons += std::string("\n  ") + dlerror();
  }
  throw std::runtime_error("cannot load " + sonames[0] + ". " + hint + "." + reasons);
}

std::string path_of(void* handle) {
  link_map* map = nullptr;
  return dlinfo(handle, RTLD_DI_LINKMAP, &map) == 0 ? map->l_name : "";
}

size_t call_for_number(void* cudnn, const char* symbol) {
  auto* function = reinterpret_cast<size_t (*)()>(dlsym(cudnn, symbol));
  if (!function) throw std::runtime_error(path_of(cudnn) + " has no " + symbol);
  return function();
}

std::string cudnn_version_text(size_t version) {
  return std::to_string(version / 10000) + "." + std::to_string(version / 100 % 100) + "." +
         std::to_string(version % 100);
}

void* open_cudnn() {
  void* handle = open_any({"libcudnn.so.9"}, kInstallHint);
  size_t version = call_for_number(handle, "cudnnGetVersion");
  if (version < kOldestCudnn) {
    throw std::runtime_error(path_of(handle) + " is cuDNN " + cudnn_version_text(version) +
                             ", and " + cudnn_version_text(kOldestCudnn) + " or newer is needed. " +
                             kInstallHint + ".");
  }
  return handle;
}

// cuDNN looks for NVRTC by name, so opening its version here also lets it find that copy.
void* open_nvrtc() {
  std::vector<std::string> sonames = {"libnvrtc.so.13", "libnvrtc.so.12"};
  try {
    size_t cuda = call_for_number(library_handle(Library::kCudnn), "cudnnGetCudartVersion");
    sonames = {"libnvrtc.so." + std::to_string(cuda / 1000)};
  } catch (const std::runtime_error&) {
    // Compiling needs no cuDNN, and whatever does need it reports its absence.
  }
  void* handle = open_any(sonames, kInstallHint);
  // NVRTC opens its companion by name, which fails outside the system path unless it is loaded.
  int major = 0, minor = 0;
  if (auto* version = reinterpret_cast<decltype(&nvrtcVersion)>(dlsym(handle, "nvrtcVersion"))) {
    version(&major, &minor);
    auto builtins = "libnvrtc-builtins.so." + std::to_string(major) + "." + std::to_string(minor);
    dlopen(std::filesystem::path(path_of(handle)).replace_filename(builtins).c_str(), RTLD_NOW);
  }
  return handle;
}

}  // namespace

void set_library_folders(std::vector<std::string> folders) { library_folders = std::move(folders); }

void* library_handle(Library library) {
  if (library == Library::kDriver) {
    static void* driver = open_any({"libcuda.so.1"}, "Install the NVIDIA driver");
    return driver;
  }
  if (library == Library::kCudnn) {
    static void* cudnn = open_cudnn();
    return cudnn;
  }
  static void* nvrtc = open_nvrtc();
  return nvrtc;
}

void* library_symbol(Library library, const char* symbol) {
  if (void* address = dlsym(library_handle(library), symbol)) return address;
  throw std::runtime_error(library_path(library) + " has no " + symbol + ": upgrade it");
}

std::string library_path(Library library) { return path_of(library_handle(library)); }

std::string library_version(Library library) {
  if (library == Library::kCudnn) {
    return cudnn_version_text(JCC_FUNCTION(kCudnn, cudnnGetVersion)());
  }
  int major = 0, minor = 0;
  if (library == Library::kNvrtc) {
    JCC_FUNCTION(kNvrtc, nvrtcVersion)(&major, &minor);
  } else {
    JCC_DRIVER(cuDriverGetVersion, &major);
    minor = major % 1000 / 10;
    major /= 1000;
  }
  return std::to_string(major) + "." + std::to_string(minor);
}

void check_driver(CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  JCC_FUNCTION(kDriver, cuGetErrorString)(result, &reason);
  std::string message = std::string(call) + ": " + (reason ? reason : "unknown error");
  if (result == CUDA_ERROR_OUT_OF_MEMORY) throw OutOfMemory(message);
  throw std::runtime_error(message);
}

}  // namespace jcc
