// One cuBLASLt matmul, through a plan that its rehearsal has made.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <span>

#include "cuda/vendor/stream.h"

namespace jax_gemm::cuda {

// Everything here is in cuBLASLt's column-major terms.
struct LtMatrix {
  cudaDataType_t type;
  int64_t rows;
  int64_t cols;
  int64_t ld;
  int64_t batch_stride;
  bool transposed;

  auto operator<=>(const LtMatrix&) const = default;
};

// What the scales of both fp8 operands are for. The numbers are cuBLASLt's.
enum class LtScales : uint8_t {
  kOperands = 0,
  kMx = 2,      // Each 32 steps of a line.
  kLines = 3,   // Each row and each column of d.
  kBlocks = 4,  // Each 128 steps of a line.
};

// d = epilogue(op(a) op(b) + c)
struct LtProblem {
  LtMatrix a;
  LtMatrix b;
  LtMatrix c;  // Equals d when there is nothing to add.
  LtMatrix d;
  int32_t batch;
  bool adds_c;
  cublasComputeType_t compute = CUBLAS_COMPUTE_32F;
  cublasLtEpilogue_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  int64_t aux_ld;
  int64_t aux_batch_stride;
  int32_t sm_count;
  bool fast_accumulation;
  LtScales scales;
  bool autotune;

  auto operator<=>(const LtProblem&) const = default;
};

struct LtPointers {
  const void* a;
  const void* b;
  const void* c;
  void* d;
  void* bias;  // Or the bias gradient.
  void* aux;
  const void* a_scale = nullptr;  // For fp8.
  const void* b_scale = nullptr;
};

// Returns false if cuBLASLt has no algorithm within the workspace.
bool LtMatmul(const LtProblem& problem, const LtPointers& pointers, std::span<std::byte> workspace,
              Stream stream);

// Whether it knows any scales but those for whole operands.
bool LtTakesScaleModes();

size_t CachedPlans();

}  // namespace jax_gemm::cuda
