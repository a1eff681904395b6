// The operands are small integers and the scales powers of two or small integers. Every sum is then
// exact in float32, in any order and on any tensor core, so that a right result is the exact one,
// rounded once.
#include "cuda/stages/sample_call.h"

#include <utility>

namespace jax_gemm::cuda {
namespace {

constexpr double kIntegers[] = {-3, -2, -1, 1, 2, 3};
constexpr double kNaturals[] = {0, 1, 2, 3};
constexpr double kScales[] = {0.5, 1, 2};
constexpr double kSignedScales[] = {-2, -0.5, 1, 2};
constexpr double kUint4s[] = {0, 1, 6, 8, 15};
constexpr double kSixBits[] = {-32, -17, -3, 5, 16, 31};
constexpr double kFp4s[] = {-6, -3, -1.5, -0.5, 0, 1, 2, 4};

std::span<const double> ChoicesOfElements(DType dtype) {
  if (dtype == DType::kU8) return kNaturals;
  if (dtype == DType::kU4) return kUint4s;
  if (dtype == DType::kS6) return kSixBits;
  if (dtype == DType::kE2M1) return kFp4s;
  return kIntegers;
}

std::span<const double> ChoicesOfScales(DType dtype) {
  if (IsByte(dtype)) return ChoicesOfElements(dtype);
  if (dtype == DType::kE8M0) return kScales;
  return kSignedScales;
}

// The groups' shares of the ragged axis, in sixteenths. One is empty, and some rows are left over.
constexpr int64_t kShares[] = {3, 0, 11, 1};

// An indexed operand has so many lines, and the index names these.
constexpr int64_t kIndexedLines = 23;
constexpr double kEntries[] = {0, 1, 2, 3, 5, 7, 8, 11, 13, 16, 17, 19, 21, 22};

}  // namespace

SampleCall::SampleCall(const Sample& sample)
    : sample_(sample), sizes_{sample.m, sample.n, sample.k, std::ssize(kShares)} {
  attributes_.allow_tf32 = true;
  attributes_.hints.avg_m = sample.avg_m;
  attributes_.hints.sm_count = sample.sm_count;
  AddOperands();
  if (!IsFloat(sample.b) && !IsWide(sample.b)) AddParameters();
  if (sample.ragged != Ragged::kNone) AddGroups();
  AddResults();
}

const SampleTensor* SampleCall::AddOperand(SampleTensor tensor, std::span<const double> choices) {
  tensor.Fill(choices, operands_.size());
  return &operands_.emplace_back(std::move(tensor));
}

SampleCall::Parts SampleCall::AddParts(const SampleTensor& tensor,
                                       std::span<const double> choices) {
  Parts parts = {AddOperand(tensor, choices)};
  if (sample_.epilogue == SampleEpilogue::kGated) parts.push_back(AddOperand(tensor, choices));
  return parts;
}

std::vector<int32_t> SampleCall::Grouped(Ragged when, std::vector<int32_t> axes) const {
  if (sample_.ragged == when) axes.insert(axes.begin(), kGroupAxis);
  return axes;
}

SampleAxis SampleCall::RaggedAxis() const {
  return sample_.ragged == Ragged::kK ? kDepthAxis : kRowAxis;
}

SampleIndex SampleCall::SizesOf(Indexed operand) const {
  SampleIndex sizes = sizes_;
  if (operand == sample_.indexed) sizes[RaggedAxis()] = kIndexedLines;
  return sizes;
}

// Where an operand keeps the element that the product reads at `at`.
SampleIndex SampleCall::PlaceIn(Indexed operand, SampleIndex at) const {
  if (operand == sample_.indexed) at[RaggedAxis()] = static_cast<int64_t>((*index_)[at].real());
  return at;
}

void SampleCall::AddOperands() {
  using enum SampleEpilogue;
  using Axes = std::vector<int32_t>;
  const SampleEpilogue epilogue = sample_.epilogue;
  const bool a_along_k =
      IsFp8(sample_.a) || (sample_.ragged != Ragged::kK && epilogue != kOperandSum);
  const bool b_along_k = sample_.b_along_k || sample_.is_packed;
  const Axes a_axes = a_along_k ? Axes{kRowAxis, kDepthAxis} : Axes{kDepthAxis, kRowAxis};
  const Axes b_axes = b_along_k ? Axes{kColAxis, kDepthAxis} : Axes{kDepthAxis, kColAxis};
  a_ = AddOperand({"a", sample_.a, a_axes, SizesOf(Indexed::kA)}, kIntegers);
  if (sample_.quantizes_a) MakeQuantizable(operands_.back());
  const SampleLayout layout =
      sample_.is_packed ? SampleLayout::kWordsInPanels : SampleLayout::kPlain;
  b_ = AddParts({"b", sample_.b, Grouped(Ragged::kM, b_axes), SizesOf(Indexed::kB), layout},
                ChoicesOfElements(sample_.b));
  attributes_.a_axes = a_->axes();
  attributes_.b_axes = b_[0]->axes();
  if (epilogue == kBias || epilogue == kLayer || epilogue == kGated) {
    bias_ = AddParts({"bias", sample_.out, Grouped(Ragged::kM, {kColAxis}), sizes_}, kIntegers);
    attributes_.bias_axes = bias_[0]->axes();
  }
  if (epilogue == kLayer) {
    residual_ = AddOperand({"residual", sample_.out, {kRowAxis, kColAxis}, sizes_}, kIntegers);
    attributes_.residual_axes = residual_->axes();
  }
  if (epilogue == kDerivative) {
    z_ = AddOperand({"z", sample_.out, {kRowAxis, kColAxis}, sizes_}, kIntegers);
    attributes_.z_axes = z_->axes();
  }
  if (epilogue == kLayer || epilogue == kGated || epilogue == kDerivative) {
    attributes_.epilogue.activation = Activation::kRelu;
  }
  attributes_.epilogue.gated = epilogue == kGated;
  attributes_.epilogue.derivative = epilogue == kDerivative;
}

// Gives each row, or each of its blocks, the range with which quantising it loses nothing.
void SampleCall::MakeQuantizable(SampleTensor& a) const {
  const bool has_blocks = sample_.scales == SampleScales::kBlocks;
  const int64_t steps = has_blocks ? sample_.blocks.steps : sample_.k;
  for (int64_t row = 0; row < sample_.m; ++row) {
    for (int64_t step = 0; step < sample_.k; ++step) {
      SampleValue& value = a[{row, 0, step, 0}];
      if (step % steps == 0) value = -127;
      if (step == 1 && !has_blocks) value = 128;
      value *= kScales[(row + step / steps) % std::ssize(kScales)];
    }
  }
}

void SampleCall::AddParameters() {
  const bool has_scales = sample_.scales != SampleScales::kNone;
  Encoding& encoding = attributes_.encoding.emplace();
  encoding.a_scale = has_scales && !IsFloat(sample_.a);
  encoding.quantize_a = sample_.quantizes_a;
  encoding.b_scale = has_scales;
  encoding.b_zero_point = sample_.has_zero_points;
  encoding.packed = sample_.is_packed;
  encoding.b_dtype = sample_.b;
  if (!has_scales) return;
  if (sample_.scales == SampleScales::kBlocks) return AddBlocks(encoding);

  std::vector<int32_t> a_axes;
  std::vector<int32_t> b_axes;
  if (sample_.scales == SampleScales::kPerLine) {
    a_axes = {kRowAxis};
    b_axes = Grouped(Ragged::kM, {kColAxis});
  }
  SampleIndex sizes = sizes_;
  if (sample_.scales == SampleScales::kFp8Blocks) {
    a_axes = {kDepthAxis, kRowAxis};
    b_axes = Grouped(Ragged::kM, {kDepthAxis, kColAxis});
    sizes[kDepthAxis] /= sample_.blocks.steps;
  }
  if (encoding.a_scale) {
    a_scale_ = AddOperand({"a_scale", DType::kF32, a_axes, sizes}, kScales);
    attributes_.a_params_axes = a_scale_->axes();
  }
  b_scale_ = AddParts({"b_scale", DType::kF32, b_axes, sizes}, kScales);
  attributes_.b_params_axes = b_scale_[0]->axes();
  if (sample_.has_zero_points) {
    b_zero_point_ = AddParts({"b_zero_point", DType::kS32, b_axes, sizes_}, kNaturals);
  }
}

void SampleCall::AddBlocks(Encoding& encoding) {
  const SampleBlocks& blocks = sample_.blocks;
  const auto add = [&](const char* name, DType dtype, int64_t steps,
                       std::span<const double> choices) {
    SampleIndex sizes = sizes_;
    sizes[kDepthAxis] = CeilDiv(sample_.k, steps);
    const std::vector<int32_t> axes(b_[0]->axes().begin(), b_[0]->axes().end());
    const SampleLayout layout =
        sample_.is_packed ? SampleLayout::kParametersInPanels : SampleLayout::kPlain;
    return AddParts({name, dtype, axes, sizes, layout}, choices);
  };
  const std::span<const double> factors = ChoicesOfScales(blocks.scale_type);
  b_scale_ = add("b_scale", blocks.scale_type, blocks.steps, factors);
  attributes_.b_params_axes = b_scale_[0]->axes();
  if (sample_.has_zero_points) {
    b_zero_point_ = add("b_zero_point", blocks.zero_point_type, blocks.steps, kNaturals);
  }
  if (blocks.has_offsets) b_offset_ = add("b_offset", blocks.scale_type, blocks.steps, factors);
  encoding.b_offset = blocks.has_offsets;
  if (sample_.is_packed) encoding.b_block = blocks.steps;
  if (!blocks.outer_type) return;

  encoding.b_outer_scale = true;
  encoding.b_outer_offset = blocks.has_offsets;
  encoding.b_outer_block = kSampleOuterBlocks * blocks.steps;
  b_outer_scale_ = add("b_outer_scale", *blocks.outer_type, encoding.b_outer_block, kSignedScales);
  if (blocks.has_offsets) {
    b_outer_offset_ =
        add("b_outer_offset", *blocks.outer_type, encoding.b_outer_block, kSignedScales);
  }
}

void SampleCall::AddGroups() {
  const SampleAxis ragged = RaggedAxis();
  SampleTensor& sizes =
      operands_.emplace_back(SampleTensor("sizes", DType::kS32, {kGroupAxis}, sizes_));
  for (int64_t group = 0; group < sizes_[kGroupAxis]; ++group) {
    const int64_t size = sizes_[ragged] * kShares[group] / 16;
    sizes[{0, 0, 0, group}] = static_cast<double>(size);
  }
  group_sizes_ = &sizes;
  attributes_.sizes_axes = sizes.axes();
  attributes_.ragged_axis = ragged;
  attributes_.indexed = sample_.indexed;
  if (sample_.indexed != Indexed::kNeither) {
    index_ = AddOperand({"index", DType::kS32, {ragged}, sizes_}, kEntries);
  }
}

void SampleCall::AddResults() {
  const auto add = [&](const char* name, std::vector<int32_t> axes) {
    return &results_.emplace_back(name, sample_.out, Grouped(Ragged::kK, std::move(axes)), sizes_);
  };
  out_ = add("out", {kRowAxis, kColAxis});
  attributes_.out_axes = out_->axes();
  if (sample_.epilogue == SampleEpilogue::kLayer) {
    aux_ = add("aux", {kRowAxis, kColAxis});
    attributes_.epilogue.aux = true;
  }
  if (z_ != nullptr || sample_.epilogue == SampleEpilogue::kOperandSum) {
    sum_ = add("sum", {kColAxis});
    attributes_.sum_axes = sum_->axes();
    attributes_.epilogue.sum_of = z_ != nullptr ? SumOf::kOutput : SumOf::kB;
  }
}

Call SampleCall::Describe() const {
  const auto buffers = [](const std::deque<SampleTensor>& tensors) {
    std::vector<Buffer> list;
    list.reserve(tensors.size());
    for (const SampleTensor& tensor : tensors) {
      list.push_back({nullptr, tensor.buffer_dtype(), tensor.buffer_shape()});
    }
    return list;
  };
  return {attributes_, buffers(operands_), buffers(results_)};
}

SampleValue SampleCall::Weight(int part, const SampleIndex& at) const {
  const auto parameter = [&](const Parts& parts, int64_t steps, double if_absent) {
    SampleIndex block = at;
    block[kDepthAxis] /= steps;
    return parts.empty() ? if_absent : (*parts[part])[block].real();
  };
  const SampleValue element = (*b_[part])[PlaceIn(Indexed::kB, at)];
  if (b_scale_.empty()) return element;
  const int64_t steps = sample_.blocks.steps;
  const int64_t outer_steps = kSampleOuterBlocks * steps;
  const double scale = parameter(b_scale_, steps, 1) * parameter(b_outer_scale_, outer_steps, 1);
  const double offset = parameter(b_offset_, steps, 0) * parameter(b_outer_offset_, outer_steps, 1);
  return (element - parameter(b_zero_point_, steps, 0)) * scale + offset;
}

SampleValue SampleCall::Product(int part, SampleIndex at, int64_t first_step,
                                int64_t end_step) const {
  SampleValue sum = 0;
  for (at[kDepthAxis] = first_step; at[kDepthAxis] < end_step; ++at[kDepthAxis]) {
    const SampleIndex block = {at[kRowAxis], 0, at[kDepthAxis] / sample_.blocks.steps, 0};
    sum += (*a_)[PlaceIn(Indexed::kA, at)] * (a_scale_ == nullptr ? 1 : (*a_scale_)[block].real()) *
           Weight(part, at);
  }
  return bias_.empty() ? sum : sum + (*bias_[part])[at];
}

void SampleCall::SolveElement(const SampleIndex& at, int64_t first_step, int64_t end_step) {
  SampleValue value = Product(0, at, first_step, end_step);
  if (aux_ != nullptr) (*aux_)[at] = value;
  if (attributes_.epilogue.activation == Activation::kRelu &&
      (z_ != nullptr ? (*z_)[at] : value).real() < 0) {
    value = 0;
  }
  if (b_.size() == 2) value *= Product(1, at, first_step, end_step);
  if (residual_ != nullptr) value += (*residual_)[at];
  (*out_)[at] = value;
  if (z_ != nullptr) (*sum_)[at] += value;
  if (attributes_.epilogue.sum_of != SumOf::kB || at[kRowAxis] > 0) return;
  for (int64_t step = first_step; step < end_step; ++step) {
    (*sum_)[at] += (*b_[0])[{0, at[kColAxis], step, 0}];
  }
}

void SampleCall::Solve() {
  const SampleAxis ragged = RaggedAxis();
  const int64_t groups = group_sizes_ == nullptr ? 1 : sizes_[kGroupAxis];
  SampleIndex first{};
  SampleIndex end = sizes_;
  for (int64_t group = 0; group < groups; ++group) {
    if (group_sizes_ != nullptr) {
      end[ragged] = first[ragged] + static_cast<int64_t>((*group_sizes_)[{0, 0, 0, group}].real());
    }
    for (int64_t row = first[kRowAxis]; row < end[kRowAxis]; ++row) {
      for (int64_t col = 0; col < sizes_[kColAxis]; ++col) {
        SolveElement({row, col, 0, group}, first[kDepthAxis], end[kDepthAxis]);
      }
    }
    first[ragged] = end[ragged];
  }
}

}  // namespace jax_gemm::cuda
