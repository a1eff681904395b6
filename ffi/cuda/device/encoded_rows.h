// The rows of an encoded product: how they are read or quantised, and how their sums are finished.
#pragma once

#include <cstdint>

#include "core/epilogue.h"
#include "core/linear_epilogue.h"
#include "core/quantize.h"
#include "cuda/device/line.h"

namespace jax_gemm::cuda {

// Lives in shared memory, and holds the parameters of a patch's rows.
template <int kRows>
class EncodedRows {
 public:
  // All threads must call it.
  JG_DEVICE void Build(const Problem& problem, const Patch& patch) {
    const int team = kBlockThreads / patch.rows;
    if (problem.formats.a.is_dynamic()) FindRanges(problem, patch, team);
    const int row = Thread();
    if (row < patch.rows && problem.formats.a.is_dynamic()) {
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

  // The steps from k on, less the zero point and without the scale. Past the end they are 0.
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
    const float sum = problem.is_integer() ? static_cast<float>(static_cast<int32_t>(sums[part]))
                                           : AsFloat(sums[part]);
    const bool scales = t.b_scale[part].present && !problem.formats.b.has_blocks();
    products[part] = sum * row_scale * (scales ? t.b_scale[part].Get<float>(at[kBParams]) : 1);
  }
  ApplyEpilogue<Math>(problem.epilogue, t, Element{at}, {products[0], products[1]});
}

}  // namespace jax_gemm::cuda
