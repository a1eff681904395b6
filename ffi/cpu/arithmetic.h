// The table of arithmetics, which is all that the driver knows about an instruction set.
//
// An arithmetic is one way to multiply: as floats, as pairs of bfloat16, as pairs of int16, as
// bytes, as blocks of bytes, as doubles or as complex numbers. As in BLIS, each is one entry with
// its packers, its micro-kernel and its block sizes. driver/choice.cc picks the entry for a
// problem, and the rest of the driver only reads its fields. kernels/entries.h fills the entries
// in.
//
// Every kernel sums a chunk of K in ascending order from zero, one multiply-add per step, and adds
// the chunks' sums in ascending order. That shared order is why a row's bits do not depend on which
// kernel, tile or thread computed it. Blocks of bytes have an order of their own, which
// kernels/block_products.h describes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.h"
#include "core/quantize.h"
#include "cpu/arguments.h"

namespace jax_gemm::cpu {

// The room that steps of K take once they are packed. They are packed in bundles, which are never
// split. The counts are powers of two, and are kept as logarithms so that nothing has to divide.
struct StepLayout {
  int log2_bundle = 0;        // Of the steps in a bundle.
  int64_t bundle_floats = 1;  // What a bundle takes in a row of A.
  int64_t bundle_b_rows = 1;  // What it takes in a panel of B.

  JG_INLINE constexpr int64_t FloatsOfA(int64_t steps) const {
    return ShiftUp(steps, log2_bundle) * bundle_floats;
  }
  JG_INLINE constexpr int64_t RowsOfB(int64_t steps) const {
    return ShiftUp(steps, log2_bundle) * bundle_b_rows;
  }

 private:
  // Divides by a power of two, and rounds up.
  static JG_INLINE constexpr int64_t ShiftUp(int64_t count, int log2) {
    return ((count - 1) >> log2) + 1;
  }
};

// For an arithmetic that leaves A's zero points in A. The driver sums the columns of B by
// multiplying them with a row of ones, and each row of the product then loses its zero point times
// those sums.
struct ZeroPointCorrection {
  DType a_dtype;  // What the micro-kernel takes. Any other is moved, which adds a zero point.
  void (*fill_ones)(float* packed_row, int64_t steps);
  void (*subtract)(const ZeroPointArgs&);  // For integer results. Kernels::finish does it itself.

  int32_t Moved(DType dtype) const {
    if (dtype == a_dtype) return 0;
    return dtype == DType::kS8 ? 128 : -128;
  }
};

struct Arithmetic {
  // Its words in a kernel's name. They are empty, or begin with a space.
  const char* numbers_label = "";
  const char* instruction_label = "";

  // The type of the sums. An A or a result of this type needs no copy.
  DType accumulator = DType::kF32;
  int64_t sum_floats = 1;  // The floats that one sum takes.
  int64_t real_steps = 1;  // The multiply-adds that each lane does for one step of K.
  StepLayout layout{};

  // Block sizes.
  int64_t vector_floats = 0;
  int64_t register_rows = 0;  // The tile that the micro-kernel keeps in registers, in elements.
  int64_t register_cols = 0;
  int64_t max_chunk = kMaxChunk;  // Steps of K that are summed from zero. It affects the bits.
  int64_t l2_percent = 50;        // The share of the second-level cache for a block of packed B.
  int64_t max_packed_rows = 0;    // Beyond these, a packed b is better decoded once, into a block.

  // If it is not null, A is quantised with this before the product starts. The kernels then apply
  // all scales themselves, and their sums are floats.
  void (*quantize_blocks)(const QuantizeBlocksArgs&) = nullptr;
  int64_t b_rows_per_block = 0;  // What a block's parameters take in a panel of B.

  // Packers. Each is null if the arithmetic never meets such an operand.
  void (*pack_a)(const PackArgs&) = nullptr;
  void (*pack_b)(const PackArgs&) = nullptr;      // For a plain b.
  void (*decode_b)(const DecodeArgs&) = nullptr;  // For a quantised or packed one.
  bool takes_packed_bytes = false;  // Whether decode_b would only copy the words of a packed b.

  void (*multiply_strip)(const StripArgs&) = nullptr;  // The micro-kernel.
  // The kernels that read b in place. Without them, few rows go through the micro-kernel too.
  void (*multiply_packed_rows)(const PackedRowsArgs&) = nullptr;
  void (*multiply_few_rows)(const FewRowsArgs&) = nullptr;
  bool few_rows_take_nk = false;  // Whether multiply_few_rows reads [N,K] as well as [K,N].

  // A panel of ones, one chunk deep, that also serves as a row of A. Multiplying an operand with it
  // gives that operand's sum over K. It is null where validation allows no such sum.
  const float* ones = nullptr;
  const ZeroPointCorrection* zero_points = nullptr;  // Null if pack_a subtracts them.
};

// An instruction set's table, and its kernels that serve every arithmetic.
struct Kernels {
  const char* name;

  const Arithmetic* floats;
  const Arithmetic* bf16_pairs;  // Null if the processor has no dot product of bfloat16.
  const Arithmetic* int16_pairs;
  const Arithmetic* bytes;  // Null if it has none of bytes.
  const Arithmetic* byte_blocks;
  const Arithmetic* doubles;
  const Arithmetic* complex_floats;
  const Arithmetic* complex_doubles;

  RowQuantizer (*quantize_row)(const std::byte* from, DType dtype, int64_t size, int8_t* to);
  // Gives the bits of the greatest magnitude under each scale, in whole vectors. NaN is greatest.
  void (*measure_tile)(const RecipeTile&, int32_t* magnitudes);
  void (*round_tile)(const RoundArgs&);
  void (*finish)(const Problem&, const FinishArgs&);
  void (*finish_linear)(const Problem&, const FinishArgs&);
  void (*normalize)(const NormalizeArgs&);
  void (*softmax)(const SoftmaxArgs&);
};

}  // namespace jax_gemm::cpu
