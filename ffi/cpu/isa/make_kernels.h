// Instantiates every kernel for one instruction set.
#pragma once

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
  return {&Decode<V>, &MultiplyStrip<V>, &MultiplyPackedRows<V>};
}

template <typename Isa>
consteval Kernels MakeKernels(const char* name) {
  using V = Vector<Isa>;
  return {.name = name,
          .tile_rows = Isa::kTileRows,
          .tile_cols = int64_t{Isa::kTileVectors} * Isa::kLanes,
          .lanes = Isa::kLanes,
          .pack = &Pack<V>,
          .pack_wide_a = &PackWideA<V>,
          .pack_wide_b = &PackWideB<V>,
          .widen = &WidenRows<V>,
          .quantize_row = &QuantizeRow<V>,
          .floats = MakeArithmetic<V>(),
          .integers = MakeArithmetic<IntegerVector<Isa>>(),
          .multiply_doubles = &MultiplyStrip<DoubleVector<Isa>>,
          .multiply_few_rows = &MultiplyFewRows<V>,
          .rescale = &Rescale<V>,
          .finish = &Finish<V>,
          .finish_linear = &FinishLinear<V>};
}

}  // namespace jax_gemm::cpu
