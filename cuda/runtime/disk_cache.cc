#include "runtime/disk_cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <thread>
#include <tuple>

#include "runtime/warning.h"

namespace jcc::disk_cache {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMagic = "jax_cudnn_conv cache 1\n";
constexpr size_t kChecksumLength = 16;
constexpr uint64_t kMaxEntryBytes = uint64_t{64} << 20;
constexpr uint64_t kBytesBetweenTrims = uint64_t{32} << 20;
constexpr size_t kSummaryBytes = 4096;
// A holder may have been stopped, so a claim is not waited for without end.
constexpr auto kPatience = std::chrono::minutes(5);
constexpr auto kBetweenTries = std::chrono::milliseconds(20);

void warn(const std::string& message) { warn_once("cache", message); }

std::string hex(uint64_t value) {
  char text[kChecksumLength + 1];
  std::snprintf(text, sizeof text, "%016llx", static_cast<unsigned long long>(value));
  return text;
}

// Entries hold machine code, so nobody else may be able to write them.
bool is_private(const std::string& path) {
  struct stat status;
  if (stat(path.c_str(), &status) != 0) return false;
  if (status.st_uid == geteuid() && !(status.st_mode & (S_IWGRP | S_IWOTH))) return true;
  warn("not using the cache " + path +
       ", which other users can write. Set JAX_CUDNN_CONV_CACHE_DIR to a folder of your own.");
  return false;
}

bool make_folders(const fs::path& path) {
  std::error_code ignored;
  if (path.empty() || fs::is_directory(path, ignored)) return true;
  return make_folders(path.parent_path()) && (mkdir(path.c_str(), 0700) == 0 || errno == EEXIST);
}

std::string header(const std::string& key) {
  return std::string(kMagic) + std::to_string(key.size()) + "\n" + key + "\n";
}

// Readers see the old entry or the whole new one, whenever the writer dies.
bool write_atomically(const std::string& path, std::string_view bytes) {
  std::string temporary = path + ".XXXXXX";
  int file = mkostemp(temporary.data(), O_CLOEXEC);
  if (file < 0) return false;
  while (!bytes.empty()) {
    ssize_t written = write(file, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) break;
    bytes.remove_prefix(std::max<ssize_t>(written, 0));
  }
  if (close(file) == 0 && bytes.empty() && rename(temporary.c_str(), path.c_str()) == 0)
    return true;
  int cause = errno;
  unlink(temporary.c_str());
  errno = cause;
  return false;
}

using File = std::tuple<fs::file_time_type, uint64_t, fs::path>;

// The folder is the user's to name, so only files named as ours are listed.
std::vector<File> files() {
  std::vector<File> list;
  std::error_code error;
  for (fs::directory_iterator it(folder(), error), end; !error && it != end; it.increment(error)) {
    std::string stem = it->path().stem();
    if (stem.size() != kChecksumLength || stem.find_first_not_of("0123456789abcdef") != stem.npos) {
      continue;
    }
    std::error_code gone;
    uint64_t size = it->file_size(gone);
    if (!gone) list.emplace_back(it->last_write_time(gone), size, it->path());
  }
  return list;
}

}  // namespace

uint64_t fingerprint(std::string_view bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001b3;
  return hash;
}

std::string folder() {
  if (const char* chosen = std::getenv("JAX_CUDNN_CONV_CACHE_DIR")) {
    return *chosen ? std::string(chosen) + "/v1" : "";
  }
  const char* base = std::getenv("XDG_CACHE_HOME");
  if (base && *base == '/') return std::string(base) + "/jax_cudnn_conv/v1";
  const char* home = std::getenv("HOME");
  return home && *home ? std::string(home) + "/.cache/jax_cudnn_conv/v1" : "";
}

std::optional<std::string> load(const std::string& key) {
  std::string root = folder();
  if (root.empty() || !is_private(root)) return std::nullopt;
  std::string path = root + "/" + hex(fingerprint(key));
  std::error_code error;
  uint64_t size = fs::file_size(path, error);
  if (error) return std::nullopt;

  // Another process may replace the file meanwhile, so the size is read from the open one.
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  size = file ? uint64_t(file.tellg()) : 0;
  std::string bytes(size <= kMaxEntryBytes ? size : 0, '\0');
  file.seekg(0).read(bytes.data(), bytes.size());

  std::string expected = header(key);
  if (file && bytes.size() >= expected.size() + kChecksumLength) {
    std::string_view body(bytes.data(), bytes.size() - kChecksumLength);
    if (body.substr(0, expected.size()) == expected &&
        bytes.substr(body.size()) == hex(fingerprint(body))) {
      utimensat(AT_FDCWD, path.c_str(), nullptr, 0);
      return std::string(body.substr(expected.size()));
    }
  }
  warn("ignoring the damaged cache entry " + path + "; it will be made again.");
  return std::nullopt;
}

void store(const std::string& key, std::string_view value) {
  std::string root = folder();
  std::string bytes = header(key).append(value);
  bytes += hex(fingerprint(bytes));
  if (root.empty() || bytes.size() > kMaxEntryBytes) return;
  bool made = make_folders(root);
  if (made && !is_private(root)) return;
  if (!made || !write_atomically(root + "/" + hex(fingerprint(key)), bytes)) {
    warn("cannot write the cache " + root + " (" + std::strerror(errno) +
         "), so each process tunes again. Set JAX_CUDNN_CONV_CACHE_DIR to a writable folder.");
    return;
  }
  static std::atomic<uint64_t> since_trim = kBytesBetweenTrims;
  if ((since_trim += bytes.size()) >= kBytesBetweenTrims) {
    since_trim = 0;
    trim(kMaxBytes);
  }
}

void trim(uint64_t max_bytes) {
  std::vector<File> all = files();
  uint64_t total = 0;
  for (const auto& [time, size, path] : all) total += size;
  std::sort(all.begin(), all.end());
  for (const auto& [time, size, path] : all) {
    if (total <= max_bytes && max_bytes > 0) break;
    std::error_code ignored;
    fs::remove(path, ignored);
    total -= size;
  }
}

std::vector<Summary> summaries() {
  std::vector<Summary> list;
  for (const auto& [time, size, path] : files()) {
    Summary& summary = list.emplace_back(Summary{size});
    std::string head(std::min<uint64_t>(size, kSummaryBytes), '\0');
    std::ifstream(path, std::ios::binary).read(head.data(), head.size());
    size_t key_start = head.find('\n', kMagic.size()) + 1, key_size = 0;
    if (head.compare(0, kMagic.size(), kMagic) != 0 || key_start == 0) continue;
    std::istringstream(head.substr(kMagic.size())) >> key_size;
    summary.key = head.substr(key_start, key_size);
    summary.value = head.substr(std::min(key_start + summary.key.size() + 1, head.size()));
  }
  return list;
}

// Each key has a byte of one empty file, so no lock is ever left behind or deleted under a waiter.
Claim::Claim(const std::string& key) : byte_(fingerprint(key) >> 2) {
  std::string root = folder();
  if (root.empty() || !make_folders(root) || !is_private(root)) return;
  file_ = open((root + "/claims").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (file_ >= 0 && !set_lock(F_WRLCK) && (errno == EAGAIN || errno == EACCES) &&
         std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(kBetweenTries);
  }
}

Claim::~Claim() {
  if (file_ < 0) return;
  set_lock(F_UNLCK);  // Closing would not do, if a forked child has the file too.
  close(file_);
}

bool Claim::set_lock(short type) const {
  struct flock lock = {};
  lock.l_type = type, lock.l_whence = SEEK_SET, lock.l_start = byte_, lock.l_len = 1;
  return fcntl(file_, F_OFD_SETLK, &lock) == 0;
}

}  // namespace jcc::disk_cache
