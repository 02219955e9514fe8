#include "xla/handlers.h"

#include "engines/cudnn/handles.h"
#include "tuner/plans.h"

namespace jcc {
namespace {

namespace ffi = xla::ffi;

template <typename Body>
ffi::Error guarded(Body body) noexcept {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jax_cudnn_conv: ") + error.what());
  } catch (const OutOfMemory& error) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted,
                      std::string("jax_cudnn_conv: out of GPU memory outside XLA's pool (") +
                          error.what() +
                          "). Lower XLA_PYTHON_CLIENT_MEM_FRACTION, or free some of the card.");
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jax_cudnn_conv: ") + error.what());
  } catch (...) {
    return ffi::Error::Internal("jax_cudnn_conv: unknown exception");
  }
}

template <typename Sizes>
std::string shape_text(const Sizes& sizes) {
  std::string text;
  for (int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return text;
}

// The call's buffers, checked against the plan. Each has a leading axis of independent slices.
class CallBuffers {
 public:
  CallBuffers(const Plan& plan, const ffi::RemainingArgs& args, const ffi::RemainingRets& results)
      : problem_(plan.problem) {
    if (args.size() != plan.inputs.size() || results.size() != plan.outputs.size() + 1) {
      fail("expected " + std::to_string(plan.inputs.size()) + " operands and " +
           std::to_string(plan.outputs.size() + 1) + " results");
    }
    auto result = [&](size_t i) { return *unwrap(results.get<ffi::AnyBuffer>(i)); };
    ffi::AnyBuffer workspace = result(plan.outputs.size());
    if (workspace.dimensions().size() != 2 ||
        int64_t(workspace.size_bytes()) < problem_.workspace) {
      fail("the workspace must have the shape (slices, share), and hold " +
           std::to_string(problem_.workspace) + " bytes");
    }
    slices_ = workspace.dimensions()[0];
    first_[kWorkspace] = reinterpret_cast<CUdeviceptr>(workspace.untyped_data());
    for (size_t i = 0; i < args.size(); ++i)
      add(plan.inputs[i], unwrap(args.get<ffi::AnyBuffer>(i)));
    for (size_t i = 0; i < plan.outputs.size(); ++i) add(plan.outputs[i], result(i));
  }

  int64_t slices() const { return slices_; }

  // Slices run one after another, so each has the whole workspace.
  Buffers slice(int64_t index) const {
    Buffers buffers = first_;
    for (int role = 0; role < kRoleCount; ++role) buffers[role] += index * step_[role];
    return buffers;
  }

 private:
  [[noreturn]] void fail(const std::string& what) const {
    throw std::invalid_argument(what + ", for " + problem_.json());
  }

  template <typename Value>
  Value unwrap(ffi::ErrorOr<Value> value) const {
    if (!value.has_value()) fail(value.error().message());
    return *value;
  }

  void add(const Operand& operand, const ffi::AnyBuffer& buffer) {
    constexpr std::array kTypes = {ffi::BF16, ffi::F16, ffi::F32, ffi::F64};
    if (buffer.element_type() != kTypes[static_cast<int>(operand.dtype)]) {
      fail(std::string("a buffer is not ") + name(operand.dtype));
    }
    auto sizes = buffer.dimensions();
    if (sizes.size() != operand.shape.size() + 1 || sizes[0] != slices_ ||
        !std::equal(operand.shape.begin(), operand.shape.end(), sizes.begin() + 1)) {
      fail("a buffer has the shape (" + shape_text(sizes) + ") instead of (" +
           std::to_string(slices_) + ", " + shape_text(operand.shape) + ")");
    }
    first_[operand.role] = reinterpret_cast<CUdeviceptr>(buffer.untyped_data());
    step_[operand.role] = operand.bytes();
    if (first_[operand.role] % 16 || (slices_ > 1 && step_[operand.role] % problem_.alignment)) {
      fail("a buffer is not aligned");
    }
  }

  const Problem& problem_;
  int64_t slices_;
  Buffers first_{}, step_{};
};

// XLA prepares every call of a program, then starts NCCL, which may deadlock with an allocation,
// and then initialises every call.
ffi::Error prepare(ffi::RemainingArgs, ffi::RemainingRets, std::string_view problem) {
  return guarded([&] {
    CUcontext context = nullptr;
    JCC_DRIVER(cuCtxGetCurrent, &context);
    if (context) announce(Device::of(context), problem);
  });
}

// Runs on every execution, before any capture. After it XLA aborts the process if one of a
// program's devices is 30 seconds behind another.
ffi::Error initialize(CUstream stream, ffi::RemainingArgs, ffi::RemainingRets,
                      std::string_view problem) {
  return guarded([&] {
    Device& device = Device::of(stream);
    plan_with_replicas(device, problem);
    CudnnHandles::prepare_thread(device);
  });
}

ffi::Error execute(CUstream stream, ffi::RemainingArgs args, ffi::RemainingRets results,
                   std::string_view problem) {
  return guarded([&] {
    Device& device = Device::of(stream);
    const Plan& plan = plan_for(device, problem);
    CallBuffers buffers(plan, args, results);
    DeviceScope scope(device);
    device.blaming_memory([&] {
      for (int64_t i = 0; i < buffers.slices(); ++i) plan.engine->run(stream, buffers.slice(i));
    });
  });
}

template <typename Binding>
auto with_call(Binding binding) {
  return std::move(binding).RemainingArgs().RemainingRets().template Attr<std::string_view>(
      "problem");
}

using Stream = ffi::PlatformStream<CUstream>;
constexpr ffi::Traits kCapturable = ffi::Traits::kCmdBufferCompatible;

}  // namespace
}  // namespace jcc

XLA_FFI_DEFINE_HANDLER_SYMBOL(jcc_prepare, jcc::prepare,
                              jcc::with_call(xla::ffi::Ffi::BindPrepare()), {jcc::kCapturable});
XLA_FFI_DEFINE_HANDLER_SYMBOL(jcc_initialize, jcc::initialize,
                              jcc::with_call(xla::ffi::Ffi::BindInitialize().Ctx<jcc::Stream>()),
                              {jcc::kCapturable});
XLA_FFI_DEFINE_HANDLER_SYMBOL(jcc_execute, jcc::execute,
                              jcc::with_call(xla::ffi::Ffi::BindExecute().Ctx<jcc::Stream>()),
                              {jcc::kCapturable});
