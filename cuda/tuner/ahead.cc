#include "tuner/ahead.h"

#include <set>

#include "engines/passes/helpers.h"
#include "engines/passes/norm.h"
#include "engines/passes/pointwise.h"
#include "runtime/compile_slot.h"
#include "runtime/disk_cache.h"
#include "runtime/tasks.h"
#include "tuner/families.h"
#include "tuner/records.h"
#include "tuner/trial.h"

namespace jcc {
namespace {

// Rivals may turn out not to be needed, so only cores that XLA would leave idle go to them.
constexpr int kCoresForRivals = 8;
// The child of a fork has none of the threads that it would wait for.
constexpr auto kPatience = std::chrono::seconds(30);

class Queue {
 public:
  // Unless work with this key has been added since the last `stop`.
  void add(int epoch, const std::string& key, std::function<void()> work) {
    std::lock_guard lock(mutex_);
    if (epoch != epoch_ || !keys_.insert(key).second) return;
    ++unfinished_;
    threads_.add([this, epoch, work] {
      try {
        if (epoch == epoch_) work();
      } catch (const std::exception&) {
      }
      std::lock_guard lock(mutex_);
      if (--unfinished_ == 0) finished_.notify_all();
    });
  }

  int epoch() const { return epoch_; }

  void stop() {
    std::lock_guard lock(mutex_);
    ++epoch_;
    keys_.clear();
  }

  void wait() {
    std::unique_lock lock(mutex_);
    finished_.wait_for(lock, kPatience, [&] { return unfinished_ == 0; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable finished_;
  std::atomic<int> epoch_ = 0;
  int unfinished_ = 0;
  std::set<std::string> keys_;
  TaskPool threads_{std::max(1, compile_slots() / 2)};
};

Queue& queue() {
  static Queue& shared = *new Queue;
  return shared;
}

// Each step queues the next, so every problem's first candidate comes before any one's second.
struct Visitor {
  Device* device;
  int epoch;

  void add(const KernelSource& source) const {
    std::string text = source.text();
    queue().add(epoch, text, [*this, text] { compile(text, device->architecture); });
  }

  void add(const Problem& problem, size_t rank) const {
    queue().add(epoch, std::to_string(rank) + problem.json(), [=, *this] { visit(problem, rank); });
  }

  void visit(const Problem& p, size_t rank) const {
    add(helpers_source(p.dtype));
    if (p.op == Op::kBiasGrad) return add(pass_source(p));
    if (p.normalises()) return add(norm_source(p));
    if (!p.engine.empty() || recall(record_key(*device, p))) return;
    for (const KernelSource& source : Trial::kernels(p)) add(source);
    std::vector<Candidate> likely = likely_candidates(p);
    if (rank >= likely.size()) return;
    for (const KernelSource& source : likely[rank].kernels) add(source);
    for (const Problem& part : likely[rank].parts) add(part, 0);
    if (p.timed() && usable_cores() >= kCoresForRivals) add(p, rank + 1);
  }

  // cuDNN is not asked, which would take handles and their memory. Its plans count as one.
  std::vector<Candidate> likely_candidates(const Problem& p) const {
    std::vector<Candidate> list;
    for (const Family* family : families_of(p)) {
      if (family == &kCudnnFusedFamily) continue;
      if (family == &kCudnnFamily) {
        if (p.op == Op::kBackward || !p.prologue.empty()) continue;
        Candidate& plans = list.emplace_back();
        if (!p.epilogue.empty()) plans.kernels = {pass_source(p)};
        continue;
      }
      Rejections ignored;
      for (Candidate& candidate : family->candidates(*device, p, ignored)) {
        if (candidate.tier == Tier::kTimed) list.push_back(std::move(candidate));
      }
    }
    return list;
  }
};

}  // namespace

void compile_ahead(int ordinal, std::string problem) {
  if (disk_cache::folder().empty()) return;
  int epoch = queue().epoch();
  queue().add(epoch, problem, [=] {
    Visitor{&Device::of_ordinal(ordinal), epoch}.visit(Problem::parse(problem), 0);
  });
}

void stop_compiling_ahead() { queue().stop(); }

void wait_for_compiling_ahead() { queue().wait(); }

}  // namespace jcc
