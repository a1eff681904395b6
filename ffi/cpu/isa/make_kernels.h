// Instantiates every kernel for one instruction set.
#pragma once

#include "cpu/isa/bytes.h"
#include "cpu/isa/few_rows.h"
#include "cpu/isa/finish.h"
#include "cpu/isa/micro_kernel.h"
#include "cpu/isa/pack.h"
#include "cpu/isa/pack_wide.h"
#include "cpu/isa/packed_rows.h"
#include "cpu/isa/quantized.h"
#include "cpu/isa/vector.h"
#include "cpu/kernels.h"

namespace jax_gemm::cpu {

template <typename V>
consteval Arithmetic MakeArithmetic() {
  return {V::kTileRows, &Decode<V>, &MultiplyStrip<V>, &MultiplyPackedRows<V>};
}

template <typename Isa, typename V = ByteVector<Isa>>
consteval ByteKernels MakeByteKernels(Arithmetic arithmetic = MakeArithmetic<V>()) {
  return {Isa::kByteOfA, &CopyByteRows<V>, arithmetic, &SubtractZeroPoints<V>};
}

template <typename Isa>
consteval Kernels MakeKernels(const char* name) {
  using V = Vector<Isa>;
  return {.name = name,
          .tile_cols = int64_t{Isa::kTileVectors} * Isa::kLanes,
          .lanes = Isa::kLanes,
          .pack = &Pack<V>,
          .pack_wide_a = &PackWideA<V>,
          .pack_wide_b = &PackWideB<V>,
          .widen = &WidenRows<V>,
          .quantize_row = &QuantizeRow<V>,
          .floats = MakeArithmetic<V>(),
          .integers = MakeArithmetic<IntegerVector<Isa>>(),
          .bytes = nullptr,
          .pairs = nullptr,
          .multiply_doubles = &MultiplyStrip<DoubleVector<Isa>>,
          .multiply_few_rows = &MultiplyFewRows<V>,
          .multiply_few_doubles = &FewRowsKN<DoubleVector<Isa>, DType::kF32>::Run,
          .rescale = &Rescale<V>,
          .finish = &Finish<V>,
          .finish_linear = &FinishLinear<V>};
}

}  // namespace jax_gemm::cpu
