#include "cuda/routes/support.h"

#include <algorithm>
#include <array>

namespace jax_gemm::cuda {
namespace {

Form FormOf(const Problem& problem) {
  if (problem.index.present()) return Form::kIndexed;
  if (problem.formats.b.is_transposed) return Form::kTransposedB;
  if (problem.has_fp8_blocks()) return Form::kFp8Blocks;
  const bool is_encoded = problem.is_encoded();
  if (problem.ragged == Ragged::kM) return is_encoded ? Form::kEncodedRaggedM : Form::kRaggedM;
  if (problem.ragged == Ragged::kK) return is_encoded ? Form::kEncodedRaggedK : Form::kRaggedK;
  return is_encoded ? Form::kEncodedDense : Form::kDense;
}

// `depth` is K.
bool Contains(const FormatSet& set, const OperandFormat& format, int64_t depth) {
  // This stops compiling when OperandFormat gains a field, which routes then have to declare.
  const auto& [element, packing, scaling, has_zero_point, has_offset, is_transposed, scale_type, lo,
               hi, block, block_stride, blocks, outer_block, outer_blocks] = format;
  return set.elements.Has(element) && set.packings.Has(packing) && set.scalings.Has(scaling) &&
         (scaling == Scaling::kNone || set.scale_types.Has(scale_type)) &&
         (!has_zero_point || set.takes_zero_points) && (block == 0 || set.takes_blocks) &&
         (block == 0 || depth % block == 0 || set.takes_partial_blocks) &&
         (!has_offset || set.takes_offsets) && (outer_block == 0 || set.takes_outer_blocks);
}

}  // namespace

Set<EpilogueStep> StepsOf(const Problem& problem) {
  Set<EpilogueStep> steps;
  for (int number = 0; number < kEpilogueSteps; ++number) {
    const auto step = static_cast<EpilogueStep>(number);
    if (problem.uses(step)) steps = steps.With({step});
  }
  return steps;
}

bool TakesOperands(const Support& support, const Problem& problem) {
  const Tensors& t = problem.tensors;
  const auto& [a, b, out] = problem.formats;
  const auto is_among = [](const Tensor& tensor, Set<DType> dtypes) {
    return !tensor.present || dtypes.Has(tensor.dtype);
  };
  const auto suits_epilogue = [&](const Tensor& tensor) {
    return is_among(tensor, support.out.elements);
  };
  const int64_t depth = problem.k.size;
  return support.forms.Has(FormOf(problem)) && Contains(support.a, a, depth) &&
         Contains(support.b, b, depth) && Contains(support.out, out, depth) &&
         support.a.elements.Has(t.a.dtype) &&
         is_among(t.b_zero_point[0], support.b.zero_point_types) &&
         is_among(t.b_offset[0], support.b.scale_types) &&
         std::ranges::all_of(std::array{t.bias[0], t.residual, t.z[0], t.aux[0], t.sum[0]},
                             suits_epilogue);
}

}  // namespace jax_gemm::cuda
