// The attributes' names. A handler reads them from XLA, and the planner from a Python dict.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "core/call.h"

namespace jax_gemm {

// Reads named values from a `Source`, which has size(), Find(name), which returns an optional
// entry, and Get<T>(entry, name), which throws for a mistyped value. Get<Source> reads a struct.
template <typename Source>
class AttributeReader {
 public:
  explicit AttributeReader(Source source) : source_(std::move(source)) {}

  template <typename T>
  JG_INLINE std::optional<T> Optional(std::string_view name) {
    const auto entry = source_.Find(name);
    if (!entry) return std::nullopt;
    ++read_;
    return source_.template Get<T>(*entry, name);
  }

  template <typename T>
  JG_INLINE T Required(std::string_view name) {
    if (std::optional<T> value = Optional<T>(name)) return *std::move(value);
    throw InvalidCall("attribute " + std::string(name) + ": missing");
  }

  // Ignoring an attribute could mean ignoring part of what the caller asked for.
  void Finish() const {
    if (read_ != source_.size()) throw InvalidCall("the call has an unknown attribute");
  }

 private:
  Source source_;
  size_t read_ = 0;
};

template <typename Source>
Epilogue ReadEpilogue(Source source) {
  AttributeReader reader(std::move(source));
  const Epilogue epilogue{.activation = reader.template Required<Activation>("activation"),
                          .clamp_lo = reader.template Required<float>("clamp_lo"),
                          .clamp_hi = reader.template Required<float>("clamp_hi"),
                          .gated = reader.template Required<bool>("gated"),
                          .aux = reader.template Required<bool>("aux"),
                          .derivative = reader.template Required<bool>("derivative"),
                          .sum_of = reader.template Required<SumOf>("sum_of")};
  reader.Finish();
  return epilogue;
}

template <typename Source>
Attributes ReadAttributes(Source source) {
  AttributeReader reader(std::move(source));
  const auto version = reader.template Required<int32_t>("version");
  if (version < 1 || version > kSchemaVersion) {
    throw InvalidCall("the call has schema version " + std::to_string(version) +
                      ", and this build reads up to " + std::to_string(kSchemaVersion) +
                      "; install the jax_gemm that made the program, or a newer one");
  }
  const Attributes attributes{
      .a_axes = reader.template Required<Labels>("a_axes"),
      .b_axes = reader.template Required<Labels>("b_axes"),
      .out_axes = reader.template Required<Labels>("out_axes"),
      .bias_axes = reader.template Optional<Labels>("bias_axes"),
      .residual_axes = reader.template Optional<Labels>("residual_axes"),
      .z_axes = reader.template Optional<Labels>("z_axes"),
      .sum_axes = reader.template Optional<Labels>("sum_axes"),
      .sizes_axes = reader.template Optional<Labels>("sizes_axes"),
      .start_axes = reader.template Optional<Labels>("start_axes"),
      .ragged_axis = reader.template Optional<int32_t>("ragged_axis"),
      .epilogue = ReadEpilogue(reader.template Required<Source>("epilogue")),
      .allow_tf32 = reader.template Required<bool>("allow_tf32"),
      .hints = {.sm_count = reader.template Optional<int32_t>("sm_count"),
                .split_accumulator = reader.template Required<bool>("split_accumulator"),
                .avg_m = reader.template Optional<int32_t>("avg_m"),
                .avg_n = reader.template Optional<int32_t>("avg_n"),
                .avg_k = reader.template Optional<int32_t>("avg_k")}};
  reader.Finish();
  return attributes;
}

}  // namespace jax_gemm
