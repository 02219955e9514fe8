#include "tuner/records.h"

#include <cmath>
#include <map>
#include <sstream>

#include "runtime/disk_cache.h"
#include "runtime/kernel.h"

namespace jcc {
namespace {

// Raise it when an engine's name or saved form changes meaning, or when old choices would be poor.
constexpr int kTunerRevision = 6;

}  // namespace

std::string record_key(const Device& device, const Problem& problem) {
  // On a card that cuDNN no longer serves, the installed one may be too old for us to open.
  bool cudnn = problem.offers(kCudnnFamily.name);
  std::ostringstream key;
  key << "plan " << kTunerRevision << " " << device.name << " sm_" << device.architecture << " x"
      << device.multiprocessors << " driver " << library_version(Library::kDriver) << " cudnn "
      << (cudnn ? library_version(Library::kCudnn) : "none") << " nvrtc "
      << library_version(Library::kNvrtc) << " sources " << kernel_sources_fingerprint() << "\n"
      << problem.json();
  return key.str();
}

void remember(const std::string& key, const Choice& choice) {
  std::string saved;
  try {
    saved = choice.engine->save();
  } catch (const std::exception&) {
    // The name alone still spares the next process the timing.
  }
  auto nanoseconds = std::llround(choice.microseconds * 1000);
  disk_cache::store(key, choice.name + "\n" + std::to_string(nanoseconds) + "\n" + saved);
}

std::optional<Record> recall(const std::string& key) {
  std::optional<std::string> entry = disk_cache::load(key);
  if (!entry) return std::nullopt;
  std::istringstream lines(*entry);
  std::string name;
  int64_t nanoseconds;
  if (!std::getline(lines, name) || !(lines >> nanoseconds) || lines.get() != '\n') return {};
  return Record{name, nanoseconds / 1000.0, entry->substr(size_t(lines.tellg()))};
}

Agreement& Agreement::on(const std::string& key) {
  static std::mutex mutex;
  static auto& all = *new std::map<std::string, Agreement>;
  std::lock_guard lock(mutex);
  return all[key];
}

}  // namespace jcc
