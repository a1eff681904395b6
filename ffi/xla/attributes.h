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
std::optional<Encoding> ReadEncoding(std::optional<Source> source) {
  if (!source) return std::nullopt;
  AttributeReader reader(*std::move(source));
  const Encoding encoding{
      .a_scale = reader.template Required<bool>("a_scale"),
      .a_zero_point = reader.template Required<bool>("a_zero_point"),
      .quantize_a = reader.template Required<bool>("quantize_a"),
      .b_scale = reader.template Required<bool>("b_scale"),
      .b_zero_point = reader.template Required<bool>("b_zero_point"),
      .packed = reader.template Required<bool>("packed"),
      .b_dtype = reader.template Required<DType>("b_dtype"),
      .requantize = reader.template Required<bool>("requantize"),
      .lo = reader.template Required<int32_t>("lo"),
      .hi = reader.template Required<int32_t>("hi"),
      .b_offset = reader.template Optional<bool>("b_offset").value_or(false),
      .b_outer_scale = reader.template Optional<bool>("b_outer_scale").value_or(false),
      .b_outer_offset = reader.template Optional<bool>("b_outer_offset").value_or(false),
      .b_block = reader.template Optional<int32_t>("b_block").value_or(0),
      .b_outer_block = reader.template Optional<int32_t>("b_outer_block").value_or(0),
      .b_steps_axis = reader.template Optional<int32_t>("b_steps_axis")};
  reader.Finish();
  return encoding;
}

// A view is its offset, its sizes and then its strides. JAX cannot put arrays inside a struct.
template <typename Source>
std::optional<View> ReadView(AttributeReader<Source>& reader, std::string_view name, bool in_out) {
  const auto values = reader.template Optional<std::span<const int64_t>>(name);
  if (!values && !in_out) return std::nullopt;
  if (!values || values->size() % 2 == 0) {
    throw InvalidCall("attribute " + std::string(name) +
                      ": needs an offset, and a size and a stride for each axis");
  }
  const size_t rank = values->size() / 2;
  return View{values->front(), values->subspan(1, rank), values->last(rank), in_out};
}

template <typename Source>
std::optional<Blas> ReadBlas(AttributeReader<Source>& outer) {
  std::optional<Source> source = outer.template Optional<Source>("blas");
  if (!source) return std::nullopt;
  AttributeReader reader(*std::move(source));
  const Blas blas{.alpha = reader.template Required<bool>("alpha"),
                  .beta = reader.template Required<bool>("beta"),
                  .a = ReadView(outer, "a_view", reader.template Required<bool>("a_in_out")),
                  .b = ReadView(outer, "b_view", reader.template Required<bool>("b_in_out")),
                  .residual = ReadView(outer, "residual_view",
                                       reader.template Required<bool>("residual_in_out")),
                  .out = ReadView(outer, "out_view", false)};
  reader.Finish();
  return blas;
}

template <typename T>
inline constexpr bool kIsSpan = false;
template <typename T>
inline constexpr bool kIsSpan<std::span<T>> = true;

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
      .a_params_axes = reader.template Optional<Labels>("a_params_axes"),
      .b_params_axes = reader.template Optional<Labels>("b_params_axes"),
      .ragged_axis = reader.template Optional<int32_t>("ragged_axis"),
      .indexed = reader.template Optional<Indexed>("indexed").value_or(Indexed::kNeither),
      .encoding = ReadEncoding(reader.template Optional<Source>("encoding")),
      .blas = ReadBlas(reader),
      .epilogue = ReadEpilogue(reader.template Required<Source>("epilogue")),
      .allow_tf32 = reader.template Required<bool>("allow_tf32"),
      .hints = {.sm_count = reader.template Optional<int32_t>("sm_count"),
                .split_accumulator = reader.template Required<bool>("split_accumulator"),
                .autotune = reader.template Optional<bool>("autotune").value_or(false),
                .avg_m = reader.template Optional<int32_t>("avg_m"),
                .avg_n = reader.template Optional<int32_t>("avg_n"),
                .avg_k = reader.template Optional<int32_t>("avg_k")}};
  reader.Finish();
  return attributes;
}

}  // namespace jax_gemm
