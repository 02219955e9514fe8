// The tuner's choices, as other devices and other processes learn of them.
#pragma once

#include <optional>

#include "tuner/tuner.h"

namespace jcc {

struct Record {
  std::string name;
  double microseconds;
  std::string saved;  // From Engine::save. Without it the engine is built again by its name.
};

// The same for every device of one kind.
std::string record_key(const Device& device, const Problem& problem);

// In the disk cache.
void remember(const std::string& key, const Choice& choice);
std::optional<Record> recall(const std::string& key);

// Among this process's devices: the first to come chooses, while the others wait.
struct Agreement {
  static Agreement& on(const std::string& key);

  std::mutex choosing;
  std::optional<Record> record;
};

}  // namespace jcc
