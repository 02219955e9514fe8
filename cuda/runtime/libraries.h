// The driver, cuDNN and NVRTC, opened on first use so that one build serves CUDA 12 and 13.
#pragma once

#include <cuda.h>

#include <stdexcept>
#include <string>
#include <vector>

namespace jcc {

enum class Library { kDriver, kCudnn, kNvrtc };

// Folders to try after the copies that are already loaded and before the system path.
void set_library_folders(std::vector<std::string> folders);

// These throw an error that names the fix when the library is missing or unusable.
void* library_handle(Library library);
void* library_symbol(Library library, const char* symbol);
std::string library_version(Library library);
std::string library_path(Library library);

struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

void check_driver(CUresult result, const char* call);

}  // namespace jcc

// The extra level lets cuda.h's macros rename a function to its current version first.
#define JCC_NAME_OF(function) #function
#define JCC_FUNCTION(library, function)                                     \
  ([] {                                                                     \
    static auto* pointer = reinterpret_cast<decltype(&function)>(           \
        jcc::library_symbol(jcc::Library::library, JCC_NAME_OF(function))); \
    return pointer;                                                         \
  }())
#define JCC_DRIVER(function, ...) \
  jcc::check_driver(JCC_FUNCTION(kDriver, function)(__VA_ARGS__), #function)
