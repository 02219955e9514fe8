#include "tuner/search.h"

#include <algorithm>
#include <cmath>

#include "runtime/compile_slot.h"
#include "runtime/tasks.h"
#include "runtime/warning.h"
#include "tuner/families.h"
#include "tuner/rivals.h"
#include "tuner/trial.h"

namespace jcc {
namespace {

constexpr size_t kFallbacksAtOnce = 4;
// An engine's first run can be this much longer than its later ones, in microseconds.
constexpr double kColdStart = 20;

Choice build(Device& device, const Problem& problem, const Candidate& candidate) {
  Choice choice{candidate.name, device.blaming_memory(candidate.build)};
  if (choice.engine->workspace() > problem.workspace) {
    throw std::runtime_error("needs " + std::to_string(choice.engine->workspace()) +
                             " bytes of workspace");
  }
  return choice;
}

std::vector<Choice> build_side_by_side(Device& device, const Problem& problem,
                                       const std::vector<Candidate>& candidates,
                                       Rejections& rejections) {
  // More than can compile at once, since an engine made of others only waits for those.
  static TaskPool& builders = *new TaskPool(4 * compile_slots());
  Trial::require_room(device, problem);
  std::vector<Task<Choice>> builds;
  for (const Candidate& candidate : candidates) {
    builds.emplace_back(builders, [&device, problem, candidate] {
      DeviceScope scope(device);
      device.require_free_memory(0);
      return build(device, problem, candidate);
    });
  }
  Task<bool> prepared(builders, [&device, problem] {
    DeviceScope scope(device);
    Trial::prepare(device, problem);
    return true;
  });
  for (const Task<Choice>& one : builds) one.wait();
  prepared.get();
  std::vector<Choice> built;
  for (size_t i = 0; i < builds.size(); ++i) {
    try {
      built.push_back(std::move(builds[i].get()));
    } catch (const OutOfMemory&) {
      throw;  // It says nothing of the engine, so it must not shape a choice that is kept.
    } catch (const std::exception& error) {
      rejections.push_back(candidates[i].name + ": " + error.what());
    }
  }
  return built;
}

int repeats_for(double microseconds) { return std::clamp(int(400 / (microseconds + 1)), 2, 16); }

// Sorts by time, spending the repeats on those still close to the lead.
void race(Trial& trial, std::vector<Choice>& field, Rejections& rejections) {
  std::vector<Choice> runners;
  double lead = INFINITY;
  for (Choice& choice : field) {
    try {
      choice.microseconds = trial.time(*choice.engine, 1, 2 * lead + kColdStart);
      lead = std::min(lead, choice.microseconds);
      runners.push_back(std::move(choice));
    } catch (const OutOfMemory&) {
      throw;
    } catch (const std::exception& error) {
      rejections.push_back(choice.name + ": " + error.what());
    }
  }
  field = std::move(runners);
  auto faster = [](const Choice& a, const Choice& b) { return a.microseconds < b.microseconds; };
  std::stable_sort(field.begin(), field.end(), faster);
  for (double margin : {1.5, 1.15, 1.05}) {
    if (field.size() < 2) return;
    double cutoff = margin * field[0].microseconds;
    if (field[1].microseconds > cutoff) return;
    for (Choice& choice : field) {
      if (choice.microseconds > cutoff) break;
      double again = trial.time(*choice.engine, repeats_for(choice.microseconds));
      choice.microseconds = std::min(choice.microseconds, again);
    }
    std::stable_sort(field.begin(), field.end(), faster);
  }
}

std::optional<Choice> fastest_right(Device& device, const Problem& problem,
                                    const std::vector<Candidate>& candidates,
                                    Rejections& rejections, std::optional<Choice> holder = {}) {
  std::vector<Choice> field = build_side_by_side(device, problem, candidates, rejections);
  if (field.empty()) return holder;
  if (holder) field.insert(field.begin(), std::move(*holder));
  Trial trial(device, problem);
  race(trial, field, rejections);
  for (Choice& choice : field) {
    Trial::Verdict verdict = trial.check(*choice.engine);
    if (verdict.fault.empty()) return std::move(choice);
    rejections.push_back(choice.name + ": " + verdict.fault);
    if (verdict.wrong) {
      warn_once("wrong engine", "dropped " + rejections.back() + ", for " + problem.json());
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<Choice> search(Device& device, const Problem& problem,
                             const std::vector<Candidate>& candidates, Rejections& rejections) {
  std::optional<Choice> choice;
  auto next = candidates.begin();
  while (!choice && next != candidates.end()) {
    std::vector<Candidate> batch = {*next++};
    size_t most = problem.timed() && batch[0].tier == Tier::kFallback ? kFallbacksAtOnce : 1;
    while (next != candidates.end() && next->tier == batch[0].tier && batch.size() < most)
      batch.push_back(*next++);
    choice = fastest_right(device, problem, batch, rejections);
  }
  if (!choice) return std::nullopt;
  if (problem.timed()) {
    auto rivals = worth_trying(device, problem, choice->microseconds, {next, candidates.end()});
    if (!rivals.empty())
      choice = fastest_right(device, problem, rivals, rejections, std::move(choice));
  }
  // In whole nanoseconds, as the cache keeps it.
  if (choice)
    choice->microseconds = problem.timed() * std::round(choice->microseconds * 1000) / 1000;
  return choice;
}

std::optional<Choice> first_that_builds(Device& device, const Problem& problem,
                                        const std::vector<Candidate>& candidates,
                                        Rejections& rejections) {
  for (const Candidate& candidate : candidates) {
    try {
      return build(device, problem, candidate);
    } catch (const OutOfMemory&) {
      throw;  // The later ones are slower, and the choice lasts as long as the process.
    } catch (const std::exception& error) {
      rejections.push_back(candidate.name + ": " + error.what());
    }
  }
  return std::nullopt;
}

std::vector<Finding> survey(Device& device, const Problem& problem, const std::string& prefix) {
  DeviceScope scope(device);
  Rejections rejections;
  std::vector<Candidate> candidates;
  for (Candidate& candidate : all_candidates(device, problem, rejections)) {
    if (candidate.tier == Tier::kTimed && starts_with(candidate.name, prefix)) {
      candidates.push_back(std::move(candidate));
    }
  }
  auto unasked = [&](const std::string& rejection) { return !starts_with(rejection, prefix); };
  rejections.erase(std::remove_if(rejections.begin(), rejections.end(), unasked), rejections.end());
  std::vector<Choice> field = build_side_by_side(device, problem, candidates, rejections);

  std::vector<Finding> findings;
  for (const std::string& rejection : rejections) {
    size_t split = rejection.find(": ");
    findings.push_back({rejection.substr(0, split), 0, rejection.substr(split + 2)});
  }
  Trial trial(device, problem);
  for (const Choice& choice : field) {
    Finding& finding = findings.emplace_back(Finding{choice.name, 0});
    try {
      finding.microseconds = trial.time(*choice.engine, 1);
      if (finding.microseconds < 1000) {
        finding.microseconds = trial.time(*choice.engine, repeats_for(finding.microseconds));
      }
      finding.fault = trial.check(*choice.engine).fault;
    } catch (const std::exception& error) {
      finding.fault = error.what();
    }
  }
  return findings;
}

}  // namespace jcc
