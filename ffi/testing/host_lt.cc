#include "testing/host_lt.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <array>
#include <atomic>
#include <cmath>
#include <cstring>
#include <functional>
#include <mutex>
#include <stdexcept>
#include <utility>
#include <vector>

namespace jax_gemm::testing {
namespace {

constexpr int kMultiprocessors = 132;

std::atomic<Refuse> refusal = Refuse::kNothing;
std::mutex record_mutex;
std::map<std::string, int64_t> record;

void Note(const std::string& name, int64_t value) {
  const std::scoped_lock lock(record_mutex);
  record[name] = value;
}

void Require(bool condition, const char* rule) {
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

double Read(const void* data, int32_t type, int64_t at) {
  if (type == CUDA_R_32F) return static_cast<const float*>(data)[at];
  if (type == CUDA_R_16BF) return __bfloat162float(static_cast<const __nv_bfloat16*>(data)[at]);
  return __half2float(static_cast<const __half*>(data)[at]);
}

void Write(void* data, int32_t type, int64_t at, double value) {
  const auto x = static_cast<float>(value);
  if (type == CUDA_R_32F) static_cast<float*>(data)[at] = x;
  if (type == CUDA_R_16BF) static_cast<__nv_bfloat16*>(data)[at] = __float2bfloat16_rn(x);
  if (type == CUDA_R_16F) static_cast<__half*>(data)[at] = __float2half_rn(x);
}

uint64_t Alignment(const void* pointer) {
  const uint64_t bits = reinterpret_cast<uintptr_t>(pointer) | 256U;
  return bits & (~bits + 1);
}

// The epilogues that we use, by the steps that the header gives them.
struct Steps {
  const char* name;
  bool bias = false;
  bool relu = false;
  bool gelu = false;
  bool aux = false;
  bool dgelu = false;
  bool sums = false;
};

Steps StepsOf(uint32_t epilogue) {
  static const std::map<uint32_t, Steps> known = {
      {CUBLASLT_EPILOGUE_DEFAULT, {.name = "DEFAULT"}},
      {CUBLASLT_EPILOGUE_BIAS, {.name = "BIAS", .bias = true}},
      {CUBLASLT_EPILOGUE_RELU, {.name = "RELU", .relu = true}},
      {CUBLASLT_EPILOGUE_RELU_BIAS, {.name = "RELU_BIAS", .bias = true, .relu = true}},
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

class Matmul {
 public:
  Matmul(cublasLtMatmulDesc_t desc, cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
         cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d)
      : a_(a), b_(b), c_(c), d_(d) {
    const auto get = [&]<typename T>(T& into, cublasLtMatmulDescAttributes_t attribute) {
      into = Get<T>("cublasLtMatmulDescGetAttribute", desc, attribute);
    };
    int32_t scale_type = 0;
    int32_t pointer_mode = 0;
    int8_t fast_accumulation = 0;
    get(compute_, CUBLASLT_MATMUL_DESC_COMPUTE_TYPE);
    get(scale_type, CUBLASLT_MATMUL_DESC_SCALE_TYPE);
    get(pointer_mode, CUBLASLT_MATMUL_DESC_POINTER_MODE);
    get(fast_accumulation, CUBLASLT_MATMUL_DESC_FAST_ACCUM);
    get(op_a_, CUBLASLT_MATMUL_DESC_TRANSA);
    get(op_b_, CUBLASLT_MATMUL_DESC_TRANSB);
    get(epilogue_, CUBLASLT_MATMUL_DESC_EPILOGUE);
    get(sm_count_, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET);
    get(bias_, CUBLASLT_MATMUL_DESC_BIAS_POINTER);
    get(aux_, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER);
    get(aux_ld_, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD);
    get(aux_stride_, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_BATCH_STRIDE);
    steps_ = StepsOf(epilogue_);
    Require(scale_type == CUDA_R_32F && pointer_mode == CUBLASLT_POINTER_MODE_HOST,
            "alpha and beta must be floats on the host");
    Require(fast_accumulation == 0, "fast accumulation is for fp8 only");
    CheckProduct();
    CheckEpilogue();
  }

  int64_t depth() const { return op_a_ == CUBLAS_OP_N ? a_.cols : a_.rows; }
  bool has_epilogue() const { return epilogue_ != CUBLASLT_EPILOGUE_DEFAULT; }
  bool c_is_laid_out_as_d() const { return c_ == d_; }

  // All that an algorithm may depend on, but for the matrices' alignment.
  uint64_t Fingerprint() const {
    std::string text;
    const auto add = [&](auto... values) { ((text += std::to_string(values) + ","), ...); };
    for (const Matrix& m : {a_, b_, c_, d_}) add(m.type, m.rows, m.cols, m.ld, m.batch, m.stride);
    add(compute_, op_a_, op_b_, epilogue_, sm_count_, aux_ld_, aux_stride_, Alignment(bias_),
        Alignment(aux_));
    return std::hash<std::string>{}(text);
  }

  void Run(float alpha, const void* a, const void* b, float beta, const void* c, void* d) const {
    Count(std::string("lt ") + steps_.name);
    Note("sm_count", sm_count_);
    Note("tf32", compute_ == CUBLAS_COMPUTE_32F_FAST_TF32 ? 1 : 0);
    for (int64_t index = 0; index < d_.batch; ++index) {
      const std::vector<double> left = Lines(a, a_, index, op_a_ == CUBLAS_OP_N);
      const std::vector<double> right = Lines(b, b_, index, op_b_ == CUBLAS_OP_T);
      for (int64_t row = 0; row < d_.rows; ++row) {
        double total = 0;
        for (int64_t col = 0; col < d_.cols; ++col) {
          double z = 0;
          for (int64_t k = 0; k < depth(); ++k)
            z += left[row * depth() + k] * right[col * depth() + k];
          z *= alpha;
          if (beta != 0) z += beta * Read(c, c_.type, c_.At(index, row, col));
          const double y = Finish(z, row, index * aux_stride_ + col * aux_ld_ + row);
          Write(d, d_.type, d_.At(index, row, col), y);
          total += y;
        }
        if (epilogue_ == CUBLASLT_EPILOGUE_DGELU_BGRAD) Write(bias_, d_.type, row, total);
      }
      if (epilogue_ == CUBLASLT_EPILOGUE_BGRADA) SumLines(left);
      if (epilogue_ == CUBLASLT_EPILOGUE_BGRADB) SumLines(right);
    }
  }

 private:
  void CheckProduct() const {
    const bool plain_a = op_a_ == CUBLAS_OP_N;
    const bool plain_b = op_b_ == CUBLAS_OP_N;
    Require((plain_a ? a_.rows : a_.cols) == d_.rows && (plain_b ? b_.cols : b_.rows) == d_.cols &&
                (plain_b ? b_.rows : b_.cols) == depth() && c_.rows == d_.rows &&
                c_.cols == d_.cols,
            "the shapes must agree");
    Require(a_.batch == d_.batch && b_.batch == d_.batch && c_.batch == d_.batch,
            "the batch counts must agree");
    Require(d_.batch == 1 || d_.stride > 0, "the matrices of D must not overlap");
    Require(a_.type == CUDA_R_32F || a_.type == CUDA_R_16BF || a_.type == CUDA_R_16F,
            "the double does not know this type");
    Require(
        a_.type == b_.type && c_.type == d_.type && (d_.type == a_.type || d_.type == CUDA_R_32F),
        "the types are not in the manual's table");
    Require(compute_ == CUBLAS_COMPUTE_32F ||
                (compute_ == CUBLAS_COMPUTE_32F_FAST_TF32 && a_.type == CUDA_R_32F),
            "the compute type is not in the manual's table");
    Require(sm_count_ >= 0 && sm_count_ <= kMultiprocessors, "the device has not that many SMs");
  }

  void CheckEpilogue() const {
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

  // One matrix of a batch, with each run along K contiguous.
  std::vector<double> Lines(const void* data, const Matrix& m, int64_t index, bool by_row) const {
    std::vector<double> lines(m.rows * m.cols);
    for (int64_t col = 0; col < m.cols; ++col) {
      for (int64_t row = 0; row < m.rows; ++row) {
        lines[by_row ? row * depth() + col : col * depth() + row] =
            Read(data, m.type, m.At(index, row, col));
      }
    }
    return lines;
  }

  void SumLines(const std::vector<double>& lines) const {
    for (int64_t line = 0; line < std::ssize(lines) / depth(); ++line) {
      double total = 0;
      for (int64_t k = 0; k < depth(); ++k) total += lines[line * depth() + k];
      Write(bias_, d_.type, line, total);
    }
  }

  double Finish(double z, int64_t row, int64_t aux_at) const {
    if (steps_.bias) z += Read(bias_, d_.type, row);
    if (steps_.aux) Write(aux_, d_.type, aux_at, z);
    if (steps_.dgelu) return z * GeluSlope(Read(aux_, d_.type, aux_at));
    if (steps_.gelu) return Gelu(z);
    return steps_.relu && z < 0 ? 0 : z;
  }

  Matrix a_;
  Matrix b_;
  Matrix c_;
  Matrix d_;
  int32_t compute_ = 0;
  int32_t op_a_ = 0;
  int32_t op_b_ = 0;
  uint32_t epilogue_ = 0;
  int32_t sm_count_ = 0;
  void* bias_ = nullptr;
  void* aux_ = nullptr;
  int64_t aux_ld_ = 0;
  int64_t aux_stride_ = 0;
  Steps steps_{};
};

// What the double keeps in the words of an algorithm.
enum Word : uint8_t { kId, kSplits, kFingerprint, kWorkspace, kAlignments };

// The first candidate is always the algorithm that is known to be wrong for an uneven split of K.
constexpr uint64_t kFaultyId = 66;
constexpr uint64_t kFaultySplits = 3;

cublasStatus_t Heuristic(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t desc,
                         cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                         cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                         cublasLtMatmulPreference_t preference, int wanted,
                         cublasLtMatmulHeuristicResult_t results[], int* count) {
  const char* getter = "cublasLtMatmulPreferenceGetAttribute";
  const Matmul matmul(desc, a, b, c, d);
  Count("heuristic");
  Require(Get<uint32_t>(getter, preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK) ==
              CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE,
          "other reduction schemes narrow the partial sums");
  *count = 0;
  if (refusal == Refuse::kEverything || (refusal == Refuse::kEpilogues && matmul.has_epilogue())) {
    // The library has both ways of saying so.
    return matmul.depth() % 2 == 0 ? CUBLAS_STATUS_NOT_SUPPORTED : CUBLAS_STATUS_SUCCESS;
  }
  const auto workspace =
      Get<uint64_t>(getter, preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
  for (; *count < 2 && *count < wanted; ++*count) {
    cublasLtMatmulHeuristicResult_t& result = results[*count] = {};
    uint64_t* words = result.algo.data;
    words[kId] = *count == 0 ? kFaultyId : 1;
    words[kSplits] = *count == 0 ? kFaultySplits : 1;
    words[kFingerprint] = matmul.Fingerprint();
    words[kWorkspace] = result.workspaceSize = workspace;
    uint64_t* alignment = words + kAlignments;
    for (const auto attribute :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      *alignment++ = Get<uint32_t>(getter, preference, attribute);
    }
  }
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t AlgoGet(const cublasLtMatmulAlgo_t* algo,
                       cublasLtMatmulAlgoConfigAttributes_t attribute, void* value, size_t size,
                       size_t* written) {
  Require(attribute == CUBLASLT_ALGO_CONFIG_ID || attribute == CUBLASLT_ALGO_CONFIG_SPLITK_NUM,
          "the double does not know this attribute");
  Require(size == sizeof(int32_t), "an attribute has another size");
  *static_cast<int32_t*>(value) =
      static_cast<int32_t>(algo->data[attribute == CUBLASLT_ALGO_CONFIG_ID ? kId : kSplits]);
  *written = size;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t Multiply(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t desc, const void* alpha,
                        const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                        cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
                        cublasLtMatrixLayout_t c_layout, void* d, cublasLtMatrixLayout_t d_layout,
                        const cublasLtMatmulAlgo_t* algo, void* workspace, size_t workspace_bytes,
                        cudaStream_t /*stream*/) {
  const Matmul matmul(desc, a_layout, b_layout, c_layout, d_layout);
  const uint64_t* words = algo->data;
  Require(words[kFingerprint] == matmul.Fingerprint(), "the algorithm is for another problem");
  const uint64_t* promised = words + kAlignments;
  for (const void* pointer : {a, b, c, static_cast<const void*>(d)}) {
    Require(pointer != nullptr && Alignment(pointer) >= *promised++,
            "a matrix is less aligned than the heuristic was told");
  }
  Require(c != d || matmul.c_is_laid_out_as_d(), "C may be D only with the same layout");
  Require(Alignment(workspace) == 256, "the workspace must be aligned to 256 bytes");
  Require(workspace_bytes >= words[kWorkspace], "the workspace is smaller than the algorithm's");
  Require(words[kId] != kFaultyId || matmul.depth() % kFaultySplits == 0 ||
              cuda::GetVendor().version() >= 130800,
          "algorithm 66 is wrong when it splits K unevenly");
  Note("workspace", static_cast<int64_t>(workspace_bytes));
  matmul.Run(*static_cast<const float*>(alpha), a, b, *static_cast<const float*>(beta), c, d);
  // The library may leave anything in its workspace.
  if (workspace_bytes > 0) std::memset(workspace, 0xFF, workspace_bytes);
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

void InstallHostLt(cuda::Vendor& vendor) {
  vendor.create = [](cublasLtHandle_t* handle) {
    *handle = reinterpret_cast<cublasLtHandle_t>(&record);
    return CUBLAS_STATUS_SUCCESS;
  };
  vendor.multiprocessors = [](int) { return kMultiprocessors; };
  vendor.heuristic = &Heuristic;
  vendor.algo_get = &AlgoGet;
  vendor.matmul = &Multiply;
}

void SetRefusal(Refuse refuse) { refusal = refuse; }

void Count(const std::string& event) {
  const std::scoped_lock lock(record_mutex);
  ++record[event];
}

std::map<std::string, int64_t> TakeRecord() {
  const std::scoped_lock lock(record_mutex);
  return std::exchange(record, {});
}

}  // namespace jax_gemm::testing
