#include "testing/host_cutlass.h"

#include <cstring>
#include <stdexcept>
#include <string>

#include "cuda/device/element.h"
#include "testing/host_lt.h"

namespace jax_gemm::testing {
namespace {

Tensor ForTma(std::byte* data, int64_t stride) {
  if (reinterpret_cast<uintptr_t>(data) % 16 != 0 || stride % 8 != 0) {
    throw std::logic_error("TMA needs addresses and strides that are multiples of 16 bytes");
  }
  return {data, DType::kBF16, true};
}

void Multiply(const cuda::CutlassCall& call, int32_t g) {
  const cuda::CutlassTable& table = call.table;
  const auto [rows, cols, depth] = table.shapes[g];
  if (rows == 0) return;
  if (depth == 0) throw std::logic_error("CUTLASS does not write a product whose K is 0");
  const int64_t lda = table.a_strides[g];
  const int64_t ldb = table.b_strides[g];
  const Tensor a = ForTma(table.a[g], lda);
  const Tensor b = ForTma(table.b[g], ldb);
  const Tensor out = ForTma(table.out[g], table.out_strides[g]);
  for (int64_t m = 0; m < rows; ++m) {
    for (int64_t n = 0; n < cols; ++n) {
      double sum = 0;
      for (int64_t k = 0; k < depth; ++k) {
        sum +=
            cuda::Read(a, call.layout == cuda::CutlassLayout::kKmKn ? k * lda + m : m * lda + k) *
            cuda::Read(b, call.layout == cuda::CutlassLayout::kMkNk ? n * ldb + k : k * ldb + n);
      }
      auto y = static_cast<float>(sum);
      if (call.layout != cuda::CutlassLayout::kKmKn) {
        if (call.has_bias) y += cuda::Read({table.bias[g], DType::kBF16, true}, n);
        y = Activations<cuda::Math>::Value(call.epilogue, y);
      }
      cuda::Write(out, m * table.out_strides[g] + n, y);
    }
  }
}

}  // namespace

void HostCutlass(const cuda::CutlassCall& call, cudaStream_t /*stream*/) {
  Count("CUTLASS " + std::to_string(call.tile_rows) + " kernel");
  if (call.sm_count <= 0 || call.sm_count % cuda::kCutlassCluster != 0) {
    throw std::logic_error("the grid must consist of whole clusters");
  }
  std::memset(call.scratch, 0xFF, cuda::kCutlassScratchBytes);
  for (int32_t g = 0; g < call.groups; ++g) Multiply(call, g);
}

}  // namespace jax_gemm::testing
