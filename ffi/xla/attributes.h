// The attributes' names. A handler reads them from XLA, and the planner from a Python dict.
#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "core/call.h"

namespace jax_gemm {

// `source` has size(), Has(name), and Get<T>(name), which throws for a missing or mistyped value.
template <typename Source>
Attributes ReadAttributes(Source& source) {
  size_t read = 0;
  const auto required = [&]<typename T>(const char* name, T& into) {
    into = source.template Get<T>(name);
    ++read;
  };
  const auto optional = [&]<typename T>(const char* name, std::optional<T>& into) {
    if (read < source.size() && source.Has(name)) required(name, into.emplace());
  };

  int32_t version = 0;
  required("version", version);
  if (version < 1 || version > kSchemaVersion) {
    throw InvalidCall("the call has schema version " + std::to_string(version) +
                      ", and this build reads up to " + std::to_string(kSchemaVersion) +
                      "; install the jax_gemm that made the program, or a newer one");
  }
  Attributes attributes;
  required("a_axes", attributes.a_axes);
  required("b_axes", attributes.b_axes);
  required("out_axes", attributes.out_axes);
  required("epilogue", attributes.epilogue);
  required("allow_tf32", attributes.allow_tf32);
  required("split_accumulator", attributes.hints.split_accumulator);
  optional("bias_axes", attributes.bias_axes);
  optional("residual_axes", attributes.residual_axes);
  optional("z_axes", attributes.z_axes);
  optional("sum_axes", attributes.sum_axes);
  optional("sm_count", attributes.hints.sm_count);
  // Ignoring an attribute could mean ignoring part of what the caller asked for.
  if (read != source.size()) throw InvalidCall("the call has an unknown attribute");
  return attributes;
}

}  // namespace jax_gemm
