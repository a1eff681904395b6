// The driver of the CUDA back end. It walks the list of routes, passes over
// those that do not declare all that the problem needs, and asks the others for a plan.
//
// A problem is walked three times. While a program is lowered, one walk sizes the workspace and one
// writes the description for `explain`; no device is known then, so both allow for any. Before the
// program first runs, the third rehearses plans until the device and cuBLASLt accept one. Since all
// three share Walk, they cannot disagree about the order or about what a route supports.
#include "cuda/gemm.h"

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "cuda/kernels/dense.h"
#include "cuda/stages/cliff.h"
#include "cuda/stages/known_answers.h"
#include "cuda/vendor/gpu.h"

namespace jax_gemm::cuda {
namespace {

// Calls takes(route) for each route that supports the problem, until one that computes the product
// returns true. When a partial route returns true, later routes need not support its steps.
// Returns whether it found such a route.
template <typename Takes>
bool Walk(Routes routes, const Problem& problem, const Takes& takes) {
  Set<EpilogueStep> needed = StepsOf(problem);
  for (const Route* route : routes) {
    if (!route->Takes(problem, needed) || !takes(*route)) continue;
    if (!route->is_partial) return true;
    needed = needed.Without(route->support.steps);
  }
  return false;
}

[[noreturn]] void ThrowUnsupported(const std::string& declined = "") {
  throw std::runtime_error(
      (declined.empty() ? "no CUDA route supports this product's epilogue and operand formats"
                        : "no CUDA route can run this product, because " + declined) +
      ". Use Config(backend='xla') for it");
}

// What is left of a workspace after aligning its start. That is the same wherever it starts, so
// that the choice of algorithm repeats from run to run.
int64_t UsableBytes(int64_t workspace_bytes) {
  return Max<int64_t>(workspace_bytes - kWorkspaceAlignment, 0);
}

Workspace Aligned(std::span<std::byte> workspace) {
  const int64_t usable = UsableBytes(std::ssize(workspace));
  if (usable == 0) return {};
  const auto address = reinterpret_cast<uintptr_t>(workspace.data());
  return workspace.subspan(RoundUp(address, kWorkspaceAlignment) - address, usable);
}

// An empty product writes nothing but its sums, which have no terms.
void RunEmpty(const Problem& problem, Stream stream) {
  for (const Tensor& sum : problem.tensors.sum) {
    const int64_t bytes = sum.present ? SumSize(problem) * SizeOf(sum.dtype) : 0;
    if (bytes > 0) stream.Zero(sum.data, bytes);
  }
  // Some versions of XLA fail on a captured call that enqueues nothing, so this launches no work.
  const TiledParams nothing{};
  stream.Launch(KernelFor(nothing), 1, nothing);
}

// Rehearses the problem on a route for this GPU. Returns why the route cannot run it, if so.
std::optional<std::string> Obstacle(const Route& route, const Problem& problem, Workspace workspace,
                                    Stream rehearsal) {
  const std::optional<Plan> plan = route.plan(problem, std::ssize(workspace));
  if (!plan) return "does not suit its sizes, strides, precision or workspace";
  const Verdict verdict = VerdictOn(route, problem, rehearsal.handle());
  if (verdict.outcome == Verdict::kFailed) return "failed its test on this GPU";
  if (verdict.outcome == Verdict::kNotApplicable || !plan->launch(workspace, rehearsal)) {
    return "is refused by this GPU or its cuBLASLt";
  }
  return std::nullopt;
}

std::string RangeName(Architectures architectures) {
  std::string first = "sm_" + std::to_string(architectures.first);
  if (architectures.last == architectures.first) return first;
  return first + " to sm_" + std::to_string(architectures.last);
}

}  // namespace

Prepared Prepare(Routes routes, const Problem& problem, std::span<std::byte> workspace) {
  Prepared prepared;
  GetVendor().aside([&](cudaStream_t stream) {
    const Stream rehearsal = Stream::Rehearsal(stream, prepared.kept);
    if (problem.empty()) return RunEmpty(problem, rehearsal);
    const int capability = Capability();
    std::string declined;
    const bool is_served = Walk(routes, problem, [&](const Route& route) {
      if (!route.architectures.Contains(capability)) return false;
      const std::optional<std::string> obstacle =
          Obstacle(route, problem, Aligned(workspace), rehearsal);
      if (obstacle) {
        declined +=
            (declined.empty() ? "\"" : ", and \"") + std::string(route.id) + "\" " + *obstacle;
      } else {
        prepared.routes.push_back(&route);
      }
      return !obstacle;
    });
    if (!is_served) ThrowUnsupported(declined);
    WarnOfCliff(problem, *prepared.routes.back(), declined);
  });
  return prepared;
}

void Execute(const Prepared& prepared, const Problem& problem, std::span<std::byte> workspace,
             cudaStream_t stream) {
  if (problem.empty()) return RunEmpty(problem, Stream(stream));
  const Workspace aligned = Aligned(workspace);
  for (const Route* route : prepared.routes) {
    const std::optional<Plan> plan = route->plan(problem, std::ssize(aligned));
    if (!plan || !plan->launch(aligned, Stream(stream))) {
      throw std::logic_error(std::string("the route ") + route->id +
                             " declined a product that it had rehearsed");
    }
  }
}

std::vector<const Route*> RoutesToPlanFor(Routes routes, int capability) {
  std::vector<const Route*> likely(routes.begin(), routes.end());
  std::erase_if(likely, [&](const Route* route) {
    return route->is_installed != nullptr &&
           !(route->architectures.Contains(capability) && route->is_installed());
  });
  return likely;
}

// The largest wish of the routes up to the first that every GPU can take. Should cuBLASLt refuse
// that one, the routes after it make do with what there is.
int64_t WorkspaceBytes(Routes routes, const Problem& problem, int64_t limit) {
  const int64_t available = limit - kWorkspaceAlignment;
  int64_t bytes = 0;
  const bool is_served = Walk(routes, problem, [&](const Route& route) {
    if (route.workspace != nullptr) bytes = Max(bytes, route.workspace(problem, available));
    return route.architectures == kEveryGpu && route.plan(problem, UsableBytes(limit));
  });
  if (!is_served) ThrowUnsupported();
  return bytes > 0 ? Min(bytes, available) + kWorkspaceAlignment : 0;
}

// A route that names a last architecture is an exception, and the walk goes on past it. Of several
// for the same architectures, only the first would run.
std::string Describe(Routes routes, const Problem& problem, int64_t workspace_bytes) {
  std::string usual;
  std::string exceptions;
  std::string partial;
  std::vector<Architectures> served;
  const bool is_served = Walk(routes, problem, [&](const Route& route) {
    const std::optional<Plan> plan = route.plan(problem, UsableBytes(workspace_bytes));
    if (!plan || std::ranges::count(served, route.architectures) > 0) return false;
    if (route.architectures.last != kEveryGpu.last) {
      exceptions += " (on " + RangeName(route.architectures) + ", " + plan->name + ")";
      served.push_back(route.architectures);
      return false;
    }
    if (route.is_partial) {
      partial += " + " + plan->name;
    } else {
      usual = plan->name;
    }
    return true;
  });
  if (!is_served) ThrowUnsupported();
  return usual + exceptions + partial;
}

bool ReadsIndex(Routes routes, const Problem& problem, int64_t limit, int capability) {
  return Walk(routes, problem, [&](const Route& route) {
    return (route.is_partial || route.uses_tensor_cores) &&
           route.architectures.Contains(capability) && route.plan(problem, UsableBytes(limit));
  });
}

bool MultipliesFp8(Routes routes, const Problem& problem, int64_t limit, int capability) {
  return Walk(routes, problem, [&](const Route& route) {
    return route.multiplies_fp8 && route.architectures.Contains(capability) &&
           route.plan(problem, UsableBytes(limit));
  });
}

}  // namespace jax_gemm::cuda
