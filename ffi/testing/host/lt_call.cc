#include "testing/host/lt_call.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cmath>
#include <functional>
#include <map>

#include "testing/host/lt.h"

namespace jax_gemm::testing {
namespace {

using Value = std::complex<double>;

bool IsFp8(int32_t type) { return type == CUDA_R_8F_E4M3 || type == CUDA_R_8F_E5M2; }
bool IsHalf(int32_t type) { return type == CUDA_R_16F || type == CUDA_R_16BF; }
bool IsComplex(int32_t type) { return type == CUDA_C_32F || type == CUDA_C_64F; }

Value Read(const void* data, int32_t type, int64_t at) {
  const auto get = [&]<typename T>() { return static_cast<const T*>(data)[at]; };
  if (type == CUDA_R_32F) return get.operator()<float>();
  if (type == CUDA_R_64F) return get.operator()<double>();
  if (type == CUDA_C_32F) return get.operator()<std::complex<float>>();
  if (type == CUDA_C_64F) return get.operator()<Value>();
  if (type == CUDA_R_8I) return get.operator()<int8_t>();
  if (type == CUDA_R_32I) return get.operator()<int32_t>();
  if (type == CUDA_R_8F_E4M3) return static_cast<float>(get.operator()<__nv_fp8_e4m3>());
  if (type == CUDA_R_8F_E5M2) return static_cast<float>(get.operator()<__nv_fp8_e5m2>());
  if (type == CUDA_R_16BF) return __bfloat162float(get.operator()<__nv_bfloat16>());
  return __half2float(get.operator()<__half>());
}

void Write(void* data, int32_t type, int64_t at, Value value) {
  const auto set = [&]<typename T>(T x) { static_cast<T*>(data)[at] = x; };
  const auto x = static_cast<float>(value.real());
  if (type == CUDA_R_32F) set(x);
  if (type == CUDA_R_64F) set(value.real());
  if (type == CUDA_C_32F) set(std::complex<float>(value));
  if (type == CUDA_C_64F) set(value);
  if (type == CUDA_R_32I) set(static_cast<int32_t>(static_cast<int64_t>(value.real())));
  if (type == CUDA_R_16BF) set(__float2bfloat16_rn(x));
  if (type == CUDA_R_16F) set(__float2half_rn(x));
}

// A real factor leaves infinities as they are.
Value Times(Value factor, Value x) { return factor.imag() == 0 ? factor.real() * x : factor * x; }

Steps StepsOf(uint32_t epilogue) {
  static const std::map<uint32_t, Steps> known = {
      {CUBLASLT_EPILOGUE_DEFAULT, {.name = "DEFAULT"}},
      {CUBLASLT_EPILOGUE_BIAS, {.name = "BIAS", .bias = true}},
      {CUBLASLT_EPILOGUE_GELU, {.name = "GELU", .gelu = true}},
      {CUBLASLT_EPILOGUE_GELU_BIAS, {.name = "GELU_BIAS", .bias = true, .gelu = true}},
      {CUBLASLT_EPILOGUE_GELU_AUX, {.name = "GELU_AUX", .gelu = true, .aux = true}},
      {CUBLASLT_EPILOGUE_GELU_AUX_BIAS,
       {.name = "GELU_AUX_BIAS", .bias = true, .gelu = true, .aux = true}},
      {CUBLASLT_EPILOGUE_DGELU, {.name = "DGELU", .dgelu = true}},
      {CUBLASLT_EPILOGUE_DGELU_BGRAD, {.name = "DGELU_BGRAD", .dgelu = true, .sums = true}},
      {CUBLASLT_EPILOGUE_BGRADA, {.name = "BGRADA", .sums = true}},
      {CUBLASLT_EPILOGUE_BGRADB, {.name = "BGRADB", .sums = true}}};
  Require(known.contains(epilogue), "the double does not know this epilogue");
  return known.at(epilogue);
}

constexpr double kGeluScale = 0.7978845608028654;
double GeluTanh(double z) { return std::tanh(kGeluScale * (z + 0.044715 * z * z * z)); }
double Gelu(double z) { return 0.5 * z * (1 + GeluTanh(z)); }
double GeluSlope(double z) {
  const double t = GeluTanh(z);
  return 0.5 * (1 + t) + 0.5 * z * (1 - t * t) * kGeluScale * (1 + 0.134145 * z * z);
}

}  // namespace

Matmul::Matmul(cublasLtMatmulDesc_t desc, cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
               cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d)
    : a_(a), b_(b), c_(c), d_(d) {
  const auto get = [&]<typename T>(T& into, cublasLtMatmulDescAttributes_t attribute) {
    into = Get<T>("cublasLtMatmulDescGetAttribute", desc, attribute);
  };
  int32_t pointer_mode = 0;
  get(compute_, CUBLASLT_MATMUL_DESC_COMPUTE_TYPE);
  get(scale_type_, CUBLASLT_MATMUL_DESC_SCALE_TYPE);
  get(pointer_mode, CUBLASLT_MATMUL_DESC_POINTER_MODE);
  get(fast_accumulation_, CUBLASLT_MATMUL_DESC_FAST_ACCUM);
  get(a_scale_, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER);
  get(b_scale_, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER);
  get(a_scale_mode_, CUBLASLT_MATMUL_DESC_A_SCALE_MODE);
  get(b_scale_mode_, CUBLASLT_MATMUL_DESC_B_SCALE_MODE);
  get(op_a_, CUBLASLT_MATMUL_DESC_TRANSA);
  get(op_b_, CUBLASLT_MATMUL_DESC_TRANSB);
  get(epilogue_, CUBLASLT_MATMUL_DESC_EPILOGUE);
  get(sm_count_, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET);
  get(bias_, CUBLASLT_MATMUL_DESC_BIAS_POINTER);
  get(aux_, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER);
  get(aux_ld_, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD);
  get(aux_stride_, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_BATCH_STRIDE);
  steps_ = StepsOf(epilogue_);
  Require(pointer_mode == CUBLASLT_POINTER_MODE_HOST, "alpha and beta must be on the host");
  CheckShapes();
  CheckTypes();
  CheckBytes();
  CheckEpilogue();
}

uint64_t Matmul::Fingerprint() const {
  std::string text;
  const auto add = [&](auto... values) { ((text += std::to_string(values) + ","), ...); };
  for (const Matrix& m : {a_, b_, c_, d_}) add(m.type, m.rows, m.cols, m.ld, m.batch, m.stride);
  add(compute_, op_a_, op_b_, epilogue_, sm_count_, aux_ld_, aux_stride_, Alignment(bias_),
      Alignment(aux_), fast_accumulation_, a_scale_mode_, a_scale_ != nullptr);
  return std::hash<std::string>{}(text);
}

void Matmul::Run(const void* alpha, const void* a, const void* b, const void* beta, const void* c,
                 void* d) const {
  const uint64_t least = is_fp8() ? 16 : (a_.type == CUDA_R_8I ? 4 : 1);
  Require(std::min({Alignment(a), Alignment(b), Alignment(d)}) >= least,
          "the matrices of an 8-bit product must be aligned");
  Count(std::string("lt ") + (is_fp8() ? "FP8" : (a_.type == CUDA_R_8I ? "INT8" : steps_.name)));
  Note("sm_count", sm_count_);
  Note("tf32", compute_ == CUBLAS_COMPUTE_32F_FAST_TF32 ? 1 : 0);
  Note("fast_accumulation", fast_accumulation_);
  const Value factor = Read(alpha, scale_type_, 0);
  const Value addend = Read(beta, scale_type_, 0);
  for (int64_t index = 0; index < d_.batch; ++index) {
    Lines left = ReadLines(a, a_, index, op_a_ == CUBLAS_OP_N);
    Lines right = ReadLines(b, b_, index, op_b_ == CUBLAS_OP_T);
    if (a_scale_ != nullptr) {
      ApplyScales(a_scale_, d_.rows, left);
      ApplyScales(b_scale_, d_.cols, right);
    }
    for (int64_t row = 0; row < d_.rows; ++row) {
      Value total = 0;
      for (int64_t col = 0; col < d_.cols; ++col) {
        Value z = Times(factor, Dot(left, row, right, col));
        if (addend != 0.0) z += Times(addend, Read(c, c_.type, c_.At(index, row, col)));
        const Value y = Finish(z, row, index * aux_stride_ + col * aux_ld_ + row);
        Write(d, d_.type, d_.At(index, row, col), y);
        total += y;
      }
      if (epilogue_ == CUBLASLT_EPILOGUE_DGELU_BGRAD) Write(bias_, d_.type, row, total);
    }
    if (epilogue_ == CUBLASLT_EPILOGUE_BGRADA) SumLines(left);
    if (epilogue_ == CUBLASLT_EPILOGUE_BGRADB) SumLines(right);
  }
}

bool Matmul::is_fp8() const { return IsFp8(a_.type); }

void Matmul::CheckShapes() const {
  const bool plain_a = op_a_ == CUBLAS_OP_N;
  const bool plain_b = op_b_ == CUBLAS_OP_N;
  Require((plain_a ? a_.rows : a_.cols) == d_.rows && (plain_b ? b_.cols : b_.rows) == d_.cols &&
              (plain_b ? b_.rows : b_.cols) == depth() && c_.rows == d_.rows && c_.cols == d_.cols,
          "the shapes must agree");
  Require(a_.batch == d_.batch && b_.batch == d_.batch && c_.batch == d_.batch,
          "the batch counts must agree");
  Require(d_.batch <= 65535, "the batch is too large");
  Require(d_.batch == 1 || d_.stride > 0, "the matrices of D must not overlap");
  Require(sm_count_ >= 0 && sm_count_ <= kMultiprocessors, "the device has not that many SMs");
}

void Matmul::CheckTypes() const {
  const int32_t type = a_.type;
  const bool is_single = type == CUDA_R_32F || type == CUDA_C_32F;
  const bool is_double = type == CUDA_R_64F || type == CUDA_C_64F;
  bool is_listed = type == b_.type &&
                   (d_.type == type || (IsHalf(type) && d_.type == CUDA_R_32F)) &&
                   (is_single || is_double || IsHalf(type));
  if (type == CUDA_R_8I) is_listed = b_.type == type && d_.type == CUDA_R_32I;
  if (is_fp8()) {
    is_listed = IsFp8(b_.type) && (type == CUDA_R_8F_E4M3 || b_.type == CUDA_R_8F_E4M3) &&
                (IsHalf(d_.type) || d_.type == CUDA_R_32F);
  }
  Require(is_listed && c_.type == d_.type, "the types are not in the manual's table");
  const int32_t compute = is_double ? CUBLAS_COMPUTE_64F
                                    : (type == CUDA_R_8I ? CUBLAS_COMPUTE_32I : CUBLAS_COMPUTE_32F);
  Require(compute_ == compute || (compute_ == CUBLAS_COMPUTE_32F_FAST_TF32 && is_single),
          "the compute type is not in the manual's table");
  Require(scale_type_ == (IsHalf(d_.type) ? CUDA_R_32F : d_.type),
          "the scale type is not in the manual's table");
}

void Matmul::CheckBytes() const {
  Require(is_fp8() || (fast_accumulation_ == 0 && a_scale_ == nullptr && a_scale_mode_ == 0),
          "fast accumulation and scales are for fp8 only");
  if (!is_fp8() && a_.type != CUDA_R_8I) return;
  Require(op_a_ == CUBLAS_OP_T && op_b_ == CUBLAS_OP_N,
          "8-bit operands must be contiguous along K");
  const int64_t multiple = is_fp8() ? 16 : 4;
  Require(
      (d_.rows | depth() | a_.ld | b_.ld) % multiple == 0 && d_.ld % (IsHalf(d_.type) ? 8 : 4) == 0,
      "the sizes and lds of an 8-bit product must be aligned");
  Require((a_scale_ == nullptr) == (b_scale_ == nullptr) && a_scale_mode_ == b_scale_mode_,
          "A and B must be scaled alike");
  Require(std::min(Alignment(a_scale_), Alignment(b_scale_)) >= 16, "scales must be aligned");
  const int sm = cuda::GetVendor().capability(cuda::GetVendor().current_device());
  if (a_scale_mode_ == CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F) {
    Require(sm == 90 && d_.cols % 4 == 0 && fast_accumulation_ == 0,
            "blocks of 128 need sm_90, sizes that are multiples of 4, and full accumulation");
  }
  Require(a_scale_mode_ != CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0 || sm >= 100,
          "MX scales need Blackwell");
}

void Matmul::CheckEpilogue() const {
  Require(epilogue_ == CUBLASLT_EPILOGUE_DEFAULT || !(IsComplex(a_.type) || a_.type == CUDA_R_8I),
          "complex and integer products have no epilogue");
  Require((bias_ != nullptr) == (steps_.bias || steps_.sums),
          "the bias pointer must match the epilogue");
  Require((aux_ != nullptr) == (steps_.aux || steps_.dgelu),
          "the aux pointer must match the epilogue");
  Require(aux_ == nullptr || (aux_ld_ >= d_.rows && aux_ld_ % 8 == 0 && aux_stride_ % 8 == 0),
          "aux's ld must cover the rows, and it and the batch stride be multiples of 8");
  Require(!steps_.sums || d_.batch == 1, "a bias gradient is not summed over a batch");
  Require(epilogue_ != CUBLASLT_EPILOGUE_BGRADB || op_b_ == CUBLAS_OP_T,
          "BGRADB needs B transposed");
}

Matmul::Lines Matmul::ReadLines(const void* data, const Matrix& m, int64_t index,
                                bool by_row) const {
  Lines lines{std::vector<double>(m.rows * m.cols),
              std::vector<double>(IsComplex(m.type) ? m.rows * m.cols : 0)};
  for (int64_t col = 0; col < m.cols; ++col) {
    for (int64_t row = 0; row < m.rows; ++row) {
      const int64_t at = by_row ? row * depth() + col : col * depth() + row;
      const Value x = Read(data, m.type, m.At(index, row, col));
      lines.re[at] = x.real();
      if (!lines.im.empty()) lines.im[at] = x.imag();
    }
  }
  return lines;
}

void Matmul::ApplyScales(const float* scales, int64_t count, Lines& lines) const {
  const auto scale = [&](int64_t line, int64_t k) -> double {
    if (a_scale_mode_ == CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F) return scales[0];
    if (a_scale_mode_ == CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F) return scales[line];
    if (a_scale_mode_ == CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F) {
      return scales[k / 128 * count + line];
    }
    // Tiles of 128 lines and 128 steps, of which those along K are neighbours.
    const int64_t tile = line / 128 * ((depth() + 127) / 128) + k / 128;
    const int64_t at = tile * 512 + line % 32 * 16 + line % 128 / 32 * 4 + k % 128 / 32;
    const int exponent = reinterpret_cast<const uint8_t*>(scales)[at];
    return exponent == 255 ? std::nan("") : std::ldexp(1.0, exponent - 127);
  };
  for (int64_t line = 0; line < count; ++line) {
    for (int64_t k = 0; k < depth(); ++k) lines.re[line * depth() + k] *= scale(line, k);
  }
}

Value Matmul::Dot(const Lines& left, int64_t row, const Lines& right, int64_t col) const {
  const int64_t size = depth();
  const auto dot = [&](const std::vector<double>& x, const std::vector<double>& y) {
    double sum = 0;
    for (int64_t k = 0; k < size; ++k) sum += x[row * size + k] * y[col * size + k];
    return sum;
  };
  if (left.im.empty()) return dot(left.re, right.re);
  return {dot(left.re, right.re) - dot(left.im, right.im),
          dot(left.re, right.im) + dot(left.im, right.re)};
}

void Matmul::SumLines(const Lines& lines) const {
  for (int64_t line = 0; line < std::ssize(lines.re) / depth(); ++line) {
    double total = 0;
    for (int64_t k = 0; k < depth(); ++k) total += lines.re[line * depth() + k];
    Write(bias_, d_.type, line, total);
  }
}

Value Matmul::Finish(Value z, int64_t row, int64_t aux_at) const {
  if (steps_.bias) z += Read(bias_, d_.type, row);
  if (steps_.aux) Write(aux_, d_.type, aux_at, z);
  if (steps_.dgelu) return z * GeluSlope(Read(aux_, d_.type, aux_at).real());
  return steps_.gelu ? Gelu(z.real()) : z;
}

}  // namespace jax_gemm::testing
