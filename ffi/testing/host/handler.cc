#include "testing/host/handler.h"

#include <atomic>
#include <cstring>

#include "testing/host/device.h"
#include "testing/host/replay.h"
#include "testing/host/stream.h"
#include "xla/binding.h"
#include "xla/cuda_handler.h"

namespace jax_gemm::testing {
namespace {

namespace ffi = xla::ffi;

// How the double plays XLA, whose CPU runtime has no initialize stage and no graphs.
enum class Staging : uint8_t {
  kCapture,         // Each call is initialised, captured and run.
  kReplay,          // A call is captured once, and then only replayed.
  kUninitialized,   // It is captured without having been initialised.
  kOnlyInitialize,  // It never runs, so it may be of any size.
  kOnlyCapture      // Nor does it here, but its launches can be looked at.
};

std::atomic<Staging> staging = Staging::kCapture;

bool IsOperand(ffi::RemainingArgs args, const void* data) {
  for (size_t i = 0; i < args.size(); ++i) {
    const auto operand = args.get<ffi::AnyBuffer>(i);
    if (operand.has_value() && operand->untyped_data() == data) return true;
  }
  return false;
}

// A result that is never written, or a workspace that is read first, then shows as NaN.
void Poison(ffi::RemainingArgs args, ffi::RemainingRets rets) {
  for (size_t i = 0; i < rets.size(); ++i) {
    auto result = rets.get<ffi::AnyBuffer>(i);
    if (result.has_value() && (*result)->size_bytes() > 0 &&
        !IsOperand(args, (*result)->untyped_data())) {
      std::memset((*result)->untyped_data(), 0xFF, (*result)->size_bytes());
    }
  }
}

ffi::Error HostGemm(int32_t device, ffi::RemainingArgs args, ffi::RemainingRets rets,
                    RawAttributes attributes) {
  SetCurrentDevice(device);
  Poison(args, rets);
  if (staging == Staging::kReplay) return Replay(args, rets, attributes);
  const bool initializes = staging != Staging::kUninitialized;
  ffi::Error error =
      initializes ? InitializeCudaGemm(args, rets, attributes) : ffi::Error::Success();
  if (error.failure() || staging == Staging::kOnlyInitialize) return error;
  const Graph graph = CaptureExecuteStage(
      [&](cudaStream_t stream) { error = ExecuteCudaGemm(stream, args, rets, attributes); },
      /*may_prepare=*/!initializes);
  if (error.failure() || staging == Staging::kOnlyCapture) return error;
  return ReportErrors([&] { RunGraph(graph); });
}

ffi::Error HostQuantize(int32_t device, ffi::RemainingArgs args, ffi::RemainingRets rets,
                        RawAttributes attributes) {
  SetCurrentDevice(device);
  Poison(args, rets);
  ffi::Error error = InitializeCudaQuantize(args, rets, attributes);
  if (error.failure()) return error;
  const Graph graph = CaptureExecuteStage(
      [&](cudaStream_t stream) { error = ExecuteCudaQuantize(stream, args, rets, attributes); },
      /*may_prepare=*/false);
  return error.failure() ? error : ReportErrors([&] { RunGraph(graph); });
}

auto Bind() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::DeviceOrdinal>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs<RawAttributes>();
}

XLA_FFI_DEFINE_HANDLER(kHandler, HostGemm, Bind());
XLA_FFI_DEFINE_HANDLER(kQuantizeHandler, HostQuantize, Bind());

template <XLA_FFI_Handler* const& kExecute>
nanobind::dict Stages(bool /*in_command_buffers*/) {
  nanobind::dict stages;
  stages["execute"] = Capsule(kExecute);
  return stages;
}

// Asks any handler for its traits, as XLA does when that is registered.
uint32_t TraitsOfHandler(const nanobind::capsule& handler) {
  XLA_FFI_Metadata metadata{};
  metadata.struct_size = XLA_FFI_Metadata_STRUCT_SIZE;
  XLA_FFI_Metadata_Extension extension{
      {XLA_FFI_Metadata_Extension_STRUCT_SIZE, XLA_FFI_Extension_Metadata, nullptr}, &metadata};
  XLA_FFI_CallFrame frame{};
  frame.struct_size = XLA_FFI_CallFrame_STRUCT_SIZE;
  frame.extension_start = &extension.extension_base;
  reinterpret_cast<XLA_FFI_Handler*>(handler.data())(&frame);
  return metadata.traits;
}

}  // namespace

XLA_FFI_Handler* HostHandler() { return kHandler; }

void DefineStaging(nanobind::module_& module) {
  module.def("stages", &Stages<kHandler>);
  module.def("quantize_stages", &Stages<kQuantizeHandler>);
  nanobind::enum_<Staging>(module, "Staging")
      .value("capture", Staging::kCapture)
      .value("replay", Staging::kReplay)
      .value("uninitialized", Staging::kUninitialized)
      .value("only_initialize", Staging::kOnlyInitialize)
      .value("only_capture", Staging::kOnlyCapture);
  module.def("set_staging", [](Staging how) {
    staging = how;
    ForgetGraphs();
  });
  module.def("traits_of", &TraitsOfHandler);
}

}  // namespace jax_gemm::testing
