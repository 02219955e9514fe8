#include "engines/hopper/streamed.h"

#include <numeric>
#include <tuple>

#include "engines/engine.h"
#include "engines/hopper/tensors.h"

namespace jcc {
namespace {

constexpr int64_t kSlotBarrierBytes = 16;
constexpr int64_t kFeederRegisters = 32;

int64_t slot_bytes(const StreamedConfig& c) {
  return c.box_slots * c.tile.source_box_bytes() + c.weight_slots * c.slot_weight_bytes();
}

class StreamedEngine : public Engine {
 public:
  StreamedEngine(Device& device, const StreamedConfig& config)
      : config_(config),
        module_(compile(config.source().text(), device.architecture)),
        arrange_(module_.kernel("arrange")),
        kernel_(module_.kernel("streamed")),
        blocks_(config.blocks(device.multiprocessors)) {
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
    tensors.target = b[p.result()];
    tensors.kept = b[kSaved];
    tensors.operands = addresses_from(kOperand, b);
    kernel_.launch(stream, blocks_, tile.threads(), tensors);
  }

  int64_t workspace() const override { return config_.arranged_bytes(); }

 private:
  StreamedConfig config_;
  Module module_;
  Kernel arrange_, kernel_;
  int64_t blocks_;
};

std::vector<Candidate> candidates(Device& device, const Problem& problem, Rejections&) {
  if (device.architecture != 90) return {};
  auto config = streamed_config(problem, {device.multiprocessors, device.shared_bytes});
  if (!config) return {};
  return {{config->name(), Tier::kTimed,
           [&device, config] { return std::make_unique<StreamedEngine>(device, *config); }}};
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

int64_t StreamedConfig::shared_bytes() const {
  return slot_bytes(*this) + (box_slots + weight_slots) * kSlotBarrierBytes;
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
         "_s" + std::to_string(box_slots) + "x" + std::to_string(weight_slots);
}

KernelSource StreamedConfig::source() const {
  auto [rows, starts] = visits();
  int64_t all_registers = tile.registers_at_launch() * (1 + tile.writers);
  return tile.tile_source("streamed.cu")
      .constants({
          {"BOX_SLOTS", box_slots},
          {"WEIGHT_SLOTS", weight_slots},
          {"BARRIERS_AT", slot_bytes(*this)},
          {"FEEDER_REGISTERS", kFeederRegisters},
          {"WRITER_REGISTERS", (all_registers - kFeederRegisters) / tile.writers / 8 * 8},
      })
      .table("VISITS", rows)
      .list("PHASE_VISITS", starts);
}

const Family kStreamedFamily = {"streamed", candidates, nullptr};

}  // namespace jcc
