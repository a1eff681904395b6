// A route is one way to run a product on a GPU. list.h puts the routes in order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "core/problem.h"
#include "cuda/routes/support.h"
#include "cuda/vendor/stream.h"

namespace jax_gemm::cuda {

// Device memory that starts at a multiple of kWorkspaceAlignment.
using Workspace = std::span<std::byte>;

// How one route runs one problem. It refers to that problem, and must not outlive it.
struct Plan {
  // What `explain` prints.
  std::string name;

  // It is rehearsed once, and returns false there if the device or cuBLASLt does not take it. If it
  // returns true, it is called with a real stream at each execution, and must do just the same.
  std::function<bool(Workspace workspace, Stream stream)> launch;
};

// Both functions are called only for problems that `support` covers. They touch no device, because
// they also run while a program is lowered, on machines that may have none.
struct Route {
  // Tells this route from the others, whose plans may have the same name.
  const char* id;
  Support support;
  Architectures architectures = kEveryGpu;

  // A partial route computes its steps and not the product. It is offered the problems that use all
  // those steps, and the routes after it do the rest.
  bool is_partial = false;

  // A large product on a route without them is worth a warning.
  bool uses_tensor_cores = true;

  // Whether they multiply fp8 as it is. A recipe that finds no such route is lowered to 16 bits.
  bool multiplies_fp8 = false;

  // For a route that needs more than most machines have: whether this process's libraries have it.
  // Lowering counts on such a route only if they do and the GPU is known to suit it, so that other
  // GPUs are not asked for its workspace.
  bool (*is_installed)() = nullptr;

  // The bytes of workspace that it can put to use, when at most `limit` are to be had. A larger
  // wish is cut down to that. Null for a route that asks for none.
  int64_t (*workspace)(const Problem& problem, int64_t limit) = nullptr;

  // Returns nothing if the sizes, the strides, the alignment or the workspace do not suit it.
  std::optional<Plan> (*plan)(const Problem& problem, int64_t workspace_bytes);

  // Whether it declares all that the problem needs, of whose steps these are still to be done.
  bool Takes(const Problem& problem, Set<EpilogueStep> needed) const {
    const Set<EpilogueStep> named = support.steps;
    const bool has_steps =
        is_partial ? !named.empty() && needed.Includes(named) : named.Includes(needed);
    return has_steps && TakesOperands(support, problem);
  }
};

}  // namespace jax_gemm::cuda
