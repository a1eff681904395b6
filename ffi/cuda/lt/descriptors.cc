#include "cuda/lt/descriptors.h"

#include <map>
#include <mutex>

namespace jax_gemm::cuda {
namespace {

// Those of the scale modes, which the headers of cuBLAS have only from 12.9 on.
constexpr size_t kScaleModesVersion = 120900;
constexpr int kScaleModes[] = {31, 32};
#if CUBLAS_VERSION >= 120900
static_assert(kScaleModes[0] == CUBLASLT_MATMUL_DESC_A_SCALE_MODE &&
              kScaleModes[1] == CUBLASLT_MATMUL_DESC_B_SCALE_MODE &&
              static_cast<int>(LtScales::kMx) == CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0 &&
              static_cast<int>(LtScales::kLines) == CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F &&
              static_cast<int>(LtScales::kBlocks) == CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F);
#endif

cudaDataType_t ScaleType(const LtProblem& problem) {
  const cudaDataType_t type = problem.d.type;
  return type == CUDA_R_16F || type == CUDA_R_16BF ? CUDA_R_32F : type;
}

}  // namespace

cublasLtHandle_t LtHandle() {
  struct Device {
    std::mutex mutex;
    cublasLtHandle_t handle = nullptr;
  };
  // Never destroyed, since XLA's threads may outlive static objects.
  static auto& devices = *new std::map<int, Device>;
  static std::mutex mutex;
  const int number = GetVendor().current_device();
  std::unique_lock all_devices(mutex);
  Device& device = devices[number];
  // Making a handle may wait for the device, so it holds up no other device's thread.
  all_devices.unlock();
  const std::scoped_lock lock(device.mutex);
  if (device.handle == nullptr) Check(GetVendor().create(&device.handle), "start");
  return device.handle;
}

bool DryRun(const std::function<cublasStatus_t()>& multiply, cudaStream_t stream) {
  cublasStatus_t status = CUBLAS_STATUS_SUCCESS;
  GetVendor().discard([&] { status = multiply(); }, stream);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return false;
  Check(status, "multiply");
  return true;
}

int64_t ElementBytes(cudaDataType_t type) {
  if (type == CUDA_C_64F) return 16;
  if (type == CUDA_R_64F || type == CUDA_C_32F) return 8;
  if (type == CUDA_R_32F || type == CUDA_R_32I) return 4;
  return type == CUDA_R_16F || type == CUDA_R_16BF ? 2 : 1;
}

Owned<cublasLtMatrixLayout_t> MakeLayout(const LtMatrix& matrix, int32_t batch) {
  const Vendor& lt = GetVendor();
  cublasLtMatrixLayout_t raw = nullptr;
  Check(lt.layout_create(&raw, matrix.type, matrix.rows, matrix.cols, matrix.ld), "make a layout");
  Owned<cublasLtMatrixLayout_t> layout(raw, lt.layout_destroy);
  SetAttribute<int32_t>(lt.layout_set, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch);
  SetAttribute<int64_t>(lt.layout_set, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                        matrix.batch_stride);
  return layout;
}

Owned<cublasLtMatmulDesc_t> MakeDescriptor(const LtProblem& problem, const LtPointers& pointers) {
  const Vendor& lt = GetVendor();
  cublasLtMatmulDesc_t raw = nullptr;
  Check(lt.desc_create(&raw, problem.compute, ScaleType(problem)), "make a descriptor");
  Owned<cublasLtMatmulDesc_t> desc(raw, lt.desc_destroy);
  const auto operation = [](const LtMatrix& m) { return m.transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
  SetAttribute<int32_t>(lt.desc_set, desc, CUBLASLT_MATMUL_DESC_TRANSA, operation(problem.a));
  SetAttribute<int32_t>(lt.desc_set, desc, CUBLASLT_MATMUL_DESC_TRANSB, operation(problem.b));
  SetAttribute<uint32_t>(lt.desc_set, desc, CUBLASLT_MATMUL_DESC_EPILOGUE, problem.epilogue);
  SetAttribute<int32_t>(lt.desc_set, desc, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, problem.sm_count);
  if (problem.fast_accumulation)
    SetAttribute<int8_t>(lt.desc_set, desc, CUBLASLT_MATMUL_DESC_FAST_ACCUM, 1);
  if (pointers.a_scale != nullptr) {
    SetAttribute<const void*>(lt.desc_set, desc, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
                              pointers.a_scale);
    SetAttribute<const void*>(lt.desc_set, desc, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
                              pointers.b_scale);
  }
  for (const int mode : kScaleModes) {
    if (problem.scales == LtScales::kOperands) break;
    SetAttribute<int32_t>(lt.desc_set, desc, static_cast<cublasLtMatmulDescAttributes_t>(mode),
                          static_cast<int32_t>(problem.scales));
  }
  if (pointers.bias != nullptr) {
    SetAttribute<void*>(lt.desc_set, desc, CUBLASLT_MATMUL_DESC_BIAS_POINTER, pointers.bias);
  }
  if (pointers.aux != nullptr) {
    SetAttribute<void*>(lt.desc_set, desc, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, pointers.aux);
    SetAttribute<int64_t>(lt.desc_set, desc, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, problem.aux_ld);
    SetAttribute<int64_t>(lt.desc_set, desc, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_BATCH_STRIDE,
                          problem.aux_batch_stride);
  }
  return desc;
}

Owned<cublasLtMatmulPreference_t> MakePreference(uint64_t workspace_bytes,
                                                 const std::array<uint32_t, 4>& alignments) {
  const Vendor& lt = GetVendor();
  cublasLtMatmulPreference_t raw = nullptr;
  Check(lt.preference_create(&raw), "make a preference");
  Owned<cublasLtMatmulPreference_t> preference(raw, lt.preference_destroy);
  const auto set = lt.preference_set;
  SetAttribute<uint64_t>(set, preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                         workspace_bytes);
  // The other schemes keep the partial sums of a split K in the output's type.
  SetAttribute<uint32_t>(set, preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                         CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  SetAttribute<uint32_t>(set, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                         alignments[0]);
  SetAttribute<uint32_t>(set, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                         alignments[1]);
  SetAttribute<uint32_t>(set, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                         alignments[2]);
  SetAttribute<uint32_t>(set, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
                         alignments[3]);
  return preference;
}

const void* Constant(const LtProblem& problem, bool is_one) {
  // The second element is the imaginary part.
  alignas(16) static constexpr double kDoubles[2][2] = {{0, 0}, {1, 0}};
  alignas(16) static constexpr float kFloats[2][2] = {{0, 0}, {1, 0}};
  static constexpr int32_t kIntegers[2] = {0, 1};
  if (problem.compute == CUBLAS_COMPUTE_64F) return kDoubles[is_one];
  if (problem.compute == CUBLAS_COMPUTE_32I) return &kIntegers[is_one];
  return kFloats[is_one];
}

bool LtTakesScaleModes() { return GetVendor().version() >= kScaleModesVersion; }

}  // namespace jax_gemm::cuda
