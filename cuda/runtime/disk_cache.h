// Tuning results and compiled kernels, kept between processes. docs/design.md gives the format.
// A cache that cannot be read or written costs time and one warning, never an error.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace jcc::disk_cache {

constexpr uint64_t kMaxBytes = uint64_t{1} << 30;

// Empty when nothing is to be kept.
std::string folder();
std::optional<std::string> load(const std::string& key);
void store(const std::string& key, std::string_view value);
// Removes the least recently used entries until the rest fit.
void trim(uint64_t max_bytes);

// FNV-1a. It guards against accidents; the folder's permissions guard against other users.
uint64_t fingerprint(std::string_view bytes);

}  // namespace jcc::disk_cache
