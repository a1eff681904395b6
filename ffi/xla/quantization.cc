#include "xla/quantization.h"

#include "core/binder.h"
#include "xla/attributes.h"
#include "xla/source.h"

namespace jax_gemm {
namespace {

namespace ffi = xla::ffi;

void ReadOptions(RawAttributes attributes, Quantization& q) {
  AttributeReader reader((XlaSource(attributes)));
  q.transposes = reader.Required<bool>("transposes");
  q.block = reader.Required<int32_t>("block");
  q.tile = reader.Required<int32_t>("tile");
  q.threads = reader.Optional<int32_t>("sm_count").value_or(INT32_MAX);
  reader.Finish();
  Require(q.block == 0 || q.block == kShortRecipeBlock || q.block == kLongRecipeBlock,
          "block must be 0, 32 or 128");
  Require(q.tile == 1 || (q.tile == q.block && q.block != kShortRecipeBlock),
          "tile must be 1, or equal a block of 0 or 128");
}

void ReadGroups(ffi::RemainingArgs args, Quantization& q) {
  const Buffer sizes = ToBuffer(Unwrap(args.get<ffi::AnyBuffer>(1)));
  const Buffer start = ToBuffer(Unwrap(args.get<ffi::AnyBuffer>(2)));
  Require(sizes.dtype == DType::kS32 && sizes.shape.size() == 1 && start.dtype == DType::kS32 &&
              start.shape.empty(),
          "the sizes must be a vector of int32, and the start an int32");
  Require(q.transposes || q.tile == 0, "groups of lines need a single scale");
  Require(Max(sizes.shape[0], q.rows) <= INT32_MAX,
          "there can be at most 2^31 - 1 groups, and as many ragged rows");
  q.groups = sizes.shape[0];
  q.sizes = reinterpret_cast<const int32_t*>(sizes.data);
  q.start = reinterpret_cast<const int32_t*>(start.data);
}

bool HasRoom(const Quantization& q) {
  const int64_t steps = q.transposes ? q.rows : q.cols;
  if (q.block == 0) {
    return q.steps == steps && q.scale_rows == (q.has_groups() && q.tile != 0 ? q.groups : 1);
  }
  // Each group may end in a block with a single step.
  const int64_t blocks = CeilDiv(steps + q.groups * (q.block - 1), q.block);
  return q.steps == q.scale_rows * q.block &&
         (q.has_groups() ? q.scale_rows >= blocks : q.scale_rows == blocks);
}

}  // namespace

Quantization DecodeQuantization(ffi::RemainingArgs args, ffi::RemainingRets rets,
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

  Quantization q{};
  ReadOptions(attributes, q);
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
  if (args.size() == 3) ReadGroups(args, q);
  Require(HasRoom(q), "the values and the scales must have the source's steps, in whole blocks");
  return q;
}

}  // namespace jax_gemm
