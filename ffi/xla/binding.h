// The Python interface that every native module shares.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <string>
#include <utility>

#include "core/problem.h"
#include "xla/ffi/api/c_api.h"

namespace jax_gemm {

// The scratch to ask for, in bytes, and the kernel's name.
using Plan = std::pair<int64_t, std::string>;

// Defines the module's versions, its `handler`, and `plan(attributes, operands, results,
// max_scratch)`, which takes each buffer as a (dtype name, shape) pair.
void DefineBackend(nanobind::module_& module, XLA_FFI_Handler* handler,
                   Plan (*plan)(const Problem& problem, int64_t max_scratch));

}  // namespace jax_gemm
