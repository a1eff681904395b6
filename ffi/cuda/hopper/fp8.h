// The main loop of the wgmma kernel's fp8 form.
//
// The tensor cores of sm_90 keep only about 14 bits of a sum of fp8 products. So they start afresh
// at each step of 128 elements, whose sums are then scaled and added in float32. A step is also one
// block of scales. While one warp group adds, the other has the tensor cores.
//
// Both operands are contiguous along K, and the copy engine takes each two elements for one of 16
// bits. So the stages, their loads and the epilogue are those of the 16-bit form.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/device/element.h"
#include "cuda/hopper/pipeline.h"

namespace jax_gemm::cuda::hopper {

// The tile as the copy engine sees it. A group of a ragged K may start and end within a step.
JG_INLINE Tile InPairs(Tile tile) {
  const bool is_empty = tile.k_begin == tile.k_end;
  tile.k_begin = RoundDown(tile.k_begin, kFp8Step) / 2;
  tile.k_end = is_empty ? tile.k_begin : CeilDiv(tile.k_end, 2);
  return tile;
}

// The scales of a lane's two rows and of its columns, in the order of its sums.
class LaneScales {
 public:
  JG_DEVICE void Load(const Params& params, const Tile& tile, int warp, int block) {
    const Problem& problem = params.problem;
    const Tensors& t = problem.tensors;
    const auto first = [&](const Tensor& scale, Slot slot, const OperandFormat& format) {
      return reinterpret_cast<const float*>(scale.data) +
             tile.matrix * params.matrices.stride[slot] + block * format.block_stride;
    };
    JG_UNROLL
    for (int h = 0; h < 2; ++h) {
      const int row = Min(tile.row + warp * kWarpRows + Lane() / 4 + 8 * h, tile.row_end - 1);
      rows_[h] = first(t.a_scale, kAParams, problem.formats.a)[row * problem.m.stride[kAParams]];
    }
    // In a gated tile, the second half is up's.
    const bool is_gated = problem.products() == 2;
    JG_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float* scales = first(t.b_scale[is_gated ? half : 0], kBParams, problem.formats.b);
      const int col = tile.col + (is_gated ? 0 : half * kBox) + Lane() % 4 * 2;
      Run<float, 2>* to = cols_ + half * kPairs / 2;
      if (problem.n.stride[kBParams] == 0) {
        JG_UNROLL
        for (int j = 0; j < kPairs / 2; ++j) to[j] = {{*scales, *scales}};
        continue;
      }
      const auto* pairs = reinterpret_cast<const Run<float, 2>*>(scales) + col / 2;
      const int left = static_cast<int>(problem.n.size) - col;
      JG_UNROLL
      for (int j = 0; j < kPairs / 2; ++j) {
        if (8 * j < left) to[j] = pairs[ptrdiff_t{4} * j];
      }
    }
  }

  JG_DEVICE void AddScaled(const float (&step)[kNarrowCols / 2],
                           float (&sum)[kNarrowCols / 2]) const {
    JG_UNROLL
    for (int i = 0; i < kNarrowCols / 2; ++i) {
      sum[i] = fmaf(step[i] * rows_[i / 2 % 2], cols_[i / 4].at[i % 2], sum[i]);
    }
  }

 private:
  static constexpr int kPairs = kNarrowCols / 8;

  float rows_[2] = {};
  Run<float, 2> cols_[kPairs] = {};
};

// Zeroes the elements of a stage that belong to other groups, in both operands, since either may
// hold a NaN. Each warp does so for all that its warp group reads, and so waits for no other.
JG_DEVICE void KeepOnly(const Pipeline<kNarrowCols>& pipeline, int group, int begin, int end) {
  constexpr int kChunk = 16;
  JG_NO_UNROLL
  for (int i = Lane(); i < kBox + kNarrowCols; i += kWarpThreads) {
    std::byte* line = pipeline.box(i < kBox ? group : kWorkerGroups + i / kBox - 1) +
                      ptrdiff_t{i % kBox} * kFp8Step;
    JG_NO_UNROLL
    for (int first = 0; first < kFp8Step; first += kChunk) {
      std::byte* chunk = line + (first ^ i % 8 * kChunk);
      if (first + kChunk <= begin || first >= end) {
        *reinterpret_cast<Run<uint32_t, 4>*>(chunk) = {};
      } else if (first < begin || first + kChunk > end) {
        JG_NO_UNROLL
        for (int k = first; k < first + kChunk; ++k) {
          if (k < begin || k >= end) chunk[k - first] = std::byte{};
        }
      }
    }
  }
  FenceForCopies();
  SyncWarp();
}

template <DType kAType, DType kBType>
JG_DEVICE void MultiplyStep(const Pipeline<kNarrowCols>& pipeline, int group,
                            float (&step)[kNarrowCols / 2]) {
  const auto of_a = [&](int i) { return Describe<true>(pipeline.box(group), i); };
  const auto of_b = [&](int i) { return Describe<true>(pipeline.box(kWorkerGroups), i); };
  JG_UNROLL
  for (float& value : step) Pin(value);
  BeginProducts();
  StartFp8Product<kAType, kBType, false>(step, of_a(0), of_b(0));
  JG_UNROLL
  for (int i = 1; i < kFp8Step / 32; ++i) {
    StartFp8Product<kAType, kBType, true>(step, of_a(i), of_b(i));
  }
  CommitProducts();
  WaitForProducts<0>();
  JG_UNROLL
  for (float& value : step) Pin(value);
}

JG_DEVICE void MultiplyFp8(const Params& params, Pipeline<kNarrowCols>& pipeline, const Tile& tile,
                           int warp, float (&sum)[kNarrowCols / 2]) {
  const Problem& problem = params.problem;
  const int group = warp / (kBox / kWarpRows);
  const int begin = Uniform(tile.k_begin);
  const int end = Uniform(tile.k_end);
  LaneScales scales;
  float step[kNarrowCols / 2] = {};
  JG_NO_UNROLL
  for (int k = RoundDown(begin, kFp8Step); k < end; k += kFp8Step, pipeline.Advance()) {
    if (k <= begin || problem.has_fp8_blocks()) scales.Load(params, tile, warp, k / kFp8Step);
    pipeline.WaitUntilFilled();
    // Beyond the end of K, the copy engine has given zeros.
    if (k < begin || (k + kFp8Step > end && end < problem.k.size)) {
      KeepOnly(pipeline, group, begin - k, end - k);
    }
    if (problem.tensors.a.dtype == DType::kE5M2) {
      MultiplyStep<DType::kE5M2, DType::kE4M3>(pipeline, group, step);
    } else if (problem.tensors.b[0].dtype == DType::kE5M2) {
      MultiplyStep<DType::kE4M3, DType::kE5M2>(pipeline, group, step);
    } else {
      MultiplyStep<DType::kE4M3, DType::kE4M3>(pipeline, group, step);
    }
    pipeline.Release(pipeline.stage());
    scales.AddScaled(step, sum);
  }
}

}  // namespace jax_gemm::cuda::hopper
