#include "tuner/tuner.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "engines/direct/engine.h"
#include "engines/passes/norm.h"
#include "engines/passes/pointwise.h"
#include "runtime/compile_slot.h"
#include "runtime/disk_cache.h"
#include "runtime/tasks.h"
#include "runtime/warning.h"
#include "tuner/cliff.h"
#include "tuner/records.h"
#include "tuner/trial.h"

namespace jcc {
namespace {

const std::array kFamilies = {&kStencilFamily,  &kBandedFamily,     &kHopperFamily,
                              &kStreamedFamily, &kSeparateFamily,   &kSplitFamily,
                              &kStackedFamily,  &kSummedFamily,     &kGatingFamily,
                              &kCudnnFamily,    &kCudnnFusedFamily, &kDirectFamily};

constexpr size_t kFallbacksAtOnce = 4;

// A stored program may name a family that this build no longer has.
std::vector<const Family*> families_of(const Problem& problem) {
  std::vector<const Family*> list;
  for (const std::string& name : problem.families) {
    std::copy_if(
        kFamilies.begin(), kFamilies.end(), std::back_inserter(list), [&](const Family* family) {
          return name == family->name && (family->gives_moments || !problem.has(kMoments)) &&
                 (family->gives_gate || !problem.has(kGated));
        });
  }
  return list;
}

std::vector<Candidate> all_candidates(Device& device, const Problem& problem,
                                      Rejections& rejections) {
  std::vector<Candidate> all;
  for (const Family* family : families_of(problem)) {
    for (Candidate& candidate : family->candidates(device, problem, rejections)) {
      all.push_back(std::move(candidate));
    }
  }
  std::stable_sort(all.begin(), all.end(), [](auto& a, auto& b) { return a.tier < b.tier; });
  return all;
}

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
  for (Choice& choice : field) {
    try {
      choice.microseconds = trial.time(*choice.engine, 1);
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
                                    Rejections& rejections) {
  std::vector<Choice> field = build_side_by_side(device, problem, candidates, rejections);
  if (field.empty()) return std::nullopt;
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

// Timed candidates race together. Otherwise the first right one wins, so the choice is repeatable.
std::optional<Choice> search(Device& device, const Problem& problem,
                             const std::vector<Candidate>& candidates, Rejections& rejections) {
  bool timed = problem.autotune && !problem.deterministic;
  for (auto first = candidates.begin(); first != candidates.end();) {
    size_t most = !timed ? 1 : first->tier == Tier::kTimed ? candidates.size() : kFallbacksAtOnce;
    std::vector<Candidate> batch = {*first++};
    while (first != candidates.end() && first->tier == batch[0].tier && batch.size() < most) {
      batch.push_back(*first++);
    }
    if (auto choice = fastest_right(device, problem, batch, rejections)) {
      // In whole nanoseconds, as the cache keeps it.
      choice->microseconds = timed ? std::round(choice->microseconds * 1000) / 1000 : 0;
      return choice;
    }
  }
  return std::nullopt;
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

std::vector<Candidate> only_forced(const Problem& problem, const std::vector<Candidate>& all) {
  std::string names;
  for (const Candidate& candidate : all) {
    if (candidate.name == problem.engine) return {candidate};
    names += "\n  " + candidate.name;
  }
  throw std::invalid_argument("the engine '" + problem.engine + "' cannot run " + problem.json() +
                              ". These can:" + names);
}

std::optional<Choice> rebuild(Device& device, const Problem& problem, const Record& record) {
  const std::string& name = record.name;
  for (const Family* family : families_of(problem)) {
    if (name.substr(0, name.find(':')) != family->name) continue;
    try {
      if (family->restore && !record.saved.empty()) {
        return Choice{name, family->restore(device, problem, record.saved), record.microseconds};
      }
    } catch (const std::exception&) {
      // Built again below.
    }
    Rejections ignored;
    for (const Candidate& candidate : family->candidates(device, problem, ignored)) {
      if (candidate.name != name) continue;
      std::optional<Choice> choice = first_that_builds(device, problem, {candidate}, ignored);
      if (choice) choice->microseconds = record.microseconds;
      return choice;
    }
  }
  return std::nullopt;
}

Choice choose_afresh(Device& device, const Problem& problem, const std::string& key) {
  Rejections rejections;
  std::vector<Candidate> candidates = all_candidates(device, problem, rejections);
  if (!problem.engine.empty()) candidates = only_forced(problem, candidates);
  std::optional<Choice> choice;
  try {
    choice = search(device, problem, candidates, rejections);
    if (choice) remember(key, *choice);
  } catch (const OutOfMemory&) {
    warn_once("memory",
              "too little free GPU memory to tune, so some engines are chosen by rule and not "
              "checked. Lower XLA_PYTHON_CLIENT_MEM_FRACTION for one run to fill the cache.");
    choice = first_that_builds(device, problem, candidates, rejections);
  }
  if (choice) return std::move(*choice);
  std::string message = "no engine can run " + problem.json();
  for (const std::string& rejection : rejections) message += "\n  " + rejection;
  throw std::runtime_error(message);
}

Choice choose_first(Device& device, const Problem& problem, const std::string& key) {
  std::optional<Record> record = recall(key);
  if (!record) {
    disk_cache::Claim claim(key);
    record = recall(key);  // Another process may have tuned it meanwhile.
    if (!record) return choose_afresh(device, problem, key);
  }
  std::optional<Choice> known = rebuild(device, problem, *record);
  return known ? std::move(*known) : choose_afresh(device, problem, key);
}

Choice choose_as_others_of_its_kind(Device& device, const Problem& problem) {
  std::string key = record_key(device, problem);
  Agreement& agreement = Agreement::on(key);
  std::unique_lock turn(agreement.choosing);
  if (!agreement.record) {
    Choice choice = choose_first(device, problem, key);
    agreement.record = Record{choice.name, choice.microseconds};
    return choice;
  }
  Record agreed = *agreement.record;
  turn.unlock();
  std::optional<Record> stored = recall(key);
  if (stored && stored->name == agreed.name) agreed.saved = std::move(stored->saved);
  std::optional<Choice> same = rebuild(device, problem, agreed);
  return same ? std::move(*same) : choose_afresh(device, problem, key);
}

}  // namespace

Choice choose_engine(Device& device, const Problem& problem) {
  if (problem.op == Op::kBiasGrad) return {"pointwise", make_pullback(device, problem)};
  if (problem.normalises()) return {"norm", make_norm(device, problem)};
  Choice choice = choose_as_others_of_its_kind(device, problem);
  warn_if_slow(device, problem, choice);
  return choice;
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
