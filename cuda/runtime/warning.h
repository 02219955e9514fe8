#pragma once

#include <cstdio>
#include <mutex>
#include <set>
#include <string>

namespace jcc {

// Prints the first warning of each topic. It goes to stderr because XLA's threads cannot safely
// take Python's lock.
inline void warn_once(const std::string& topic, const std::string& message) {
  static std::mutex mutex;
  static auto& seen = *new std::set<std::string>;
  std::lock_guard lock(mutex);
  if (seen.insert(topic).second) {
    std::fprintf(stderr, "jax_cudnn_conv warning: %s\n", message.c_str());
  }
}

}  // namespace jcc
