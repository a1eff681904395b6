// What the host gives our kernel for sm_90a, and the sizes on which both agree.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>

#include "core/portability.h"
#include "core/problem.h"
#include "cuda/vendor/vendor.h"

namespace jax_gemm::cuda::hopper {

inline constexpr int kTileRows = 128;
inline constexpr int kNarrowCols = 128;  // Of b. A gated tile has half as many of the result.
inline constexpr int kWideCols = 256;
inline constexpr int kCluster = 2;
inline constexpr int kWarpRows = 16;

// Operands are copied in squares of this side. It is also a step of K, and a warp group's rows.
inline constexpr int kBox = 64;
inline constexpr int kElementBytes = 2;

// Of fp8, a line of a box holds twice as many elements.
inline constexpr int kFp8Step = kBox * kElementBytes;

// The epilogue takes so many columns at a time. Gating and derivatives need more registers for
// each.
inline constexpr int kSmallPiece = 32;
inline constexpr int kLargePiece = 64;

JG_INLINE constexpr int PieceCols(const Epilogue& epilogue) {
  return epilogue.gated || epilogue.derivative ? kSmallPiece : kLargePiece;
}

// One map for each tensor before the sums, in their order. That of a tensor that the kernel reads
// or writes directly is unused.
inline constexpr size_t kMaps = offsetof(Tensors, sum) / sizeof(Tensor);

JG_INLINE size_t MapIndex(const Tensors& tensors, const Tensor& tensor) {
  return (reinterpret_cast<const std::byte*>(&tensor) -
          reinterpret_cast<const std::byte*>(&tensors)) /
         sizeof(Tensor);
}

struct Params {
  CUtensorMap maps[kMaps];
  Problem problem;
  Axis matrices;  // The groups, or the one batch axis.
  bool a_along_k;
  bool b_along_k;
  int32_t* counter;  // If not null, a zero from which the clusters draw their later tiles.
  float* partials;   // [part][row / kWarpRows][n] sums of the output.
};

// A tensor is a sequence of contiguous lines. The copy engine reads zeros and writes nothing beyond
// a map's bounds, but a group ends wherever the sizes on the device say. So a map may have two axes
// that both step by one line: a short one, as long as a box, and a long one, which slides it along.
enum class Cut : uint8_t {
  kNone,   // The tensor's own bounds.
  kFront,  // Zeros, then the lines. For K, when both operands are cut alike.
  kBack,   // The map starts one box before the tensor, which only stores allow.
};

inline TensorMapShape MapShape(Cut cut, const Tensor& tensor, Slot slot, const Axis& inner,
                               const Axis& lines, const Axis& matrices, int box_inner,
                               int box_lines) {
  const auto size = [](int64_t x) { return static_cast<uint64_t>(x); };
  const int64_t element_bytes = SizeOf(tensor.dtype);
  const auto bytes = [&](const Axis& axis) {
    return size(Max<int64_t>(axis.stride[slot] * element_bytes, 16));  // Also if it is unused.
  };
  const uint64_t lead = cut == Cut::kBack ? box_lines * bytes(lines) : 0;
  return {.address = reinterpret_cast<uintptr_t>(tensor.data) - lead,
          .sizes = {size(inner.size * element_bytes / kElementBytes),
                    size(cut == Cut::kNone ? lines.size : box_lines),
                    size(cut == Cut::kNone ? 1 : lines.size + (cut == Cut::kBack ? 1 : 0)),
                    size(matrices.stride[slot] == 0 ? 1 : matrices.size)},
          .strides = {bytes(lines), bytes(lines), bytes(matrices)},
          .box = {static_cast<uint32_t>(box_inner), static_cast<uint32_t>(box_lines), 1, 1}};
}

struct Box {
  int32_t at[4];
};

// The box from `line` on. Without a cut it goes on past `end`, unless it would start there.
JG_INLINE Box BoxAt(Cut cut, int inner, int line, int end, int box_lines, int matrix) {
  const int inside = Min(Max(end - line, 0), box_lines);
  if (cut == Cut::kNone) return {{inner, inside > 0 ? line : -box_lines, 0, matrix}};
  if (cut == Cut::kFront) return {{inner, inside - box_lines, line, matrix}};
  return {{inner, box_lines - inside, line + inside, matrix}};
}

// A ragged K is the lines of both operands. Rows of another group only reach sums that are not
// kept.
JG_INLINE constexpr Cut OperandCut(bool a_along_k) { return a_along_k ? Cut::kNone : Cut::kFront; }

const Kernel& KernelFor(DType operands, int tile_cols);

}  // namespace jax_gemm::cuda::hopper
