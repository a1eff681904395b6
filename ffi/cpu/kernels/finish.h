// Runs the shared epilogue over a tile. Edges take the same arithmetic with fewer lanes, so an
// element's bits do not depend on its place in the tile.
#pragma once

#include "core/epilogue.h"
#include "core/linear_epilogue.h"
#include "cpu/arguments.h"
#include "cpu/kernels/math.h"
#include "cpu/kernels/vector.h"

namespace jax_gemm::cpu {

// Neighbours along n. With kDense they fill several vectors and are contiguous in every tensor;
// otherwise there are `count` of them, in one vector.
template <typename V, bool kDense>
struct Lanes {
  static constexpr int kVectors = kDense ? 4 : 1;
  static constexpr int64_t kWidth = int64_t{kVectors} * V::kLanes;
  using Vectors = V;
  using M = Math<V, kVectors>;
  using F = typename M::F;

  const Offsets& row;
  const Offsets& step;
  int64_t col;
  int64_t count;

  JG_INLINE F Load(const Tensor& tensor, Slot slot) const {
    return WithDType(tensor.dtype, [&]<DType kType>() JG_LAMBDA {
      return Read<kType>(tensor.data + row[slot] * SizeOf(kType), step[slot]);
    });
  }

  JG_INLINE void Store(const Tensor& tensor, const F& x) const {
    WithDType(tensor.dtype, [&]<DType kType>() JG_LAMBDA {
      Write<kType>(tensor.data + row[kOut] * SizeOf(kType), step[kOut], x);
    });
  }

  JG_INLINE F LoadFloats(const float* from) const {
    return Read<DType::kF32>(reinterpret_cast<const std::byte*>(from), 1);
  }

  // With kDense, the stride is 1 or 0.
  JG_INLINE F LoadScales(const float* from, int64_t stride) const {
    if (stride == 0) return M::Splat(*from);
    return Read<DType::kF32>(reinterpret_cast<const std::byte*>(from), stride);
  }

  // The same neighbours, so many elements further on.
  JG_INLINE void Fetch(const Tensor& tensor, Slot slot, int64_t ahead) const {
    if constexpr (kDense) {
      const int64_t size = tensor.dtype == DType::kF32 ? 4 : 2;
      PrefetchRun(tensor.data, (row[slot] + col + ahead) * size, kWidth * size);
    }
  }

  JG_INLINE void AddTo(float* sums, const F& x) const {
    Write<DType::kF32>(reinterpret_cast<std::byte*>(sums), 1, LoadFloats(sums) + x);
  }

 private:
  template <DType kType>
  JG_INLINE F Read(const std::byte* start, int64_t stride) const {
    return M::Each([&](int64_t i) JG_LAMBDA {
      if (kDense) return V::template Load<kType>(start + (col + i * V::kLanes) * SizeOf(kType));
      return V::template Gather<kType>(start + col * stride * SizeOf(kType), stride, count);
    });
  }

  template <DType kType>
  JG_INLINE void Write(std::byte* start, int64_t stride, const F& x) const {
    if constexpr (kDense) {
      JG_UNROLL
      for (int64_t i = 0; i < kVectors; ++i) {
        V::template Store<kType>(start + (col + i * V::kLanes) * SizeOf(kType), x.at[i]);
      }
    } else {
      V::template Scatter<kType>(start + col * stride * SizeOf(kType), stride, count, x.at[0]);
    }
  }
};

// Reads one row of gate's or up's products, and gives them what FinishArgs says that they lack.
class ProductRow {
 public:
  JG_INLINE ProductRow(const Problem& problem, const FinishArgs& args, int64_t r,
                       const Offsets& row, int part)
      : sums_(args.products[part] + r * args.stride), rescales_(args.rescales) {
    if (!rescales_) return;
    const Tensors& tensors = problem.tensors;
    are_integers_ = problem.is_integer();
    column_sums_ = args.column_sums[part];
    zero_point_ = args.moved;
    if (tensors.a_zero_point.present)
      zero_point_ += tensors.a_zero_point.Get<uint32_t>(row[kAParams]);
    if (problem.formats.a.has_scale()) scale_ = tensors.a_scale.Get<float>(row[kAParams]);
    if (ScalesColumns(problem)) {
      column_scales_ = reinterpret_cast<const float*>(tensors.b_scale[part].data) + row[kBParams];
    }
  }

  static JG_INLINE bool ScalesColumns(const Problem& problem) {
    return problem.formats.b.has_scale() && !problem.dequantizes_b();
  }

  template <typename Position>
  JG_INLINE typename Position::F Load(const Position& at) const {
    using V = typename Position::Vectors;
    using M = typename Position::M;
    typename Position::F x = at.LoadFloats(sums_);
    if (!rescales_) return x;
    if (column_sums_ != nullptr) {
      const typename Position::F totals = at.LoadFloats(column_sums_);
      x = M::Each([&](int i) JG_LAMBDA {
        return V::Floats(V::Bits(x.at[i]) - zero_point_ * V::Bits(totals.at[i]));
      });
    }
    if (are_integers_) {
      x = M::Each([&](int i) JG_LAMBDA {
        return __builtin_convertvector(typename V::S(x.at[i]), typename V::F);
      });
    }
    x = x * M::Splat(scale_);
    return column_scales_ == nullptr ? x : x * at.LoadScales(column_scales_, at.step[kBParams]);
  }

 private:
  const float* sums_;
  bool rescales_;
  bool are_integers_ = false;
  const float* column_sums_ = nullptr;
  uint32_t zero_point_ = 0;
  float scale_ = 1;
  const float* column_scales_ = nullptr;
};

// Knowing the epilogue's form at compile time keeps fewer values alive, and so in registers.
enum class Form : uint8_t { kForward, kBackward, kAny };

template <typename Position, Form kForm>
[[gnu::noinline]] void FinishColumns(const Problem& problem, const FinishArgs& args, int64_t begin,
                                     int64_t end) {
  Epilogue epilogue = problem.epilogue;
  if (kForm != Form::kAny) {
    epilogue.gated = false;
    epilogue.derivative = kForm == Form::kBackward;
  }
  for (int64_t r = 0; r < args.rows; ++r) {
    const Offsets row = problem.m.Advance(args.at, r);
    const bool has_up = epilogue.gated && !epilogue.derivative;
    const ProductRow first(problem, args, r, row, 0);
    const ProductRow second = has_up ? ProductRow(problem, args, r, row, 1) : first;
    for (int64_t col = begin; col < end; col = Opaque(col + Position::kWidth)) {
      const Position at{row, problem.n.stride, col, Min(end - col, Position::kWidth)};
      Parts<typename Position::M> product{first.Load(at), Position::M::Splat(0)};
      if (has_up) product.second = second.Load(at);
      if (args.rows_ahead > 0) {
        const auto fetch = [&](const Tensor& tensor, Slot slot) JG_LAMBDA {
          if (tensor.present) at.Fetch(tensor, slot, args.rows_ahead * problem.m.stride[slot]);
        };
        fetch(problem.tensors.out[0], kOut);
        fetch(problem.tensors.residual, kResidual);
      }
      const auto y = ApplyEpilogue<typename Position::M, kForm == Form::kAny>(
          epilogue, problem.tensors, at, product);
      if (epilogue.derivative && args.sums[0]) {
        at.AddTo(args.sums[0], y.first);
        if (epilogue.gated) at.AddTo(args.sums[1], y.second);
      }
    }
  }
}

// The whole epilogue of a plain product.
template <typename V, DType kType>
void Convert(const Problem& problem, const FinishArgs& args) {
  constexpr int64_t kSize = SizeOf(kType);
  const int64_t cols = args.cols;
  const int64_t row_bytes = problem.m.stride[kOut] * kSize;
  const int64_t next_strip = args.rows * row_bytes;
  for (int64_t r = 0; r < args.rows; ++r) {
    const float* from = args.products[0] + r * args.stride;
    std::byte* to = problem.tensors.out[0].data + args.at[kOut] * kSize + r * row_bytes;
    int64_t col = 0;
    for (; col + V::kLanes <= cols; col += V::kLanes) {
      Prefetch<kToL2>(to, next_strip + col * kSize);
      V::template Store<kType>(to + col * kSize, V::Load(from + col));
    }
    // The last vector overlaps its neighbour if it has one.
    col = Max<int64_t>(cols - V::kLanes, 0);
    V::template Scatter<kType>(to + col * kSize, 1, cols, V::Load(from + col));
  }
}

template <typename V>
void Finish(const Problem& problem, const FinishArgs& args) {
  const Tensors& tensors = problem.tensors;
  const Offsets& step = problem.n.stride;
  if (!problem.has_epilogue() && !args.rescales && step[kOut] == 1) {
    return WithDType(tensors.out[0].dtype,
                     [&]<DType kType>() { Convert<V, kType>(problem, args); });
  }
  const bool gathers_scales = args.rescales && ProductRow::ScalesColumns(problem) &&
                              step[kBParams] != 0 && step[kBParams] != 1;
  const bool contiguous = step[kOut] == 1 && !gathers_scales &&
                          (!tensors.bias[0].present || step[kBias] == 1) &&
                          (!tensors.residual.present || step[kResidual] == 1) &&
                          (!tensors.z[0].present || step[kZ] == 1);
  using Dense = Lanes<V, true>;
  const int64_t dense = contiguous ? RoundDown(args.cols, Dense::kWidth) : 0;
  if (dense > 0 && (problem.epilogue.gated || problem.has_scalars())) {
    FinishColumns<Dense, Form::kAny>(problem, args, 0, dense);
  } else if (dense > 0 && problem.epilogue.derivative) {
    FinishColumns<Dense, Form::kBackward>(problem, args, 0, dense);
  } else if (dense > 0) {
    FinishColumns<Dense, Form::kForward>(problem, args, 0, dense);
  }
  if (dense < args.cols)
    FinishColumns<Lanes<V, false>, Form::kAny>(problem, args, dense, args.cols);
}

// The sum of type T in one column of a row of scratch.
template <typename T>
JG_INLINE T SumAt(const float* row, int64_t col) {
  T value;
  __builtin_memcpy(&value, reinterpret_cast<const std::byte*>(row) + col * sizeof value,
                   sizeof value);
  return value;
}

// Any linear epilogue, an element at a time.
template <typename V, typename T>
[[gnu::noinline]] void FinishElements(const Problem& problem, const FinishArgs& args) {
  const int64_t cols = args.cols;
  for (int64_t r = 0; r < args.rows; ++r) {
    const LinearEpilogue<T> row(problem, problem.m.Advance(args.at, r));
    const float* sums = args.products[0] + r * args.stride;
    for (int64_t col = 0; col < cols; ++col) row.Finish(col, SumAt<T>(sums, col));
  }
}

// At most a bias, and contiguous rows. With nothing to decide for each element, this runs on
// vectors.
template <typename V, typename T>
JG_INLINE void FinishPlainRows(const Problem& problem, const FinishArgs& args) {
  const Tensors& tensors = problem.tensors;
  const int64_t cols = args.cols;
  for (int64_t r = 0; r < args.rows; ++r) {
    const Offsets at = problem.m.Advance(args.at, r);
    const float* sums = args.products[0] + r * args.stride;
    auto* out = reinterpret_cast<T*>(tensors.out[0].At(at[kOut]));
    if (tensors.bias[0].present) {
      const auto* bias = reinterpret_cast<const T*>(tensors.bias[0].At(at[kBias]));
      for (int64_t col = 0; col < cols; ++col) out[col] = SumAt<T>(sums, col) + bias[col];
    } else {
      __builtin_memmove(out, sums, cols * sizeof(T));
    }
    if (args.rows_ahead > 0) {
      constexpr int64_t kSize = sizeof(T);
      PrefetchRun(out, args.rows_ahead * problem.m.stride[kOut] * kSize, cols * kSize);
    }
  }
}

template <typename V>
void FinishLinear(const Problem& problem, const FinishArgs& args) {
  constexpr EpilogueSteps kAllButBias = kLinearEpilogueSteps.Without(EpilogueStep::kBias);
  const bool is_plain = !problem.uses_any(kAllButBias) && !problem.formats.out.is_requantized() &&
                        problem.n.stride[kOut] == 1 &&
                        (!problem.tensors.bias[0].present || problem.n.stride[kBias] == 1);
  const auto finish = [&]<typename T>(T) {
    is_plain ? FinishPlainRows<V, T>(problem, args) : FinishElements<V, T>(problem, args);
  };
  problem.is_wide() ? WithWideType(problem.formats.a.element, finish) : finish(Wrapping{});
}

}  // namespace jax_gemm::cpu
