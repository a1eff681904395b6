// The rows of an encoded product: how they are read or quantised, and how their sums are finished.
#pragma once

#include <cstdint>

#include "core/epilogue.h"
#include "core/linear_epilogue.h"
#include "core/quantize.h"
#include "cuda/device/line.h"
#include "cuda/kernels/encoded.h"

namespace jax_gemm::cuda {

struct QuantizedRun {
  Eight values;     // Integers.
  float scales[2];  // Of each four steps, since a block may end between them.
};

// The scale of the block of a that holds step k, or NaN if the block is not finite. So many
// neighbouring lanes, a power of two, look for it together. The whole warp must call it.
JG_DEVICE float BlockScale(const Problem& problem, const Line& row, int64_t k, int lanes) {
  const int64_t begin = RoundDown(k, problem.formats.a.block);
  const int64_t end = Min(begin + problem.formats.a.block, problem.k.size);
  // Magnitudes have the order of their bits, with NaN last.
  uint32_t most = 0;
  JG_NO_UNROLL
  for (int64_t step = RoundDown(begin, kRunSteps) + int64_t{kRunSteps} * (Thread() & (lanes - 1));
       step < end; step += int64_t{kRunSteps} * lanes) {
    const Eight x = row.Read(problem.tensors.a.dtype, step, end);
    JG_UNROLL
    for (int i = 0; i < kRunSteps; ++i) {
      if (i >= kRunSteps / 2 || step >= begin) most = Max(most, AsBits(fabsf(x.at[i])));
    }
  }
  for (int bit = 1; bit < lanes; bit *= 2) most = Max(most, FromOtherLane(most, bit));
  const float scale = AsFloat(most) / 127;
  if (!IsFinite(scale)) return RowQuantizer::kNaN;
  return scale == 0 ? 1 : scale;
}

// Quantises the steps from k on in a's blocks. The lanes of a warp must call it together, for
// consecutive runs of one row that start at a multiple of all their steps.
JG_DEVICE QuantizedRun QuantizeInBlocks(const Problem& problem, const Line& row, int64_t k) {
  // A team of lanes has no more steps than a block, or than two of four, and so meets at most two.
  const int64_t block = problem.formats.a.block;
  int lanes = 1;
  while (lanes < kWarpThreads && int64_t{2} * kRunSteps * lanes <= block) lanes *= 2;
  const int64_t team_steps = int64_t{kRunSteps} * lanes;
  const int64_t first = k & -team_steps;
  const int64_t boundary = RoundDown(first, block) + block;
  const int blocks = (block & (team_steps - 1)) == 0 ? 1 : 2;
  QuantizedRun run{row.Read(problem.tensors.a.dtype, k, problem.k.size), {}};
  JG_NO_UNROLL
  for (int i = 0; i < blocks; ++i) {
    const float scale = BlockScale(problem, row, i == 0 ? first : boundary, lanes);
    if (i == 0 || k >= boundary) run.scales[0] = scale;
    if (i == 0 || k + kRunSteps / 2 >= boundary) run.scales[1] = scale;
  }
  JG_UNROLL
  for (int i = 0; i < kRunSteps; ++i) {
    const float scale = run.scales[i / 4];
    const float steps = Min(Max(run.values.at[i] / scale, -127.0F), 127.0F);
    run.values.at[i] = IsFinite(scale) ? RoundToEven(steps) : 0;
  }
  return run;
}

// Lives in shared memory, and holds the parameters of a patch's rows.
template <int kRows>
class EncodedRows {
 public:
  // All threads must call it.
  JG_DEVICE void Build(const Problem& problem, const Patch& patch) {
    const int team = kBlockThreads / patch.rows;
    const bool has_ranges = problem.formats.a.is_dynamic() && !problem.has_integer_blocks();
    if (has_ranges) FindRanges(problem, patch, team);
    const int row = Thread();
    if (row < patch.rows && has_ranges) {
      Range range{};
      for (int i = row * team; i < (row + 1) * team; ++i) range.Add(ranges_[i].lo, ranges_[i].hi);
      params_[row] = RowQuantizer::ForRange(range.lo, range.hi);
    } else if (row < patch.rows) {
      const Tensors& t = problem.tensors;
      const int64_t at = patch.at[kAParams] + row * problem.m.stride[kAParams];
      params_[row] = {1, t.a_scale.present ? t.a_scale.Get<float>(at) : 1,
                      ZeroPointAt(t.a_zero_point, at)};
    }
    __syncthreads();
  }

  JG_DEVICE const RowQuantizer& operator[](int row) const { return params_[row]; }

  // The steps from k on, less the zero point and without the scale. Past the end they are 0. It is
  // not for an a that is quantised in blocks.
  JG_DEVICE Eight Read(const Problem& problem, const Patch& patch, int row, int64_t k) const {
    Eight x = RowOfA(problem, patch, row).Read(problem.tensors.a.dtype, k, problem.k.size);
    if (!problem.is_integer()) return x;
    const RowQuantizer params = InShared(params_[row]);
    JG_UNROLL
    for (int i = 0; i < kRunSteps; ++i) {
      const bool counts = params.is_finite() && k + i < problem.k.size;
      if (counts && problem.formats.a.is_dynamic()) {
        x.at[i] = static_cast<float>(params.Quantize(x.at[i]));
      }
      x.at[i] = counts ? x.at[i] - static_cast<float>(params.zero_point) : 0;
    }
    return x;
  }

 private:
  struct Range {
    float lo;
    float hi;  // It keeps any NaN.

    JG_DEVICE void Add(float low, float high) {
      lo = Min(lo, low);
      hi = high > hi || !IsFinite(high) ? fabsf(high) : hi;
    }
  };

  JG_DEVICE void FindRanges(const Problem& problem, const Patch& patch, int team) {
    Range range{};
    if (const int row = Thread() / team; row < patch.rows) {
      const Line line = RowOfA(problem, patch, row);
      for (int64_t k = int64_t{kRunSteps} * (Thread() % team); k < problem.k.size;
           k += int64_t{kRunSteps} * team) {
        const Eight x = line.Read(problem.tensors.a.dtype, k, problem.k.size);
        JG_UNROLL
        for (const float value : x.at) range.Add(value, value);
      }
    }
    ranges_[Thread()] = range;
    __syncthreads();
  }

  RowQuantizer params_[kRows];
  Range ranges_[kBlockThreads];
};

// A sum is the bits of a float or, in a product of integers, of an int32.
JG_DEVICE uint32_t AddSums(bool is_integer, uint32_t x, uint32_t y) {
  return is_integer ? x + y : AsBits(AsFloat(x) + AsFloat(y));
}

// Adds the sum of a few steps. One of integers is exact in a float.
JG_DEVICE uint32_t AddSteps(bool is_integer, uint32_t sum, float steps) {
  return AddSums(is_integer, sum,
                 is_integer ? static_cast<uint32_t>(static_cast<int32_t>(steps)) : AsBits(steps));
}

JG_DEVICE void FinishEncoded(const Problem& problem, const Offsets& at, const uint32_t (&sums)[2],
                             float row_scale) {
  const Tensors& t = problem.tensors;
  if (!IsFloat(t.out[0].dtype)) return LinearEpilogue<Wrapping>(problem, at).Finish(0, sums[0]);
  float products[2];
  JG_UNROLL
  for (int part = 0; part < 2; ++part) {
    const float sum = SumsIntegers(problem) ? static_cast<float>(static_cast<int32_t>(sums[part]))
                                            : AsFloat(sums[part]);
    const bool scales = t.b_scale[part].present && !problem.formats.b.has_blocks();
    products[part] = sum * row_scale * (scales ? t.b_scale[part].Get<float>(at[kBParams]) : 1);
  }
  ApplyEpilogue<Math>(problem.epilogue, t, Element{at}, {products[0], products[1]});
}

}  // namespace jax_gemm::cuda
