#include "cuda/lt_matmul.h"

#include <array>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace jax_gemm::cuda {
namespace {

constexpr size_t kMaxPlans = 4096;
constexpr int kCandidates = 8;

void Check(cublasStatus_t status, const char* what) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw std::runtime_error(std::string("cuBLASLt failed to ") + what + ": " +
                           GetVendor().status_string(status));
}

template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

// The attribute's type is spelled out at each call, because cuBLASLt checks nothing but its size.
template <typename T, typename Setter, typename Object, typename Attribute>
void Set(Setter setter, const Object& object, Attribute attribute, std::type_identity_t<T> value) {
  // NOLINTNEXTLINE(bugprone-sizeof-expression): some attributes are pointers.
  Check(setter(object.get(), attribute, static_cast<const void*>(&value), sizeof value),
        "set an attribute");
}

Owned<cublasLtMatrixLayout_t> MakeLayout(const LtMatrix& matrix, int32_t batch) {
  const Vendor& lt = GetVendor();
  cublasLtMatrixLayout_t raw = nullptr;
  Check(lt.layout_create(&raw, matrix.type, matrix.rows, matrix.cols, matrix.ld), "make a layout");
  Owned<cublasLtMatrixLayout_t> layout(raw, lt.layout_destroy);
  Set<int32_t>(lt.layout_set, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch);
  Set<int64_t>(lt.layout_set, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
               matrix.batch_stride);
  return layout;
}

// A descriptor holds pointers, so each call makes its own and none is shared between threads.
Owned<cublasLtMatmulDesc_t> MakeDescriptor(const LtProblem& problem, const LtPointers& pointers) {
  const Vendor& lt = GetVendor();
  cublasLtMatmulDesc_t raw = nullptr;
  Check(lt.desc_create(&raw, problem.compute, CUDA_R_32F), "make a descriptor");
  Owned<cublasLtMatmulDesc_t> desc(raw, lt.desc_destroy);
  const auto operation = [](const LtMatrix& m) { return m.transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
  Set<int32_t>(lt.desc_set, desc, CUBLASLT_MATMUL_DESC_TRANSA, operation(problem.a));
  Set<int32_t>(lt.desc_set, desc, CUBLASLT_MATMUL_DESC_TRANSB, operation(problem.b));
  Set<uint32_t>(lt.desc_set, desc, CUBLASLT_MATMUL_DESC_EPILOGUE, problem.epilogue);
  Set<int32_t>(lt.desc_set, desc, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, problem.sm_count);
  if (pointers.bias != nullptr) {
    Set<void*>(lt.desc_set, desc, CUBLASLT_MATMUL_DESC_BIAS_POINTER, pointers.bias);
  }
  if (pointers.aux != nullptr) {
    Set<void*>(lt.desc_set, desc, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, pointers.aux);
    Set<int64_t>(lt.desc_set, desc, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, problem.aux_ld);
    Set<int64_t>(lt.desc_set, desc, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_BATCH_STRIDE,
                 problem.aux_batch_stride);
  }
  return desc;
}

// All that the heuristic looks at.
struct PlanKey {
  LtProblem problem;
  std::array<uint32_t, 6> alignments;  // In the order of LtPointers.
  uint64_t workspace_bytes;
  int device;

  auto operator<=>(const PlanKey&) const = default;
};

struct Plan {
  cublasLtHandle_t handle;
  Owned<cublasLtMatrixLayout_t> a;
  Owned<cublasLtMatrixLayout_t> b;
  Owned<cublasLtMatrixLayout_t> c;
  Owned<cublasLtMatrixLayout_t> d;
  std::optional<cublasLtMatmulAlgo_t> algorithm;  // A refusal is remembered too.
};

uint32_t Alignment(const void* pointer) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(pointer) | kWorkspaceAlignment;
  return static_cast<uint32_t>(bits & (~bits + 1));
}

// From cuBLAS 12.6.3 to 13.7, algorithm 66 can be wrong when it splits K into unequal parts.
bool IsKnownWrong(const cublasLtMatmulAlgo_t& algorithm, const LtProblem& problem) {
  const Vendor& lt = GetVendor();
  if (lt.version() < 120603 || lt.version() >= 130800) return false;
  const auto get = [&](cublasLtMatmulAlgoConfigAttributes_t attribute) {
    int32_t value = 0;
    size_t written = 0;
    Check(lt.algo_get(&algorithm, attribute, &value, sizeof value, &written), "read an algorithm");
    return value;
  };
  const int32_t splits = get(CUBLASLT_ALGO_CONFIG_SPLITK_NUM);
  const int64_t k = problem.a.transposed ? problem.a.rows : problem.a.cols;
  return get(CUBLASLT_ALGO_CONFIG_ID) == 66 && splits > 1 && k % splits != 0;
}

Plan MakePlan(const PlanKey& key, cublasLtHandle_t handle, cublasLtMatmulDesc_t desc) {
  const Vendor& lt = GetVendor();
  const LtProblem& problem = key.problem;
  Plan plan{handle,
            MakeLayout(problem.a, problem.batch),
            MakeLayout(problem.b, problem.batch),
            MakeLayout(problem.c, problem.batch),
            MakeLayout(problem.d, problem.batch),
            std::nullopt};

  cublasLtMatmulPreference_t raw = nullptr;
  Check(lt.preference_create(&raw), "make a preference");
  const Owned<cublasLtMatmulPreference_t> preference(raw, lt.preference_destroy);
  const auto set = lt.preference_set;
  Set<uint64_t>(set, preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, key.workspace_bytes);
  // The other schemes keep the partial sums of a split K in the output's type.
  Set<uint32_t>(set, preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  Set<uint32_t>(set, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, key.alignments[0]);
  Set<uint32_t>(set, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, key.alignments[1]);
  Set<uint32_t>(set, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, key.alignments[2]);
  Set<uint32_t>(set, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, key.alignments[3]);

  std::array<cublasLtMatmulHeuristicResult_t, kCandidates> candidates{};
  int count = 0;
  const cublasStatus_t status =
      lt.heuristic(handle, desc, plan.a.get(), plan.b.get(), plan.c.get(), plan.d.get(),
                   preference.get(), kCandidates, candidates.data(), &count);
  // An epilogue that a version of the library lacks for these types can show as an invalid value.
  if (status == CUBLAS_STATUS_NOT_SUPPORTED ||
      (status == CUBLAS_STATUS_INVALID_VALUE && problem.epilogue != CUBLASLT_EPILOGUE_DEFAULT)) {
    return plan;
  }
  Check(status, "find an algorithm");
  for (const cublasLtMatmulHeuristicResult_t& candidate : std::span(candidates).first(count)) {
    if (candidate.state == CUBLAS_STATUS_SUCCESS &&
        candidate.workspaceSize <= key.workspace_bytes && !IsKnownWrong(candidate.algo, problem)) {
      plan.algorithm = candidate.algo;
      break;
    }
  }
  return plan;
}

// Handles and plans are made outside the lock. That may wait for this device's kernels, which may
// be in a collective with a device whose thread needs the lock.
class PlanCache {
 public:
  std::shared_ptr<const Plan> Get(const PlanKey& key, cublasLtMatmulDesc_t desc) {
    std::unique_lock lock(mutex_);
    if (const auto found = plans_.find(key); found != plans_.end()) return found->second;
    Device& device = devices_[key.device];
    lock.unlock();
    std::call_once(device.started, [&] { Check(GetVendor().create(&device.handle), "start"); });
    auto plan = std::make_shared<const Plan>(MakePlan(key, device.handle, desc));

    lock.lock();
    const auto [entry, is_new] = plans_.emplace(key, plan);
    if (is_new) by_age_.push_back(entry);
    plan = entry->second;
    if (by_age_.size() > kMaxPlans) {
      plans_.erase(by_age_.front());
      by_age_.pop_front();
    }
    return plan;
  }

  size_t Size() {
    const std::scoped_lock lock(mutex_);
    return plans_.size();
  }

  void Clear() {
    const std::scoped_lock lock(mutex_);
    by_age_.clear();
    plans_.clear();
  }

 private:
  using Plans = std::map<PlanKey, std::shared_ptr<const Plan>>;

  struct Device {
    std::once_flag started;
    cublasLtHandle_t handle = nullptr;
  };

  std::mutex mutex_;
  Plans plans_;
  std::deque<Plans::iterator> by_age_;
  std::map<int, Device> devices_;
};

PlanCache& Cache() {
  // Never destroyed: at exit cuBLASLt may already be gone.
  static PlanCache& cache = *new PlanCache;
  return cache;
}

}  // namespace

bool LtMatmul(LtProblem problem, const LtPointers& pointers, std::span<std::byte> workspace,
              cudaStream_t stream) {
  const Vendor& lt = GetVendor();
  const int device = lt.current_device();
  // cuBLAS may reject a target above the device's own count, and a hint must not become an error.
  if (problem.sm_count > 0 && problem.sm_count >= lt.multiprocessors(device)) problem.sm_count = 0;
  const Owned<cublasLtMatmulDesc_t> desc = MakeDescriptor(problem, pointers);
  const void* c = problem.adds_c ? pointers.c : pointers.d;
  const PlanKey key{problem,
                    {Alignment(pointers.a), Alignment(pointers.b), Alignment(c),
                     Alignment(pointers.d), Alignment(pointers.bias), Alignment(pointers.aux)},
                    workspace.size(),
                    device};
  const std::shared_ptr<const Plan> plan = Cache().Get(key, desc.get());
  if (!plan->algorithm) return false;

  const float alpha = 1;
  const float beta = problem.adds_c ? 1 : 0;
  const cublasStatus_t status = lt.matmul(
      plan->handle, desc.get(), &alpha, pointers.a, plan->a.get(), pointers.b, plan->b.get(), &beta,
      c, plan->c.get(), pointers.d, plan->d.get(), &*plan->algorithm,
      workspace.empty() ? nullptr : workspace.data(), workspace.size(), stream);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return false;
  Check(status, "multiply");
  return true;
}

size_t CachedPlans() { return Cache().Size(); }

void ClearPlans() { Cache().Clear(); }

}  // namespace jax_gemm::cuda
