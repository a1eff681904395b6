// The CUDA back end's Python module.
#include "cuda/routes/list.h"
#include "xla/binding.h"
#include "xla/cuda_handler.h"

namespace {

namespace ffi = xla::ffi;
namespace nb = nanobind;

auto BindExecute() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<cudaStream_t>>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs<jax_gemm::RawAttributes>();
}

auto BindInitialize() {
  return ffi::Ffi::BindInitialize()
      .RemainingArgs()
      .RemainingRets()
      .Attrs<jax_gemm::RawAttributes>();
}

template <auto kExecuteStage>
XLA_FFI_Handler* ExecuteOnly() {
  XLA_FFI_DEFINE_HANDLER(kHandler, kExecuteStage, BindExecute());
  return kHandler;
}

// XLA reads a target's traits from its execute stage, and JAX's plugin takes none at registration.
// So there is one handler for each setting.
template <auto kInitializeStage, auto kExecuteStage>
nb::dict Stages(bool in_command_buffers) {
  XLA_FFI_DEFINE_HANDLER(kInitialize, kInitializeStage, BindInitialize());
  XLA_FFI_DEFINE_HANDLER(kExecuteOrCapture, kExecuteStage, BindExecute(),
                         {ffi::Traits::kCmdBufferCompatible});
  nb::dict stages;
  stages["initialize"] = jax_gemm::Capsule(kInitialize);
  stages["execute"] =
      jax_gemm::Capsule(in_command_buffers ? kExecuteOrCapture : ExecuteOnly<kExecuteStage>());
  return stages;
}

}  // namespace

NB_MODULE(cuda, module) {
  jax_gemm::DefineCudaBackend(module, ExecuteOnly<jax_gemm::ExecuteCudaGemm>(),
                              jax_gemm::cuda::kRoutes);
  module.def("stages", &Stages<jax_gemm::InitializeCudaGemm, jax_gemm::ExecuteCudaGemm>);
  module.def("quantize_stages",
             &Stages<jax_gemm::InitializeCudaQuantize, jax_gemm::ExecuteCudaQuantize>);
}
