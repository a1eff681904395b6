#include "xla/cuda_handler.h"

#include <nanobind/stl/string.h>

#include <atomic>

#include "cuda/encoded_route.h"
#include "cuda/gemm.h"
#include "cuda/grouped_route.h"
#include "cuda/hopper/plan.h"
#include "cuda/route.h"
#include "cuda/vendor/gpu.h"
#include "xla/binding.h"
#include "xla/decode.h"

namespace jax_gemm {
namespace {

std::atomic<int64_t> calls = 0;

Plan PlanGemm(const Problem& problem, int64_t max_workspace) {
  if (problem.is_encoded()) {
    const int64_t bytes = cuda::EncodedWorkspaceBytes(problem, max_workspace);
    return {bytes, cuda::DescribeEncoded(problem, bytes)};
  }
  if (problem.ragged != Ragged::kNone) {
    const int64_t bytes = cuda::GroupedWorkspaceBytes(problem, max_workspace);
    return {bytes, cuda::DescribeGrouped(problem, bytes)};
  }
  const int64_t bytes = cuda::WorkspaceBytes(problem, max_workspace);
  return {bytes, cuda::Describe(problem, bytes)};
}

}  // namespace

xla::ffi::Error CudaGemm(cudaStream_t stream, xla::ffi::RemainingArgs args,
                         xla::ffi::RemainingRets rets, RawAttributes attributes) {
  return ReportErrors([&] {
    Call call = DecodeCall(args, rets, attributes);
    const std::span<std::byte> workspace = TakeWorkspace(call);
    cuda::Gemm(MakeProblem(call), workspace, stream);
    calls.fetch_add(1, std::memory_order_relaxed);
  });
}

void DefineCudaBackend(nanobind::module_& module, XLA_FFI_Handler* handler) {
  DefineBackend(module, handler, &PlanGemm);
  module.def("set_cublas_folder", &cuda::SetLtFolder);
  module.def("cublas_version", [] { return cuda::GetVendor().version(); });
  module.def("cached_plans", &cuda::CachedPlans);
  module.def("limit_capability", &cuda::LimitCapability);
  module.def("enable_wgmma", &cuda::hopper::Enable);
  module.def("wgmma_enabled", &cuda::hopper::IsEnabled);
  module.def("calls", [] { return calls.load(); });
}

}  // namespace jax_gemm
