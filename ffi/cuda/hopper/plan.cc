// The host's side of the wgmma kernel. The kernel reads and writes through the copy engine, so a
// plan first checks that every tensor can be described to that. It then picks the width of the
// tiles, and declines the shapes on which another route is faster. Run builds the copy engine's
// maps and launches.
#include "cuda/hopper/plan.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "cuda/hopper/params.h"
#include "cuda/kernels/layout.h"
#include "cuda/kernels/sums.h"
#include "cuda/vendor/gpu.h"

namespace jax_gemm::cuda::hopper {
namespace {

// Coordinates and the numbers of tiles are int32, with room for what overshoots. The copy engine
// takes strides under 2^40 bytes.
constexpr int64_t kMaxExtent = INT32_MAX - (1 << 16);
constexpr int64_t kMaxStride = (int64_t{1} << 40) / kElementBytes;

// Up to these depths, a tile takes hardly longer than the further launches of a split K would.
constexpr int64_t kShallow = 2048;
constexpr int64_t kShallowWithFewRows = 512;

constexpr int64_t kMaxTinyGroup = 8;
constexpr int64_t kManyWaves = 16;
constexpr int64_t kCounterBytes = sizeof(int32_t);

std::atomic<bool> is_enabled = true;

const Axis& Matrices(const Problem& problem) {
  if (problem.ragged != Ragged::kNone) return problem.groups.axis;
  return problem.batch.rank > 0 ? problem.batch.axes[0] : kUnitAxis;
}

bool IsMappable(const Problem& problem, const Tensor& tensor, Slot slot, const Axis& inner,
                const Axis& lines) {
  return !tensor.present ||
         (SizeOf(tensor.dtype) <= kElementBytes && Matrices(problem).stride[slot] >= 0 &&
          (lines.stride[slot] >= inner.size || lines.size == 1) &&
          Max(lines.stride[slot], Matrices(problem).stride[slot]) < kMaxStride &&
          MovesInRuns(problem, tensor, slot, inner, kChunkBytes / SizeOf(tensor.dtype)));
}

bool SuitsEpilogue(const Problem& problem) {
  const Tensors& t = problem.tensors;
  const auto is_input = [&](const Tensor& tensor, Slot slot) {
    return IsMappable(problem, tensor, slot, problem.n, problem.m);
  };
  const auto is_output = [&](const Tensor& tensor) {
    return tensor.dtype == DType::kF32 ? MovesInRuns(problem, tensor, kOut, problem.n, 2)
                                       : is_input(tensor, kOut);
  };
  for (int part = 0; part < 2; ++part) {
    if (!is_output(t.out[part]) || !is_output(t.aux[part]) || !is_input(t.z[part], kZ) ||
        !MovesInRuns(problem, t.bias[part], kBias, problem.n, 2)) {
      return false;
    }
  }
  return is_input(t.residual, kResidual) && problem.m.stride[kBias] == 0;
}

bool SuitsTypes(const Problem& problem) {
  const Tensors& t = problem.tensors;
  if (!IsFp8(t.a.dtype)) return t.b[0].dtype == t.a.dtype;
  const auto& [a, b, out] = problem.formats;
  const auto moves_in_pairs = [&](const Tensor& scale) {
    return b.block_stride % 2 == 0 && MovesInRuns(problem, scale, kBParams, problem.n, 2);
  };
  return (t.a.dtype == DType::kE4M3 || t.b[0].dtype == DType::kE4M3) && a.block == b.block &&
         (!b.has_blocks() || b.block == kFp8Step) &&
         (problem.n.stride[kBParams] == 0 || std::ranges::all_of(t.b_scale, moves_in_pairs));
}

int64_t Slices(const Problem& problem) { return CeilDiv(problem.m.size, kWarpRows); }

Params MakeParams(const Problem& problem, const Plan& plan) {
  Params params{};
  params.problem = problem;
  params.matrices = Matrices(problem);
  params.a_along_k = plan.a_along_k;
  params.b_along_k = plan.b_along_k;
  const Tensors& t = problem.tensors;
  const auto map = [&](Cut cut, const Tensor& tensor, Slot slot, const Axis& inner,
                       const Axis& lines, int box_inner, int box_lines) {
    if (!tensor.present || tensor.dtype == DType::kF32) return;
    params.maps[MapIndex(t, tensor)] = GetVendor().encode_map(
        MapShape(cut, tensor, slot, inner, lines, params.matrices, box_inner, box_lines));
  };
  const auto operand = [&](const Tensor& tensor, Slot slot, const Axis& x, bool along_k) {
    if (problem.index.Serves(slot)) return;
    map(OperandCut(plan.a_along_k), tensor, slot, along_k ? problem.k : x, along_k ? x : problem.k,
        kBox, kBox);
  };
  const int piece = PieceCols(problem.epilogue);
  operand(t.a, kA, problem.m, plan.a_along_k);
  map(Cut::kNone, t.residual, kResidual, problem.n, problem.m, piece, kBox);
  for (int part = 0; part < 2; ++part) {
    operand(t.b[part], kB, problem.n, plan.b_along_k);
    map(Cut::kNone, t.z[part], kZ, problem.n, problem.m, piece, kBox);
    map(Cut::kBack, t.out[part], kOut, problem.n, problem.m, piece, kWarpRows);
    map(Cut::kBack, t.aux[part], kOut, problem.n, problem.m, piece, kWarpRows);
  }
  return params;
}

}  // namespace

std::optional<Plan> MakePlan(const Problem& problem, int64_t workspace_bytes) {
  const Tensors& t = problem.tensors;
  const bool sums = problem.epilogue.sum_of == SumOf::kOutput;
  const int batch_axes = problem.ragged == Ragged::kNone && !sums ? 1 : 0;
  const int64_t matrices = Matrices(problem).size;
  if (!is_enabled || problem.empty() || problem.k.size == 0 || matrices == 0 ||
      !SuitsTypes(problem) || problem.batch.rank > batch_axes || problem.outer_k.rank > 0 ||
      problem.folded.rank > 0 ||
      std::max({problem.m.size, problem.n.size, problem.k.size}) > kMaxExtent ||
      !SuitsEpilogue(problem)) {
    return std::nullopt;
  }

  // In 16 bits, the ragged axis is never the contiguous one, so a group of any size starts aligned.
  // The tensor cores read fp8 only along K.
  const bool is_fp8 = IsFp8(t.a.dtype);
  Plan plan{};
  plan.a_along_k = is_fp8 || (problem.ragged != Ragged::kK && problem.k.stride[kA] == 1);
  plan.b_along_k = is_fp8 || (plan.a_along_k && problem.k.stride[kB] == 1);
  const auto suits = [&](const Tensor& tensor, Slot slot, const Axis& x, bool along_k) {
    const Axis& inner = along_k ? problem.k : x;
    if (!problem.index.Serves(slot)) {
      return IsMappable(problem, tensor, slot, inner, along_k ? x : problem.k);
    }
    return problem.index.stride <= INT32_MAX / kElementBytes &&
           MovesInRuns(problem, tensor, slot, inner, kChunkBytes / kElementBytes);
  };
  if ((problem.ragged == Ragged::kM && !plan.a_along_k) ||
      !suits(t.a, kA, problem.m, plan.a_along_k) || !suits(t.b[0], kB, problem.n, plan.b_along_k) ||
      !suits(t.b[1], kB, problem.n, plan.b_along_k)) {
    return std::nullopt;
  }

  const int64_t whole = CeilDiv(problem.m.size, kTileRows);
  const int64_t most_row_tiles =
      problem.ragged == Ragged::kM ? whole + matrices + 2 : (whole + 1) * matrices;
  if (most_row_tiles > kMaxExtent / CeilDiv(2 * problem.n.size, kNarrowCols)) return std::nullopt;

  const AverageGroup average = Average(problem);
  const int sms = problem.hints.sm_count.value_or(kTypicalSms);
  const int64_t used =
      problem.ragged == Ragged::kM ? Min(matrices, CeilDiv(problem.m.size, average.m)) : matrices;
  const auto tiles = [&](int cols) {
    return used * CeilDiv(average.m, kTileRows) * CeilDiv(average.n * problem.products(), cols);
  };
  const auto time = [&](int cols) {
    const int64_t waves = CeilDiv(tiles(cols), sms);
    // Fetching a costs about what 48 more columns do, and the epilogue what 128 more steps do.
    return static_cast<double>(waves) * (static_cast<double>(average.k) * (cols + 48) + 128 * cols);
  };
  // With fp8, the sums of a step take the registers that a wide tile would need.
  plan.tile_cols =
      is_fp8 ? kNarrowCols : std::ranges::min(std::array{kWideCols, kNarrowCols}, {}, time);

  // One row of tiles is bound by memory, and it takes most of the multiprocessors to keep that
  // busy.
  const int64_t busy = tiles(plan.tile_cols);
  plan.leaves_gpu_idle =
      problem.ragged == Ragged::kNone &&
      ((busy < sms / 4 && average.k > kShallow) ||
       (problem.m.size <= kTileRows && busy < sms - sms / 4 && average.k > kShallowWithFewRows));

  // Tiny groups are bound by memory, which the smaller tiles of mma.sync keep busier.
  if (problem.ragged == Ragged::kM && average.m <= kMaxTinyGroup) return std::nullopt;

  const bool draws = problem.ragged == Ragged::kK || tiles(plan.tile_cols) >= kManyWaves * sms;
  if (sums) {
    plan.workspace_bytes =
        problem.outputs() * Slices(problem) * problem.n.size * SizeOf(DType::kF32);
    if (plan.workspace_bytes > workspace_bytes) return std::nullopt;
  } else if (draws && workspace_bytes >= kCounterBytes) {
    // Tiles of a ragged K differ, and over many waves so do the multiprocessors. The clusters
    // then do better to draw their tiles as they go.
    plan.workspace_bytes = kCounterBytes;
  }
  return plan;
}

void Enable(bool enabled) { is_enabled = enabled; }
bool IsEnabled() { return is_enabled; }

bool Run(const Problem& problem, const Plan& plan, std::span<std::byte> workspace, Stream stream) {
  const int sms = UsableSms(problem.hints);
  if (sms < kCluster) return false;
  Params params = MakeParams(problem, plan);
  if (problem.epilogue.sum_of == SumOf::kOutput) {
    params.partials = reinterpret_cast<float*>(workspace.data());
  } else if (plan.workspace_bytes > 0) {
    params.counter = reinterpret_cast<int32_t*>(workspace.data());
    stream.Zero(params.counter, kCounterBytes);
  }
  stream.Launch(KernelFor(problem.tensors.a.dtype, plan.tile_cols), RoundDown(sms, kCluster),
                params);
  if (params.partials != nullptr) SumPartials(problem, params.partials, Slices(problem), stream);
  return true;
}

}  // namespace jax_gemm::cuda::hopper
