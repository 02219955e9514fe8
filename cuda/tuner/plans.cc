#include "tuner/plans.h"

#include <future>
#include <map>
#include <shared_mutex>

#include "tuner/tuner.h"

namespace jcc {
namespace {

using Pending = std::shared_future<std::shared_ptr<const Plan>>;

struct Registry {
  std::shared_mutex mutex;
  std::map<const Device*, std::map<std::string, Pending, std::less<>>> by_device;
};

Registry& registry() {
  static Registry& shared = *new Registry;
  return shared;
}

Pending find(const Device* device, std::string_view problem) {
  std::shared_lock lock(registry().mutex);
  for (const auto& [owner, plans] : registry().by_device) {
    if (device && owner != device) continue;
    if (auto found = plans.find(problem); found != plans.end()) return found->second;
  }
  return {};
}

std::shared_ptr<const Plan> make_plan(Device& device, const std::string& text) {
  DeviceScope scope(device);
  Problem problem = Problem::parse(text);
  Choice choice = choose_engine(device, problem);
  return std::make_shared<Plan>(Plan{problem, problem.inputs(), problem.outputs(), choice.name,
                                     std::move(choice.engine), choice.microseconds});
}

Pending request(Device& device, std::string_view problem) {
  if (Pending known = find(&device, problem); known.valid()) return known;
  std::unique_lock lock(registry().mutex);
  Pending& slot = registry().by_device[&device][std::string(problem)];
  if (!slot.valid()) {
    slot = std::async(std::launch::async, make_plan, std::ref(device), std::string(problem));
  }
  return slot;
}

bool is_ready(const Pending& pending) {
  return pending.valid() && pending.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

const Plan* plan_or_null(const Pending& pending) {
  try {
    return is_ready(pending) ? pending.get().get() : nullptr;
  } catch (const std::exception&) {
    return nullptr;
  }
}

}  // namespace

void start_planning(Device& device, std::string_view problem) { request(device, problem); }

const Plan& plan_for(Device& device, std::string_view problem) {
  Pending pending = request(device, problem);
  try {
    return *pending.get();
  } catch (...) {
    // Another thread may have started a new attempt already.
    std::unique_lock lock(registry().mutex);
    auto& plans = registry().by_device[&device];
    auto found = plans.find(problem);
    if (found != plans.end() && is_ready(found->second) && !plan_or_null(found->second)) {
      plans.erase(found);
    }
    throw;
  }
}

const Plan* finished_plan(const Device* device, std::string_view problem) {
  return plan_or_null(find(device, problem));
}

void wait_for_planning() {
  std::vector<Pending> all;
  {
    std::shared_lock lock(registry().mutex);
    for (const auto& [device, plans] : registry().by_device) {
      for (const auto& [problem, pending] : plans) all.push_back(pending);
    }
  }
  for (const Pending& pending : all) {
    if (pending.valid()) pending.wait();
  }
}

}  // namespace jcc
