#include "xla/cpu_quantize.h"

#include <bit>

#include "core/binder.h"
#include "xla/attributes.h"
#include "xla/source.h"

namespace jax_gemm {
namespace {

namespace ffi = xla::ffi;

void ReadOptions(RawAttributes attributes, cpu::Quantization& q) {
  AttributeReader reader((XlaSource(attributes)));
  q.transposes = reader.Required<bool>("transposes");
  q.block = reader.Required<int32_t>("block");
  q.tile = reader.Required<int32_t>("tile");
  q.threads = reader.Optional<int32_t>("sm_count").value_or(INT32_MAX);
  reader.Finish();
  const auto is_power_of_two = [](int64_t x, int64_t least) {
    return x >= least && x <= cpu::kRecipeCols && std::has_single_bit(static_cast<uint64_t>(x));
  };
  Require(q.block == 0 || is_power_of_two(q.block, kPanel),
          "block must be 0, or a power of two from 16 to 512");
  Require(q.tile == 0 || is_power_of_two(q.tile, 1), "tile must be 0, or a power of two up to 512");
}

void ReadGroups(ffi::RemainingArgs args, cpu::Quantization& q) {
  const Buffer sizes = ToBuffer(Unwrap(args.get<ffi::AnyBuffer>(1)));
  const Buffer start = ToBuffer(Unwrap(args.get<ffi::AnyBuffer>(2)));
  Require(sizes.dtype == DType::kS32 && sizes.shape.size() == 1 && start.dtype == DType::kS32 &&
              start.shape.empty(),
          "the sizes must be a vector of int32, and the start an int32");
  q.sizes.emplace(reinterpret_cast<const int32_t*>(sizes.data), sizes.shape[0]);
  q.start = *reinterpret_cast<const int32_t*>(start.data);
}

}  // namespace

cpu::Quantization DecodeQuantization(ffi::RemainingArgs args, ffi::RemainingRets rets,
                                     RawAttributes attributes) {
  Require((args.size() == 1 || args.size() == 3) && rets.size() == 2,
          "quantisation takes a source and optionally sizes and a start, and has two results");
  const Buffer source = ToBuffer(Unwrap(args.get<ffi::AnyBuffer>(0)));
  const Buffer values = ToBuffer(*Unwrap(rets.get<ffi::AnyBuffer>(0)));
  const Buffer scales = ToBuffer(*Unwrap(rets.get<ffi::AnyBuffer>(1)));
  Require(IsFloat(source.dtype) && (values.dtype == DType::kS8 || IsFp8(values.dtype)) &&
              scales.dtype == DType::kF32,
          "quantisation turns floats into int8 or fp8, with scales of float32");
  Require(source.shape.size() == 3 && values.shape.size() == 3 && scales.shape.size() == 3,
          "the source, the values and the scales must each have three axes");

  cpu::Quantization q{};
  ReadOptions(attributes, q);
  if (args.size() == 3) ReadGroups(args, q);
  q.source = source.data;
  q.dtype = source.dtype;
  q.matrices = source.shape[0];
  q.rows = source.shape[1];
  q.cols = source.shape[2];
  q.values = values.data;
  q.element = values.dtype;
  q.steps = values.shape[2];
  q.scales = reinterpret_cast<float*>(scales.data);
  q.scale_rows = scales.shape[0];
  Require(values.shape[0] == q.matrices && values.shape[1] == q.lines() &&
              scales.shape[1] == q.matrices && scales.shape[2] == q.scale_lines(),
          "the values and the scales must have the source's matrices and lines");
  return q;
}

}  // namespace jax_gemm
