#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>

#include "core/epilogue.h"
#include "cuda/kernels.h"

#ifndef __CUDACC__
#include "testing/host_threads.h"
#endif

namespace jax_gemm::cuda {
namespace {

struct Math {
  using F = float;
  static JG_INLINE F Splat(float x) { return x; }
  static JG_INLINE F Fma(F x, F y, F z) { return fmaf(x, y, z); }
  static JG_INLINE F NegativeAbs(F x) { return -fabsf(x); }
  static JG_INLINE F Exp(F x) { return expf(x); }
  static JG_INLINE F IfLess(F x, F y, F then, F otherwise) { return x < y ? then : otherwise; }
};

JG_INLINE float Read(const Tensor& tensor, int64_t offset) {
  if (tensor.dtype == DType::kF32) return reinterpret_cast<const float*>(tensor.data)[offset];
  if (tensor.dtype == DType::kBF16) {
    return __bfloat162float(reinterpret_cast<const __nv_bfloat16*>(tensor.data)[offset]);
  }
  return __half2float(reinterpret_cast<const __half*>(tensor.data)[offset]);
}

JG_INLINE void Write(const Tensor& tensor, int64_t offset, float x) {
  if (tensor.dtype == DType::kF32) {
    reinterpret_cast<float*>(tensor.data)[offset] = x;
  } else if (tensor.dtype == DType::kBF16) {
    reinterpret_cast<__nv_bfloat16*>(tensor.data)[offset] = __float2bfloat16_rn(x);
  } else {
    reinterpret_cast<__half*>(tensor.data)[offset] = __float2half_rn(x);
  }
}

struct Element {
  Offsets at;

  JG_INLINE float Load(const Tensor& tensor, Slot slot) const { return Read(tensor, at[slot]); }
  JG_INLINE void Store(const Tensor& tensor, float x) const { Write(tensor, at[kOut], x); }
};

// Adds up, in order, the values of the threads whose indices are equal modulo kColumns. All threads
// must call it, and all get their column's total.
template <int kColumns>
__device__ float ColumnTotal(float value) {
  __shared__ float values[kBlockThreads];
  values[threadIdx.x] = value;
  __syncthreads();
  float total = 0;
  for (unsigned i = threadIdx.x % kColumns; i < kBlockThreads; i += kColumns) total += values[i];
  __syncthreads();
  return total;
}

// A thread of the tiled kernel owns kOwn x kOwn elements that lie kSide apart.
constexpr int kSide = 16;
constexpr int kOwn = kTile / kSide;
constexpr int kDepth = 16;
static_assert(kSide * kSide == kBlockThreads);

// The two extra floats put the writes of a warp in distinct banks, whichever way it reads.
using Panel = float[kDepth][kTile + 2];

// Copies kDepth steps of K for kTile indices of `axis`, with zeros past either end.
__device__ void LoadPanel(const Problem& problem, const Tensor& tensor, Slot slot, const Axis& axis,
                          int64_t offset, int64_t first, int64_t first_k, Panel& panel) {
  const bool along_k = problem.k.stride[slot] == 1;  // Neighbouring threads read neighbours.
  const int64_t depth = problem.depth();
  for (unsigned i = threadIdx.x; i < kDepth * kTile; i += kBlockThreads) {
    const unsigned step = along_k ? i % kDepth : i / kTile;
    const unsigned lane = along_k ? i / kDepth : i % kTile;
    int64_t k = first_k + step;
    float value = 0;
    if (k < depth && first + lane < axis.size) {
      int64_t at = offset + (first + lane) * axis.stride[slot];
      if (problem.outer_k.rank > 0) {
        at += problem.outer_k.Offset(slot, k / problem.k.size);
        k %= problem.k.size;
      }
      value = Read(tensor, at + k * problem.k.stride[slot]);
    }
    panel[step][lane] = value;
  }
}

template <int kProducts>
__device__ void MultiplyTile(const Problem& problem, const Offsets& matrix, int64_t row,
                             int64_t col, float (&sum)[kProducts][kOwn][kOwn]) {
  __shared__ Panel a;
  __shared__ Panel b[kProducts];
  for (int64_t k = 0; k < problem.depth(); k += kDepth) {
    LoadPanel(problem, problem.tensors.a, kA, problem.m, matrix[kA], row, k, a);
    for (int part = 0; part < kProducts; ++part) {
      LoadPanel(problem, problem.tensors.b[part], kB, problem.n, matrix[kB], col, k, b[part]);
    }
    __syncthreads();
    for (int step = 0; step < kDepth; ++step) {
      for (int part = 0; part < kProducts; ++part) {
        for (int i = 0; i < kOwn; ++i) {
          for (int j = 0; j < kOwn; ++j) {
            sum[part][i][j] = fmaf(a[step][threadIdx.x / kSide + i * kSide],
                                   b[part][step][threadIdx.x % kSide + j * kSide], sum[part][i][j]);
          }
        }
      }
    }
    __syncthreads();
  }
}

template <int kProducts>
__global__ void __launch_bounds__(kBlockThreads) Tiled(const __grid_constant__ TiledParams params) {
  const Problem& problem = params.problem;
  const bool sums = problem.epilogue.sum_of == SumOf::kOutput;
  const int64_t col_tiles = CeilDiv(problem.n.size, kTile);
  const int64_t row_tiles = CeilDiv(problem.m.size, kTile);
  for (int64_t item = blockIdx.x; item < params.items(); item += gridDim.x) {
    const int64_t col = item % col_tiles * kTile;
    const int64_t group = item / col_tiles % params.row_groups();
    const Offsets batch = problem.batch.Advance({}, item / col_tiles / params.row_groups());
    Parts<Math> totals[kOwn] = {};

    const int64_t end = sums ? problem.folded.size() * row_tiles : group + 1;
    for (int64_t tile = group; tile < end; ++tile) {
      const Offsets matrix = problem.folded.Advance(batch, tile / row_tiles);
      const int64_t row = tile % row_tiles * kTile;
      float sum[kProducts][kOwn][kOwn] = {};
      MultiplyTile(problem, matrix, row, col, sum);
      JG_UNROLL
      for (int i = 0; i < kOwn; ++i) {
        JG_UNROLL
        for (int j = 0; j < kOwn; ++j) {
          const int64_t m = row + threadIdx.x / kSide + int64_t{i} * kSide;
          const int64_t n = col + threadIdx.x % kSide + int64_t{j} * kSide;
          if (m >= problem.m.size || n >= problem.n.size) continue;
          const Element at{problem.n.Advance(problem.m.Advance(matrix, m), n)};
          const Parts<Math> y = ApplyEpilogue<Math>(problem.epilogue, problem.tensors, at,
                                                    {sum[0][i][j], sum[kProducts - 1][i][j]});
          totals[j].first += y.first;
          totals[j].second += y.second;
        }
      }
    }

    for (int part = 0; sums && part < problem.outputs(); ++part) {
      JG_UNROLL
      for (int j = 0; j < kOwn; ++j) {
        const float total = ColumnTotal<kSide>(part == 0 ? totals[j].first : totals[j].second);
        const int64_t n = col + threadIdx.x + int64_t{j} * kSide;
        if (threadIdx.x < kSide && n < problem.n.size) {
          Write(problem.tensors.sum[part], problem.n.Advance(batch, n)[kSum], total);
        }
      }
    }
  }
}

__global__ void __launch_bounds__(kBlockThreads)
    Finish(const __grid_constant__ EpilogueParams params) {
  constexpr int kRows = kBlockThreads / kTile;
  const int64_t col_tiles = CeilDiv(params.n.size, kTile);
  const int64_t up =
      params.tensors.b[1].present ? params.batch.size * params.m.size * params.ld : 0;
  for (int64_t item = blockIdx.x; item < params.items(); item += gridDim.x) {
    const int64_t n = item % col_tiles * kTile + threadIdx.x % kTile;
    const int64_t slice = item / col_tiles % params.slices;
    const int64_t batch = item / col_tiles / params.slices;
    const Offsets column = params.n.Advance(params.batch.Advance(params.corner, batch), n);
    Parts<Math> total{};
    for (int64_t m = slice * kRows + threadIdx.x / kTile; n < params.n.size && m < params.m.size;
         m += params.slices * kRows) {
      const float* product = params.products + (batch * params.m.size + m) * params.ld + n;
      const Element at{params.m.Advance(column, m)};
      const Parts<Math> y =
          ApplyEpilogue<Math>(params.epilogue, params.tensors, at, {product[0], product[up]});
      total.first += y.first;
      total.second += y.second;
    }
    for (int part = 0; params.partials != nullptr && part < 1 + params.epilogue.gated; ++part) {
      const float sum = ColumnTotal<kTile>(part == 0 ? total.first : total.second);
      if (threadIdx.x < kTile && n < params.n.size) {
        params.partials[(part * params.slices + slice) * params.sum_size + column[kSum]] += sum;
      }
    }
  }
}

__global__ void __launch_bounds__(kBlockThreads) Sum(const __grid_constant__ SumParams params) {
  constexpr int kColumns = SumParams::kColumns;
  const int64_t terms = params.terms.size();
  for (int64_t item = blockIdx.x; item < params.items(); item += gridDim.x) {
    const int64_t index = item * kColumns + threadIdx.x % kColumns;
    const bool inside = index < params.kept.size();
    const int64_t start = params.kept.Offset(params.slot, index);
    float total = 0;
    for (int64_t i = threadIdx.x / kColumns; inside && i < terms; i += kBlockThreads / kColumns) {
      total += Read(params.source, start + params.terms.Offset(params.slot, i));
    }
    total = ColumnTotal<kColumns>(total);
    if (inside && threadIdx.x < kColumns) Write(params.sum, params.kept.Offset(kSum, index), total);
  }
}

template <typename Params, void (*kFunction)(Params)>
const Kernel& Named(const char* name) {
#ifdef __CUDACC__
  static const Kernel kernel{name, reinterpret_cast<const void*>(kFunction)};
#else
  static const Kernel kernel{name, testing::HostEntry<Params, kFunction>()};
#endif
  return kernel;
}

}  // namespace

const Kernel& KernelFor(const TiledParams& params) {
  return params.problem.products() == 2 ? Named<TiledParams, Tiled<2>>("tiled kernel")
                                        : Named<TiledParams, Tiled<1>>("tiled kernel");
}

const Kernel& KernelFor(const EpilogueParams& /*params*/) {
  return Named<EpilogueParams, Finish>("epilogue kernel");
}

const Kernel& KernelFor(const SumParams& /*params*/) { return Named<SumParams, Sum>("sum kernel"); }

}  // namespace jax_gemm::cuda
