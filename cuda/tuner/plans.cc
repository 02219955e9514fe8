#include "tuner/plans.h"

#include <map>
#include <optional>
#include <shared_mutex>

#include "runtime/compile_slot.h"
#include "runtime/tasks.h"
#include "tuner/tuner.h"

namespace jcc {
namespace {

using Pending = Task<Plan>;

struct Registry {
  std::shared_mutex mutex;
  std::map<const Device*, std::map<std::string, Pending, std::less<>>> by_device;
  // Planners spend much of their time waiting for builds and for their turn on the device.
  TaskPool planners{2 * compile_slots()};
};

Registry& registry() {
  static Registry& shared = *new Registry;
  return shared;
}

std::optional<Pending> find(const Device* device, std::string_view problem) {
  std::shared_lock lock(registry().mutex);
  for (const auto& [owner, plans] : registry().by_device) {
    if (device && owner != device) continue;
    if (auto found = plans.find(problem); found != plans.end()) return found->second;
  }
  return std::nullopt;
}

Plan make_plan(Device& device, const std::string& text) {
  DeviceScope scope(device);
  Problem problem = Problem::parse(text);
  Choice choice = device.blaming_memory([&] { return choose_engine(device, problem); });
  return {problem,     problem.inputs(),         problem.outputs(),
          choice.name, std::move(choice.engine), choice.microseconds};
}

Pending request(Device& device, std::string_view problem) {
  if (std::optional<Pending> known = find(&device, problem)) return *known;
  std::string text(problem);
  auto plan = [&device, text] { return make_plan(device, text); };
  std::unique_lock lock(registry().mutex);
  return registry().by_device[&device].try_emplace(text, registry().planners, plan).first->second;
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

const Plan* finished_plan(const Device* device, std::string_view problem) {
  std::optional<Pending> pending = find(device, problem);
  return pending ? plan_or_null(*pending) : nullptr;
}

void wait_for_planning() {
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
