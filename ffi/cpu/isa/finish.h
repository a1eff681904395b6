// Runs the shared epilogue over a tile, a vector at a time. Edges take the same arithmetic with
// fewer lanes, so an element's bits do not depend on its place in the tile.
#pragma once

#include "core/epilogue.h"
#include "cpu/isa/vector.h"
#include "cpu/kernels.h"

namespace jax_gemm::cpu {

// `count` neighbours along n. With kDense they fill a vector and are contiguous in every tensor.
template <typename V, bool kDense>
struct Lanes {
  using F = typename V::F;

  const Offsets& row;
  const Offsets& step;
  int64_t col;
  int64_t count;

  JG_INLINE F Load(const Tensor& tensor, Slot slot) const {
    return WithDType(tensor.dtype, [&]<DType kType>() JG_LAMBDA {
      return V::template Gather<kType>(Address<kType>(tensor, slot), Step(slot), Count());
    });
  }

  JG_INLINE void Store(const Tensor& tensor, F x) const {
    WithDType(tensor.dtype, [&]<DType kType>() JG_LAMBDA {
      V::template Scatter<kType>(Address<kType>(tensor, kOut), Step(kOut), Count(), x);
    });
  }

  JG_INLINE F LoadFloats(const float* from) const {
    return kDense ? V::Load(from + col) : V::LoadFirst(from + col, count);
  }

  JG_INLINE void AddTo(float* sums, F x) const {
    V::template Scatter<DType::kF32>(reinterpret_cast<std::byte*>(sums + col), 1, Count(),
                                     LoadFloats(sums) + x);
  }

 private:
  JG_INLINE int64_t Step(Slot slot) const { return kDense ? 1 : step[slot]; }
  JG_INLINE int64_t Count() const { return kDense ? V::kLanes : count; }

  template <DType kType>
  JG_INLINE std::byte* Address(const Tensor& tensor, Slot slot) const {
    return tensor.data + (row[slot] + col * Step(slot)) * SizeOf(kType);
  }
};

template <typename V, bool kDense>
[[gnu::noinline]] void FinishColumns(const Problem& problem, const FinishArgs args, int64_t begin,
                                     int64_t end) {
  // Copies, because the compiler must assume that a store to a tensor changes the originals.
  const Epilogue epilogue = problem.epilogue;
  const Tensors tensors = problem.tensors;
  for (int64_t r = 0; r < args.rows; ++r) {
    const Offsets row = problem.m.Advance(args.at, r);
    for (int64_t col = begin; col < end; col += V::kLanes) {
      const Lanes<V, kDense> at{row, problem.n.stride, col, Min<int64_t>(end - col, V::kLanes)};
      Parts<V> product{at.LoadFloats(args.products[0] + r * args.stride), {}};
      if (args.products[1]) product.second = at.LoadFloats(args.products[1] + r * args.stride);
      const Parts<V> y = ApplyEpilogue(epilogue, tensors, at, product);
      if (args.sums[0]) at.AddTo(args.sums[0], y.first);
      if (args.sums[1]) at.AddTo(args.sums[1], y.second);
    }
  }
}

template <typename V>
void Finish(const Problem& problem, const FinishArgs& args) {
  const Tensors& tensors = problem.tensors;
  const Offsets& step = problem.n.stride;
  const bool contiguous = step[kOut] == 1 && (!tensors.bias[0].present || step[kBias] == 1) &&
                          (!tensors.residual.present || step[kResidual] == 1) &&
                          (!tensors.z[0].present || step[kZ] == 1);
  const int64_t dense = contiguous ? RoundDown(args.cols, V::kLanes) : 0;
  if (dense > 0) FinishColumns<V, true>(problem, args, 0, dense);
  if (dense < args.cols) FinishColumns<V, false>(problem, args, dense, args.cols);
}

}  // namespace jax_gemm::cpu
