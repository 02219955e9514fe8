#pragma once

#include <sched.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>

namespace jcc {

inline int usable_cores() {
  cpu_set_t set;
  return sched_getaffinity(0, sizeof set, &set) == 0 ? std::max(1, CPU_COUNT(&set)) : 1;
}

inline int compile_slots() { return std::min(usable_cores(), 32); }

// Held around work that keeps a core busy, so that a whole model's candidates queue for the cores.
// A holder must not wait for anything that needs another slot.
class CompileSlot {
 public:
  CompileSlot() {
    std::unique_lock lock(pool().mutex);
    pool().freed.wait(lock, [] { return pool().free > 0; });
    --pool().free;
  }
  ~CompileSlot() {
    std::lock_guard lock(pool().mutex);
    ++pool().free;
    pool().freed.notify_one();
  }
  CompileSlot(const CompileSlot&) = delete;

 private:
  struct Pool {
    std::mutex mutex;
    std::condition_variable freed;
    int free = compile_slots();
  };
  static Pool& pool() {
    static Pool& shared = *new Pool;
    return shared;
  }
};

}  // namespace jcc
