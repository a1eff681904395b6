#include "cuda/routes/support.h"

#include <algorithm>
#include <array>

namespace jax_gemm::cuda {
namespace {

Form FormOf(const Problem& problem) {
  const bool is_encoded = problem.is_encoded();
  if (problem.ragged == Ragged::kM) return is_encoded ? Form::kEncodedRaggedM : Form::kRaggedM;
  if (problem.ragged == Ragged::kK) return is_encoded ? Form::kEncodedRaggedK : Form::kRaggedK;
  return is_encoded ? Form::kEncodedDense : Form::kDense;
}

bool Contains(const FormatSet& set, const OperandFormat& format) {
  // This stops compiling when OperandFormat gains a field, which routes then have to declare.
  const auto& [element, packing, scaling, has_zero_point, has_offset, scale_type, lo, hi, block,
               block_stride, blocks, outer_block, outer_blocks] = format;
  return set.elements.Has(element) && set.packings.Has(packing) && set.scalings.Has(scaling) &&
         (scaling == Scaling::kNone || set.scale_types.Has(scale_type)) &&
         (!has_zero_point || set.takes_zero_points) && (block == 0 || set.takes_blocks) &&
         !has_offset && outer_block == 0;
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
  const auto suits_epilogue = [&](const Tensor& tensor) {
    return !tensor.present || support.out.elements.Has(tensor.dtype);
  };
  if (b.has_blocks() && problem.k.size % b.block != 0) return false;
  if (b.has_zero_point && t.b_zero_point[0].dtype != DType::kS32) return false;
  return support.forms.Has(FormOf(problem)) && Contains(support.a, a) && Contains(support.b, b) &&
         Contains(support.out, out) && support.a.elements.Has(t.a.dtype) &&
         std::ranges::all_of(std::array{t.bias[0], t.residual, t.z[0], t.aux[0], t.sum[0]},
                             suits_epilogue);
}

}  // namespace jax_gemm::cuda
