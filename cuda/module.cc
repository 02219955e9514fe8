// jax_cudnn_conv._native. Importing it loads no CUDA library.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "engines/banded/config.h"
#include "engines/composed/gating.h"
#include "engines/cudnn/engines.h"
#include "engines/cudnn/errata.h"
#include "engines/direct/engine.h"
#include "engines/hopper/streamed.h"
#include "engines/passes/helpers.h"
#include "engines/passes/norm.h"
#include "engines/passes/pointwise.h"
#include "engines/stencil/config.h"
#include "runtime/disk_cache.h"
#include "runtime/kernel.h"
#include "tuner/ahead.h"
#include "tuner/families.h"
#include "tuner/plans.h"
#include "tuner/search.h"
#include "xla/handlers.h"

namespace jcc {
namespace {

namespace py = pybind11;
using namespace py::literals;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

py::dict handlers() {
  auto capsule = [](XLA_FFI_Handler* handler) {
    return py::capsule(reinterpret_cast<void*>(handler));
  };
  return py::dict("prepare"_a = capsule(jcc_prepare), "initialize"_a = capsule(jcc_initialize),
                  "execute"_a = capsule(jcc_execute));
}

std::pair<std::string, std::string> library(const std::string& name) {
  static const std::map<std::string, Library> kLibraries = {
      {"driver", Library::kDriver}, {"cuDNN", Library::kCudnn}, {"NVRTC", Library::kNvrtc}};
  return {library_version(kLibraries.at(name)), library_path(kLibraries.at(name))};
}

// (problem, engine, workspace, microseconds) for each step of a plan.
py::list steps_of(const Plan& plan) {
  py::list list;
  if (plan.name != kSeparateFamily.name) {
    list.append(py::make_tuple(plan.problem.json(), plan.name, plan.engine->workspace(),
                               plan.microseconds));
  }
  for (const Plan* part : plan.engine->delegates()) list += steps_of(*part);
  return list;
}

// Empty unless the call has run.
py::list steps(const std::string& problem) {
  const Plan* plan = finished_plan(nullptr, problem);
  return plan ? steps_of(*plan) : py::list();
}

auto buffer_shapes(const std::string& text) {
  Problem problem = Problem::parse(text);
  std::pair<std::vector<std::vector<int64_t>>, std::vector<std::vector<int64_t>>> shapes;
  for (const Operand& input : problem.inputs()) shapes.first.push_back(input.shape);
  for (const Operand& output : problem.outputs()) shapes.second.push_back(output.shape);
  return shapes;
}

std::vector<std::string> family_names(const std::string& problem) {
  std::vector<std::string> names;
  for (const Family* family : families_of(Problem::parse(problem))) names.push_back(family->name);
  return names;
}

auto survey_engines(const std::string& problem, const std::string& prefix) {
  std::vector<std::tuple<std::string, double, std::string>> rows;
  for (const Finding& finding : survey(Device::of_ordinal(0), Problem::parse(problem), prefix)) {
    rows.emplace_back(finding.name, finding.microseconds, finding.fault);
  }
  return rows;
}

// The configurations that the tuner would get, with their CudnnList, and the reasons why it would
// not get others.
py::tuple cudnn_engines(const std::string& problem, int architecture,
                        const std::string& properties) {
  Rejections rejections;
  py::list list;
  for (const CudnnConfig& config :
       bare_configs({architecture, properties}, Problem::parse(problem), rejections)) {
    list.append(py::dict("name"_a = config.tag, "tensor_cores"_a = config.tensor_cores,
                         "list"_a = int(config.list)));
  }
  return py::make_tuple(list, rejections);
}

std::optional<std::string> erratum_source(const std::string& problem, const std::string& tag,
                                          int architecture, int64_t version) {
  const Erratum* erratum = find_erratum(Problem::parse(problem), tag, architecture, version);
  return erratum ? std::optional<std::string>(erratum->source) : std::nullopt;
}

py::list stencil_kernels(const std::string& problem) {
  py::list list;
  for (const StencilConfig& config : stencil_configs(Problem::parse(problem))) {
    list.append(py::dict("name"_a = config.name(), "source"_a = config.source().text(),
                         "threads"_a = config.threads(), "variants"_a = config.variants(),
                         "transposed"_a = config.transposed));
  }
  return list;
}

py::list banded_kernels(const std::string& problem, int multiprocessors, int shared_bytes) {
  py::list list;
  for (const BandedConfig& c :
       banded_configs(Problem::parse(problem), multiprocessors, shared_bytes)) {
    list.append(py::dict("name"_a = c.name(), "source"_a = c.source().text(),
                         "threads"_a = c.threads, "variants"_a = c.variants(),
                         "workers"_a = c.workers, "shared_bytes"_a = c.shared_bytes(),
                         "transposed"_a = c.transposed));
  }
  return list;
}

auto views_of(const HopperConfig& config) {
  auto fields = [](const TensorView& view) { return std::array{view.sizes, view.box, view.steps}; };
  return std::array{fields(config.view(true)), fields(config.view(false))};
}

py::list streamed_kernels(const std::string& problem, int multiprocessors, int shared_bytes) {
  py::list list;
  if (auto c = streamed_config(Problem::parse(problem), {multiprocessors, shared_bytes})) {
    list.append(py::dict("name"_a = c->name(), "source"_a = c->source().text(),
                         "blocks"_a = c->blocks(multiprocessors), "threads"_a = c->tile.threads(),
                         "shared_bytes"_a = c->shared_bytes(), "rows"_a = c->partial_rows(),
                         "arranged_bytes"_a = c->arranged_bytes(), "views"_a = views_of(c->tile)));
  }
  return list;
}

py::list hopper_kernels(const std::string& problem, int multiprocessors, int shared_bytes) {
  py::list list;
  for (const HopperConfig& config :
       hopper_configs(Problem::parse(problem), {multiprocessors, shared_bytes})) {
    list.append(py::dict("name"_a = config.name(), "source"_a = config.source().text(),
                         "variants"_a = config.variants(),
                         "workers"_a = config.workers(multiprocessors),
                         "threads"_a = config.threads(), "shared_bytes"_a = config.shared_bytes(),
                         "writes"_a = config.writes, "dy_is_source"_a = config.dy_is_source(),
                         "views"_a = views_of(config)));
  }
  return list;
}

template <typename Struct>
py::bytes bytes_of(const Struct& argument) {
  return {reinterpret_cast<const char*>(&argument), sizeof argument};
}

py::dict pass_kernel(const std::string& text, int most_row_blocks) {
  Problem problem = Problem::parse(text);
  RowLayout layout(problem);
  layout.grid.row_blocks = std::min(layout.grid.row_blocks, most_row_blocks);
  return py::dict("source"_a = pass_source(problem).text(), "grid"_a = bytes_of(layout.grid),
                  "blocks"_a = layout.blocks(), "matrices"_a = layout.matrices,
                  "partials"_a = layout.grid.row_blocks * layout.grid.period);
}

py::dict direct_kernel(const std::string& text) {
  Problem problem = Problem::parse(text);
  return py::dict("source"_a = DirectEngine::source(problem).text(),
                  "shape"_a = bytes_of(DirectEngine::Shape(problem)),
                  "terms"_a = DirectEngine::terms(problem));
}

py::bytes compile_source(const std::string& source, int architecture, bool as_ptx) {
  std::string code;
  {
    py::gil_scoped_release unlocked;
    code = compile(source, architecture, as_ptx);
  }
  return code;
}

std::optional<py::bytes> cache_load(const std::string& key) {
  std::optional<std::string> value = disk_cache::load(key);
  return value ? std::optional<py::bytes>(*value) : std::nullopt;
}

py::list cache_summaries() {
  py::list list;
  for (const auto& [bytes, key, value] : disk_cache::summaries())
    list.append(py::make_tuple(bytes, py::bytes(key), py::bytes(value)));
  return list;
}

std::tuple<int, int, double> progress() {
  auto [finished, total, seconds] = planning_progress();
  return {finished, total, seconds};
}

// What XLA's first two stages do, on the device with this ordinal.
void prepare(int ordinal, const std::string& problem) {
  announce(Device::of_ordinal(ordinal), problem);
}

std::string initialize(int ordinal, const std::string& problem) {
  return plan_with_replicas(Device::of_ordinal(ordinal), problem).name;
}

}  // namespace

PYBIND11_MODULE(_native, m) {
  m.def("handlers", handlers);
  m.def("set_library_folders", set_library_folders);
  m.def("set_kernel_folder", set_kernel_folder);
  m.def("imitate", Device::imitate);
  m.def("wait_for_planning", wait_for_planning, WithoutGil());
  m.def("compile_ahead", compile_ahead);
  m.def("library", library);
  m.def("steps", steps);
  m.def("cache_folder", disk_cache::folder);
  m.def("cache_summaries", cache_summaries);
  m.def("cache_trim", disk_cache::trim);
  m.def("progress", progress);

  // For tests and benchmarks.
  m.def("upgraded", [](const std::string& problem) { return Problem::parse(problem).json(); });
  m.def("buffer_shapes", buffer_shapes);
  m.def("families", family_names);
  m.def("wait_for_compiling_ahead", wait_for_compiling_ahead, WithoutGil());
  m.def("survey", survey_engines, "problem"_a, "prefix"_a = "", WithoutGil());
  m.def("cudnn_engines", cudnn_engines);
  m.def("erratum_source", erratum_source);
  m.def("stencil_kernels", stencil_kernels);
  m.def("banded_kernels", banded_kernels, "problem"_a, "multiprocessors"_a, "shared_bytes"_a);
  m.def("hopper_kernels", hopper_kernels, "problem"_a, "multiprocessors"_a, "shared_bytes"_a);
  m.def("streamed_kernels", streamed_kernels, "problem"_a, "multiprocessors"_a, "shared_bytes"_a);
  m.def("pass_kernel", pass_kernel);
  m.def("norm_kernel",
        [](const std::string& problem) { return norm_source(Problem::parse(problem)).text(); });
  m.def("gate_kernel",
        [](const std::string& problem) { return gate_source(Problem::parse(problem)).text(); });
  m.def("direct_kernel", direct_kernel);
  m.def("helpers_kernel", [](const std::string& problem) {
    return helpers_source(Problem::parse(problem).dtype).text();
  });
  m.def("compile", compile_source, "source"_a, "architecture"_a, "as_ptx"_a = false);
  m.def("cache_load", cache_load);
  m.def("cache_store", disk_cache::store);
  m.def("prepare", prepare, WithoutGil());
  m.def("initialize", initialize, WithoutGil());
}

}  // namespace jcc
