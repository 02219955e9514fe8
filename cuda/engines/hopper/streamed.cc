#include "engines/hopper/streamed.h"

#include <numeric>
#include <tuple>

#include "engines/engine.h"
#include "engines/hopper/tensors.h"
#include "engines/passes/helpers.h"

namespace jcc {
namespace {

constexpr int64_t kBarrierPairBytes = 16;
constexpr int64_t kSenderRegisters = 32, kPreparerRegisters = 64;

int64_t bytes_before_barriers(const StreamedConfig& c) {
  return c.box_slots * c.tile.source_box_bytes() + c.weight_slots * c.slot_weight_bytes() +
         c.tile.moment_bytes();
}

class StreamedEngine : public Engine {
 public:
  StreamedEngine(Device& device, const Problem& problem, const StreamedConfig& config)
      : config_(config),
        module_(compile(config.source().text(), device.architecture)),
        arrange_(module_.kernel("arrange")),
        kernel_(module_.kernel("streamed")),
        sums_(device, problem.dtype),
        blocks_(config.blocks(device.multiprocessors)),
        moment_rows_(problem.moment_rows()) {
    kernel_.start_early(device);
    kernel_.use_shared_memory(config.shared_bytes());
    require_registers(kernel_, config.tile.registers_at_launch());
  }

  void run(CUstream stream, const Buffers& b) const override {
    const HopperConfig& tile = config_.tile;
    const Problem& p = tile.problem;
    arrange_.launch(stream, config_.arrange_blocks(), StreamedConfig::kArrangeThreads, b[kW],
                    b[kWorkspace]);
    HopperTensors tensors{tensor_map(tile.view(true), p, b[tile.from_y ? kY : kX], false)};
    tensors.weights = b[kWorkspace];
    tensors.write_to(p, p.result(), b);
    tensors.operands = addresses_from(kOperand, b);
    tensors.sums = b[kWorkspace] + config_.arranged_bytes();
    kernel_.launch(stream, blocks_, tile.threads(), tensors);
    if (!p.has(kMoments)) return;
    sums_.run(stream, tensors.sums, 2 * moment_rows_, config_.partial_rows() / moment_rows_,
              tile.target_channels(), {{kMoments, Dtype::kFloat32}}, b);
  }

  int64_t workspace() const override { return config_.workspace(); }

 private:
  StreamedConfig config_;
  Module module_;
  Kernel arrange_, kernel_;
  PartialSums sums_;
  int64_t blocks_, moment_rows_;
};

std::vector<Candidate> candidates(Device& device, const Problem& problem, Rejections&) {
  if (device.architecture != 90) return {};
  auto config = streamed_config(problem, {device.multiprocessors, device.shared_bytes});
  if (!config) return {};
  return {{config->name(),
           Tier::kTimed,
           [&device, problem, config] {
             return std::make_unique<StreamedEngine>(device, problem, *config);
           },
           {config->source()}}};
}

}  // namespace

int64_t StreamedConfig::blocks(int64_t multiprocessors) const {
  return std::min(items(), multiprocessors);
}

int64_t StreamedConfig::slot_weight_bytes() const {
  return tile.target_block * tile.source_slab * tile.problem.item_size();
}

int64_t StreamedConfig::arranged_bytes() const {
  return target_blocks() * tile.problem.taps() * slabs() * slot_weight_bytes();
}

int64_t StreamedConfig::workspace() const {
  int64_t partials = 2 * partial_rows() * tile.target_channels() * sizeof(float);
  return arranged_bytes() + tile.problem.has(kMoments) * partials;
}

int64_t StreamedConfig::shared_bytes() const {
  int64_t pairs = box_slots + weight_slots + 1 + prepares() * ceil_div(box_slots, 2);
  return bytes_before_barriers(*this) + pairs * kBarrierPairBytes;
}

std::pair<Table, std::vector<int64_t>> StreamedConfig::visits() const {
  std::vector<HopperConfig::Tap> taps = tile.taps();
  std::vector<int64_t> order(taps.size()), starts(tile.phases() + 1);
  std::iota(order.begin(), order.end(), 0);
  auto key = [&](int64_t tap) { return std::pair(taps[tap].phase, taps[tap].box); };
  std::stable_sort(order.begin(), order.end(), [&](auto a, auto b) { return key(a) < key(b); });
  Table rows;
  for (size_t i = 0; i < order.size(); ++i) {
    int64_t tap = order[i];
    auto differs = [&](size_t other) {
      return other >= order.size() || key(order[other]) != key(tap);
    };
    rows.push_back({tap, taps[tap].box, taps[tap].offset, differs(i - 1), differs(i + 1)});
    ++starts[taps[tap].phase + 1];
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  return {rows, starts};
}

std::string StreamedConfig::name() const {
  std::string text = "streamed:";
  for (const HopperAxis& axis : tile.axes) text += std::to_string(axis.tile) + "x";
  return text + std::to_string(tile.target_block) + "_r" + std::to_string(tile.problem.rank) +
         "_s" + std::to_string(box_slots) + "x" + std::to_string(weight_slots) + "_l" +
         std::to_string(lead);
}

KernelSource StreamedConfig::source() const {
  auto [rows, starts] = visits();
  int64_t all_registers = tile.registers_at_launch() * (1 + tile.writers);
  int64_t feeder = prepares() ? kPreparerRegisters : kSenderRegisters;
  const auto& axes = tile.problem.axes;
  return tile.tile_source("streamed.cu")
      .constants({
          {"BOX_SLOTS", box_slots},
          {"WEIGHT_SLOTS", weight_slots},
          {"TEAMS", teams()},
          {"LEAD", lead},
          {"BATCH_IS_AXIS", batch_is_axis},
          {"BARRIERS_AT", bytes_before_barriers(*this)},
          {"FEEDER_REGISTERS", feeder},
          {"WRITER_REGISTERS", (all_registers - feeder) / tile.writers / 8 * 8},
      })
      .list("SOURCE_SIZE", {axes[0].x, axes[1].x, axes[2].x})
      .table("VISITS", rows)
      .list("PHASE_VISITS", starts);
}

const Family kStreamedFamily = {"streamed", candidates, nullptr, true, true};

}  // namespace jcc
