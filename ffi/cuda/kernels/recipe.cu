#include "cuda/kernels/recipe.h"

#include <cuda_fp8.h>

#include "cuda/device/element.h"
#include "cuda/device/group_index.h"

namespace jax_gemm::cuda {
namespace {

// A thread has so many steps of so many lines. Half a warp then writes 128 bytes of a line, and
// reads whole sectors whichever way the source lies.
constexpr int kOwn = 8;
constexpr int kThreadsAlong = kSquare / kOwn;
static_assert(kThreadsAlong * kThreadsAlong == kBlockThreads);

struct Span {
  int64_t begin;
  int64_t end;

  JG_DEVICE bool Has(int64_t i) const { return begin <= i && i < end; }
  JG_DEVICE bool HasOwn(int64_t first) const { return begin <= first && first + kOwn <= end; }
};

// Where a thread's part of a square lies.
struct Share {
  int64_t matrix;
  int64_t line;
  int64_t step;         // In the result.
  int64_t steps_end;    // It writes no step from this one on.
  int64_t source_step;  // It differs from `step` if the groups move.
  Span rows;            // Those of the source that count.
  int64_t scale_row;    // Negative for steps that belong to no group.
};

JG_DEVICE Share ShareOf(const QuantizeParams& params, const GroupIndex& index, int64_t item) {
  const Quantization& q = params.quantization;
  const int64_t along = item % params.squares_along();
  const int64_t across = item / params.squares_along();
  const int64_t own_step = int64_t{Thread() % kThreadsAlong} * kOwn;
  Share share{};
  share.matrix = across / params.squares_across();
  share.line =
      across % params.squares_across() * kSquare + int64_t{Thread() / kThreadsAlong} * kOwn;
  share.step = share.source_step = along * kSquare + own_step;
  share.steps_end = q.steps;
  share.rows = {0, q.rows};
  share.scale_row = q.block == 0 ? 0 : share.step / q.block;
  if (!q.has_groups()) return share;
  if (q.tile == 0) {
    share.rows = {index.begin(), index.end()};
    return share;
  }
  const int height = q.block == 0 ? kSquare : static_cast<int>(q.block);
  const GroupRows rows = index.RowsOfTile(params.groups, share.step / height, height);
  share.source_step = rows.begin + own_step % height;
  share.rows = {0, rows.group < 0 ? 0 : rows.end};
  if (q.block == 0) {
    share.step = share.source_step;
    share.steps_end = rows.end;
    share.scale_row = rows.group;
  }
  return share;
}

template <bool kTransposes>
class Floats {
 public:
  // Whatever lies outside the source or the groups is 0.
  JG_DEVICE Floats(const Quantization& q, const Share& share) {
    const int64_t row = kTransposes ? share.source_step : share.line;
    const int64_t col = kTransposes ? share.line : share.source_step;
    const int64_t at = (share.matrix * q.rows + row) * q.cols + col;
    const Tensor source{const_cast<std::byte*>(q.source), q.dtype, true};
    const bool is_aligned = q.cols % kOwn == 0 && reinterpret_cast<uintptr_t>(q.source) % 16 == 0;
    if (is_aligned && share.rows.HasOwn(row) && col < q.cols) {
      if (q.dtype == DType::kF32) {
        ReadWhole<float>(source.At(at), q.cols);
      } else if (q.dtype == DType::kBF16) {
        ReadWhole<__nv_bfloat16>(source.At(at), q.cols);
      } else {
        ReadWhole<__half>(source.At(at), q.cols);
      }
      return;
    }
    JG_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      JG_UNROLL
      for (int j = 0; j < kOwn; ++j) {
        const bool counts = share.rows.Has(row + i) && col + j < q.cols;
        rows_[i].at[j] = counts ? Read(source, at + i * q.cols + j) : 0;
      }
    }
  }

  JG_DEVICE float At(int line, int step) const {
    return kTransposes ? rows_[step].at[line] : rows_[line].at[step];
  }

  // As bits, of which those of a NaN are the greatest.
  JG_DEVICE uint32_t Magnitude(int line) const {
    uint32_t greatest = 0;
    JG_UNROLL
    for (int step = 0; step < kOwn; ++step) {
      greatest = Max(greatest, AsBits(At(line, step)) & 0x7FFFFFFFU);
    }
    return greatest;
  }

 private:
  template <typename T>
  JG_DEVICE void ReadWhole(const std::byte* first, int64_t stride) {
    JG_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      const T* row = reinterpret_cast<const T*>(first) + i * stride;
      rows_[i] = Convert<float>(*reinterpret_cast<const Run<T, kOwn>*>(row));
    }
  }

  Run<float, kOwn> rows_[kOwn];
};

// The greatest x of each so many neighbouring lanes. All lanes must call it.
JG_DEVICE uint32_t GreatestOfLanes(uint32_t x, int lanes) {
  for (int bit = 1; bit < lanes; bit *= 2) x = Max(x, FromOtherLane(x, bit));
  return x;
}

// For each line of the thread, the greatest magnitude in the square that shares its scale. All
// threads must call it.
template <bool kTransposes>
JG_DEVICE Run<uint32_t, kOwn> Measure(const Quantization& q, const Floats<kTransposes>& floats) {
  __shared__ uint32_t of_warps[kBlockThreads / kWarpThreads];
  Run<uint32_t, kOwn> found;
  JG_UNROLL
  for (int line = 0; line < kOwn; ++line) found.at[line] = floats.Magnitude(line);
  if (q.tile == 1) {
    const int lanes = q.block == 0 ? kThreadsAlong : static_cast<int>(q.block) / kOwn;
    JG_UNROLL
    for (uint32_t& magnitude : found.at) magnitude = GreatestOfLanes(magnitude, lanes);
    return found;
  }
  uint32_t greatest = 0;
  JG_UNROLL
  for (const uint32_t magnitude : found.at) greatest = Max(greatest, magnitude);
  greatest = GreatestOfLanes(greatest, kWarpThreads);
  if (Thread() % kWarpThreads == 0) of_warps[Thread() / kWarpThreads] = greatest;
  __syncthreads();
  JG_UNROLL
  for (const uint32_t magnitude : of_warps) greatest = Max(greatest, magnitude);
  __syncthreads();
  JG_UNROLL
  for (uint32_t& magnitude : found.at) magnitude = greatest;
  return found;
}

// Rounds to the nearest elements, with ties to even.
JG_DEVICE uint16_t TwoBytes(DType element, float first, float second) {
  if (element != DType::kS8) {
    return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE,
                                    element == DType::kE4M3 ? __NV_E4M3 : __NV_E5M2);
  }
  // The sum's last place is 1, and its low bits are then the integer's.
  const auto byte = [](float x) { return AsBits(fminf(fmaxf(x, -127), 127) + 0x1.8p23F) & 0xFFU; };
  return byte(first) | byte(second) << 8;
}

template <bool kTransposes>
JG_DEVICE void RoundLine(const Quantization& q, const Share& share,
                         const Floats<kTransposes>& floats, int line, float scale) {
  Run<uint16_t, kOwn / 2> pairs{};
  if (scale > 0) {  // Under a NaN, all elements are 0.
    JG_UNROLL
    for (int i = 0; i < kOwn / 2; ++i) {
      pairs.at[i] =
          TwoBytes(q.element, floats.At(line, 2 * i) / scale, floats.At(line, 2 * i + 1) / scale);
    }
  }
  std::byte* to = q.values + (share.matrix * q.lines() + share.line + line) * q.steps + share.step;
  if (share.step + kOwn <= share.steps_end && reinterpret_cast<uintptr_t>(to) % kOwn == 0) {
    *reinterpret_cast<Run<uint16_t, kOwn / 2>*>(to) = pairs;
    return;
  }
  JG_UNROLL
  for (int i = 0; i < kOwn; ++i) {
    if (share.step + i < share.steps_end)
      to[i] = static_cast<std::byte>(pairs.at[i / 2] >> i % 2 * 8);
  }
}

template <bool kTransposes>
__global__ void __launch_bounds__(kBlockThreads, 2)
    QuantizeSquares(const __grid_constant__ QuantizeParams params) {
  __shared__ GroupIndex index;
  const Quantization& q = params.quantization;
  if (q.has_groups()) {
    index.Reset();
    index.Build(params.groups, 0, q.block == 0 ? kSquare : static_cast<int>(q.block));
  }
  for (int64_t item = blockIdx.x; item < params.items(); item += gridDim.x) {
    const Share share = ShareOf(params, index, item);
    const Floats<kTransposes> floats(q, share);
    Run<uint32_t, kOwn> magnitudes{};
    if (params.only_measures || q.block != 0) magnitudes = Measure(q, floats);
    // One thread reports each scale.
    const int64_t sharing = q.block != 0 ? q.block / kOwn : kThreadsAlong;
    const bool reports = Thread() % (q.tile == 0 ? kBlockThreads : sharing) == 0;
    JG_UNROLL
    for (int line = 0; line < kOwn; ++line) {
      if (share.line + line >= q.lines() || share.step >= share.steps_end) continue;
      const int64_t row = Max<int64_t>(share.scale_row, 0) * q.matrices + share.matrix;
      float* stored = q.scales + row * q.scale_lines() + (q.tile == 0 ? 0 : share.line + line);
      if (params.only_measures) {
        if (reports && magnitudes.at[line] != 0 && (line == 0 || q.tile != 0)) {
          RaiseTo(reinterpret_cast<uint32_t*>(stored), magnitudes.at[line]);
        }
        continue;
      }
      float scale = 1;
      if (q.block != 0) {
        scale = q.ScaleOf(magnitudes.at[line]);
        if (reports) *stored = scale;
      } else if (share.scale_row >= 0) {
        scale = *stored;
      }
      RoundLine(q, share, floats, line, scale);
    }
  }
}

__global__ void __launch_bounds__(kBlockThreads)
    FinishScales(const __grid_constant__ FinishScalesParams params) {
  const Quantization& q = params.quantization;
  for (int64_t i = int64_t{blockIdx.x} * kBlockThreads + Thread(); i < q.scale_count();
       i += int64_t{gridDim.x} * kBlockThreads) {
    q.scales[i] = q.ScaleOf(AsBits(q.scales[i]));
  }
}

// A thread writes a line's word of a tile. A tile holds lines 0, 32, 64, 96, 1, 33 and so on.
__global__ void __launch_bounds__(kBlockThreads)
    CopyMxScales(const __grid_constant__ MxScalesParams params) {
  using P = MxScalesParams;
  for (int64_t i = int64_t{blockIdx.x} * kBlockThreads + Thread(); i < params.words();
       i += int64_t{gridDim.x} * kBlockThreads) {
    const int64_t tile = i / P::kTileLines;
    const int64_t line =
        tile / params.tiles_along() * P::kTileLines + i % 4 * 32 + i % P::kTileLines / 4;
    uint32_t word = 0;
    for (int byte = 0; byte < P::kTileBytes; ++byte) {
      const int64_t step = (tile % params.tiles_along() * P::kTileBytes + byte) * P::kSteps;
      if (line >= params.lines || step >= params.depth) continue;
      const int64_t at = line * params.line_stride + step / params.block * params.block_stride;
      word |= (AsBits(params.scales[at]) >> 23 & 0xFFU) << 8 * byte;
    }
    params.to[i] = word;
  }
}

}  // namespace

const Kernel& KernelFor(const QuantizeParams& params) {
  constexpr const char* kName = "quantising kernel";
  return params.quantization.transposes ? Named<QuantizeParams, QuantizeSquares<true>>(kName)
                                        : Named<QuantizeParams, QuantizeSquares<false>>(kName);
}

const Kernel& KernelFor(const FinishScalesParams& /*params*/) {
  return Named<FinishScalesParams, FinishScales>("scale kernel");
}

const Kernel& KernelFor(const MxScalesParams& /*params*/) {
  return Named<MxScalesParams, CopyMxScales>("MX scale kernel");
}

}  // namespace jax_gemm::cuda
