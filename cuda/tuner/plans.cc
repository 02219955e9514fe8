#include "tuner/plans.h"

#include <map>
#include <optional>
#include <set>
#include <shared_mutex>

#include "runtime/compile_slot.h"
#include "runtime/tasks.h"
#include "tuner/ahead.h"
#include "tuner/tuner.h"

namespace jcc {
namespace {

using Pending = Task<Plan>;
using Clock = std::chrono::steady_clock;

struct Registry {
  std::shared_mutex mutex;
  std::map<const Device*, std::map<std::string, Pending, std::less<>>> by_device;
  std::vector<std::pair<Device*, std::string>> announced;
  int finished = 0, total = 0;
  Clock::time_point began;
  // Planners spend much of their time waiting for builds and for their turn on the device.
  TaskPool planners{2 * compile_slots()};
};

Registry& registry() {
  static Registry& shared = *new Registry;
  return shared;
}

std::vector<Pending> on_every_device(std::string_view problem) {
  std::vector<Pending> all;
  std::shared_lock lock(registry().mutex);
  for (const auto& [device, plans] : registry().by_device) {
    if (auto found = plans.find(problem); found != plans.end()) all.push_back(found->second);
  }
  return all;
}

std::optional<Pending> find(const Device* device, std::string_view problem) {
  std::shared_lock lock(registry().mutex);
  for (const auto& [owner, plans] : registry().by_device) {
    if (device && owner != device) continue;
    if (auto found = plans.find(problem); found != plans.end()) return found->second;
  }
  return std::nullopt;
}

struct CountsAsFinished {
  ~CountsAsFinished() {
    std::unique_lock lock(registry().mutex);
    ++registry().finished;
  }
};

Plan make_plan(Device& device, const std::string& text) {
  CountsAsFinished even_if_it_fails;
  DeviceScope scope(device);
  Problem problem = Problem::parse(text);
  Choice choice = device.blaming_memory([&] { return choose_engine(device, problem); });
  return {problem,     problem.inputs(),         problem.outputs(),
          choice.name, std::move(choice.engine), choice.microseconds};
}

// The registry must be locked.
Pending add(Device& device, const std::string& text) {
  Registry& r = registry();
  auto plan = [&device, text] { return make_plan(device, text); };
  auto [entry, is_new] = r.by_device[&device].try_emplace(text, r.planners, plan);
  if (is_new && r.finished == r.total) r.finished = r.total = 0, r.began = Clock::now();
  r.total += is_new;
  return entry->second;
}

Pending request(Device& device, std::string_view problem) {
  if (std::optional<Pending> known = find(&device, problem)) return *known;
  std::unique_lock lock(registry().mutex);
  return add(device, std::string(problem));
}

void start_announced() {
  Registry& r = registry();
  if (std::shared_lock lock(r.mutex); r.announced.empty()) return;
  stop_compiling_ahead();
  std::unique_lock lock(r.mutex);
  // Each problem once first: its other devices would hold planners idle while it is tuned.
  std::set<std::string_view> started;
  for (const auto& [device, text] : r.announced) {
    if (started.insert(text).second) add(*device, text);
  }
  for (const auto& [device, text] : r.announced) add(*device, text);
  r.announced.clear();
}

const Plan* plan_or_null(const Pending& pending) {
  try {
    return pending.ready() ? &pending.get() : nullptr;
  } catch (const std::exception&) {
    return nullptr;
  }
}

}  // namespace

void start_planning(Device& device, std::string_view problem) { request(device, problem); }

const Plan& plan_for(Device& device, std::string_view problem) {
  Pending pending = request(device, problem);
  try {
    return pending.get();
  } catch (...) {
    // Another thread may have started a new attempt already.
    std::unique_lock lock(registry().mutex);
    auto& plans = registry().by_device[&device];
    auto found = plans.find(problem);
    if (found != plans.end() && found->second.ready() && !plan_or_null(found->second)) {
      plans.erase(found);
    }
    throw;
  }
}

void announce(Device& device, std::string_view problem) {
  if (find(&device, problem)) return;
  std::unique_lock lock(registry().mutex);
  registry().announced.emplace_back(&device, problem);
}

const Plan& plan_with_replicas(Device& device, std::string_view problem) {
  start_announced();
  const Plan& plan = plan_for(device, problem);
  for (const Pending& replica : on_every_device(problem)) replica.wait();
  return plan;
}

Progress planning_progress() {
  Registry& r = registry();
  std::shared_lock lock(r.mutex);
  return {r.finished, r.total, std::chrono::duration<double>(Clock::now() - r.began).count()};
}

const Plan* finished_plan(const Device* device, std::string_view problem) {
  std::optional<Pending> pending = find(device, problem);
  return pending ? plan_or_null(*pending) : nullptr;
}

void wait_for_planning() {
  stop_compiling_ahead();
  wait_for_compiling_ahead();
  std::vector<Pending> all;
  {
    std::shared_lock lock(registry().mutex);
    for (const auto& [device, plans] : registry().by_device) {
      for (const auto& [problem, pending] : plans) all.push_back(pending);
    }
  }
  for (const Pending& pending : all) pending.wait();
}

}  // namespace jcc
