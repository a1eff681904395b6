#include "core/problem.h"

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "core/epilogue.h"
#include "core/linear_epilogue.h"
#include "core/validate.h"

namespace jax_gemm {
namespace {

std::span<Axis> AxesOf(Loops& loops) { return {loops.axes, static_cast<size_t>(loops.rank)}; }

bool Merges(const Axis& outer, const Axis& inner) {
  for (int slot = 0; slot < kSlots; ++slot) {
    if (outer.stride.of[slot] != inner.stride.of[slot] * inner.size) return false;
  }
  return true;
}

// Adds an innermost loop, as part of the previous one if every tensor walks the two as one.
void Append(Loops& loops, const Axis& axis) {
  if (axis.size == 1) return;
  if (loops.rank > 0 && axis.size > 0 && Merges(loops.axes[loops.rank - 1], axis)) {
    Axis& last = loops.axes[loops.rank - 1];
    last = {.size = last.size * axis.size, .stride = axis.stride};
  } else {
    loops.axes[loops.rank++] = axis;
  }
}

// Removes and returns the best eligible axis: one along which out is contiguous, else the longest.
template <typename Eligible>
Axis Take(Loops& loops, Eligible eligible) {
  const auto merit = [](const Axis& axis) { return std::pair(axis.stride[kOut] == 1, axis.size); };
  const std::span<Axis> axes = AxesOf(loops);
  auto best = axes.end();
  for (auto it = axes.begin(); it != axes.end(); ++it) {
    if (eligible(*it) && (best == axes.end() || merit(*it) > merit(*best))) best = it;
  }
  if (best == axes.end()) return kUnitAxis;
  const Axis taken = *best;
  std::copy(best + 1, axes.end(), best);
  --loops.rank;
  return taken;
}

void SwapOperands(Axis& axis) { std::swap(axis.stride.of[kA], axis.stride.of[kB]); }

// Validation has better messages for what is known not to work. This catches a step that has not
// been written for the product's type of accumulator.
void CheckSteps(const Problem& problem) {
  const bool lacks_step = IsFloat(problem.formats.out.element)
                              ? problem.uses_any(kFloatEpilogueSteps.Others())
                              : problem.uses_any(kLinearEpilogueSteps.Others());
  if (lacks_step) {
    throw InvalidCall("a step of the epilogue is not implemented for a result of " +
                      std::string(NameOf(problem.formats.out.element)));
  }
}

}  // namespace

Problem MakeProblem(const Call& call) {
  const ValidCall valid = Validate(call);
  const Attributes& attributes = call.attributes;
  Problem problem{};
  problem.tensors = valid.tensors;
  problem.formats = valid.formats;
  problem.epilogue = attributes.epilogue;
  problem.allow_tf32 = attributes.allow_tf32;
  problem.out_is_view = attributes.blas && attributes.blas->out;
  problem.hints = attributes.hints;
  CheckSteps(problem);

  // The ragged axis and that of the groups merge with no other.
  const int32_t ragged = attributes.ragged_axis.value_or(-1);
  const int32_t group = attributes.sizes_axes ? attributes.sizes_axes->back() : -1;
  if (ragged >= 0) {
    problem.ragged = valid.axes[ragged].stride[kOut] != 0 ? Ragged::kM : Ragged::kK;
    problem.groups = {.axis = valid.axes[group], .sizes = valid.sizes, .start = valid.start};
    problem.groups.axis.stride.of[kSizes] = 0;  // That offset stays at the first of all the sizes.
    problem.index = valid.index;
  }

  // Nor does the axis of n, if b's format decides which that is.
  OperandFormat& b = problem.formats.b;
  const int32_t panels = b.is_packed() ? attributes.b_axes.last(2)[0] : -1;
  const int32_t n = attributes.encoding.value_or(Encoding{}).b_steps_axis.value_or(panels);

  Loops& summed = problem.outer_k;
  for (const int32_t label : attributes.a_axes) {
    if (valid.axes[label].stride[kOut] == 0 && label != ragged) Append(summed, valid.axes[label]);
  }
  if (problem.ragged == Ragged::kK) {
    problem.k = valid.axes[ragged];
  } else {
    problem.k = summed.rank == 0 ? kUnitAxis : summed.axes[--summed.rank];
  }

  // One axis of a alone becomes m and one of b alone becomes n. The others are batch loops in which
  // the operand that lacks them has stride 0, so broadcasting copies nothing.
  Loops& loops = problem.batch;
  for (const int32_t label : attributes.out_axes) {
    if (label != ragged && label != group && label != n) Append(loops, valid.axes[label]);
  }
  const bool sums_output = problem.epilogue.sum_of == SumOf::kOutput;
  const auto is_folded = [&](const Axis& axis) { return sums_output && axis.stride[kSum] == 0; };
  const auto is_row = [&](const Axis& axis) {
    return axis.stride[kB] == 0 && is_folded(axis) == sums_output;
  };
  problem.m = problem.ragged == Ragged::kM ? valid.axes[ragged] : Take(loops, is_row);
  const auto is_col = [&](const Axis& axis) { return axis.stride[kA] == 0 && !is_folded(axis); };
  problem.n = n >= 0 ? valid.axes[n] : Take(loops, is_col);
  b.block_stride = std::exchange((b.is_transposed ? problem.n : problem.k).stride.of[kBParams], 0);
  problem.formats.a.block_stride = std::exchange(problem.k.stride.of[kAParams], 0);
  const std::span<Axis> rest = AxesOf(loops);
  loops.rank = 0;
  for (const Axis& axis : rest) Append(is_folded(axis) ? problem.folded : loops, axis);

  // Every back end is fastest when out is contiguous along n.
  if (problem.m.stride[kOut] == 1 && problem.n.size > 1 && CanTranspose(problem)) {
    Transpose(problem);
  }
  return problem;
}

void ShiftTensors(Problem& problem, const Offsets& at) {
  // This stops compiling when Tensors gains a field, which then has to be shifted below.
  auto& [a, b, bias, residual, z, out, aux, sum, a_scale, a_zero_point, b_scale, b_zero_point,
         b_offset, b_outer_scale, b_outer_offset, multiplier, exponent, out_zero_point, alpha,
         beta] = problem.tensors;
  const auto shift = [](Tensor& tensor, int64_t offset) {
    if (tensor.data != nullptr) tensor.data = tensor.At(offset);
  };
  const OperandFormat& format = problem.formats.b;
  const int64_t outer_at = format.has_outer_blocks() ? format.OuterAt(at[kBParams]) : 0;
  shift(a, at[kA]);
  shift(residual, at[kResidual]);
  shift(a_scale, at[kAParams]);
  shift(a_zero_point, at[kAParams]);
  shift(multiplier, at[kBParams]);
  shift(exponent, at[kBParams]);
  shift(out_zero_point, at[kBParams]);
  for (int part = 0; part < 2; ++part) {
    shift(b[part], at[kB]);
    shift(b_scale[part], at[kBParams]);
    shift(b_zero_point[part], at[kBParams]);
    shift(b_offset[part], at[kBParams]);
    shift(b_outer_scale[part], outer_at);
    shift(b_outer_offset[part], outer_at);
    shift(bias[part], at[kBias]);
    shift(z[part], at[kZ]);
    shift(out[part], at[kOut]);
    shift(aux[part], at[kOut]);
    shift(sum[part], at[kSum]);
  }
}

bool CanTranspose(const Problem& problem) {
  return problem.products() == 1 && problem.epilogue.sum_of != SumOf::kOutput &&
         problem.ragged != Ragged::kM && !problem.is_encoded() &&
         !IsComplex(problem.tensors.a.dtype);
}

void Transpose(Problem& problem) {
  std::swap(problem.tensors.a, problem.tensors.b[0]);
  std::swap(problem.formats.a, problem.formats.b);
  std::swap(problem.m, problem.n);
  std::swap(problem.hints.avg_m, problem.hints.avg_n);
  for (Axis* axis : {&problem.m, &problem.n, &problem.k}) SwapOperands(*axis);
  for (Loops* loops : {&problem.outer_k, &problem.batch}) {
    std::ranges::for_each(AxesOf(*loops), SwapOperands);
  }
  LineIndex& index = problem.index;
  if (index.present()) index.operand = index.Serves(kA) ? Indexed::kB : Indexed::kA;
  SumOf& sum_of = problem.epilogue.sum_of;
  if (sum_of != SumOf::kNothing) sum_of = sum_of == SumOf::kA ? SumOf::kB : SumOf::kA;
}

AverageGroup Average(const Problem& problem) {
  const auto average = [&](std::optional<int32_t> hint, int64_t size, bool is_cut) {
    const int64_t groups = is_cut ? Max<int64_t>(problem.groups.axis.size, 1) : 1;
    return Max<int64_t>(hint ? Min<int64_t>(*hint, size) : CeilDiv(size, groups), 1);
  };
  return {.m = average(problem.hints.avg_m, problem.m.size, problem.ragged == Ragged::kM),
          .n = average(problem.hints.avg_n, problem.n.size, false),
          .k = average(problem.hints.avg_k, problem.depth(), problem.ragged == Ragged::kK)};
}

int64_t SumSize(const Problem& problem) {
  if (problem.epilogue.sum_of == SumOf::kNothing) return 0;
  const auto extent = [](const Axis& axis) { return axis.stride[kSum] == 0 ? 1 : axis.size; };
  int64_t size = extent(problem.m) * extent(problem.n) * extent(problem.groups.axis);
  for (int i = 0; i < problem.batch.rank; ++i) size *= extent(problem.batch.axes[i]);
  return size;
}

}  // namespace jax_gemm
