// One call of cuBLASLt, read back from its descriptors: the rules that it must keep, and its
// result.
#pragma once

#include <complex>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "cuda/vendor/vendor.h"

namespace jax_gemm::testing {

inline constexpr int kMultiprocessors = 132;

inline void Require(bool condition, const char* rule) {
  if (!condition)
    throw std::logic_error(std::string("the call breaks a rule of cuBLASLt: ") + rule);
}

template <typename T, typename Object, typename Attribute>
T Get(const char* getter, Object object, Attribute attribute) {
  using Getter = cublasStatus_t (*)(Object, Attribute, void*, size_t, size_t*);
  T value{};
  size_t written = 0;
  // NOLINTNEXTLINE(bugprone-sizeof-expression): some attributes are pointers.
  const size_t size = sizeof value;
  const cublasStatus_t status = reinterpret_cast<Getter>(cuda::LtSymbol(getter))(
      object, attribute, static_cast<void*>(&value), size, &written);
  Require(status == CUBLAS_STATUS_SUCCESS && written == size, "an attribute has another size");
  return value;
}

struct Matrix {
  explicit Matrix(cublasLtMatrixLayout_t layout) {
    const auto get = [&]<typename T>(T& into, cublasLtMatrixLayoutAttribute_t attribute) {
      into = Get<T>("cublasLtMatrixLayoutGetAttribute", layout, attribute);
    };
    int32_t order = 0;
    get(type, CUBLASLT_MATRIX_LAYOUT_TYPE);
    get(order, CUBLASLT_MATRIX_LAYOUT_ORDER);
    get(rows, CUBLASLT_MATRIX_LAYOUT_ROWS);
    get(cols, CUBLASLT_MATRIX_LAYOUT_COLS);
    get(ld, CUBLASLT_MATRIX_LAYOUT_LD);
    get(batch, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT);
    get(stride, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET);
    Require(order == CUBLASLT_ORDER_COL, "epilogues need column-major matrices");
    Require(rows > 0 && cols > 0 && batch > 0 && stride >= 0, "sizes must be positive");
    Require(ld >= rows, "ld must be at least the number of rows");
  }

  int64_t At(int64_t index, int64_t row, int64_t col) const {
    return index * stride + col * ld + row;
  }
  bool operator==(const Matrix&) const = default;

  int32_t type = 0;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t ld = 0;
  int32_t batch = 0;
  int64_t stride = 0;
};

inline uint64_t Alignment(const void* pointer) {
  const uint64_t bits = reinterpret_cast<uintptr_t>(pointer) | 256U;
  return bits & (~bits + 1);
}

// The epilogues that we use, by the steps that the header gives them.
struct Steps {
  const char* name;
  bool bias = false;
  bool gelu = false;
  bool aux = false;
  bool dgelu = false;
  bool sums = false;
};

class Matmul {
 public:
  // Throws if the call breaks a rule.
  Matmul(cublasLtMatmulDesc_t desc, cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
         cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d);

  int64_t depth() const { return op_a_ == CUBLAS_OP_N ? a_.cols : a_.rows; }
  bool has_epilogue() const {
    return epilogue_ != CUBLASLT_EPILOGUE_DEFAULT || a_scale_ != nullptr;
  }
  bool c_is_laid_out_as_d() const { return c_ == d_; }

  // All that an algorithm may depend on, but for the matrices' alignment.
  uint64_t Fingerprint() const;

  void Run(const void* alpha, const void* a, const void* b, const void* beta, const void* c,
           void* d) const;

 private:
  using Value = std::complex<double>;

  // One matrix of a batch, with each run along K contiguous. A real one has no `im`.
  struct Lines {
    std::vector<double> re;
    std::vector<double> im;
  };

  bool is_fp8() const;
  void CheckShapes() const;
  void CheckTypes() const;
  void CheckBytes() const;
  void CheckEpilogue() const;
  Lines ReadLines(const void* data, const Matrix& m, int64_t index, bool by_row) const;
  void ApplyScales(const float* scales, int64_t count, Lines& lines) const;
  Value Dot(const Lines& left, int64_t row, const Lines& right, int64_t col) const;
  void SumLines(const Lines& lines) const;
  Value Finish(Value z, int64_t row, int64_t aux_at) const;

  Matrix a_;
  Matrix b_;
  Matrix c_;
  Matrix d_;
  int32_t compute_ = 0;
  int32_t scale_type_ = 0;
  int32_t op_a_ = 0;
  int32_t op_b_ = 0;
  uint32_t epilogue_ = 0;
  int32_t sm_count_ = 0;
  int8_t fast_accumulation_ = 0;
  const float* a_scale_ = nullptr;
  const float* b_scale_ = nullptr;
  int32_t a_scale_mode_ = 0;
  int32_t b_scale_mode_ = 0;
  void* bias_ = nullptr;
  void* aux_ = nullptr;
  int64_t aux_ld_ = 0;
  int64_t aux_stride_ = 0;
  Steps steps_{};
};

}  // namespace jax_gemm::testing
