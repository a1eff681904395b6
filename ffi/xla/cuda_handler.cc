#include "xla/cuda_handler.h"

#include <nanobind/stl/string.h>

#include <cstdio>
#include <memory>
#include <utility>
#include <vector>

#include "cuda/hopper/plan.h"
#include "cuda/kernels/recipe.h"
#include "cuda/stages/prepared_calls.h"
#include "cuda/stages/warnings.h"
#include "xla/binding.h"
#include "xla/cuda_probes.h"
#include "xla/cuda_signature.h"
#include "xla/decode.h"
#include "xla/quantization.h"

namespace jax_gemm {
namespace {

// Each module has its own copy of this file, and so its own routes.
cuda::Routes routes;

// XLA's threads must not wait for the interpreter, whose main thread may be waiting for them. So
// that thread issues the warning, as soon as it next runs Python code.
void WarnInPython(std::string message) {
  const auto warn = [](void* text) {
    const std::unique_ptr<std::string> owned(static_cast<std::string*>(text));
    return PyErr_WarnEx(PyExc_UserWarning, owned->c_str(), 1);
  };
  auto* text = new std::string(std::move(message));
  if (Py_AddPendingCall(warn, text) == 0) return;
  std::fprintf(stderr, "%s\n", text->c_str());
  delete text;
}

Plan PlanGemm(const Problem& problem, int64_t max_workspace, int capability) {
  const std::vector<const cuda::Route*> likely = cuda::RoutesToPlanFor(routes, capability);
  const int64_t bytes = cuda::WorkspaceBytes(likely, problem, max_workspace);
  return {bytes, cuda::Describe(likely, problem, bytes)};
}

std::shared_ptr<const cuda::Prepared> PrepareOnce(xla::ffi::RemainingArgs args,
                                                  xla::ffi::RemainingRets rets,
                                                  RawAttributes attributes) {
  const int device = cuda::GetVendor().current_device();
  const std::string signature = SignatureOf(args, rets, attributes);
  if (auto prepared = cuda::FindPrepared(device, signature)) return prepared;
  Call call = DecodeCall(args, rets, attributes);
  const std::span<std::byte> workspace = TakeWorkspace(call);
  return cuda::AddPrepared(device, signature,
                           cuda::Prepare(WithoutSkipped(routes), MakeProblem(call), workspace));
}

}  // namespace

xla::ffi::Error InitializeCudaGemm(xla::ffi::RemainingArgs args, xla::ffi::RemainingRets rets,
                                   RawAttributes attributes) {
  return ReportErrors([&] {
    try {
      PrepareOnce(args, rets, attributes);
    } catch (const InvalidCall&) {
      // Inside a dynamic-slice fusion, an older XLA passes this stage other buffers' addresses,
      // which may look like forbidden aliases. The execute stage reports a call that really is
      // invalid.
      return;
    }
    CountInitialization();
  });
}

xla::ffi::Error ExecuteCudaGemm(cudaStream_t stream, xla::ffi::RemainingArgs args,
                                xla::ffi::RemainingRets rets, RawAttributes attributes) {
  return ReportErrors([&] {
    // This is only a lookup, unless XLA has initialised the call with buffers of another alignment.
    const std::shared_ptr<const cuda::Prepared> prepared = PrepareOnce(args, rets, attributes);
    Call call = DecodeCall(args, rets, attributes);
    const std::span<std::byte> workspace = TakeWorkspace(call);
    cuda::Execute(*prepared, MakeProblem(call), workspace, stream);
    CountExecution(prepared->routes);
  });
}

xla::ffi::Error InitializeCudaQuantize(xla::ffi::RemainingArgs /*args*/,
                                       xla::ffi::RemainingRets /*rets*/,
                                       RawAttributes /*attributes*/) {
  return ReportErrors(&cuda::LoadQuantizingKernels);
}

xla::ffi::Error ExecuteCudaQuantize(cudaStream_t stream, xla::ffi::RemainingArgs args,
                                    xla::ffi::RemainingRets rets, RawAttributes attributes) {
  return ReportErrors(
      [&] { cuda::Quantize(DecodeQuantization(args, rets, attributes), cuda::Stream(stream)); });
}

void DefineCudaBackend(nanobind::module_& module, XLA_FFI_Handler* handler,
                       cuda::Routes module_routes) {
  routes = module_routes;
  cuda::SetWarningSink(&WarnInPython);
  DefineBackend(module, handler, &PlanGemm);
  DefineQuestion(module, "multiplies_fp8",
                 [](const Problem& problem, int64_t limit, int capability) {
                   return cuda::MultipliesFp8(routes, problem, limit, capability);
                 });
  DefineQuestion(module, "reads_index", [](const Problem& problem, int64_t limit, int capability) {
    return cuda::ReadsIndex(routes, problem, limit, capability);
  });
  DefineProbes(module, routes);
  module.attr("CUDA_MAJOR") = CUDART_VERSION / 1000;
  module.def("set_cublas_folder", &cuda::SetLtFolder);
  module.def("cublas_version", [] { return cuda::GetVendor().version(); });
  module.def("enable_wgmma", [](bool enabled) {
    cuda::hopper::Enable(enabled);
    cuda::ForgetPrepared();
  });
  module.def("wgmma_enabled", &cuda::hopper::IsEnabled);
}

}  // namespace jax_gemm
