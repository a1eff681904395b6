// The Python interface that every native module shares.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "core/problem.h"
#include "xla/ffi/api/c_api.h"

namespace jax_gemm {

// The bytes of workspace to ask XLA for, if the handler takes one, and the kernel's name.
using Plan = std::pair<std::optional<int64_t>, std::string>;

inline nanobind::capsule Capsule(XLA_FFI_Handler* handler) {
  return nanobind::capsule(reinterpret_cast<void*>(handler));
}

// Defines the module's versions, its `handler`, and `plan(attributes, operands, results,
// max_workspace, capability=0)`. That takes each buffer as a (dtype name, shape) pair, and the
// GPU's compute capability if it is known.
void DefineBackend(nanobind::module_& module, XLA_FFI_Handler* handler,
                   Plan (*plan)(const Problem& problem, int64_t max_workspace, int capability));

// Defines a function that takes the arguments of `plan`.
void DefineQuestion(nanobind::module_& module, const char* name,
                    bool (*answer)(const Problem& problem, int64_t max_workspace, int capability));

}  // namespace jax_gemm
