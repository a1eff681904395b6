// The entries of the table in cpu/arithmetic.h, for any instruction set.
//
// Naming an entry for an instruction set compiles its kernels for that set. What an entry leaves
// out has the default that the table's header gives, which suits floats.
#pragma once

#include <array>
#include <bit>

#include "cpu/arithmetic.h"
#include "cpu/kernels/block_bytes.h"
#include "cpu/kernels/block_products.h"
#include "cpu/kernels/bytes.h"
#include "cpu/kernels/decode.h"
#include "cpu/kernels/few_rows.h"
#include "cpu/kernels/finish.h"
#include "cpu/kernels/micro_kernel.h"
#include "cpu/kernels/normalize.h"
#include "cpu/kernels/pack.h"
#include "cpu/kernels/pack_pairs.h"
#include "cpu/kernels/pack_wide.h"
#include "cpu/kernels/packed_rows.h"
#include "cpu/kernels/quantized.h"
#include "cpu/kernels/recipe.h"
#include "cpu/kernels/softmax.h"
#include "cpu/kernels/vector.h"

namespace jax_gemm::cpu {

// A panel, one chunk deep, in which every lane has these bits.
template <uint32_t kBits>
inline constexpr auto kFilledPanel = [] {
  std::array<float, kMaxChunk * kPanel> lanes{};
  lanes.fill(std::bit_cast<float>(kBits));
  return lanes;
}();

// Completes an entry with the register-tiled micro-kernel for the vector type V.
template <typename V>
consteval Arithmetic WithMicroKernel(Arithmetic entry) {
  entry.vector_floats = V::kLanes;
  entry.register_rows = V::kTileRows;
  entry.register_cols = int64_t{V::kTileVectors} * V::kLanes / entry.sum_floats;
  entry.multiply_strip = &MultiplyStrip<V>;
  return entry;
}

// A lane holds a float. Every narrower float, and every quantised b of a float a, is widened.
template <typename Isa, typename V = Vector<Isa>>
constexpr Arithmetic kFloats = WithMicroKernel<TileVector<Isa>>({
    .max_packed_rows = 24,
    .pack_a = &Pack<V>,
    .pack_b = &Pack<V>,
    .decode_b = &Decode<V>,
    .multiply_packed_rows = &MultiplyPackedRows<V>,
    .multiply_few_rows = &MultiplyFewRows<V>,
    .few_rows_take_nk = true,
    .ones = kFilledPanel<0x3F800000>.data(),
});

// A lane holds two bfloat16.
template <typename Isa, typename V = Bf16PairVector<Isa>>
constexpr Arithmetic kBf16Pairs = WithMicroKernel<V>({
    .instruction_label = " bf16",
    .layout = {.log2_bundle = 1},
    .pack_a = &PackPairsOfA<V>,
    .pack_b = &PackPairsOfB<V>,
    .decode_b = &DecodePairs<V>,
    .ones = kFilledPanel<0x3F803F80>.data(),
});

// A lane holds two int16, which are bytes less their zero points.
template <typename Isa, typename V = IntegerVector<Isa>>
constexpr Arithmetic kInt16Pairs = WithMicroKernel<V>({
    .numbers_label = " integer",
    .accumulator = DType::kS32,
    .layout = {.log2_bundle = 2, .bundle_floats = 2, .bundle_b_rows = 2},
    .max_chunk = kMaxIntegerChunk,
    .max_packed_rows = 36,
    .pack_a = &WidenRows<V>,
    .decode_b = &Decode<V>,
    .multiply_packed_rows = &MultiplyPackedRows<V>,
});

template <typename V>
constexpr ZeroPointCorrection kByteZeroPoints{
    .a_dtype = V::kByteOfA, .fill_ones = &FillByteOnes<V>, .subtract = &SubtractZeroPoints<V>};

// A lane holds four bytes. It takes only an int8 b without a zero point.
template <typename Isa, typename V = ByteVector<Isa>>
constexpr Arithmetic kBytes = WithMicroKernel<V>({
    .numbers_label = " integer",
    .accumulator = DType::kS32,
    .layout = {.log2_bundle = 2},
    .max_chunk = kMaxIntegerChunk,
    .max_packed_rows = 36,
    .pack_a = &CopyByteRows<V>,
    .decode_b = &Decode<V>,
    .takes_packed_bytes = true,
    .multiply_packed_rows = &MultiplyPackedRows<V>,
    .zero_points = &kByteZeroPoints<V>,
});

// A lane holds four bytes, and each block of K has its scales. It takes any packed b of integers.
template <typename Isa, typename V = Vector<Isa>>
constexpr Arithmetic kByteBlocks{
    .numbers_label = " integer blocks",
    .layout = {.log2_bundle = 4, .bundle_floats = 4, .bundle_b_rows = 4},
    .vector_floats = V::kLanes,
    .register_rows = kBlockTileRows<V>,
    .register_cols = Max(int64_t{V::kTileVectors} * V::kLanes, kPanel),
    .max_chunk = kMaxIntegerChunk,
    .max_packed_rows = 40,
    .quantize_blocks = &QuantizeBlocks<V>,
    .b_rows_per_block = kPlanes,
    .pack_a = &CopyBlockRows<V>,
    .decode_b = &DecodeBlocks<V>,
    .multiply_strip = &MultiplyBlockStrip<V>,
    .multiply_packed_rows = &MultiplyPackedBlocks<V>,
};

// Two lanes hold a double. A block of B takes all of the second-level cache: with half as many
// columns, reading A twice as often would cost more.
template <typename Isa, typename V = DoubleVector<Isa>>
constexpr Arithmetic kDoubles = WithMicroKernel<V>({
    .numbers_label = " double",
    .accumulator = DType::kF64,
    .sum_floats = 2,
    .layout = {.bundle_floats = 2},
    .l2_percent = 100,
    .pack_a = &PackWideA<V, double>,
    .pack_b = &PackWideB<V, double>,
    .multiply_few_rows = &FewRowsKN<V, DType::kF32>::Run,
});

// A complex product is a real one of twice the depth and width. A alternates re and im, as it does
// in memory, and each element of B is packed as the rows (re, im) and (-im, re).
template <typename Isa, typename V = Vector<Isa>>
constexpr Arithmetic kComplexFloats = WithMicroKernel<TileVector<Isa>>({
    .numbers_label = " complex",
    .accumulator = DType::kC64,
    .sum_floats = 2,
    .real_steps = 2,
    .layout = {.bundle_floats = 2, .bundle_b_rows = 2},
    .pack_a = &PackWideA<V, Complex<float>>,
    .pack_b = &PackWideB<V, Complex<float>>,
});

template <typename Isa, typename V = DoubleVector<Isa>>
constexpr Arithmetic kComplexDoubles = WithMicroKernel<V>({
    .numbers_label = " complex",
    .accumulator = DType::kC128,
    .sum_floats = 4,
    .real_steps = 2,
    .layout = {.bundle_floats = 4, .bundle_b_rows = 2},
    .max_chunk = kMaxChunk / 2,
    .l2_percent = 100,
    .pack_a = &PackWideA<V, Complex<double>>,
    .pack_b = &PackWideB<V, Complex<double>>,
});

// The table that the primitives of vector.h give. isa/list.cc names it, and adds the entries that
// need further instructions.
template <typename Isa, typename V = Vector<Isa>>
constexpr Kernels kBaseKernels{
    .name = nullptr,
    .floats = &kFloats<Isa>,
    .bf16_pairs = nullptr,
    .int16_pairs = &kInt16Pairs<Isa>,
    .bytes = nullptr,
    .byte_blocks = &kByteBlocks<Isa>,
    .doubles = &kDoubles<Isa>,
    .complex_floats = &kComplexFloats<Isa>,
    .complex_doubles = &kComplexDoubles<Isa>,
    .quantize_row = &QuantizeRow<V>,
    .measure_tile = &MeasureTile<V>,
    .round_tile = &RoundTile<V>,
    .finish = &Finish<V>,
    .finish_linear = &FinishLinear<V>,
    .normalize = &RowNormalizer<V>::Run,
    .softmax = &RowSoftmax<V>::Run,
};

}  // namespace jax_gemm::cpu
