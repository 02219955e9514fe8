#include "engines/cudnn/graph.h"

#include <cudnn_frontend.h>

#include <numeric>
#include <set>
#include <utility>

#include "engines/cudnn/errata.h"
#include "engines/cudnn/handles.h"
#include "engines/cudnn/lenders.h"
#include "engines/cudnn/steps.h"
#include "runtime/compile_slot.h"

void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace jcc {
namespace {

namespace fe = cudnn_frontend;

struct List {
  CudnnList id;
  const char* label;
};

constexpr List kLists[] = {{CudnnList::kHeuristicA, "heuristic A"},
                           {CudnnList::kOneGroup, "heuristic A for one group"},
                           {CudnnList::kTypical, "heuristic A for a typical layer"},
                           {CudnnList::kFallback, "fallback list"},
                           {CudnnList::kHeuristicB, "heuristic B"}};

fe::HeurMode_t heuristic_mode(CudnnList list) {
  if (list == CudnnList::kFallback) return fe::HeurMode_t::FALLBACK;
  return list == CudnnList::kHeuristicB ? fe::HeurMode_t::B : fe::HeurMode_t::A;
}

void check(fe::error_t status) {
  if (status.is_bad()) throw std::runtime_error(status.get_message());
}

int64_t uid(Role role) { return role + 1; }

fe::DataType_t data_type(Dtype dtype) {
  constexpr std::array kTypes = {fe::DataType_t::BFLOAT16, fe::DataType_t::HALF,
                                 fe::DataType_t::FLOAT, fe::DataType_t::DOUBLE};
  return kTypes[static_cast<int>(dtype)];
}

void open_frontend() {
  [[maybe_unused]] static void* opened = fe::cudnn_dlhandle = library_handle(Library::kCudnn);
}

// What the heuristics are asked about: a handle's device, or else one that is only described.
struct Card {
  cudnnHandle_t handle;
  std::shared_ptr<fe::DeviceProperties> described;
};

class Graph : public fe::graph::Graph {
 public:
  explicit Graph(const Problem& problem) : problem_(problem) { open_frontend(); }

  void find_configs(const Card& card, CudnnList list) {
    describe();
    set_device_properties(card.described);
    check(validate());
    check(build_operation_graph(card.handle));
    if (list == CudnnList::kOneGroup) {
      borrow_configs(card, one_group_of(problem_));
    } else if (list == CudnnList::kTypical) {
      // With groups come older engines, which take more shapes.
      for (int groups : {1, 4}) borrow_configs(card, typical_layer_like(problem_, groups));
    } else {
      check(create_execution_plans({heuristic_mode(list)}));
    }

    // FFT and Winograd lose accuracy and spread a NaN over whole tiles.
    using Note = fe::NumericalNote_t;
    std::vector<Note> barred = {Note::DOWN_CONVERT_INPUTS, Note::REDUCED_PRECISION_REDUCTION,
                                Note::FFT, Note::WINOGRAD};
    if (problem_.deterministic) barred.push_back(Note::NONDETERMINISTIC);
    if (problem_.dtype == Dtype::kFloat32 && !problem_.tf32) barred.push_back(Note::TENSOR_CORE);
    deselect_numeric_notes(barred);
    deselect_workspace_greater_than(problem_.workspace);
  }

  fe::error_t check_config(int index) { return plans.check_support_at_index(index); }

  // The other configurations are let go, as they would stay in memory with the plan.
  void build_only(int index) {
    check(build_plan_at_index(index));
    decltype(plans) kept;
    kept.execution_plans = {plans.execution_plans[index]};
    kept.behavior_notes = {plans.behavior_notes[index]};
    kept.candidate = 0;
    plans = std::move(kept);
  }

  std::string tag(int index) const {
    std::string text;
    check(get_plan_name_at_index(index, text));
    return text;
  }

  bool compiles(int index) const {
    const auto& notes = plans.behavior_notes[index];
    return std::count(notes.begin(), notes.end(), fe::BehaviorNote_t::RUNTIME_COMPILATION) > 0;
  }

  bool uses_tensor_cores(int index) const {
    const auto& notes = plans.numeric_notes[index];
    return std::count(notes.begin(), notes.end(), fe::NumericalNote_t::TENSOR_CORE) > 0;
  }

 private:
  void borrow_configs(const Card& card, const Problem& other) {
    Graph lender(other);
    lender.find_configs(card, CudnnList::kHeuristicA);
    for (int i = 0; i < lender.get_execution_plan_count(); ++i) {
      int64_t engine;
      std::unordered_map<fe::KnobType_t, int64_t> knobs;
      check(lender.get_engine_and_knobs_at_index(i, engine, knobs));
      // An engine that cannot run this problem fails before it joins the list.
      int64_t listed = get_execution_plan_count();
      fe::error_t status = create_execution_plan(engine, knobs);
      if (get_execution_plan_count() > listed) check(status);
    }
  }

  // cuDNN has no 1D convolution, and its 2D engines are better than its 3D ones.
  std::vector<int64_t> per_axis(std::function<int64_t(const Axis&)> field) const {
    const Axis& depth = problem_.axes[0];
    bool flat = depth.x == 1 && depth.y == 1 && depth.window == 1 && depth.pad_low == 0;
    std::vector<int64_t> values;
    for (int i = flat ? 1 : 0; i < 3; ++i) values.push_back(field(problem_.axes[i]));
    return values;
  }

  // Dimensions go in the order N, C, spatial; the strides say where C lies.
  fe::graph::Tensor_attributes& lay_out(fe::graph::Tensor_attributes& tensor, Role role) const {
    const Problem& p = problem_;
    Extent extent = role >= kOperand ? p.epilogue[role - kOperand].extent : Extent::kNone;
    Role like = role == kSaved || extent == Extent::kFull ? p.result() : role;
    std::vector<int64_t> dims, spatial;
    if (like == kX) {
      dims = {p.batch, p.channels}, spatial = per_axis(&Axis::x);
    } else if (like == kY) {
      dims = {p.batch, p.features}, spatial = per_axis(&Axis::y);
    } else if (like == kW) {
      dims = {p.features, p.channels / p.groups}, spatial = per_axis(&Axis::window);
    } else {
      dims = {extent == Extent::kSample ? p.batch : 1, p.values().shape.back()};
      spatial = per_axis([](const Axis&) { return 1; });
    }
    dims.insert(dims.end(), spatial.begin(), spatial.end());
    std::vector<int64_t> strides(dims.size(), 1);
    bool channel_first = runs_channel_first(p);
    int64_t step = channel_first ? 1 : dims[1];
    for (size_t i = dims.size() - 1; i >= 2; --i) {
      strides[i] = step;
      step *= dims[i];
    }
    if (channel_first) strides[1] = std::exchange(step, step * dims[1]);
    strides[0] = step;
    return tensor.set_dim(dims).set_stride(strides);
  }

  fe::graph::Tensor_attributes& in_memory(fe::graph::Tensor_attributes& tensor, Role role) const {
    return lay_out(tensor, role)
        .set_name(std::to_string(uid(role)))
        .set_uid(uid(role))
        .set_data_type(data_type(problem_.type(role)))
        .set_alignment(problem_.alignment);
  }

  Tensor input(Role role) {
    fe::graph::Tensor_attributes attributes;
    return tensor(in_memory(attributes, role));
  }

  template <typename Attributes>
  Attributes convolution() const {
    Attributes attributes;
    attributes.set_pre_padding(per_axis(&Axis::pad_low))
        .set_post_padding(per_axis(&Axis::pad_high))
        .set_stride(per_axis(&Axis::stride))
        .set_dilation(per_axis(&Axis::dilation));
    return attributes;
  }

  // The fast precompiled engines add a residual before the bias, so neighbouring adds go that way.
  std::vector<int> order_of_steps() const {
    const std::vector<Step>& steps = problem_.epilogue;
    std::vector<int> order(steps.size());
    std::iota(order.begin(), order.end(), 0);
    for (size_t i = 1; i < steps.size(); ++i) {
      bool both_add = steps[i - 1].adds() && steps[i].adds() && problem_.saved_at != int(i);
      if (both_add && steps[i].extent == Extent::kFull) std::swap(order[i - 1], order[i]);
    }
    return order;
  }

  Tensor through_epilogue(Tensor value) {
    StepGraph graph{*this, 2 + per_axis(&Axis::x).size()};
    int done = 0;
    for (int i : order_of_steps()) {
      if (done++ == problem_.saved_at)
        in_memory(*graph.apply(Mode::IDENTITY, value), kSaved).set_output(true);
      const Step& step = problem_.epilogue[i];
      Tensor operand = step.extent == Extent::kNone ? nullptr : input(operand_of(i));
      value = step_builders().at(step.kind)(graph, value, operand, step.constant);
    }
    // Only the engines for graphs with steps write a wider dtype than they read.
    return !done && problem_.wide(problem_.result()) ? graph.apply(Mode::IDENTITY, value) : value;
  }

  void describe() {
    const Problem& p = problem_;
    auto sums = p.dtype == Dtype::kFloat64 ? fe::DataType_t::DOUBLE : fe::DataType_t::FLOAT;
    set_io_data_type(data_type(p.dtype))
        .set_intermediate_data_type(sums)
        .set_compute_data_type(sums);

    Tensor value;
    if (p.op == Op::kFprop) {
      value = conv_fprop(input(kX), input(kW), convolution<fe::graph::Conv_fprop_attributes>());
    } else if (p.op == Op::kDgrad) {
      value = conv_dgrad(input(kY), input(kW), convolution<fe::graph::Conv_dgrad_attributes>());
    } else {
      value = conv_wgrad(input(kY), input(kX), convolution<fe::graph::Conv_wgrad_attributes>());
    }
    lay_out(*value, p.result());
    in_memory(*through_epilogue(value), p.result()).set_output(true);
  }

  Problem problem_;
};

class CudnnPlan : public Engine {
 public:
  CudnnPlan(Device& device, const Problem& problem, std::unique_ptr<Graph> graph)
      : device_(device), graph_(std::move(graph)) {
    device.has_cudnn_plans = true;
    check(graph_->get_workspace_size(workspace_));
    for (const auto& operands : {problem.inputs(), problem.outputs()}) {
      for (const Operand& operand : operands) roles_.push_back(operand.role);
    }
    std::sort(roles_.begin(), roles_.end());
  }

  void run(CUstream stream, const Buffers& buffers) const override {
    std::array<void*, kRoleCount> by_uid;
    for (size_t i = 0; i < roles_.size(); ++i) by_uid[i] = pointer(buffers[roles_[i]]);
    cudnnHandle_t handle = CudnnHandles::launching_on(device_, stream);
    std::lock_guard lock(running_);
    check(graph_->execute(handle, by_uid.data(), roles_.size(), pointer(buffers[kWorkspace])));
  }

  int64_t workspace() const override { return workspace_; }

  std::string save() const override {
    std::vector<uint8_t> bytes;
    check(graph_->serialize(bytes));
    return {bytes.begin(), bytes.end()};
  }

 private:
  static void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

  Device& device_;
  mutable std::mutex running_;  // No two threads may run a plan at once.
  std::unique_ptr<Graph> graph_;
  std::vector<Role> roles_;
  int64_t workspace_ = 0;
};

std::vector<CudnnConfig> configs_on(const Card& card, int architecture, const Problem& problem,
                                    Rejections& rejections) {
  std::string family = problem.epilogue.empty() ? "cudnn" : "cudnn_fused";
  std::string prefix = family + ":";
  std::string forced =
      starts_with(problem.engine, prefix) ? problem.engine.substr(prefix.size()) : "";
  std::vector<CudnnConfig> configs;
  std::set<std::string> seen;
  int64_t version = JCC_FUNCTION(kCudnn, cudnnGetVersion)();
  for (auto [list, label] : kLists) {
    if (list == CudnnList::kOneGroup && problem.groups == 1) continue;
    if (list == CudnnList::kTypical && !lacks_tensor_cores(problem, configs)) continue;
    if (list == CudnnList::kHeuristicB && (forced.empty() || seen.count(forced))) continue;
    Graph graph(problem);
    try {
      graph.find_configs(card, list);
    } catch (const std::exception& error) {
      rejections.push_back(family + " " + label + ": " + error.what());
      continue;
    }
    for (int i = 0; i < graph.get_execution_plan_count(); ++i) {
      std::string tag = graph.tag(i);
      if (!seen.insert(tag).second) continue;
      if (const Erratum* erratum = find_erratum(problem, tag, architecture, version)) {
        rejections.push_back(prefix + tag + ": " + erratum->fault + " (" + erratum->source + ")");
        continue;
      }
      fe::error_t status = graph.check_config(i);
      if (status.is_good()) {
        configs.push_back({tag, list, i, graph.compiles(i), graph.uses_tensor_cores(i)});
      } else {
        // The frontend says only this much of an engine that its notes bar.
        bool barred = status.get_message() == "Deselecting execution plan";
        rejections.push_back(
            prefix + tag + ": " +
            (barred ? "less accurate or less deterministic than asked for" : status.get_message()));
      }
    }
  }
  return configs;
}

}  // namespace

bool cudnn_has_steps(const Problem& problem) {
  // In cuDNN 9.19 the engines can leave NaN in the outputs if there is a second one in float32.
  if (problem.has(kSaved) && problem.type(kSaved) == Dtype::kFloat32) return false;
  return std::all_of(problem.epilogue.begin(), problem.epilogue.end(), [](const Step& step) {
    auto builder = step_builders().find(step.kind);
    if (builder == step_builders().end()) return false;
    // Its engines take the greater of z and slope * z.
    if (builder->second == leaky && step.constant > 1) return false;
    // In cuDNN 9.19 the engines accept an operand for each sample, and then fault.
    return !step.pulls_back && step.extent != Extent::kSample;
  });
}

std::vector<CudnnConfig> cudnn_configs(Device& device, const Problem& problem,
                                       Rejections& rejections) {
  CompileSlot slot;
  CudnnHandles::Loan handle(device);
  return configs_on({handle}, device.actual_architecture, problem, rejections);
}

std::vector<CudnnConfig> cudnn_configs(const DescribedCard& card, const Problem& problem,
                                       Rejections& rejections) {
  open_frontend();
  auto described = std::make_shared<fe::DeviceProperties>();
  check(described->deserialize({card.properties.begin(), card.properties.end()}));
  return configs_on({nullptr, described}, card.architecture, problem, rejections);
}

// Each plan has a graph of its own, so that plans build side by side and losers can be freed.
std::unique_ptr<Engine> build_cudnn_plan(Device& device, const Problem& problem,
                                         const CudnnConfig& config) {
  CompileSlot slot;
  CudnnHandles::Loan handle(device);
  auto graph = std::make_unique<Graph>(problem);
  graph->find_configs({handle}, config.list);
  if (config.index >= graph->get_execution_plan_count() || graph->tag(config.index) != config.tag) {
    throw std::runtime_error("cuDNN no longer offers it");
  }
  graph->build_only(config.index);
  return std::make_unique<CudnnPlan>(device, problem, std::move(graph));
}

std::unique_ptr<Engine> restore_cudnn_plan(Device& device, const Problem& problem,
                                           const std::string& saved) {
  CompileSlot slot;
  CudnnHandles::Loan handle(device);
  auto graph = std::make_unique<Graph>(problem);
  check(graph->deserialize(handle, std::vector<uint8_t>(saved.begin(), saved.end()),
                           /*enforce_precompiled=*/true, /*run_warmup=*/false));
  return std::make_unique<CudnnPlan>(device, problem, std::move(graph));
}

}  // namespace jcc
