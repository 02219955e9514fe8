#include "tuner/tuner.h"

#include <optional>

#include "engines/passes/norm.h"
#include "engines/passes/pointwise.h"
#include "runtime/disk_cache.h"
#include "runtime/warning.h"
#include "tuner/cliff.h"
#include "tuner/families.h"
#include "tuner/records.h"
#include "tuner/search.h"

namespace jcc {
namespace {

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

}  // namespace jcc
