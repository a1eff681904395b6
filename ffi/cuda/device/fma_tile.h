// A block's tile of the product in plain multiply-adds: any strides and dtypes, in full precision.
// The operands are floats, or else bytes with scales, as those of a training recipe are.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/epilogue.h"
#include "core/linear_epilogue.h"
#include "cuda/device/element.h"
#include "cuda/device/line.h"
#include "cuda/device/runtime.h"
#include "cuda/kernels/dense.h"

namespace jax_gemm::cuda {

JG_DEVICE float MultiplyAdd(float x, float y, float z) { return fmaf(x, y, z); }
JG_DEVICE double MultiplyAdd(double x, double y, double z) { return fma(x, y, z); }

template <typename Real>
JG_DEVICE Complex<Real> MultiplyAdd(Complex<Real> x, Complex<Real> y, Complex<Real> z) {
  return {MultiplyAdd(-x.im, y.im, MultiplyAdd(x.re, y.re, z.re)),
          MultiplyAdd(x.im, y.re, MultiplyAdd(x.re, y.im, z.im))};
}

template <int kProducts, typename T = float>
class FmaTile {
 public:
  using Position = Element;
  static constexpr int kRows = kTile;
  static constexpr int kBlocksPerSm = 1;
  // A thread owns kOwn x kOwn elements that lie kSide apart.
  static constexpr int kSide = 16;
  static constexpr int kOwn = kTile / kSide;
  static_assert(kSide * kSide == kBlockThreads);

  static JG_INLINE int Cols(const Problem& /*problem*/) { return kTile; }

  // Adds `depth` steps along Problem::k, which start at these offsets into a and b. If there is an
  // index, `entry` is that of the first row or step.
  JG_DEVICE void Accumulate(const Problem& problem, const Patch& patch, int64_t a_at, int64_t b_at,
                            int64_t depth, int64_t entry = 0) {
    __shared__ Panel a;
    __shared__ Panel b[kProducts];
    for (int64_t k = 0; k < depth; k += kDepth) {
      const auto steps = static_cast<int>(Min<int64_t>(depth - k, kDepth));
      const auto load = [&](const Tensor& tensor, const Tensor& scale, Slot slot, int64_t at,
                            Panel& panel) {
        const bool of_a = slot == kA;
        const Axis& axis = of_a ? problem.m : problem.n;
        const int64_t k_stride = problem.k.stride[slot];
        at += k * k_stride;
        const auto read = [&](int lane, int step) {
          const int64_t offset = at + step * k_stride;
          if constexpr (std::is_same_v<T, float>) {
            if (problem.index.Serves(slot)) {
              const int64_t line =
                  problem.index.Offset(entry + (problem.ragged == Ragged::kM ? lane : k + step));
              return Read(tensor, offset + lane * axis.stride[slot] + line);
            }
            if (!scale.present) return Read(tensor, offset + lane * axis.stride[slot]);
            const OperandFormat& format = of_a ? problem.formats.a : problem.formats.b;
            const Slot params = of_a ? kAParams : kBParams;
            const int64_t of_block =
                format.has_blocks() ? format.ParamsOfStep((offset - patch.at[slot]) / k_stride) : 0;
            const Words<8, 1> byte{{tensor.Get<uint8_t>(offset + lane * axis.stride[slot])}};
            return Decode<8, 1>(tensor.dtype, byte).at[0] *
                   scale.Get<float>(patch.at[params] + lane * axis.stride[params] + of_block);
          } else {
            return tensor.Get<T>(offset + lane * axis.stride[slot]);
          }
        };
        Load(read, of_a ? patch.rows : patch.cols, steps, k_stride == 1, panel);
      };
      const Tensors& t = problem.tensors;
      load(t.a, t.a_scale, kA, a_at, a);
      for (int part = 0; part < kProducts; ++part) {
        load(t.b[part], t.b_scale[part], kB, b_at, b[part]);
      }
      __syncthreads();
      for (int step = 0; step < kDepth; ++step) {
        for (int part = 0; part < kProducts; ++part) {
          for (int i = 0; i < kOwn; ++i) {
            for (int j = 0; j < kOwn; ++j) {
              sum_[part][i][j] = MultiplyAdd(InShared(a[step][Row(i)]),
                                             InShared(b[part][step][Col(j)]), sum_[part][i][j]);
            }
          }
        }
      }
      __syncthreads();
    }
  }

  // Runs the epilogue, and adds this thread's results to the totals of its columns.
  JG_DEVICE void Finish(const Problem& problem, const Patch& patch, Parts<Math> (&totals)[kOwn]) {
    JG_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      JG_UNROLL
      for (int j = 0; j < kOwn; ++j) {
        if (Row(i) >= patch.rows || Col(j) >= patch.cols) continue;
        const Element at{problem.n.Advance(problem.m.Advance(patch.at, Row(i)), Col(j))};
        if constexpr (std::is_same_v<T, float>) {
          const Parts<Math> y = ApplyEpilogue<Math, true>(
              problem.epilogue, problem.tensors, at, {sum_[0][i][j], sum_[kProducts - 1][i][j]});
          totals[j].first += y.first;
          totals[j].second += y.second;
        } else {
          LinearEpilogue<T>(problem, at.at).Finish(0, sum_[0][i][j]);
        }
      }
    }
  }

  JG_DEVICE void Finish(const Problem& problem, const Patch& patch) {
    Parts<Math> unused[kOwn] = {};
    Finish(problem, patch, unused);
  }

  static JG_DEVICE int Col(int j) { return Thread() % kSide + j * kSide; }

 private:
  static constexpr int kDepth = 16;
  // The padding puts the writes of a warp in distinct banks, whichever way it reads. Along K, the
  // threads that write together have two lanes of floats, but only one of a wider type.
  using Panel = T[kDepth][kTile + (std::is_same_v<T, float> ? 2 : 1)];

  static JG_DEVICE int Row(int i) { return Thread() / kSide + i * kSide; }

  // Fills the rest of the panel with zeros. Neighbouring threads read neighbours.
  template <typename ReadAt>
  static JG_DEVICE void Load(const ReadAt& read, int lanes, int steps, bool along_k, Panel& panel) {
    for (int i = Thread(); i < kDepth * kTile; i += kBlockThreads) {
      const int step = along_k ? i % kDepth : i / kTile;
      const int lane = along_k ? i / kDepth : i % kTile;
      InShared(panel[step][lane]) = step < steps && lane < lanes ? read(lane, step) : T{};
    }
  }

  T sum_[kProducts][kOwn][kOwn] = {};
};

}  // namespace jax_gemm::cuda
