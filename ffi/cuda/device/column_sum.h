// A block's sums over the lines of kSumColumns neighbouring columns, in a fixed order.
#pragma once

#include <cstdint>

#include "cuda/device/element.h"
#include "cuda/kernels/dense.h"

namespace jax_gemm::cuda {

// Each thread has kWidth of the columns.
template <int kWidth>
class ColumnSum {
 public:
  // The block has the columns from `first` on. All threads must call Write.
  JG_DEVICE ColumnSum(const Tensor& source, Slot slot, const Axis& columns, int64_t first)
      : source_(source),
        columns_(columns),
        stride_(columns.stride.of[slot]),
        col_(first + int64_t{kWidth} * (Thread() % kAcross)) {}

  // Adds `count` lines, of which the first has its column 0 at offset `at`.
  JG_DEVICE void Add(int64_t at, int64_t line_stride, int64_t count) {
    if (col_ >= columns_.size) return;
    at += col_ * stride_;
    if (source_.dtype == DType::kF32) {
      AddAs<float>(at, line_stride, count);
    } else if (source_.dtype == DType::kBF16) {
      AddAs<__nv_bfloat16>(at, line_stride, count);
    } else {
      AddAs<__half>(at, line_stride, count);
    }
  }

  JG_DEVICE void WriteTo(const Tensor& sum, int64_t at) const {
    JG_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      const float total = ColumnTotal<kAcross>(total_.at[i]);
      if (Thread() < kAcross && col_ < columns_.size) {
        Write(sum, at + (col_ + i) * columns_.stride[kSum], total);
      }
    }
  }

 private:
  static constexpr int kAcross = kSumColumns / kWidth;
  static constexpr int kDown = kBlockThreads / kAcross;
  static constexpr int kInFlight = 8;

  template <typename T>
  JG_DEVICE void AddAs(int64_t at, int64_t line_stride, int64_t count) {
    const T* column = reinterpret_cast<const T*>(source_.data) + at;
    for (int64_t line = Thread() / kAcross; line < count; line += int64_t{kInFlight} * kDown) {
      Run<T, kWidth> read[kInFlight] = {};
      JG_UNROLL
      for (int64_t i = 0; i < kInFlight; ++i) {
        if (line + i * kDown >= count) continue;
        read[i] =
            *reinterpret_cast<const Run<T, kWidth>*>(column + (line + i * kDown) * line_stride);
      }
      JG_UNROLL
      for (const auto& run : read) total_ = total_ + Convert<float>(run);
    }
  }

  const Tensor& source_;
  const Axis& columns_;
  int64_t stride_;
  int64_t col_;
  Run<float, kWidth> total_ = {};
};

}  // namespace jax_gemm::cuda
