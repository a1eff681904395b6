// The CPU handlers and their Python module.
//
// A handler decodes XLA's call, has the core validate it, and runs the resulting problem on XLA's
// own thread pool. It uses the most preferred instruction set that the processor has, unless Python
// selects another. The module also counts the calls of each set, so that tests can see which ran.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <string>
#include <utility>
#include <vector>

#include "cpu/driver/gemm.h"
#include "cpu/driver/normalize.h"
#include "cpu/driver/recipe.h"
#include "cpu/isa/list.h"
#include "cpu/system/scratch.h"
#include "xla/binding.h"
#include "xla/cpu_joint.h"
#include "xla/decode.h"
#include "xla/quantization.h"

namespace jax_gemm {
namespace {

namespace ffi = xla::ffi;

// An index into SupportedKernels(), and how often each has run.
std::atomic<size_t> selected_isa;
std::vector<std::atomic<int64_t>> calls_by_isa;

// A large call waits for a token, and ignores it. jax_gemm/_src/backends/dispatch.py says why.
ffi::Error MakeToken(ffi::AnyBuffer /*ballast*/, ffi::Result<ffi::Token> /*token*/) {
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER(kTokenHandler, MakeToken,
                       ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Ret<ffi::Token>());

bool EndsInToken(ffi::RemainingArgs args) {
  if (args.empty()) return false;
  const ffi::ErrorOr<ffi::AnyBuffer> last = args.get<ffi::AnyBuffer>(args.size() - 1);
  return last.has_value() && last->element_type() == ffi::DataType::TOKEN;
}

// Calls run(kernels, threads), and counts the call.
template <typename Run>
void OnKernels(ffi::ThreadPool& pool, const Run& run) {
  const cpu::ThreadPool threads(
      pool.num_threads(), [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); });
  const size_t isa = selected_isa;
  run(cpu::SupportedKernels()[isa], threads);
  calls_by_isa[isa].fetch_add(1, std::memory_order_relaxed);
}

ffi::Error CpuGemm(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
                   RawAttributes attributes) {
  return ReportErrors([&] {
    Call call = DecodeCall(args, rets, attributes);
    if (EndsInToken(args)) call.operands.pop_back();
    OnKernels(pool, [&](const cpu::Kernels& kernels, const cpu::ThreadPool& threads) {
      cpu::Gemm(MakeProblem(call), kernels, threads);
    });
  });
}

ffi::Error CpuJoint(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
                    RawAttributes attributes) {
  return ReportErrors([&] {
    JointCall call = DecodeJointCall(args, rets, attributes);
    OnKernels(pool, [&](const cpu::Kernels& kernels, const cpu::ThreadPool& threads) {
      if (call.norm) cpu::Normalize(*call.norm, call.members.front(), kernels, threads);
      if (call.softmax) cpu::Normalize(*call.softmax, call.members.front(), kernels, threads);
      cpu::Gemm(call.members, kernels, threads);
    });
  });
}

ffi::Error CpuQuantize(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
                       RawAttributes attributes) {
  return ReportErrors([&] {
    const Quantization quantization = DecodeQuantization(args, rets, attributes);
    OnKernels(pool, [&](const cpu::Kernels& kernels, const cpu::ThreadPool& threads) {
      cpu::Quantize(quantization, kernels, threads);
    });
  });
}

XLA_FFI_DEFINE_HANDLER(
    kQuantizeHandler, CpuQuantize,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs<RawAttributes>());

XLA_FFI_DEFINE_HANDLER(
    kJointHandler, CpuJoint,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs<RawAttributes>());

XLA_FFI_DEFINE_HANDLER(
    kHandler, CpuGemm,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs<RawAttributes>());

Plan PlanGemm(const Problem& problem, int64_t /*max_workspace*/, int /*capability*/) {
  return {std::nullopt, cpu::Describe(problem, cpu::SupportedKernels()[selected_isa])};
}

// Maps the name of each instruction set, the least preferred first, to the flags that it needs.
nanobind::dict KnownIsas() {
  const nanobind::dict flags;
  for (const cpu::InstructionSet& set : cpu::KnownInstructionSets()) flags[set.name] = set.flags;
  return flags;
}

std::vector<std::string> SupportedIsas() {
  std::vector<std::string> names;
  for (const cpu::Kernels& kernels : cpu::SupportedKernels()) names.emplace_back(kernels.name);
  return names;
}

size_t IndexOf(const std::string& isa) {
  const std::vector<std::string> names = SupportedIsas();
  for (size_t i = 0; i < names.size(); ++i) {
    if (names[i] == isa) return i;
  }
  throw InvalidCall("this processor cannot run the " + isa + " kernels");
}

}  // namespace
}  // namespace jax_gemm

NB_MODULE(cpu, module) {
  using namespace jax_gemm;  // NOLINT(google-build-using-namespace)
  selected_isa = cpu::SupportedKernels().size() - 1;
  calls_by_isa = std::vector<std::atomic<int64_t>>(cpu::SupportedKernels().size());
  DefineBackend(module, kHandler, &PlanGemm);
  module.attr("token_handler") = Capsule(kTokenHandler);
  module.attr("joint_handler") = Capsule(kJointHandler);
  module.attr("quantize_handler") = Capsule(kQuantizeHandler);
  module.def("known_isas", &KnownIsas);
  module.def("supported_isas", &SupportedIsas);
  module.def("selected_isa", [] { return SupportedIsas()[selected_isa]; });
  module.def("select_isa", [](const std::string& isa) { selected_isa = IndexOf(isa); });
  module.def("scratch_bytes", &cpu::ScratchBytesHeld);
  module.def("calls", [](const std::string& isa) { return calls_by_isa[IndexOf(isa)].load(); });
}
