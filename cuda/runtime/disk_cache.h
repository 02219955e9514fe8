// Tuning results and compiled kernels, kept between processes. docs/formats.md gives the format.
// A cache that cannot be read or written costs time and one warning, never an error.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace jcc::disk_cache {

constexpr uint64_t kMaxBytes = uint64_t{1} << 30;

// Empty when nothing is to be kept.
std::string folder();
std::optional<std::string> load(const std::string& key);
void store(const std::string& key, std::string_view value);
// Removes the least recently used entries until the rest fit.
void trim(uint64_t max_bytes);

struct Summary {
  uint64_t bytes;
  std::string key, value;  // Their beginnings. Empty if the entry is damaged.
};
// Of every entry. Unlike `load`, it does not count as a use.
std::vector<Summary> summaries();

// Held while an entry is made, so that processes which share the folder wait for one result.
// It ends with its holder, and is not had at all where the folder has no locks.
class Claim {
 public:
  explicit Claim(const std::string& key);
  ~Claim();
  Claim(const Claim&) = delete;

 private:
  bool set_lock(short type) const;

  int file_ = -1;
  int64_t byte_;
};

// FNV-1a. It guards against accidents; the folder's permissions guard against other users.
uint64_t fingerprint(std::string_view bytes);

}  // namespace jcc::disk_cache
